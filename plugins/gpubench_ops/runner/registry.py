"""Finds the suites. Each is a folder of `gpubench_ops/suites/` whose `suite.py` sets `SUITE`."""

from functools import cache
from typing import TYPE_CHECKING, Any

from gpubench_ops.discovery import suite_modules

if TYPE_CHECKING:
    from gpubench_ops.runner.suite import Suite


@cache
def all_suites() -> "dict[str, Suite[Any]]":
    return {name: module.SUITE for name, module in suite_modules("suite").items()}
