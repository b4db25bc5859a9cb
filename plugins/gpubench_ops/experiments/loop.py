"""The one loop: a case on two sides, in adjacent and balanced pairs, until a stop rule says enough.

It needs no warehouse. Its results wait in a folder, and name their experiment, pair and side.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from gpubench_ops.analysis.change import change_between
from gpubench_ops.config import Config
from gpubench_ops.errors import JobFailed, TemporaryError
from gpubench_ops.host import locks
from gpubench_ops.llama.build.git_mirror import GitMirror
from gpubench_ops.night.environments import beside
from gpubench_ops.night.running import run_job
from gpubench_ops.quality import gate
from gpubench_ops.records import Job, Metric, Point, Purpose, Result, Revision, Status, Task, new_id, utc_now
from gpubench_ops.records.change import Change, Observation, Pair, observations_of
from gpubench_ops.records.commits import SNAPSHOT_PREFIX
from gpubench_ops.records.job import PairPosition, SideName

# A few processes in a hundred crash or hang by chance, so a side fails only once it has done so this often.
FAILURES_TO_BELIEVE = 3
_SIDES: tuple[SideName, SideName] = ("old", "new")


class OutOfTime(TemporaryError):
    """The time is spent, or the host is wanted back. What was measured is kept."""


@dataclass
class Experiment:
    """One case on two sides, with what has been measured of it."""

    old: Job
    new: Job
    id: str = field(default_factory=new_id)
    pairs: dict[Point, list[Pair]] = field(default_factory=lambda: defaultdict(list))
    pairs_run: int = 0
    results: list[tuple[Result, Result]] = field(default_factory=list)

    def change(self, point: Point, metric: Metric, alpha: float) -> Change:
        pairs = self.pairs[point]
        return change_between(
            [a for a, _ in pairs], [b for _, b in pairs], metric, "adjacent pairs", alpha=alpha
        )

    def next_order(self) -> Sequence[SideName]:
        """Says which side goes first. Each two pairs are one AB and one BA, in random order, so drift cancels."""
        block, second = divmod(self.pairs_run, 2)
        return _SIDES if random.Random(f"{self.id} {block}").randrange(2) == second else _SIDES[::-1]


# Called before each pair, and after the last. It returns the points that want another pair.
StopRule = Callable[[Experiment], Sequence[Point]]


def is_settled(change: Change) -> bool:
    """Tells whether more pairs would add nothing: the change is decided, or a side has lacked a value often enough."""
    if change.change_pct is not None:
        return change.outcome != "undecided"
    unbuilt = Status.BUILD_FAILED in (change.old_basis.failure, change.new_basis.failure)
    return (
        unbuilt or change.pairs - min(change.old_basis.values, change.new_basis.values) >= FAILURES_TO_BELIEVE
    )


def at_commit(job: Job, commit: str) -> Job:
    """Returns the job with this commit built in place of its llama.cpp. One that cannot be had fails as a build."""
    recipe = job.environment.recipe
    try:
        if recipe is None:
            raise JobFailed(Status.BUILD_FAILED, f"{job.environment.label} has no `source` to build from")
        if commit.startswith(SNAPSHOT_PREFIX):
            revision = Revision(source=recipe.source, commit=commit)
        elif recipe.source.archive:
            raise JobFailed(Status.BUILD_FAILED, f"an archive has no commit {commit}")
        else:
            revision = GitMirror(recipe.source).revision(commit)
    except JobFailed as failure:
        return job.replace(revision=None, source_error=failure.reason)
    return job.replace(revision=revision, source_error=None)


@dataclass
class Experimenter:
    """Runs experiments for one purpose, a process at a time. Its methods raise OutOfTime."""

    config: Config
    purpose: Purpose
    folder: Path
    deadline: datetime | None = None
    _built: set[object] = field(default_factory=set)
    _warm: set[object] = field(default_factory=set)

    def run(self, experiment: Experiment, rule: StopRule) -> None:
        if not (points := rule(experiment)):
            return
        jobs = dict(zip(_SIDES, (experiment.old, experiment.new), strict=True))
        self._build(jobs.values())
        with locks.kept():
            while points:
                ran = {}
                for side in experiment.next_order():
                    position = PairPosition(experiment=experiment.id, pair=experiment.pairs_run, side=side)
                    ran[side] = self._process(jobs[side].replace(position=position), points)
                old, new = observations([ran["old"], ran["new"]])
                for point in points:
                    experiment.pairs[point].append((old[point], new[point]))
                experiment.results.append((ran["old"], ran["new"]))
                experiment.pairs_run += 1
                points = rule(experiment)

    def run_alone(self, job: Job, points: Sequence[Point]) -> dict[Point, Observation]:
        """Measures a case once, where there is no other side to pair it with."""
        return observations([self._process(job, points)])[0]

    def _build(self, jobs: Iterable[Job]) -> None:
        """Builds first, so that no build comes between the two halves of a pair."""
        for job in jobs:
            if job.revision and (key := (job.environment.label, job.revision.commit)) not in self._built:
                self._attempt(beside(job, Task.BUILD, "llama.cpp"))
                self._built.add(key)

    def _process(self, job: Job, points: Sequence[Point]) -> Result:
        key = (job.case, job.revision.commit if job.revision else None)
        # A failure here is an answer, so it counts as known and is not retried.
        once = job.replace(points=points, known_failures=points, repeats=1, warm_up=key not in self._warm)
        result = self._attempt(once)
        self._warm.add(key)
        return result

    def _attempt(self, job: Job) -> Result:
        if self.deadline and utc_now() >= self.deadline:
            raise OutOfTime("the time for re-runs is spent")
        job = job.replace(id=new_id(), purpose=self.purpose, deadline=self.deadline, expected_s=None)
        result = run_job(job, self.folder, idle_wait_s=60 * self.config.hosts[job.host].idle_wait_minutes)[0]
        if result.status in (Status.DEFERRED, Status.CANCELLED):
            raise OutOfTime(result.detail)
        return result


def observations(results: Sequence[Result]) -> list[dict[Point, Observation]]:
    """Returns what each result says of its points, once the quality gate has seen it."""
    quarantine = gate.quarantine(results)
    return [
        observations_of(result, {at: why for (id_, at), why in quarantine.items() if id_ == result.id})
        for result in results
    ]
