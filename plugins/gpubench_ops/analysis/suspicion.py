"""Whether a series' last few points are worth measuring again. Cheap to raise, so it is raised readily."""

import math
from dataclasses import dataclass

import numpy as np

from gpubench_ops.analysis.scale import Floats, centre, spread
from gpubench_ops.analysis.step_evidence import MEMORY, bell, outlier_density
from gpubench_ops.analysis.steps import residuals_of

# The noise assumed until a series has shown its own.
PRIOR_NOISE = 0.01

# Two steps are weighed, in units of noise: the smallest worth chasing, and a clear one.
_SMALL_STEP, _CLEAR_STEP = 1.38, 3.3
# The log weight of each step by its age in points. They share out the GPU time: a small step is cheapest to
# settle once it has a few points behind it. benchmarks/detection_confirmed.py measures what they buy.
_LOG_WEIGHTS = np.array([[-4.0, -3.5, -2.45, -1.45, -5.0, -5.0], [-0.25, -6.0, -7.0, -8.0, -9.0, -10.0]])
_THOROUGH_LOG_WEIGHTS = np.array([[-1.5, -0.8, 0.9, -3.0, -5.0, -5.0], _LOG_WEIGHTS[1]])
# However bad one point is, an outlier explains it about as well.
_MOST_FROM_ONE_POINT = 3.8


@dataclass(frozen=True)
class StepOdds:
    """Explanations of the latest points: `log_odds[i, j]` is for a step of `sizes[i]` at `onsets[j]`.

    Measuring is worth its time while the odds add up to more than 1.
    """

    level: float
    noise: float
    sizes: Floats
    onsets: tuple[int, ...]
    log_odds: Floats
    likeliest_onset: int

    def score(self, evidence: Floats | float = 0.0) -> float:
        return float(np.logaddexp.reduce((self.log_odds + evidence).ravel()))


def weigh_latest(badness: Floats, starts: list[int], min_change: float, thorough: bool) -> StepOdds | None:
    """`badness` is a series on its `Scale`, signed so that up is worse; `starts` begin its levels."""
    current = badness[starts[-1] :]
    weights = _THOROUGH_LOG_WEIGHTS if thorough else _LOG_WEIGHTS
    longest = min(weights.shape[1], len(current) - 1)
    if longest < 1:
        return None
    settled = _settled_points(current, longest)
    residuals = residuals_of(badness[: starts[-1] + settled], starts)[-MEMORY:]
    count = len(residuals)
    noise = math.sqrt(((count - 1) * spread(residuals) ** 2 + PRIOR_NOISE**2 / count) / count)
    level = centre(current[:settled][-MEMORY:], noise)
    noise *= math.sqrt(1 + 1 / settled)

    scores = (current[::-1][:longest] - level) / noise
    sizes = np.maximum([_SMALL_STEP, _CLEAR_STEP], min_change / noise)
    by_point = step_log_odds(scores, sizes[:, None])
    log_odds = np.minimum(by_point, _MOST_FROM_ONE_POINT).cumsum(axis=1) + weights[:, :longest]
    onsets = tuple(len(badness) - 1 - age for age in range(longest))
    # A large fall began with the points that are as bad, not with a slight one before them.
    fit = by_point if scores[0] < 3 * _CLEAR_STEP else np.where(scores > scores[0] / 3, 1.0, -longest)[None]
    likeliest = onsets[int(fit.cumsum(axis=1).max(axis=0).argmax())]
    return StepOdds(level, noise, sizes * noise, onsets, log_odds, likeliest)


def step_log_odds(scores: Floats, sizes: Floats) -> Floats:
    """Each score's log odds of coming from a step of each size, not from noise or an outlier.

    The last size stands for all larger steps too.
    """
    scores = np.array(np.broadcast_to(scores, (len(sizes), scores.shape[-1])))
    scores[-1] = np.minimum(scores[-1], sizes[-1])
    stray = outlier_density(scores)
    return np.log((bell(scores - sizes) + stray) / (bell(scores) + stray))


def _settled_points(current: Floats, longest: int) -> int:
    """How many points teach the level. A young one cannot spare the whole run, only those plainly bad."""
    settled = max(len(current) - longest, min(len(current) - 1, 5))
    gap = current[-1] - current[0]
    if gap > 10 * PRIOR_NOISE:
        while settled > len(current) - longest and current[settled - 1] - current[0] > gap / 2:
            settled -= 1
    return settled
