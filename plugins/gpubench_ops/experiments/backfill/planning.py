"""Plans and runs one date of a backfill: that date's llama.cpp, on today's driver."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime

from sqlalchemy.orm import Session

from gpubench_ops.config import Config
from gpubench_ops.errors import InputError, JobFailed, TemporaryError
from gpubench_ops.experiments.backfill.last_baseline import last_baseline
from gpubench_ops.experiments.backfill.targets import Target, lacking, spooled_results
from gpubench_ops.experiments.choice import Choice, choose, in_baseline
from gpubench_ops.night.cases import with_revisions
from gpubench_ops.night.environments import Surveys
from gpubench_ops.night.host_state import read_host_state
from gpubench_ops.night.planning import Plan
from gpubench_ops.night.running import refused, run_job
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.records import Job, Purpose, Record, Result, Status, Task
from gpubench_ops.records.versions import names_version
from gpubench_ops.runner.attempt import without_secrets
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import read_results
from gpubench_ops.warehouse.tables.results import ResultRow

log = logging.getLogger(__name__)


class GaveWay(TemporaryError):
    """A backfill's job stopped for another run. What it had measured is in the spool."""


class WrongDriver(InputError):
    """The driver that was typed is not the one on the machine."""


class BackfillDate(Record):
    """What the verdict needs to know of one date on one host."""

    host: str
    night: date
    targets: tuple[Target, ...]
    notes: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()  # what should have a target, and has none
    is_planned: bool = True  # false where planning failed, so that the verdict names what it lacks


@dataclass(frozen=True)
class Backfill:
    plan: Plan  # only what is lacking
    date: BackfillDate

    def noting(self, note: str) -> "Backfill":
        return Backfill(
            self.plan.replace(notes=(note, *self.plan.notes)),
            self.date.replace(notes=(note, *self.date.notes)),
        )


def _on_driver(jobs: Sequence[Job], typed: str, surveys: Surveys) -> list[Job]:
    drivers = {job.environment.label: surveys.of(job).get("driver") for job in jobs}
    chosen = [job for job in jobs if names_version(typed, drivers[job.environment.label])]
    if jobs and not chosen:
        found = "; ".join(
            f"{name} has {driver or 'none that can be read'}" for name, driver in drivers.items()
        )
        raise WrongDriver(f"the driver was typed as {typed!r}, but on {jobs[0].host} {found}")
    return chosen


def _at_the_date(session: Session, jobs: Sequence[Job], as_of: datetime) -> list[Job]:
    """The very commit that the date's night built, if it ran: commit times alone may point at another."""
    if not jobs:
        return []
    row = ResultRow
    that_night = (row.night == jobs[0].night, row.host == jobs[0].host, row.purpose == Purpose.NIGHTLY.value)
    revisions = (s.result.job.revision for s in read_results(session, row.suite == Task.BUILD, *that_night))
    built = {revision.source: revision for revision in revisions if revision}
    known, unknown = [], []
    for job in jobs:
        recipe, shown = job.environment.recipe, without_secrets(job).environment.recipe
        if job.environment.build and recipe and shown and shown.source in built:
            revision = built[shown.source].replace(source=recipe.source)
            known.append(job.replace(revision=revision))
        else:
            unknown.append(job)
    return known + with_revisions(unknown, as_of)


def plan_backfill(
    config: Config,
    host: str,
    warehouse: Warehouse,
    *,
    as_of: datetime,
    choice: Choice,
    repeats_factor: int = 1,
    again: bool = False,
) -> Backfill:
    """With `again`, the plan has every case, and not only what is lacking."""
    night, surveys = config.night_of(as_of), Surveys()
    chosen = choose(config, host, night, Purpose.BACKFILL, choice, build_if_possible=True)
    jobs = _on_driver(chosen.jobs, choice.driver, surveys) if choice.driver else chosen.jobs
    jobs = [job.replace(repeats=job.repeats * repeats_factor) for job in jobs]
    with warehouse.reading() as session:
        jobs = _at_the_date(session, jobs, as_of)
    targets = [Target.of(job, surveys.of(job), in_baseline(config, job)).with_references() for job in jobs]
    unjudged = []
    if before := last_baseline(host):
        targets = [
            target.replace(old_stack=before.stacks[target.job.case], old_until=before.taken_at)
            if target.job.case in before.stacks
            else target
            for target in targets
        ]
        lost = before.labels.keys() - {job.case for job in jobs} if choice == before.choice else ()
        unjudged = sorted(f"The baseline has {before.labels[case]}, which no longer runs." for case in lost)
    spooled = spooled_results()
    with warehouse.reading() as session:
        left = [
            target.job if again else lacking(session, target, spooled, thorough=repeats_factor > 1)
            for target in targets
        ]
    once = dict.fromkeys(
        job.environment.label
        for job in jobs
        if all_suites()[job.suite].needs.programs and not job.environment.build
    )
    notes = (
        *chosen.notes,
        *(
            f"{label} can only run its own llama.cpp, so it is measured once, not for each date."
            for label in once
        ),
    )
    plan = Plan(
        host=host,
        night=night,
        purpose=Purpose.BACKFILL,
        jobs=tuple(job for job in left if job),
        problems=tuple(chosen.problems),
        notes=(*notes, f"{left.count(None)} of {len(left)} cases were measured already."),
    )
    shown = tuple(target.without_secrets() for target in targets)
    return Backfill(plan, BackfillDate(host=host, night=night, targets=shown, notes=notes, unjudged=unjudged))


def run_backfill_job(
    config: Config,
    warehouse: Warehouse | None,
    job: Job,
    *,
    again: bool = False,
    on_survey: Callable[[Target], None] = lambda _: None,
) -> list[Result]:
    """Measures what the job still lacks. If another run takes the host, it stops and raises GaveWay.

    With `again`, a failure is lacking too, and a job that lacks nothing is measured anew.
    `on_survey` is told what the job is about to run on, which may have changed since it was planned.
    """
    gave_way = False

    def give_way() -> None:
        nonlocal gave_way
        if read_host_state(job.host).ahead_of_backfills:
            gave_way = True
            raise JobFailed(Status.DEFERRED, "it gave way to another run on the host")

    left: Job | None = job
    if warehouse and not read_host_state(job.host).refusal:
        target, spooled = Target.of(job, Surveys().of(job)), spooled_results()
        if again:
            target = target.replace(baseline=in_baseline(config, job)).with_references()
        on_survey(target)
        with warehouse.reading() as session:
            left = lacking(session, target, spooled, failures_too=again) or (target.job if again else None)
    if left is None:
        return [refused(job, spool_folder(), JobFailed(Status.DEFERRED, "it has been measured meanwhile"))]
    log.info("%s, at the commit of %s", job.label, job.night)
    idle_wait_s = 60 * config.hosts[job.host].idle_wait_minutes
    results = run_job(left, spool_folder(), idle_wait_s=idle_wait_s, give_way=give_way)
    if gave_way:
        raise GaveWay(f"{job.label} gave way to another run on {job.host}")
    return results
