"""A series' nights in order, each with its build and its machine, and the pairs that ran on each machine."""

import statistics
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, lru_cache
from typing import NamedTuple

from gpubench_ops.analysis.attribution import changed_fields, is_apart_from_the_build
from gpubench_ops.analysis.scale import log_ratio, worse_sign
from gpubench_ops.analysis.scatter import LARGEST
from gpubench_ops.analysis.verdict.evidence import Changes, Evidence
from gpubench_ops.analysis.verdict.trials import Trial, Trials
from gpubench_ops.records import Purpose
from gpubench_ops.records.hidden import may_be_equal
from gpubench_ops.records.history import BuildPair, Night

Fields = Mapping[str, str]

# A field is routine if it changed at least this often, and on half of the series' latest nights.
_ROUTINE_CHANGES, _ROUTINE_NIGHTS = 4, 30
_LEVEL_NIGHTS = 5


def machine_fields(fields: Fields, routine: frozenset[str]) -> dict[str, str]:
    """Leaves out the build, and an image that is rebuilt most nights: the driver and libraries in it are what count."""
    skipped = {"build", *(routine & {"image"})}
    return {name: value for name, value in fields.items() if name not in skipped}


class _Machines:
    """Numbers the machines. A roll-back returns to an earlier number."""

    def __init__(self, known: Iterable[Iterable[tuple[str, str]]] = ((),)) -> None:
        # Each one's fields. A hidden value has a spelling under each key that it was hashed with.
        self.known = [set(fields) for fields in known]

    def number(self, own: Fields, likely: int) -> int:
        if own.items() <= self.known[likely]:
            return likely
        for number in (likely, *range(len(self.known) - 1, -1, -1)):
            known = self.known[number]
            others = (
                (old, own[name]) for name, old in known if name in own and (name, own[name]) not in known
            )
            # A hash under another key is no change, but it is no sign of a roll-back either.
            if all(number == likely and may_be_equal(*both) for both in others):
                known.update(own.items())
                return number
        self.known.append({one for one in self.known[likely] if one[0] not in own} | own.items())
        return len(self.known) - 1


@dataclass(frozen=True)
class Timeline:
    """The nights on which the series ran. One that is excluded or quarantined keeps its place, with no value."""

    evidence: Evidence
    nights: Sequence[Night]
    builds: Sequence[str | None]
    machines: Sequence[int]
    changed: Sequence[frozenset[str]]  # the fields that changed on each night
    routine: Sequence[frozenset[str]]  # and those that had changed on most nights by then
    trials: Trials
    machine_now: int  # that of the latest process, which is another if it was upgraded since the last night

    @property
    def last(self) -> int:
        return len(self.nights) - 1

    def index(self, night: date) -> int:
        """Returns the position of this night, or of the next one that the series has."""
        return bisect_left(self.nights, night, key=lambda one: one.night)

    def is_new_machine(self, index: int) -> bool:
        return index > 0 and self.machines[index] != self.machines[index - 1]

    def changes(self, first: int, last: int | None = None) -> Changes:
        return self.evidence.changes(self.nights[:first], self.nights[first : (last or first) + 1])

    def notable(self, changed: Changes, night: date) -> set[str]:
        """Returns the fields that do not change on most nights. One more new nightly build is no evidence."""
        index = bisect_right(self.nights, night, key=lambda one: one.night) - 1
        return set(changed) - (self.routine[index] if index >= 0 else frozenset())

    def is_as_slow(self, first: int, index: int, size: float, end: int | None = None) -> bool:
        """Tells whether the nights from `index` have clearly not gained this much on those from `first`."""
        before, after = (
            [night.value for night in side if night.valid and night.value]
            for side in (
                self.nights[first:index][-_LEVEL_NIGHTS:],
                self.nights[index:end][:_LEVEL_NIGHTS],
            )
        )
        if not (before and after and size > LARGEST):
            return False
        gain = log_ratio(statistics.median(after), statistics.median(before))
        return worse_sign(self.evidence.metric.better) * gain < size / 2

    def has_gained(self, index: int, size: float) -> bool:
        """Tells whether a night's value has half of this gain on the night before. It only says where to ask."""
        old, new = (night.value for night in self.nights[index - 1 : index + 1])
        return bool(old and new and worse_sign(self.evidence.metric.better) * log_ratio(new, old) > size / 2)

    @cached_property
    def _pairs_by_night(self) -> dict[date, list[BuildPair]]:
        found = defaultdict(list)
        for pair in self.evidence.pairs:
            if pair.purpose in (Purpose.NIGHTLY, Purpose.CONFIRMATION):
                found[pair.night].append(pair)
        return found

    @cached_property
    def planned(self) -> list[str | None]:
        """The control that each night was given."""
        given = {
            pair.night: pair.old_build for pair in self.evidence.pairs if pair.purpose is Purpose.NIGHTLY
        }
        return [given.get(night.night) for night in self.nights]

    @cached_property
    def controls(self) -> list[str | None]:
        """The build to hold each night's to: the night before's if the machine changed, or its control did not run.

        So it is if the series failed on the control's own night, since a loss of that night is in the control too.
        """
        found, evidence = list(self.planned), self.evidence
        unknown = {evidence.build(one) for one in evidence.nights if one.status != "ok"}.difference(
            self.builds
        )
        for index, planned in enumerate(self.planned):
            if not (planned and index):
                continue
            if self.is_new_machine(index) or planned in unknown or not self._values(index, planned):
                found[index] = self.builds[index - 1]
        first = next(iter(self.evidence.pairs), None)
        is_inherited = first and first.purpose is Purpose.NIGHTLY and first.old_build not in self.builds
        if first and is_inherited and self.nights[0].purpose == Purpose.NIGHTLY:
            found[0] = first.old_build  # it is older than the series
        return [
            None if control == build else control for control, build in zip(found, self.builds, strict=True)
        ]

    def _values(self, index: int, control: str | None) -> list[float]:
        pairs = self._pairs_by_night.get(self.nights[index].night, ())
        own = (p.old.value for p in pairs if (p.old_build, p.new_build) == (control, self.builds[index]))
        return [value for value in own if value is not None]

    def control_value(self, index: int) -> float | None:
        if not (control := self.controls[index]) or not (values := self._values(index, control)):
            return None
        # Of two values the better counts: their mean may be a speed that no process ran at.
        middle = statistics.median_high if self.evidence.metric.better == "higher" else statistics.median_low
        return middle(values)

    def against_control(self, index: int) -> Trial | None:
        control, build = self.controls[index], self.builds[index]
        return self.trials.of(control, build, self.machines[index]) if control and build else None


