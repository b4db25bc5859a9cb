"""Carries out a plan without Airflow."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path

from gpubench_ops.config import Config
from gpubench_ops.experiments.control import run_planned
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.night.good_outputs import for_a_manual_run
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.manual import ManualRequest, plan_request
from gpubench_ops.night.planning import Plan, plan_night
from gpubench_ops.night.progress import Progress
from gpubench_ops.night.retention import prune_after_night
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.night.summary import Summary, store_and_summarise, summarise_files
from gpubench_ops.records import Job, Purpose, Result, utc_now
from gpubench_ops.warehouse import Warehouse, WarehouseUnavailable, open_warehouse

log = logging.getLogger(__name__)


def warehouse_if_up(config: Config) -> Warehouse | None:
    """A night is measured even while the warehouse is down."""
    try:
        return open_warehouse(config)
    except WarehouseUnavailable as outage:
        log.warning("%s; results will wait in the spool", outage)
        return None


def plan_with_what_is_up(config: Config, plan: Callable[[Warehouse | None], Plan]) -> Plan:
    """A warehouse that opens may still fail when it is read, as when a page is damaged."""
    try:
        return plan(open_warehouse(config))
    except WarehouseUnavailable as outage:
        log.warning("%s; results will wait in the spool", outage)
        return plan(None)


def carry_out(config: Config, plan: Plan, folder: Path) -> list[Result]:
    """The builds, then each GPU's jobs, the GPUs side by side."""
    idle_wait_s = 60 * config.hosts[plan.host].idle_wait_minutes

    progress = Progress([*plan.builds, *plan.jobs])

    def run_all(jobs: Sequence[Job]) -> list[Result]:
        results = []
        for job in takewhile(lambda _: not cancelled.is_set(), jobs):
            progress.begin(job)
            results += (own := run_planned(job, folder, idle_wait_s=idle_wait_s))
            progress.end(job, own)
        return results

    for problem in plan.problems:
        log.warning("%s", problem)
    results = run_all(plan.builds)
    for phase in _phases(plan.jobs):
        results += _side_by_side(phase, run_all)
    return results


def _phases(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    """Keeps the jobs on several GPUs apart from the others, whose time they would spend waiting for a lock."""
    phases = dict.fromkeys((job.pinned, job.gpu.name if job.gpu.members else "") for job in jobs)
    if not any(group for _, group in phases):
        return [jobs]
    return [
        [job for job in jobs if (job.pinned, job.gpu.name if job.gpu.members else "") == phase]
        for phase in sorted(phases, key=lambda phase: (not phase[0], phase[1]))
    ]


def _side_by_side(jobs: Sequence[Job], run_all: Callable[[Sequence[Job]], list[Result]]) -> list[Result]:
    queues: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        queues[job.gpu.name].append(job)
    if len(queues) <= 1:
        return run_all(jobs)
    with ThreadPoolExecutor(len(queues)) as pool:
        try:
            return [result for finished in pool.map(run_all, queues.values()) for result in finished]
        except BaseException:
            cancelled.set()  # Ctrl-C reaches only this thread
            raise


def run_night(config: Config, host: str, suites: Sequence[str] = ()) -> Summary:
    started = utc_now()
    with host_taken(config, host, Purpose.NIGHTLY, spool_folder()) as session:
        session.begin_night()
        plan = plan_with_what_is_up(
            config, partial(plan_night, config, host, as_of=started, started=started, suites=suites)
        )
        plan.announce()
        carry_out(config, plan, spool_folder())
    warehouse = open_warehouse(config)
    summary = store_and_summarise(plan, warehouse, session.results)
    prune_after_night(config, warehouse)
    return summary


def run_request(config: Config, host: str, request: ManualRequest, *, out: Path | None = None) -> Summary:
    """With `out`, the result files and the report go there, and no warehouse is opened."""
    plan = plan_request(config, host, request)
    plan = plan if out else plan.replace(jobs=for_a_manual_run(config, plan.jobs))
    folder = out.absolute() if out else spool_folder()
    with host_taken(config, host, Purpose.MANUAL, folder) as session:
        results = carry_out(config, plan, folder)
    if out:
        return summarise_files(plan, [*session.results, *results], folder)
    return store_and_summarise(plan, open_warehouse(config), session.results)
