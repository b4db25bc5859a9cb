"""Picks the upgrades at which a series most likely changed its level.

This is optimal partitioning (Jackson and others, 2005), with steps only at given places, and Huber's loss.
"""

import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

# For each step, in squared standard deviations; tuned, on benchmarks/detection/trying_drivers.py.
_PENALTY = 14
_OUTLIER_DEVIATIONS, _SPOILT_DEVIATIONS = 2, 3

_level = statistics.median_low  # outliers are slow, and up is worse


def _misfit(values: Sequence[float], noise: float) -> float:
    level = _level(values)
    sizes = [abs(value - level) / noise for value in values]
    return sum(size**2 - max(size - _OUTLIER_DEVIATIONS, 0) ** 2 for size in sizes)


def _unspoilt(stint: Sequence[float], noise: float) -> list[float]:
    """A night that is far worse than others between the same upgrades must not draw a step to itself."""
    limit = _level(stint) + _SPOILT_DEVIATIONS * noise
    return [value for value in stint if value <= limit]


def likely_steps(
    values: Sequence[float], points: range, upgrades: Sequence[int], noise: float
) -> Iterator[tuple[int, int]]:
    """Yields each step's first point, with that of the latest gain before it, or 0.

    `upgrades` are in order, and lie among `points`, after the first.
    """
    stints = {a: _unspoilt(values[a:b], noise) for a, b in pairwise((points.start, *upgrades, points.stop))}

    def between(start: int, end: int) -> list[float]:
        return [value for first, stint in stints.items() if start <= first < end for value in stint]

    best: dict[int, tuple[float, list[int]]] = {points.start: (0, [points.start])}
    for end in (*upgrades, points.stop):
        best[end] = min(
            (cost + _PENALTY + _misfit(between(start, end), noise), [*edges, end])
            for start, (cost, edges) in best.items()
        )
    gain = 0
    for (start, first), (_, end) in pairwise(pairwise(best[points.stop][1])):
        yield first, gain
        if _level(between(first, end)) < _level(between(start, first)):
            gain = first
