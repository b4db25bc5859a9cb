"""Did the machine change it? One build answers, before and after: the control, or else the night's own."""

import marshal
import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, compress

import numpy as np

from gpubench_ops.analysis.attribution import Cause, cause_of
from gpubench_ops.analysis.scale import Scale, worse_sign
from gpubench_ops.analysis.verdict.acceptance import with_acceptance, with_stored_ending
from gpubench_ops.analysis.verdict.bookmark import Bookmark, read_on
from gpubench_ops.analysis.verdict.control_points import ControlPoint, control_points
from gpubench_ops.analysis.verdict.evidence import Changes
from gpubench_ops.analysis.verdict.findings import Answer, Ending, Finding, Gain, Kind, Request, Suspect
from gpubench_ops.analysis.verdict.history import (
    LATER_POINTS,
    MADE_UP,
    ONSET_DOUBT,
    PROVISIONAL_PCT,
    History,
    HistoryReading,
    Shift,
    Suspicion,
)
from gpubench_ops.analysis.verdict.moves import PATIENCE, Code, Lift
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import UNCHANGED
from gpubench_ops.records import Purpose
from gpubench_ops.records.change import Observation
from gpubench_ops.records.commits import short

_RERUN = Purpose.CONFIRMATION.value
_FELT_ERRORS = 3  # standard errors, beyond which the part of a loss that the code left is no noise


