"""Finds slow creep, which step detection misses because a drift inflates its estimate of the noise."""

import math
from dataclasses import dataclass

import numpy as np

from gpubench_ops.analysis.scale import RESOLUTION, Floats, autocorrelation, median, normal_score, spread
from gpubench_ops.analysis.steps import residuals_of

# Tuned. tests/analysis/test_verdict.py holds the creep that is found, and
# benchmarks/detection/simulated_lab.py the false alerts.
_FEWEST_POINTS = 8
MIN_Z_SCORE = 5.0
_KNOTS = 12  # evenly spaced places where a ramp may begin or end


@dataclass(frozen=True)
class Ramp:
    """Flat at `old`, then a straight climb from `first_index`, then flat at `new`."""

    first_index: int
    old: float
    new: float
    error: float
    noise: float


def find_ramp(series: Floats, steps: list[int], score: float = MIN_Z_SCORE) -> Ramp | None:
    """Fits a ramp by least squares. Returns it if its rise is significant and it fits better than `steps`."""
    count = len(series)
    if count < _FEWEST_POINTS:
        return None
    cleaned = _without_outliers(series)
    deviations = cleaned - cleaned.mean()
    knots = np.unique(np.linspace(0, count - 1, _KNOTS).round())
    begins, ends = (knots[side] for side in np.triu_indices(len(knots), 1))
    shapes = np.clip((np.arange(count) - begins[:, None]) / (ends - begins)[:, None], 0, 1)
    means = shapes.mean(axis=1)
    shapes -= means[:, None]
    powers, products = np.einsum("ij,ij->i", shapes, shapes), shapes @ deviations
    best = int((products**2 / powers).argmax())
    rise = float(products[best] / powers[best])

    residuals = deviations - rise * shapes[best]
    squared_error = float(residuals @ residuals)
    noise = max(math.sqrt(squared_error / (count - 4)), RESOLUTION)
    rho = autocorrelation(residuals, noise)
    error = noise * math.sqrt((1 + rho) / (1 - rho) / powers[best])
    if normal_score(rise / error, count - 4) < score or ends[best] - begins[best] < _FEWEST_POINTS - 1:
        return None
    if steps:
        stepped = residuals_of(cleaned, [0, *steps])
        # Schwarz's criterion (BIC), where a ramp has as many parameters as one and a half steps.
        if stepped @ stepped + (2 * len(steps) - 3) * math.log(count) * noise**2 <= squared_error:
            return None
    old = float(cleaned.mean() - rise * means[best])
    return Ramp(int(begins[best]) + 1, old, old + rise, error, noise)


def _without_outliers(series: Floats) -> Floats:
    """Replaces each point that is far from the median of the five around it with that median."""
    windows = np.lib.stride_tricks.sliding_window_view(series, 5)
    local = np.pad(np.sort(windows, axis=1)[:, 2], 2, mode="edge")
    moves = np.diff(series)
    limit = 3.5 * spread(moves - median(moves)) / math.sqrt(2) + 2.5 * abs(median(moves))
    return np.where(np.abs(series - local) > limit, local, series)
