"""An interval for a run that stops at a planned number of pairs, which is narrower than one valid at every look.

The plan is the first number of pairs at which their scatter alone promises the wanted precision (Chow and Robbins,
1965), or else the whole budget. Their mean has no say in it, so one t-interval serves. That is a little wider than
usual, since a scatter that is small by chance stops early. At any other number of pairs the sequential test speaks,
with a part of alpha.
"""

import math
from typing import NamedTuple

import numpy as np

from gpubench_ops.analysis import sequential
from gpubench_ops.analysis.scale import Floats, median, spread, t_quantile

FEWEST_PLANNED = 4
# The planned look has alpha to this power, and the others this share. Tuned, and held by test_planned.py.
_PLANNED_POWER, _SEQUENTIAL_SHARE = 1.25, 0.2
_PRECISION_ALPHA = 0.05
_STALLS_ONE_IN = 8  # so many may be capped, if they are far beyond both the scatter and the precision
_STALL_DEVIATIONS = 4


class PrecisionPlan(NamedTuple):
    precision_pct: float  # percentage points, either way, at 95%
    most_pairs: int

    @property
    def margin(self) -> float:
        return math.log1p(self.precision_pct / 100)


def _margin(differences: Floats, alpha: float) -> float:
    count = len(differences)
    quantile = t_quantile(1 - alpha**_PLANNED_POWER / 2, count - 1)
    return quantile * float(differences.std(ddof=1)) / math.sqrt(count)


def _with_stalls_capped(differences: Floats, plan: PrecisionPlan) -> Floats:
    """They still count. On a noisy machine, the pair that looks like a stall may be the one that shows the noise."""
    others = np.array(sequential.without_outliers(differences.tolist(), plan.margin, _STALLS_ONE_IN))
    middle = median(differences)
    reach = max(_STALL_DEVIATIONS * spread(differences - middle), float(np.abs(others - middle).max()))
    return np.clip(differences, middle - reach, middle + reach)


def _planned_pairs(differences: Floats, plan: PrecisionPlan) -> int:
    for count in range(FEWEST_PLANNED, min(len(differences), plan.most_pairs) + 1):
        if _margin(_with_stalls_capped(differences[:count], plan), _PRECISION_ALPHA) <= plan.margin:
            return count
    return max(plan.most_pairs, FEWEST_PLANNED)


def planned_interval(
    differences: Floats, plan: PrecisionPlan, alpha: float
) -> tuple[float, tuple[float, float] | None]:
    """Returns the estimate and its interval. It may be called after every pair, with the same plan."""
    capped = _with_stalls_capped(differences, plan)
    if len(differences) != _planned_pairs(differences, plan):
        return sequential.estimate(capped), sequential.interval(capped, _SEQUENTIAL_SHARE * alpha)
    mean, margin = float(capped.mean()), _margin(capped, alpha)
    return mean, (mean - margin, mean + margin)
