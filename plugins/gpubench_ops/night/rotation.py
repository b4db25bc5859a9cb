"""Shares a night's hours among the cases: the pinned ones, a few for breadth, then the most overdue that fit."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

from gpubench_ops.night import breadth
from gpubench_ops.night.cases import Candidate
from gpubench_ops.records import NO_GPU, Job, Record, Task
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.warehouse.cases import CasePast

MEASURING_SHARE = 0.8  # the rest of a window is kept for confirmation
_AFTER_A_CUT = 2  # a job that was cut short is given this many times as long
# Round numbers: of the time that the pinned cases leave, and of the whole.
_BREADTH_SHARE, _PINS_SHARE = 0.5, 0.3
DOES_NOT_FIT = "do not fit in tonight's window"
_Room = Callable[[Job], float]


class Turn(Record):
    """How well the nights cover a host's cases."""

    nights: int | None = 1  # until each case has run once; None if some never will
    uncovered: tuple[str, ...] = ()  # the environments and model families that tonight leaves out
    pins: dict[str, tuple[str, ...]] = {}  # models that are worth pinning, by suite

    @property
    def in_words(self) -> list[str]:
        said = [f"A full turn of all cases takes about {self.nights} nights."] * (
            self.nights not in (1, None)
        )
        said += ["The pinned cases leave no time for the others."] * (self.nights is None)
        return said + [f"Tonight leaves out: {', '.join(self.uncovered)}."] * bool(self.uncovered)

    @property
    def advice(self) -> list[str]:
        return [
            f"To measure each of these in every environment every night, set under suites.{suite}:"
            f" pinned: {json.dumps(models, ensure_ascii=False)}"
            for suite, models in self.pins.items()
        ]


@dataclass(frozen=True)
class Rotation:
    tonight: list[Job]
    deferred: list[tuple[Job, str]]
    too_long: list[Job]  # they need more time than the cases of every night leave
    turn: Turn = field(default_factory=Turn)


@dataclass
class BookedTime:
    """GPUs work side by side, except while a job has the whole host."""

    whole_host_s: float = 0
    gpu_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @classmethod
    def of(cls, jobs: Iterable[Job]) -> "BookedTime":
        load = cls()
        for job in jobs:
            load.add(job)
        return load

    def copy(self) -> "BookedTime":
        return BookedTime(self.whole_host_s, defaultdict(float, self.gpu_s))

    @property
    def seconds(self) -> float:
        return self.whole_host_s + max(self.gpu_s.values(), default=0)

    def room(self, job: Job, budget_s: float) -> float:
        """What is left of the budget where this job would run."""
        taken_s = self.seconds if _runs_alone(job) else self.whole_host_s + self.gpu_s.get(job.gpu.name, 0)
        return budget_s - taken_s

    def add(self, job: Job) -> None:
        if _runs_alone(job):
            self.whole_host_s += job.expected_s or 0
        else:
            self.gpu_s[job.gpu.name] += job.expected_s or 0


def _runs_alone(job: Job) -> bool:
    if job.task is not Task.MEASURE or job.gpu.name == NO_GPU or job.gpu.members:
        return True
    return all_suites()[job.suite].needs.whole_host


