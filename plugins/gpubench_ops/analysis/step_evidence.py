"""Whether the latest run of points has left the level before it."""

import math

import numpy as np

from gpubench_ops.analysis.scale import (
    RESOLUTION,
    Floats,
    as_normal,
    autocorrelation,
    centre,
    mean_variance,
    median,
    spread,
)

# How many past points teach the level and the noise.
MEMORY = 100

_MIN_SCORE = 4.2
_MIN_LOG_ODDS = 9.5
# Real machines wander: a step must be over this size, or else this many times the noise.
_WANDER = 0.012
_WANDER_NOISES = 5.0
_OUTLIER_RATE = 0.03
_OWN_SHARE = 0.7
# A new level may be noisier than the old one, by up to this share of the step.
_STEP_BLUR = 0.04


def is_step(before: Floats, run: Floats, earlier_residuals: Floats) -> bool:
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
    if abs(step) < min(_WANDER, _WANDER_NOISES * noise):
        return False

    rho = autocorrelation(residuals, noise)
    pooled = (noise**2 * len(residuals) + run_noise**2 * len(run)) / (len(residuals) + len(run))
    error = math.sqrt(pooled * (mean_variance(len(before), rho) + mean_variance(len(run), rho)))
    if as_normal(step / error, len(residuals) + len(run) - 2) < _MIN_SCORE:
        return False

    width = max(noise, _STEP_BLUR * abs(step))
    return _log_odds((run - level) / width, step / width, residuals / width) >= _MIN_LOG_ODDS


def _log_odds(run: Floats, step: float, residuals: Floats) -> float:
    """A new level against the old one with its own outliers and second mode, all in units of noise."""
    stray = outlier_density(run)
    seen = bell(run[:, None] - residuals).sum(axis=1) / len(residuals)
    old = _OWN_SHARE * seen + (1 - _OWN_SHARE) * bell(run) + stray
    new = 0.9 * bell(run - step) + 0.1 * bell((run - step) / 3) / 3 + stray
    return float(np.log(new / old).sum())


def bell(scores: Floats) -> Floats:
    return np.exp(-0.5 * np.minimum(scores * scores, 200.0)) / math.sqrt(2 * math.pi)


def outlier_density(scores: Floats) -> Floats:
    """Outliers of every order of magnitude are about equally likely."""
    return _OUTLIER_RATE / (5 * (2 + np.abs(scores)))
