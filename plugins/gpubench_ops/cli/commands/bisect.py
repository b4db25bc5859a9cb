"""`gpubench bisect`: finds the commit behind an alert, or between two commits."""

import argparse
from typing import TYPE_CHECKING

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Command, Context
from gpubench_ops.cli.narrowing import add_narrowing, narrowing_of
from gpubench_ops.errors import InputError

if TYPE_CHECKING:
    from gpubench_ops.records.bisection import Bisection


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "alert", nargs="?", type=int, metavar="ALERT", help="go on with this alert's search now"
    )
    parser.add_argument(
        "--good", metavar="REF", help="instead of an alert: a commit, tag or branch that is fast"
    )
    parser.add_argument("--bad", metavar="REF", help="and a later one that is slow")
    add_narrowing(parser)


def _of_alert(alert_id: int, context: Context) -> "Bisection":
    from gpubench_ops.alerts.triage import find_alert
    from gpubench_ops.alerts.view import read_bisection
    from gpubench_ops.experiments.comparing import by_hand
    from gpubench_ops.experiments.explaining import explain, members_to_explain
    from gpubench_ops.records import Purpose

    with context.warehouse.reading() as session:
        alert = find_alert(session, alert_id)
        bisection = read_bisection(session, alert.bisection_id)
        members = [member for member in members_to_explain(session, alert) if member.host == context.host]
    if bisection and bisection.done:
        return bisection
    if not members:
        raise InputError(
            f"alert {alert_id} has no series on this host whose old build can be run; try --good and --bad"
        )
    with by_hand(context.config, context.warehouse, context.host, Purpose.BISECTION) as experimenter:
        return explain(experimenter, context.warehouse, alert_id, members[0].id)


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.alerts.wording import bisection_line
    from gpubench_ops.experiments.comparing import bisect_between

    ends = (arguments.good, arguments.bad)
    if any(ends) if arguments.alert is not None else not all(ends):
        raise InputError("give an alert's id, or both --good and --bad")
    if arguments.alert is not None:
        bisection = _of_alert(arguments.alert, context)
    else:
        bisection = bisect_between(
            context.config, context.warehouse, context.host, *ends, narrowing_of(arguments)
        )
    culprit = bisection.culprit
    document = {"culprit": culprit and culprit.commit, **bisection.model_dump(mode="json")}
    context.show(document, f"{'Found' if culprit else 'Not narrowed to one:'} {bisection_line(bisection)}")
    return FINE if culprit else FOUND_A_PROBLEM


COMMAND = Command("bisect", "find the commit at fault", _add_arguments, _run)
