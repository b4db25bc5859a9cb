"""Runs a stored job again on today's machine, a process at a time, with any build."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from gpubench_ops.config import Config
from gpubench_ops.errors import JobFailed, TemporaryError
from gpubench_ops.llama.build.git_mirror import GitMirror
from gpubench_ops.night.running import run_job
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Job, Point, Purpose, Revision, Status, new_id, utc_now
from gpubench_ops.records.commits import SNAPSHOT_PREFIX
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import read_result


class OutOfTime(TemporaryError):
    """The budget is spent, or the host is wanted back. What was measured is stored, and goes on later."""


@dataclass(frozen=True)
class Reading:
    values: dict[Point, float]  # only those that passed the gate
    status: Status
    detail: str | None


class Rerunner:
    def __init__(
        self, config: Config, warehouse: Warehouse, purpose: Purpose, deadline: datetime | None
    ) -> None:
        self.config = config
        self.warehouse = warehouse
        self._purpose = purpose
        self._deadline = deadline
        self._warm: set[tuple[str, str | None]] = set()

    def job_of(self, result_id: str) -> tuple[Job, str | None]:
        """The result's job and build. The environment is the config's, since a stored one lacks its secrets."""
        with self.warehouse.reading() as session:
            stored = read_result(session, result_id)
        assert stored
        job = stored.result.job
        configured = self.config.environments(job.host) if job.host in self.config.hosts else []
        environment = next((e for e in configured if e.label == job.environment.label), None)
        if environment is None:
            raise JobFailed(Status.ENVIRONMENT_ERROR, f"the config no longer has {job.environment.label}")
        revision = job.revision
        if revision and environment.recipe:
            revision = revision.replace(source=environment.recipe.source)
        return job.replace(environment=environment, revision=revision), stored.result.fingerprint.build

    def run(self, job: Job, points: Sequence[Point], commit: str | None = None) -> Reading:
        """One process for each point. With a commit, that is built and run in place of the job's llama.cpp."""
        if self._deadline and utc_now() >= self._deadline:
            raise OutOfTime("the time for re-runs is spent")
        try:
            revision = revision_of(job, commit) if commit else job.revision
        except JobFailed as failure:
            return Reading({}, failure.status, failure.reason)
        key = (job.case, revision.commit if revision else None)
        again = {
            "id": new_id(),
            "purpose": self._purpose,
            "revision": revision,
            "source_error": None if revision else job.source_error,
            "points": tuple(points),
            "repeats": 1,
            "warm_up": key not in self._warm,
            "deadline": self._deadline,
            "expected_s": None,
            "known_failures": tuple(points),  # a failure here is an answer, so it is not retried
        }
        idle_wait_s = 60 * self.config.hosts[job.host].idle_wait_minutes
        result = run_job(job.replace(**again), spool_folder(), idle_wait_s=idle_wait_s)[0]
        load_spool(self.warehouse)
        if result.status in (Status.DEFERRED, Status.CANCELLED):
            raise OutOfTime(result.detail)
        self._warm.add(key)
        with self.warehouse.reading() as session:
            stored = read_result(session, result.id)
        values = {m.point: m.value for m in stored.valid if m.value is not None} if stored else {}
        return Reading(values, result.status, result.detail)

    def pair(self, job: Job, points: Sequence[Point], old: str, new: str) -> tuple[Reading, Reading]:
        """Adjacent processes in random order, so that the machine's drift favours neither build."""
        readings = {commit: self.run(job, points, commit) for commit in random.sample([old, new], 2)}
        return readings[old], readings[new]


def revision_of(job: Job, commit: str) -> Revision:
    if job.environment.recipe is None:
        raise JobFailed(Status.BUILD_FAILED, f"{job.environment.label} has no `source` to build from")
    source = job.environment.recipe.source
    if commit.startswith(SNAPSHOT_PREFIX):
        return Revision(source=source, commit=commit)
    if source.archive:
        raise JobFailed(Status.BUILD_FAILED, f"an archive has no commit {commit}")
    return GitMirror(source).revision(commit)
