"""A memory sweep takes long and seldom changes: it runs weekly, and one of its points every night."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpubench_ops.llama.memory.sweep import SUITE_NAME as LLAMA_MEMORY
from gpubench_ops.records import Point
from gpubench_ops.runner.suite import Case
from gpubench_ops.suites.vram_sweep.suite import SWEEP, VramSweep

NIGHTLY_POINT = "nightly point"
WEEKLY = 7


def _middle_batch(points: Sequence[Point]) -> Point:
    """The largest may not fit, and the smallest says little about memory per sample."""
    peaks = [point for point in points if point.test == SWEEP and point.watched]
    return peaks[(len(peaks) - 1) // 2]


_NIGHTLY_POINTS: dict[str, Callable[[Sequence[Point]], Point]] = {
    VramSweep.name: _middle_batch,
    LLAMA_MEMORY: lambda points: points[0],  # the one that must fit
}


def with_cadence(suite: str, cases: Sequence[Case], every_days: int | None) -> list[Case]:
    """`every_days` is the user's, and replaces that of the suite's rarest cases."""
    if (choose := _NIGHTLY_POINTS.get(suite)) and every_days != 1:
        nightly = [Case(case.model, [choose(case.points)], NIGHTLY_POINT) for case in cases]
        return [*nightly, *(replace(case, every_days=every_days or WEEKLY) for case in cases)]
    rarest = max((case.every_days for case in cases), default=1)
    return [replace(c, every_days=every_days) if every_days and c.every_days == rarest else c for c in cases]
