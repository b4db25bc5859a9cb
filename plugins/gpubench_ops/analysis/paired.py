"""The size of a difference with its interval, and whether that makes it worse, better or the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpubench_ops.analysis import sequential
from gpubench_ops.analysis.noise import Noise
from gpubench_ops.analysis.planned import PrecisionPlan, planned_interval
from gpubench_ops.analysis.scale import RESOLUTION, Better, Scale, median, worse_sign
from gpubench_ops.records.change import Outcome

# A wrong "same" wakes nobody and is looked at again if the series stays bad, so it needs only the usual 95%.
SAME_ALPHA = 0.05
_KNOWN_NOISE = 4  # degrees of freedom; with fewer, earlier pairs add too little
_AS_BEFORE = (
    0.25  # of the smallest change that matters: a value that moves more may not repeat exactly after all
)


@dataclass(frozen=True)
class PairedChange:
    """The interval is None while there are too few values to bound the change."""

    outcome: Outcome
    change_pct: float
    low_pct: float | None
    high_pct: float | None
    pairs: int
    confidence: float = 0.95
    old: float = 0.0
    new: float = 0.0


@dataclass(frozen=True)
class ScaledStep:
    """From `level` to `level + step`, both on `scale`."""

    scale: Scale
    level: float
    step: float
    pairs: int
    better: Better
    min_change_pct: float

    def classified(self, bounds: tuple[float, float] | None, alpha: float) -> PairedChange:
        """Gives the outcome that these bounds on the step allow.

        It is "worse" or "better" if they exclude zero and the change reaches `min_change_pct`, and "same" if they
        lie within `min_change_pct` of zero (an equivalence test).
        """
        change = self.scale.percent(self.level, self.step)
        old, new = self.scale.back(self.level), self.scale.back(self.level + self.step)
        if bounds is None:
            return PairedChange("undecided", change, None, None, self.pairs, 1 - alpha, old, new)
        low, high = self.scale.interval(self.level, *bounds)
        outcome: Outcome = "undecided"
        if (bounds[0] > RESOLUTION or bounds[1] < -RESOLUTION) and abs(change) >= self.min_change_pct:
            outcome = "worse" if worse_sign(self.better) * self.step > 0 else "better"
        elif max(-low, high) < self.min_change_pct or max(map(abs, bounds)) < 1e3 * RESOLUTION:
            outcome = "same"
        return PairedChange(outcome, change, low, high, self.pairs, 1 - alpha, old, new)

    def decided(self, bounds_at: Callable[[float], tuple[float, float] | None], alpha: float) -> PairedChange:
        """Classifies at `alpha`, and if that leaves it open, looks for "same" at `SAME_ALPHA`."""
        strict = self.classified(bounds_at(alpha), alpha)
        if (
            strict.outcome == "undecided"
            and alpha < SAME_ALPHA
            and abs(strict.change_pct) <= self.min_change_pct
        ):
            lenient = self.classified(bounds_at(SAME_ALPHA), SAME_ALPHA)
            return lenient if lenient.outcome == "same" else strict
        return strict


def paired_change(
    pairs: Sequence[tuple[float, float]],
    *,
    better: Better,
    min_change_pct: float,
    alpha: float,
    noise: Noise | None = None,
    plan: PrecisionPlan | None = None,
    repeats_exactly: bool = False,
) -> PairedChange:
    """Tests (old, new) pairs of adjacent processes. Pairs with a gap are left out.

    The test is sequential: call it after every pair, on all so far, and stop at any outcome but "undecided".
    `noise` is one pair's, if earlier pairs have shown it; otherwise these pairs must show it by themselves.
    Whoever stops by a `plan` gets a narrower interval there, and needs only one pair of a value that repeats exactly.
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}")
    if not min_change_pct >= 0:
        raise ValueError(f"min_change_pct must be zero or more, not {min_change_pct}")
    both = np.array(pairs, dtype=np.float64).reshape(len(pairs), 2)
    both = both[np.isfinite(both).all(axis=1)]
    if not len(both):
        return PairedChange("undecided", 0.0, None, None, 0, 1 - alpha)
    scale = Scale.of(both)
    old, new = scale.forward(both).T
    differences = new - old

    def tested(at: float) -> tuple[float, tuple[float, float] | None]:
        if plan and repeats_exactly and np.abs(differences).max() <= _AS_BEFORE * min_change_pct / 100:
            return float(differences.mean()), (float(differences.min()), float(differences.max()))
        if plan:
            return planned_interval(differences, plan, at)
        if noise and noise.degrees_of_freedom >= _KNOWN_NOISE:
            return sequential.known_noise_interval(
                differences.tolist(), noise.deviation, noise.degrees_of_freedom, at
            )
        return sequential.estimate(differences), sequential.interval(differences, at)

    step, bounds = tested(alpha)
    # Both sides place the level, so that swapping them swaps the two values.
    level = median(np.concatenate([old, new - step]))
    difference = ScaledStep(scale, level, step, len(old), better, min_change_pct)
    return difference.decided(lambda at: bounds if at == alpha else tested(at)[1], alpha)
