"""The suites. A module or package in here registers one by setting `SUITE`."""

from functools import cache
from typing import TYPE_CHECKING, Any

from gpubench_ops.discovery import modules_of

if TYPE_CHECKING:
    from gpubench_ops.suites.suite import Suite


@cache
def all_suites() -> "dict[str, Suite[Any]]":
    suites = [module.SUITE for module in modules_of(__name__) if hasattr(module, "SUITE")]
    return {suite.name: suite for suite in suites}
