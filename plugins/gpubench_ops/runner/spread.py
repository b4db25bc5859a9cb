"""Marks samples that disagree. A mark is shown beside the number, and never hides it."""

import statistics
from collections.abc import Sequence

UNSTABLE = "unstable"
_WITHIN_PROCESS = 0.05  # a round number, not fitted to data
_BETWEEN_PROCESSES = 0.10  # token generation differs by 6% between processes on an idle H100


def _relative_spread(values: Sequence[float]) -> float:
    """Returns the coefficient of variation."""
    return statistics.stdev(values) / (statistics.fmean(values) or 1) if len(values) > 1 else 0


def _after_start(process: Sequence[float]) -> Sequence[float]:
    """Drops the first of three or more samples, since on CUDA llama-bench's first can be half as fast."""
    return process[1:] if len(process) >= 3 else process


def spread_marks(samples: Sequence[Sequence[float]]) -> list[str]:
    """Returns the mark `unstable` if the samples vary too much within processes or between them."""
    within = statistics.median(_relative_spread(_after_start(process)) for process in samples)
    between = _relative_spread([statistics.median(process) for process in samples])
    return [UNSTABLE] if within > _WITHIN_PROCESS or between > _BETWEEN_PROCESSES else []
