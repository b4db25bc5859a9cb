"""Measures the present driver on recent nights' commits, so that a later backfill has results to pair with."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from gpubench_ops.config import Config
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.backfill.planning import plan_backfill
from gpubench_ops.experiments.choice import Choice
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.host_state import read_host_state
from gpubench_ops.night.planning import Plan
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.night.standalone import carry_out
from gpubench_ops.night.summary import Summary, store_and_summarise
from gpubench_ops.records import Job, Purpose, utc_now
from gpubench_ops.warehouse import Warehouse

REPEATS_FACTOR = 3


def scheduled_at(config: Config, night: date) -> datetime:
    """Returns the schedule's first time of day on this date.

    A backfill of a night that never ran takes its commit as of that moment.
    """
    from croniter import croniter

    minute, hour = (0 if "*" in values else min(values) for values in croniter(config.schedule).expanded[:2])
    return datetime.combine(night, time(hour, minute), ZoneInfo(config.timezone))


def plan_baseline(config: Config, host: str, warehouse: Warehouse, choice: Choice, nights: int) -> Plan:
    """Plans the jobs that the last `nights` nights lack on the present driver."""
    today = config.night_of(utc_now())
    last = today if scheduled_at(config, today) <= utc_now() else today - timedelta(days=1)
    moments = [scheduled_at(config, last - timedelta(days=back)) for back in range(nights)]
    backfills = [
        plan_backfill(config, host, warehouse, as_of=moment, choice=choice, repeats_factor=REPEATS_FACTOR)
        for moment in moments
    ]
    if not backfills[0].date.targets:
        raise InputError("\n".join([*backfills[0].plan.problems, "no suite has a case for this choice"]))
    jobs: dict[tuple[str, str | None], Job] = {}
    for job in (job for backfill in backfills for job in backfill.plan.jobs):
        jobs.setdefault((job.case, job.revision.commit if job.revision else None), job)
    extent = (
        f"Baseline for a backfill of {config.night_of(moments[-1])} to {last}:"
        f" {len(jobs)} jobs were lacking, at {REPEATS_FACTOR} times the usual repeats."
    )
    notes = (extent, *backfills[0].date.notes)
    return backfills[0].plan.replace(jobs=tuple(jobs.values()), notes=notes)


def measure_baseline(config: Config, host: str, warehouse: Warehouse, choice: Choice, nights: int) -> Summary:
    """Runs and stores the jobs of `plan_baseline`."""
    if refusal := read_host_state(host).refusal:
        raise InputError(f"nothing can be measured while {refusal}")
    plan = plan_baseline(config, host, warehouse, choice, nights)
    if not plan.jobs:
        return store_and_summarise(plan, warehouse)
    with host_taken(config, host, Purpose.BACKFILL, spool_folder()) as session:
        carry_out(config, plan, spool_folder())
    return store_and_summarise(plan, warehouse, session.results)
