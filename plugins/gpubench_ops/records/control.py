"""The control of a nightly job, and what earlier nights say its pairs should show."""

from datetime import date

from gpubench_ops.records.base import Record
from gpubench_ops.records.environment import Revision
from gpubench_ops.records.measurement import Point


class Expectation(Record):
    """What one series' pairs show if the code has not changed it. All are logarithms, where up is worse."""

    difference: float = 0.0  # between the control and tonight's build
    noise: float  # the standard deviation of one pair
    loss: float  # the smallest loss that is looked for
    gain: float  # and the smallest gain
    fewest_pairs: int = 1


class ControlPlan(Record):
    """What the next night's plan needs to know of one series."""

    night: date  # of its latest value
    machine: dict[str, str] = {}  # that night's fingerprint fields: the control moves on if one changes
    control: str | None = None  # None if it is to move on
    is_unsettled: bool = False  # its latest pairs look changed, and only this control can prove it
    was_paired: bool = True  # on any night so far
    candidates: tuple[str, ...] = ()  # for a new control: last night's build, then those before it
    unusable: tuple[str, ...] = ()
    needed: tuple[str, ...] = ()  # the builds that later experiments will want
    expectation: Expectation


class Control(Record):
    """An earlier build, to be built from `revision`, or else run from its kept copy."""

    build: str
    revision: Revision | None = None
    expectations: tuple[tuple[Point, Expectation], ...] = ()
    unless_as_at: str | None = None  # last night's build, if the same programs tonight would need no control
