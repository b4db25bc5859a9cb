"""The output checks in Markdown: a row for each model and environment."""

from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.records import Metric, Status
from gpubench_ops.reports.markdown import cell, points_of, table
from gpubench_ops.suites.output.judging import BATCH, BOTH, DECODE
from gpubench_ops.suites.output.suite import KL_DIVERGENCE, PERPLEXITY, SAME_TOP_PCT, OutputFacts
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult

_COLUMNS = {
    "KL, batched": (KL_DIVERGENCE, BATCH),
    "KL, decode": (KL_DIVERGENCE, DECODE),
    "KL, decode vs batched": (KL_DIVERGENCE, BOTH),
    "same top token, %": (SAME_TOP_PCT, BATCH),
    "perplexity": (PERPLEXITY, BATCH),
}


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    header = ["model", "environment", "output", *_COLUMNS, "held to"]
    return f"## Output\n\n{table(header, map(_row, results))}"


def _row(stored: StoredResult) -> list[str]:
    result, facts = stored.result, OutputFacts.of(stored.result)
    outcome = "agrees" if facts.reference else "not compared"
    return [
        result.job.subject,
        result.job.environment.label,
        outcome if result.status is Status.OK else result.status.value.replace("_", " "),
        *(_cell(stored, *column) for column in _COLUMNS.values()),
        facts.reference or "nothing",
    ]


def _cell(stored: StoredResult, metric: Metric, test: str) -> str:
    return cell(
        stored, next((p for p in points_of(stored) if (p.metric, p.test) == (metric.name, test)), None)
    )
