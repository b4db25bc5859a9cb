"""The largest batch that is safe within a memory budget."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Literal

from gpubench_ops.records import Record, Status
from gpubench_ops.suites.vram_sweep.formula import BatchRun, Formula

REACH = 4  # advice goes to so many times the largest batch that was measured: past that a line is a guess
MAX_CHECKS = 3  # the recommended batch, halfway back, and then one that is known to run

Limit = Literal["budget", "out_of_memory", "measured_over_budget", "reach"]
Verification = Literal["not_run", "verified", "failed", "card_too_small"]


class Recommendation(Record):
    budget_mib: float
    max_batch: int | None  # None if not even a batch of 1 is safe
    limited_by: Limit = "budget"
    predicted_mib: float | None = None
    upper_mib: float | None = None
    extrapolated: bool = False
    verdict: Verification = "not_run"
    checks: tuple[BatchRun, ...] = ()  # the runs that tried to verify it, in order

    @property
    def batch_to_check(self) -> int | None:
        tried = {check.batch_size for check in self.checks}
        settled = self.verdict in ("verified", "card_too_small") or self.max_batch in tried
        return None if settled or len(self.checks) >= MAX_CHECKS else self.max_batch


def recommend(
    formula: Formula, budget_mib: float, card_mib: float | None = None, checks: tuple[BatchRun, ...] = ()
) -> Recommendation:
    """Returns the largest batch whose upper prediction bound is within the budget.

    `checks` are runs at batches recommended earlier. Each one that did not fit lowers the answer.
    """
    allowance, ceiling, limit = _ceiling(formula, budget_mib, checks)
    # Below the sweep the bound widens again, so search upwards from a batch that is known to fit.
    starts = [
        batch for batch in (formula.span[0], 1) if batch <= ceiling and formula.upper(batch) <= allowance
    ]
    if not starts:
        return Recommendation(
            budget_mib=budget_mib, max_batch=None, limited_by="budget" if ceiling else limit, checks=checks
        )
    batch = starts[0] + bisect_right(range(starts[0] + 1, ceiling + 1), allowance, key=formula.upper)
    known_over = {point.batch_size for point in formula.points if point.mib > budget_mib}
    while batch in known_over and batch > 1:
        batch -= 1
    first, last = formula.span
    return Recommendation(
        budget_mib=budget_mib,
        max_batch=batch,
        limited_by=limit if batch == ceiling else "budget",
        predicted_mib=formula.predict(batch),
        upper_mib=formula.upper(batch),
        extrapolated=not first <= batch <= last,
        verdict=_verification(batch, budget_mib, card_mib, formula.upper(batch), checks),
        checks=checks,
    )


def verify(
    formula: Formula, budget_mib: float, card_mib: float | None, run: Callable[[int], BatchRun]
) -> Recommendation:
    """Runs the recommended batch. If it does not fit, lowers it and tries again."""
    advice = recommend(formula, budget_mib, card_mib)
    while (batch := advice.batch_to_check) is not None:
        advice = recommend(formula, budget_mib, card_mib, (*advice.checks, run(batch)))
    return advice


def _ceiling(formula: Formula, budget_mib: float, checks: tuple[BatchRun, ...]) -> tuple[float, int, Limit]:
    """Returns what the upper bound may reach, the largest batch that no run rules out, and what limits it."""
    allowance = budget_mib
    ceilings: list[tuple[int, Limit]] = [(REACH * formula.span[1], "reach")]
    if formula.out_of_memory_at is not None:
        ceilings.append((formula.out_of_memory_at - 1, "out_of_memory"))
    fits = max((point.batch_size for point in formula.points if point.mib <= budget_mib), default=0)
    ceilings += [(p.batch_size - 1, "measured_over_budget") for p in formula.points if p.batch_size > fits]
    for check in checks:
        if check.status is Status.OUT_OF_MEMORY:
            # The wall is somewhere between this batch and the largest that ran. Go halfway back,
            # and for the last try all the way.
            ran = max((p.batch_size for p in formula.points if p.batch_size < check.batch_size), default=0)
            halfway = (ran + check.batch_size) // 2
            ceilings.append((halfway if len(checks) < MAX_CHECKS - 1 else ran, "out_of_memory"))
        elif check.mib is not None and check.mib > budget_mib:
            ceilings.append((check.batch_size - 1, "measured_over_budget"))
            allowance = min(allowance, budget_mib - (check.mib - formula.predict(check.batch_size)))
    return allowance, *min(ceilings)


def _verification(
    batch: int, budget_mib: float, card_mib: float | None, upper_mib: float, checks: tuple[BatchRun, ...]
) -> Verification:
    for check in checks:
        if check.batch_size == batch and check.mib is not None and check.mib <= budget_mib:
            return "verified"
    if card_mib is not None and upper_mib > card_mib:
        return "card_too_small"
    overran = any(check.mib is not None or check.status is Status.OUT_OF_MEMORY for check in checks[-1:])
    return "failed" if overran else "not_run"
