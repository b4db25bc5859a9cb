"""Compares two builds or two environments now, and bisects between two builds that somebody names."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpubench_ops.analysis.change import ALPHA
from gpubench_ops.config import Config
from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.experiments.bisecting import bisect
from gpubench_ops.experiments.builds import at_commit
from gpubench_ops.experiments.choice import Choice, choose
from gpubench_ops.experiments.driver_verdicts import differences, named, write_report
from gpubench_ops.experiments.loop import Experiment, Experimenter, is_settled
from gpubench_ops.llama.build.git_mirror import GitMirror
from gpubench_ops.night.cases import Catalogue, Selection, with_revisions
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Job, Point, Purpose, new_id, utc_now
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import Comparison, SeriesChange, worst_first
from gpubench_ops.records.commits import SNAPSHOT_PREFIX, same_commit
from gpubench_ops.records.patterns import matches
from gpubench_ops.records.verdict import MAX_PAIRS, DriverComparison, DriverVerdict, Side
from gpubench_ops.runner.registry import runs_a_build
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.comparison import Narrowing
from gpubench_ops.warehouse.verdicts import store_verdict

log = logging.getLogger(__name__)

_MOST_BUILD_PAIRS = 30  # finds a change of about one pair's noise


@contextmanager
def by_hand(config: Config, warehouse: Warehouse, host: str) -> Iterator[Experimenter]:
    """Takes the host for experiments that somebody waits for, and stores their results however they end."""
    try:
        with host_taken(config, host, Purpose.MANUAL, spool_folder()):
            yield Experimenter(config, spool_folder())
    finally:
        load_spool(warehouse)


def until_decided(
    experimenter: Experimenter, experiment: Experiment, alpha: float, max_pairs: int
) -> dict[Point, SeriesChange]:
    """Measures each of the new side's points until it is decided, or has had `max_pairs`."""
    changes: dict[Point, SeriesChange] = {}
    points = list(experiment.new.points)

    def undecided(experiment: Experiment) -> list[Point]:
        for point in points.copy():
            change = experiment.change(point, experimenter.config.alerts.metric(point), alpha)
            changes[point] = named(change, experiment.old, experiment.new, point)
            if is_settled(change) or experiment.pairs_run >= max_pairs:
                points.remove(point)
        if points:
            log.info("Pair %d, with %d points undecided", experiment.pairs_run + 1, len(points))
        return points

    experimenter.run(experiment, undecided)
    return changes


def _decide_all(
    experimenter: Experimenter, experiments: Sequence[Experiment], max_pairs: int
) -> list[SeriesChange]:
    alpha = ALPHA / sum(len(experiment.new.points) for experiment in experiments)
    return [row for one in experiments for row in until_decided(experimenter, one, alpha, max_pairs).values()]


def _commit(job: Job, name: str) -> str:
    assert job.environment.recipe
    try:
        return (
            name
            if name.startswith(SNAPSHOT_PREFIX)
            else GitMirror(job.environment.recipe.source).tip(name).commit
        )
    except JobFailed as failure:
        raise InputError(f"{name}: {failure.reason}") from None


def _between_builds(config: Config, host: str, old: str, new: str, narrowing: Narrowing) -> list[Experiment]:
    selection = Selection(environments=narrowing.environments, models=narrowing.models)
    experiments, unknown = [], []
    for candidate in Catalogue(
        config, host, config.night_of(utc_now()), Purpose.MANUAL, selection
    ).candidates():
        job = candidate.job
        points = [point for point in job.points if point.watched and matches(narrowing.tests, point.test)]
        if not (points and job.environment.recipe and runs_a_build(job)):
            continue
        try:
            commits = _commit(job, old), _commit(job, new)
        except InputError as error:  # they may be another project's commits
            unknown.append((job.environment.project, error))
            continue
        if same_commit(*commits):
            raise InputError(f"{old} and {new} are the same commit")
        before, after = (at_commit(job.replace(points=points), commit) for commit in commits)
        experiments.append(Experiment.apart(before, after))
    found = {experiment.new.environment.project for experiment in experiments}
    if errors := [error for project, error in unknown if project in found or not found]:
        raise errors[0]
    if not experiments:
        raise InputError("no chosen model and test runs in an environment with a `source` to build from")
    return experiments


