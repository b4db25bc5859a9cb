"""How many samples to take from a process, now that it is loaded."""

import math
from collections.abc import Sequence

import numpy as np

from gpubench_ops.analysis.scale import median, spread

_FEWEST_TURNS = 4
_MOST_LOADS = 2  # a point's turns take no longer than so many loads
# Two starts of one build are taken to differ by this share of the smallest change that matters.
BETWEEN_STARTS = 0.5
_OUTLIER_DEVIATIONS = 3


def best_samples(within: float, between: float, load_s: float, sample_s: float) -> float:
    """Returns the samples a process that give the narrowest interval for the time.

    `within` and `between` are the standard deviations of samples in a process, and of processes. See Kalibera and
    Jones, "Rigorous benchmarking in reasonable time", ISMM 2013.
    """
    return within / between * math.sqrt(load_s / sample_s)


def wants_more_turns(
    ratios: Sequence[float], spent_s: float, load_s: float, min_change: float, points: int = 1
) -> bool:
    """`ratios` are the logarithms of each round's. Their mean plays no part, so stopping does not bias it.

    So many `points` share the load.
    """
    if len(ratios) < _FEWEST_TURNS:
        return True
    within = spread(np.array(ratios) - median(np.array(ratios)))
    best = best_samples(within, BETWEEN_STARTS * min_change, load_s / points, spent_s / len(ratios))
    return len(ratios) < best and spent_s < _MOST_LOADS * load_s


def typical_of_turns(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Returns each side's geometric mean, over the rounds in which neither stalled by itself."""
    both = np.log([first, second])
    offsets = both[1] - both[0] - median(both[1] - both[0])
    kept = both[:, np.abs(offsets) <= _OUTLIER_DEVIATIONS * spread(offsets)]
    one, other = np.exp(kept.mean(axis=1))
    return float(one), float(other)
