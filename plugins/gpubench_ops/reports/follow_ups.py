"""The suites' `storing.py` steps, as the spool calls them."""

from types import SimpleNamespace

from gpubench_ops.discovery import suite_modules


def all_follow_ups() -> dict[str, SimpleNamespace]:
    return {suite: SimpleNamespace(step=module.store) for suite, module in suite_modules("storing").items()}
