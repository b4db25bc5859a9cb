"""The points that a job plans, and what was measured at them."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from gpubench_ops.records.base import Record, Scalar
from gpubench_ops.records.status import Status
from gpubench_ops.records.units import conversion_factor

Direction = Literal["higher", "lower"]


def params_label(params: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(params.items()))


def point_label(test: str, params: Mapping[str, object]) -> str:
    return f"{test} {params_label(params)}" if params else test


# A measurement has both marks if it is outside a budget that the user set.
BUDGET_MISSED = frozenset({"over_budget", "budget_configured"})


class _Described(Record):
    """What a number is of."""

    test: str
    metric: str
    unit: str
    better: Direction
    params: dict[str, Scalar] = {}
    watched: bool = True  # false for a number that is kept, but never alerts


class Measurement(_Described):
    """One point's outcome. Without a value it has a reason, and its status says whether that is a failure."""

    value: float | None
    status: Status = Status.OK
    reason: str | None = None
    samples: tuple[tuple[float, ...], ...] = ()  # one tuple per process
    marks: tuple[str, ...] = ()  # such as "unstable" and "throttled"
    runs: tuple[int, ...] = ()  # positions in Result.runs

    @property
    def is_failure(self) -> bool:
        """Whether it failed unexpectedly. A sweep that looks for the limit expects to run out of memory."""
        return self.status.is_failure and "expected" not in self.marks

    @property
    def misses_a_budget(self) -> bool:
        """A default budget asserts nothing."""
        return BUDGET_MISSED.issubset(self.marks)

    @property
    def point(self) -> "Point":
        return Point(**{name: getattr(self, name) for name in Point.model_fields})

    @property
    def non_finite(self) -> float | None:
        """The first NaN or infinity among the value and its samples."""
        return _first_non_finite([(self.value or 0,), *self.samples])

    def in_unit(self, unit: str) -> "Measurement | None":
        """Returns it with its value and samples converted, or None if its unit does not convert to that one."""
        if unit == self.unit:
            return self
        if (factor := conversion_factor(self.unit, unit)) is None:
            return None
        times, over = factor.as_integer_ratio()
        return self.replace(
            unit=unit,
            value=self.value and self.value * times / over,
            samples=[[sample * times / over for sample in process] for process in self.samples],
        )


def _first_non_finite(groups: Iterable[Sequence[float]]) -> float | None:
    return next((number for group in groups for number in group if not math.isfinite(number)), None)


class Point(_Described):
    """One number that a job sets out to measure."""

    def __eq__(self, other: object) -> bool:
        """Compares what is measured. A point stays the same one when its direction or `watched` changes."""
        return isinstance(other, Point) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return self.test, self.metric, self.unit, frozenset(self.params.items())

    @property
    def label(self) -> str:
        return point_label(self.test, self.params).strip()

    def measured(
        self, samples: Iterable[Sequence[float]], *, marks: Iterable[str] = (), runs: Iterable[int] = ()
    ) -> Measurement:
        """Returns the median of the processes' medians, or a sample that is not finite, which a median would hide."""
        kept = tuple(tuple(process) for process in samples)
        value = _first_non_finite(kept) or statistics.median(map(statistics.median, kept))
        return Measurement(**dict(self), value=value, samples=kept, marks=tuple(marks), runs=tuple(runs))

    def failed(
        self, status: Status, reason: str, *, marks: Iterable[str] = (), runs: Iterable[int] = ()
    ) -> Measurement:
        return Measurement(
            **dict(self), value=None, status=status, reason=reason, marks=tuple(marks), runs=tuple(runs)
        )

    def unknown(self, reason: str, *, runs: Iterable[int] = ()) -> Measurement:
        """Returns a measurement with no value and no failure, for a number that this machine cannot give."""
        return self.failed(Status.OK, reason, runs=runs)
