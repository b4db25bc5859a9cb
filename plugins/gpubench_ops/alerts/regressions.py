"""Finds a series' regressions and improvements, and tells when one is over."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from gpubench_ops.alerts.watched import Changes, Finding, Suspect, Watched
from gpubench_ops.analysis.attribution import Cause, cause_of
from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.history import HistoryVerdict, Shift, judge_history, recovered
from gpubench_ops.analysis.noise import night_noise
from gpubench_ops.analysis.paired import PairedVerdict
from gpubench_ops.analysis.policy import LATER_NIGHTS, Move, Pair, next_move
from gpubench_ops.analysis.scale import percent_change, worse_sign
from gpubench_ops.records.change import Change, Observation
from gpubench_ops.warehouse.tables.alerts import AlertMember

PROVISIONAL_PCT = 50
_PROVISIONAL_POINTS = 10
RERUNS = 5
_PLAIN_STEP = 6  # in widths of the series' noise
_ONSET_DOUBT = 2  # points by which a step that is not plain may be misplaced
_UPGRADES_SOUGHT = 60
_UNPAIRED_AT_MOST = 4


class Regressions:
    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._points, self._values = watched.points, watched.values
        self._observed = [Observation(point.value, point.night) for point in self._points]
        self._tonight = len(self._points) - 1
        self._sign = worse_sign(watched.better)
        self._history = self._judge(self._values)

    def _judge(self, values: list[float]) -> HistoryVerdict:
        watched = self._watched
        return judge_history(
            values,
            better=watched.better,
            min_change_pct=watched.min_change_pct,
            thorough=watched.settings.thorough,
        )

    def has_recovered(self, member: AlertMember) -> bool:
        since = [point for point in self._points if point.night >= member.first_bad_date]
        if not since or member.baseline is None or member.change_pct is None:
            return not since  # its bad results were excluded
        if member.provisional and self._provisional() is None and len(since) == 1:
            return True  # the re-runs did not bear it out
        if since[-1].result_id == member.bad_result_id or since[-1].night < member.alerted_date:
            return False
        bad_level = member.baseline + abs(member.baseline) * member.change_pct / 100
        return recovered(
            self._values[-len(since) :],
            baseline=member.baseline,
            bad_level=bad_level,
            noise_pct=self._history.noise_pct,
            better=self._watched.better,
            min_change_pct=self._watched.min_change_pct,
        )

    def regression(self) -> tuple[Finding | None, Suspect | None]:
        """A provisional finding comes with the suspicion that will settle it."""
        if self._tonight < 1:
            return None, None
        move = self._move()
        outcome: Finding | Suspect | None = None
        if move.first_index is not None and move.action != "quiet":
            good = move.first_index - 1 if move.good_index is None else move.good_index
            # Pairs that nobody has had time for must not keep a lasting drop quiet.
            paired = any(pair.new_index >= move.first_index for pair in self._pairs)
            neglected = not paired and self._stood_before(_UNPAIRED_AT_MOST, worse=True)
            can_pair = not neglected and self._watched.can_rerun(self._points[good], self._points[-1])
            outcome = (
                self._from_pairs(move, move.first_index, good)
                if can_pair
                else self._without_old_build(move.first_index)
            )
        elif (suspect := self._history.suspect) and suspect.first_index > self._alerted_index:
            # The pairs have cleared the code, but a plainly bad night stays on show.
            plain = self._is_plain(suspect.change_pct)
            outcome = self._suspected("wait", suspect.first_index) if plain else None
        return (outcome, None) if isinstance(outcome, Finding) else (self._provisional(), outcome)

    def improvement(self) -> Finding | None:
        shift = self._history.shift
        if shift is None or shift.worse or not self._is_borne_out(shift):
            return None
        told = self._watched.members_of("improvement", standing=False)
        if any(member.alerted_date >= self._points[shift.first_index].night for member in told):
            return None
        return replace(self._from_history(shift, shift.first_index), kind="improvement")

    @cached_property
    def _alerted_index(self) -> int:
        dates = [
            m.alerted_date
            for m in self._watched.members_of("regression", standing=False)
            if not m.provisional
        ]
        latest = max(dates, default=None)
        return sum(point.night <= latest for point in self._points) - 1 if latest else -1

    @cached_property
    def _pairs(self) -> list[Pair]:
        index = {point.result_id: position for position, point in enumerate(self._points)}
        return [
            Pair(index[rerun.good_result_id], index[rerun.new_result_id], rerun.old, rerun.new)
            for rerun in self._watched.reruns
            if rerun.good_result_id in index and rerun.new_result_id in index
            if rerun.good_result_id and rerun.old is not None and rerun.new is not None
        ]

    def _changes_at(self, index: int) -> Changes:
        return self._watched.changes(self._points[index - 1], self._points[index])

    def _is_upgrade(self, index: int) -> bool:
        return 0 < index <= self._tonight and bool(self._watched.notable(self._changes_at(index)) - {"build"})

    def _move(self) -> Move:
        watched, history = self._watched, self._history
        in_doubt = history.suspect or (history.shift and history.shift.worse)
        recent = range(max(1, self._tonight - _UPGRADES_SOUGHT), self._tonight + 1)
        return next_move(
            self._values,
            history,
            self._pairs,
            better=watched.better,
            min_change_pct=watched.min_change_pct,
            alpha=watched.alpha,
            alerted_index=self._alerted_index,
            upgrades=[index for index in recent if self._is_upgrade(index)] if in_doubt else (),
        )

    def _before(self, first: int) -> list[float]:
        start = max(index for index in self._history.level_starts if index < first)
        return self._values[start:first][-20:]

    def _finding(
        self, first: int, good: int, evidence: str, size: PairedVerdict | Change | Shift | None
    ) -> Finding:
        baseline = size.baseline if isinstance(size, Shift) else statistics.median(self._before(first))
        return Finding(
            "regression",
            first_bad=self._points[first],
            last_good=self._points[good],
            evidence=evidence,
            changed=self._watched.changes(self._points[good], self._points[first]),
            baseline=baseline,
            change_pct=size.change_pct
            if size
            else percent_change(baseline, statistics.median(self._values[first:])),
            low_pct=size.low_pct if size else None,
            high_pct=size.high_pct if size else None,
            level_since=self._points[first].night,
        )

    def _suspected(self, step: str, first: int, good: int | None = None) -> Suspect:
        change = percent_change(
            statistics.median(self._before(first)), statistics.median(self._values[first:])
        )
        old = None if good is None else self._points[good]
        return Suspect(step, self._points[first], self._points[-1], old, change)  # type: ignore[arg-type]

    def _from_pairs(self, move: Move, first: int, good: int) -> Finding | Suspect:
        if move.action == "alert_code" and move.paired:
            evidence = f"{move.paired.pairs} pairs of runs, the last good build against the new one, on today's machine"
            # It is tonight's build that the pairs found slow.
            changed = self._watched.changes(self._points[good], self._points[-1])
            finding = self._finding(first, good, evidence, move.paired)
            return replace(finding, cause="code", changed=changed, rerunnable=True)
        if move.action == "alert_machine":
            first = self._snapped(first)
            again = [
                Observation(p.new, self._points[p.new_index].night)
                for p in self._pairs
                if p.new_index >= first
            ]
            size = self._against_history(first, self._observed[first:] + again)
            finding = self._finding(
                first, first - 1, "the last good build, run again, is no faster than the new one", size
            )
            return replace(finding, cause=cause_of(finding.changed, code_cleared=True))
        return self._suspected("pair" if move.action == "measure" else "wait", first, good)

    def _against_history(self, first: int, new: Sequence[Observation], alpha: float = ALPHA) -> Change:
        """Compares new observations with the level before point `first`."""
        earlier, metric = self._observed[:first], self._watched.metric
        noise = night_noise(earlier, metric)
        old = earlier[-len(self._before(first)) :]
        return change_between(old, new, metric, "unpaired", alpha=alpha, noise=(noise, noise))

    def _tonights_reruns(self) -> list[float | None]:
        return [
            rerun.new for rerun in self._watched.reruns if rerun.new_result_id == self._points[-1].result_id
        ]

    def _without_old_build(self, first: int) -> Finding | Suspect:
        watched, shift = self._watched, self._history.shift
        if shift and shift.worse and shift.level_index > self._alerted_index and self._is_borne_out(shift):
            return self._from_history(
                shift, shift.first_index if shift.first_index > self._alerted_index else shift.level_index
            )
        changed = self._changes_at(first)
        # Re-runs on one night share that night's noise, so we trust them only if the fingerprint changed too.
        has_reason = changed if watched.metric.quantity == "memory" else watched.notable(changed)
        if not (watched.is_live and has_reason):
            return self._suspected("wait", first)
        attempts = self._tonights_reruns()
        if len(attempts) < RERUNS:
            return self._suspected("rerun", first)
        values = [value for value in attempts if value is not None]
        fresh = (
            [Observation(statistics.median(values), self._points[-1].night, repeats=tuple(values))]
            if values
            else []
        )
        verdict = self._against_history(first, fresh, watched.alpha)
        if len(values) < RERUNS - 1 or verdict.outcome != "worse":
            return self._suspected("wait", first)
        evidence = f"{len(values)} fresh runs against the earlier nights; no older build could be run"
        return self._with_cause(self._finding(first, first - 1, evidence, verdict))

    def _is_plain(self, change_pct: float) -> bool:
        return abs(change_pct) > _PLAIN_STEP * self._history.noise_pct

    def _is_borne_out(self, shift: Shift) -> bool:
        """Whether later nights agree with a shift that no re-run can test."""
        count = self._tonight - shift.level_index + 1
        halfway = (shift.baseline + shift.level) / 2
        direction = self._sign if shift.worse else -self._sign
        latest = self._values[-min(count, LATER_NIGHTS) :]
        if direction * (statistics.median(latest) - halfway) <= 0:
            return False
        if self._is_plain(shift.change_pct) and all(direction * (value - halfway) > 0 for value in latest):
            enough = 2 if self._watched.notable(self._changes_at(shift.first_index)) else LATER_NIGHTS
            if self._tonight - shift.first_index + 1 >= enough:
                return True
        return self._stood_before(LATER_NIGHTS, worse=shift.worse)

    def _stood_before(self, points_ago: int, *, worse: bool) -> bool:
        """Whether the history showed its latest shift already then."""
        earlier = self._judge(self._values[:-points_ago]).shift
        return earlier is not None and earlier.worse == worse and earlier.level_index > self._alerted_index

    def _snapped(self, first: int) -> int:
        """A small step that seems to begin next to an upgrade begins at it."""
        change = percent_change(
            statistics.median(self._before(first)), statistics.median(self._values[first:])
        )
        near = sorted(
            range(first - _ONSET_DOUBT, first + _ONSET_DOUBT + 1), key=lambda index: abs(index - first)
        )
        return first if self._is_plain(change) else next(filter(self._is_upgrade, near), first)

    def _from_history(self, shift: Shift, first: int) -> Finding:
        stepped_again = first != shift.first_index
        size = self._against_history(first, self._observed[first:]) if stepped_again else shift
        first = first if shift.creep else self._snapped(first)
        count = self._tonight - first + 1
        evidence = f"{'a slow creep over' if shift.creep else 'history alone:'} {count} points; no older build was run"
        finding = self._finding(first, first - 1, evidence, size)
        if shift.creep:  # it has no one night, so what changed on its first says little
            changed = self._watched.changes(self._points[first - 1], self._points[-1])
            return replace(finding, changed=changed, level_since=self._points[-LATER_NIGHTS].night)
        level_since = self._points[max(first, shift.level_index)].night
        return self._with_cause(replace(finding, level_since=level_since))

    def _with_cause(self, finding: Finding) -> Finding:
        """From the fingerprint alone."""
        cause: Cause = cause_of(finding.changed)
        rare = self._watched.notable(finding.changed)
        if rare and rare != set(finding.changed) and cause == "unknown" != cause_of(rare):
            routine = " and ".join(sorted(set(finding.changed) - rare))
            evidence = f"{finding.evidence}; {routine} changed too, as on most nights"
            return replace(finding, cause=cause_of(rare), evidence=evidence)
        return replace(finding, cause=cause)

    def _is_far_worse(self, value: float, first: int) -> bool:
        """Than the point before `first`, and than the few before that."""
        earlier = self._values[:first][-5:]
        return all(
            than != 0 and self._sign * (value - than) / abs(than) > PROVISIONAL_PCT / 100
            for than in (earlier[-1], statistics.median(earlier))
        )

    def _provisional(self) -> Finding | None:
        """Points too few for a verdict, but far worse than those before, since a night when something changed."""
        reruns = [value for value in self._tonights_reruns() if value is not None]
        values = [*self._values[:-1], statistics.median([self._values[-1], *reruns])]
        onsets = range(self._tonight, max(0, self._alerted_index, self._tonight - _PROVISIONAL_POINTS), -1)
        first = next((i for i in onsets if all(self._is_far_worse(value, i) for value in values[i:])), None)
        if first is None:
            return None
        changed = self._changes_at(first)
        old_build = [pair.old for pair in self._pairs if pair.new_index >= first]
        if old_build and self._is_far_worse(statistics.median(old_build), first):
            changed.pop("build", None)
        if not changed:
            return None
        baseline = statistics.median(self._values[:first][-5:])
        change_pct = percent_change(baseline, statistics.median(values[first:]))
        finding = self._finding(
            first, first - 1, f"over {PROVISIONAL_PCT}% worse, on a night when something changed", None
        )
        sized = replace(finding, changed=changed, baseline=baseline, change_pct=change_pct)
        return replace(self._with_cause(sized), provisional=True)
