"""`gpubench run`: one night without Airflow, or a manual run."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpubench_ops.cli.bundle_option import add_bundle_option
from gpubench_ops.cli.command import CANNOT_TELL, FINE, FOUND_A_PROBLEM, Context, Subcommand
from gpubench_ops.cli.commands.check import FAILING_KINDS
from gpubench_ops.cli.llama_options import (
    add_llama_options,
    has_llama_options,
    overrides_of,
    with_llama_options,
)

if TYPE_CHECKING:
    from gpubench_ops.night.summary import Summary


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: those in the config")
    parser.add_argument(
        "--model", action="append", default=[], help="a GGUF file, a folder or a name pattern"
    )
    parser.add_argument(
        "--env", action="append", default=[], metavar="PATTERN", help="only these environments"
    )
    llama = parser.add_mutually_exclusive_group()
    llama.add_argument("--ref", help="build this branch, tag, commit or pr/NUMBER")
    llama.add_argument(
        "--bin-dir", type=Path, metavar="DIR", help="use the llama.cpp programs in this folder"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write results and report here, with no warehouse"
    )
    add_bundle_option(parser)
    add_llama_options(parser)
    parser.add_argument("--host", help="which of the config's hosts this machine is")


def summary_document(summary: "Summary") -> dict[str, object]:
    results = [
        stored.result.model_dump(
            mode="json", include={"id", "status", "detail", "measurements", "fingerprint"}
        )
        | {
            "job": stored.result.job.label,
            "flags": stored.result.job.flags,
            "quarantined": stored.quarantined,
        }
        for stored in summary.results
    ]
    return {
        "night": summary.plan.night,
        "results": results,
        "missing": [job.label for job in summary.missing],
        "deferred": [deferral.job.label for deferral in summary.plan.deferred],
        "report": summary.report,
        "missed_budgets": summary.budgets.missed,
        "unchecked_budgets": summary.budgets.unchecked,
    }


def _exit_code(summary: "Summary") -> int:
    if summary.red or summary.budgets.missed:
        return FOUND_A_PROBLEM
    return CANNOT_TELL if summary.incomplete or summary.budgets.unchecked else FINE


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.experiments import standalone as night
    from gpubench_ops.experiments.bundling import bundle_of_run, write_bundle
    from gpubench_ops.night.manual import ManualRequest, bare_config

    request = ManualRequest(
        arguments.suites, arguments.model, arguments.env, arguments.ref, arguments.bin_dir
    )
    if request.bin_dir and not context.optional_config:
        context.config = bare_config()
    if request.is_manual or arguments.out or arguments.bundle or has_llama_options(arguments):
        request = replace(request, overrides=overrides_of(arguments, context.config))
        context.config = with_llama_options(context.config, arguments)
        summary = night.run_request(context.config, context.host, request, out=arguments.out)
        context.show(summary_document(summary), f"{summary.report.read_text()}\nReport: {summary.report}")
        if arguments.bundle:
            write_bundle(arguments.bundle, bundle_of_run(summary.results))
        return _exit_code(summary)
    return _after_the_night(night.run_night(context.config, context.host, request.suites), context)


def _after_the_night(summary: "Summary", context: Context) -> int:
    from gpubench_ops.alerts.listing import list_alerts
    from gpubench_ops.experiments.investigation import follow_up_night
    from gpubench_ops.night.report_head import head_of
    from gpubench_ops.night.spool import spool_problems

    follow_up_night(context.config, context.warehouse, context.host)
    with context.warehouse.reading() as session:
        listing = list_alerts(session)
    text = "\n\n".join([head_of(summary.report), *listing.undelivered, f"Report: {summary.report}"])
    context.show(summary_document(summary) | listing.model_dump(mode="json"), text)
    return FOUND_A_PROBLEM if spool_problems() or listing.has_open(*FAILING_KINDS) else _exit_code(summary)


COMMAND = Subcommand("run", "run a night without Airflow, or measure what you name", _add_arguments, _run)
