"""Reads one series' history: the lasting change that stands, and whether tonight is worth measuring again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from gpubench_ops.analysis.creep import find_ramp
from gpubench_ops.analysis.recovery import recovered
from gpubench_ops.analysis.scale import (
    RESOLUTION,
    Better,
    Floats,
    Scale,
    autocorrelation,
    mean_variance,
    median,
    percent_change,
    spread,
    t_quantile,
    without_gaps,
    worse_sign,
)
from gpubench_ops.analysis.step_evidence import MEMORY, WANDER
from gpubench_ops.analysis.steps import find_steps, residuals_of
from gpubench_ops.analysis.suspicion import PRIOR_NOISE, StepOdds, weigh_latest

__all__ = ["HistoryVerdict", "Shift", "Suspect", "judge_history", "noise_band", "recovered"]

# Tuned, and held by benchmarks/detection_confirmed.py and tests/analysis/test_history.py.
_BASELINE_POINTS = 60  # a baseline is fixed by its first points, so that nothing later can drag it along
_LEVEL_POINTS = 30  # the current level is the median of its latest points
_MIN_SHIFT_STANDARD_ERRORS = 3.0
_CREEP_LEVEL_POINTS = 16  # during creep, only this many latest points count as the current level


@dataclass(frozen=True)
class Shift:
    """A lasting change of the current level against the baseline, with its 95% interval."""

    first_index: int
    baseline: float
    level: float
    change_pct: float
    low_pct: float
    high_pct: float
    worse: bool
    creep: bool
    level_index: int  # where the current level began: after first_index if the series stepped again


@dataclass(frozen=True)
class Suspect:
    """The latest points look worse than the level before them. A reason to measure, not a finding."""

    first_index: int
    baseline: float
    change_pct: float
    score: float  # above 0; the higher, the likelier a step is than noise


@dataclass(frozen=True)
class HistoryVerdict:
    """What a series' points show by themselves, before anything is measured again."""

    shift: Shift | None
    suspect: Suspect | None
    noise_pct: float
    level_starts: tuple[int, ...] = (0,)
    odds: StepOdds | None = field(default=None, repr=False, compare=False)


def judge_history(
    values: Sequence[float], *, better: Better, min_change_pct: float, thorough: bool = False
) -> HistoryVerdict:
    """Finds the standing shift and the suspect in a series' valid points since its last accepted baseline.

    `values` are oldest first. A regression stands until the series recovers. An improvement stands while it
    is the latest level, and is the baseline for whatever follows. A suspect is judged against the current
    level, good or bad. `thorough` raises suspects more readily: it finds small steps about a night sooner,
    for three times the re-runs.
    """
    sign = worse_sign(better)
    raw, _ = without_gaps(values)
    if len(raw) != len(values):
        raise ValueError("judge_history takes valid points only: leave out None, NaN and infinities")
    return _judge(raw, sign, min_change_pct, thorough)


def _judge(raw: Floats, sign: int, min_change_pct: float, thorough: bool) -> HistoryVerdict:
    if len(raw) < 2:
        return HistoryVerdict(None, None, 100 * PRIOR_NOISE)
    scale = Scale.of(raw)
    scaled = scale.forward(raw)
    starts = [0, *find_steps(scaled, min(WANDER, min_change_pct / 100))]
    residuals = residuals_of(scaled, starts)[-MEMORY:]
    noise = spread(residuals) if len(raw) > 2 else PRIOR_NOISE
    series = _Series(raw, scaled, scale, sign, min_change_pct, noise, autocorrelation(residuals, noise))

    shift = series.standing_shift(starts)
    if shift and shift.worse and (back := series.last_recovery(shift)) is not None:
        # The bad stretch is over, so what follows is judged against the baseline: a relapse is new.
        rest = np.delete(raw, slice(shift.first_index, back))
        return _with_gap(_judge(rest, sign, min_change_pct, thorough), shift.first_index, back)
    if shift and shift.creep and starts[-1] < len(raw) - 2 * _CREEP_LEVEL_POINTS:
        starts.append(len(raw) - _CREEP_LEVEL_POINTS)
    odds = weigh_latest(sign * scaled, starts, min_change_pct / 100, thorough)
    suspect = series.suspect(odds) if odds else None
    return HistoryVerdict(shift, suspect, 100 * noise, tuple(starts), odds)


def _with_gap(history: HistoryVerdict, start: int, end: int) -> HistoryVerdict:
    """Corrects the indexes of a history that was judged without the points from `start` up to `end`."""

    def moved(index: int) -> int:
        return index + (end - start if index >= start else 0)

    shift, suspect, odds = history.shift, history.suspect, history.odds
    if shift:
        shift = replace(shift, first_index=moved(shift.first_index), level_index=moved(shift.level_index))
    if suspect:
        suspect = replace(suspect, first_index=moved(suspect.first_index))
    if odds:
        onsets = tuple(map(moved, odds.onsets))
        odds = replace(odds, onsets=onsets, likeliest_onset=moved(odds.likeliest_onset))
    starts = tuple(sorted({end, *map(moved, history.level_starts)}))
    return HistoryVerdict(shift, suspect, history.noise_pct, starts, odds)