@dataclass(frozen=True)
class _Machine:
    timeline: Timeline
    scale: Scale
    points: Sequence[ControlPoint]
    given_back: Mapping[int, float]  # by night: the code's gains that ended or shrank a regression

    def _taken_out(self, value: float, level: float) -> float:
        """Returns a value as the series' first build would have given it."""
        if not level:
            return value
        return self.scale.back(float(self.scale.forward(np.array([value]))[0]) - self._sign * level)

    @property
    def _sign(self) -> int:
        return worse_sign(self.timeline.evidence.metric.better)

    def history(self) -> History:
        """Not kept here, since it refers back: such a cycle would hold a series' rows until the next collection."""
        timeline, evidence, points = self.timeline, self.timeline.evidence, self.points
        scaled = self._sign * self.scale.forward(np.array([point.value for point in points]))
        later = range(1, len(points))
        is_upgrade = [False, *map(self._is_upgrade, later)]
        return History(
            evidence.metric,
            evidence.min_change,
            values=(scaled - [point.level for point in points]).tolist(),
            observed=[
                Observation(self._taken_out(p.value, p.level), timeline.nights[p.at].night, machine=machine)
                for p, machine in zip(points, accumulate(is_upgrade), strict=True)
            ],
            code=[max(point.level, point.own_level) for point in points],
            # What repeats exactly has no bad nights, so any of its points may be a step.
            upgrades=frozenset(later if evidence.metric.repeats_exactly else compress(later, is_upgrade[1:])),
            fresh_runs=self._fresh_runs,
            changed=lambda first, now: self._unpaired(self._changes(first, now).keys(), first),
            is_undone=self._is_undone,
            is_accepted=self._is_accepted,
            stored=self._stored,
        )

    def inputs(self, count: int) -> bytes:
        """Returns all that `history` and its functions make so many first points from. Keep the two in step."""
        evidence, nights = self.timeline.evidence, self.timeline.nights[: self.points[count - 1].at + 1]
        reruns = [
            one for one in evidence.processes if one.purpose == _RERUN and one.night <= nights[-1].night
        ]
        facts = (
            evidence.metric,
            evidence.min_change,
            self.scale,
            [(one.night, one.value, one.valid) for one in reruns],
            {at: step for at, step in self._stored.items() if at < count},
            evidence.acceptances,
            self._harmless_first_builds,
        )
        columns = [*zip(*self.points[:count], strict=True), [night.night.toordinal() for night in nights]]
        return marshal.dumps((repr(facts), columns, [night.fingerprint_id for night in nights]), 2)

    def _changes(self, first: int, now: int) -> Changes:
        before = self.timeline.nights[: self.points[first - 1].at + 1]
        return self.timeline.evidence.changes(
            before, [self.timeline.nights[p.at] for p in self.points[first : now + 1]]
        )

    def _unpaired(self, changed: Iterable[str], at: int) -> set[str]:
        is_paired = self.points[at].is_joined or at in self._harmless_first_builds
        return set(changed) - ({"build"} if is_paired else set())

    @cached_property
    def _harmless_first_builds(self) -> list[int]:
        """A young series takes each new build for an upgrade. One that later pairs have cleared explains no step."""
        last, size = len(self.points) - 1, self.timeline.trials.usual.sought
        loose = (at for at in range(1, min(LATER_POINTS, last + 1)) if not self.points[at].is_joined)
        return [at for at in loose if self.cleared(at, last, size) is True]

    def _is_upgrade(self, at: int) -> bool:
        timeline, index = self.timeline, self.points[at].at
        for changed in timeline.changed[self.points[at - 1].at + 1 : index + 1]:
            if not changed <= timeline.routine[index] and self._unpaired(
                changed - timeline.routine[index], at
            ):
                return True
        return False

    def _fresh_runs(self, at: int) -> list[float]:
        point = self.points[at]
        reruns = self.timeline.evidence.reruns(self.timeline.nights[point.at])
        return [
            self._taken_out(one.value, point.own_level)
            for one in reruns
            if one.valid and one.value is not None
        ]

    def _is_undone(self, shift: Shift, now: int) -> bool:
        timeline = self.timeline
        fields = timeline.evidence.fingerprints[timeline.nights[self.points[now].at].fingerprint_id]
        olds = {
            name: old for name, (old, _) in self._changes(shift.first, shift.found).items() if name != "build"
        }
        return bool(olds) and all(fields.get(name) == old for name, old in olds.items())

    @cached_property
    def _stored(self) -> dict[int, tuple[int, float]]:
        timeline, found = self.timeline, {}
        indexes = [point.at for point in self.points]
        for step in (
            step for step in timeline.evidence.steps if step.old_build is None and step.change.is_worse
        ):
            first, now = (
                bisect_left(indexes, timeline.index(n)) for n in (step.first_bad or step.night, step.night)
            )
            old, new = self.scale.forward(np.array([step.change.old or 0, step.change.new or 0])).tolist()
            if first < len(indexes) and timeline.nights[indexes[first]].night == step.first_bad:
                found[min(now, len(indexes) - 1)] = first, self._sign * (new - old)
        return found

    def is_felt(self, history: History, shift: Shift) -> bool:
        """A loss that the same night's build makes up for has slowed only older builds.

        What is left of it must exceed the nights' noise. A gain counts once, so one that gives back what earlier
        commits took makes up for nothing. Where no experiment has said so, a gain of another size is taken for that.
        """
        before, point = self.points[shift.first - 1 : shift.first + 1]
        spent = sum(size for at, size in self.given_back.items() if before.at < at <= point.at)
        share = (max(point.level, before.own_level) - point.own_level - spent) / shift.size
        best = min(history.code[: shift.first])
        is_a_fix = share * MADE_UP > 1 / MADE_UP and best - point.own_level < MADE_UP * shift.size
        if shift.size < 0 or share < MADE_UP / 2 or is_a_fix:
            return True
        end = max(shift.end or len(self.points), shift.found + 1)
        left = history.level(shift.first, end) - shift.baseline - share * shift.size
        error = history.noise(shift.first) / math.sqrt(end - shift.first)
        return share < MADE_UP and left > _FELT_ERRORS * error

    @property
    def can_pair(self) -> bool:
        return self.timeline.evidence.runs_old_builds and self.timeline.evidence.is_live

    def cleared(self, first: int, last: int, size: float) -> bool | Request:
        """Says whether the code is cleared of a step from point `first` to `last`, or which pairs would tell."""
        timeline, points = self.timeline, self.points
        doubt = 0 if abs(size) > 4 * timeline.trials.usual.sought else ONSET_DOUBT
        loose = [
            at
            for at in range(max(first - doubt, 1), min(first + doubt, last) + 1)
            if not points[at].is_joined
        ]
        if not loose:
            return True
        olds = [timeline.builds[p.at] for p in points[max(loose[0] - 1 - ONSET_DOUBT, 0) : loose[0]]]
        news = [timeline.builds[p.at] for p in points[first:]]
        begun = next(((old, new) for old, new in timeline.trials if old in olds and new in news), None)
        old, new = begun or (olds[-1], timeline.builds[points[loose[-1]].at])
        if not (old and new and self.can_pair) or old == new:
            return False
        trial = timeline.trials.of(old, new)
        loss = max(min(trial.sought, abs(size)), 2 * trial.min_change)
        if trial.rules_out(loss, loss, UNCHANGED) or (trial.direction and abs(trial.size) < abs(size) / 2):
            return True
        is_over = trial.direction or trial.is_spent or old in timeline.trials.broken
        return False if is_over else Request("check", old, new, trial.lacking(loss, UNCHANGED))

    def _named(self, shift: Shift, is_cleared: bool) -> Finding:
        """Returns a shift with its cause, but not yet its size."""
        timeline, first = self.timeline, shift.first
        night, changed = timeline.nights[self.points[first].at], self._changes(first, shift.found)
        if shift.basis == "creep":  # it has no one night, so what changed on its first says little
            ends = ([timeline.nights[self.points[at].at]] for at in (first - 1, shift.found))
            changed = timeline.evidence.changes(*ends)
        rare, said = timeline.notable(changed, night.night), ""
        cause: Cause = "unknown" if shift.basis == "creep" else cause_of(changed, code_cleared=is_cleared)
        if (
            shift.basis != "creep"
            and cause == "unknown"
            and rare
            and cause_of(rare, code_cleared=is_cleared) != cause
        ):
            cause = cause_of(rare, code_cleared=is_cleared)
            said = f"; {' and '.join(sorted(set(changed) - rare))} changed too, as on most nights"
        if "build" in changed:
            paired = "an earlier build, run beside the new one, moved with it"
            said = f"; {paired if is_cleared else 'no older build could be run'}{said}"
        kind: Kind = "regression" if shift.size > 0 else "improvement"
        before = timeline.nights[self.points[first - 1].at]
        return Finding(
            kind, night, before, said, cause, changed, by_experiment=is_cleared and "build" in changed
        )

    def _is_accepted(self, shift: Shift) -> bool:
        evidence = self.timeline.evidence
        return bool(evidence.acceptances and with_acceptance(self._named(shift, True), evidence).acceptance)

    def finding(self, reading: HistoryReading, shift: Shift, is_cleared: bool) -> Finding:
        named, evidence, new = self._named(shift, is_cleared), self.timeline.evidence, reading.latest(shift)
        change = reading.history.change(shift.level_start, shift.first, new)
        basis = f"{len(new)} points against the earlier nights"
        if shift.basis == "creep":
            basis = f"a slow creep over {shift.found + 1 - shift.first} points"
        elif shift.basis == "far worse" and shift.provisional:
            basis = f"over {PROVISIONAL_PCT}% worse, on a night when something changed"
        elif shift.basis == "fresh runs" and len(new) == 1:
            basis = f"{len(self._fresh_runs(shift.first))} fresh runs against the earlier nights"
        said = "history alone: " * bool(named.builds) + basis + named.evidence
        gain = None
        if shift.gain is not None and shift.over is None:
            night = self.timeline.nights[self.points[shift.gain].at].night
            now = reading.history.change(
                shift.level_start, shift.first, reading.history.observed[reading.start :]
            )
            gain = Gain(
                night,
                f"a gain on {night}, and the series now stands at {now.change_pct:+.1f}% against its baseline",
            )
        measured = replace(
            named,
            evidence=said,
            change=change,
            provisional=shift.provisional,
            gain=gain,
            ending=self._ending(shift),
        ).unless_contradicted(evidence)
        return with_acceptance(with_stored_ending(measured, evidence), evidence)

    def _ending(self, shift: Shift) -> Ending | None:
        if shift.over is None:
            return None
        night = self.timeline.nights[self.points[shift.over].at].night
        before, after = (self.timeline.nights[self.points[at].at] for at in (shift.found, shift.over))
        since = self.timeline.evidence.changes([before], [after])
        if not shift.by_code and self._is_undone(shift, shift.over):
            names = sorted(since.keys() & self._changes(shift.first, shift.found).keys() - {"build"})
            return Ending(
                night, "fixed", f"by the return to {' and '.join(f'{n} {short(since[n][1])}' for n in names)}"
            )
        return Ending(
            night, "recovered", "by itself or by a later change: the series is at its baseline again"
        )


