"""Does a machine with 50 hours of work keep its 8-hour window for a month?

    python -m benchmarks.overhead.simulated_month --data-dir ../shared/data/strix-halo

A simulation. The planner, the run-time rules, the suites' plans and the warehouse are the product's own; the
clock and the measuring are not. Speeds, load times and the kinds of failure come from the data folder's
timeseries.csv, loadtime_summary.csv and failures.csv. Exits 1 if a night overruns or a pinned case misses one.
"""

import argparse
import logging
import os
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import yaml

from benchmarks.overhead.simulated_work import ENVIRONMENTS, Machine, read_machine
from gpubench_ops.config import Config, load_config
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model
from gpubench_ops.night.cases import Catalogue
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.running import final_results
from gpubench_ops.records import Fingerprint, Job, Measurement, Purpose, Result, Run, Status, new_id
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.loading import load_results

HOST = "halo"
FIRST_START = datetime(2026, 3, 1, 1, tzinfo=UTC)
FAILURE_RATE = 0.08
BUILD_S = 300  # assumed: the data has no build times
RESET_S = 60  # the longest that the product waits for a GPU to come back
DRIVER = {"driver": "simulated"}


@dataclass
class Simulation:
    """Half of the failures belong to a case and come every time. The rest strike any job."""

    machine: Machine
    rng: random.Random
    now: datetime = FIRST_START
    lasting: dict[str, Status | None] = field(default_factory=dict)

    def spend(self, seconds: float, check_in: Callable[[], None], until: datetime | None) -> None:
        """The supervisor checks in every second, so a deadline ends a process on the spot."""
        end = self.now + timedelta(seconds=seconds)
        self.now = min(end, max(until or end, self.now))
        check_in()

    def fault(self, job: Job) -> Status | None:
        def draw() -> Status | None:
            return self.rng.choice(self.machine.faults) if self.rng.random() < FAILURE_RATE / 2 else None

        return self.lasting.setdefault(job.case, draw()) or draw()

    def measure(self, job: Job, results: Path, *, ready: object, check_in: Callable[[], None]) -> Result:
        started, fault, status, detail = self.now, self.fault(job), Status.OK, None
        seconds = self.machine.seconds(job) * self.rng.lognormvariate(0, 0.05)
        if fault:
            seconds = self.rng.random() * seconds + job.timeout_s * (fault is Status.TIMEOUT)
            status, detail = fault, "simulated"
        try:
            self.spend(seconds, check_in, job.deadline)
        except JobFailed as ending:
            status, detail = ending.status, ending.reason
        values = [p.failed(status, detail) if detail else p.measured([[1]]) for p in job.points]
        return self.result(job, started, status, detail, values)

    def build(self, job: Job, results: Path, check_in: Callable[[], None]) -> Result:
        started = self.now
        self.spend(BUILD_S, check_in, job.deadline)
        return self.result(job, started, Status.OK, None, [])

    def probe(self, job: Job) -> None:
        self.now += timedelta(seconds=RESET_S)

    def result(
        self, job: Job, started: datetime, status: Status, detail: str | None, values: list[Measurement]
    ) -> Result:
        return Result(
            id=new_id(),
            job=job,
            status=status,
            detail=detail,
            started_at=started,
            finished_at=self.now,
            fingerprint=Fingerprint.from_flat(DRIVER),
            measurements=tuple(values),
            runs=(Run(label="simulated", status=status),),
        )

    def patches(self) -> Iterator[Any]:
        night = "gpubench_ops.night"
        yield patch("gpubench_ops.records.base.datetime", SimpleNamespace(now=lambda zone: self.now))
        yield patch(f"{night}.running.measure", self.measure)
        yield patch(f"{night}.environments.build", self.build)
        yield patch(f"{night}.gpu_health.probe", self.probe)
        yield patch(f"{night}.environments.Surveys.of", lambda surveys, job: DRIVER)
        yield patch(f"{night}.planning.with_revisions", lambda jobs, as_of: jobs)
        yield patch(f"{night}.planning._size_mib", lambda job: 1024 * self.machine.gib(job.model.name))


