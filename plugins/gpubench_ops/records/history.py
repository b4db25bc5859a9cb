"""What a series' stored results come to: one point a night, and pairs of adjacent processes."""

from datetime import date, timedelta
from typing import Any, NamedTuple

from gpubench_ops.records.base import utc_now
from gpubench_ops.records.change import Observation
from gpubench_ops.records.status import Purpose, Status


def latest_possible_night() -> date:
    """A later date comes from a wrong clock or a typing slip, and does not count. Time zones account for a day."""
    return utc_now().date() + timedelta(days=2)


class Night(NamedTuple):
    """A night's latest valid attempt, or its latest attempt if none was valid."""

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
        return self.status != Status.OK and "expected" not in self.marks


class BuildPair(NamedTuple):
    """Two builds, run one after the other. A night's own pairs have the control as their old side."""

    night: date
    purpose: Purpose
    old_build: str
    new_build: str
    old: Observation
    new: Observation
    result_ids: tuple[str, str] = ("", "")

    def reversed(self) -> "BuildPair":
        return BuildPair(self.night, self.purpose, self.new_build, self.old_build, self.new, self.old)
