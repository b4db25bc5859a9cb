"""What a backfill wants measured, and how much of it has been."""

import fnmatch
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from pydantic import AwareDatetime, Field, ValidationError
from sqlalchemy import func, select
from sqlalchemy.orm import Session, aliased

from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.records import Job, Measurement, Purpose, Record, Result, Status, utc_now
from gpubench_ops.records.commits import SHORTEST_COMMIT, same_commit
from gpubench_ops.records.earlier_releases import from_file
from gpubench_ops.runner.attempt import RESULT_FILE, without_secrets
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.warehouse.results import StoredResult, read_results
from gpubench_ops.warehouse.tables.results import FingerprintRow, ResultRow

# What an upgrade can change, and a survey sees before anything runs. The first that differs names the change.
_STACK = (
    *("driver", "kernel", "firmware_*", "kernel_options", "variables", "llama_settings", "power_limit_w"),
    *("performance_level", "gtt_gib", "cpu_governor", "image", "os"),
)
_ALWAYS_SEEN = ("driver", "image", "kernel")  # so one that is missing is a difference too
INTERRUPTED = (Status.DEFERRED, Status.CANCELLED)
# These say that the job did not reach the driver, and nothing of how the driver does.
SAYS_NOTHING = (*INTERRUPTED, Status.BUILD_FAILED, Status.ENVIRONMENT_ERROR, Status.CPU_FALLBACK)

# Other runs may have used other programs, or a single process, under the environment's name.
_COMPARABLE = [Purpose.NIGHTLY.value, Purpose.BACKFILL.value]
_LATEST_RESULTS = 60

Value = TypeVar("Value")


class Target(Record):
    """A case at one llama.cpp commit, on its environment's driver, kernel, firmware and settings as they are now."""

    job: Job
    stack: dict[str, str]  # empty if the environment does not start
    commit: str | None  # None where it is unknown, or the suite runs no llama.cpp
    baseline: Job | None = None  # the same case in the environment's `baseline`
    planned_at: AwareDatetime = Field(default_factory=utc_now)  # another driver that ran later is no old one
    # What `gpubench baseline` measured the case on, and when.
    old_stack: dict[str, str] = {}
    old_until: AwareDatetime | None = None

    @classmethod
    def of(cls, job: Job, surveyed: Mapping[str, str], baseline: Job | None = None) -> "Target":
        own = surveyed.get("build") if all_suites()[job.suite].needs.programs else None
        commit = job.revision.commit if job.revision else own
        return cls(job=job, stack=stack_in(surveyed), commit=commit, baseline=baseline)

    def revised_by(self, now: "Target") -> "Target":
        """Returns it as its environment is now, which `now` has just seen. Its old driver stays the same."""
        ours, theirs = self.job, now.job
        if ours.id == theirs.id:
            return self.replace(
                job=theirs, stack=now.stack, commit=now.commit, baseline=now.baseline or self.baseline
            )
        is_same_place = (ours.environment.label, ours.gpu.name) == (theirs.environment.label, theirs.gpu.name)
        if not (is_same_place and now.stack):
            return self
        both_run_its_own = all(
            all_suites()[job.suite].needs.programs and not job.environment.build for job in (ours, theirs)
        )
        return self.replace(stack=now.stack, commit=now.commit if both_run_its_own else self.commit)

    def without_secrets(self) -> "Target":
        return self.replace(
            job=without_secrets(self.job), baseline=self.baseline and without_secrets(self.baseline)
        )

    def with_references(self) -> "Target":
        """Holds its output to what the same commit gave in the baseline, or else here on an earlier driver."""
        jobs = [job for job in (self.baseline, self.job) if job]
        names = [job.reference_at(self.commit) for job in jobs]
        # An old commit may have had other output than today's, and rightly so.
        names[1:1] = [] if self.job.revision else [job.case for job in jobs]
        return self.replace(job=self.job.replace(references=names))

    def same_commit(self, result: Result) -> bool:
        ours, theirs = self.commit, result.fingerprint.build
        if not (ours and theirs):
            return not ours and not self.job.source_error
        return same_commit(ours, theirs)

    def same_stack(self, result: Result) -> bool:
        return bool(self.stack) and is_same_stack(stack_of(result), self.stack)

    def was_its_baseline(self, result: Result) -> bool:
        """Tells whether it ran on what `gpubench baseline` saw. An image may have been rebuilt each night."""
        ours, theirs = (stack | {"image": ""} for stack in (self.old_stack, stack_of(result)))
        return bool(self.old_until and result.started_at <= self.old_until) and is_same_stack(ours, theirs)

    def is_met_by(self, result: Result) -> bool:
        job = result.job
        same_case = (job.case, job.suite_version) == (self.job.case, self.job.suite_version)
        return (
            same_case and job.purpose in _COMPARABLE and self.same_commit(result) and self.same_stack(result)
        )


