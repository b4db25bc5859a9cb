"""Plans one host's night."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import partial

from pydantic import Field
from sqlalchemy import select

from gpubench_ops.alerts.needs import needed_builds
from gpubench_ops.config import Config
from gpubench_ops.config.alert_settings import Budget
from gpubench_ops.errors import InputError
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.gguf.model_files import shards
from gpubench_ops.night.cases import Candidate, CaseSelection, Catalogue, with_revisions
from gpubench_ops.night.controls import with_controls
from gpubench_ops.night.environments import Surveys, build_jobs
from gpubench_ops.night.good_outputs import with_good_outputs
from gpubench_ops.night.host_state import read_host_state
from gpubench_ops.night.known_failures import rest_known_failures
from gpubench_ops.night.model_names import follow_aliases
from gpubench_ops.night.rotation import (
    DOES_NOT_FIT,
    MEASURING_SHARE,
    BookedTime,
    Rotation,
    Turn,
    expected_s,
    rotate,
)
from gpubench_ops.night.running import WINDOW_CLOSED
from gpubench_ops.night.spool import spool_plan
from gpubench_ops.records import Job, Purpose, Record, utc_now
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.cases import CasePast, read_case_pasts
from gpubench_ops.warehouse.joining import current_names
from gpubench_ops.warehouse.loading import series_key
from gpubench_ops.warehouse.tables.results import Series

_FIRST_BUILD_S = 600
_MOST_LISTED = 10
_TOO_LATE = (
    "Nothing runs: this night's window closed at {:%Y-%m-%d %H:%M %Z}, before the run began."
    " Trigger the DAG to run a night now, or wait for the next."
)


class Deferral(Record):
    job: Job
    reason: str


class Plan(Record):
    host: str
    night: date
    purpose: Purpose = Purpose.NIGHTLY
    builds: tuple[Job, ...] = ()
    jobs: tuple[Job, ...] = ()  # in the order to run them
    deferred: tuple[Deferral, ...] = ()
    turn: Turn = Turn()
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    budgets: tuple[Budget, ...] = ()
    empty_suites: tuple[str, ...] = ()  # named for this night, and with no case, due or not
    started: datetime = Field(default_factory=utc_now)
    window_ends: datetime | None = None

    @property
    def hours(self) -> float:
        return BookedTime.of((*self.builds, *self.jobs)).seconds / 3600

    def deferred_in_brief(self) -> list[tuple[str, str]]:
        """Returns each deferred job's label and reason, with one row for many that share a reason."""
        groups: dict[str, list[Deferral]] = defaultdict(list)
        for one in self.deferred:
            groups[f"they {DOES_NOT_FIT}" if one.reason.endswith(DOES_NOT_FIT) else one.reason].append(one)
        return [
            row
            for reason, own in groups.items()
            for row in (
                [(f"{len(own)} cases", reason)]
                if len(own) > _MOST_LISTED
                else [(one.job.label, one.reason) for one in own]
            )
        ]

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
        purpose=catalogue.purpose,
        builds=tuple(build_jobs(resolved)),
        jobs=tuple(resolved),
        problems=tuple(catalogue.problems),
        budgets=catalogue.config.alerts.budgets,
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
    """The window opens at `started`. Without a warehouse there is no past, and every case counts as due.

    With `resolve` off it only looks ahead: it asks no source for its commit, and starts no environment.
    """
    night, state, started = config.night_of(as_of), read_host_state(host), started or utc_now()
    purpose = Purpose.BACKFILL if state.is_old_night(night) else Purpose.NIGHTLY
    pasts: dict[str, CasePast] = {}
    if warehouse:
        with warehouse.reading() as session:
            pasts, renamed = read_case_pasts(session, host, night), current_names(session, "model")
        follow_aliases(host, config.hosts[host].models, renamed)
    catalogue = Catalogue(config, host, night, purpose, CaseSelection(suites=suites))
    candidates = catalogue.candidates()
    empty = tuple(name for name in suites if all(one.job.suite != name for one in candidates))
    catalogue.problems += [f"the suite {name} has no case on {host}" for name in empty]
    resting: list[Deferral] = []
    surveys = Surveys()
    if warehouse:
        candidates = [
            _as_before(warehouse, c) if c.job.model.path and c.job.model in catalogue.lost else c
            for c in candidates
        ]
        candidates, resting = _rest_known_failures(warehouse, candidates, surveys if resolve else None)
    candidates = _with_expectations(candidates, pasts)
    window = timedelta(hours=config.hosts[host].window_hours)
    builds_s = {job.case: _build_s(pasts.get(job.case)) for job in build_jobs([c.job for c in candidates])}
    left_s = (started + window * MEASURING_SHARE - max(started, utc_now())).total_seconds()
    # A first build's time is a guess, which must not use up a short window.
    rotation = rotate(candidates, pasts, night, max(left_s - sum(builds_s.values()), left_s / 4))
    refusal = state.refusal or (WINDOW_CLOSED if utc_now() >= started + window else None)
    if refusal and resolve:
        due = [*rotation.tonight, *(job for job, _ in rotation.deferred)]
        rotation = Rotation([], [(job, refusal) for job in due], [])
    jobs = [
        job.replace(deadline=started + window * (1 if job.pinned else MEASURING_SHARE))
        for job in (with_revisions(rotation.tonight, as_of) if resolve else rotation.tonight)
    ]
    if warehouse and resolve and purpose is Purpose.NIGHTLY:
        with warehouse.reading() as session:
            jobs = with_good_outputs(session, jobs)
            if config.alerts.control:
                build_cache.protect(needed_builds(session))
                jobs = with_controls(session, jobs, surveys)
    builds = [
        job.replace(expected_s=builds_s[job.case], deadline=started + window) for job in build_jobs(jobs)
    ]
    return Plan(
        host=host,
        night=night,
        purpose=purpose,
        builds=tuple(builds),
        jobs=tuple(jobs),
        deferred=(*resting, *(Deferral(job=job, reason=reason) for job, reason in rotation.deferred)),
        turn=rotation.turn,
        problems=(*catalogue.problems, *_overfull(rotation, pasts, window)),
        notes=(f"Nothing runs while {state.refusal}.",)
        if state.refusal
        else (_TOO_LATE.format(started + window),) * bool(refusal),
        budgets=config.alerts.budgets,
        empty_suites=empty,
        started=started,
        window_ends=started + window,
    )


