"""Statistics, as functions of plain data."""

from gpubench_ops.analysis.steps import change_points

__all__ = ["change_points"]
