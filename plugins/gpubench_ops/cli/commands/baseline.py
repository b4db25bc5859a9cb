"""`gpubench baseline`: measures the present driver thoroughly, before an upgrade."""

import argparse

from gpubench_ops.cli.backfill_options import add_backfill_options, choice_of, nights_of
from gpubench_ops.cli.command import CANNOT_TELL, FINE, FOUND_A_PROBLEM, Context, Subcommand
from gpubench_ops.cli.commands.run import summary_document


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backfill_options(parser, "3")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.experiments.backfill.standalone import measure_baseline

    nights = nights_of(arguments)
    summary = measure_baseline(context.config, context.host, context.warehouse, choice_of(arguments), nights)
    context.show(summary_document(summary), f"{summary.report.read_text()}\nReport: {summary.report}")
    return FOUND_A_PROBLEM if summary.red else CANNOT_TELL if summary.incomplete else FINE


COMMAND = Subcommand(
    "baseline", "measure the present driver thoroughly, before an upgrade", _add_arguments, _run
)
