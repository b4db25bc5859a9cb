"""The points that a job plans, and what was measured at them."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Literal

from gpubench_ops.records.base import Record, Scalar
from gpubench_ops.records.status import Status

Direction = Literal["higher", "lower"]


class Measurement(Record):
    """One point's outcome. Without a value it has a reason, and its status says whether that is a failure."""

    test: str
    metric: str
    unit: str
    better: Direction
    params: dict[str, Scalar] = {}
    watched: bool = True  # false for a number that is kept, but never alerts
    value: float | None
    status: Status = Status.OK
    reason: str | None = None
    samples: tuple[tuple[float, ...], ...] = ()  # one tuple per process
    marks: tuple[str, ...] = ()  # such as "unstable" and "throttled"
    runs: tuple[int, ...] = ()  # positions in Result.runs

    @property
    def is_failure(self) -> bool:
        """A sweep that looks for the limit marks its out-of-memory as expected."""
        return self.status.is_failure and "expected" not in self.marks

    @property
    def point(self) -> "Point":
        return Point(**{name: getattr(self, name) for name in Point.model_fields})


class Point(Record):
    """One number that a job sets out to measure."""

    test: str
    metric: str
    unit: str
    better: Direction
    params: dict[str, Scalar] = {}
    watched: bool = True  # false for a number that is kept, but never alerts

    def __hash__(self) -> int:
        return hash((self.test, self.metric, frozenset(self.params.items())))

    @property
    def label(self) -> str:
        return " ".join([self.test, *(f"{name}={value}" for name, value in sorted(self.params.items()))])

    def measured(
        self, samples: Iterable[Sequence[float]], *, marks: Iterable[str] = (), runs: Iterable[int] = ()
    ) -> Measurement:
        """The median over processes of each process's median."""
        kept = tuple(tuple(process) for process in samples)
        value = statistics.median(statistics.median(process) for process in kept)
        return Measurement(**dict(self), value=value, samples=kept, marks=tuple(marks), runs=tuple(runs))

    def failed(
        self, status: Status, reason: str, *, marks: Iterable[str] = (), runs: Iterable[int] = ()
    ) -> Measurement:
        return Measurement(
            **dict(self), value=None, status=status, reason=reason, marks=tuple(marks), runs=tuple(runs)
        )

    def unknown(self, reason: str, *, runs: Iterable[int] = ()) -> Measurement:
        """Nothing went wrong, but this machine cannot give the number."""
        return self.failed(Status.OK, reason, runs=runs)
