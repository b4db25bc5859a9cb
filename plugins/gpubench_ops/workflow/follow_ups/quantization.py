"""The INT8 check's part of the report."""

from gpubench_ops.reports.quantization import quantization_report
from gpubench_ops.workflow.follow_ups import FollowUp

FOLLOW_UP = FollowUp(
    "quantization",
    report=lambda results, warehouse, folder: "\n\n".join(
        ["## INT8 check", *map(quantization_report, results)]
    ),
)
