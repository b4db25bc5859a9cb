"""What follows once a suite's result is in the warehouse. A module in here sets `FOLLOW_UP`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gpubench_ops.discovery import suite_modules
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult


@dataclass(frozen=True)
class FollowUp:
    """`step` gets the result and its folder. A crash makes it run again, so it must be safe to repeat.

    `report` gives the suite's part of the night's Markdown report, and may write figures into the folder.
    It gets no warehouse in a run with `--out`.
    """

    suite: str
    step: Callable[[Warehouse, StoredResult, Path], None] | None = None
    report: Callable[[Sequence[StoredResult], Warehouse | None, Path], str] | None = None


@cache
def all_follow_ups() -> dict[str, FollowUp]:
    return {module.FOLLOW_UP.suite: module.FOLLOW_UP for module in suite_modules("follow_up").values()}
