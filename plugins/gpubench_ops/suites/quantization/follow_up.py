"""The INT8 check's part of the report."""

from gpubench_ops.reports.follow_ups import FollowUp
from gpubench_ops.suites.quantization.report import quantization_report

FOLLOW_UP = FollowUp(
    "quantization",
    report=lambda results, warehouse, folder: "\n\n".join(
        ["## INT8 check", *map(quantization_report, results)]
    ),
)
