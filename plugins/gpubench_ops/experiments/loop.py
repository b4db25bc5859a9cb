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
from gpubench_ops.analysis.verdict.trials import FAILURES_TO_BELIEVE
from gpubench_ops.config import Config
from gpubench_ops.errors import TemporaryError
from gpubench_ops.host import locks
from gpubench_ops.night.environments import build_of
from gpubench_ops.night.running import run_job
from gpubench_ops.quality import gate
from gpubench_ops.records import Job, Metric, Point, Result, Status, new_id, utc_now
from gpubench_ops.records.change import Change, Pair, observations_of
from gpubench_ops.records.job import PairPosition, SideName
from gpubench_ops.runner.registry import all_suites

_SIDES: tuple[SideName, SideName] = ("old", "new")


class OutOfTime(TemporaryError):
    """The time is spent, or the host is wanted back. What was measured is kept."""


@dataclass
class Experiment:
    """One case on two sides, with what has been measured of it."""

    old: Job
    new: Job
    id: str = field(default_factory=new_id)
    builds: tuple[str | None, str | None] = (None, None)  # their names, where verdicts are to find the pairs
    pairs: dict[Point, list[Pair]] = field(default_factory=lambda: defaultdict(list))
    pairs_run: int = 0
    results: list[tuple[Result, Result]] = field(default_factory=list)

    @classmethod
    def apart(cls, old: Job, new: Job) -> "Experiment":
        """Returns one that is no part of a case's history: the new side's output is held to the old side's."""
        id_ = new_id()
        return cls(old.replace(references=[id_]), new.replace(references=[id_]), id_)

    def change(self, point: Point, metric: Metric, alpha: float) -> Change:
        pairs = self.pairs[point]
        return change_between(
            [a for a, _ in pairs], [b for _, b in pairs], metric, "adjacent pairs", alpha=alpha
        )

    def next_order(self) -> Sequence[SideName]:
        """Says which side goes first. Each two pairs are one AB and one BA, in random order, so drift cancels."""
        if all_suites()[self.new.suite].holds_to_reference:  # the old side records it, if there is none
            return _SIDES
        block, second = divmod(self.pairs_run, 2)
        return _SIDES if random.Random(f"{self.id} {block}").randrange(2) == second else _SIDES[::-1]


# Called before each pair, and after the last. It returns the points that want another pair.
StopRule = Callable[[Experiment], Sequence[Point]]


def is_settled(change: Change) -> bool:
    """Tells whether more pairs would add nothing: the change is decided, or a side has lacked a value often enough."""
    if change.has_values:
        return change.outcome != "undecided"
    unbuilt = Status.BUILD_FAILED in (change.old_basis.failure, change.new_basis.failure)
    return (
        unbuilt or change.pairs - min(change.old_basis.values, change.new_basis.values) >= FAILURES_TO_BELIEVE
    )


def run_pairs(
    experiment: Experiment, rule: StopRule, process: Callable[[Job], Result], *, gated: bool = False
) -> None:
    """Runs pairs until the rule wants no more. With `gated`, the rule sees only what the quality gate passes."""
    jobs = dict(
        zip(_SIDES, zip((experiment.old, experiment.new), experiment.builds, strict=True), strict=True)
    )
    with locks.kept():
        while points := rule(experiment):
            ran = {}
            for side in experiment.next_order():
                job, build = jobs[side]
                position = PairPosition(
                    experiment=experiment.id, pair=experiment.pairs_run, side=side, build=build
                )
                ran[side] = process(
                    job.replace(position=position, points=[p for p in points if p in job.points])
                )
            both = ran["old"], ran["new"]
            quarantine = gate.quarantine(both) if gated else {}
            old, new = (
                observations_of(
                    result, {at: why for (id_, at), why in quarantine.items() if id_ == result.id}
                )
                for result in both
            )
            for point in (point for point in points if point in old and point in new):
                experiment.pairs[point].append((old[point], new[point]))
            experiment.results.append(both)
            experiment.pairs_run += 1


@dataclass
class Experimenter:
    """Runs experiments beside the night's, a process at a time. Its methods raise OutOfTime."""

    config: Config
    folder: Path
    deadline: datetime | None = None
    gated: bool = True  # false where the results are judged only once they are stored
    warms_up: bool = True  # whether a build's first process is preceded by one that is not counted
    repeats: int = 1  # processes for each side of a pair
    _built: set[object] = field(default_factory=set)
    _warm: set[object] = field(default_factory=set)

    def run(self, experiment: Experiment, rule: StopRule) -> None:
        self._build([experiment.old, experiment.new])
        run_pairs(experiment, rule, self._process, gated=self.gated)

    def run_alone(self, job: Job) -> None:
        """Measures a case once, where there is no other side to pair it with."""
        self._process(job)

    def _build(self, jobs: Iterable[Job]) -> None:
        """Builds first, so that no build comes between the two halves of a pair."""
        for job in jobs:
            if job.revision and job.build_key not in self._built:
                self._attempt(build_of(job))
                self._built.add(job.build_key)

    def _process(self, job: Job) -> Result:
        key = (job.case, job.revision.commit if job.revision else job.kept or job.environment.bin_dir)
        # A failure here is an answer, so it counts as known and is not retried.
        result = self._attempt(
            job.replace(
                known_failures=job.points,
                repeats=self.repeats,
                warm_up=self.warms_up and key not in self._warm,
            )
        )
        self._warm.add(key)
        return result

    def _attempt(self, job: Job) -> Result:
        if self.deadline and utc_now() >= self.deadline:
            raise OutOfTime("the time for re-runs is spent")
        job = job.replace(id=new_id(), deadline=self.deadline, expected_s=None)
        result = run_job(job, self.folder, idle_wait_s=60 * self.config.hosts[job.host].idle_wait_minutes)[0]
        if result.status in (Status.DEFERRED, Status.CANCELLED):
            raise OutOfTime(result.detail)
        return result
