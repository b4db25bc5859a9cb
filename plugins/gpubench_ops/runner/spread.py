"""Marks samples that disagree. A mark is shown beside the number, and never hides it."""

import statistics
from collections.abc import Sequence

_WITHIN_PROCESS = 0.05
_BETWEEN_PROCESSES = 0.10  # token generation differs by 6% between processes on an idle H100


def _relative_spread(values: Sequence[float]) -> float:
    return statistics.stdev(values) / (statistics.fmean(values) or 1) if len(values) > 1 else 0


def _after_start(process: Sequence[float]) -> Sequence[float]:
    """On CUDA, llama-bench's first sample can be half as fast. The median of three or more is not affected."""
    return process[1:] if len(process) >= 3 else process


def spread_marks(samples: Sequence[Sequence[float]]) -> list[str]:
    within = statistics.median(_relative_spread(_after_start(process)) for process in samples)
    between = _relative_spread([statistics.median(process) for process in samples])
    return ["unstable"] if within > _WITHIN_PROCESS or between > _BETWEEN_PROCESSES else []
