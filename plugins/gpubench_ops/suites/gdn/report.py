"""The GDN and load-time reports. The GDN one is made to be pasted into a pull request."""

import statistics
from collections.abc import Sequence

from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.records import KERNEL_US, LOAD_S, TOKENS_PER_S, WALL_S, Measurement
from gpubench_ops.reports.markdown import number, outcome, table, text
from gpubench_ops.warehouse.results import StoredResult


def _cell(stored: StoredResult, test: str, metrics: Sequence[str], **params: object) -> str:
    found = [
        (position, m)
        for position, m in enumerate(stored.result.measurements)
        if m.test == test and m.metric in metrics and params.items() <= m.params.items()
    ]
    position, measurement = found[0] if found else (-1, None)
    # A point that failed in a later repeat has its value first, and then the failure.
    later = "".join(f", then {outcome(m)}" for _, m in found[1:] if m.is_failure)
    return outcome(measurement, stored.held_back.get(position)) + later


def _in_order(measurement: Measurement) -> tuple[int, int, int]:
    prompt, generated, depth = bench_test_sizes(measurement.test)
    return depth, generated, prompt


def _spread(measurement: Measurement) -> str:
    processes = [statistics.median(samples) for samples in measurement.samples]
    return f"{number(min(processes))} to {number(max(processes))} (n={len(processes)})" if processes else "-"


def _speed_rows(stored: StoredResult, wanted: Sequence[Measurement]) -> list[list[str]]:
    return [[m.test, _cell(stored, m.test, [m.metric], **m.params), _spread(m)] for m in wanted]


def _setting(stored: StoredResult) -> str:
    result = stored.result
    job, fingerprint, facts = result.job, result.fingerprint, result.facts
    on_cpu = job.environment.backend == "cpu"
    mode = str(facts.get("gdn_mode", "unknown") or "not a GDN model")
    if mode == "unknown" and any(m.metric == KERNEL_US.name and m.value for m in result.measurements):
        mode += " (the build does not say, but the fused kernel ran)"
    rows = {
        "GPU": f"none: CPU numbers, from {fingerprint.cpu}"
        if on_cpu
        else facts.get("device", fingerprint.gpu_name),
        "Backend, driver": None
        if on_cpu
        else f"{job.environment.backend}, {fingerprint.driver or 'unknown'}",
        "Coopmat": (facts.get("coopmat") or "unknown")
        if job.environment.backend == "vulkan"
        else "not applicable",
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
    with_memory = {m.point.label for m in measurements if m.unit == "MiB"}
    usual = result.job.settings.get("ubatch", 512)
    swept = sorted(
        (m for m in speeds if m.point.label in with_memory), key=lambda m: int(m.params["n_ubatch"])
    )
    plain = sorted((m for m in speeds if m.params["n_ubatch"] == usual), key=_in_order)
    parts = [f"### {text(result.job.model.name)} in {text(result.job.environment.label)}", _setting(stored)]
    if plain:
        parts += [
            "**Throughput**",
            table(["test", "tokens/s", "range over processes"], _speed_rows(stored, plain)),
        ]
    if swept:
        memory = next(m.metric for m in measurements if m.unit == "MiB")
        rows = [
            [m.params["n_ubatch"], *row[1:], _cell(stored, m.test, [memory], **m.params)]
            for m, row in zip(swept, _speed_rows(stored, swept), strict=True)
        ]
        heading = "peak VRAM, MiB" if "vram" in memory else "peak host memory, MiB"
        parts += [
            f"**ubatch sweep at {swept[0].test}**",
            table(["ubatch", "tokens/s", "range over processes", heading], rows),
        ]
    if kernels := [m for m in measurements if m.metric == KERNEL_US.name]:
        header = ["test", "us a call", "range over processes"]
        parts += [
            "**GATED_DELTA_NET kernel time** (a separate, profiled run)",
            table(header, _speed_rows(stored, kernels)),
        ]
    elif swept and result.job.environment.backend != "vulkan":
        parts.append("GATED_DELTA_NET kernel time is measured only on Vulkan.")
    if failures := dict.fromkeys((m.point.label, m.reason) for m in result.measurements if m.is_failure):
        parts += ["**Failures**", table(["test", "why"], failures)]
    return "\n\n".join(parts)


def load_time_report(results: Sequence[StoredResult]) -> str:
    rows = []
    for stored in results:
        job = stored.result.job
        for state in dict.fromkeys(m.test for m in stored.result.measurements):
            memory = _cell(stored, state, ["peak_vram_mib", "peak_ram_mib"])
            times = [_cell(stored, state, [metric.name]) for metric in (WALL_S, LOAD_S)]
            kind = "host" if job.environment.backend == "cpu" else "VRAM"
            rows.append(
                [
                    job.model.name,
                    job.environment.label,
                    state,
                    *times,
                    f"{memory} {kind}" if memory[0].isdigit() else memory,
                ]
            )
    return table(
        ["model", "environment", "cache", "wall, s", "llama.cpp's load time, s", "peak memory, MiB"], rows
    )
