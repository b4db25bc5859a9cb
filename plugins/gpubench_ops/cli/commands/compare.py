"""`gpubench compare A B`: B against A."""

import argparse
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Command, Context
from gpubench_ops.cli.llama_options import has_llama_options, with_llama_options
from gpubench_ops.cli.narrowing import add_narrowing, narrowing_of
from gpubench_ops.errors import InputError

if TYPE_CHECKING:
    from gpubench_ops.records.change import SeriesChange

log = logging.getLogger(__name__)

_ONLY_TO_MEASURE = ("suites", "precision", "max_pairs", "exact", "backend")
_CONTAINER_CHECKS = {
    "speed": ("tokens_per_s",),
    "load": ("load_s", "wall_s"),
    "output": ("kl_divergence",),
}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old",
        metavar="A",
        help="a date, an environment, a driver or a build; with --measure also a git revision, a working tree,"
        " a folder of programs, or a container such as podman:IMAGE or toolbox:NAME",
    )
    parser.add_argument("new", metavar="B", help="another of the same kind")
    parser.add_argument("--measure", action="store_true", help="run both now, in pairs")
    add_narrowing(parser)
    parser.add_argument(
        "--suite", dest="suites", action="append", default=[], metavar="NAME", help="only this suite"
    )
    parser.add_argument(
        "--precision",
        type=float,
        metavar="POINTS",
        help="measure until each change is known this well (default: 2)",
    )
    parser.add_argument(
        "--max-pairs", type=int, metavar="N", help="but no more than so many pairs (default: 30)"
    )
    parser.add_argument(
        "--exact", action="store_true", help="compare with A itself, and not with the merge base"
    )
    parser.add_argument("--backend", help="that of a side which is not in the config, if it cannot be seen")


def _unchecked(rows: "Sequence[SeriesChange]") -> list[str]:
    """Returns what a container's comparison should have shown, and has not. Memory needs telemetry, so it may lack."""
    compared = {row.metric for row in rows if row.outcome != "not measured"}
    return [name for name, metrics in _CONTAINER_CHECKS.items() if compared.isdisjoint(metrics)]


def _measure(arguments: argparse.Namespace, context: Context) -> int:
    from pydantic import ValidationError

    from gpubench_ops.config.schema import EnvironmentConfig
    from gpubench_ops.experiments.comparing import Effort, compare_builds, judge_environments
    from gpubench_ops.experiments.questions import Question
    from gpubench_ops.experiments.sides import Side, parse_side
    from gpubench_ops.night.manual import bare_config
    from gpubench_ops.records.change import fails_a_gate
    from gpubench_ops.reports.answer import answer_markdown

    given = {"max_pairs": arguments.max_pairs, "precision_pct": arguments.precision}
    effort = Effort(**{name: value for name, value in given.items() if value is not None})
    if not (effort.max_pairs >= 1 and effort.precision_pct > 0):
        raise InputError("--max-pairs and --precision must be above 0")
    try:
        EnvironmentConfig(backend=arguments.backend or "cpu")
    except ValidationError as error:
        raise InputError(f"--backend: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    configured = context.optional_config is not None
    context.config = with_llama_options(context.optional_config or bare_config(), arguments)
    labels = {e.label for e in context.config.environments(context.host) if configured}
    old, new = (Side(name) if name in labels else parse_side(name) for name in (arguments.old, arguments.new))
    narrowed = (arguments.env or (), arguments.model or (), arguments.suites, arguments.test or ())
    question = Question(old, new, *narrowed, arguments.backend, arguments.exact)
    place = (context.config, context.warehouse, context.host)
    is_place = [side.name in labels or bool(side.programs) for side in (old, new)]
    if question.has_container or (all(is_place) and not (old.programs and new.programs)):
        if arguments.env:
            raise InputError("the two sides are the environments, so there is none for --env to choose")
        verdict, answer = judge_environments(*place, question, effort)
        document = verdict.model_dump(mode="json")
    else:
        answer = compare_builds(*place, question, effort, configured=configured)
        document = answer.model_dump(mode="json")
    context.show(document, answer_markdown(answer))
    lacking = (
        _unchecked(answer.series)
        if question.has_container and not (question.suites or question.tests)
        else []
    )
    if lacking:
        log.error("This is no pass: nothing was compared for %s", ", ".join(lacking))
    return FOUND_A_PROBLEM if lacking or fails_a_gate(answer.series) else FINE


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.records.change import fails_a_gate
    from gpubench_ops.reports.comparison import comparison_markdown
    from gpubench_ops.warehouse.comparison import compare_stored

    if arguments.measure:
        return _measure(arguments, context)
    if has_llama_options(arguments) or any(getattr(arguments, name) for name in _ONLY_TO_MEASURE):
        raise InputError(
            "flags, presets, suites, sizes and repeats choose what to measure, so they need --measure"
        )
    with context.warehouse.reading() as session:
        comparison = compare_stored(
            session,
            arguments.old,
            arguments.new,
            metric_of=context.alert_settings.metric,
            narrowing=narrowing_of(arguments),
        )
    context.show(comparison.model_dump(mode="json"), comparison_markdown(comparison))
    return FOUND_A_PROBLEM if fails_a_gate(comparison.series) else FINE


COMMAND = Command("compare", "compare two branches, images, environments or dates", _add_arguments, _run)
