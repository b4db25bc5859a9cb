"""`gpubench backfill`: may I roll out the driver, kernel or firmware that this machine has now?"""

import argparse

from gpubench_ops.cli.backfill_options import add_backfill_options, choice_of, nights_of
from gpubench_ops.cli.command import Context, Subcommand
from gpubench_ops.cli.gate import EXIT_CODES, add_tolerance


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backfill_options(parser, "the baseline's nights, or 3")
    add_tolerance(parser)
    parser.add_argument("--again", action="store_true", help="also measure what has been measured already")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.experiments.backfill.standalone import run_backfill
    from gpubench_ops.experiments.driver_verdicts import report_path
    from gpubench_ops.reports.driver_verdict import driver_verdict_markdown

    nights = nights_of(arguments)
    verdict = run_backfill(
        context.config,
        context.host,
        context.warehouse,
        choice_of(arguments),
        nights,
        tolerance_pct=arguments.tolerance,
        again=arguments.again,
    )
    context.show(
        verdict.model_dump(mode="json"), f"{driver_verdict_markdown(verdict)}\nReport: {report_path(verdict)}"
    )
    return EXIT_CODES[verdict.gate.result]


COMMAND = Subcommand(
    "backfill", "judge a new driver, kernel or firmware, after an upgrade", _add_arguments, _run
)
