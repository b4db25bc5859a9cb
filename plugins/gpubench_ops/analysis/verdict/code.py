"""The code's side of a series: where its builds are proven to differ, and whether tonight's may.

The anchor is the build that later ones are held to. It moves only when one is proven to differ from it, or when
it no longer runs, so slow creep adds up against it.
"""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import takewhile

from gpubench_ops.analysis.scale import log_ratio, worse_sign
from gpubench_ops.analysis.screen import looks_changed
from gpubench_ops.analysis.sequential import log_odds
from gpubench_ops.analysis.verdict.evidence import Evidence, Request
from gpubench_ops.analysis.verdict.trials import MOST_PAIRS, Trial, Trials
from gpubench_ops.records import Purpose
from gpubench_ops.records.control import Expectation, Outlook
from gpubench_ops.records.history import BuildPair

# All are tuned, on benchmarks/simulated_lab.py.
_GIVE_UP = 0.5  # the log odds against a change at which a check ends; the next night can raise it again
_CLEARED = 4  # and those at which the code is cleared of a step, so that the machine may be blamed
_GAINS_SOUGHT = 3  # times the loss: smaller gains are not worth the pairs, unless they may end a regression
_LINK_PAIRS = 5
_SAME_BUILD_PAIRS = 20  # the weight of knowing that the control is the anchor itself
_KNOWN_NOISE = 4  # degrees of freedom; with fewer, a night runs two pairs
_ONSET_DOUBT = 2  # points by which a small step in the history may be misplaced
_CANDIDATES = 3
_LEVELS_APART = 2  # times the loss that is sought
_CONTROL_POINTS, _HELD_SHARE = 10, 0.3  # the control held if it moved by less than this share of a step


@dataclass(frozen=True)
class Move:
    """Two nights' builds that are proven to differ. `start` and `end` are indexes of the series' points."""

    start: int
    end: int
    trial: Trial
    first_worse: int | None = None  # its first point, if only the nights' pairs with the control show it

    @property
    def measured(self) -> bool:
        return self.first_worse is None


