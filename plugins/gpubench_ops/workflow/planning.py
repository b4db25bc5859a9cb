"""Plans one host's night."""

import logging
import statistics
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta

from gpubench_ops.config import Config
from gpubench_ops.errors import InputError
from gpubench_ops.llama.model_files import shards
from gpubench_ops.records import Job, Purpose, Record, utc_now
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.cases import CasePast, read_case_pasts
from gpubench_ops.workflow.cases import Candidate, Catalogue, Selection, with_revisions
from gpubench_ops.workflow.environments import Surveys, build_jobs
from gpubench_ops.workflow.known_failures import rest_known_failures
from gpubench_ops.workflow.rotation import MEASURING_SHARE, expected_s, rotate
from gpubench_ops.workflow.spool import spool_plan

log = logging.getLogger(__name__)

_FIRST_BUILD_S = 600


class Deferral(Record):
    job: Job
    reason: str


class Plan(Record):
    host: str
    night: date
    builds: tuple[Job, ...] = ()
    jobs: tuple[Job, ...] = ()  # in the order to run them
    deferred: tuple[Deferral, ...] = ()
    problems: tuple[str, ...] = ()
    window_ends: datetime | None = None

    @property
    def hours(self) -> float:
        return sum(job.expected_s or 0 for job in (*self.builds, *self.jobs)) / 3600

    def announce(self) -> None:
        """Puts it on record, so that a job that never answers is seen to be missing."""
        deferred = {deferral.job.id: deferral.reason for deferral in self.deferred}
        spool_plan([*self.jobs, *(deferral.job for deferral in self.deferred)], deferred)


def plan_all(catalogue: Catalogue, jobs: Sequence[Job], as_of: datetime | None = None) -> Plan:
    """Just these jobs, with no window: for runs that somebody asked for."""
    resolved = with_revisions(jobs, as_of)
    return Plan(
        host=catalogue.host,
        night=catalogue.night,
        builds=tuple(build_jobs(resolved)),
        jobs=tuple(resolved),
        problems=tuple(catalogue.problems),
    )


def plan_night(
    config: Config,
    host: str,
    warehouse: Warehouse | None,
    *,
    as_of: datetime,
    started: datetime | None = None,
    suites: Sequence[str] = (),
    resolve: bool = True,
) -> Plan:
    """Without a warehouse there is no past to go by, and every case counts as due."""
    night = config.night_of(as_of)
    catalogue = Catalogue(config, host, night, Purpose.NIGHTLY, Selection(suites=suites))
    candidates = catalogue.candidates()
    pasts: dict[str, CasePast] = {}
    resting: list[Deferral] = []
    if warehouse:
        with warehouse.reading() as session:
            pasts = read_case_pasts(session, host, night)
        candidates, resting = _rest_known_failures(warehouse, candidates)
    candidates = [
        Candidate(_with_expectations(c.job, pasts.get(c.job.case)), c.every_days) for c in candidates
    ]
    window = timedelta(hours=config.hosts[host].window_hours)
    started = started or utc_now()
    builds_s = {job.case: _build_s(pasts.get(job.case)) for job in build_jobs([c.job for c in candidates])}
    left_s = (started + window * MEASURING_SHARE - utc_now()).total_seconds()
    rotation = rotate(candidates, pasts, night, left_s - sum(builds_s.values()))
    jobs = [
        job.model_copy(update={"deadline": started + window * (1 if job.pinned else MEASURING_SHARE)})
        for job in (with_revisions(rotation.tonight, as_of) if resolve else rotation.tonight)
    ]
    builds = [
        job.model_copy(update={"expected_s": builds_s[job.case], "deadline": started + window})
        for job in build_jobs(jobs)
    ]
    pinned_s = sum(job.expected_s or 0 for job in jobs if job.pinned)
    if pinned_s > window.total_seconds() * MEASURING_SHARE:
        catalogue.problems.append(
            f"the pinned cases alone take {pinned_s / 3600:.1f} hours: pin fewer, or raise window_hours"
        )
    return Plan(
        host=host,
        night=night,
        builds=tuple(builds),
        jobs=tuple(jobs),
        deferred=(*resting, *(Deferral(job=job, reason=reason) for job, reason in rotation.deferred)),
        problems=tuple(catalogue.problems),
        window_ends=started + window,
    )


def _rest_known_failures(
    warehouse: Warehouse, candidates: Sequence[Candidate]
) -> tuple[list[Candidate], list[Deferral]]:
    surveys = Surveys()
    active, resting = [], []
    with warehouse.reading() as session:
        for candidate in candidates:
            rested = rest_known_failures(session, candidate.job, lambda job=candidate.job: surveys.of(job))  # type: ignore[misc]
            if rested.reason and not rested.job.points:
                resting.append(Deferral(job=candidate.job, reason=rested.reason))
            else:
                active.append(Candidate(rested.job, candidate.every_days))
    return active, resting


def _build_s(past: CasePast | None) -> float:
    return statistics.median(past.durations_s) if past else _FIRST_BUILD_S


def _with_expectations(job: Job, past: CasePast | None) -> Job:
    size_mib = 0.0
    with suppress(InputError, OSError):  # measuring will report it
        size_mib = (
            sum(file.stat().st_size for file in shards(job.model.path)) / 2**20 if job.model.path else 0
        )
    memory = (past and past.peak_vram_mib) or size_mib or None
    return job.model_copy(
        update={"expected_s": expected_s(job, past, size_mib / 1024), "expected_mib": memory}
    )
