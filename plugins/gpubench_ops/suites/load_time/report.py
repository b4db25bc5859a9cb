"""The load-time report."""

from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.records import LOAD_S, NO_GPU, WALL_S
from gpubench_ops.reports.markdown import cell, points_of, table
from gpubench_ops.runner.bench import memory_metric
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult

_HEADER = ("model", "environment", "cache", "wall, s", "llama.cpp's load time, s", "peak memory, MiB")


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    rows = []
    for stored in results:
        job = stored.result.job
        metrics = (WALL_S, LOAD_S, memory_metric(job.environment))
        for state, params in {point.test: point.params for point in points_of(stored)}.items():
            wall, load, memory = (cell(stored, metric.at(state, **params)) for metric in metrics)
            if memory[0].isdigit():
                memory += " host" if job.environment.backend == NO_GPU else " VRAM"
            rows.append([job.subject, job.environment.label, state, wall, load, memory])
    return f"## Load time\n\n{table(_HEADER, rows)}"
