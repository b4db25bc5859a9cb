"""Two builds against each other, measured now, and a bisection between two that somebody names."""

from collections.abc import Sequence

from gpubench_ops.analysis.paired import PairedVerdict, paired_verdict
from gpubench_ops.config import Config
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.experiments.bisecting import Bisector, Symptom
from gpubench_ops.experiments.rerunning import Rerunner
from gpubench_ops.llama.build.git_mirror import GitMirror
from gpubench_ops.night.cases import Catalogue, Selection
from gpubench_ops.records import Job, Point, Purpose, content_id, utc_now
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.commits import SNAPSHOT_PREFIX
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.comparison import ComparedSeries, Comparison, Narrowing

MOST_PAIRS = 30


def _jobs(config: Config, host: str, narrowing: Narrowing) -> list[Job]:
    selection = Selection(environments=narrowing.environments, models=narrowing.models)
    jobs = []
    for candidate in Catalogue(
        config, host, config.night_of(utc_now()), Purpose.MANUAL, selection
    ).candidates():
        job = candidate.job
        points = tuple(
            point for point in job.points if point.watched and matches(narrowing.tests, point.test)
        )
        if points and job.environment.recipe and all_suites()[job.suite].needs.programs:
            jobs.append(job.replace(points=points))
    if not jobs:
        raise InputError("no chosen model and test runs in an environment with a `source` to build from")
    return jobs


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


def _measure(rerunner: Rerunner, job: Job, old: str, new: str, alpha: float) -> dict[Point, ComparedSeries]:
    """Each point leaves the runs once it is decided."""
    commits = _commit(job, old), _commit(job, new)
    if commits[0] == commits[1]:
        raise InputError(f"{old} and {new} are the same commit")
    pairs: dict[Point, list[tuple[float, float]]] = {point: [] for point in job.points}
    verdicts: dict[Point, PairedVerdict] = {}
    undecided: Sequence[Point] = job.points
    for _ in range(MOST_PAIRS):
        readings = rerunner.pair(job, undecided, *commits)
        if failed := next((r for r in readings if not r.values and r.status.is_failure), None):
            raise JobFailed(failed.status, f"{job.label}: {failed.status.value}: {failed.detail}")
        undecided = [point for point in undecided if all(point in reading.values for reading in readings)]
        for point in undecided:
            pairs[point].append((readings[0].values[point], readings[1].values[point]))
            smallest = rerunner.config.alerts.min_change(point.metric)
            verdicts[point] = paired_verdict(
                pairs[point], better=point.better, min_change_pct=smallest, alpha=alpha
            )
        if not (undecided := [point for point in undecided if verdicts[point].outcome == "undecided"]):
            break
    names = {"host": job.host, "environment": job.environment.label, "model": job.model.name}
    return {
        point: ComparedSeries.of(
            verdict,
            old=[pair[0] for pair in pairs[point]],
            new=[pair[1] for pair in pairs[point]],
            **names,
            test=point.label,
            metric=point.metric,
        )
        for point, verdict in verdicts.items()
    }


def compare_builds(
    config: Config, warehouse: Warehouse, host: str, old: str, new: str, narrowing: Narrowing
) -> Comparison:
    jobs = _jobs(config, host, narrowing)
    rerunner = Rerunner(config, warehouse, Purpose.MANUAL, None)
    alpha = 0.05 / sum(len(job.points) for job in jobs)
    rows = [row for job in jobs for row in _measure(rerunner, job, old, new, alpha).values()]
    evidence = "adjacent pairs of runs, measured now; the 95% intervals hold for all rows together"
    return Comparison(by="build", old=old, new=new, evidence=evidence, series=tuple(rows))


def bisect_between(
    config: Config, warehouse: Warehouse, host: str, good: str, bad: str, narrowing: Narrowing
) -> Bisection:
    """Searches on the first chosen case that is worse at `bad`."""
    rerunner = Rerunner(config, warehouse, Purpose.MANUAL, None)
    for job in _jobs(config, host, narrowing):
        rows = _measure(rerunner, job, good, bad, 0.01 / len(job.points))
        if worse := {point: row.change_pct for point, row in rows.items() if row.outcome == "worse"}:
            point = max(worse, key=lambda point: abs(worse[point]))
            ends = _commit(job, good), _commit(job, bad)
            key = content_id(job.case, point.model_dump(), ends)
            return Bisector(rerunner, key, Symptom(job, point, worse[point]), *ends).run()
    return Bisection(
        case="the chosen cases", good=good, bad=bad, conclusion="nothing is measurably worse at the bad end"
    )
