"""Picks the upgrades at which a series most likely changed its level.

This is optimal partitioning (Jackson and others, 2005), with steps only at given places, and Huber's loss.
"""

import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

_PENALTY = (
    14  # for each step, in squared standard deviations; tuned, on benchmarks/detection/trying_drivers.py
)
_OUTLIER_DEVIATIONS = 2

_level = statistics.median_low  # outliers are slow, and up is worse


def _misfit(values: Sequence[float], noise: float) -> float:
    level = _level(values)
    sizes = [abs(value - level) / noise for value in values]
    return sum(size**2 - max(size - _OUTLIER_DEVIATIONS, 0) ** 2 for size in sizes)


def likely_steps(
    values: Sequence[float], points: range, upgrades: Sequence[int], noise: float
) -> Iterator[tuple[int, int]]:
    """Yields each step's first point, with that of the latest gain before it, or 0.

    `upgrades` are in order, and lie among `points`, after the first.
    """
    best: dict[int, tuple[float, list[int]]] = {points.start: (0, [points.start])}
    for end in (*upgrades, points.stop):
        best[end] = min(
            (cost + _PENALTY + _misfit(values[start:end], noise), [*edges, end])
            for start, (cost, edges) in best.items()
        )
    gain = 0
    for (start, first), (_, end) in pairwise(pairwise(best[points.stop][1])):
        yield first, gain
        if _level(values[first:end]) < _level(values[start:first]):
            gain = first
