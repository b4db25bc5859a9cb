"""How one process of a memory suite went, whether it was forked or a user's command."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpubench_ops.records import Measurement, Point, Status


@dataclass(frozen=True)
class MeasuredProcess:
    """One process. `mib` is its peak: VRAM by the driver's count, or host memory with no GPU."""

    index: int
    status: Status
    reason: str  # why it failed, or why it has no `mib`
    mib: float | None = None
    report: Mapping[str, Any] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.status is Status.OK


def repeated(run: Callable[[], MeasuredProcess], repeats: int) -> list[MeasuredProcess]:
    """Runs a process `repeats` times, or until it fails."""
    outcomes = [run()]
    while outcomes[-1].ok and len(outcomes) < repeats:
        outcomes.append(run())
    return outcomes


def measurement_of(
    point: Point,
    outcomes: Sequence[MeasuredProcess],
    values: Sequence[float | list[float] | None],
    unknown: str,
) -> Measurement:
    """Returns a point's measurement from these processes, or the first of their failures.

    `values` has each process's figure or samples. `unknown` is the reason to give if none has any.
    """
    runs = [outcome.index for outcome in outcomes]
    if failure := next((outcome for outcome in outcomes if not outcome.ok), None):
        return point.failed(failure.status, failure.reason, runs=runs)
    samples = [value if isinstance(value, list) else [value] for value in values if value is not None]
    return point.measured(samples, runs=runs) if samples else point.unknown(unknown, runs=runs)


def marked(measurement: Measurement, *marks: str) -> Measurement:
    return measurement.replace(marks=(*measurement.marks, *marks))