def _overfull(rotation: Rotation, pasts: Mapping[str, CasePast], window: timedelta) -> list[str]:
    pinned_s = BookedTime.of(job for job in rotation.tonight if job.pinned).seconds
    if pinned_s > window.total_seconds() * MEASURING_SHARE:
        return [f"the pinned cases alone take {pinned_s / 3600:.1f} hours: pin fewer, or raise window_hours"]
    return [
        f"{job.label} needs more time than the night has left: pin fewer, or raise window_hours"
        for job in rotation.too_long
        if job.case in pasts  # else it is only a guess
    ]


def _as_before(warehouse: Warehouse, lost: Candidate) -> Candidate:
    """Keeps a lost model's job to the series that it has.

    Without the file a suite guesses its points, and the failure of one that it never measures would not end.
    """
    points = {series_key(lost.job, point): point for point in lost.job.points}
    with warehouse.reading() as session:
        known = set(session.scalars(select(Series.key).where(Series.key.in_(points))))
    kept = [point for key, point in points.items() if key in known]
    return Candidate(lost.job.replace(points=kept)) if any(point.watched for point in kept) else lost


def _rest_known_failures(
    warehouse: Warehouse, candidates: Sequence[Candidate], surveys: Surveys | None
) -> tuple[list[Candidate], list[Deferral]]:
    active, resting = [], []
    with warehouse.reading() as session:
        for candidate in candidates:
            job = candidate.job
            rested = rest_known_failures(session, job, partial(surveys.of, job) if surveys else dict)
            if rested.reason and not rested.job.points:
                resting.append(Deferral(job=job, reason=rested.reason))
            else:
                active.append(Candidate(rested.job, candidate.every_days))
    return active, resting


def _build_s(past: CasePast | None) -> float:
    return statistics.median(past.durations_s) if past and past.durations_s else _FIRST_BUILD_S


def _size_mib(job: Job) -> float:
    with suppress(InputError, OSError):  # measuring will report it
        return sum(file.stat().st_size for file in shards(job.model.path)) / 2**20 if job.model.path else 0
    return 0


def _family(job: Job) -> str:
    with suppress(InputError, OSError):
        return read_metadata(str(job.model.path)).architecture if job.model.path else ""
    return ""


def _with_expectations(candidates: Sequence[Candidate], pasts: Mapping[str, CasePast]) -> list[Candidate]:
    def work(job: Job) -> tuple[str, ...]:
        return *job.work, job.gpu.name

    anywhere_s: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for job in (candidate.job for candidate in candidates):
        anywhere_s[work(job)] += pasts.get(job.case, CasePast()).durations_s
    by_model = {candidate.job.model: candidate.job for candidate in candidates}
    models, expecting = {model: (_family(job), _size_mib(job)) for model, job in by_model.items()}, []
    for candidate in candidates:
        job, past = candidate.job, pasts.get(candidate.job.case)
        family, size_mib = models[job.model]
        job = job.replace(
            expected_s=expected_s(job, past, size_mib / 1024, anywhere_s[work(job)]),
            expected_mib=(past and past.peak_vram_mib) or size_mib or None,
        )
        expecting.append(Candidate(job, candidate.every_days, family, size_mib))
    return expecting