def timeline_of(evidence: Evidence) -> Timeline:
    ran = {night.night: night for night in (*evidence.excluded, *evidence.nights) if night.status == "ok"}
    nights = [ran[night] for night in sorted(ran)]
    ids = tuple(night.fingerprint_id for night in nights)
    course = _course_of(_Fingerprints(ids, [evidence.fingerprints[id_] for id_ in ids]))
    known, machines = _Machines(course.known), course.machines
    dates, numbers = sorted(ran), dict[tuple[str, int], int]()

    def machine_of(fingerprint_id: str, night: date) -> int:
        key = fingerprint_id, machines[max(bisect_right(dates, night), min(len(dates), 1))]
        if key not in numbers:
            own = evidence.fingerprints.get(fingerprint_id, {})
            numbers[key] = known.number({k: v for k, v in own.items() if is_apart_from_the_build(k)}, key[1])
        return numbers[key]

    latest = evidence.points[-1].night if evidence.points else date.min
    # When both sides failed, the machine was at fault, and it has worked since.
    pairs = [p for p in evidence.pairs if p.night >= latest or (p.old.value, p.new.value) != (None, None)]
    pairs_on = [(pair, machine_of(pair.fingerprint_ids[1], pair.night)) for pair in pairs]
    steps_on = [
        (step, machine_of(step.fingerprint_id, step.first_bad or step.night)) for step in evidence.steps
    ]
    turns_on = [(pair, machine_of(pair.fingerprint_ids[1], pair.night)) for pair in evidence.turns]
    trials = Trials(
        pairs_on, evidence.metric, evidence.min_change, steps_on, turns_on, suspected=evidence.suspected
    )
    now = pairs_on[-1][1] if pairs and pairs[-1].night >= latest else machines[-1]
    return Timeline(
        evidence, nights, course.builds, machines[1:], course.changed, course.routine, trials, now
    )


@dataclass(frozen=True)
class _Fingerprints:
    ids: tuple[str, ...]
    fields: Sequence[Fields] = field(hash=False)


class _Course(NamedTuple):
    builds: Sequence[str | None]
    machines: Sequence[int]  # after a 0 for the time before the first night
    known: Sequence[set[tuple[str, str]]]
    changed: Sequence[frozenset[str]]
    routine: Sequence[frozenset[str]]


@lru_cache(maxsize=32)  # the series of one case share their fingerprints
def _course_of(nightly: _Fingerprints) -> _Course:
    changed, routine = _changes(nightly.fields)
    known, machines = _Machines(), [0]
    for index, own in enumerate(nightly.fields):
        machines.append(known.number(machine_fields(own, routine[index]), machines[-1]))
    return _Course([own.get("build") for own in nightly.fields], machines, known.known, changed, routine)


def _changes(fields: Sequence[Fields]) -> tuple[list[frozenset[str]], list[frozenset[str]]]:
    changed, routine, counts = list[frozenset[str]](), list[frozenset[str]](), Counter[str]()
    for index, own in enumerate(fields):
        before = fields[max(index - 1, 0)]
        changed.append(frozenset(() if own is before else changed_fields(before, own)))
        for name in changed[-1]:
            counts[name] += 1
        for name in changed[index - _ROUTINE_NIGHTS] if index >= _ROUTINE_NIGHTS else ():
            counts[name] -= 1
        often = max(_ROUTINE_CHANGES, min(index, _ROUTINE_NIGHTS) / 2)
        routine.append(frozenset(name for name, count in counts.items() if count >= often))
    return changed, routine
