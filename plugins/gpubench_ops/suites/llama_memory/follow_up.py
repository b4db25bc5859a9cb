"""The llama.cpp memory suite's part of the report."""

from gpubench_ops.llama.memory.sweep import SUITE_NAME
from gpubench_ops.reports.follow_ups import FollowUp
from gpubench_ops.suites.llama_memory.report import sweep_report

FOLLOW_UP = FollowUp(
    SUITE_NAME,
    report=lambda results, warehouse, folder: "\n\n".join(
        ["## llama.cpp memory", *map(sweep_report, results)]
    ),
)
