"""Marks samples that disagree. A mark is shown beside the number, and never hides it."""

import statistics
from collections.abc import Sequence

_WITHIN_PROCESS = 0.05
_BETWEEN_PROCESSES = 0.10  # token generation differs by 6% between processes on an idle H100


def _relative_spread(values: Sequence[float]) -> float:
    return statistics.stdev(values) / (statistics.fmean(values) or 1) if len(values) > 1 else 0


def spread_marks(samples: Sequence[Sequence[float]]) -> list[str]:
    within = statistics.median(_relative_spread(process) for process in samples)
    between = _relative_spread([statistics.median(process) for process in samples])
    return ["unstable"] if within > _WITHIN_PROCESS or between > _BETWEEN_PROCESSES else []
