"""The band of a series' usual values, for its chart."""

from collections.abc import Sequence
from itertools import pairwise

from gpubench_ops.analysis.scale import Scale, median, spread, without_gaps
from gpubench_ops.analysis.steps import find_steps, residuals_of


def noise_band(values: Sequence[float | None]) -> list[tuple[float, float, float]]:
    """Returns (level, low, high) at each point: its level's median, and two standard deviations either side.

    A gap takes the band of the level that it falls in. With no valid point there is no band.
    """
    raw, positions = without_gaps(values)
    if not len(raw):
        return []
    scale = Scale.of(raw)
    scaled = scale.forward(raw)
    starts = [0, *find_steps(scaled)]
    residuals = residuals_of(scaled, starts)
    band: list[tuple[float, float, float]] = []
    for start, end in pairwise([*starts, len(raw)]):
        level, middle = median(raw[start:end]), median(scaled[start:end])
        margin = 2 * spread(residuals[start:end] if end - start >= 10 else residuals)
        low, high = min(scale.back(middle - margin), level), max(scale.back(middle + margin), level)
        until = int(positions[end]) if end < len(raw) else len(values)
        band += [(level, low, high)] * (until - len(band))
    return band
