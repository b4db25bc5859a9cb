"""Finds the steps of the code in a stretch of nights, from all of its pairs and values at once.

Where a case gets a pair or two a night, no two builds are run often enough to prove anything. Yet every pair whose
builds lie on either side of a step shows it, and so do the nights' values. A step is believed once it explains them
far better than outliers, noise, builds that differ for no reason, and changes of the machine can.

Differences and values are logarithms, signed so that up is worse. A position is a night's place in its series.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from gpubench_ops.analysis.noise import Noise
from gpubench_ops.analysis.scale import Floats
from gpubench_ops.analysis.scatter import SPREADS
from gpubench_ops.analysis.selection import Explanation, Selection

BELIEVED = 5  # log odds, so one such step in 150 is false; tuned, on benchmarks/detection/simulated_lab.py
# The log odds of each effect before any measurement. They are round guesses.
_STEP, _SUSPECTED_STEP = -3.9, -0.7  # for each size; the second where a commit is proven on another series
_OUTLIER, _UNTRIED_OUTLIER = -4.0, -1.5  # a new machine may have a slow mode that has not shown yet
_SHIFT, _UPGRADE_SHIFT = -6.0, -1.5
_OLD_BUILD_DIFFERS = -6.5
_SMALL, _LARGE, _SLOW_MODE = 0.06, 0.4, 1.2  # their usual sizes
_NOISE_FACTORS = np.array([0.35, 0.6, 1, 1.7, 3, 5])
_MOST_FREEDOM = 6  # however well the noise is known, these nights may be unlike the earlier ones


class Difference(NamedTuple):
    """One pair, or the mean of so many `pairs` without their outliers."""

    old: int
    new: int
    machine: int
    size: float
    pairs: int = 1


class Stretch(NamedTuple):
    differences: tuple[Difference, ...]
    values: tuple[tuple[int, float], ...]  # by position
    builds: tuple[tuple[int, int], ...]  # where each new build came, and the machine of that night
    upgrades: tuple[int, ...]
    untried: frozenset[int]  # the nights just after one
    suspected: frozenset[int]  # the builds that bring a commit which is proven to slow another series
    pair_noise: Noise
    night_noise: float
    scatter: tuple[float, ...]  # a log weight for each spread between builds


class FittedStep(NamedTuple):
    """A step whose first night is most likely `onset`, and lies from `first` to `last`."""

    first: int
    onset: int
    last: int
    size: float
    odds: float


class JointFit(NamedTuple):
    steps: tuple[FittedStep, ...]
    residuals: tuple[float, ...]  # what its steps leave of each difference


class _Effect(NamedTuple):
    column: Floats
    size: float
    log_odds: float
    step_at: int | None = None


def _effects(stretch: Stretch, old: Floats, new: Floats) -> Iterator[_Effect]:
    """A value is held as a difference from a build before all others."""
    is_value, alone = np.isinf(old), np.eye(len(old))
    for at, _ in stretch.builds:
        crosses = (old < at) * 1.0 - (new < at)
        for size in (_SMALL, _LARGE):
            yield _Effect(crosses, size, _SUSPECTED_STEP if at in stretch.suspected else _STEP, at)
    for at in new[is_value][1:]:
        since = max((position for position, _ in stretch.values if position < at), default=at)
        is_upgrade = any(since < upgrade <= at for upgrade in stretch.upgrades)
        yield _Effect(is_value * (new >= at), _LARGE, _UPGRADE_SHIFT if is_upgrade else _SHIFT)
    counts = [one.pairs for one in stretch.differences] + [1] * len(stretch.values)
    for row in (row for row, count in enumerate(counts) if count == 1):
        yield _Effect(alone[row], _LARGE, _OUTLIER)
        if new[row] in stretch.untried:
            yield _Effect(alone[row], _SLOW_MODE, _UNTRIED_OUTLIER)
    # A driver may treat old builds differently, so a pair need not hold for the nights of another machine.
    for key in sorted({(one.old, one.machine) for one in stretch.differences}):
        rows = [row for row, one in enumerate(stretch.differences) if (one.old, one.machine) == key]
        others = [at for at, on in stretch.builds if key[0] < at <= new[rows].max() and on != key[1]]
        for is_felt in (False, True) if others else ():
            column = alone[rows].sum(axis=0) + is_felt * is_value * (new > others[-1])
            yield _Effect(column, _LARGE, _OLD_BUILD_DIFFERS)
    # Or it may slow just the builds that have some commit, which cost nothing on its own night.
    machines = np.array([one.machine for one in stretch.differences] + [-1] * len(stretch.values))
    for (at, own), other in product(stretch.builds, sorted({one.machine for one in stretch.differences})):
        crosses = (old < at) & (at <= new)
        if other != own and all((crosses & (machines == one)).any() for one in (own, other)):
            yield _Effect(1.0 * (crosses & (machines == other)), _LARGE, _OLD_BUILD_DIFFERS)


def _noises(stretch: Stretch, old: Floats, new: Floats) -> tuple[Floats, Floats]:
    """Returns the measurements' covariance under each noise and spread, and the log weight of each."""
    is_value, starts = np.isinf(old), [at for at, _ in stretch.builds]
    builds = np.eye(len(starts) + 1)
    sides = builds[np.searchsorted(starts, new, "right")]
    sides -= builds[np.searchsorted(starts, old, "right")] * ~is_value[:, None]
    shares = np.array([1 / one.pairs for one in stretch.differences] + [1] * len(stretch.values))
    fixed = np.diag(is_value * stretch.night_noise**2) + np.outer(is_value, is_value)
    covariances = [
        fixed + np.diag(shares * (factor * stretch.pair_noise.deviation) ** 2) + spread**2 * sides @ sides.T
        for factor in _NOISE_FACTORS
        for spread in SPREADS
    ]
    freedom = 1 + min(stretch.pair_noise.degrees_of_freedom, _MOST_FREEDOM)
    weights = -freedom * (np.log(_NOISE_FACTORS) + 1 / (2 * _NOISE_FACTORS**2))
    return np.array(covariances), np.add.outer(weights, stretch.scatter).ravel()


