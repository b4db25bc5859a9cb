"""The numbers that follow from a sweep's formula. They are stored and watched like measured ones."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpubench_ops.records import PEAK_RAM_MIB, PEAK_VRAM_MIB, Environment, Measurement, Metric, Point, Status
from gpubench_ops.runner.bench import memory_metric
from gpubench_ops.runner.measured_process import MeasuredProcess, marked, measurement_of

if TYPE_CHECKING:
    from gpubench_ops.suites.vram_sweep.assessment import Assessment
    from gpubench_ops.suites.vram_sweep.budget import Recommendation
    from gpubench_ops.suites.vram_sweep.formula import Formula

FORMULA, BUDGET, VERIFICATION, DECLARED = "formula", "budget", "verification", "declared"

# The coefficients are watched, and the safe batch would only repeat their alert.
MAX_BATCH = Metric(
    name="max_batch",
    unit="samples",
    better="higher",
    quantity="memory",
    watched=False,
    compared=True,
    min_change=1,
)
# A base whose interval is wider than this share of it is not watched. The share is a judgement.
_VAGUE_SHARE = 0.25
# The base is extrapolated from peaks that NVIDIA's driver grants in 2 MiB pages, so less is rounding.
_BASE_MIN_CHANGE_MIB = 2


class _FormulaMetrics(NamedTuple):
    base: Metric
    per_sample: Metric
    predicted: Metric


# Each follows from one kind of peak, and is as noisy or as exact as that is.
_FORMULA_METRICS = {
    peak: _FormulaMetrics(
        base=peak.replace(name=f"base_{kind}_mib", min_change=_BASE_MIN_CHANGE_MIB),
        per_sample=peak.replace(name=f"{kind}_mib_per_sample", unit="MiB/sample", min_change=0),
        predicted=peak.replace(name=f"predicted_{kind}_mib", watched=False),
    )
    for kind, peak in (("vram", PEAK_VRAM_MIB), ("ram", PEAK_RAM_MIB))
}
DERIVED_METRICS = (MAX_BATCH, *(metric for metrics in _FORMULA_METRICS.values() for metric in metrics))
HEADLINES = {
    f"{memory}, MiB a sample": _FORMULA_METRICS[peak].per_sample.at(FORMULA)
    for memory, peak in (("VRAM", PEAK_VRAM_MIB), ("host memory", PEAK_RAM_MIB))
}


def derived_points(
    environment: Environment, budgets_mib: Iterable[float], declared_batches: Iterable[int]
) -> list[Point]:
    base, per_sample, predicted = _FORMULA_METRICS[memory_metric(environment)]
    peak = memory_metric(environment).replace(watched=False)
    points = [base.at(FORMULA), per_sample.at(FORMULA)]
    for budget in budgets_mib:
        points += [MAX_BATCH.at(BUDGET, budget_mib=budget), peak.at(VERIFICATION, budget_mib=budget)]
    return points + [predicted.at(DECLARED, batch_size=batch) for batch in declared_batches]


def derived_measurement(
    point: Point,
    assessment: "Assessment",
    runs: Sequence[int],
    checks: Sequence[MeasuredProcess],
    min_batch: int | None,
) -> Measurement:
    """Returns the measurement of a point that follows from the formula.

    `runs` are the sweep's, and `checks` the runs that verified this point's budget.
    """
    formula = assessment.formula
    if formula is None:
        if any(reading.status is Status.OK and reading.mib is None for reading in assessment.readings):
            return point.unknown(str(assessment.refusal), runs=runs)
        return point.failed(Status.NO_RESULT, str(assessment.refusal), runs=runs)
    if point.test == FORMULA:
        return _coefficient(point, formula, runs)
    if point.test == DECLARED:
        declared = next(one for one in assessment.declared if one.batch_size == point.params["batch_size"])
        over = ["over_budget"] * (declared.significant and declared.change_pct > 0)
        found = point.measured([[declared.predicted_mib]], marks=over, runs=runs)
        return found.replace(reason=f"{declared.expected_mib:,.0f} MiB is declared") if over else found
    advice = next(one for one in assessment.recommendations if one.budget_mib == point.params["budget_mib"])
    if point.test == VERIFICATION:
        return _verification(point, advice, checks)
    missed = None
    if advice.max_batch is None or advice.verdict == "failed":
        missed = f"it must fit in {advice.budget_mib:,.0f} MiB"
    elif min_batch and advice.max_batch < min_batch:
        missed = f"at least {min_batch:,}"
    marks = {
        "extrapolated": advice.extrapolated,
        "unverified": advice.verdict != "verified",
        "over_budget": missed,
    }
    found = point.measured([[advice.max_batch or 0]], marks=filter(marks.get, marks), runs=runs)
    return found.replace(reason=missed)


def _coefficient(point: Point, formula: "Formula", runs: Sequence[int]) -> Measurement:
    """Returns a coefficient of the line through the formula's two ends, so that a change of shape is no step."""
    if point.metric in (metrics.per_sample.name for metrics in _FORMULA_METRICS.values()):
        return point.measured([[formula.mean_slope]], runs=runs)
    first = formula.span[0]
    base = formula.predict(first) - formula.mean_slope * first
    if formula.intercept.high - formula.intercept.value > _VAGUE_SHARE * base:
        return point.unknown("the base is too small beside its interval to be watched", runs=runs)
    return point.measured([[base]], runs=runs)


def _verification(point: Point, advice: "Recommendation", checks: Sequence[MeasuredProcess]) -> Measurement:
    if not checks:
        reason = "the machine has too little memory" if advice.verdict == "card_too_small" else "not run"
        return point.unknown(reason if advice.max_batch else "no batch is safe")
    last = checks[-1]
    measurement = measurement_of(point, [last], [last.mib], last.reason)
    return marked(measurement, "expected") if last.status is Status.OUT_OF_MEMORY else measurement
