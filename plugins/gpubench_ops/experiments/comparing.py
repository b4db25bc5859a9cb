"""Compares two builds or two environments now, and bisects between two builds that somebody names."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from gpubench_ops.alerts.budgets import check_budgets
from gpubench_ops.analysis.change import ALPHA
from gpubench_ops.analysis.gating import USUAL_PAIRS, gate_of, gated, needs_more_runs
from gpubench_ops.config import Config
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.bisecting import bisect
from gpubench_ops.experiments.driver_verdicts import differences, named, write_report
from gpubench_ops.experiments.loop import Experiment, Experimenter, is_settled
from gpubench_ops.experiments.questions import CHECKS, Design, Question, between_builds, between_environments
from gpubench_ops.experiments.sides import Side
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.overrides import Overrides
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.night.summary import as_if_stored
from gpubench_ops.records import Point, Purpose, new_id
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import By, Change, Comparison, Gate, SeriesChange, worst_first
from gpubench_ops.records.verdict import MAX_PAIRS, DriverComparison, DriverVerdict
from gpubench_ops.records.verdict import Side as VerdictSide
from gpubench_ops.reports.answer import kernels_that_moved, setup_of
from gpubench_ops.reports.comparison import outcome_in_words
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.narrowing import Narrowing
from gpubench_ops.warehouse.verdicts import store_verdict

log = logging.getLogger(__name__)

# What a container's comparison must show. Memory needs telemetry, so it may lack.
_CONTAINER_CHECKS = {"speed": "gdn", "load": "load_time", "output": "output"}


class Effort(NamedTuple):
    max_pairs: int = USUAL_PAIRS
    precision_pct: float = 2  # percentage points, either way
    tolerance_pct: float | None = None


@contextmanager
def by_hand(
    config: Config, warehouse: Warehouse, host: str, repeats: int | None = None
) -> Iterator[Experimenter]:
    """Takes the host for experiments that somebody waits for, and stores their results however they end."""
    try:
        with host_taken(config, host, Purpose.MANUAL, spool_folder()):
            yield Experimenter(config, spool_folder(), repeats=repeats or 1)
    finally:
        load_spool(warehouse)


def _is_precise(change: Change, precision_pct: float) -> bool:
    """A change that matters is worth knowing the size of."""
    if (
        change.outcome not in ("worse", "better", "same", "undecided")
        or change.change_pct is None
        or precision_pct == math.inf
    ):
        return True
    if change.low_pct is None or change.high_pct is None:
        return False
    return max(change.high_pct - change.change_pct, change.change_pct - change.low_pct) <= precision_pct


def until_decided(
    experimenter: Experimenter, experiment: Experiment, alpha: float, effort: Effort
) -> dict[Point, SeriesChange]:
    """Measures each of the new side's points until its change and its ruling are decided, or `max_pairs`."""
    changes: dict[Point, SeriesChange] = {}
    points = list(experiment.new.points)

    def undecided(experiment: Experiment) -> list[Point]:
        for point in points.copy():
            metric = experimenter.config.alerts.metric(point)
            change_at = partial(experiment.change, point, metric)
            row = named(change_at(alpha), experiment.old, experiment.new, point)
            change = changes[point] = gated(row, change_at, metric, effort.tolerance_pct)
            is_known = is_settled(change) and _is_precise(change, effort.precision_pct)
            if (is_known and not needs_more_runs(change)) or experiment.pairs_run >= effort.max_pairs:
                points.remove(point)
                log.info("  %s %s: %s", point.label, point.metric, outcome_in_words(change))
        if points:
            number, left = experiment.pairs_run + 1, len(points)
            log.info(
                "%s: pair %d of at most %d; open: %d", experiment.new.label, number, effort.max_pairs, left
            )
        return points

    experimenter.run(experiment, undecided)
    return changes


def _gate(design: Design, question: Question, rows: Sequence[SeriesChange], effort: Effort) -> Gate:
    results = [new for experiment in design.experiments for _, new in experiment.results]
    budgets = check_budgets(as_if_stored(results), design.config.alerts.budgets)
    compared = {row.suite for row in rows if row.outcome != "not measured"}
    lacking = [
        f"nothing could be compared for {check}"
        for check, suite in _CONTAINER_CHECKS.items()
        if suite in question.implied_suites and not question.tests and suite not in compared
    ]
    failed, unchecked = [*budgets.missed, *lacking], [*design.unchecked, *budgets.unchecked]
    return gate_of(rows, effort.tolerance_pct, failed=failed, unchecked=unchecked)


