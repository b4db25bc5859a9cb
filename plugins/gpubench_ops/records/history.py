"""What a series' stored results come to: one point a night, and pairs of adjacent processes."""

from datetime import date, timedelta
from typing import Any, NamedTuple

from gpubench_ops.records.base import utc_now
from gpubench_ops.records.change import Change, Method, Observation
from gpubench_ops.records.status import Purpose, Status

# Cases that take turns wait up to 19 nights (docs/figures.md). After a longer gap, one was not being measured.
LONGEST_TURN = timedelta(days=21)
_OK = Status.OK.value  # an enum's members are slow to look up


def latest_possible_night() -> date:
    """A later date comes from a wrong clock or a typing slip, and does not count. Time zones account for a day."""
    return utc_now().date() + timedelta(days=2)


class Night(NamedTuple):
    """One attempt at a series. A night's point is its latest valid attempt, or its latest if none was valid."""

    night: date
    value: float | None
    status: str
    reason: str | None
    quarantine: str | None
    marks: list[Any]
    result_id: str
    fingerprint_id: str
    purpose: str

    @property
    def valid(self) -> bool:
        return self.value is not None and self.quarantine is None

    @property
    def failed(self) -> bool:
        return self.status != _OK and "expected" not in self.marks


class BuildPair(NamedTuple):
    """Two builds, run one after the other. A night's own pairs have the control as their old side."""

    night: date
    purpose: Purpose
    old_build: str
    new_build: str
    old: Observation
    new: Observation
    result_ids: tuple[str, str] = ("", "")
    fingerprint_ids: tuple[str, str] = ("", "")
    method: Method = "processes"

    def reversed(self) -> "BuildPair":
        sides = self.new_build, self.old_build, self.new, self.old
        ids = self.result_ids[::-1], self.fingerprint_ids[::-1]
        return BuildPair(self.night, self.purpose, *sides, *ids, self.method)


class Step(NamedTuple):
    """A proven effect on one series: two builds differ by `change`, on the machine of this fingerprint.

    One that an earlier release proved names no results, and has the series' `first_bad` night instead. If that
    release found it in the history, its sides are the nights before and after, and not builds. If it measured
    that regression to be over on `night`, the change is `same`.
    """

    old_build: str | None
    new_build: str | None
    fingerprint_id: str
    night: date
    change: Change
    result_ids: frozenset[str] = frozenset()
    first_bad: date | None = None


class Acceptance(NamedTuple):
    """What a person was shown of one series when they accepted an alert: a cause, and its size."""

    id: int
    kind: str
    status: str | None
    builds: tuple[str, str] | None  # between which the code was, or may have been, at fault
    machine: dict[str, str]  # the machine's new fields, if it was or may have been
    nights: tuple[date, date]  # the last good one, and the first bad
    change_pct: float | None = None
    worst_pct: float | None = None  # the far end of its interval
