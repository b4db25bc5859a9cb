"""Weighs the odds that a series' last few points are a step, and so are worth measuring again."""

import math
from dataclasses import dataclass

import numpy as np

from gpubench_ops.analysis.scale import Floats, centre, spread
from gpubench_ops.analysis.step_evidence import MEMORY, normal_density, outlier_density
from gpubench_ops.analysis.steps import residuals_of

# The noise assumed until a series has shown its own: the night noise that the benchmarks simulate.
PRIOR_NOISE = 0.01

# The rest are tuned, on benchmarks/detection_confirmed.py.
# Two step sizes are weighed, in standard deviations: the smallest worth measuring again, and a clear one.
_SMALL_STEP, _CLEAR_STEP = 1.38, 3.3
# The log prior weight of each size (rows) by the step's age in points (columns). They decide where GPU time
# goes: a small step is cheapest to settle once it has a few points behind it.
_LOG_WEIGHTS = np.array([[-4.0, -3.5, -2.45, -1.45, -5.0, -5.0], [-0.25, -6.0, -7.0, -8.0, -9.0, -10.0]])
_THOROUGH_LOG_WEIGHTS = np.array([[-1.5, -0.8, 0.9, -3.0, -5.0, -5.0], _LOG_WEIGHTS[1]])
# However bad one point is, an outlier explains it about as well.
_MAX_LOG_ODDS_PER_POINT = 3.8


@dataclass(frozen=True)
class StepOdds:
    """The odds of a recent step against noise: `log_odds[i, j]` is for a step of `sizes[i]` at `onsets[j]`.

    Measuring is worth its time while the odds add up to more than 1.
    """

    level: float
    noise: float
    sizes: Floats
    onsets: tuple[int, ...]
    log_odds: Floats
    likeliest_onset: int

    def score(self, evidence: Floats | float = 0.0) -> float:
        """Returns the log of the summed odds, after adding `evidence` to each log odds."""
        return float(np.logaddexp.reduce((self.log_odds + evidence).ravel()))


def weigh_latest(worse_up: Floats, starts: list[int], min_change: float, thorough: bool) -> StepOdds | None:
    """Returns the odds of a step at each of the latest points, or None if their level has only one point.

    `worse_up` is a series on its `Scale`, signed so that up is worse. Its levels begin at `starts`.
    """
    current = worse_up[starts[-1] :]
    weights = _THOROUGH_LOG_WEIGHTS if thorough else _LOG_WEIGHTS
    longest = min(weights.shape[1], len(current) - 1)
    if longest < 1:
        return None
    settled = _settled_points(current, longest)
    residuals = residuals_of(worse_up[: starts[-1] + settled], starts)[-MEMORY:]
    count = len(residuals)
    noise = math.sqrt(((count - 1) * spread(residuals) ** 2 + PRIOR_NOISE**2 / count) / count)
    level = centre(current[:settled][-MEMORY:], noise)
    noise *= math.sqrt(1 + 1 / settled)

    scores = (current[::-1][:longest] - level) / noise
    sizes = np.maximum([_SMALL_STEP, _CLEAR_STEP], min_change / noise)
    by_point = step_log_odds(scores, sizes[:, None])
    log_odds = np.minimum(by_point, _MAX_LOG_ODDS_PER_POINT).cumsum(axis=1) + weights[:, :longest]
    onsets = tuple(len(worse_up) - 1 - age for age in range(longest))
    # A large fall began with the points that are as bad, not with a slight one before them.
    fit = by_point if scores[0] < 3 * _CLEAR_STEP else np.where(scores > scores[0] / 3, 1.0, -longest)[None]
    likeliest = onsets[int(fit.cumsum(axis=1).max(axis=0).argmax())]
    return StepOdds(level, noise, sizes * noise, onsets, log_odds, likeliest)


def step_log_odds(scores: Floats, sizes: Floats) -> Floats:
    """Returns each score's log odds of coming from a step of each size, not from noise or an outlier.

    The last size stands for all larger steps too.
    """
    scores = np.array(np.broadcast_to(scores, (len(sizes), scores.shape[-1])))
    scores[-1] = np.minimum(scores[-1], sizes[-1])
    outliers = outlier_density(scores)
    return np.log((normal_density(scores - sizes) + outliers) / (normal_density(scores) + outliers))


def _settled_points(current: Floats, longest: int) -> int:
    """Returns how many of a level's first points are used to estimate it.

    The last `longest` points are under test, and are left out. A young level cannot spare that many, so it
    leaves out only those that are clearly bad.
    """
    settled = max(len(current) - longest, min(len(current) - 1, 5))
    gap = current[-1] - current[0]
    if gap > 10 * PRIOR_NOISE:
        while settled > len(current) - longest and current[settled - 1] - current[0] > gap / 2:
            settled -= 1
    return settled
