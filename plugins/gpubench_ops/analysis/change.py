"""The one comparison: what two sides gave becomes a Change, whether they were measured now or are stored."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from gpubench_ops.analysis.noise import Noise
from gpubench_ops.analysis.paired import PairedChange, ScaledStep, paired_change
from gpubench_ops.analysis.planned import PrecisionPlan
from gpubench_ops.analysis.scale import Floats, Scale, percent_change
from gpubench_ops.records import Metric, Status
from gpubench_ops.records.change import Basis, Change, Design, Observation, Outcome

ALPHA = 0.05  # the chance of any false "worse" or "better" in one comparison, to be shared among its rows
# An old side that failed like this was never tried, so the new one has fixed nothing.
_NEVER_STARTED = (Status.BUILD_FAILED, Status.ENVIRONMENT_ERROR)
# An interval whose ends are further apart than this factor says nothing.
_WIDEST_INTERVAL = 100


def change_between(
    old: Sequence[Observation],
    new: Sequence[Observation],
    metric: Metric,
    design: Design,
    *,
    alpha: float = ALPHA,
    noise: tuple[Noise, Noise] = (Noise(0), Noise(0)),
    pair_noise: Noise | None = None,
    plan: PrecisionPlan | None = None,
) -> Change:
    """Compares two sides, each oldest first. In a paired design, their observations pair by position.

    `noise` is each side's from night to night. Adjacent pairs share their night, and need none; `pair_noise`
    is that of one such pair, if it is known, and `plan` says when they are meant to stop.
    """
    old_basis, new_basis = _basis(old), _basis(new)
    if design == "unpaired":
        before, after = ([one for one in side if one.value is not None] for side in (old, new))
    else:
        whole = [(a, b) for a, b in zip(old, new, strict=True) if a.value is not None and b.value is not None]
        before, after = [a for a, _ in whole], [b for _, b in whole]
    has_values = bool(before and after) and not (_fails(old) or _fails(new))
    if metric.has_limit or not has_values:
        outcome: Outcome = "not measured"
        if has_values:
            # A side that passes, far from the other, may have fixed it. The other then fails in the next pair.
            may_be_a_fix = design == "adjacent pairs" and len(old) == 1
            is_far = abs(_values(after)[-1] - _values(before)[-1]) >= metric.min_change > 0
            outcome = "undecided" if may_be_a_fix and is_far else "same"
        elif _fails(new) and old_basis.values and not _fails(old):
            outcome = "newly failing"
        elif _fails(old) and old_basis.failure not in _NEVER_STARTED and new_basis.values and not _fails(new):
            outcome = "mended"
        return Change(
            outcome=outcome,
            old=_typical(old),
            new=_typical(new),
            pairs=min(len(old), len(new)),
            design=design,
            old_basis=old_basis,
            new_basis=new_basis,
        )
    level = statistics.median(_values(before))
    smallest = metric.smallest_pct(level)
    if design == "adjacent pairs":
        pairs = list(zip(_values(before), _values(after), strict=True))
        found = paired_change(
            pairs,
            better=metric.better,
            min_change_pct=smallest,
            alpha=alpha,
            noise=pair_noise,
            plan=plan,
            repeats_exactly=metric.repeats_exactly,
        )
    else:
        found = _across_nights(before, after, metric, smallest, design, alpha, noise)
        if found.outcome == "worse" and any(side.at_worst for side in noise):
            noise = noise[0].at_worst or noise[0], noise[1].at_worst or noise[1]
            found = _across_nights(before, after, metric, smallest, design, alpha, noise)
    # Rounded, since logarithms would turn 1000 into 999.9999999999998.
    old_value, new_value = float(f"{found.old:.12g}"), float(f"{found.new:.12g}")
    low, high = found.low_pct, found.high_pct
    bounded = (
        low is not None and high is not None and (low < -100 or high + 100 <= _WIDEST_INTERVAL * (low + 100))
    )
    return Change(
        outcome="same" if abs(new_value - old_value) < metric.min_change and not level else found.outcome,
        old=old_value,
        new=new_value,
        change_pct=percent_change(old_value, new_value),
        low_pct=low if bounded else None,
        high_pct=high if bounded else None,
        confidence=found.confidence,
        pairs=found.pairs,
        design=design,
        night_noise_pct=None if design == "adjacent pairs" else 100 * max(side.deviation for side in noise),
        assumed_noise_pct=max((100 * side.deviation for side in noise if side.is_assumed), default=None),
        old_basis=old_basis,
        new_basis=new_basis,
    )


def _values(side: Sequence[Observation]) -> list[float]:
    return [one.value for one in side if one.value is not None]


def _fails(side: Sequence[Observation]) -> bool:
    """Tells whether most of a side's answers are failures. On a tie, the latest decides."""
    answers = [bool(one.failure) for one in side if one.failure or one.value is not None]
    return bool(answers) and 2 * sum(answers) + answers[-1] > len(answers)


