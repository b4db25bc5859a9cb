"""How many repetitions llama-bench should run, by what its earlier processes showed of noise and load time."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from gpubench_ops.analysis.spending import BETWEEN_STARTS, best_samples
from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.records import GPU_US, TOKENS_PER_S, Measurement, Point, Result

_FEWEST, _MOST = 3, 40  # a median of three survives one stall


def _seconds(one: Measurement) -> list[float]:
    """Returns the time of each repetition in its last process. Other metrics come with these two for nothing."""
    samples = one.samples[-1] if one.samples and one.value and min(one.samples[-1]) > 0 else ()
    if one.metric == TOKENS_PER_S.name:
        return [sum(bench_test_sizes(one.test)[:2]) / sample for sample in samples]
    return [sample / 1e6 for sample in samples] if one.metric == GPU_US.name else []


def repetitions_for(points: Sequence[Point], earlier: Sequence[Result]) -> int | None:
    """Returns one number for all these points, or None if the results say nothing of them."""
    variances, times, loads = defaultdict(list), defaultdict(list), dict[Point, float]()
    errors = defaultdict(list)  # the variance that its samples alone give a process
    for result in earlier:
        timed = [(one, seconds) for one in result.measurements if len(seconds := _seconds(one)) > 1]
        for one, seconds in (entry for entry in timed if entry[0].point in points):
            variances[one.point].append(statistics.variance(map(math.log, seconds)))
            errors[one.point].append(variances[one.point][-1] / len(seconds))
            times[one.point].append(statistics.median(seconds))
            shared = [sum(own) for other, own in timed if other.runs[-1] == one.runs[-1]]
            load_s = ((result.runs[one.runs[-1]].wall_s or 0) - sum(shared)) / len(shared)
            # The least, since the first process may compile shaders.
            loads[one.point] = min(loads.get(one.point, math.inf), max(load_s, 0))
    if not times:
        return None
    within = math.sqrt(statistics.fmean(map(statistics.median, variances.values())))
    # No number of samples helps against a speed that drifts from process to process.
    drifts = [
        statistics.variance(map(math.log, own)) - statistics.median(errors[point]) if own[1:] else 0
        for point, own in times.items()
    ]
    least = BETWEEN_STARTS * TOKENS_PER_S.min_change_pct / 100
    between = math.sqrt(max(statistics.fmean(drifts), least**2))
    load_s, sample_s = sum(loads.values()), sum(map(statistics.median, times.values()))
    # A few processes may hide any drift. Sampling for no longer than a load costs at most twice the best choice.
    best = min(best_samples(within, between, load_s, sample_s), load_s / sample_s)
    return min(max(round(best), _FEWEST), _MOST)
