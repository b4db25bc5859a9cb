"""Finds the lasting shifts in one build's values from night to night, and says when each ended.

The history is read as it grew, so a later night takes back nothing but a provisional shift. Values are on their
Scale, signed so that up is worse, and positions count the nights that have one.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

import numpy as np

from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.creep import MIN_Z_SCORE, find_ramp
from gpubench_ops.analysis.noise import PRIOR_NOISE, YOUNG_NOISE, night_noise
from gpubench_ops.analysis.partition import likely_steps
from gpubench_ops.analysis.recovery import recovered
from gpubench_ops.analysis.scale import RESOLUTION, spread, worse_sign
from gpubench_ops.analysis.step_evidence import WANDER
from gpubench_ops.records import Metric
from gpubench_ops.records.change import Change, Observation

PROVISIONAL_PCT = 50
# The rest are tuned, on benchmarks/detection/simulated_lab.py. Points are counted from the first of a step.
LATER_POINTS = 3  # that must agree with a step, as fresh runs must; an excursion no longer than this is a dip
ONSET_DOUBT = 2  # points by which a small step may be misplaced
MADE_UP = 0.8  # the share of a loss that the code must give back, for the two to cancel
_GAIN_POINTS = 5  # a gain raises the baseline, so it must outlast any dip
_PLAIN = 6  # standard deviations of a night, from which a step needs no more than its own points
_RECENT_POINTS = 8  # for which the night of an upgrade is tested as the start of a step, and that end a creep
_UPGRADE_ALPHA, _STEP_ALPHA = 2e-4, 1e-3
_BAD_NIGHT = 2.5  # times a step, for one of its nights
_LEVEL_POINTS = 20
_SUSPECT_SCORE, _THOROUGH_SCORE, _ALONE_SCORE = 2.5, 2.0, 4.0
_YOUNG_POINTS = 11  # until it has so many, a series has YOUNG_NOISE


class Suspicion(NamedTuple):
    first: int
    size: float


@dataclass(eq=False)
class Shift:
    first: int
    found: int  # the point at which it was called
    level_start: int  # of the level before it
    baseline: float
    size: float
    basis: Literal["history", "fresh runs", "far worse", "creep", "stored"]
    provisional: bool = False
    end: int | None = None  # where the next level began
    gain: int | None = None  # the first point of one that did not end it
    over: int | None = None
    by_code: bool = False  # it is over because the code has made up for it


@dataclass(frozen=True)
class History:
    metric: Metric
    min_change: float
    values: Sequence[float]
    observed: Sequence[Observation]  # the same, as they were measured
    code: Sequence[float]  # how much worse each night's build was measured to be than the first
    upgrades: frozenset[int]  # where something changed that would explain a step
    fresh_runs: Callable[[int], Sequence[float]]
    changed: Callable[[int, int], set[str]]  # what pairs do not account for, from one point to another
    is_undone: Callable[[Shift, int], bool]  # what changed at a shift is as it was before, at a point
    is_accepted: Callable[[Shift], bool]
    # An earlier release's steps, by where it found them: the first point, and the size.
    stored: Mapping[int, tuple[int, float]]

    def noise(self, before: int, prior: float = PRIOR_NOISE) -> float:
        return night_noise(self.observed[:before], self.metric, prior).deviation

    def level(self, start: int, end: int) -> float:
        return statistics.median(self.values[max(start, end - _LEVEL_POINTS) : end])

    def change(self, start: int, first: int, new: Sequence[Observation], alpha: float = ALPHA) -> Change:
        """Compares these values with the level from `start` to `first`."""
        start = max(start, first - _LEVEL_POINTS)
        # Few points then decide, so the noise must not be low by luck.
        old, is_wary = self.observed[start:first], first < _YOUNG_POINTS or first in self.upgrades
        noise = night_noise([*self.observed[:first], *(new if is_wary else ())], self.metric, YOUNG_NOISE)
        if is_wary and len(old) > 2:  # its large moves were taken for steps, yet they lie within one level
            residuals = np.sort(self.values[start:first]) - self.level(start, first)
            worst = residuals[-1 - len(old) // 5]  # the trimmed mean leaves worse nights out
            noise = replace(noise, deviation=max(noise.deviation, spread(np.minimum(residuals, worst))))
        return change_between(old, new, self.metric, "unpaired", alpha=alpha, noise=(noise, noise))


@dataclass
class HistoryReading:
    """What a history has shown up to some point."""

    history: History
    shifts: list[Shift] = field(default_factory=list)
    start: int = 0  # of the present level
    wants_fresh_runs: bool = False
    _detected: tuple[int, int] | None = None

    @property
    def standing(self) -> list[Shift]:
        return [shift for shift in self.shifts if shift.size > 0 and shift.over is None]

    def read(self, points: range, detected: Mapping[int, int]) -> None:
        """Must never look ahead: see `bookmark`. `detected` has each step's first point, by where it showed."""
        for now in points:
            self._detected = (detected[now], now) if now in detected else self._detected
            if self.shifts:
                if now in self.history.upgrades:
                    self._end_what_was_undone(now)
                self._part_by_a_roll_back(now)
                if self._is_taken_back(now) or self._recovers(now):
                    continue
            shift = self._at_upgrade(now) or self._borne_out(now) or self._far_worse(now) or self._creep(now)
            if shift:
                self._add(self._after_an_earlier_upgrade(shift))
            self._add_stored(now)

    def latest(self, shift: Shift) -> Sequence[Observation]:
        """Returns the values that a shift is measured by: its own level, or the present one after a gain."""
        observed, is_alone = self.history.observed, shift.gain is not None and self.standing == [shift]
        end = len(observed) if is_alone or shift.end is None else shift.end
        start = end - _RECENT_POINTS if shift.basis == "creep" else self.start if is_alone else shift.first
        began_badly = abs(self.history.values[shift.first] - shift.baseline) > _BAD_NIGHT * abs(shift.size)
        start += began_badly and start == shift.first
        own = observed[start:end][:_LEVEL_POINTS]
        if shift.provisional:  # no later machine has borne it out
            own = [one for one in own if one.machine == observed[shift.first].machine]
        return own or observed[shift.first : shift.first + 1]

    def _size(self, first: int, now: int) -> float:
        return statistics.median(self.history.values[first : now + 1]) - self.history.level(self.start, first)

    def _share(self, index: int, first: int, now: int) -> float:
        """Returns how much of the step from `first` to `now` one point has."""
        return (self.history.values[index] - self.history.level(self.start, first)) / self._size(first, now)

    def _holds(self, first: int, now: int, alpha: float) -> bool:
        """Tells whether the points from `first` differ from the level before, and the latest ones still do."""
        history, size = self.history, self._size(first, now)
        if abs(size) < history.min_change or not size or (size < 0 and now - first + 1 < _GAIN_POINTS):
            return False
        more = history.metric.family_runs
        if 1 < now - first + 1 < 2 + more or (size < 0 and first - self.start <= more):
            return False  # so few points, after it or before a gain, may all be outliers
        if any(
            self._share(index, first, now) < 0.4 for index in range(first, now + 1)[-LATER_POINTS - more :]
        ):
            return False
        moves = sorted(
            abs(b - a) for a, b in pairwise(history.values[max(0, first - 1 - _LEVEL_POINTS) : first])
        )
        if len(moves) > 4 and abs(size) * math.sqrt(now + 1 - first) < 2 * moves[len(moves) // 2]:
            return False  # about two standard errors: the test would only take longer to say so
        # One far worse night must not lend its weight to ordinary ones.
        shares = {index: self._share(index, first, now) for index in range(first, now + 1)}
        most = max(_BAD_NIGHT * statistics.median_low(shares.values()), 1)
        alike = [history.observed[index] for index, share in shares.items() if share <= most]
        change = history.change(self.start, first, alike, alpha / history.metric.family)
        return change.outcome == ("worse" if size > 0 else "better")

    def _shift(self, first: int, now: int) -> Shift:
        return Shift(
            first, now, self.start, self.history.level(self.start, first), self._size(first, now), "history"
        )

    def _at_upgrade(self, now: int) -> Shift | None:
        """An upgrade says where to look, so a step there needs fewer points. Its first night needs fresh runs."""
        history = self.history
        for first, start in self._likely_steps(now):
            level = replace(self, start=start)
            if first <= now - _RECENT_POINTS or not level._begins_at(first, now):
                continue
            if first < now:
                return level._shift(first, now)
            if (value := self._of_fresh_runs(now)) is None:
                continue
            typical = history.observed[now]._replace(value=value)
            if (
                history.change(start, first, [typical], _STEP_ALPHA / history.metric.family).outcome
                == "worse"
            ):
                # Somebody else may have had the machine all night, but takes none of a process's own memory.
                is_sure = history.metric.repeats_exactly or history.metric.quantity == "memory"
                return replace(level._shift(first, now), basis="fresh runs", provisional=not is_sure)
        return None

    def _likely_steps(self, now: int) -> list[tuple[int, int]]:
        """Returns the upgrades that best explain the latest points, each with the start of the level before it.

        That level begins at a gain, even one too short to be told, so that a slow driver before it hides no loss.
        """
        history, points = self.history, range(max(self.start, now - _RECENT_POINTS - _LEVEL_POINTS), now + 1)
        upgrades = sorted(history.upgrades.intersection(points[1:]))
        if not upgrades or upgrades[-1] <= now - _RECENT_POINTS:
            return []
        if history.metric.repeats_exactly:
            return [(first, self.start) for first in upgrades]
        return self._partition(history.values, points, upgrades, self.start, now)

    def _partition(
        self, values: Sequence[float], points: range, upgrades: Sequence[int], start: int, now: int
    ) -> list[tuple[int, int]]:
        """Returns `likely_steps` under the noise up to `now`, with no level that begins before `start`."""
        noise = max(self.history.noise(now + 1, YOUNG_NOISE), RESOLUTION)
        return [(first, max(gain, start)) for first, gain in likely_steps(values, points, upgrades, noise)]

    def _begins_at(self, first: int, now: int) -> bool:
        """Tells whether a step holds, and began neither later than this point nor before it."""
        if not self._holds(first, now, _UPGRADE_ALPHA):
            return False
        # A bad night says nothing of the upgrade, so the next one speaks for it, unless it has its own.
        is_bad = self._share(first, first, now) > _BAD_NIGHT and first + 1 not in self.history.upgrades
        has_begun = 0.3 <= self._share(first + is_bad, first, now) <= _BAD_NIGHT
        return has_begun and self._share(first - 1, first, now) <= 0.7

    def _of_fresh_runs(self, now: int) -> float | None:
        """Returns their value, or asks for more. In a family they must all agree, so there it is the mildest."""
        history, fresh = self.history, self.history.fresh_runs(now)
        if len(fresh) < max(LATER_POINTS, 2 + history.metric.family_runs):
            self.wants_fresh_runs = now == len(history.values) - 1
            return None
        if history.metric.family == 1:
            return statistics.median(fresh)
        return min(fresh, key=lambda value: worse_sign(history.metric.better) * value)

    def _after_an_earlier_upgrade(self, shift: Shift) -> Shift:
        """Parts a loss from one that an upgrade brought just before it, which had no time to show by itself."""
        history, end = self.history, shift.first
        for first in history.upgrades.intersection(range(max(self.start, end - LATER_POINTS) + 1, end)):
            least = min(history.values[first:end]) - history.level(self.start, first)
            score = max(_ALONE_SCORE / math.sqrt(end - first), _SUSPECT_SCORE)
            if shift.size > least > max(score * history.noise(first), _PLAIN * history.min_change):
                self._add(self._shift(first, end - 1))
                return replace(
                    self._shift(end, shift.found), basis=shift.basis, provisional=shift.provisional
                )
        return shift

    def _part_by_a_roll_back(self, now: int) -> None:
        """Parts a loss from an earlier upgrade's, once a roll-back to that upgrade has given it more points."""
        history, shift = self.history, self.shifts[-1]
        if shift not in self.standing:
            return
        begun = max(shift.level_start, shift.first - _RECENT_POINTS)
        upgrades = sorted(history.upgrades.intersection(range(begun + 1, shift.first + 1)))
        if len(upgrades) < 2 or not (count := self._undone_points(shift, now)):
            return
        back = slice(now + 1 - count, now + 1)
        values = [*history.values[: shift.first], *history.values[back]]
        points = range(max(shift.level_start, begun - _LEVEL_POINTS), len(values))
        for first, start in self._partition(values, points, upgrades, shift.level_start, now):
            baseline, level = history.level(start, first), statistics.median(values[first:])
            size, left = level - baseline, shift.baseline + shift.size - level
            new = [*history.observed[first : shift.first], *history.observed[back]]
            if (
                min(values[first : shift.first], default=baseline) - baseline > size / 3 > 0
                and left > history.min_change
                and history.change(start, first, new, _STEP_ALPHA / history.metric.family).is_worse
            ):
                earlier = Shift(first, shift.first - 1, start, baseline, size, "history", end=shift.first)
                self.shifts.insert(-1, earlier)
                shift.level_start, shift.baseline, shift.size = first, level, left
                return

    def _undone_points(self, shift: Shift, now: int) -> int:
        """Counts the points up to this one at which a shift's cause has been gone."""
        latest = range(now, max(shift.found, now - _LEVEL_POINTS), -1)
        return len(list(takewhile(lambda at: self.history.is_undone(shift, at), latest)))

    def _borne_out(self, now: int) -> Shift | None:
        """Takes a step that the change point test found, once later points agree with it."""
        if self._detected is None:
            return None
        first, read = self._detected
        if first <= self.start or now - read > _LEVEL_POINTS:
            self._detected = None
            return None
        is_early = first < LATER_POINTS and first not in self.history.upgrades
        noise = self.history.noise(first, YOUNG_NOISE if is_early else PRIOR_NOISE)
        is_plain = abs(self._size(first, now)) > _PLAIN * noise
        if now < (first + LATER_POINTS - 1 if is_plain else read + LATER_POINTS):
            return None
        if is_early and not is_plain:
            return None  # the one or two points before it may have been lucky
        if not is_plain:  # a small step that seems to begin next to an upgrade begins at it
            near = range(max(first - ONSET_DOUBT, self.start + 1), min(first + ONSET_DOUBT, now) + 1)
            first = min(self.history.upgrades.intersection(near), key=lambda i: abs(i - first), default=first)
        return self._shift(first, now) if self._holds(first, now, _STEP_ALPHA) else None

    def _far_worse(self, now: int) -> Shift | None:
        """Finds points too few for a verdict, but far worse than those before, since something changed."""
        history, sign = self.history, worse_sign(self.history.metric.better)
        for first in range(now, max(self.start, now - LATER_POINTS), -1):
            if history.values[first] - history.values[first - 1] < math.log1p(PROVISIONAL_PCT / 100):
                continue
            earlier = [
                one.value or 0 for one in history.observed[max(self.start, first - _GAIN_POINTS) : first]
            ]
            far = max(PROVISIONAL_PCT, history.metric.smallest_pct(earlier[-1])) / 100
            values = [one.value or 0 for one in history.observed[first : now + 1]]
            values[-1] = statistics.median([values[-1], *history.fresh_runs(now)])
            if history.changed(first, now) and all(
                than and sign * (value - than) / abs(than) > far
                for value in values
                for than in (earlier[-1], statistics.median(earlier))
            ):
                if history.metric.family > 1:  # some one of many series has an outlier on most nights
                    fresh = self._of_fresh_runs(now) if first == now else None
                    if not fresh or sign * (fresh - earlier[-1]) / abs(earlier[-1]) <= far:
                        return None
                return replace(
                    self._shift(first, now), basis="far worse", provisional=len(values) < LATER_POINTS
                )
        return None

    def _creep(self, now: int) -> Shift | None:
        history, length = self.history, now + 1 - self.start
        if length < 2 * _RECENT_POINTS or length % (_RECENT_POINTS // 2) or self._detected:
            return None
        latest = history.level(now + 1 - _RECENT_POINTS, now + 1)
        if (
            latest - history.level(self.start, self.start + min(_LEVEL_POINTS, length // 2))
            < history.min_change
        ):
            return None
        ramp = find_ramp(
            np.array(history.values[self.start : now + 1]), [], history.metric.family_score(MIN_Z_SCORE)
        )
        least = history.metric.smallest_log(history.observed[self.start].value or 0)
        if ramp is None or ramp.new - ramp.old < max(least, WANDER):
            return None
        return Shift(self.start + ramp.first_index, now, self.start, ramp.old, latest - ramp.old, "creep")

    def _add_stored(self, now: int) -> None:
        first, size = self.history.stored.get(now, (0, 0))
        if any(shift.first >= first - ONSET_DOUBT for shift in self.standing):
            self.standing[-1].provisional &= not size
        elif first > self.start:
            self._add(replace(self._shift(first, now), size=size, basis="stored"))

    def _add(self, shift: Shift) -> None:
        standing, previous = self.standing, self.shifts[-1] if self.shifts else None
        self.start, self._detected = (
            shift.found + 1 - _RECENT_POINTS if shift.basis == "creep" else shift.first,
            None,
        )
        is_open = previous in standing and previous and not self.history.is_accepted(previous)
        if previous and is_open and self._is_creep(previous) and self._is_creep(shift):
            previous.size, previous.basis, previous.found = previous.size + shift.size, "creep", shift.found
            return
        if previous:
            previous.end = previous.end or shift.first
        if shift.size > 0:
            for gain in (other for other in self.shifts if other.size < 0 and other.over is None):
                gain.over = shift.first
        elif lead := next((other for other in standing if not self.history.is_accepted(other)), None):
            lead.gain = shift.first
            return
        self.shifts.append(shift)

    def _is_creep(self, shift: Shift) -> bool:
        """Small losses that nothing explains, one after another, are one creep."""
        is_small = 0 < shift.size < _PLAIN * self.history.noise(shift.first)
        return shift.basis == "creep" or (is_small and shift.first not in self.history.upgrades)

    def _is_taken_back(self, now: int) -> bool:
        """Drops a provisional shift that the next night does not bear out, unless its cause has changed again."""
        shift, history = self.shifts[-1], self.history
        if not shift.provisional or shift.over is not None:
            return False
        if history.values[now] - shift.baseline > shift.size / 2:
            shift.provisional = shift.basis == "far worse" and now - shift.first + 1 < LATER_POINTS
        elif not history.changed(now, now) & history.changed(shift.first, shift.first) - {"build"}:
            self.shifts.pop()
            self.start = shift.level_start
            for earlier in self.shifts:
                earlier.end = None if earlier.end == shift.first else earlier.end
                earlier.over = None if earlier.size < 0 and earlier.over == shift.first else earlier.over
            return True
        return False

    def _end_what_was_undone(self, now: int) -> None:
        """A roll-back that the next upgrade cuts short gets no more points, so the ones that it had decide."""
        if not self.standing:
            return
        history, shift = self.history, self.standing[-1]
        count = self._undone_points(shift, now - 1)
        if count and history.level(now - count, now) - shift.baseline < shift.size / 2:
            shift.over, shift.end, shift.provisional = now - 1, shift.end or now - count, False
            self.start, self._detected = now - count, None

    def _recovers(self, now: int) -> bool:
        """Ends all shifts at the first one's baseline, one that was undone, or all but those that are accepted."""
        history, standing = self.history, self.standing
        if not standing:
            return False
        # A gain of the same night may be an older one. It shows in `code` from the night after.
        made_up = min(history.code[: standing[0].first + 2]) - history.code[now]
        lost = history.level(standing[-1].first, now + 1) - standing[0].baseline
        size = sum(shift.size for shift in standing)
        is_back_tonight = history.values[now] - made_up - standing[0].baseline < size / 2
        if is_back_tonight and made_up > max(lost - 2 * history.min_change, MADE_UP * size):
            for shift in standing:
                shift.over, shift.end, shift.by_code = now, shift.end or now + 1, True
            return True
        accepted = [shift for shift in standing if history.is_accepted(shift)]
        tries = [standing, *([shift] for shift in standing if history.is_undone(shift, now))]
        tries += [[shift for shift in standing if shift not in accepted]] * (
            0 < len(accepted) < len(standing)
        )
        for ending in tries:
            later = standing[standing.index(ending[0]) :]
            left = sum(shift.size for shift in later if shift not in ending)
            # Far past what was expected, it may be another shift that has ended.
            if count := self._back(now, ending, ending[0], left, exactly=ending != standing):
                for shift in ending:
                    shift.over, shift.end, shift.provisional = now, shift.end or now + 1 - count, False
                for shift in (shift for shift in later if shift not in ending):
                    shift.baseline -= sum(ended.size for ended in ending if ended.first < shift.first)
                self.start, self._detected = now + 1 - count, None
                return True
        return False

    def _back(
        self, now: int, ending: list[Shift], first: Shift, allowed: float, *, exactly: bool = False
    ) -> int:
        """Returns how many of the latest points lie at a shift's baseline, plus what is allowed."""
        history, size, target = self.history, min(shift.size for shift in ending), first.baseline + allowed
        if history.values[now] - target > size / 2:
            return 0
        since = [value - target for value in history.values[self.standing[-1].found + 1 : now + 1]]
        is_undone = all(history.is_undone(shift, now) for shift in ending)
        count = recovered(since, size, history.noise(first.first), history.min_change, expected=is_undone)
        return (
            0
            if count and exactly and not is_undone and statistics.median(since[-count:]) < -size / 2
            else count
        )

    def suspicion(self, *, thorough: bool) -> Suspicion | None:
        """Returns the likeliest step among the latest points, up or down, if it is worth a second look."""
        history, best = self.history, None
        now = len(history.values) - 1
        needed = history.metric.family_score(_THOROUGH_SCORE if thorough else _SUSPECT_SCORE)
        if now <= self.start:
            return None
        firsts = list(range(max(self.start + 1, now + 1 - _GAIN_POINTS), now + 1))
        noise = max(history.noise(firsts[0]), 1e-9)
        for first in firsts + [found for found in (self._detected or ())[:1] if found > self.start]:
            level = history.level(self.start, first)
            size = statistics.fmean(history.values[first:]) - level
            score = (
                abs(size)
                / noise
                / math.sqrt(1 / (now + 1 - first) + 1 / min(first - self.start, _LEVEL_POINTS))
            )
            if (
                score > needed
                and abs(size) >= history.min_change
                and (history.values[now] - level) / size > 0.4
            ):
                needed, best = score, Suspicion(first, size)
        return best
