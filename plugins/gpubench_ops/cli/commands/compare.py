"""`gpubench compare A B`: B against A."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gpubench_ops.cli.bundle_option import add_bundle_option
from gpubench_ops.cli.command import Context, Subcommand, refuse_unused
from gpubench_ops.cli.gate import EXIT_CODES, add_tolerance
from gpubench_ops.cli.llama_options import LLAMA_OPTIONS, overrides_of, with_llama_options
from gpubench_ops.cli.narrowing import add_narrowing, narrowing_of
from gpubench_ops.errors import InputError

if TYPE_CHECKING:
    from gpubench_ops.records.change import Comparison

_ONLY_TO_MEASURE = ("suites", "precision", "max_pairs", "exact", "backend", "host", "bundle", *LLAMA_OPTIONS)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old",
        metavar="A",
        help="a date, an environment, a driver, a build, FIELD=VALUE as in host=n3 or kernel=6.17,"
        " a site's results.csv, a bundle or a contributor;"
        " with --measure an environment, a git revision, a working tree, a folder of programs,"
        " or a container such as podman:IMAGE or toolbox:NAME",
    )
    parser.add_argument("new", metavar="B", help="another of the same kind")
    parser.add_argument("--measure", action="store_true", help="run both now, in pairs")
    add_tolerance(parser)
    add_narrowing(parser)
    parser.add_argument(
        "--suite", dest="suites", action="append", default=[], metavar="NAME", help="only this suite"
    )
    parser.add_argument(
        "--precision",
        type=float,
        metavar="POINTS",
        help="measure until each change is known this well (default: 2, and less well for noisy metrics)",
    )
    parser.add_argument(
        "--max-pairs", type=int, metavar="N", help="but no more than so many pairs (default: 30)"
    )
    parser.add_argument(
        "--exact", action="store_true", help="compare with A itself, and not with the merge base"
    )
    parser.add_argument("--backend", help="that of a side which is not in the config, if it cannot be seen")
    add_bundle_option(parser)


def _measure(arguments: argparse.Namespace, context: Context) -> "Comparison":
    from pydantic import ValidationError

    from gpubench_ops.config.schema import EnvironmentConfig
    from gpubench_ops.experiments.choice import runs_llama
    from gpubench_ops.experiments.comparing import compare_builds, judge_environments
    from gpubench_ops.experiments.deciding import Effort
    from gpubench_ops.experiments.questions import Question
    from gpubench_ops.experiments.sides import Side, parse_side
    from gpubench_ops.night.manual import bare_config
    from gpubench_ops.reports.answer import answer_markdown
    from gpubench_ops.warehouse.sides import split_field

    for field, _ in map(split_field, (arguments.old, arguments.new)):
        if field:
            raise InputError(f"{field}= chooses stored results, so it does not go with --measure")
    given = {"max_pairs": arguments.max_pairs, "precision_pct": arguments.precision}
    effort = Effort(tolerance_pct=arguments.tolerance)._replace(
        **{k: v for k, v in given.items() if v is not None}
    )
    if not (effort.max_pairs >= 1 and (effort.precision_pct is None or effort.precision_pct > 0)):
        raise InputError("--max-pairs and --precision must be above 0")
    try:
        EnvironmentConfig(backend=arguments.backend or "cpu")
    except ValidationError as error:
        raise InputError(f"--backend: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    configured = context.optional_config is not None
    context.config = context.optional_config or bare_config()
    overrides = overrides_of(arguments, context.config)
    labels = {e.label for e in context.config.environments(context.host) if configured}
    old, new = (Side(name) if name in labels else parse_side(name) for name in (arguments.old, arguments.new))
    suites = arguments.suites
    if (old.container or new.container) and not (suites or arguments.model or runs_llama(context.config)):
        suites = list(context.config.suites)  # and not those that check a llama.cpp image
    narrowed = (arguments.env or (), arguments.model or (), suites, arguments.test or ())
    question = Question(old, new, *narrowed, arguments.backend, arguments.exact, overrides=overrides)
    if old.name in labels or not old.is_revision:
        refuse_unused(arguments, ["exact"], f"is for a git revision, which {old.name} is not")
    config = with_llama_options(context.config, arguments, question.implied_suites)
    place = (config, context.warehouse, context.host)
    is_place = [side.name in labels or bool(side.programs) for side in (old, new)]
    if question.has_container or (all(is_place) and not (old.programs and new.programs)):
        if arguments.env:
            raise InputError("the two sides are the environments, so there is none for --env to choose")
        answer = judge_environments(*place, question, effort)
    else:
        answer = compare_builds(*place, question, effort, configured=configured)
    context.show(answer.model_dump(mode="json"), answer_markdown(answer))
    if arguments.bundle:
        _write_bundle(arguments.bundle, answer, context)
    return answer


def _write_bundle(path: Path, comparison: "Comparison", context: Context) -> None:
    from gpubench_ops.experiments.bundling import bundle_of_comparison, write_bundle
    from gpubench_ops.warehouse.results import read_results
    from gpubench_ops.warehouse.tables.results import ResultRow

    with context.warehouse.reading() as session:
        stored = read_results(session, ResultRow.id.in_(comparison.result_ids))
    write_bundle(path, bundle_of_comparison(comparison, [one.result for one in stored]))


def _from_stored(arguments: argparse.Namespace, context: Context) -> "Comparison":
    from gpubench_ops.experiments.outside import compare_outside, is_outside
    from gpubench_ops.reports.comparison import comparison_markdown
    from gpubench_ops.warehouse.comparison import compare_stored

    refuse_unused(arguments, _ONLY_TO_MEASURE, "chooses how to measure, so it needs --measure")
    with context.warehouse.reading() as session:
        has_outsider = is_outside(session, arguments.old) or is_outside(session, arguments.new)
        comparison = (compare_outside if has_outsider else compare_stored)(
            session,
            arguments.old,
            arguments.new,
            metric_of=context.alert_settings.metric,
            narrowing=narrowing_of(arguments),
            tolerance_pct=arguments.tolerance,
        )
    context.show(comparison.model_dump(mode="json"), comparison_markdown(comparison))
    return comparison


def _run(arguments: argparse.Namespace, context: Context) -> int:
    comparison = (_measure if arguments.measure else _from_stored)(arguments, context)
    return EXIT_CODES[comparison.gate.result]


COMMAND = Subcommand("compare", "compare two branches, images, drivers, hosts or dates", _add_arguments, _run)