def _typical(side: Sequence[Observation]) -> float | None:
    return statistics.median(_values(side)) if _values(side) and not _fails(side) else None


def _basis(side: Sequence[Observation]) -> Basis:
    failed = [one for one in side if one.failure]
    last = (failed or [one for one in side if one.value is None] or [Observation(None)])[-1]
    return Basis(
        nights=tuple(sorted({one.night for one in side if one.night})),
        builds=tuple(dict.fromkeys(one.build for one in side if one.build)),
        values=len(_values(side)),
        failures=len(failed),
        quarantined=sum(one.quarantined for one in side),
        failure=last.failure,
        reason=last.reason,
    )


def _across_nights(
    old: Sequence[Observation],
    new: Sequence[Observation],
    metric: Metric,
    min_change_pct: float,
    design: Design,
    alpha: float,
    noise: tuple[Noise, Noise],
) -> PairedChange:
    """Compares 20% trimmed means by Welch's t-test, with Satterthwaite's degrees of freedom."""
    from scipy.special import stdtrit  # slow to import, and most callers never get here

    scale = Scale.of(np.array([value for one in (*old, *new) for value in (one.value, *one.repeats)]))
    before, after = (scale.forward(np.array(_values(side))) for side in (old, new))
    shared = _process_variance([*old, *new], scale)
    parts = [_variance_of_mean(side, own, scale, shared) for side, own in zip((old, new), noise, strict=True)]
    if design == "unpaired":
        level, step = _trimmed_mean(before), _trimmed_mean(after) - _trimmed_mean(before)
    else:
        step = _trimmed_mean(after - before)
        level = _trimmed_mean(before + after - step) / 2
        # Pairs that disagree by more than the nights' noise explains know better.
        scatter = float((after - before).var(ddof=1)) / len(old) if len(old) > 2 else 0
        if scatter > sum(variance for variance, _ in parts):
            parts = [(scatter, max(len(old) - 1, *(freedom for _, freedom in parts)))]
    variance = sum(variance for variance, _ in parts)
    doubt = sum(variance**2 / freedom for variance, freedom in parts)
    degrees_of_freedom = variance**2 / doubt if doubt else math.inf
    if noise[0] == noise[1]:  # one estimate is no surer for being used twice
        degrees_of_freedom = min(degrees_of_freedom, max(freedom for _, freedom in parts))

    def bounds_at(at: float) -> tuple[float, float]:
        margin = float(stdtrit(degrees_of_freedom, 1 - at / 2)) * math.sqrt(variance)
        return step - margin, step + margin

    count = min(len(old), len(new))
    return ScaledStep(scale, level, step, count, metric.better, min_change_pct).decided(bounds_at, alpha)


def _trimmed_mean(values: Floats) -> float:
    cut = len(values) // 5
    return float(np.sort(values)[cut : len(values) - cut].mean())


def _process_variance(side: Sequence[Observation], scale: Scale) -> tuple[float, int]:
    """Returns the variance between the processes of one night, with its degrees of freedom."""
    repeated = [scale.forward(np.array(one.repeats)) for one in side if len(one.repeats) > 1]
    freedom = sum(len(repeats) - 1 for repeats in repeated)
    return sum(float(repeats.var()) * len(repeats) for repeats in repeated) / max(freedom, 1), freedom


def _variance_of_mean(
    side: Sequence[Observation], noise: Noise, scale: Scale, shared: tuple[float, int]
) -> tuple[float, float]:
    """Returns the variance of a side's mean, with its degrees of freedom.

    A night's noise is shared by all its values, so it shrinks with the number of nights alone. It includes the
    spread between processes, which therefore counts only where it is the larger. A side with few processes may
    look steady by chance, so it has at least the spread that both sides share.
    """
    between_nights = noise.deviation**2 / len({one.night for one in side})
    spread = max(_process_variance(side, scale)[0], shared[0])
    counts = [max(len(one.repeats), 1) for one in side]
    # A median of three or more varies about pi / 2 times as much as their mean.
    measured = spread * sum((math.pi / 2 if count > 2 else 1) / count for count in counts) / len(side) ** 2
    if measured > between_nights:
        return measured, min(noise.degrees_of_freedom, shared[1])
    return between_nights, noise.degrees_of_freedom