class Code:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.points = evidence.points
        self.builds = [evidence.build(point) for point in self.points]
        latest = self.points[-1].night if self.points else date.min
        # When both sides failed, the machine was at fault, and it has worked since.
        pairs = [
            pair
            for pair in evidence.pairs
            if pair.night >= latest or pair.old.value is not None or pair.new.value is not None
        ]
        self.trials = Trials(pairs, evidence.metric, evidence.min_change)
        self._sign = worse_sign(evidence.metric.better)
        self._nightly: dict[date, list[BuildPair]] = defaultdict(list)
        self._checks: dict[tuple[str, str], date] = {}
        for pair in pairs:
            if pair.purpose is Purpose.NIGHTLY:
                self._nightly[pair.night].append(pair)
            elif pair.purpose is Purpose.CONFIRMATION:
                self._checks[pair.old_build, pair.new_build] = pair.night
        self.moves: list[Move] = []
        self._anchors: list[int | None] = []  # after each point
        self._follow_anchor()

    def _follow_anchor(self) -> None:
        anchor: int | None = None
        seen: dict[str, int] = {}
        checked: dict[str, list[str]] = defaultdict(list)
        for old, new in self._checks:
            checked[new].append(old)
        lost = self._lost_anchors()
        for index, (point, build) in enumerate(zip(self.points, self.builds, strict=True)):
            if anchor is None and point.night in self._nightly and build:
                control = self._nightly[point.night][0].old_build
                anchor = seen.get(control, index - 1 if index and self.builds[index - 1] else index)
            floor = self.moves[-1].end if self.moves else 0
            starts = [] if anchor is None else [(anchor, self.builds[anchor])]
            for old in checked.get(build or "", ()):
                if old in seen:
                    starts.append((seen[old], old))
                elif old in lost and (not self.moves or lost[old] > self.moves[-1].start):
                    starts.append((max(floor, min(lost[old], index - 1)), old))
            for start, before in (one for one in starts if floor <= one[0] < index):
                is_paired = before and build and before != build and self.trials.count(before, build) > 1
                if is_paired and (trial := self.trials.of(str(before), str(build))).direction:
                    self.moves.append(Move(start, index, trial))
                    anchor = index
                    break
            if build:
                seen[build] = index
            if anchor is not None and self._broken_since.get(self.builds[anchor], date.max) <= point.night:
                recent = [i for i in (index - 1, index) if i > anchor and self.builds[i]]
                anchor = next(
                    (i for i in recent if self._broken_since.get(self.builds[i], date.max) > point.night),
                    anchor,
                )
            self._anchors.append(anchor)

    def _lost_anchors(self) -> dict[str, int]:
        """Returns the former anchors whose nights have been excluded since, each with the point that follows it.

        What later builds were proven to do against them still holds.
        """
        nights, kept = [point.night for point in self.points], set(self.builds)
        lost = {
            build: bisect_left(nights, night.night)
            for night in self.evidence.nights
            if not night.valid and (build := self.evidence.build(night)) and build not in kept
        }
        return {
            new: lost[new] for old, new in self.trials if new in lost and self.trials.of(old, new).direction
        }

    @cached_property
    def _broken_since(self) -> dict[str | None, date]:
        """For each build that no longer runs, the first night on which it failed as the old side."""
        since: dict[str | None, date] = {}
        for pair in self.evidence.pairs:
            if pair.old_build in self.trials.broken and pair.new.value is not None:
                if pair.old.value is None:
                    since.setdefault(pair.old_build, pair.night)
                else:
                    since.pop(pair.old_build, None)
        return since

    @property
    def anchor(self) -> str | None:
        return self._anchor_after(len(self.points) - 1)

    def _anchor_after(self, index: int) -> str | None:
        at = self._anchors[index] if index >= 0 else None
        return None if at is None else self.builds[at]

    @cached_property
    def control(self) -> str | None:
        return self._nightly[max(self._nightly)][-1].old_build if self._nightly else None

    def has_pairs(self, index: int) -> bool:
        return bool(self._differences(index))

    def _differences(self, index: int, control: str | None = None) -> list[float]:
        pairs = self._nightly.get(self.points[index].night, ())
        values = ((p.old.value, p.new.value) for p in pairs if control in (None, p.old_build))
        return [
            self._sign * log_ratio(old, new) for old, new in values if old is not None and new is not None
        ]

    @cached_property
    def _link_from(self) -> date:
        """Two checks that found nothing mean that the link is out of date, as a new driver can make it."""
        since, vain = date.min, 0
        for (old, _), night in sorted(self._checks.items(), key=lambda check: check[1]):
            if old == self.anchor and night > since and (vain := vain + 1) == 2:
                since, vain = night, 0
        return since

    def _link(self) -> list[float]:
        """Returns the differences of the pairs between the control and the anchor."""
        pairs = self.trials.of(self.control or "", self.anchor or "").pairs
        fresh = tuple(p for p in pairs if p.night >= self._link_from) or pairs
        return self._trial_of(fresh).differences

    def _trial_of(self, pairs: tuple[BuildPair, ...]) -> Trial:
        trials = self.trials
        return Trial(
            self.anchor or "", self.builds[-1] or "", pairs, trials.metric, trials.min_change, trials.noise()
        )

    def expectation(self, before: int, *, mending: bool) -> Expectation:
        """Returns what the pairs of the night after the first `before` points should show.

        The anchor's difference from the control is refined by the nights since, but by no more than the minimum
        change: beyond that, what they show is creep.
        """
        usual, limit = self._trial_of(()), self.evidence.min_change
        link = [0.0] * _SAME_BUILD_PAIRS if self.control == self.anchor else self._link() or [0.0]
        level = statistics.median(link) if len(link) < 4 else statistics.fmean(sorted(link)[1:-1])
        since = self._link_from if self.control != self.anchor else date.min
        start = (self._anchors[-1] or 0) + 1 if self.points else 0
        nights = [i for i in range(max(start, before - 60), before) if self.points[i].night >= since]
        firsts = [found[0] - level for i in nights if (found := self._differences(i, self.control))]
        drift = sum(one for one in firsts if abs(one) < 3 * usual.deviation) / (len(firsts) + len(link))
        is_young = usual.noise.degrees_of_freedom < _KNOWN_NOISE and not usual.metric.repeats_exactly
        return Expectation(
            difference=level + min(max(drift, -limit), limit),
            noise=usual.deviation,
            loss=usual.sought,
            gain=usual.sought * (1 if mending else _GAINS_SOUGHT),
            fewest_pairs=2 if is_young or self.evidence.thorough else 1,
        )

    def suspects(self, *, mending: bool) -> list[int]:
        """Returns the latest points whose pairs with the control look changed, if no check has cleared them."""
        last = len(self.points) - 1
        if not (self.anchor and self.builds[-1]) or self.builds[-1] == self.anchor:
            return []
        later = range(last, self._anchors[-1] or 0, -1)

        def is_suspect(index: int) -> bool:
            found = self._differences(index, self.control)
            return bool(found) and looks_changed(found, self.expectation(index, mending=mending))

        is_open = self._is_open(self.trials.of(self.anchor, self.builds[-1]), mending)
        return list(takewhile(is_suspect, later[:10]))[::-1] if is_open else []

    def _is_open(self, check: Trial, mending: bool) -> bool:
        return check.is_open(check.sought, check.sought * (1 if mending else _GAINS_SOUGHT), _GIVE_UP)

    def unexpected(self, index: int) -> float:
        """Returns how far a suspect's pairs are from what was expected."""
        return statistics.median(self._differences(index)) - self.expectation(index, mending=False).difference

    def _worse_points(self, *, mending: bool) -> list[int]:
        """Returns the latest points that look worse than the anchor, back to two in a row that do not, or a check."""
        last, worse, doubts = len(self.points) - 1, list[int](), 0
        for index in range(last, max(self._anchors[-1] or 0, last - MOST_PAIRS), -1):
            build = self.builds[index]
            if not (self.anchor and build) or build == self.anchor or doubts == 2:
                break
            if self.trials.count(self.anchor, build) and not self._is_open(
                self.trials.of(self.anchor, build), mending
            ):
                break
            if found := self._differences(index, self.control):
                expected = self.expectation(index, mending=False)
                is_worse = statistics.median(found) - expected.difference > expected.loss / 2
                worse, doubts = ([index, *worse], 0) if is_worse else (worse, doubts + 1)
        return worse

    def unchecked_move(self, *, mending: bool) -> Move | None:
        """Returns the move that two or more nights' pairs prove by themselves, where no check has had time.

        The loss may have changed since, so the nights are taken level by level, and the latest level gives its size.
        """
        worse, last = self._worse_points(mending=mending), len(self.points) - 1
        if len(worse) < 2:
            return None
        expected = self.expectation(worse[0], mending=False)
        sizes = {index: statistics.median(self._differences(index, self.control)) for index in worse}
        levels = [worse[:1]]
        for index in worse[1:]:
            if abs(sizes[index] - sizes[levels[-1][-1]]) > _LEVELS_APART * expected.loss:
                levels.append([])
            levels[-1].append(index)
        factor, trials = math.exp(self._sign * expected.difference), []
        for level in levels:
            # With the nights between that did not look worse, or the choice itself would prove a loss.
            nights = (self._nightly.get(point.night, ()) for point in self.points[level[0] : level[-1] + 1])
            pairs = (pair for night in nights for pair in night if pair.old_build == self.control)
            shifted = (
                p._replace(old=p.old._replace(value=p.old.value and p.old.value * factor)) for p in pairs
            )
            trials.append(self._trial_of(tuple(shifted)))
        is_proven = any(trial.direction > 0 for trial in trials)
        return Move(self._anchors[-1] or 0, last, trials[-1], worse[0]) if is_proven else None

    def with_nightly_effects(self, effects: list[float], moves: list[Move]) -> list[float]:
        """Returns the code's effect on each point, taken from the night's own pairs inside a move that they belie.

        Until a move is searched it counts as one step, though several commits on several nights may have made it.
        """
        found = list(effects)
        for move in moves:
            for index in range(move.start + 1, move.end + (not move.measured)):
                if not (differences := self._differences(index)):
                    continue
                control = self._nightly[self.points[index].night][0].old_build
                if control in self.builds:
                    own = found[self.builds.index(control)] + statistics.median(differences)
                    found[index] = own if abs(own - found[index]) > move.trial.sought else found[index]
        return found

    def requests(self, *, suspected: bool, mending: bool) -> list[Request]:
        """Returns the check that is under way or due, and the link if it needs pairs."""
        wanted = []
        level = set(self.builds[self.moves[-1].end if self.moves else 0 :])
        for old, new in list(self._checks)[-1:]:
            if {old, new} <= level and self._is_open(self.trials.of(old, new), mending):
                wanted.append(self._check(old, new))
        if suspected and self.anchor and (tonight := self.builds[-1]):
            wanted.append(self._check(self.anchor, tonight))
        if self.control and self.anchor and self.control != self.anchor:
            link = self.trials.of(self.control, self.anchor)
            lacking = (1 if link.metric.repeats_exactly else _LINK_PAIRS) - sum(
                p.night >= self._link_from for p in link.pairs
            )
            if lacking > 0 and not self.trials.broken & {link.old, link.new}:
                wanted.append(Request("link", link.old, link.new, lacking))
        return wanted

    def _check(self, old: str, new: str) -> Request:
        trial = self.trials.of(old, new)
        return Request("check", old, new, trial.lacking(trial.sought, _GIVE_UP))

    def onset(self, move: Move) -> int:
        """Returns the point at which the nights' pairs most likely began to show a move."""
        if move.first_worse is not None:
            return move.first_worse
        nights = [
            (i, statistics.fmean(found))
            for i in range(move.start + 1, move.end)
            if (found := self._differences(i))
        ]
        control = self._nightly[self.points[nights[-1][0]].night][0].old_build if nights else ""
        level = 0.0 if control in ("", move.trial.old) else self.trials.of(control, move.trial.old).size
        size, best, score = move.trial.size, (0.0, move.end), 0.0
        for index, difference in reversed(nights):
            score += min(max((difference - level) / size - 0.5, -1), 1)
            best = max(best, (score, index))
        return best[1] if nights else self.builds.index(move.trial.new, move.start + 1)

    def clears(self, first: int, last: int, size: float) -> bool | Request:
        """Says whether the code is cleared of a step from point `first` to `last`, or what would tell."""
        old, new = self.builds[first - 1], self.builds[last]
        if not (old and new) or old == new:
            return False
        if any(move.start < first <= move.end <= last + _ONSET_DOUBT for move in self.moves):
            return True  # what the code brought is measured, and already taken out of the history
        sought = max(abs(size) / 2, self.evidence.min_change)
        if self._control_moved_too(first, last, math.copysign(2 * sought, size)):
            return True
        floor = self.moves[-1].end if self.moves and self.moves[-1].end < first else 0
        olds = self.builds[max(floor, first - 1 - 2 * _ONSET_DOUBT) : first]
        news = self.builds[first:]
        for trial in (
            self.trials.of(a, b)
            for a, b in self._checks
            if a in (*olds, self._anchor_after(first - 1)) and b in news
        ):
            loss = min(trial.sought, 2 * sought)
            if trial.rules_out(loss, loss, _CLEARED) or trial.direction:
                return True
            if not trial.is_spent:
                return self._check(trial.old, trial.new)
            return False
        is_obvious = abs(size) > 4 * self._trial_of(()).sought
        old = next(filter(None, olds[-1 if is_obvious else -1 - _ONSET_DOUBT :]), old)
        can_run = self.evidence.runs_old_builds and self.evidence.is_live and old not in self.trials.broken
        return self._check(old, new) if can_run else False

    def _control_moved_too(self, first: int, last: int, size: float) -> bool:
        """Tells whether the pairs from `first` on rule out that the code brought such a step."""
        pairs = self._nightly.get(self.points[last].night)
        anchor = self._anchor_after(last)
        if not (pairs and anchor):
            return False
        control = pairs[0].old_build
        level = 0.0 if control == anchor else self.trials.of(control, anchor).size
        found = [one - level for index in range(first, last + 1) for one in self._differences(index, control)]
        return log_odds(found, size, self._trial_of(()).deviation) <= -_CLEARED

    def control_held(self, first: int, last: int, size: float) -> bool:
        """Tells whether the control's own values show that the machine made no such step at point `first`."""
        controls = [pair.old_build for pair in self._nightly.get(self.points[last].night, ())]
        before, after = (
            [
                self._sign * math.log(pair.old.value)
                for point in points
                for pair in self._nightly.get(point.night, ())[:1]
                if pair.old_build in controls and pair.old.value and pair.old.value > 0
            ]
            for points in (
                self.points[max(first - _CONTROL_POINTS, 0) : first],
                self.points[first : last + 1],
            )
        )
        if len(before) < 2 or not after:
            return False
        return (statistics.median(after) - statistics.median(before)) / size < _HELD_SHARE

    def outlook(self, *, mending: bool, needed: list[str]) -> Outlook:
        """A new control is the latest build from before the old one failed: that night paired the two."""
        died = self._broken_since.get(self.control, date.max)
        nights = [
            (p.night, b)
            for p, b in zip(self.points, self.builds, strict=True)
            if b and p.purpose == Purpose.NIGHTLY
        ]
        ranked = [b for night, b in nights if night < died][-1:] + [b for _, b in nights[::-1][:_CANDIDATES]]
        candidates = [build for build in dict.fromkeys(ranked) if build not in self.trials.broken]
        control = None if self.control in self.trials.broken else self.control
        return Outlook(
            control=control,
            candidates=tuple(candidates),
            unusable=tuple(sorted(filter(None, self._broken_since))),
            needed=tuple(dict.fromkeys(filter(None, [control, self.anchor, *candidates, *needed]))),
            expectation=self.expectation(len(self.points), mending=mending),
        )
