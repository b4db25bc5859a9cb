"""What two sides ran for the tests of single operations."""

import math
from collections.abc import Sequence

from gpubench_ops.records import Result, Status
from gpubench_ops.records.kernels import KernelFacts

_TESTS_SHOWN = 8


def kernels_replaced(pairs: Sequence[tuple[Result, Result]]) -> list[str]:
    """Returns a line for each test that ran other kernels or went wrong, those that lost most first."""
    lines: dict[str, tuple[float, str]] = {}
    for old, new in pairs:
        before, now = KernelFacts.of(old), KernelFacts.of(new)
        values = {one.test: one.value for one in old.measurements}
        for one in (one for one in new.measurements if one.test in now.kernel_names):
            if one.status is Status.WRONG_OUTPUT or now.differs_from(before, one.test):
                loss = (one.value or math.inf) / (values.get(one.test) or one.value or 1)
                lines.setdefault(one.test, (loss, "; ".join(now.since(before, one.test))))
    ranked = sorted(lines, key=lambda test: -lines[test][0])
    more = len(ranked) - _TESTS_SHOWN
    return [f"{test}: {lines[test][1]}" for test in ranked[:_TESTS_SHOWN]] + [f"and {more} more"] * (more > 0)