def compare_builds(
    config: Config, warehouse: Warehouse, host: str, old: str, new: str, narrowing: Narrowing
) -> Comparison:
    experiments = _between_builds(config, host, old, new, narrowing)
    with by_hand(config, warehouse, host) as experimenter:
        rows = _decide_all(experimenter, experiments, _MOST_BUILD_PAIRS)
    evidence = "adjacent pairs of runs, measured now; the 95% intervals hold for all rows together"
    return Comparison(by="build", old=old, new=new, evidence=evidence, series=tuple(worst_first(rows)))


def bisect_between(
    config: Config, warehouse: Warehouse, host: str, good: str, bad: str, narrowing: Narrowing
) -> list[Bisection]:
    """Searches on the first chosen case that is worse, or newly failing, at `bad`, for each of its culprits."""
    experiments, unmeasured = _between_builds(config, host, good, bad, narrowing), []
    with by_hand(config, warehouse, host) as experimenter:
        for experiment in experiments:
            job = experiment.new
            changes = until_decided(experimenter, experiment, 0.01 / len(job.points), _MOST_BUILD_PAIRS)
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


def _between_environments(
    config: Config, host: str, old: str, new: str, choice: Choice
) -> tuple[list[Experiment], list[str]]:
    environments = {environment.label: environment for environment in config.environments(host)}
    for label in (old, new):
        if label not in environments:
            raise InputError(f"{host} has no environment {label!r}; {suggestion(label, environments)}")
    if old == new:
        raise InputError(f"choose two different environments, not {old!r} twice")
    # Any two: also one that the suites' patterns leave out of the night.
    config = config.replace(
        suites={name: s.replace(environments=("*",)) for name, s in config.suites.items()}
    )
    night, both = config.night_of(utc_now()), choice.replace(environments=(old, new))
    chosen = choose(config, host, night, Purpose.MANUAL, both)
    # A case that is pinned on one side only is run on both.
    names = {job.work for job in chosen.jobs if job.environment.label in (old, new)}
    widest = both.replace(models=("*",), suites=sorted({suite for suite, *_ in names}))
    everything = choose(config, host, night, Purpose.MANUAL, widest).jobs if names else []
    jobs = {
        (job.environment.label, *job.work): job
        for job in with_revisions([j for j in everything if j.work in names], None)
    }
    experiments = []
    for name in sorted(names):
        before, after = jobs.get((old, *name)), jobs.get((new, *name))
        if before and after and (points := [p for p in after.points if p.watched and p in before.points]):
            experiments.append(Experiment.apart(before, after.replace(points=points)))
    if not experiments:
        raise InputError(
            "\n".join([*chosen.problems, f"{old} and {new} have no case in common for this choice"])
        )
    return experiments, chosen.notes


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
    if max_pairs < 1:
        raise InputError(f"the number of pairs must be 1 or more, not {max_pairs}")
    experiments, notes = _between_environments(
        config, host, old, new, Choice(suites=tuple(suites), models=tuple(models))
    )
    with by_hand(config, warehouse, host) as experimenter:
        rows = _decide_all(experimenter, experiments, max_pairs)
    pairs = [pair for experiment in experiments for pair in experiment.results]
    before, after = (
        Side(
            environment=label, driver=next(filter(None, (result.fingerprint.driver for result in side)), None)
        )
        for label, side in zip((old, new), zip(*pairs, strict=True), strict=True)
    )
    comparison = DriverComparison(
        host=host,
        old=before,
        new=after,
        changed=differences(pairs),
        result_ids=tuple(result.id for pair in pairs for result in pair),
    )
    verdict = DriverVerdict(
        id=new_id(), kind="pairs", comparisons=(comparison.showing(rows),), notes=tuple(notes)
    )
    write_report(verdict)
    with warehouse.writing() as session:
        store_verdict(session, verdict)
    return verdict
