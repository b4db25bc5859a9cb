"""A batch sweep, its formula and its residuals."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpubench_ops.suites.vram_sweep.assessment import Assessment
from gpubench_ops.suites.vram_sweep.formula import Formula

BLUE, GREEN, ORANGE, RED, GREY = "#0072b2", "#009e73", "#e69f00", "#d55e00", "#666666"
# A recommendation far past the sweep would squeeze the points into a corner.
MAX_REACH = 2


def save_plot(assessment: Assessment, formula: Formula, memory: str, path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    top, bottom = figure.subplots(2, 1, sharex=True, height_ratios=[3, 1])
    last = max(reading.batch_size for reading in assessment.readings)
    advised = [advice.max_batch for advice in assessment.recommendations if advice.max_batch]
    reach = min(max([last, *advised]), MAX_REACH * last)
    batches = np.linspace(min([formula.span[0], *advised]), reach, 200)
    predicted = np.array([formula.predict(batch) for batch in batches])
    upper = np.array([formula.upper(batch) for batch in batches])

    top.plot(batches, predicted, color=BLUE, linewidth=1, label=formula.text)
    top.fill_between(batches, predicted, upper, color=BLUE, alpha=0.15, label="up to the 99% bound")
    bottom.fill_between(batches, 0, upper - predicted, color=BLUE, alpha=0.15)
    bottom.axhline(0, color=BLUE, linewidth=1)
    for outlier, style, colour, label in ((False, "o", BLUE, "measured"), (True, "x", ORANGE, "outlier")):
        if points := [point for point in formula.points if point.outlier == outlier]:
            sizes = [point.batch_size for point in points]
            top.plot(sizes, [point.mib for point in points], style, color=colour, label=label)
            if not outlier:
                bottom.plot(
                    sizes, [p.mib - formula.predict(p.batch_size) for p in points], style, color=colour
                )
    _mark_limits(top, assessment, formula, reach)

    top.set_ylabel(f"Peak {memory} (MiB)")
    top.legend(loc="best", fontsize="small")
    bottom.set(xlabel="Batch size", ylabel="Residual (MiB)")
    for axes in (top, bottom):
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def _mark_limits(axes: Axes, assessment: Assessment, formula: Formula, reach: int) -> None:
    if formula.out_of_memory_at:
        label = f"out of memory at batch {formula.out_of_memory_at}"
        axes.axvline(formula.out_of_memory_at, color=RED, linestyle=":", label=label)
    for advice in assessment.recommendations:
        if advice.budget_mib <= MAX_REACH * formula.upper(reach):
            axes.axhline(advice.budget_mib, color=GREY, linestyle="--", linewidth=1)
        if advice.max_batch and advice.max_batch <= reach:
            label = f"batch {advice.max_batch} within {advice.budget_mib:,.0f} MiB"
            axes.plot(
                advice.max_batch, formula.predict(advice.max_batch), "*", color=GREEN, ms=13, label=label
            )