def write_config(folder: Path, machine: Machine, pinned: int) -> Config:
    """Every model gets the whole GDN suite, with its ubatch sweep. The quickest ones are pinned."""
    (folder / "models").mkdir()
    for name in machine.models:
        write_gdn_model("tiny", folder / "models" / f"{name}.gguf")
    environments = {
        name: {"backend": "hip" if name.startswith("rocm") else "vulkan", "source": "upstream"}
        for name in ENVIRONMENTS
    }
    document = {
        "hosts": {HOST: {"gpus": {"gpu0": {}}, "models": ["models"], "environments": environments}},
        "sources": {"upstream": {"git": "never-fetched"}},
        "suites": {"load_time": {}, "gdn": {"pinned": machine.models[:pinned]}, "llama_memory": {}},
    }
    (folder / "gpubench.yaml").write_text(yaml.safe_dump(document))
    return load_config(folder / "gpubench.yaml")


def run_month(config: Config, simulation: Simulation, nights: int, folder: Path) -> bool:
    warehouse, window_hours = open_warehouse(), config.hosts[HOST].window_hours
    candidates = Catalogue(config, HOST, FIRST_START.date(), Purpose.NIGHTLY).candidates()
    turns: dict[str, list[int]] = defaultdict(list)
    rested: dict[str, list[int]] = defaultdict(list)
    hours, outcomes = [], []
    for number in range(nights):
        start = simulation.now = FIRST_START + timedelta(days=number)
        plan = plan_night(config, HOST, warehouse, as_of=start)
        results = carry_out(config, plan, folder / "spool")
        with warehouse.writing() as session:
            load_results(session, results, {})
        hours.append((simulation.now - start) / timedelta(hours=1))
        ran = [r for r in final_results(results) if r.job.points and r.status is not Status.DEFERRED]
        outcomes += [r.status for r in results if r.job.points and r.status is not Status.DEFERRED]
        for result in ran:
            turns[result.job.case].append(number)
        for deferral in plan.deferred:
            rested[deferral.job.case] += [number] * deferral.reason.startswith("known failure")

    def longest_wait(case: str) -> int:
        """In nights. The month's two ends count as turns, so a case that never ran waits all of it."""
        return max(b - a for a, b in pairwise(sorted([-1, *turns[case], *rested[case], nights])))

    pinned = [c.job.case for c in candidates if c.job.pinned]
    missed = sum(nights - len(turns[case]) - len(rested[case]) for case in pinned)
    overruns = sum(taken > window_hours for taken in hours)
    everything = sum(simulation.machine.seconds(c.job) for c in candidates) / 3600
    print(f"SIMULATED: {nights} nights; {len(candidates)} cases that take {everything:.0f} hours in all")
    failures = [status for status in outcomes if status.is_failure]
    print(
        f"{len(outcomes)} runs; {len(failures) / len(outcomes):.1%} failed, {failures.count(Status.TIMEOUT)} by hanging"
    )
    print(
        f"Nights over their {window_hours:g} hours: {overruns}"
        f" (longest {max(hours):.2f}, mean {sum(hours) / nights:.2f})"
    )
    resting = sum(bool(rested[case]) for case in pinned)
    print(
        f"Nights missed by the {len(pinned)} pinned cases: {missed}; {resting} of them rested as known failures"
    )
    for every_days in sorted({c.every_days for c in candidates}):
        others = [c.job.case for c in candidates if c.every_days == every_days and not c.job.pinned]
        waits = sorted(map(longest_wait, others))
        print(
            f"Longest wait of the {len(others)} other cases due every {every_days} days: {waits[-1]} nights"
            f" (median {waits[len(waits) // 2]}); never ran: {sum(not turns[case] for case in others)}"
        )
    return not (overruns or missed)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--pinned", type=int, default=2, help="how many models, in every environment")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    try:
        simulation = Simulation(read_machine(arguments.data_dir), random.Random(arguments.seed))
    except InputError as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        os.environ["GPUBENCH_HOME"] = name
        os.environ.pop("GPUBENCH_WAREHOUSE", None)
        config = write_config(Path(name), simulation.machine, arguments.pinned)
        for replacement in simulation.patches():
            stack.enter_context(replacement)
        return 0 if run_month(config, simulation, arguments.nights, Path(name)) else 1


if __name__ == "__main__":
    sys.exit(main())
