"""How much a series varies from night to night, and which of its latest nights are one level."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from operator import and_, mul

import numpy as np

from gpubench_ops.analysis.scale import RESOLUTION, Scale
from gpubench_ops.records import Metric
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import LONGEST_TURN

# The noise assumed until a series has shown its own: that of a quiet GPU.
PRIOR_NOISE = 0.01
# It may have been steady by chance, so before a loss is called it is taken for a noisy one.
YOUNG_NOISE = 0.02
# With fewer differences of its own, a series' noise is made up to this many with the prior's.
_ENOUGH_DIFFERENCES = 10
# Only the latest differences say how noisy a series is.
_DIFFERENCES_KEPT = 60
NOISE_NIGHTS = _DIFFERENCES_KEPT + 1
_FEWEST_ALIKE = 0.25  # of the differences; with fewer on one machine, upgrades are routine
# A difference beyond 3.5 standard deviations is a step or an outlier (Iglewicz and Hoaglin, 1993).
_STEP_DEVIATIONS = 3.5
_DEVIATION_PER_MEDIAN = 1.4826  # for normal noise
# Fewer differences cannot tell a step from noise. And nights differ, so no past is worth more than 20 pairs.
_FEWEST_PAIR_DIFFERENCES, _MOST_PAIR_FREEDOM = 4, 20
# A level reaches back at most this far, and ends at a night that one in a hundred of its own would match.
_LEVEL_DAYS, _LEVEL_NIGHTS, _LEVEL_DEVIATIONS = 30, 10, 2.6


@dataclass(frozen=True)
class Noise:
    """The relative standard deviation of one night's value or one pair's ratio, and how well that is known."""

    deviation: float
    degrees_of_freedom: float = _ENOUGH_DIFFERENCES
    is_assumed: bool = False  # too few nights have shown it, so the prior makes up the rest
    at_worst: "Noise | None" = None  # under which a loss must still hold


def night_noise(history: Sequence[Observation], metric: Metric, prior: float = PRIOR_NOISE) -> Noise:
    """Estimates noise from the differences between neighbouring nights, which steps and trends hardly touch.

    This is von Neumann's mean square successive difference (1941), without the outliers.
    """
    newest = (one for one in reversed(history) if one.value is not None and one.night)
    valued = list(islice(newest, NOISE_NIGHTS))[::-1]
    raw = np.array([one.value for one in valued], dtype=np.float64)
    moves = np.abs(np.diff(Scale.of(raw).forward(raw)))[_shows_noise(valued)] / math.sqrt(2)
    sizes: list[float] = np.sort(moves).tolist()
    prior = 0.0 if metric.repeats_exactly else prior
    # The prior has two votes, so that a young series' only difference is not taken for noise when it is a step.
    usual = sorted([prior, prior, *sizes])[(len(sizes) + 1) // 2]
    sizes = _without_steps(sizes, _DEVIATION_PER_MEDIAN * max(usual, RESOLUTION))
    own, lacking = _sum_of_squares(sizes), max(_ENOUGH_DIFFERENCES - len(sizes), 0)
    variance = max(own / max(len(sizes), 1), (own + lacking * prior**2) / (len(sizes) + lacking))
    # Neighbouring differences share a night, so each is worth two thirds of a degree of freedom.
    return Noise(math.sqrt(variance), max(2 * len(sizes) / 3, _ENOUGH_DIFFERENCES), bool(lacking))


def _shows_noise(nights: Sequence[Observation]) -> list[bool]:
    """Says which differences between neighbours count.

    Over a long gap, a difference is mostly gains. Across an upgrade it may be a step, and in a short history a few
    steps would pass for the noise. But where nearly every night brings one, there is nothing else to go by.
    """
    is_near = [b.night - a.night <= LONGEST_TURN for a, b in pairwise(nights) if a.night and b.night]
    is_alike = [a.machine == b.machine for a, b in pairwise(nights)]
    return is_near if sum(is_alike) < _FEWEST_ALIKE * len(is_alike) else list(map(and_, is_near, is_alike))


def gate_noise(history: Sequence[Observation], metric: Metric) -> Noise:
    """Returns the night's noise for a gate, which must not fail on the guess that a machine is quiet."""
    noise = night_noise(history, metric)
    return replace(noise, at_worst=night_noise(history, metric, YOUNG_NOISE)) if noise.is_assumed else noise


def pair_noise(differences: Sequence[float], floor: float) -> Noise:
    """Estimates one pair's noise from the differences between neighbouring pairs, each divided by the root of 2."""
    if len(differences) < _FEWEST_PAIR_DIFFERENCES:
        return Noise(0, 0)
    sizes = sorted(map(abs, differences[-_DIFFERENCES_KEPT:]))
    # One outlier spoils two differences, which may be most of a young series' own, so the prior has two votes.
    usual = min(sizes[len(sizes) // 2], max(sizes[(len(sizes) + 1) // 2 - 2], YOUNG_NOISE))
    sizes = _without_steps(sizes, _DEVIATION_PER_MEDIAN * max(usual, floor))
    deviation = max(math.sqrt(_sum_of_squares(sizes) / len(sizes)), floor)
    return Noise(deviation, min(2 * len(sizes) / 3, _MOST_PAIR_FREEDOM))


def _sum_of_squares(sizes: Sequence[float]) -> float:
    return sum(map(mul, sizes, sizes), 0.0)


def _without_steps(sizes: list[float], deviation: float) -> list[float]:
    """Drops the sorted differences that noise does not explain, starting from a first guess at its deviation.

    A median of few values is often far too low, so those that are kept may vouch for more.
    """
    kept = sizes[: bisect_right(sizes, _STEP_DEVIATIONS * deviation)]
    while 0 < len(kept) < len(sizes):
        wider = sizes[: bisect_right(sizes, _STEP_DEVIATIONS * math.sqrt(_sum_of_squares(kept) / len(kept)))]
        if len(wider) <= len(kept):
            break
        kept = wider
    return kept


def latest_level(history: Sequence[Observation], noise: Noise) -> int:
    """Counts the latest nights that agree within the noise, or that all gave no value."""
    if not history or not (last := history[-1]).night:
        return len(history)
    recent = [
        one for one in history[-_LEVEL_NIGHTS:] if one.night and (last.night - one.night).days <= _LEVEL_DAYS
    ]
    level = [last]
    for one in reversed(recent[:-1]):
        if (one.value is None, one.failure) != (last.value is None, last.failure):
            break
        if one.value is not None:
            raw = np.array([other.value for other in (one, *level)], dtype=np.float64)
            scaled = Scale.of(raw).forward(raw)
            limit = _LEVEL_DEVIATIONS * noise.deviation * math.sqrt(1 + 1 / len(level))
            if abs(scaled[0] - scaled[1:].mean()) > limit + RESOLUTION:
                break
        level.append(one)
    return len(level)
