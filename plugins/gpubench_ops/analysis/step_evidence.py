"""Tests whether the latest run of points has left the level before it."""

import math

import numpy as np

from gpubench_ops.analysis.scale import (
    RESOLUTION,
    Floats,
    autocorrelation,
    centre,
    mean_variance,
    median,
    normal_score,
    spread,
)

# All of these are tuned, on benchmarks/detection/detection_history.py.
# The number of past points from which the level and the noise are estimated.
MEMORY = 100
# Real machines wander by about 1%. A step under WANDER counts only if it is this many standard deviations.
WANDER = 0.015
_WANDER_IN_SD = 20.0
# What a step must reach in the t-test, and in the likelihood ratio test.
_MIN_Z_SCORE = 4.6
_MIN_LOG_RATIO = 9.5
# The assumed share of outliers, which is also the share that the benchmarks simulate.
_OUTLIER_RATE = 0.03
# A level's density mixes a kernel estimate from its own residuals, with this weight, and a normal density.
_EMPIRICAL_WEIGHT = 0.8
# A residual under this many standard deviations gets its kernel at zero.
_ORDINARY_RESIDUAL = 1.5
# A new level may be noisier than the old one, by up to this share of the step.
_NOISE_PER_STEP = 0.04


def is_step(before: Floats, run: Floats, earlier_residuals: Floats, smallest: float) -> bool:
    """Tests whether `run` is a new level after `before`.

    It must pass three tests, each against one source of false alarms: a minimum size against wander, a t-test
    under AR(1) noise against drift, and a likelihood ratio against outliers and a second mode.
    """
    residuals = np.concatenate([earlier_residuals, before - median(before)])[-MEMORY:]
    noise = spread(residuals)
    run_residuals = run - median(run)
    if len(residuals) < 20:
        noise = max(noise, spread(np.concatenate([residuals, run_residuals])))
    noise = max(noise, RESOLUTION)
    run_noise = max(noise, spread(run_residuals))
    level = centre(before, noise)
    step = centre(run, run_noise) - level
    if abs(step) < min(smallest, _WANDER_IN_SD * noise):
        return False

    # A calm stretch understates both the noise and its autocorrelation, so the estimate is inflated (tuned).
    rho = min(max(1.6 * (autocorrelation(residuals, noise) - 0.05), 0.0), 0.8)
    points = len(residuals) + len(run)
    pooled = math.sqrt((noise**2 * len(residuals) + run_noise**2 * len(run)) / points)
    score = _t_statistic((before - level) / pooled, (run - level) / pooled, step / pooled, rho)
    if normal_score(score, points - 2) < _MIN_Z_SCORE:
        return False

    width = max(noise, _NOISE_PER_STEP * abs(step))
    return _log_likelihood_ratio((run - level) / width, step / width, residuals / width) >= _MIN_LOG_RATIO


def still_differ(before: Floats, after: Floats) -> bool:
    """Tests whether two neighbouring levels still differ, now that all their points are in.

    It is laxer than `is_step`, and drops a short level that is only a second mode of its long neighbour.
    """
    shorter, longer = sorted((after, before), key=len)
    level = median(longer)
    step, residuals = median(shorter) - level, longer - level
    noise = max(spread(np.concatenate([residuals, shorter - level - step])), RESOLUTION)
    if abs(step) <= 3 * noise * math.sqrt(1 / len(before) + 1 / len(after)):
        return False
    width = max(noise, _NOISE_PER_STEP * abs(step))
    return (
        _log_likelihood_ratio((shorter - level) / width, step / width, residuals / width)
        >= _MIN_LOG_RATIO / 2
    )


def _t_statistic(before: Floats, run: Floats, step: float, rho: float) -> float:
    """Returns the step over its standard error under AR(1) noise. All arguments are in units of that noise.

    The more alike neighbours are, the more the jump at the onset counts: drifting noise gets there gradually.
    """
    last, first = np.clip([before[-1], run[0] - step], -3, 3)
    weight = 1 + (len(run) - 1) * (1 - rho) ** 2
    jump = step + rho * float(first - last) / weight
    return jump / math.sqrt((1 - rho**2) / weight + mean_variance(len(before), rho) * (1 - rho / weight) ** 2)


def _log_likelihood_ratio(run: Floats, step: float, residuals: Floats) -> float:
    """Returns how much better a new level explains `run` than the old one, with its outliers and second mode."""
    # A kernel at zero covers ordinary residuals; centring one on each would count their noise twice.
    modes = np.where(np.abs(residuals) < _ORDINARY_RESIDUAL, 0.0, residuals)
    both = np.stack([run, run - step])
    seen = normal_density(both[:, :, None] - modes).sum(axis=2) / len(modes)
    old, new = (
        _EMPIRICAL_WEIGHT * seen + (1 - _EMPIRICAL_WEIGHT) * normal_density(both) + outlier_density(run)
    )
    noisier = normal_density(both[1] / 3) / 3
    return float(np.log((0.9 * new + 0.1 * noisier) / old).sum())


def normal_density(scores: Floats) -> Floats:
    """Returns the standard normal density, with a floor that keeps its logarithm finite."""
    density: Floats = np.exp(-0.5 * np.minimum(scores * scores, 200.0)) / math.sqrt(2 * math.pi)
    return density


def outlier_density(scores: Floats) -> Floats:
    """Returns the density of outliers: a heavy tail in which every order of magnitude is about as likely."""
    density: Floats = _OUTLIER_RATE / (5 * (2 + np.abs(scores)))
    return density
