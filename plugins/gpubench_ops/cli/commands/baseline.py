"""`gpubench baseline`: measures the present driver thoroughly, before an upgrade."""

import argparse

from gpubench_ops.cli.command import CANNOT_TELL, FINE, FOUND_A_PROBLEM, Command, Context
from gpubench_ops.cli.commands.run import summary_document
from gpubench_ops.errors import InputError

_MOST_NIGHTS = 90


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: those in the config")
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="PATTERN",
        help="these models instead of the pinned ones",
    )
    parser.add_argument(
        "--env", action="append", default=[], metavar="PATTERN", help="only these environments"
    )
    parser.add_argument(
        "--nights", type=int, default=3, metavar="N", help="measure the last N nights' commits (default: 3)"
    )
    parser.add_argument("--host", help="which of the config's hosts this machine is")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.experiments.backfill.baseline import measure_baseline
    from gpubench_ops.experiments.choice import Choice

    if not 1 <= arguments.nights <= _MOST_NIGHTS:
        raise InputError(f"--nights must be from 1 to {_MOST_NIGHTS}, not {arguments.nights}")
    choice = Choice(suites=arguments.suites, models=arguments.model, environments=arguments.env)
    summary = measure_baseline(context.config, context.host, context.warehouse, choice, arguments.nights)
    context.show(summary_document(summary), f"{summary.report.read_text()}\nReport: {summary.report}")
    return FOUND_A_PROBLEM if summary.red else CANNOT_TELL if summary.incomplete else FINE


COMMAND = Command(
    "baseline", "measure the present driver thoroughly, before an upgrade", _add_arguments, _run
)
