"""The one loop: a case on two sides, in adjacent and balanced pairs, until a stop rule says enough.

It needs no warehouse. Its results wait in a folder, and name their experiment, pair and side.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from gpubench_ops.analysis.change import change_between
from gpubench_ops.analysis.planned import PrecisionPlan
from gpubench_ops.analysis.verdict.trials import FAILURES_TO_BELIEVE
from gpubench_ops.config import Config
from gpubench_ops.errors import TemporaryError
from gpubench_ops.experiments.turns import Turns, with_server
from gpubench_ops.host import locks
from gpubench_ops.night.environments import build_of
from gpubench_ops.night.running import host_rules, run_job
from gpubench_ops.quality import gate
from gpubench_ops.records import Job, Metric, Point, Result, Status, content_id, new_id, utc_now
from gpubench_ops.records.change import Change, Method, Pair, observations_of
from gpubench_ops.records.job import PairPosition, SideName
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.runner.turns import take_turns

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
    turns: Turns = field(default_factory=Turns)

    @classmethod
    def apart(cls, old: Job, new: Job) -> "Experiment":
        """Returns one that is no part of a case's history: the new side's output is held to the old side's."""
        id_ = new_id()
        return cls(old.replace(references=[id_]), new.replace(references=[id_]), id_)

    def evidence(self, point: Point) -> tuple[Method, list[Pair]]:
        """Returns the one method that speaks for a point, and its pairs."""
        turns = self.turns.pairs[point]
        return ("turns", turns) if turns and self.takes_turns(point) else ("processes", self.pairs[point])

    def change(self, point: Point, metric: Metric, plan: PrecisionPlan, alpha: float) -> Change:
        method, pairs = self.evidence(point)
        old, new = ([pair[side] for pair in pairs] for side in (0, 1))
        change = change_between(old, new, metric, "adjacent pairs", alpha=alpha, plan=plan)
        return change.replace(method=method)

    def takes_turns(self, point: Point) -> bool:
        return self.turns.stand_for(point, self.pairs[point])

    def order(self, pair: int) -> Sequence[SideName]:
        """Says which side goes first. Each two pairs are one AB and one BA, in random order, so drift cancels."""
        if all_suites()[self.new.suite].holds_to_reference:  # the old side records it, if there is none
            return _SIDES
        block, second = divmod(pair, 2)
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
    experiment: Experiment,
    rule: StopRule,
    process: Callable[[Job], Result],
    *,
    gated: bool = False,
    both_loaded: Callable[[Sequence[Job]], Sequence[Result]] | None = None,
) -> None:
    """Runs pairs until the rule wants no more. With `gated`, the rule sees only what the quality gate passes.

    With `both_loaded`, the points that want turns take them, once a pair of processes has shown that they can.
    """
    with locks.kept():
        while points := rule(experiment):
            groups = turn_groups(experiment, points) if both_loaded else []
            if rest := [point for point in points if not any(point in group for group in groups)]:
                _pair_processes(experiment, rest, process, gated)
            for group in groups:
                assert both_loaded
                jobs = _sides(
                    experiment, group, content_id(experiment.id, "turns"), len(experiment.turns.results)
                )
                ran = dict(zip(jobs, both_loaded(list(jobs.values())), strict=True))
                experiment.turns.add(group, ran["old"], ran["new"])
            experiment.pairs_run += 1


def turn_groups(experiment: Experiment, points: Sequence[Point]) -> list[list[Point]]:
    """A point that only joined another's turns goes on with them when that one is done, since its row rests on them."""
    turns, suite = experiment.turns, all_suites()[experiment.new.suite]
    turns.consider(experiment.new, experiment.results)
    if not (able := [point for point in points if point in turns.wanted and experiment.takes_turns(point)]):
        return []
    groups = (
        [point for point in group if point in able]
        for group in suite.turn_groups(experiment.new.replace(points=turns.wanted))
    )
    return [
        group
        for group in filter(None, groups)
        if any(turns.pairs[point] for point in group)
        or suite.turn_groups(experiment.new.replace(points=group))
    ]


