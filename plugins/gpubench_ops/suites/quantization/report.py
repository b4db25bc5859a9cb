"""The report on the INT8 check."""

from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.records import NO_GPU, Measurement
from gpubench_ops.records.measurement import BUDGET_MISSED
from gpubench_ops.reports.markdown import cell, number, points_of, table, text
from gpubench_ops.suites.quantization.suite import BOTH, F32, INT8, QuantizationFacts
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult

_NAMES = {
    "weights_mib": "weights",
    "allocated_mib": "inference peak, in tensors",
    "peak_vram_mib": "whole process",
    "net_vram_mib": "process less the CUDA context",
    "peak_ram_mib": "whole process, host memory",
    "net_ram_mib": "process less an idle one, host memory",
    "latency_ms": "latency",
    "vram_growth_mib": "growth",
    "ram_growth_mib": "growth, host memory",
    "weights_reduction": "reduction in weights",
    "process_reduction": "reduction in the process's memory",
    "output_error_pct": "output error",
}


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    return "\n\n".join(["## INT8 check", *map(quantization_report, results)])


def quantization_report(stored: StoredResult) -> str:
    result = stored.result
    job = result.job
    positions = {(m.test, m.metric): position for position, m in enumerate(result.measurements)}
    points = {(point.test, point.metric): point for point in points_of(stored)}
    units = {m.metric: m.unit for m in result.measurements}
    figures = [
        [
            f"{name}, {units[metric]}",
            *(cell(stored, points.get((test, metric)), BUDGET_MISSED) for test in (F32, INT8, BOTH)),
        ]
        for metric, name in _NAMES.items()
        if metric in units
    ]
    facts = QuantizationFacts.of(result)
    budgets = [
        _budget_row(result.measurements[position], budget.limit, position in stored.quarantined)
        for budget in facts.budgets
        if (position := positions.get((budget.test, budget.metric))) is not None
    ]
    parts = [
        f"### {text(job.model.name)} in {text(job.environment.label)}",
        f"**{result.status.value.replace('_', ' ')}:** {text(result.detail)}" if result.detail else "",
        table(["figure", "F32", "INT8", "INT8 against F32"], figures),
        table(["budget", "limit", "measured", "verdict"], budgets) if budgets else "",
        _notes(facts, job.environment.backend == NO_GPU),
    ]
    return "\n\n".join(filter(None, parts))


def _budget_row(measurement: Measurement, limit: float, quarantined: bool) -> list[str]:
    name = _NAMES[measurement.metric]
    if inferences := measurement.params.get("inferences"):
        name += f" over {inferences} inferences"
    bound = f"{'at most' if measurement.better == 'lower' else 'at least'} {limit:g} {measurement.unit}"
    if measurement.value is None or quarantined:
        return [name, bound, "-", f"not checked: {measurement.reason or 'quarantined'}"]
    verdict = "UNMET" if "over_budget" in measurement.marks else "met"
    default = "" if "budget_configured" in measurement.marks else " (a default budget)"
    return [name, bound, f"{number(measurement.value)} {measurement.unit}", verdict + default]


def _notes(facts: QuantizationFacts, on_cpu: bool) -> str:
    notes = ["With no GPU, these are CPU figures."] if on_cpu else []
    if context_mib := facts.context_mib:
        notes.append(f"{'An idle process' if on_cpu else 'The CUDA context'} takes {context_mib:,.0f} MiB.")
    if reference_mib := facts.reference_f32_mib:
        notes.append(f"The reference figure for F32 is {reference_mib:,.0f} MiB; it was not measured here.")
    return " ".join(
        [*notes, "8-bit weights cannot quite reach 4x, since their scales and biases stay in F32."]
    )
