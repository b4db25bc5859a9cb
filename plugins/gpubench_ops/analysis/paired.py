"""Old against new: adjacent pairs judged as they arrive, and fixed sets of values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpubench_ops.analysis import sequential
from gpubench_ops.analysis.scale import (
    RESOLUTION,
    Better,
    Floats,
    Scale,
    autocorrelation,
    mean_variance,
    median,
    spread,
    without_gaps,
    worse_sign,
)

Outcome = Literal["worse", "better", "same", "undecided"]

# benchmarks/detection_confirmed.py measures these defaults.
NIGHTLY_REPEATS = 3
DEFAULT_MIN_CHANGE_PCT = 1.0
MAX_PAIRS_PER_NIGHT = 60

# A wrong "same" wakes nobody and is looked at again if the series stays bad, so it needs less proof.
_SAME_ALPHA = 0.05


@dataclass(frozen=True)
class PairedVerdict:
    """The interval is None while there are too few values to bound the change."""

    outcome: Outcome
    change_pct: float
    low_pct: float | None
    high_pct: float | None
    pairs: int
    confidence: float = 0.95


def night_alpha(series_count: int) -> float:
    """The `alpha` for each confirmation on a night that watches this many series.

    At most 1 in 1000, and small enough that a night on which every series is re-measured has at most a 5%
    chance of any false verdict.
    """
    return min(1e-3, 0.05 / max(series_count, 1))


def paired_verdict(
    pairs: Sequence[tuple[float, float]], *, better: Better, min_change_pct: float, alpha: float
) -> PairedVerdict:
    """Judges (old, new) pairs of adjacent processes, each pair run in random order.

    Call it after every pair, on all the pairs so far, and stop at any outcome but "undecided". "worse" and
    "better" mean that the 1 - alpha interval excludes zero and the estimate reaches `min_change_pct`; "same"
    means that the 95% interval lies within `min_change_pct` of zero. Pairs with a gap are left out.
    """
    sign = _checked(better, min_change_pct, alpha)
    old, new, scale = _on_scale(pairs)
    if not len(old):
        return PairedVerdict("undecided", 0.0, None, None, 0, 1 - alpha)
    differences = new - old
    change = _Change(scale, median(old), sequential.estimate(differences), len(old), sign, min_change_pct)
    verdict = change.verdict(sequential.interval(differences, alpha), alpha)
    if verdict.outcome == "undecided" and alpha < _SAME_ALPHA and abs(verdict.change_pct) <= min_change_pct:
        lenient = change.verdict(sequential.interval(differences, _SAME_ALPHA), _SAME_ALPHA)
        return lenient if lenient.outcome == "same" else verdict
    return verdict


def compare_groups(
    old_values: Sequence[float],
    new_values: Sequence[float],
    *,
    better: Better,
    min_change_pct: float,
    alpha: float = 0.05,
    night_noise_pct: float = 0.0,
) -> PairedVerdict:
    """Welch's test for two fixed sets of values with no pairing, each in the order measured.

    Where each set comes from one night, give `night_noise_pct`: repeats within a night cannot show it.
    `pairs` is the size of the smaller set.
    """
    sign = _checked(better, min_change_pct, alpha)
    groups = [without_gaps(values)[0] for values in (old_values, new_values)]
    count = min(map(len, groups))
    if not count:
        return PairedVerdict("undecided", 0.0, None, None, 0, 1 - alpha)
    scale = Scale.of(np.concatenate(groups))
    old, new = (_Mean.of(scale.forward(group)) for group in groups)
    change = _Change(scale, old.value, new.value - old.value, count, sign, min_change_pct)
    if count < 2 and not night_noise_pct:
        return change.verdict(None, alpha)
    return change.verdict(_bounds(change.step, [old, new], 2 * (night_noise_pct / 100) ** 2, alpha), alpha)


def compare_nights(
    pairs: Sequence[tuple[float, float]],
    *,
    night_noise_pct: float,
    better: Better,
    min_change_pct: float,
    alpha: float = 0.05,
    old_nights: int = 1,
    new_nights: int = 1,
) -> PairedVerdict:
    """Judges a fixed set of (old, new) pairs whose two sides were measured on different nights.

    A night's noise is shared by all its values, so it shrinks with the number of nights on each side, never
    with the number of pairs. The defaults are the cautious case: one night a side.
    """
    sign = _checked(better, min_change_pct, alpha)
    old, new, scale = _on_scale(pairs)
    if not len(old):
        return PairedVerdict("undecided", 0.0, None, None, 0, 1 - alpha)
    mean = _Mean.of(new - old)
    change = _Change(scale, median(old), mean.value, len(old), sign, min_change_pct)
    if len(old) < 2 and not night_noise_pct:
        return change.verdict(None, alpha)
    shared = (night_noise_pct / 100) ** 2 * (1 / max(old_nights, 1) + 1 / max(new_nights, 1))
    return change.verdict(_bounds(mean.value, [mean], shared, alpha), alpha)


@dataclass(frozen=True)
class _Change:
    scale: Scale
    level: float
    step: float
    pairs: int
    sign: int
    min_change_pct: float

    def verdict(self, bounds: tuple[float, float] | None, alpha: float) -> PairedVerdict:
        change = self.scale.percent(self.level, self.step)
        if bounds is None:
            return PairedVerdict("undecided", change, None, None, self.pairs, 1 - alpha)
        low, high = self.scale.interval(self.level, *bounds)
        outcome: Outcome = "undecided"
        if (bounds[0] > RESOLUTION or bounds[1] < -RESOLUTION) and abs(change) >= self.min_change_pct:
            outcome = "worse" if self.sign * self.step > 0 else "better"
        elif max(-low, high) < self.min_change_pct or max(map(abs, bounds)) < 1e3 * RESOLUTION:
            outcome = "same"
        return PairedVerdict(outcome, change, low, high, self.pairs, 1 - alpha)


@dataclass(frozen=True)
class _Mean:
    value: float
    variance: float
    freedom: float

    @classmethod
    def of(cls, values: Floats) -> "_Mean":
        """Yuen's trimmed mean, whose variance here also allows for neighbours being alike."""
        count = len(values)
        cut = count // 5
        kept = np.sort(values)[cut : count - cut]
        if len(kept) < 2:
            return cls(float(kept[0]), 0.0, 1.0)
        residuals = values - median(values)
        inflation = count * mean_variance(count, autocorrelation(residuals, spread(residuals)))
        variance = float(np.clip(values, kept[0], kept[-1]).var()) * count / (len(kept) * (len(kept) - 1))
        return cls(float(kept.mean()), variance * inflation, max((len(kept) - 1) / inflation, 1.0))


def _bounds(step: float, means: list[_Mean], known_variance: float, alpha: float) -> tuple[float, float]:
    from scipy.special import stdtrit  # slow to import, and most callers never get here

    variance = known_variance + sum(mean.variance for mean in means)
    doubt = sum(mean.variance**2 / mean.freedom for mean in means)
    freedom = min(variance**2 / doubt, 1e6) if doubt else 1e6
    margin = float(stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(variance)
    return step - margin, step + margin


def _on_scale(pairs: Sequence[tuple[float, float]]) -> tuple[Floats, Floats, Scale]:
    both = np.array(pairs, dtype=np.float64).reshape(len(pairs), 2)
    both = both[np.isfinite(both).all(axis=1)]
    scale = Scale.of(both)
    return scale.forward(both[:, 0]), scale.forward(both[:, 1]), scale


def _checked(better: Better, min_change_pct: float, alpha: float) -> int:
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}")
    if not min_change_pct >= 0:
        raise ValueError(f"min_change_pct must be zero or more, not {min_change_pct}")
    return worse_sign(better)