def _sides(experiment: Experiment, points: Sequence[Point], id_: str, pair: int) -> dict[SideName, Job]:
    """Returns the jobs of the next pair, in its order."""
    jobs = {}
    for side in experiment.order(pair):
        job, build = (
            (experiment.old, experiment.new)[_SIDES.index(side)],
            experiment.builds[_SIDES.index(side)],
        )
        position = PairPosition(experiment=id_, pair=pair, side=side, build=build)
        jobs[side] = job.replace(position=position, points=[p for p in points if p in job.points])
    return jobs


def _pair_processes(
    experiment: Experiment, points: Sequence[Point], process: Callable[[Job], Result], gated: bool
) -> None:
    jobs = _sides(experiment, points, experiment.id, len(experiment.results))
    ran = {side: process(job) for side, job in jobs.items()}
    both = ran["old"], ran["new"]
    quarantine = gate.quarantine(both) if gated else {}
    old, new = (
        observations_of(result, {at: why for (id_, at), why in quarantine.items() if id_ == result.id})
        for result in both
    )
    for point in (point for point in points if point in old and point in new):
        experiment.pairs[point].append((old[point], new[point]))
    experiment.results.append(both)


@dataclass
class Experimenter:
    """Runs experiments beside the night's, a process at a time. Its methods raise OutOfTime."""

    config: Config
    folder: Path
    deadline: datetime | None = None
    gated: bool = True  # false where the results are judged only once they are stored
    warms_up: bool = True  # whether a build's first process is preceded by one that is not counted
    repeats: int = 1  # processes for each side of a pair
    _built: dict[object, bool] = field(default_factory=dict)  # whether each build succeeded
    _warm: set[object] = field(default_factory=set)

    def run(self, experiment: Experiment, rule: StopRule) -> None:
        """Builds first, so that no build comes between the two halves of a pair."""
        experiment.turns.consider(experiment.new, experiment.results)
        wanted = (point for point in experiment.turns.wanted if point not in experiment.turns.refused)
        needs_servers = all_suites()[experiment.new.suite].turn_groups(experiment.new.replace(points=wanted))
        for job in (experiment.old, experiment.new):
            # One build can serve both methods, but a server that does not compile must not fail the other programs.
            if not (needs_servers and self._build(with_server(job))):
                self._build(job)
        run_pairs(experiment, rule, self._process, gated=self.gated, both_loaded=self._turns)

    def run_alone(self, job: Job) -> Result:
        """Measures a case once, where there is no other side to pair it with."""
        return self._process(job)

    def _build(self, job: Job) -> bool:
        if job.revision and (key := (job.build_key, job.environment.programs)) not in self._built:
            self._built[key] = self._attempt(build_of(job)).status is Status.OK
        return not job.revision or self._built[key]

    def _turns(self, jobs: Sequence[Job]) -> Sequence[Result]:
        return pair_in_turns(list(map(self._in_time, jobs)), self.folder, self._idle_wait_s(jobs[0]))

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
        return _unless_stopped(
            run_job(self._in_time(job), self.folder, idle_wait_s=self._idle_wait_s(job))[0]
        )

    def _in_time(self, job: Job) -> Job:
        if self.deadline and utc_now() >= self.deadline:
            raise OutOfTime("the time for re-runs is spent")
        return job.replace(id=new_id(), deadline=self.deadline, expected_s=None)

    def _idle_wait_s(self, job: Job) -> float:
        return 60 * self.config.hosts[job.host].idle_wait_minutes


def pair_in_turns(jobs: Sequence[Job], folder: Path, idle_wait_s: float) -> list[Result]:
    """Raises OutOfTime."""
    results = take_turns(list(map(with_server, jobs)), folder, lambda job: host_rules(job, idle_wait_s))
    return list(map(_unless_stopped, results))


def _unless_stopped(result: Result) -> Result:
    if result.status in (Status.DEFERRED, Status.CANCELLED):
        raise OutOfTime(result.detail)
    return result