def expected_s(job: Job, past: CasePast | None, size_gib: float, elsewhere_s: Sequence[float] = ()) -> float:
    """`elsewhere_s` holds the durations of the same suite and model in other environments."""
    durations = (past.durations_s if past else ()) or elsewhere_s
    # A guess for a first night: about two points a process, and each process loads the model.
    guess = (1 + job.repeats * max(1, len(job.points) // 2)) * (10 + size_gib)
    usual = statistics.median(durations) if durations else guess
    return max(usual, _AFTER_A_CUT * past.at_least_s if past else 0)


def _days_overdue(candidate: Candidate, past: CasePast | None, night: date) -> float:
    if candidate.job.pinned or past is None or past.last_night is None:
        return math.inf
    return (night - past.last_night).days - candidate.every_days


@dataclass
class _Night:
    """What is chosen so far, in order."""

    chosen: list[Candidate] = field(default_factory=list)
    load: BookedTime = field(default_factory=BookedTime)

    def add(self, candidate: Candidate) -> None:
        self.chosen.append(candidate)
        self.load.add(candidate.job)

    def cover(self, nightly: Sequence[Candidate], facets: Sequence[breadth.Facet], room: _Room) -> None:
        for candidate in breadth.covering(nightly, facets, self.chosen):
            if (candidate.job.expected_s or 0) <= room(candidate.job):
                self.add(candidate)

    def without(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        ids = {one.job.id for one in self.chosen}
        return [one for one in candidates if one.job.id not in ids]


def rotate(
    candidates: Sequence[Candidate], pasts: Mapping[str, CasePast], night: date, budget_s: float
) -> Rotation:
    """Each job comes with its `expected_s`."""
    overdue = {c.job.id: _days_overdue(c, pasts.get(c.job.case), night) for c in candidates}
    due = [one for one in candidates if overdue[one.job.id] >= 0]
    at = {one.job.id: index for index, one in enumerate(due)}
    nightly, tonight = [one for one in due if one.every_days == 1], _Night()
    for candidate in (one for one in due if one.job.pinned):
        tonight.add(candidate)
    pinned = tonight.load.copy()

    def for_breadth(job: Job) -> float:
        return tonight.load.room(job, budget_s) - (1 - _BREADTH_SHARE) * pinned.room(job, budget_s)

    tonight.cover(nightly, breadth.FIRST, for_breadth)
    first = tonight.load.copy()
    ranked = sorted(breadth.interleaved(tonight.without(due)), key=lambda one: -overdue[one.job.id])

    def beside_the_most_overdue(job: Job) -> float:
        """Further breadth gives way to it, or a long case would never have its turn."""
        both = tonight.load.copy()
        for most_overdue in tonight.without(ranked)[:1]:
            both.add(_granted(most_overdue.job, first, budget_s))
        return min(for_breadth(job), both.room(job, budget_s))

    tonight.cover(nightly, breadth.THEN, beside_the_most_overdue)
    turn = _turn_nights([one.job for one in tonight.without(candidates)], tonight.load, budget_s)
    jobs, waiting = [one.job for one in tonight.chosen], [one.job for one in tonight.without(ranked)]
    taken, left = _fill(waiting, tonight.load, first, budget_s)
    # Where everything fits, breadth is assured and what was left over goes first.
    ahead = len(jobs) if left else sum(job.pinned for job in jobs)
    # A model's jobs follow one another, so that it is read from disk less often.
    jobs[ahead:] = sorted(
        [*jobs[ahead:], *taken], key=lambda job: (-overdue[job.id], job.model.name, at[job.id])
    )
    return Rotation(
        jobs,
        deferred=[(job, f"its {(job.expected_s or 0) / 60:.0f} minutes {DOES_NOT_FIT}") for job in left],
        too_long=[job for job in waiting if (job.expected_s or 0) > first.room(job, budget_s)],
        turn=Turn(
            nights=turn,
            uncovered=breadth.uncovered(nightly, {job.id for job in jobs}),
            pins=_pins(nightly, budget_s) if turn != 1 else {},
        ),
    )


def _granted(job: Job, fixed: BookedTime, budget_s: float) -> Job:
    """Even a job that is too long for any night gets what there is: its estimate may be wrong."""
    most_s = fixed.room(job, budget_s)
    return job.replace(expected_s=most_s) if 0 < most_s < (job.expected_s or 0) else job


def _fill(
    jobs: Sequence[Job], load: BookedTime, fixed: BookedTime, budget_s: float
) -> tuple[list[Job], list[Job]]:
    """Returns the jobs that fit beside a load, and the others."""
    load, taken, left = load.copy(), [], []
    for job in jobs:
        most_s = fixed.room(job, budget_s)
        if most_s > 0 and min(job.expected_s or 0, most_s) <= load.room(job, budget_s):
            taken.append(_granted(job, fixed, budget_s))
            load.add(taken[-1])
        else:
            left.append(job)
    return taken, left


def _turn_nights(jobs: Sequence[Job], every_night: BookedTime, budget_s: float) -> int | None:
    nights = 0
    while jobs:
        taken, jobs = _fill(jobs, every_night, every_night, budget_s)
        if not taken:
            return None
        nights += 1
    return max(nights, 1)


def _pins(nightly: Sequence[Candidate], budget_s: float) -> dict[str, list[str]]:
    """Suggests the smallest model of as many families as fit, to somebody who has pinned none."""
    if any(one.job.pinned for one in nightly):
        return {}
    jobs, pins = list[Job](), defaultdict[str, list[str]](list)
    for cases in breadth.smallest_of_each_family(nightly):
        more = [*jobs, *(one.job for one in cases)]
        if BookedTime.of(more).seconds <= budget_s * _PINS_SHARE:
            jobs = more
            pins[jobs[-1].suite].append(jobs[-1].model.name)
    return dict(pins)
