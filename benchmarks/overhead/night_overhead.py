"""How much longer do a night's jobs take than their bare commands?

Two nights of one GDN job each run through the code of `gpubench run`. Between them, the first night's commands
run twice bare, so that a steady drift cancels. A job is two commands: a short warm-up, and pp2048 with as many
samples as take 10 s. A short night goes first, to find that number and to fill the caches as any past night does.

Counted as the job: its locks, the wait for an idle GPU, the fingerprint, finding llama.cpp's programs and flags,
starting, sampling and cleaning up after each command, parsing, and writing the logs and the result to disk.
Shown apart, as they come once a night: planning, the quality gate, and loading with the report.
Not counted: starting Python, Airflow's own task overhead, and builds.
"""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.common.llama_jobs import (
    HOST,
    hardware,
    llama_parser,
    only_result,
    pp2048_config,
    run_bare,
    scratch_home,
)
from benchmarks.common.targets import say, target
from gpubench_ops.config import Config
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.planning import Plan, plan_night
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.night.summary import store_and_summarise
from gpubench_ops.quality import gate
from gpubench_ops.records import TOKENS_PER_S, Purpose, Result, utc_now
from gpubench_ops.warehouse import open_warehouse

COMMAND_S = 10.0
LIMIT = 1.05


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[part] = self.seconds.get(part, 0) + time.perf_counter() - started


def night(config: Config, watch: Stopwatch) -> tuple[Plan, Result]:
    with host_taken(config, HOST, Purpose.NIGHTLY, spool_folder()) as session:
        with watch.timing("planning"):
            session.begin_night()
            plan = plan_night(config, HOST, open_warehouse(), as_of=utc_now())
            plan.announce()
        with watch.timing("jobs"):
            results = carry_out(config, plan, spool_folder())
    return plan, only_result(results)


def samples_for_one_command(trial: Result, samples: int) -> int:
    (speed,) = [m.value for m in trial.measurements if m.metric == TOKENS_PER_S.name and m.value]
    left_s = COMMAND_S - (trial.runs[-1].wall_s or 0)
    return min(1000, max(1, samples + math.ceil(left_s * speed / 2048)))


def main(arguments: argparse.Namespace) -> bool:
    _, trial = night(pp2048_config(arguments, samples=3), Stopwatch())
    say(hardware(trial))
    config, watch = pp2048_config(arguments, samples_for_one_command(trial, 3)), Stopwatch()
    _, first = night(config, watch)
    bare_s = sum(run_bare(run.command)[0] for run in first.runs * 2)
    plan, second = night(config, watch)
    own = [run.wall_s or 0 for run in (*first.runs, *second.runs)]
    jobs_s = watch.seconds["jobs"]
    say(f"the jobs' commands took {', '.join(f'{seconds:.2f}' for seconds in own)} s")
    say(f"jobs {jobs_s:.2f} s, bare commands {bare_s:.2f} s: {jobs_s / bare_s:.3f} times")
    say(
        f"outside its own commands, a job spent {(jobs_s - sum(own)) / 2:.3f} s: {jobs_s / sum(own):.3f} times"
        " (this ratio is free of the noise between processes)"
    )
    met = target(f"the jobs take at most {LIMIT} times their bare commands", jobs_s / bare_s <= LIMIT)
    for part in ("gate with its import", "gate"):
        with watch.timing(part):
            gate.quarantine([trial, first, second])
    with watch.timing("loading"):
        store_and_summarise(plan, open_warehouse())
    say(f"once a night: planning {watch.seconds['planning'] / 2:.2f} s")
    say(
        f"  the gate {watch.seconds['gate']:.2f} s ({watch.seconds['gate with its import']:.2f} s with its import)"
    )
    say(f"  loading three results through the gate, and the report: {watch.seconds['loading']:.2f} s")
    return met


if __name__ == "__main__":
    with scratch_home():
        sys.exit(not main(llama_parser(__doc__).parse_args()))
