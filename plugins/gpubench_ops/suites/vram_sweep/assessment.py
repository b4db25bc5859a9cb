"""All that is concluded from one batch sweep: its formula, the advice, and how it differs from earlier figures."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

from gpubench_ops.records import Record
from gpubench_ops.suites.vram_sweep.budget import Recommendation, recommend
from gpubench_ops.suites.vram_sweep.fit import NoFormulaError, fit
from gpubench_ops.suites.vram_sweep.formula import BatchRun, Formula
from gpubench_ops.suites.vram_sweep.runs import Mamba2Facts

# Both floors are judgements of what is worth telling, and were not fitted to data.
DRIFT_PCT = 2.0
DECLARED_PCT = 5.0  # Declared figures are round numbers, often from another card.


class PeakDifference(Record):
    batch_size: int
    expected_mib: float
    predicted_mib: float
    change_pct: float
    significant: bool


def drift(previous: Formula, current: Formula) -> PeakDifference:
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


def against_declared(formula: Formula, batch_size: int, declared_mib: float) -> PeakDifference:
    return _difference(formula, batch_size, declared_mib, 0, DECLARED_PCT)


def _difference(
    formula: Formula, batch: int, expected: float, margin: float, floor_pct: float
) -> PeakDifference:
    """Compares a prediction with an expected figure.

    The difference is significant if it passes the floor, and the two margins added in quadrature.
    """
    predicted = formula.predict(batch)
    change_pct = 100 * (predicted / max(expected, 1) - 1)
    beyond_noise = abs(predicted - expected) > math.hypot(margin, formula.margin(batch))
    return PeakDifference(
        batch_size=batch,
        expected_mib=expected,
        predicted_mib=predicted,
        change_pct=change_pct,
        significant=beyond_noise and abs(change_pct) > floor_pct,
    )


class Assessment(Record):
    """A sweep's formula and what follows from it, or else the reason why there is no formula."""

    readings: tuple[BatchRun, ...]
    card_mib: float | None = None
    formula: Formula | None = None
    refusal: str | None = None
    recommendations: tuple[Recommendation, ...] = ()
    declared: tuple[PeakDifference, ...] = ()
    previous: str | None = None  # the text of the formula that `drift` compares with
    drift: PeakDifference | None = None

    def compared_with(self, previous: Formula | None) -> Self:
        if previous is None or self.formula is None:
            return self
        return self.replace(previous=previous.text, drift=drift(previous, self.formula))


class BatchSweepFacts(Mamba2Facts):
    assessment: Assessment | None = None  # None if the sweep did not finish


def assess(
    readings: Sequence[BatchRun],
    budgets_mib: Sequence[float],
    declared_mib: Mapping[int, float],
    card_mib: float | None = None,
) -> Assessment:
    """Fits a formula, and recommends a batch for each budget."""
    try:
        formula = fit(readings)
    except NoFormulaError as refusal:
        return Assessment(readings=tuple(readings), card_mib=card_mib, refusal=str(refusal))
    return Assessment(
        readings=tuple(readings),
        card_mib=card_mib,
        formula=formula,
        recommendations=tuple(recommend(formula, budget, card_mib) for budget in budgets_mib),
        declared=tuple(against_declared(formula, batch, mib) for batch, mib in declared_mib.items()),
    )
