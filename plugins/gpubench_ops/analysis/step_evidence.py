"""Whether the latest run of points has left the level before it."""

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

# How many past points teach the level and the noise.
MEMORY = 100
# Real machines wander by about 1%, so a smaller step than this counts only in a series with next to no noise.
WANDER = 0.015
_WANDER_NOISES = 20.0

_MIN_SCORE = 4.6
_MIN_LOG_ODDS = 9.5
_OUTLIER_RATE = 0.03
# How much of a level's expected scatter is taken from its own past, the rest being a plain bell.
_OWN_SHARE = 0.8
_ORDINARY_RESIDUAL = 1.5
# A new level may be noisier than the old one, by up to this share of the step.
_STEP_BLUR = 0.04


def is_step(before: Floats, run: Floats, earlier_residuals: Floats, smallest: float) -> bool:
    """Three tests, each against one source of false alarms: wander, drifting noise, and outliers."""
    residuals = np.concatenate([earlier_residuals, before - median(before)])[-MEMORY:]
    noise = spread(residuals)
    run_residuals = run - median(run)
    if len(residuals) < 20:
        noise = max(noise, spread(np.concatenate([residuals, run_residuals])))
    noise = max(noise, RESOLUTION)
    run_noise = max(noise, spread(run_residuals))
    level = centre(before, noise)
    step = centre(run, run_noise) - level
    if abs(step) < min(smallest, _WANDER_NOISES * noise):
        return False

    # A calm stretch understates both the noise and its autocorrelation, so a clear one is taken as larger.
    rho = min(max(1.6 * (autocorrelation(residuals, noise) - 0.05), 0.0), 0.8)
    points = len(residuals) + len(run)
    pooled = math.sqrt((noise**2 * len(residuals) + run_noise**2 * len(run)) / points)
    score = _score((before - level) / pooled, (run - level) / pooled, step / pooled, rho)
    if normal_score(score, points - 2) < _MIN_SCORE:
        return False

    width = max(noise, _STEP_BLUR * abs(step))
    return _log_odds((run - level) / width, step / width, residuals / width) >= _MIN_LOG_ODDS


def still_differ(before: Floats, after: Floats) -> bool:
    """A laxer second look with all the points in: a short level may be only a mode of its long neighbour."""
    shorter, longer = sorted((after, before), key=len)
    level = median(longer)
    step, residuals = median(shorter) - level, longer - level
    noise = max(spread(np.concatenate([residuals, shorter - level - step])), RESOLUTION)
    if abs(step) <= 3 * noise * math.sqrt(1 / len(before) + 1 / len(after)):
        return False
    width = max(noise, _STEP_BLUR * abs(step))
    return _log_odds((shorter - level) / width, step / width, residuals / width) >= _MIN_LOG_ODDS / 2


def _score(before: Floats, run: Floats, step: float, rho: float) -> float:
    """The step over its standard error under AR(1) noise, all in units of that noise.

    The more alike neighbours are, the more the jump at the onset counts: drifting noise gets there gradually.
    """
    last, first = np.clip([before[-1], run[0] - step], -3, 3)
    weight = 1 + (len(run) - 1) * (1 - rho) ** 2
    jump = step + rho * float(first - last) / weight
    return jump / math.sqrt((1 - rho**2) / weight + mean_variance(len(before), rho) * (1 - rho / weight) ** 2)


def _log_odds(run: Floats, step: float, residuals: Floats) -> float:
    """A new level against the old one with its own outliers and second mode, all in units of noise."""
    # The bell already covers ordinary residuals; centring it on them too would count their noise twice.
    modes = np.where(np.abs(residuals) < _ORDINARY_RESIDUAL, 0.0, residuals)
    both = np.stack([run, run - step])
    seen = bell(both[:, :, None] - modes).sum(axis=2) / len(modes)
    old, new = _OWN_SHARE * seen + (1 - _OWN_SHARE) * bell(both) + outlier_density(run)
    noisier = bell(both[1] / 3) / 3
    return float(np.log((0.9 * new + 0.1 * noisier) / old).sum())


def bell(scores: Floats) -> Floats:
    density: Floats = np.exp(-0.5 * np.minimum(scores * scores, 200.0)) / math.sqrt(2 * math.pi)
    return density


def outlier_density(scores: Floats) -> Floats:
    """Outliers of every order of magnitude are about equally likely."""
    density: Floats = _OUTLIER_RATE / (5 * (2 + np.abs(scores)))
    return density
