"""The report on a batch sweep: the recommendation first, then the formula and its evidence."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from gpubench_ops.home import write_atomically
from gpubench_ops.records import Status
from gpubench_ops.reports.markdown import table, text
from gpubench_ops.suites.vram_sweep.assessment import Assessment, PeakDifference
from gpubench_ops.suites.vram_sweep.budget import REACH, Recommendation
from gpubench_ops.suites.vram_sweep.formula import BatchRun, Estimate, Formula
from gpubench_ops.suites.vram_sweep.plot import plot_svg

Columns = Mapping[str, Mapping[int, float]]

_LIMITS = {
    "budget": "",
    "out_of_memory": " A run that was out of memory sets this limit.",
    "measured_over_budget": " A run that was measured over the budget sets this limit.",
    "reach": f" Advice stops at {REACH} times the largest batch that was measured: sweep larger ones for more.",
}


def sweep_report(
    assessment: Assessment, *, memory: str = "VRAM", plot: Path | None = None, columns: Columns | None = None
) -> str:
    """Returns a fit's Markdown report, and writes its plot if given a path. `columns` are more figures by batch
    size.
    """
    formula = assessment.formula
    readings = _readings_table(assessment, memory, columns or {})
    if formula is None:
        return f"**No formula:** {text(assessment.refusal)}.\n\n{readings}"
    parts = [
        "\n".join(
            f"- {_advice(advice, formula, assessment.card_mib)}" for advice in assessment.recommendations
        ),
        f"`{memory} (MiB) = {formula.text}`",
        _fit_notes(formula),
        "\n".join(f"- {line}" for line in _comparisons(assessment)),
        readings,
    ]
    if plot:
        write_atomically(plot, plot_svg(assessment, formula, memory))
        parts.append(f"![Peak {memory} against batch size, with residuals]({quote(plot.name)})")
    return "\n\n".join(filter(None, parts))


def _outcome(reading: BatchRun) -> str:
    if reading.mib is not None:
        return f"{reading.mib:,.0f} MiB"
    return "no memory reading" if reading.status is Status.OK else reading.status.value.replace("_", " ")


def _advice(advice: Recommendation, formula: Formula, card_mib: float | None) -> str:
    budget = f"{advice.budget_mib:,.0f} MiB"
    checks = ", ".join(f"batch {check.batch_size}: {_outcome(check)}" for check in advice.checks)
    if advice.max_batch is None:
        return f"**No batch is safe within {budget}.**{_LIMITS[advice.limited_by]} {checks}".rstrip()
    claim = "the data can show to be" if advice.limited_by == "reach" else "is"
    sentences = [
        f"**Batch {advice.max_batch}** is the largest that {claim} safe within {budget}:",
        f"{advice.predicted_mib:,.0f} MiB predicted, {advice.upper_mib:,.0f} at most.{_LIMITS[advice.limited_by]}",
    ]
    if advice.extrapolated:
        sentences.append("**Extrapolated** from batch sizes {} to {}.".format(*formula.span))
    sentences.append(
        {
            "verified": f"Verified by running it ({checks}).",
            "failed": f"**Not verified** ({checks}).",
            "not_run": f"**Not verified** ({checks})." if checks else "It has not been run.",
            "card_too_small": "**Not verified.**",
        }[advice.verdict]
    )
    if card_mib is not None and card_mib < advice.budget_mib:
        sentences.append(f"This machine's {card_mib:,.0f} MiB are **too few to verify the whole budget**.")
    return " ".join(sentences)


def _interval(name: str, estimate: Estimate, unit: str) -> str:
    return f"{name} {estimate.low:,.5g} to {estimate.high:,.5g} {unit}"


def _fit_notes(formula: Formula) -> str:
    intervals = [
        _interval("base", formula.intercept, "MiB"),
        _interval("slope", formula.slope, "MiB a sample"),
    ]
    notes = [f"Each point is predicted within {formula.held_out_pct:.2f}% by a fit that leaves it out."]
    if formula.extra:
        intervals.append(_interval(formula.shape, formula.extra, "MiB"))
        where = "" if formula.knee is None else f" at batch {formula.knee:.0f}"
        notes.append(
            f"**This is a {formula.shape}{where}:** a straight line misses held-out points by "
            f"{formula.line_held_out_pct:.1f}% on average."
        )
    return " ".join([f"95% intervals: {', '.join(intervals)}.", *notes])


def _change(difference: PeakDifference) -> str:
    return (
        f"{difference.predicted_mib:,.0f} MiB against {difference.expected_mib:,.0f} "
        f"at batch {difference.batch_size} ({difference.change_pct:+.1f}%)"
    )


def _comparisons(assessment: Assessment) -> list[str]:
    lines = []
    if change := assessment.drift:
        verdict = "**Drifted** from" if change.significant else "Agrees with"
        lines.append(f"{verdict} the previous formula, `{assessment.previous}`: {_change(change)}.")
    for declared in assessment.declared:
        verdict = "**Differs** from" if declared.significant else "Agrees with"
        lines.append(f"{verdict} the declared figure: {_change(declared)}.")
    return lines


def _readings_table(assessment: Assessment, memory: str, columns: Columns) -> str:
    formula = assessment.formula
    points = {point.batch_size: point for point in formula.points} if formula else {}
    rows = []
    for reading in sorted(assessment.readings, key=lambda reading: reading.batch_size):
        batch = reading.batch_size
        more = [f"{column[batch]:,.0f}" if batch in column else "-" for column in columns.values()]
        if reading.mib is None:
            role = "a bound" if reading.status is Status.OUT_OF_MEMORY else "left out"
            rows.append([batch, "-", *more, "-", "-", "-", f"{_outcome(reading)}: {role}"])
        elif formula and batch in points:
            fitted, point = formula.predict(batch), points[batch]
            errors = [f"{fitted:,.0f}", f"{reading.mib - fitted:+z,.1f}", f"{point.held_out_pct:+z.2f}%"]
            rows.append([batch, f"{reading.mib:,.0f}", *more, *errors, "outlier: left out" * point.outlier])
        else:
            rows.append([batch, f"{reading.mib:,.0f}", *more, "-", "-", "-", ""])
    return table(
        ["batch", f"peak {memory}, MiB", *columns, "formula", "residual", "held-out error", "note"], rows
    )
