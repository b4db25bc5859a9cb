"""Statistics, as functions of plain data.

A constant that is called "tuned" has no derivation: it was adjusted by trial, and a benchmark holds it. Those
of step detection are held by benchmarks/detection/detection_history.py, and those of verdicts by
benchmarks/detection/simulated_lab.py. After changing one, run both and update docs/figures.md.
"""

from gpubench_ops.analysis.steps import change_points

__all__ = ["change_points"]
