"""`gpubench check`: analyses what is new and lists the open alerts."""

import argparse

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Context, Subcommand, refuse_unused

FAILING_KINDS = ("regression", "failure", "budget")


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--confirm", action="store_true", help="also measure again, bisect and deliver, now")
    parser.add_argument("--host", help="with --confirm, which of the config's hosts this machine is")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.alerts.budgets import first_misses
    from gpubench_ops.alerts.detection import analyse
    from gpubench_ops.alerts.listing import list_alerts
    from gpubench_ops.night.spool import load_spool

    if not arguments.confirm:
        refuse_unused(arguments, ["host"], "needs --confirm: without it, every host is analysed")
    load_spool(context.warehouse)
    if arguments.confirm:
        from gpubench_ops.experiments.investigation import follow_up_night

        follow_up_night(context.config, context.warehouse, context.host, within_window=False)
    else:
        analyse(context.warehouse, context.alert_settings)
    with context.warehouse.reading() as session:
        listing = list_alerts(session)
        missed = first_misses(session, context.alert_settings.budgets)
    context.show(
        listing.model_dump(mode="json") | {"missed_budgets": missed}, "\n".join([listing.text(), *missed])
    )
    return FOUND_A_PROBLEM if missed or listing.has_open(*FAILING_KINDS) else FINE


COMMAND = Subcommand(
    "check",
    "analyse what is new; exit 1 on an open regression, failure or missed budget",
    _add_arguments,
    _run,
)