def ask_the_machine(
    code: Code, lifted: Sequence[Lift], given_back: Mapping[int, float], bookmark: Bookmark | None
) -> Answer:
    timeline, answer = code.timeline, Answer()
    evidence = timeline.evidence
    values = [night.value for night in evidence.points] + [pair.old.value for pair in evidence.pairs]
    scale = Scale.of(np.array([value for value in values if value is not None]))
    machine = _Machine(timeline, scale, control_points(code, scale, lifted), given_back)
    reading, answer.bookmark = read_on(machine.history(), bookmark, machine.inputs)
    last = len(machine.points) - 1
    suspicion = reading.suspicion(thorough=evidence.thorough)
    if suspicion and isinstance(check := machine.cleared(suspicion.first, last, suspicion.size), Request):
        answer.requests.append(check)
    for shift in (shift for shift in reading.shifts if machine.is_felt(reading.history, shift)):
        cleared = machine.cleared(shift.first, shift.found, shift.size)
        if isinstance(cleared, Request) and shift.over is None:
            answer.requests.append(cleared)
        # It waits a few points for the pairs that would tell code from machine, and names neither without them.
        if (
            isinstance(cleared, bool)
            or shift.basis in ("far worse", "stored")
            or last - shift.found >= PATIENCE - 1
        ):
            found = machine.finding(reading, shift, cleared is True)
            if isinstance(cleared, Request):
                is_a_guess = found.cause != "environment"  # which holds its build
            else:
                is_in_doubt = not cleared and bool(found.builds) and machine.can_pair
                is_a_guess = is_in_doubt and found.cause in ("driver", "host")
            answer.findings.append(replace(found, cause="unknown") if is_a_guess else found)
        elif shift.over is None:
            suspicion = suspicion or Suspicion(shift.first, shift.size)
    tonight = timeline.nights[machine.points[-1].at]
    if reading.wants_fresh_runs and tonight is evidence.nights[-1]:
        tried = len(evidence.reruns(tonight))
        answer.requests += [Request("rerun", times=max(1, LATER_POINTS - tried))] * (tried < 2 * LATER_POINTS)
    if suspicion and suspicion.size > 0:
        first = timeline.nights[machine.points[suspicion.first].at]
        if not any(finding.first_bad is first for finding in answer.findings):
            size = min(worse_sign(evidence.metric.better) * suspicion.size, 100)
            answer.suspect = Suspect(first, 100 * math.expm1(size))
    return answer
