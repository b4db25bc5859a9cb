"""All that is concluded from one batch sweep."""

from collections.abc import Mapping, Sequence
from typing import Self

from gpubench_ops.records import Record
from gpubench_ops.suites.vram_sweep.budget import Recommendation, recommend
from gpubench_ops.suites.vram_sweep.drift import Difference, against_declared, drift
from gpubench_ops.suites.vram_sweep.fit import NoFormulaError, fit
from gpubench_ops.suites.vram_sweep.formula import BatchRun, Formula
from gpubench_ops.suites.vram_sweep.runs import Mamba2Facts


class Assessment(Record):
    """A sweep's formula and what follows from it, or else the reason why there is no formula."""

    readings: tuple[BatchRun, ...]
    card_mib: float | None = None
    formula: Formula | None = None
    refusal: str | None = None
    recommendations: tuple[Recommendation, ...] = ()
    declared: tuple[Difference, ...] = ()
    previous: str | None = None  # the text of the formula that `drift` compares with
    drift: Difference | None = None

    def compared_with(self, previous: Formula | None) -> Self:
        if previous is None or self.formula is None:
            return self
        return self.replace(previous=previous.text, drift=drift(previous, self.formula))


class SweepFacts(Mamba2Facts):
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
