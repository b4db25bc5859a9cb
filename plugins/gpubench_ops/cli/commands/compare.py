"""`gpubench compare A B`: B against A."""

import argparse

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Command, Context
from gpubench_ops.cli.narrowing import add_narrowing, narrowing_of
from gpubench_ops.errors import InputError


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="A", help="a date, an environment, a driver or a build")
    parser.add_argument("new", metavar="B", help="another of the same kind")
    parser.add_argument("--measure", action="store_true", help="run two builds or environments now, in pairs")
    add_narrowing(parser)


def _measure_environments(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.experiments.backfill.findings import report_path
    from gpubench_ops.experiments.backfill.in_pairs import compare_environments

    if arguments.env or arguments.test:
        raise InputError("two environments are measured on all their tests: narrow them with --model alone")
    place = (context.config, context.host, context.warehouse)
    verdict = compare_environments(*place, arguments.old, arguments.new, models=arguments.model or ())
    context.show(verdict.model_dump(mode="json"), report_path(verdict).read_text())
    (comparison,) = verdict.comparisons
    worse = comparison.new_failures or any(change.outcome == "worse" for change in comparison.changes)
    return FOUND_A_PROBLEM if worse else FINE


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.alerts.wording import size
    from gpubench_ops.records import Purpose
    from gpubench_ops.reports.markdown import number, table, text
    from gpubench_ops.warehouse.comparison import compare_stored

    sides, narrowing = (arguments.old, arguments.new), narrowing_of(arguments)
    if arguments.measure and set(sides) <= {e.label for e in context.config.environments(context.host)}:
        return _measure_environments(arguments, context)
    if arguments.measure:
        from gpubench_ops.experiments.comparing_builds import compare_builds
        from gpubench_ops.night.host_session import host_taken
        from gpubench_ops.night.spool import spool_folder

        with host_taken(context.config, context.host, Purpose.MANUAL, spool_folder()):
            comparison = compare_builds(context.config, context.warehouse, context.host, *sides, narrowing)
    else:
        with context.warehouse.reading() as session:
            comparison = compare_stored(
                session, *sides, min_change=context.alert_settings.min_change, narrowing=narrowing
            )
    rows = [
        [
            s.environment,
            s.model,
            s.test,
            s.metric,
            number(s.old),
            number(s.new),
            size(s.change_pct, s.low_pct, s.high_pct),
            s.outcome,
        ]
        for s in comparison.series
    ]
    heading = text(
        f"{comparison.by.capitalize()} {comparison.new} against {comparison.old}, from {comparison.evidence}."
    )
    header = ["environment", "model", "test", "metric", "A", "B", "change", "B is"]
    context.show(comparison.model_dump(mode="json"), f"{heading}\n\n{table(header, rows)}")
    return FOUND_A_PROBLEM if any(series.outcome == "worse" for series in comparison.series) else FINE


COMMAND = Command("compare", "compare two dates, environments, drivers or builds", _add_arguments, _run)
