"""Tells a step in a run of builds from builds that differ for no reason.

Code layout alone moves a CPU's speed by about 1% from build to build (Mytkowicz and others, ASPLOS 2009). Each build
is taken to have a speed of its own, normal about its level, with one of a few spreads. The spreads are weighed by
Bayes' rule.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpubench_ops.analysis.scale import Floats

SPREADS = np.array([0, 0.005, 0.01, 0.015])
_USUAL = np.log([0.6, 0.2, 0.17, 0.03])
# No past rules a spread out by more than these log odds, since compilers and code change.
_MOST_LEARNT = 6
_SHOWN = 1  # log odds; tuned, on benchmarks/detection/simulated_lab.py
_USUAL_STEP = 0.05  # the spread of the prior on a step's size
_HIDDEN_STEP = math.log(0.01)  # the chance that a build which is taken for harmless is a step
_SUSPECTED = 3  # log odds for a commit that is proven on another series, against any other; a round guess
# No spread explains so large a difference.
LARGEST = 0.08


class Level(NamedTuple):
    """One build against a reference build: the mean of their pairs' differences, and its variance."""

    mean: float
    variance: float = 1e-12

    def joined(self, other: "Level") -> "Level":
        """Returns the best estimate from two of the same build."""
        variance = 1 / (1 / self.variance + 1 / other.variance)
        return Level(variance * (self.mean / self.variance + other.mean / other.variance), variance)


def _fits(levels: Sequence[Level], chosen: Floats) -> tuple[Floats, Floats, Floats]:
    """Returns, for each spread, the log likelihood that some builds share a level, that level and its variance.

    Each row of `chosen` has a 1 for those builds, and gives a row of each.
    """
    means, variances = np.array(levels).T
    each = 1 / (variances + SPREADS[:, None] ** 2)
    weights = chosen[:, None] * each
    total = weights.sum(axis=2)
    centres = weights @ means / total
    misfit = (weights * (means - centres[..., None]) ** 2).sum(axis=2)
    scale = chosen @ np.log(each / (2 * math.pi)).T - np.log(total / (2 * math.pi))
    return (scale - misfit) / 2, centres, 1 / total


def _fit(levels: Sequence[Level]) -> tuple[Floats, Floats]:
    """Returns the log likelihood that all share a level, and that level."""
    likelihood, centres, _ = _fits(levels, np.ones((1, len(levels))))
    return likelihood[0], centres[0]


@lru_cache(maxsize=1024)  # a series is judged again after every step of a search
def _steps(levels: tuple[Level, ...]) -> tuple[Floats, Floats]:
    """Returns the log likelihood of a step, and its size, for each build that may be its first and each spread."""
    earlier = np.tri(len(levels))[:-1]
    (before, old, old_doubt), (after, new, new_doubt) = _fits(levels, earlier), _fits(levels, 1 - earlier)
    return before + after + _size_density(new - old, old_doubt + new_doubt), new - old


@lru_cache(maxsize=1024)
def _taught(levels: tuple[Level, ...]) -> Floats:
    """Returns the log likelihood of each spread. The builds may hold a step that is not proven yet."""
    taught: Floats = np.logaddexp(_fit(levels)[0], np.logaddexp.reduce(_steps(levels)[0]) + _HIDDEN_STEP)
    return taught


def _size_density(size: Floats, doubt: Floats) -> Floats:
    """Returns the log density of a step's measured size, given its sign. The prior widens for a large one."""
    spread = np.maximum(_USUAL_STEP, np.abs(size)) ** 2 + doubt
    density: Floats = np.log(2 / (math.pi * spread)) / 2 - size**2 / (2 * spread)
    return density


class Scatter(NamedTuple):
    """What a series' harmless builds have shown: a log weight for each spread."""

    weights: Floats = _USUAL

    @classmethod
    def of(cls, groups: Iterable[Sequence[Level]]) -> "Scatter":
        """Each group holds builds in order, against one control."""
        learnt = sum((_taught(tuple(group)) for group in groups if len(group) > 1), np.zeros(len(SPREADS)))
        return cls(_USUAL + np.maximum(learnt - learnt.max(), -_MOST_LEARNT))

    @property
    def spread(self) -> float:
        """The likeliest standard deviation of a build, once that is clearly likelier than none."""
        return float(SPREADS[self.weights.argmax()]) if self.weights.max() - self.weights[0] > _SHOWN else 0.0

    def centre(self, levels: Sequence[Level]) -> float:
        return float(_fit(levels)[1][self.weights.argmax()])

    def least_step(self, odds: float) -> float:
        """Returns the smallest difference between two builds alone that is a step at these log odds."""
        sizes = np.linspace(0, LARGEST, 33)[1:, None]
        variance = 2 * SPREADS**2 + 1e-12
        none = np.logaddexp.reduce(
            self.weights - np.log(2 * math.pi * variance) / 2 - sizes**2 / (2 * variance), axis=1
        )
        step = np.logaddexp.reduce(self.weights + _size_density(sizes, variance), axis=1)
        return float(sizes[step - none >= odds].min(initial=LARGEST))

    def _weights_of_steps(self, levels: Sequence[Level], sign: float) -> Floats:
        """Returns the log weight of a step of this sign at each build after the first."""
        likelihood, size = _steps(tuple(levels))
        each: Floats = np.logaddexp.reduce(
            np.where(sign * size > 0, self.weights + likelihood, -np.inf), axis=1
        )
        return each

    def step_odds(self, levels: Sequence[Level], firsts: range, sign: float) -> tuple[float, int]:
        """Returns the log odds of a step of this sign that begins at one of `firsts`, and the likeliest of them."""
        each = self._weights_of_steps(levels, sign)[firsts.start - 1 : firsts.stop - 1]
        odds = each - np.logaddexp.reduce(self.weights + _fit(levels)[0])
        return float(np.logaddexp.reduce(odds)) - math.log(len(firsts)), firsts[int(np.argmax(odds))]

    def chance_at(
        self, levels: Sequence[Level], first: int, sign: float, suspected: Sequence[int] = ()
    ) -> float:
        """Returns the chance that this build is the first of a step which the builds are known to hold."""
        each = self._weights_of_steps(levels, sign)
        each[[at - 1 for at in suspected]] += _SUSPECTED
        return math.exp(each[first - 1] - np.logaddexp.reduce(each)) if np.isfinite(each[first - 1]) else 0
