"""The two halves of judging an upgrade without Airflow: the baseline before it, and the backfill after it."""

import logging
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from functools import partial
from time import sleep
from zoneinfo import ZoneInfo

from gpubench_ops.config import Config
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.backfill.closing import conclude
from gpubench_ops.experiments.backfill.last_baseline import Baseline, keep_baseline, last_baseline
from gpubench_ops.experiments.backfill.planning import Backfill, GaveWay, plan_backfill, run_backfill_job
from gpubench_ops.experiments.choice import Choice
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.host_state import read_host_state
from gpubench_ops.night.progress import Progress
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.night.summary import Summary, store_and_summarise
from gpubench_ops.records import Job, Purpose, Result, utc_now
from gpubench_ops.records.change import Comparison
from gpubench_ops.reports.markdown import counted
from gpubench_ops.warehouse import Warehouse

log = logging.getLogger(__name__)

REPEATS_FACTOR = 3
_USUAL_NIGHTS = 3
_WAIT_S = 5


def scheduled_at(config: Config, night: date) -> datetime:
    """Returns the schedule's first time of day on this date.

    A backfill of a night that never ran takes its commit as of that moment.
    """
    from croniter import croniter

    minute, hour = (0 if "*" in values else min(values) for values in croniter(config.schedule).expanded[:2])
    return datetime.combine(night, time(hour, minute), ZoneInfo(config.timezone))


def _last_nights(config: Config, count: int | None) -> list[date]:
    today = config.night_of(utc_now())
    last = today if scheduled_at(config, today) <= utc_now() else today - timedelta(days=1)
    return [last - timedelta(days=back) for back in range(count or _USUAL_NIGHTS)]


def _plan_dates(
    config: Config,
    host: str,
    warehouse: Warehouse,
    choice: Choice,
    nights: Sequence[date],
    *,
    repeats_factor: int = 1,
    again: bool = False,
) -> tuple[list[Backfill], list[Job]]:
    """Returns each date's backfill, and their jobs. Dates that share a commit share its jobs."""
    if refusal := read_host_state(host).refusal:
        raise InputError(f"nothing can be measured while {refusal}")
    plan = partial(plan_backfill, config, host, warehouse, choice=choice, repeats_factor=repeats_factor)
    backfills = [plan(as_of=scheduled_at(config, night), again=again) for night in nights]
    if not backfills[0].date.targets:
        raise InputError("\n".join([*backfills[0].plan.problems, "no suite has a case for this choice"]))
    jobs: dict[tuple[str, str | None], Job] = {}
    for job in (job for backfill in backfills for job in backfill.plan.jobs):
        jobs.setdefault((job.case, job.revision.commit if job.revision else None), job)
    return backfills, list(jobs.values())


def measure_baseline(
    config: Config, host: str, warehouse: Warehouse, choice: Choice, count: int | None
) -> Summary:
    """Measures what the last nights' commits lack on the present driver, for a later backfill to pair with."""
    nights = _last_nights(config, count)
    (latest, *_), jobs = _plan_dates(config, host, warehouse, choice, nights, repeats_factor=REPEATS_FACTOR)
    extent = (
        f"Baseline of {nights[-1]} to {nights[0]}: {counted(len(jobs), 'job')} to run, at {REPEATS_FACTOR} times the"
        " usual repeats. After the upgrade, run gpubench backfill, or backfill these dates in Airflow."
    )
    plan = latest.plan.replace(jobs=jobs, notes=(extent, *latest.date.notes))
    commands_run: list[Result] = []
    if jobs:
        with host_taken(config, host, Purpose.BACKFILL, spool_folder()) as session:
            carry_out(config, plan, spool_folder())
        commands_run = session.results
    labels = {target.job.case: target.job.label for target in latest.date.targets}
    stacks = {target.job.case: target.stack for target in latest.date.targets}
    keep_baseline(
        host, Baseline(taken_at=utc_now(), nights=nights, choice=choice, labels=labels, stacks=stacks)
    )
    return store_and_summarise(plan, warehouse, commands_run)


def _in_its_turn(config: Config, warehouse: Warehouse, job: Job, *, again: bool) -> list[Result]:
    while True:
        if ahead := read_host_state(job.host).ahead_of_backfills:
            log.info("  Waiting for the %s run that has the host", ahead.purpose.value)
        while read_host_state(job.host).ahead_of_backfills:
            sleep(_WAIT_S)
        try:
            return run_backfill_job(config, warehouse, job, again=again)
        except GaveWay as why:
            log.info("  %s", why)


def run_backfill(
    config: Config,
    host: str,
    warehouse: Warehouse,
    choice: Choice,
    count: int | None,
    *,
    tolerance_pct: float | None = None,
    again: bool = False,
) -> Comparison:
    """Measures and judges the last `count` nights. What is not given is taken from the last baseline."""
    before = last_baseline(host)
    nights = before.nights if before and not count else _last_nights(config, count)
    if before:
        choice = before.choice.replace(**choice.model_dump(exclude_defaults=True))
    backfills, jobs = _plan_dates(config, host, warehouse, choice, nights, again=again)
    for problem in backfills[0].plan.problems:
        log.warning("%s", problem)
    log.info("Backfill of %s to %s: %s to run", min(nights), max(nights), counted(len(jobs), "job"))
    progress = Progress(jobs)
    try:
        if jobs:
            with host_taken(config, host, Purpose.BACKFILL, spool_folder()):
                for job in jobs:
                    progress.begin(job)
                    progress.end(job, _in_its_turn(config, warehouse, job, again=again))
    finally:
        load_spool(warehouse)
    return conclude(config, warehouse, [backfill.date for backfill in backfills], tolerance_pct)
