"""Checks operations against the CPU, with test-backend-ops' own limits."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

from gpubench_ops.records import Measurement, Point, Status
from gpubench_ops.suites.ops.cases import ModelCases
from gpubench_ops.suites.ops.program import BackendOps, Missing
from gpubench_ops.suites.ops.rows import op_of

_NAMED = 3  # wrong cases, in a reason


def check_operation(program: BackendOps, op: str) -> "partial[Measurement]":
    """Runs test-backend-ops' own checks of an operation. Returns what gives a point their outcome.

    Inputs are random, so a case near its limit fails now and then. Only one that fails twice is wrong.
    """
    wrong: dict[str, str] | None = None
    while wrong is None or wrong:
        done, rows = program.run("test", ["-o", op], f"check {op}")
        if not done.ok:
            return partial(Point.failed, status=done.run.status, reason=done.reason, runs=[done.index])
        if not (count := sum(row.supported for row in rows)):
            reason = f"test-backend-ops has no check of {op} that {program.device} supports"
            return partial(Point.unknown, reason=reason, runs=[done.index])
        now = {row.name: row.complaints[0] for row in rows if row.complaints}
        if twice := [f"{name}: {why}" for name, why in now.items() if name in (wrong or ())]:
            reason = f"{len(twice)} of {count} cases differ from the CPU: {'; '.join(twice[:_NAMED])}"
            return partial(Point.failed, status=Status.WRONG_OUTPUT, reason=reason, runs=[done.index])
        wrong = now if wrong is None else {}
    return partial(Point.measured, samples=[[count]], runs=[done.index])


def check_shapes(program: BackendOps, cases: ModelCases, points: Sequence[Point]) -> Iterator[Measurement]:
    """Checks a model's operations. One that random inputs overflow gets its operation's own checks instead."""
    outcomes = program.each("test", [point.test for point in points], cases.select, "check")
    doubtful = [
        name
        for name, (row, _) in outcomes.items()
        if not isinstance(row, Missing) and row.complaints and not row.overflowed
    ]
    outcomes |= program.each("test", doubtful, cases.select, "check again")
    own_checks = cache(partial(check_operation, program))
    for point in points:
        row, run = outcomes[point.test]
        if isinstance(row, Missing):
            yield point.failed(
                row.status if row.status.is_failure else Status.NO_RESULT, row.reason, runs=[run]
            )
        elif not row.supported:
            yield point.unknown(f"{program.device} or the CPU does not support it", runs=[run])
        elif row.overflowed:
            yield own_checks(op_of(point.test))(point)
        elif row.complaints:
            yield point.failed(
                Status.WRONG_OUTPUT, f"it differs from the CPU: {row.complaints[0]}", runs=[run]
            )
        else:
            yield point.measured([[1]], runs=[run])