def _answer(
    design: Design, warehouse: Warehouse, host: str, question: Question, effort: Effort, by: By
) -> Comparison:
    alpha = ALPHA / sum(len(experiment.new.points) for experiment in design.experiments)
    with by_hand(design.config, warehouse, host, question.overrides.repeats) as experimenter:
        rows = [
            row
            for experiment in design.experiments
            for row in until_decided(experimenter, experiment, alpha, effort).values()
        ]
    rows = worst_first(rows)
    vague = sum(not _is_precise(row, effort.precision_pct) for row in rows)
    short_of = f"Not known within {effort.precision_pct:g} points: {vague} of the changes. Raise --max-pairs."
    pairs = [pair for experiment in design.experiments for pair in experiment.results]
    return Comparison(
        by=by,
        old=question.old.name,
        new=question.new.name,
        evidence="adjacent pairs of runs, measured now; the 95% intervals hold for all rows together",
        series=tuple(rows),
        gate=_gate(design, question, rows, effort),
        setup=setup_of(pairs),
        kernels=[
            line for experiment in design.experiments for line in kernels_that_moved(experiment.results)
        ],
        notes=[*design.notes, *[short_of] * bool(vague)],
    )


def compare_builds(
    config: Config, warehouse: Warehouse, host: str, question: Question, effort: Effort, *, configured: bool
) -> Comparison:
    design = between_builds(config, host, question, configured=configured)
    return _answer(design, warehouse, host, question, effort, "build")


def bisect_between(
    config: Config,
    warehouse: Warehouse,
    host: str,
    good: str,
    bad: str,
    narrowing: Narrowing,
    overrides: Overrides,
) -> list[Bisection]:
    """Searches on the first chosen case that is worse, or newly failing, at `bad`, for each of its culprits."""
    environments, models = (
        () if tuple(own) == ("*",) else own for own in (narrowing.environments, narrowing.models)
    )
    question = Question(
        Side(good),
        Side(bad),
        environments,
        models,
        tests=narrowing.tests,
        exact=True,
        checks=(),
        overrides=overrides,
    )
    experiments, unmeasured = between_builds(config, host, question).experiments, []
    with by_hand(config, warehouse, host, overrides.repeats) as experimenter:
        for experiment in experiments:
            job = experiment.new
            changes = until_decided(
                experimenter, experiment, 0.01 / len(job.points), Effort(precision_pct=math.inf)
            )
            worst = worst_first(changes.values())[0]
            if worst.is_worse:
                point = next(point for point, change in changes.items() if change is worst)
                return bisect(experimenter, experiment, point, worst)
            unmeasured += [
                f"{c.test} was not measured ({c.why_no_value})"
                for c in changes.values()
                if c.outcome == "not measured"
            ]
    conclusion = "; ".join(["nothing is measurably worse at the bad end", *unmeasured[:1]])
    return [Bisection(case="the chosen cases", good=good, bad=bad, conclusion=conclusion)]


def compare_environments(
    config: Config,
    host: str,
    warehouse: Warehouse,
    old: str,
    new: str,
    *,
    suites: Sequence[str] = (),
    models: Sequence[str] = (),
    max_pairs: int = MAX_PAIRS,
) -> DriverVerdict:
    """Measures the pinned cases, or these model patterns, in both. It stores the verdict and writes its report."""
    checks = [name for name in CHECKS if name in config.suites]
    question = Question(Side(old), Side(new), models=models, suites=suites, checks=checks)
    return judge_environments(config, warehouse, host, question, Effort(max_pairs))[0]


def judge_environments(
    config: Config, warehouse: Warehouse, host: str, question: Question, effort: Effort
) -> tuple[DriverVerdict, Comparison]:
    if effort.max_pairs < 1:
        raise InputError(f"the number of pairs must be 1 or more, not {effort.max_pairs}")
    design = between_environments(config, host, question)
    answer = _answer(design, warehouse, host, question, effort, "environment")
    pairs = [pair for experiment in design.experiments for pair in experiment.results]
    before, after = (
        VerdictSide(
            environment=label, driver=next(filter(None, (result.fingerprint.driver for result in side)), None)
        )
        for label, side in zip((answer.old, answer.new), zip(*pairs, strict=True), strict=True)
    )
    comparison = DriverComparison(
        host=host,
        old=before,
        new=after,
        changed=differences(pairs),
        result_ids=tuple(result.id for pair in pairs for result in pair),
    )
    verdict = DriverVerdict(
        id=new_id(), kind="pairs", comparisons=(comparison.showing(answer.series),), notes=answer.notes
    )
    if answer.gate.result == "undecided" or not verdict.is_worse:
        verdict = verdict.leaving_open(answer.gate.reasons)
    write_report(verdict)
    with warehouse.writing() as session:
        store_verdict(session, verdict)
    return verdict, answer
