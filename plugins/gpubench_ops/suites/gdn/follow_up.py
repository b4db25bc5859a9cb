"""The GDN suite's part of the report."""

from gpubench_ops.reports.follow_ups import FollowUp
from gpubench_ops.suites.gdn.report import gdn_report

FOLLOW_UP = FollowUp(
    "gdn", report=lambda results, warehouse, folder: "\n\n".join(["## Throughput", *map(gdn_report, results)])
)
