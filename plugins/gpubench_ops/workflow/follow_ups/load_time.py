"""The load-time suite's part of the report."""

from gpubench_ops.reports.llama import load_time_report
from gpubench_ops.workflow.follow_ups import FollowUp

FOLLOW_UP = FollowUp(
    "load_time", report=lambda results, warehouse, folder: f"## Load time\n\n{load_time_report(results)}"
)
