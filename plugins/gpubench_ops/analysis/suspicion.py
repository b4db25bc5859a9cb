"""Whether a series' last few points are worth measuring again. Cheap to raise, so it is raised readily."""

import math
from dataclasses import dataclass

import numpy as np

from gpubench_ops.analysis.scale import Floats, centre, spread
from gpubench_ops.analysis.step_evidence import MEMORY, bell, outlier_density
from gpubench_ops.analysis.steps import residuals_of

# The noise assumed until a series has shown its own.
PRIOR_NOISE = 0.01
# Log odds above which measuring is worth its GPU time. It trades that time against small steps missed.
WORTH_MEASURING = 0.0

_LONGEST_RUN = 4
# The steps considered, in units of noise, with the log of the weight that each starts with.
_SMALL_STEP, _CLEAR_STEP = 1.45, 3.6
_LOG_WEIGHTS = np.array([0.0, 0.0, -2.0])
_AGE_LOG_WEIGHTS = np.array([[-2.0, -1.0, 0.0, 0.0], [0.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 0.0]])


@dataclass(frozen=True)
class Suspicion:
    """Explanations of the latest points: `log_odds[i, j]` is for a step of `sizes[i]` at `onsets[j]`."""

    level: float
    noise: float
    sizes: Floats
    onsets: tuple[int, ...]
    log_odds: Floats

    @property
    def likeliest_onset(self) -> int:
        return self.onsets[int(self.log_odds.max(axis=0).argmax())]


def weigh_latest(badness: Floats, starts: list[int], min_change: float) -> Suspicion | None:
    """`badness` is a series on its `Scale`, signed so that up is worse; `starts` begin its levels."""
    current = badness[starts[-1] :]
    longest = min(_LONGEST_RUN, len(current) - 1)
    if longest < 1:
        return None
    # A young level has too few points to spare the whole run.
    settled = max(len(current) - longest, min(len(current) - 1, 3))
    residuals = residuals_of(badness[: starts[-1] + settled], starts)[-MEMORY:]
    count = len(residuals)
    noise = math.sqrt(((count - 1) * spread(residuals) ** 2 + PRIOR_NOISE**2 / count) / count)
    level = centre(current[:settled][-MEMORY:], noise)
    noise *= math.sqrt(1 + 1 / settled)

    scores = (current[::-1][:longest] - level) / noise
    floor = min_change / noise
    sizes = np.maximum([_SMALL_STEP, _CLEAR_STEP, max(scores[0], _CLEAR_STEP)], floor)
    stray = outlier_density(scores)
    # A large step is known only roughly from one point.
    widths = np.maximum(sizes / 10, 1.0)[:, None]
    stepped = bell((scores - sizes[:, None]) / widths) / widths
    by_point = np.log((stepped + stray) / (bell(scores) + stray))
    log_odds = by_point.cumsum(axis=1) + _LOG_WEIGHTS[:, None] + _AGE_LOG_WEIGHTS[:, :longest]
    onsets = tuple(len(badness) - 1 - age for age in range(longest))
    return Suspicion(level, noise, sizes * noise, onsets, log_odds)