@dataclass(frozen=True)
class _Series:
    raw: Floats
    scaled: Floats
    scale: Scale
    sign: int
    min_change_pct: float
    noise: float
    rho: float

    def standing_shift(self, starts: list[int]) -> Shift | None:
        """Returns the latest level's change against the baseline, by steps or by creep, if there is one."""
        levels = [slice(start, end) for start, end in pairwise([*starts, len(self.raw)])]
        baseline, shift = levels[0], None
        for level in levels[1:]:
            previous, shift = shift, self._between(baseline, level)
            if shift and not shift.worse:
                baseline = level
            elif shift and previous and previous.worse:
                shift = replace(shift, first_index=previous.first_index)
            elif not shift and previous and not previous.worse:
                shift = previous
        creep = self._creep(baseline.start, starts)
        if creep and (creep.worse or not shift):
            shift = creep
        return shift

    def last_recovery(self, shift: Shift) -> int | None:
        """Returns the latest point at which `recovered` held, even if the series has been bad again since."""
        earliest = len(self.raw) - 1 if shift.creep else shift.level_index + 2
        nearer_good = self.sign * (self.raw - (shift.baseline / 2 + shift.level / 2)) < 0
        for index in reversed(range(earliest, len(self.raw))):
            if nearer_good[index] and recovered(
                self.raw[shift.first_index : index + 1].tolist(),
                baseline=shift.baseline,
                bad_level=shift.level,
                noise_pct=100 * self.noise,
                better="lower" if self.sign > 0 else "higher",
                min_change_pct=self.min_change_pct,
            ):
                return index
        return None

    def suspect(self, odds: StepOdds) -> Suspect | None:
        score, first = odds.score(), odds.likeliest_onset
        baseline, level = self.scale.back(self.sign * odds.level), median(self.raw[first:])
        still_worse = self.sign * self.scaled[-1] > odds.level + RESOLUTION
        if score <= 0 or not still_worse or self.sign * (level - baseline) <= 0:
            return None
        change = percent_change(baseline, level)
        return Suspect(first, baseline, change, score) if abs(change) >= self.min_change_pct else None

    def _between(self, baseline: slice, level: slice) -> Shift | None:
        old, new = self.raw[baseline][:_BASELINE_POINTS], self.raw[level][-_LEVEL_POINTS:]
        variance = 0.0
        for points in map(self.scale.forward, (old, new)):
            noise = max(self.noise, spread(points - median(points))) if len(points) > 2 else self.noise
            variance += noise**2 * mean_variance(len(points), self.rho)
        # For normal noise, a median's standard error is sqrt(pi / 2) = 1.25 times a mean's.
        error = 1.25 * math.sqrt(variance)
        return self._shift(level.start, median(old), median(new), error, len(old) + len(new) - 2)

    def _creep(self, start: int, starts: list[int]) -> Shift | None:
        ramp = find_ramp(self.scaled[start:], [step - start for step in starts if step > start])
        if ramp is None:
            return None
        old, new = self.scale.back(ramp.old), self.scale.back(ramp.new)
        shift = self._shift(start + ramp.first_index, old, new, ramp.error, len(self.raw) - start - 4)
        return replace(shift, creep=True) if shift else None

    def _shift(
        self, first: int, old: float, new: float, error: float, degrees_of_freedom: int
    ) -> Shift | None:
        """Returns the change from `old` to `new`, unless it is too small to matter or to tell from noise."""
        change = percent_change(old, new)
        before, after = map(float, self.scale.forward(np.array([old, new])))
        step = after - before
        if abs(change) < self.min_change_pct or abs(step) <= max(
            _MIN_SHIFT_STANDARD_ERRORS * error, RESOLUTION
        ):
            return None
        margin = t_quantile(0.975, degrees_of_freedom) * error
        low, high = self.scale.interval(before, step - margin, step + margin)
        worse = self.sign * step > 0
        return Shift(first, old, new, change, min(low, change), max(high, change), worse, False, first)


def noise_band(values: Sequence[float | None]) -> list[tuple[float, float, float]]:
    """Returns (level, low, high) at each point: its level's median, and two standard deviations either side.

    A gap takes the band of the level that it falls in. With no valid point there is no band.
    """
    raw, positions = without_gaps(values)
    if not len(raw):
        return []
    scale = Scale.of(raw)
    scaled = scale.forward(raw)
    starts = [0, *find_steps(scaled)]
    residuals = residuals_of(scaled, starts)
    band: list[tuple[float, float, float]] = []
    for start, end in pairwise([*starts, len(raw)]):
        level, middle = median(raw[start:end]), median(scaled[start:end])
        margin = 2 * spread(residuals[start:end] if end - start >= 10 else residuals)
        low, high = min(scale.back(middle - margin), level), max(scale.back(middle + margin), level)
        until = int(positions[end]) if end < len(raw) else len(values)
        band += [(level, low, high)] * (until - len(band))
    return band
