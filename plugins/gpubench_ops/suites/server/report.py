"""The server's measurements in Markdown."""

from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.records import PEAK_RAM_MIB, PEAK_VRAM_MIB, TOKENS_PER_S, Metric, Point
from gpubench_ops.reports.markdown import cell, points_of, table
from gpubench_ops.suites.server import metrics, real_use
from gpubench_ops.suites.server.suite import ALONE, BESIDE_OTHERS
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult

_SPEEDS = {
    "first token, ms": metrics.TTFT_MS,
    "per token, ms": metrics.TPOT_MS,
    "per token p99": metrics.TPOT_P99_MS,
    "tokens/s": TOKENS_PER_S,
    "tokens/J": metrics.TOKENS_PER_J,
    "drafts accepted, %": metrics.DRAFT_ACCEPTED_PCT,
}
_MEMORY = {"VRAM, MiB": PEAK_VRAM_MIB, "host, MiB": PEAK_RAM_MIB, "host growth, MiB": metrics.RAM_GROWTH_MIB}


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    measured = {point.metric for stored in results for point in points_of(stored)}
    speeds, memory = (
        {name: metric for name, metric in columns.items() if metric.name in measured}
        for columns in (_SPEEDS, _MEMORY)
    )
    loads = [
        [*_names(stored), test, at_once, *(_cell(stored, m, concurrency=at_once) for m in speeds.values())]
        for stored in results
        for test, at_once in dict.fromkeys((p.test, p.params.get("concurrency")) for p in points_of(stored))
        if at_once
    ]
    states = [
        [*_names(stored), _reuse(stored), _answers(stored), *(_cell(stored, m) for m in memory.values())]
        for stored in results
    ]
    uses = [
        [*_names(stored), _use(one.point), cell(stored, one.point), one.reason or ""]
        for stored in results
        for one in stored.result.measurements
        if one.test in real_use.TESTS
    ]
    return "\n\n".join(
        [
            "## llama-server",
            table(["model", "environment", "request", "at once", *speeds], loads),
            table(["model", "environment", "cache reused, %", "greedy answers", *memory], states),
            *([table(["model", "environment", "test", "value", "why"], uses)] if uses else []),
        ]
    )


def _names(stored: StoredResult) -> tuple[str, str]:
    return stored.result.job.subject, stored.result.job.environment.label


def _use(point: Point) -> str:
    if point.test == real_use.SOAK:
        return f"soak: {point.params['memory']} growth, KiB a request"
    return f"{point.test}{', streamed' * bool(point.params.get('stream'))}: well formed, %"


def _cell(stored: StoredResult, metric: Metric, **params: object) -> str:
    own = (p for p in points_of(stored) if p.metric == metric.name and params.items() <= p.params.items())
    return cell(stored, next(own, None))


def _reuse(stored: StoredResult) -> str:
    turns = (point for point in points_of(stored) if point.metric == metrics.CACHE_REUSE_PCT.name)
    return "; ".join(f"{cell(stored, point)} after {point.params['first_turn']:,}" for point in turns) or "-"


def _answers(stored: StoredResult) -> str:
    judged = [one for one in stored.result.measurements if one.test in (ALONE, BESIDE_OTHERS)]
    faults = [f"{one.test}: {cell(stored, one.point)}" for one in judged if one.value is None]
    return "; ".join(faults) or ("plausible" if judged else "-")
