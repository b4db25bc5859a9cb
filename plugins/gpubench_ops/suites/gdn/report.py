"""The throughput report. It is made to be pasted into a pull request."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.records import GPU_US, KERNEL_US, PEAK_VRAM_MIB, TOKENS_PER_S, Measurement, Point
from gpubench_ops.reports.markdown import cell, number, table, text
from gpubench_ops.runner.bench import memory_metric
from gpubench_ops.suites.gdn.ranking import own_cache, rankings, usual_ubatch
from gpubench_ops.suites.gdn.suite import GdnFacts
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    return "\n\n".join(["## Throughput", *map(gdn_report, results), *rankings(results, warehouse)])


def _in_order(measurement: Measurement) -> tuple[int, int, int]:
    prompt, generated, depth = bench_test_sizes(measurement.test)
    return depth, generated, prompt


def _spread(measurement: Measurement) -> str:
    processes = [statistics.median(samples) for samples in measurement.samples]
    return f"{number(min(processes))} to {number(max(processes))} (n={len(processes)})" if processes else "-"


def _speed_rows(stored: StoredResult, wanted: Sequence[Measurement]) -> list[list[str]]:
    def name(point: Point) -> str:
        cache = own_cache(stored.result.job, point)
        return f"{point.test}, {cache} cache" if cache else point.test

    return [[name(m.point), cell(stored, m.point), _spread(m)] for m in wanted]


def _setting_table(stored: StoredResult) -> str:
    result = stored.result
    job, fingerprint, facts = result.job, result.fingerprint, GdnFacts.of(result)
    on_cpu = job.environment.backend == "cpu"
    mode: str = facts.gdn_mode or "not a GDN model"
    if facts.gdn_mode == "unknown" and any(
        m.metric == KERNEL_US.name and m.value for m in result.measurements
    ):
        mode += " (the build does not say, but the fused kernel ran)"
    rows = {
        "GPU": f"none: CPU numbers, from {fingerprint.cpu}"
        if on_cpu
        else facts.device or fingerprint.gpu_name,
        "Backend, driver": None
        if on_cpu
        else f"{job.environment.backend}, {fingerprint.driver or 'unknown'}",
        "Coopmat": (facts.coopmat or "unknown") if job.environment.backend == "vulkan" else "not applicable",
        "GDN mode": mode,
        "Model": job.model.name,
        "Date": f"{result.started_at:%Y-%m-%d %H:%M} UTC",
        "Build": (fingerprint.build or "unknown")[:17],
        "OS": f"{fingerprint.os or 'unknown'}, Linux {fingerprint.kernel or 'unknown'}",
        "RAM": f"{fingerprint.ram_gib or 'unknown'} GiB",
    }
    return table(["Setting", "Value"], [row for row in rows.items() if row[1]])


def gdn_report(stored: StoredResult) -> str:
    result = stored.result
    measurements = list({m.point: m for m in reversed(result.measurements)}.values())[::-1]
    speeds = [m for m in measurements if m.metric == TOKENS_PER_S.name]
    memory = memory_metric(result.job.environment)
    with_memory = {m.point.label for m in measurements if m.metric == memory.name}
    usual = usual_ubatch(result.job)
    swept = sorted(
        (m for m in speeds if m.point.label in with_memory), key=lambda m: int(m.params["n_ubatch"])
    )
    plain = sorted((m for m in speeds if m.params["n_ubatch"] == usual), key=_in_order)
    parts = [
        f"### {text(result.job.subject)} in {text(result.job.environment.label)}",
        _setting_table(stored),
    ]
    if plain:
        parts += [
            "**Throughput**",
            table(["test", "tokens/s", "range over processes"], _speed_rows(stored, plain)),
        ]
    if swept:
        rows = [
            [m.params["n_ubatch"], *row[1:], cell(stored, memory.at(m.test, **m.params))]
            for m, row in zip(swept, _speed_rows(stored, swept), strict=True)
        ]
        heading = "peak VRAM, MiB" if memory == PEAK_VRAM_MIB else "peak host memory, MiB"
        parts += [
            f"**ubatch sweep at {swept[0].test}**",
            table(["ubatch", "tokens/s", "range over processes", heading], rows),
        ]
    if gpu_times := sorted((m for m in measurements if m.metric == GPU_US.name), key=_in_order):
        parts += [
            "**GPU time** (all kernels, in a separate, profiled run)",
            table(["test", "us a sample", "range over processes"], _speed_rows(stored, gpu_times)),
        ]
    if kernels := [m for m in measurements if m.metric == KERNEL_US.name]:
        header = ["test", "us a call", "range over processes"]
        parts += [
            "**GATED_DELTA_NET kernel time** (in the profiled run)",
            table(header, _speed_rows(stored, kernels)),
        ]
    elif swept and result.job.environment.backend != "vulkan":
        parts.append("GATED_DELTA_NET kernel time is measured only on Vulkan.")
    if failures := dict.fromkeys((m.point.label, m.reason) for m in result.measurements if m.is_failure):
        parts += ["**Failures**", table(["test", "why"], failures)]
    return "\n\n".join(parts)
