"""The load-time suite's part of the report."""

from gpubench_ops.reports.follow_ups import FollowUp
from gpubench_ops.suites.gdn.report import load_time_report

FOLLOW_UP = FollowUp(
    "load_time", report=lambda results, warehouse, folder: f"## Load time\n\n{load_time_report(results)}"
)
