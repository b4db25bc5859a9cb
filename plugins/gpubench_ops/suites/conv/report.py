"""The report on collecting and publishing convolution shapes."""

from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.reports.markdown import table
from gpubench_ops.suites.conv.suite import PUBLISHED, ConvFacts
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    rows = []
    for result in (stored.result for stored in results):
        if PUBLISHED in result.job.points:
            rows.append((result.job.label, result.detail or ""))
        elif result.measurements:
            shapes = f"Collected {result.measurements[0].value:.0f} shapes"
            rows.append(
                (result.job.label, f"{shapes}; convolutions left out: {ConvFacts.of(result).left_out}")
            )
    return f"## Convolution datasets\n\n{table(['job', 'outcome'], rows)}"
