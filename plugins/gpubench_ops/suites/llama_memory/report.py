"""A llama.cpp memory sweep in Markdown."""

from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.llama.memory.sweep import Sweep, read_sweep, shape_of
from gpubench_ops.llama.memory_fit import will_it_fit
from gpubench_ops.llama.memory_sizes import RunShape, exact_mib
from gpubench_ops.records import PEAK_VRAM_MIB, Measurement
from gpubench_ops.reports.markdown import cell, number, table, text
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    return "\n\n".join(["## llama.cpp memory", *map(sweep_report, results)])


def sweep_report(stored: StoredResult) -> str:
    result = stored.result
    job = result.job
    sweep = read_sweep(result, stored.quarantined)
    on_gpu = all(measurement.metric == PEAK_VRAM_MIB.name for measurement in result.measurements)
    peak = "Peak VRAM (MiB)" if on_gpu else "Peak host memory (MiB)"
    rows = [
        [
            *(m.params["context"], m.params["n_ubatch"], m.params.get("kv_type", "as set")),
            cell(stored, m.point),
            *_parts(m, shape_of(result, m.params), sweep),
        ]
        for m in result.measurements
    ]
    paragraphs = [
        f"### {text(job.subject)} in {text(job.environment.label)} on {text(job.host)}",
        table(["Context", "Ubatch", "KV", peak, "Weights and caches", "Overhead"], rows),
    ]
    if result.detail:
        paragraphs.append(text(f"{result.status.value}: {result.detail}"))
    memory_mib = next(filter(None, (run.telemetry.total_vram_mib for run in result.runs)), None)
    if sweep and memory_mib:
        paragraphs.append(_advice(sweep, shape_of(result, result.measurements[0].params), memory_mib))
    return "\n\n".join(paragraphs)


def _parts(measurement: Measurement, run: RunShape, sweep: Sweep | None) -> tuple[str, str]:
    if sweep is None or measurement.value is None or run.other_flags:
        return "-", "-"
    calibration = sweep.calibration
    exact = exact_mib(calibration.layout, run, on_gpu=calibration.on_gpu)
    return number(exact), number(measurement.value - exact)


def _advice(sweep: Sweep, run: RunShape, memory_mib: float) -> str:
    budget_mib = 0.9 * memory_mib
    fit = will_it_fit(sweep.calibration.layout, run, [sweep], budget_mib=budget_mib)
    largest = f"{fit.max_context:,}" if fit.max_context else "unknown" if fit.lower_bound else "none"
    sentence = f"Largest {run.kv_type} context in 90% of this GPU ({budget_mib:,.0f} MiB): {largest}"
    return text("; ".join([sentence, *fit.notes]) + ".")