@lru_cache(maxsize=256)  # a series is judged again after every step of a search
def fit_steps(stretch: Stretch) -> JointFit:
    differences, values = stretch.differences, stretch.values
    old = np.array([one.old for one in differences] + [-math.inf] * len(values))
    new = np.array([one.new for one in differences] + [at for at, _ in values], dtype=float)
    measured = np.array([one.size for one in differences] + [value - values[0][1] for _, value in values])
    effects = list(_effects(stretch, old, new))
    columns = np.column_stack([effect.column * effect.size for effect in effects])
    selection = Selection(measured, columns, [e.log_odds for e in effects], *_noises(stretch, old, new))

    def steps_of(explanation: Explanation) -> dict[int, float]:
        steps: dict[int, float] = {}
        for position, size in explanation.sizes.items():
            if (at := effects[position].step_at) is not None:
                steps[at] = steps.get(at, 0) + size * effects[position].size
        return steps

    best = selection.best()
    steps, found = steps_of(best), list[FittedStep]()

    def weighed(onsets: set[int]) -> FittedStep:
        size, nights = sum(steps[at] for at in onsets), set(onsets)
        onset = max(sorted(onsets), key=lambda at: steps[at] * size)
        while True:  # another night that would do nearly as well only widens the range
            rival = selection.best([i for i, effect in enumerate(effects) if effect.step_at in nights])
            others = {at for at, own in steps_of(rival).items() if at not in steps and own * size > 0}
            if best.score - rival.score >= BELIEVED or not others:
                return FittedStep(min(nights), onset, max(nights), size, best.score - rival.score)
            nights.add(min(others, key=lambda at: abs(at - onset)))

    for onset in sorted(steps):
        found.append(weighed({onset}))
        # Two steps may each be in doubt only because the other could stand for both.
        if len(found) > 1 and max(step.odds for step in found[-2:]) < BELIEVED:
            both = weighed({found[-2].onset, onset})
            found[-2:] = [both] if both.odds >= BELIEVED else found[-2:]
    explained = sum(((old < at) * 1.0 - (new < at)) * size for at, size in steps.items())
    return JointFit(tuple(found), tuple((measured - explained)[: len(differences)].tolist()))
