"""Whether a comparison shows the new side to be fine: a non-inferiority test of each row.

A pass needs every row, so its chance of being false is at most one row's, however many there are (an
intersection-union test). Each row's loss is therefore bounded by an interval of its own, and not by the wider one
that the rows share.
"""

import math
from collections.abc import Callable, Sequence

from gpubench_ops.analysis.paired import SAME_ALPHA
from gpubench_ops.analysis.scale import worse_sign
from gpubench_ops.records import Metric, Status
from gpubench_ops.records.change import Change, Gate, Ruling, SeriesChange

DEFAULT_TOLERANCE_PCT = 5.0
_MIN_CHANGES = 3  # a noisy metric's tolerance, in its smallest changes that matter
USUAL_PAIRS = 30  # finds a change of about one pair's noise
_PAIRS_TO_EXTRAPOLATE = 8  # fewer say more of their own number than of the noise
_MOST_PAIRS_ADVISED = 500


def _tolerance_pct(metric: Metric, level: float | None, asked_pct: float | None) -> float:
    asked_pct = asked_pct or DEFAULT_TOLERANCE_PCT
    noisy = _MIN_CHANGES * metric.min_change_pct * min(asked_pct / DEFAULT_TOLERANCE_PCT, 1)
    return max(asked_pct, noisy, 100 * metric.min_change / abs(level) if level else 0)


def _losses_pct(change: Change, sign: float) -> tuple[float, float]:
    """Returns the smallest and the largest loss in the interval. A gain is a negative loss."""
    if change.low_pct is None or change.high_pct is None:
        return -math.inf, math.inf
    least, most = sorted((sign * change.low_pct, sign * change.high_pct))
    return least, most


def gated(
    row: SeriesChange, change_at: Callable[[float], Change], metric: Metric, asked_pct: float | None
) -> SeriesChange:
    """Returns the row with its ruling. `change_at` compares the same values at a given alpha.

    Somebody who states a tolerance accepts a loss up to it. Otherwise a proven loss fails, however small.
    """
    if row.outcome == "newly failing" or row.new_basis.failure is Status.WRONG_OUTPUT:
        return row.replace(gate="fail")
    is_flaky = bool(row.new_basis.failures)
    if row.outcome == "not measured":
        # There is nothing to lose in a number that this machine cannot give, such as memory without telemetry.
        old, new = row.old_basis, row.new_basis
        is_unknowable = old.reason and not (old.values or old.failures or old.quarantined or new.quarantined)
        return row.replace(gate=None if is_unknowable and not is_flaky else "undecided")
    if row.change_pct is None:
        return row.replace(gate="undecided" if is_flaky or row.outcome == "undecided" else "pass")
    tolerance = _tolerance_pct(metric, row.old, asked_pct)
    sign = worse_sign(metric.better) * math.copysign(1, row.old or 1)
    loss, least, most = (
        sign * row.change_pct,
        _losses_pct(row, sign)[0],
        _losses_pct(change_at(SAME_ALPHA), sign)[1],
    )
    ruling: Ruling = "undecided"
    if (row.is_worse and loss > (asked_pct or 0)) or least > tolerance:
        ruling = "fail"
    elif not is_flaky and (
        most < tolerance or row.outcome == "better" or (row.outcome == "same" and not row.old)
    ):
        ruling = "pass"
    return row.replace(
        gate=ruling, tolerance_pct=tolerance, loss_pct=loss, max_loss_pct=most if most < math.inf else None
    )


def needs_more_runs(row: SeriesChange) -> bool:
    """Tells whether it is noise that keeps a row from a ruling, and not a failure or a missing value."""
    if row.gate != "undecided" or not row.has_values:
        return False
    if row.tolerance_pct is None:
        return row.outcome == "undecided"
    return row.max_loss_pct is None or row.max_loss_pct >= row.tolerance_pct


def _why_undecided(row: SeriesChange) -> str:
    if not row.has_values and row.why_no_value:
        return f"{row.name}: could not be compared ({row.why_no_value})"
    if not needs_more_runs(row):
        new = row.new_basis
        return f"{row.name}: {new.failures} of {new.failures + new.values} new runs failed ({new.reason})"
    if row.max_loss_pct is None:
        return f"{row.name} {row.metric}: too few runs to rule out any loss"
    return (
        f"{row.name} {row.metric}: a loss of up to {row.max_loss_pct:.1f}% is possible,"
        f" and the tolerance is {row.tolerance_pct:.3g}%"
    )


def _pairs_needed(row: SeriesChange) -> float:
    """Estimates when the interval, shrinking about today's change, leaves out the tolerance or else zero."""
    if row.pairs < _PAIRS_TO_EXTRAPOLATE or row.max_loss_pct is None:
        return max(USUAL_PAIRS, 2 * row.pairs)
    assert row.loss_pct is not None and row.tolerance_pct is not None
    room = max(row.tolerance_pct - row.loss_pct, row.loss_pct)
    return row.pairs * max(((row.max_loss_pct - row.loss_pct) / room) ** 2, 2)


def _advice(rows: Sequence[SeriesChange]) -> list[str]:
    advice = []
    if noisy := [row for row in rows if needs_more_runs(row)]:
        if noisy[0].design == "adjacent pairs":
            pairs = 10 * math.ceil(max(map(_pairs_needed, noisy)) / 10)
            ways = [f"--max-pairs {pairs}"] * (pairs <= _MOST_PAIRS_ADVISED) + ["a quieter machine"]
        else:
            ways = ["--measure", "more nights"]
        bounds = [row.max_loss_pct for row in noisy if row.max_loss_pct is not None]
        advice.append(f"To settle it, try {' or '.join(ways)}.")
        if len(bounds) == len(noisy):
            advice.append(f"These runs rule out only the losses beyond {math.floor(max(bounds)) + 1}%.")
    if any(row.gate == "undecided" and not needs_more_runs(row) for row in rows):
        advice.append("Fix what failed or gave no value, or choose the other tests with --test.")
    return advice


def gate_of(
    rows: Sequence[SeriesChange],
    asked_pct: float | None,
    *,
    failed: Sequence[str] = (),
    unchecked: Sequence[str] = (),
) -> Gate:
    """Rules on gated rows. `failed` and `unchecked` say what else is wrong, and what else could not be looked at."""
    tolerance = asked_pct or DEFAULT_TOLERANCE_PCT
    failed = [
        *(
            f"{row.name}: {row.new_basis.failure} on the new side"
            if row.loss_pct is None
            else f"{row.name} {row.metric}: {row.loss_pct:.1f}% worse"
            for row in rows
            if row.gate == "fail"
        ),
        *failed,
        *["nothing could be compared"] * all(row.outcome == "not measured" for row in rows),
    ]
    if failed:
        return Gate(result="fail", tolerance_pct=tolerance, reasons=tuple(dict.fromkeys(failed)))
    reasons = dict.fromkeys([*(_why_undecided(row) for row in rows if row.gate == "undecided"), *unchecked])
    return Gate(
        result="undecided" if reasons else "pass",
        tolerance_pct=tolerance,
        reasons=tuple(reasons),
        advice=tuple(_advice(rows)),
    )
