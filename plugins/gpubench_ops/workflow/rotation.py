"""Shares a night's hours among the cases: the pinned ones, then the stalest that fit."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from gpubench_ops.records import Job
from gpubench_ops.suites import all_suites
from gpubench_ops.warehouse.cases import CasePast
from gpubench_ops.workflow.cases import Candidate

MEASURING_SHARE = 0.8  # the rest of a window is kept for confirmation


@dataclass(frozen=True)
class Rotation:
    tonight: list[Job]
    deferred: list[tuple[Job, str]]


def expected_s(job: Job, past: CasePast | None, size_gib: float) -> float:
    if past and past.durations_s:
        return statistics.median(past.durations_s)
    # A guess for a first night: about two points a process, and each process loads the model.
    processes = 1 + job.repeats * max(1, len(job.points) // 2)
    return processes * (10 + size_gib)


def _staleness(candidate: Candidate, past: CasePast | None, night: date) -> float:
    """In multiples of its cadence; from 1 on, it is due."""
    if candidate.job.pinned or past is None or past.last_night is None:
        return math.inf
    return (night - past.last_night).days / candidate.every_days


def rotate(
    candidates: Sequence[Candidate], pasts: Mapping[str, CasePast], night: date, budget_s: float
) -> Rotation:
    """Each job comes with its `expected_s`. GPUs work side by side, except while a job has the whole host."""
    ranked = sorted(
        (
            (_staleness(candidate, pasts.get(candidate.job.case), night), candidate.job)
            for candidate in candidates
        ),
        key=lambda entry: (not entry[1].pinned, -entry[0]),
    )
    whole_host_s = 0.0
    gpu_s: dict[str, float] = defaultdict(float)
    rotation = Rotation([], [])
    for job in (job for staleness, job in ranked if staleness >= 1):
        seconds = job.expected_s or 0
        alone = (
            all_suites()[job.suite].whole_host or job.environment.backend == "cpu" or job.gpu.name == "cpu"
        )
        busiest_s = max(gpu_s.values(), default=0) if alone else gpu_s[job.gpu.name]
        is_first = not rotation.tonight  # else a case whose guess is too long would never get to correct it
        if not (job.pinned or is_first) and whole_host_s + busiest_s + seconds > budget_s:
            rotation.deferred.append((job, f"its {seconds / 60:.0f} minutes do not fit in tonight's window"))
            continue
        rotation.tonight.append(job)
        if alone:
            whole_host_s += seconds
        else:
            gpu_s[job.gpu.name] += seconds
    return rotation
