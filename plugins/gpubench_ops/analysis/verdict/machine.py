"""The machine's side of a series: its history, with what the code is proven to have done taken out.

Where no earlier build could be run, nothing is taken out, and this is all that there is. The history is read as
it grew, so a later night never takes back an earlier finding.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpubench_ops.analysis.attribution import cause_of
from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.creep import find_ramp
from gpubench_ops.analysis.noise import night_noise
from gpubench_ops.analysis.recovery import recovered
from gpubench_ops.analysis.scale import Scale, spread, worse_sign
from gpubench_ops.analysis.step_evidence import WANDER
from gpubench_ops.analysis.steps import detections
from gpubench_ops.analysis.verdict.code import Code
from gpubench_ops.analysis.verdict.evidence import Changes, Finding, Inherited, Request
from gpubench_ops.records.change import Change, Observation

PROVISIONAL_PCT = 50
# The rest are tuned, on benchmarks/simulated_lab.py. Points are counted from the first of a step.
_LATER_POINTS = 3  # that must agree with a step; an excursion no longer than this is a dip
_GAIN_POINTS = 5  # a gain raises the baseline, so it must outlast any dip
_PLAIN = 6  # standard deviations of a night, from which a step needs no more than its own points
_UPGRADE_POINTS = 8  # for which the night of an upgrade is tested as the start of a step
_UPGRADE_ALPHA, _STEP_ALPHA = 2e-4, 1e-3
_FRESH_RUNS = 3  # that must bear out a step on its first night
_ONSET_DOUBT = 2
_BEFORE_POINTS, _LEVEL_POINTS = 20, 30
_CREEP_EVERY, _CREEP_POINTS = 4, 8
_SUSPECT_SCORE, _THOROUGH_SCORE = 2.5, 2.0
# A young series may have been steady by chance, so until it has this many points it is taken for a noisy one.
_YOUNG_POINTS, _YOUNG_NOISE = 11, 0.02
_STILL_SHARE = 0.3  # of a step
_UNCHECKED_POINTS = 4  # a step waits this long for the pairs that would tell code from machine


class Suspicion(NamedTuple):
    first: int
    size: float  # up is worse


@dataclass(eq=False)
class _Shift:
    first: int
    found: int  # the point at which it was called
    level_start: int  # of the level before it
    baseline: float
    size: float
    basis: str
    far_worse: bool = False  # so it is told without waiting for any pairs
    provisional: bool = False
    inherited: Inherited | None = None
    creep: bool = False
    cleared: bool | Request = False
    end: int | None = None  # where the next level began
    partly_mended: int | None = None
    over: int | None = None


@lru_cache(maxsize=16)
def _detected(values: tuple[float, ...], smallest: float) -> dict[int, int]:
    """Returns the first point of each step, by the point at which it showed."""
    return {read - 1: first for first, read in detections(np.array(values), smallest)}


class Machine:
    def __init__(self, code: Code, effects: Sequence[float]) -> None:
        self._code, self._evidence = code, code.evidence
        self._points, self._sign = code.points, worse_sign(code.evidence.metric.better)
        raw = np.array([point.value for point in self._points], dtype=np.float64)
        self._scale = Scale.of(raw)
        self._raw = self._sign * self._scale.forward(raw)
        self._series = self._raw - np.array(effects)
        self._values: list[float] = self._series.tolist()
        self._observed = [
            Observation(self._scale.back(self._sign * value) if effect else point.value, point.night)
            for point, value, effect in zip(self._points, self._values, effects, strict=True)
        ]
        self._shifts: list[_Shift] = []
        self._start = 0  # of the present level
        self._detected: tuple[int, int] | None = None
        self.requests: list[Request] = []
        self._coded = {i for i in range(1, len(effects)) if effects[i] != effects[i - 1]}
        self._upgrades = set(filter(self._is_upgrade, range(1, len(self._points))))
        self._replay()

    def _replay(self) -> None:
        smallest = min(WANDER, self._evidence.min_change)
        detected = _detected(tuple(self._values), smallest)
        nights = [point.night for point in self._points]
        inherited = {
            next((i for i, night in enumerate(nights) if night >= one.first_bad), 0): one
            for one in self._evidence.inherited
        }
        for now in range(1, len(self._points)):
            if now in detected:
                self._detected = (detected[now], now)
            if self._recovers(now):
                continue
            if now in inherited and not self._coded & set(range(now - _ONSET_DOUBT, now + _ONSET_DOUBT + 1)):
                self._inherit(now, inherited[now])
            elif (
                shift := self._at_upgrade(now)
                or self._borne_out(now)
                or self._far_worse(now)
                or self._creep(now)
            ):
                self._add(shift)
            elif self._shifts and self._shifts[-1].provisional and self._shifts[-1].over is None:
                latest = self._shifts[-1]
                latest.provisional = now - latest.first + 1 < _LATER_POINTS

    @property
    def _standing(self) -> list[_Shift]:
        accepted = self._evidence.accepted
        losses = (shift for shift in self._shifts if shift.size > 0 and shift.over is None)
        return [shift for shift in losses if self._points[shift.first].night not in accepted]

    def _level(self, start: int, end: int) -> float:
        return statistics.median(self._values[max(start, end - _BEFORE_POINTS) : end])

    def _size(self, first: int, now: int) -> float:
        return statistics.median(self._values[first : now + 1]) - self._level(self._start, first)

    def _noise(self, before: int) -> float:
        return night_noise(self._observed[:before], self._evidence.metric).deviation

    def _change(self, start: int, first: int, new: Sequence[Observation], alpha: float = ALPHA) -> Change:
        metric = self._evidence.metric
        start = max(start, first - _BEFORE_POINTS)
        old, is_young = self._observed[start:first], first < _YOUNG_POINTS
        noise = night_noise([*self._observed[:first], *(new if is_young else ())], metric, _YOUNG_NOISE)
        if (
            is_young and len(old) > 2
        ):  # its few large moves were taken for steps, yet they lie within one level
            scatter = spread(self._series[start:first] - self._level(start, first))
            noise = replace(noise, deviation=max(noise.deviation, scatter))
        return change_between(old, new, metric, "unpaired", alpha=alpha, noise=(noise, noise))

    def _holds(self, first: int, now: int, alpha: float) -> bool:
        """Tells whether the points from `first` differ from the level before, and the latest ones still do."""
        size, level = self._size(first, now), self._level(self._start, first)
        latest = self._values[max(first, now + 1 - _LATER_POINTS) : now + 1]
        if abs(size) < self._evidence.min_change or min((value - level) / size for value in latest) < 0.4:
            return False
        if size < 0 and now - first + 1 < _GAIN_POINTS:
            return False
        earlier = self._values[max(0, first - 1 - _BEFORE_POINTS) : first]
        moves = sorted(abs(b - a) for a, b in pairwise(earlier))
        if len(moves) > 4 and abs(size) * math.sqrt(now + 1 - first) < 2 * moves[len(moves) // 2]:
            return False  # about two standard errors: the test would only take longer to say so
        change = self._change(self._start, first, self._observed[first : now + 1], alpha)
        return change.outcome == ("worse" if size > 0 else "better")

    def _shift(self, first: int, now: int, basis: str) -> _Shift:
        return _Shift(first, now, self._start, self._level(self._start, first), self._size(first, now), basis)

    def _changes(self, first: int, now: int) -> Changes:
        return self._evidence.changes(self._points[:first], self._points[first : now + 1])

    def _is_upgrade(self, index: int) -> bool:
        """Tells whether something changed at this point that would explain a step."""
        changed, notable = self._evidence.changes_by_point[index]
        reasons = changed if self._evidence.metric.repeats_exactly else notable
        # Where the control ran, a new build's effect is known without the history.
        return bool(reasons) and not (reasons == {"build"} and self._code.has_pairs(index))

    def _at_upgrade(self, now: int) -> _Shift | None:
        """An upgrade says where to look, so a step there needs fewer points. Its first night needs fresh runs."""
        for first in range(max(self._start, now - _UPGRADE_POINTS) + 1, now + 1):
            if first not in self._upgrades or not self._holds(first, now, _UPGRADE_ALPHA):
                continue
            # The step may have begun later, or before the upgrade.
            level, size = self._level(self._start, first), self._size(first, now)
            if (self._values[first] - level) / size < 0.3 or (self._values[first - 1] - level) / size > 0.7:
                continue
            if first < now:
                return self._shift(first, now, "history")
            fresh = self._fresh_runs(now)
            if len(fresh) >= _FRESH_RUNS:
                typical = Observation(statistics.median(fresh), self._points[now].night)
                if self._change(self._start, first, [typical], _STEP_ALPHA).outcome == "worse":
                    return self._shift(first, now, "fresh runs")
            elif now == len(self._points) - 1:
                self._ask_for_fresh_runs()
        return None

    def _fresh_runs(self, index: int) -> list[float]:
        """Returns the values of a night's re-runs, with the code's effect taken out."""
        point = self._points[index]
        factor = (self._observed[index].value or 1) / (point.value or 1)
        reruns = self._evidence.reruns.get(point.night, ())
        return [one.value * factor for one in reruns if one.value is not None]

    def _ask_for_fresh_runs(self) -> None:
        evidence = self._evidence
        tried = len(evidence.reruns.get(self._points[-1].night, ()))
        if evidence.is_live and self._points[-1] is evidence.nights[-1] and tried < 2 * _FRESH_RUNS:
            self.requests.append(Request("rerun", times=max(1, _FRESH_RUNS - tried)))

    def _borne_out(self, now: int) -> _Shift | None:
        """Takes a step that the change point test found, once later points agree with it."""
        if self._detected is None:
            return None
        first, read = self._detected
        if first <= self._start or now - read > _LEVEL_POINTS:
            self._detected = None
            return None
        is_plain = abs(self._size(first, now)) > _PLAIN * self._noise(first)
        if now < (first + _LATER_POINTS - 1 if is_plain else read + _LATER_POINTS):
            return None
        if not is_plain:  # a small step that seems to begin next to an upgrade begins at it
            near = range(max(first - _ONSET_DOUBT, self._start + 1), min(first + _ONSET_DOUBT, now) + 1)
            first = min((i for i in near if i in self._upgrades), key=lambda i: abs(i - first), default=first)
        return self._shift(first, now, "history") if self._holds(first, now, _STEP_ALPHA) else None

    def _far_worse(self, now: int) -> _Shift | None:
        """Finds points too few for a verdict, but far worse than those before, since something changed."""

        def is_far_worse(value: float | None, first: int) -> bool:
            earlier = [one.value or 0 for one in self._observed[max(self._start, first - 5) : first]]
            return all(
                than and self._sign * ((value or 0) - than) / abs(than) > PROVISIONAL_PCT / 100
                for than in (earlier[-1], statistics.median(earlier))
            )

        for first in range(now, max(self._start, now - _LATER_POINTS), -1):
            if self._values[first] - self._values[first - 1] < 0.3:
                continue
            values = [one.value for one in self._observed[first:now]]
            values.append(statistics.median([self._observed[now].value or 0, *self._fresh_runs(now)]))
            if all(is_far_worse(value, first) for value in values):
                shift, changed = self._shift(first, now, "history"), self._changes(first, now).keys()
                if changed - {"build"} or (changed and self._code.clears(first, now, shift.size) is not True):
                    shift.far_worse, shift.provisional = True, now - first + 1 < _LATER_POINTS
                    return shift
        return None

    def _creep(self, now: int) -> _Shift | None:
        length = now + 1 - self._start
        if length < 2 * _CREEP_POINTS or length % _CREEP_EVERY:
            return None
        latest = self._level(now + 1 - _CREEP_POINTS, now + 1)
        if (
            latest - self._level(self._start, self._start + min(_BEFORE_POINTS, length // 2))
            < self._evidence.min_change
        ):
            return None
        ramp = find_ramp(self._series[self._start : now + 1], [])
        if ramp is None or ramp.new - ramp.old < max(self._evidence.min_change, WANDER) or self._detected:
            return None
        first = self._start + ramp.first_index
        return _Shift(first, now, self._start, ramp.old, latest - ramp.old, "creep", creep=True)

    def _inherit(self, now: int, told: Inherited) -> None:
        ends = np.array([told.baseline, told.baseline * (1 + told.change_pct / 100)])
        old, new = (self._sign * self._scale.forward(ends)).tolist()
        self._add(_Shift(now, now, self._start, old, new - old, "history", inherited=told))

    def _add(self, shift: _Shift) -> None:
        is_explained = shift.inherited and shift.inherited.explained
        shift.cleared = False if is_explained else self._code.clears(shift.first, shift.found, shift.size)
        standing, previous = self._standing, self._shifts[-1] if self._shifts else None
        self._start, self._detected = shift.found + 1 - _CREEP_POINTS if shift.creep else shift.first, None
        if previous in standing and previous and self._is_creep(previous) and self._is_creep(shift):
            previous.size += shift.size
            previous.creep, previous.basis, previous.found = True, "creep", shift.found
            return
        if previous:
            previous.end = previous.end or shift.first
        if shift.size > 0:
            for gain in (other for other in self._shifts if other.size < 0 and other.over is None):
                gain.over = shift.first
        elif standing:
            self._mend(shift, standing)
            return
        self._shifts.append(shift)

    def _is_creep(self, shift: _Shift) -> bool:
        """Small losses that nothing explains, one after another, are one creep."""
        is_small = 0 < shift.size < _PLAIN * self._noise(shift.first)
        return shift.creep or (is_small and shift.first not in self._upgrades and not shift.inherited)

    def _is_undone(self, shift: _Shift, now: int) -> bool:
        """Tells whether what changed at a shift, the build apart, is as it was before."""
        fields = self._evidence.fingerprints[self._points[now].fingerprint_id]
        olds = {
            name: old for name, (old, _) in self._changes(shift.first, shift.found).items() if name != "build"
        }
        return bool(olds) and all(fields.get(name) == old for name, old in olds.items())

    def _mend(self, gain: _Shift, standing: list[_Shift]) -> None:
        """A gain that is no recovery ends only a cause that was undone while a later one stands."""
        for position, shift in enumerate(standing):
            is_shielded = any(
                other.size > 0 and other.over is None and other.first > shift.first for other in self._shifts
            )
            if is_shielded and self._is_undone(shift, gain.found) and -gain.size > 0.75 * shift.size:
                shift.over = gain.first
                for later in standing[position + 1 :]:
                    later.baseline -= shift.size
                return
        for shift in standing:
            shift.partly_mended = gain.first

    def _recovers(self, now: int) -> bool:
        """Ends the causes whose baseline the series has reached again."""
        standing = self._standing if self._shifts else []
        for shift in dict.fromkeys([*standing[:1], *standing[-1:]]):
            # Unless the code was cleared, a later commit may be what mends it.
            for series in (self._series, self._raw)[: 1 if shift.cleared is True else 2]:
                if series[now] - shift.baseline > shift.size / 2:
                    continue
                since = (series[shift.found + 1 : now + 1] - shift.baseline).tolist()
                noise, undone = self._noise(shift.first), self._is_undone(shift, now)
                count = recovered(since, shift.size, noise, self._evidence.min_change, expected=undone)
                # Far past the latest cause's baseline, it may be an earlier one that was mended.
                if count and (
                    shift is standing[0] or undone or statistics.median(since[-count:]) > -shift.size / 2
                ):
                    for ended in standing[standing.index(shift) :]:
                        ended.over, ended.end = now, ended.end or now + 1 - count
                    self._start, self._detected = now + 1 - count, None
                    return True
        return False

    def suspicion(self) -> Suspicion | None:
        """Returns the likeliest step among the latest points, up or down, if it is worth a second look."""
        now, best = len(self._points) - 1, None
        if now <= self._start:
            return None
        needed = _THOROUGH_SCORE if self._evidence.thorough else _SUSPECT_SCORE
        firsts = range(max(self._start + 1, now + 1 - _GAIN_POINTS), now + 1)
        noise = max(self._noise(firsts[0]), 1e-9)
        for first in [
            *firsts,
            *([self._detected[0]] if self._detected and self._detected[0] > self._start else []),
        ]:
            level = self._level(self._start, first)
            size = statistics.fmean(self._values[first:]) - level
            score = (
                abs(size)
                / noise
                / math.sqrt(1 / (now + 1 - first) + 1 / min(first - self._start, _BEFORE_POINTS))
            )
            if (
                score > needed
                and abs(size) >= self._evidence.min_change
                and (self._values[now] - level) / size > 0.4
            ):
                needed, best = score, Suspicion(first, size)
        return best

    def unchecked(self) -> list[tuple[Suspicion, Request]]:
        """Returns the standing steps that pairs could still put down to the code, with the pairs to run."""
        return [
            (Suspicion(shift.first, shift.size), shift.cleared)
            for shift in self._shifts
            if isinstance(shift.cleared, Request) and shift.over is None
        ]

    def findings(self) -> list[Finding]:
        last = len(self._points) - 1
        return [
            self._finding(shift)
            for shift in self._shifts
            if not self._is_artefact(shift)
            and (
                shift.far_worse
                or shift.inherited
                or not isinstance(shift.cleared, Request)
                or last - shift.found >= _UNCHECKED_POINTS
            )
        ]

    def _is_artefact(self, shift: _Shift) -> bool:
        """Tells whether neither side moved, so that the step is only where a change in the code was misdated."""
        before = self._raw[max(shift.level_start, shift.first - _BEFORE_POINTS) : shift.first]
        moved = np.median(self._raw[shift.first : shift.found + 1]) - np.median(before)
        is_still = not shift.inherited and moved / shift.size < _STILL_SHARE
        return bool(is_still) and self._code.control_held(shift.first, shift.found, shift.size)

    def _finding(self, shift: _Shift) -> Finding:
        points, first = self._points, shift.first
        is_alone = shift.partly_mended is not None and self._standing == [shift]
        end = len(points) if is_alone or shift.end is None else shift.end
        start = end - _CREEP_POINTS if shift.creep else self._start if is_alone else first
        new = self._observed[start:end][:_LEVEL_POINTS] or self._observed[first : first + 1]
        changed = self._changes(first, shift.found)
        if shift.creep:  # it has no one night, so what changed on its first says little
            changed = self._evidence.changes(points[first - 1 : first], points[shift.found : shift.found + 1])
        rare = self._evidence.notable(changed, points[first])
        is_cleared = shift.cleared is True
        cause, evidence = cause_of(changed, code_cleared=is_cleared), self._basis(shift, len(new))
        if shift.creep:
            cause = "unknown"
        elif (
            not is_cleared and "build" in changed and self._code.control_held(first, shift.found, shift.size)
        ):
            cause, evidence = (
                "code",
                f"{len(new)} points against the earlier nights; the control did not move",
            )
        elif not is_cleared and rare and rare != set(changed) and cause == "unknown" != cause_of(rare):
            cause = cause_of(rare)
            evidence += f"; {' and '.join(sorted(set(changed) - rare))} changed too, as on most nights"
        return Finding(
            "regression" if shift.size > 0 else "improvement",
            points[first],
            points[first - 1],
            evidence,
            cause=cause,
            changed=changed,
            by_experiment=is_cleared,
            change=self._change(shift.level_start, first, new),
            provisional=shift.provisional,
            inherited=shift.inherited is not None,
            partly_mended=None
            if shift.partly_mended is None
            else f"a gain on {points[shift.partly_mended].night}",
            over=None if shift.over is None else points[shift.over].night,
        )

    def _basis(self, shift: _Shift, count: int) -> str:
        if shift.provisional:
            return f"over {PROVISIONAL_PCT}% worse, on a night when something changed"
        what = {
            "history": f"{count} points against the earlier nights",
            "fresh runs": f"{len(self._fresh_runs(shift.first))} fresh runs against the earlier nights",
            "creep": f"a slow creep over {shift.found + 1 - shift.first} points",
        }[shift.basis]
        if shift.cleared is True:
            return f"{what}; an earlier build, run beside the new one, moved with it"
        if "build" not in self._changes(shift.first, shift.found):
            return what
        return f"history alone: {what}; no older build could be run"
