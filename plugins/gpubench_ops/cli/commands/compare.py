"""`gpubench compare A B`: B against A."""

import argparse

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Command, Context
from gpubench_ops.cli.llama_options import has_llama_options, with_llama_options
from gpubench_ops.cli.narrowing import add_narrowing, narrowing_of
from gpubench_ops.errors import InputError


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="A", help="a date, an environment, a driver or a build")
    parser.add_argument("new", metavar="B", help="another of the same kind")
    parser.add_argument("--measure", action="store_true", help="run two builds or environments now, in pairs")
    add_narrowing(parser)


def _measure_environments(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.experiments.comparing import compare_environments
    from gpubench_ops.experiments.driver_verdicts import report_path

    if arguments.env or arguments.test:
        raise InputError("two environments are measured on all their tests: narrow them with --model alone")
    place = (context.config, context.host, context.warehouse)
    verdict = compare_environments(*place, arguments.old, arguments.new, models=arguments.model or ())
    context.show(verdict.model_dump(mode="json"), report_path(verdict).read_text())
    return FOUND_A_PROBLEM if verdict.is_worse or verdict.comparisons[0].is_empty else FINE


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.records.change import fails_a_gate
    from gpubench_ops.reports.comparison import comparison_markdown
    from gpubench_ops.warehouse.comparison import compare_stored

    sides, narrowing = (arguments.old, arguments.new), narrowing_of(arguments)
    if arguments.measure:
        context.config = with_llama_options(context.config, arguments)
    elif has_llama_options(arguments):
        raise InputError("flags, presets, sizes and repeats choose what to measure, so they need --measure")
    if arguments.measure and set(sides) <= {e.label for e in context.config.environments(context.host)}:
        return _measure_environments(arguments, context)
    if arguments.measure:
        from gpubench_ops.experiments.comparing import compare_builds

        comparison = compare_builds(context.config, context.warehouse, context.host, *sides, narrowing)
    else:
        with context.warehouse.reading() as session:
            comparison = compare_stored(
                session, *sides, metric_of=context.alert_settings.metric, narrowing=narrowing
            )
    context.show(comparison.model_dump(mode="json"), comparison_markdown(comparison))
    return FOUND_A_PROBLEM if fails_a_gate(comparison.series) else FINE


COMMAND = Command("compare", "compare two dates, environments, drivers or builds", _add_arguments, _run)
