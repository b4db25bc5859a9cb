"""Shares a night's hours among the cases: the pinned ones, then the stalest that fit."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

from gpubench_ops.night.cases import Candidate
from gpubench_ops.records import NO_GPU, Job, Task
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.warehouse.cases import CasePast

MEASURING_SHARE = 0.8  # the rest of a window is kept for confirmation
_AFTER_A_CUT = 2  # a job that was cut short is given this many times as long


@dataclass(frozen=True)
class Rotation:
    tonight: list[Job]
    deferred: list[tuple[Job, str]]
    too_long: list[Job]  # they need more time than the pinned cases leave in a night


@dataclass
class Load:
    """GPUs work side by side, except while a job has the whole host."""

    whole_host_s: float = 0
    gpu_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @classmethod
    def of(cls, jobs: Iterable[Job]) -> "Load":
        load = cls()
        for job in jobs:
            load.add(job)
        return load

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


def rotate(
    candidates: Sequence[Candidate], pasts: Mapping[str, CasePast], night: date, budget_s: float
) -> Rotation:
    """Each job comes with its `expected_s`."""
    overdue = [(_days_overdue(c, pasts.get(c.job.case), night), c.job) for c in candidates]
    ranked = [job for days, job in sorted(overdue, key=lambda entry: -entry[0]) if days >= 0]
    rotation = Rotation([job for job in ranked if job.pinned], [], [])
    pinned, load = Load.of(rotation.tonight), Load.of(rotation.tonight)
    for job in (job for job in ranked if not job.pinned):
        seconds, most_s = job.expected_s or 0, pinned.room(job, budget_s)
        if seconds > most_s:
            rotation.too_long.append(job)
        # When it is the stalest, even such a job gets what there is: its estimate may be wrong.
        granted_s = min(seconds, most_s)
        if most_s <= 0 or granted_s > load.room(job, budget_s):
            rotation.deferred.append((job, f"its {seconds / 60:.0f} minutes do not fit in tonight's window"))
            continue
        rotation.tonight.append(job.replace(expected_s=granted_s))
        load.add(rotation.tonight[-1])
    return rotation
