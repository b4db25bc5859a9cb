"""Compares two builds or two environments now, and bisects between two builds that somebody names."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpubench_ops.alerts.budgets import check_budgets
from gpubench_ops.analysis.change import ALPHA
from gpubench_ops.analysis.gating import gate_of
from gpubench_ops.config import Config
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.bisecting import bisect
from gpubench_ops.experiments.deciding import Deciding, Effort
from gpubench_ops.experiments.driver_verdicts import write_report
from gpubench_ops.experiments.listing import add_listed_points
from gpubench_ops.experiments.loop import Experiment, Experimenter
from gpubench_ops.experiments.one_side import rows_as_one_side
from gpubench_ops.experiments.questions import Design, Question, between_builds, between_environments
from gpubench_ops.experiments.sides import Side
from gpubench_ops.experiments.titles import part_of
from gpubench_ops.experiments.together import together_in
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.overrides import Overrides
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.night.summary import as_if_stored
from gpubench_ops.records import Purpose, new_id, utc_now
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import By, Comparison, Gate, SeriesChange, worst_first
from gpubench_ops.reports.answer import kernels_that_moved, setup_of
from gpubench_ops.runner.registry import all_suites, checking_suites, container_suites
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.narrowing import Narrowing
from gpubench_ops.warehouse.stored_comparisons import store_comparison

_POOLS_SHARE = (
    0.4  # of alpha; so much because generation is the noisiest speed, and the one that matters most
)
_EVIDENCE = (
    "adjacent pairs of runs, measured now; each interval has 95% confidence, and all rows together a 5% chance of any"
    " false worse or better"
)
_ONE_SIDE = "one run, since both sides have the same programs but for the build stamp"
_IN_TURNS = ". Rows in turns come from two llama-servers that answered alternately, restarted for each pair"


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


def _gate(design: Design, question: Question, rows: Sequence[SeriesChange], effort: Effort) -> Gate:
    results = [new for experiment in design.experiments for _, new in experiment.results]
    budgets = check_budgets(as_if_stored(results), design.config.alerts.budgets)
    compared = {row.suite for row in rows if row.outcome != "not measured"}
    lacking = [
        f"nothing could be compared for {check}"
        for suite, check in container_suites().items()
        if suite in question.implied_suites and not question.tests and suite not in compared
    ]
    failed, unchecked = [*budgets.missed, *lacking], [*design.unchecked, *budgets.unchecked]
    return gate_of(rows, effort.tolerance_pct, failed=failed, unchecked=unchecked)


def deciding_for(experimenter: Experimenter, experiments: Sequence[Experiment], effort: Effort) -> Deciding:
    """Shares the chance of any false outcome among the rows."""
    pools, rows = (
        sum(map(bool, map(together_in, experiments))),
        sum(len(one.new.points) for one in experiments),
    )
    pooled = _POOLS_SHARE * ALPHA * bool(pools)
    return Deciding(experimenter, (ALPHA - pooled) / rows, effort, pooled / max(pools, 1))


def _answer(
    design: Design, warehouse: Warehouse, host: str, question: Question, effort: Effort, by: By
) -> Comparison:
    with by_hand(design.config, warehouse, host, question.overrides.repeats) as experimenter:
        add_listed_points(experimenter, design, question.tests)
        deciding = deciding_for(experimenter, design.experiments, effort)
        # Those that need the whole host are the slow and noisy ones, which a failed gate cuts short.
        in_order = sorted(design.experiments, key=lambda one: all_suites()[one.new.suite].needs.whole_host)
        rows, as_one = list[SeriesChange](), list[str]()
        for experiment in in_order:
            if own := rows_as_one_side(experimenter, experiment, effort.tolerance_pct):
                as_one.append(experiment.new.label)
            rows += own or deciding.rows(experiment).values()
    rows, is_one_side = worst_first(rows), len(as_one) == len(in_order)
    pairs = [pair for experiment in design.experiments for pair in experiment.results]
    turns = [pair for experiment in design.experiments for pair in experiment.turns.results]
    return Comparison(
        by=by,
        old=question.old.name,
        new=question.new.name,
        evidence=_ONE_SIDE
        if is_one_side
        else _EVIDENCE + _IN_TURNS * any(row.method == "turns" for row in rows),
        series=tuple(rows),
        gate=_gate(design, question, rows, effort),
        parts=(part_of(question.old, question.new, pairs, by, host),),
        result_ids=tuple(result.id for pair in (*pairs, *turns) for result in pair),
        setup=setup_of(pairs),
        kernels=[
            line for experiment in design.experiments for line in kernels_that_moved(experiment.results)
        ],
        notes=[
            *design.notes,
            *deciding.notes,
            *(f"{label}: {_ONE_SIDE}." for label in as_one if not is_one_side),
        ],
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
    design, unmeasured = between_builds(config, host, question), []
    with by_hand(config, warehouse, host, overrides.repeats) as experimenter:
        add_listed_points(experimenter, design, question.tests)
        for experiment in design.experiments:
            job = experiment.new
            effort = Effort(precision_pct=math.inf)
            changes = Deciding(experimenter, 0.01 / len(job.points), effort).rows(experiment)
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
    max_pairs: int,
) -> Comparison:
    """Measures the pinned cases, or these model patterns, in both. It stores the verdict and writes its report."""
    checks = [name for name in checking_suites() if name in config.suites]
    question = Question(Side(old), Side(new), models=models, suites=suites, checks=checks)
    return judge_environments(config, warehouse, host, question, Effort(max_pairs))


def judge_environments(
    config: Config, warehouse: Warehouse, host: str, question: Question, effort: Effort
) -> Comparison:
    if effort.max_pairs < 1:
        raise InputError(f"the number of pairs must be 1 or more, not {effort.max_pairs}")
    design = between_environments(config, host, question)
    answer = _answer(design, warehouse, host, question, effort, "environment")
    verdict = answer.replace(id=new_id(), made_at=utc_now())
    write_report(verdict)
    with warehouse.writing() as session:
        store_comparison(session, verdict)
    return verdict
