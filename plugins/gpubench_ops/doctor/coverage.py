"""Checks that the nights are long enough for a host's cases."""

from contextlib import closing
from datetime import timedelta

from gpubench_ops.config import Config
from gpubench_ops.doctor.check import Check, fine, warning
from gpubench_ops.errors import InputError, TemporaryError
from gpubench_ops.night.planning import plan_night
from gpubench_ops.records import utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.connection import WarehouseUnusable

_LONGEST_TURN = 7  # nights; a round number


def check_coverage(config: Config, host: str, cases: int) -> Check:
    tomorrow = utc_now() + timedelta(days=1)
    try:
        with closing(open_warehouse(config)) as warehouse:
            turn = plan_night(config, host, warehouse, as_of=tomorrow, resolve=False).turn
    except (WarehouseUnusable, TemporaryError, InputError):  # the warehouse has a check of its own
        turn = plan_night(config, host, None, as_of=tomorrow, resolve=False).turn
    finding = " ".join([f"{cases} jobs" + "." * bool(turn.in_words), *turn.in_words])
    if turn.uncovered or turn.nights is None or turn.nights > _LONGEST_TURN:
        fix = "narrow the suites' `models` or `environments`, pin fewer, or raise `window_hours`"
        return warning("night", finding, ". ".join([fix, *turn.advice]))
    return fine("night", finding)
