"""Fit memory against batch size: a line, unless held-out points demand a bend or a curve.

Least trimmed squares fits the points. An outlier is over 1% off, and outside the 99.9% prediction interval. A
quadratic (from 5 points) or a bend (from 6) replaces the line only if it cuts the cross-validated error by a third, and
passes an F test at 0.5%.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import special

from gpubench_ops.records import Status
from gpubench_ops.suites.vram_sweep.formula import BatchRun, Estimate, FittedPoint, Formula, Shape
from gpubench_ops.suites.vram_sweep.least_squares import PARAMETERS, Mask, Peaks, Solution

MIN_BATCH_SIZES = 3  # a line, and one degree of freedom for its error
MAX_BATCH_SIZES = 2000  # the repeated median takes memory in the square of this
# The thresholds here and in `_beats` are judgements, not derived. tests/suites/vram_sweep/test_fit.py holds
# them to made-up lines, bends and curves.
MIN_RISE_MIB = 10
GOOD_ENOUGH_PCT = 0.25  # a line with this mean held-out error is left alone
SHAPE_P = 0.005


class NoFormulaError(Exception):
    """The readings support no formula. The message says why."""


@dataclass(frozen=True)
class _Candidate:
    kept: Mask
    solution: Solution
    held_out_pct: float

    @classmethod
    def of(cls, peaks: Peaks, shape: Shape, kept: Mask) -> "_Candidate":
        return cls(
            kept, peaks.solve(shape, kept), float(np.abs(peaks.held_out_pct(shape, kept)[kept]).mean())
        )


def fit(readings: Iterable[BatchRun]) -> Formula:
    """Fits a formula to a sweep's runs, or raises NoFormulaError."""
    readings = list(readings)
    runs: dict[int, list[float]] = defaultdict(list)
    for reading in sorted(readings, key=lambda reading: reading.batch_size):
        if reading.status is Status.OK and reading.mib is not None and 0 < reading.mib < math.inf:
            runs[reading.batch_size].append(reading.mib)
    _check_count(len(runs), len(readings) - sum(map(len, runs.values())))

    # Repeats are not independent evidence for the shape: allocators give the same answer every time.
    peaks = Peaks(
        np.array(list(runs), dtype=float), np.array([statistics.median(mib) for mib in runs.values()])
    )
    chosen = _choose(peaks)
    kept, solution = chosen.kept, chosen.solution
    _check_rise(peaks, chosen)

    estimates = _estimates(solution)
    repeats = [statistics.stdev(mib) for mib in runs.values() if len(mib) > 1]
    between_runs = statistics.median(repeats) if 2 * len(repeats) > len(runs) else 0.0
    errors = peaks.held_out_pct(solution.shape, kept)
    return Formula(
        shape=solution.shape,
        intercept=estimates[0],
        slope=estimates[1],
        extra=estimates[2] if estimates[2:] else None,
        knee=solution.knee,
        points=tuple(
            FittedPoint(batch_size=batch, mib=mib, held_out_pct=error, outlier=not inlier)
            for batch, mib, error, inlier in zip(runs, peaks.y, errors, kept, strict=True)
        ),
        out_of_memory_at=min(
            (r.batch_size for r in readings if r.status is Status.OUT_OF_MEMORY), default=None
        ),
        line_held_out_pct=_Candidate.of(peaks, "line", kept).held_out_pct,
        scatter_mib=math.hypot(solution.scatter, between_runs),
        degrees_of_freedom=solution.degrees_of_freedom,
        covariance=(solution.scatter**2 * solution.unit_covariance).tolist(),
    )


def _check_count(good: int, unusable: int) -> None:
    if good > MAX_BATCH_SIZES:
        raise NoFormulaError(f"{good:,} different batch sizes, and the limit is {MAX_BATCH_SIZES:,}")
    if good < MIN_BATCH_SIZES:
        rest = f" ({unusable} more failed or gave no memory reading)" if unusable else ""
        raise NoFormulaError(
            f"too few points: a formula needs good readings at {MIN_BATCH_SIZES} different batch sizes, "
            f"and has {good}{rest}"
        )


def _choose(peaks: Peaks) -> _Candidate:
    """Returns the line, unless a curve or a bend beats it; then the one of those with the least scatter."""
    line = _Candidate.of(peaks, "line", peaks.inliers("line"))
    if line.kept.all() and line.held_out_pct <= GOOD_ENOUGH_PCT:
        return line
    shapes: tuple[Shape, ...] = ("curve", "bend")
    # Trimming can cut off a short arm whole, so each shape also gets a try on every point.
    rivals = [
        _Candidate.of(peaks, shape, kept)
        for shape in shapes
        if len(peaks.x) >= PARAMETERS[shape] + 2
        for kept in (np.ones_like(line.kept), peaks.inliers(shape))
    ]
    demanded = [rival for rival in rivals if _beats(peaks, rival, line)]
    # A shape pays for each point that it sets aside, or a bend could trim itself into a curve's place.
    return min(demanded, key=lambda rival: rival.solution.scatter * 3 ** (~rival.kept).sum(), default=line)


def _beats(peaks: Peaks, rival: _Candidate, robust_line: _Candidate) -> bool:
    """Tells whether a shape beats the line on the shape's own points.

    It must cut the held-out error by a third, and pass the extra-sum-of-squares F test (Draper and Smith, Applied
    Regression Analysis), with a Bonferroni correction for the points that it set aside.
    """
    if rival.solution.scatter > 4 * robust_line.solution.scatter:
        return False  # It only leans towards the line's outliers.
    line = _Candidate.of(peaks, "line", rival.kept)
    if line.held_out_pct <= GOOD_ENOUGH_PCT or rival.held_out_pct > line.held_out_pct * 2 / 3:
        return False
    added = PARAMETERS[rival.solution.shape] - PARAMETERS["line"]
    ratio = (line.solution.squared_error - rival.solution.squared_error) / added / rival.solution.scatter**2
    p_value = special.fdtrc(added, rival.solution.degrees_of_freedom, max(ratio, 0))
    # It could have set aside any of the points, so each such choice is one more try.
    return bool(p_value * math.comb(len(peaks.x), min(3, int((~rival.kept).sum()))) < SHAPE_P)


def _check_rise(peaks: Peaks, chosen: _Candidate) -> None:
    """Raises NoFormulaError unless memory clearly rises with the batch."""
    ends = peaks.x[chosen.kept][[0, -1]]
    first, last = chosen.solution.predict(ends)
    slope = _estimates(peaks.solve("line", chosen.kept))[1]
    span = f"{first:,.0f} MiB at batch {ends[0]:.0f}, {last:,.0f} MiB at batch {ends[1]:.0f}"
    if last - first <= -MIN_RISE_MIB and slope.high < 0:
        raise NoFormulaError(f"memory falls as the batch grows ({span}); check what was measured")
    if last - first < MIN_RISE_MIB or (chosen.solution.shape == "line" and slope.low <= 0):
        raise NoFormulaError(
            f"the line is flat, or too noisy to tell from flat ({span}); check that the batch size reaches "
            "the workload, and that it does not reserve its memory up front"
        )


def _estimates(solution: Solution) -> list[Estimate]:
    """Returns the coefficients with their 95% Student's t intervals."""
    spread = special.stdtrit(solution.degrees_of_freedom, 0.975) * solution.scatter
    halves = spread * np.sqrt(np.diag(solution.unit_covariance))
    return [
        Estimate(value=value, low=value - half, high=value + half)
        for value, half in zip(solution.coefficients, halves, strict=False)
    ]
