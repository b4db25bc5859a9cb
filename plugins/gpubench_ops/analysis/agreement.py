"""Whether pairs in turns may stand for pairs of processes, which are what the series is made of."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from gpubench_ops.analysis import sequential
from gpubench_ops.analysis.scale import log_ratio
from gpubench_ops.records.change import Pair

_FEWEST_TURNS = 2  # fewer have no interval, and so answer nothing
_NEAR = 0.04  # under the gate's usual tolerance, and over most of a quiet GPU's pairs
_DILUTION = 0.25  # a server also spends time on sampling, so it shows a little less of a change
_ALPHA = 0.05


def _differences(pairs: Sequence[Pair]) -> list[float]:
    return [
        log_ratio(old.value, new.value)
        for old, new in pairs
        if old.value is not None and new.value is not None
    ]


def turns_agree(processes: Sequence[Pair], turns: Sequence[Pair]) -> bool:
    """Is false while the processes read far from the turns, and once they are shown to differ from them at all.

    More pairs of processes then bring the two together, or else answer by themselves.
    """
    ours, theirs = _differences(processes), _differences(turns)
    if len(ours) < len(processes):  # only processes can tell how often they fail
        return False
    if not ours or len(theirs) < _FEWEST_TURNS:
        return True
    size, turned = sequential.estimate(np.array(ours)), sequential.estimate(np.array(theirs))
    slack = _DILUTION * abs(turned) + statistics.stdev(theirs) / math.sqrt(len(theirs))
    if abs(size - turned) > _NEAR + slack:
        return False
    low, high = sequential.interval(np.array(ours), _ALPHA) or (-math.inf, math.inf)
    return low - slack <= turned <= high + slack
