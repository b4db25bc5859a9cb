"""The GDN suite's part of the report."""

from gpubench_ops.reports.llama import gdn_report
from gpubench_ops.workflow.follow_ups import FollowUp

FOLLOW_UP = FollowUp(
    "gdn", report=lambda results, warehouse, folder: "\n\n".join(["## Throughput", *map(gdn_report, results)])
)
