"""`gpubench bisect`: finds the commit behind an alert, or between two commits."""

import argparse
from typing import TYPE_CHECKING

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Context, Subcommand, refuse_unused
from gpubench_ops.cli.llama_options import LLAMA_OPTIONS, overrides_of, with_llama_options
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
    from gpubench_ops.alerts.detection import analyse
    from gpubench_ops.alerts.triage import find_alert
    from gpubench_ops.alerts.view import bisection_of
    from gpubench_ops.experiments.comparing import by_hand
    from gpubench_ops.experiments.investigator import Investigator

    def as_it_stands() -> "tuple[Bisection | None, list[tuple[str, int]]]":
        with context.warehouse.reading() as session:
            alert = find_alert(session, alert_id)
            own = [(m.gpu, m.series_id) for m in alert.members if m.series_id and m.host == context.host]
            return bisection_of(alert), own

    analyse(context.warehouse, context.alert_settings)
    bisection, series = as_it_stands()
    if series and not (bisection and bisection.done):
        with by_hand(context.config, context.warehouse, context.host) as experimenter:
            for gpu in {gpu for gpu, _ in series}:
                Investigator(
                    experimenter, context.warehouse, context.host, gpu, [id_ for _, id_ in series]
                ).run()
        bisection, _ = as_it_stands()
    if bisection is None:
        raise InputError(
            f"alert {alert_id} has no series on this host that two builds are shown to differ on; try --good and --bad"
        )
    return bisection


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.alerts.wording import bisection_line
    from gpubench_ops.experiments.comparing import bisect_between

    ends = (arguments.good, arguments.bad)
    if any(ends) if arguments.alert is not None else not all(ends):
        raise InputError("give an alert's id, or both --good and --bad")
    if arguments.alert is not None:
        why = "needs --good and --bad: an alert's search measures the alert's own series"
        refuse_unused(arguments, ("env", "model", "test", *LLAMA_OPTIONS), why)
        found = [_of_alert(arguments.alert, context)]
    else:
        found = bisect_between(
            with_llama_options(context.config, arguments),
            context.warehouse,
            context.host,
            *ends,
            narrowing_of(arguments),
            overrides_of(arguments, context.config),
        )
    culprits = [one.culprit.commit for one in found if one.culprit]
    document = {"culprits": culprits, "searches": [one.model_dump(mode="json") for one in found]}
    lines = [f"{'Found' if one.culprit else 'Not narrowed to one:'} {bisection_line(one)}" for one in found]
    context.show(document, "\n".join(lines))
    return FINE if culprits else FOUND_A_PROBLEM


COMMAND = Subcommand("bisect", "find the commit at fault", _add_arguments, _run)
