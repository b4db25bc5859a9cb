"""Whether pairs in turns may stand for pairs of processes, which are what the series is made of."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from gpubench_ops.analysis import sequential
from gpubench_ops.analysis.scale import log_ratio
from gpubench_ops.records.change import Pair

NOISY_PAIR = 0.02  # processes that differ by less prove a change as soon as turns would
_NEAR = 0.04  # under the gate's usual tolerance, and over most of a quiet GPU's pairs
_DILUTION = 0.25  # a server also spends time on sampling, so it shows a little less of a change
_ALPHA = 0.05
_TURNS_NEEDED = 8  # pairs, for the usual precision at that noise


def _differences(pairs: Sequence[Pair]) -> list[float]:
    return [
        log_ratio(old.value, new.value)
        for old, new in pairs
        if old.value is not None and new.value is not None
    ]


def are_noisy(tests: Sequence[Sequence[Pair]]) -> bool:
    """Takes the processes of tests that are alike. Where those are quiet, turns are no better.

    Each server has a speed of its own, by 2% on a quiet H100. And turns start from nothing, so the pairs that
    processes still lack must be more than turns would take in all.
    """
    if not (each := [own for own in map(_differences, tests) if own[1:]]):
        return False
    needed = _TURNS_NEEDED * statistics.fmean(map(statistics.variance, each)) / NOISY_PAIR**2
    return needed - max(map(len, each)) > _TURNS_NEEDED


def turns_agree(processes: Sequence[Pair], turns: Sequence[Pair], error: float = 0) -> bool:
    """Is false while the processes read far from the turns, and once they are shown to differ from them at all.

    More pairs of processes then bring the two together, or else answer by themselves. `error` is the
    standard error of the processes' change, where earlier pairs have shown their noise better than these can.
    """
    ours, theirs = _differences(processes), _differences(turns)
    if len(ours) + len(theirs) < len(processes) + len(turns):  # a failure is for processes to look into
        return False
    if not (ours and theirs):
        return True
    size, turned = sequential.estimate(np.array(ours)), sequential.estimate(np.array(theirs))
    slack = _DILUTION * abs(turned)
    slack += statistics.stdev(theirs) / math.sqrt(len(theirs)) if theirs[1:] else NOISY_PAIR
    error = error or (statistics.stdev(ours) / math.sqrt(len(ours)) if ours[1:] else 0)
    if abs(size - turned) > max(_NEAR, 2 * error) + slack:
        return False
    low, high = sequential.interval(np.array(ours), _ALPHA) or (-math.inf, math.inf)
    return low - slack <= turned <= high + slack