def stack_in(fields: Mapping[str, Value]) -> dict[str, Value]:
    return {name: fields[name] for pattern in _STACK for name in fnmatch.filter(sorted(fields), pattern)}


def stack_of(result: Result) -> dict[str, str]:
    return stack_in(result.fingerprint.flat())


def is_same_stack(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return all(one.get(name) == other.get(name) for name in _ALWAYS_SEEN) and not changed_fields(one, other)


def results_of(session: Session, job: Job, commit: str | None) -> list[StoredResult]:
    """The case's latest nightly and backfill results, at this commit if one is given. Oldest first."""
    row, fingerprint = aliased(ResultRow), aliased(FingerprintRow)
    ids = select(row.id).where(row.case == job.case, row.purpose.in_(_COMPARABLE))
    if commit:
        ids = ids.join(fingerprint, fingerprint.id == row.fingerprint_id).where(
            func.substr(fingerprint.build, 1, SHORTEST_COMMIT) == commit[:SHORTEST_COMMIT]
        )
    latest = session.scalars(ids.order_by(row.started_at.desc()).limit(_LATEST_RESULTS)).all()
    found = read_results(session, ResultRow.id.in_(latest)) if latest else []
    return [stored for stored in found if stored.result.job.suite_version == job.suite_version]


def spooled_results() -> list[StoredResult]:
    """Read these before the warehouse: a result moves from here to there."""
    found = []
    for path in spool_folder().glob(f"*/{RESULT_FILE}"):
        with suppress(OSError, ValidationError):
            found.append(StoredResult(from_file(Result, path.read_bytes()), {}))
    return found


def _settles(measurement: Measurement, result: Result) -> bool:
    """A failure settles a point too: it is an answer, and a repeat must cost nothing."""
    if measurement.value is not None and result.status in INTERRUPTED:
        return len(measurement.samples) >= result.job.repeats
    return measurement.status not in SAYS_NOTHING


def lacking(
    session: Session,
    target: Target,
    spooled: Sequence[StoredResult],
    *,
    thorough: bool = False,
    failures_too: bool = False,
) -> Job | None:
    """Returns the target's job, cut down to the points that have no answer yet.

    With `thorough`, a stored result with too few repeats does not count. With `failures_too`, nor does a failure.
    """
    job = target.job
    settled = {
        measurement.point
        for stored in (*spooled, *results_of(session, job, target.commit))
        if target.is_met_by(stored.result) and not (thorough and stored.result.job.repeats < job.repeats)
        for position, measurement in enumerate(stored.result.measurements)
        if position not in stored.quarantined
        and _settles(measurement, stored.result)
        and not (failures_too and measurement.is_failure)
    }
    wanted = [point for point in job.points if point.watched] or job.points
    if settled.issuperset(wanted):
        return None
    if not all_suites()[job.suite].independent_points:
        return job
    return job.replace(points=tuple(point for point in job.points if point not in settled))
