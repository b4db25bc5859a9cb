"""A formula beside the previous one, and beside what a user declared."""

import math

from gpubench_ops.records import Record
from gpubench_ops.suites.vram_sweep.formula import Formula

# Both floors are judgements of what is worth telling, and were not fitted to data.
DRIFT_PCT = 2.0
DECLARED_PCT = 5.0  # Declared figures are round numbers, often from another card.


class Difference(Record):
    batch_size: int
    expected_mib: float
    predicted_mib: float
    change_pct: float
    significant: bool


def drift(previous: Formula, current: Formula) -> Difference:
    """Returns the largest change over the batch sizes that both measured, preferring a significant one."""
    first = max(previous.span[0], current.span[0])
    last = min(previous.span[1], current.span[1])
    batches = sorted({point.batch_size for point in (*previous.fitted, *current.fitted)})
    shared = [batch for batch in batches if first <= batch <= last] or [current.span[0]]
    differences = [
        _difference(current, batch, previous.predict(batch), previous.margin(batch), DRIFT_PCT)
        for batch in shared
    ]
    return max(differences, key=lambda difference: (difference.significant, abs(difference.change_pct)))


def against_declared(formula: Formula, batch_size: int, declared_mib: float) -> Difference:
    return _difference(formula, batch_size, declared_mib, 0, DECLARED_PCT)


def _difference(formula: Formula, batch: int, expected: float, margin: float, floor_pct: float) -> Difference:
    """Compares a prediction with an expected figure.

    The difference is significant if it passes the floor, and the two margins added in quadrature.
    """
    predicted = formula.predict(batch)
    change_pct = 100 * (predicted / max(expected, 1) - 1)
    beyond_noise = abs(predicted - expected) > math.hypot(margin, formula.margin(batch))
    return Difference(
        batch_size=batch,
        expected_mib=expected,
        predicted_mib=predicted,
        change_pct=change_pct,
        significant=beyond_noise and abs(change_pct) > floor_pct,
    )
