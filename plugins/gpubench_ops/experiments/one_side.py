"""Builds with the same programs are one side: a comparison runs it once, and a search skips the commits between."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.change import change_between
from gpubench_ops.analysis.gating import gated
from gpubench_ops.analysis.verdict.evidence import Commit
from gpubench_ops.experiments.driver_verdicts import named
from gpubench_ops.experiments.loop import Experiment, Experimenter
from gpubench_ops.llama.build.built_programs import built_id
from gpubench_ops.night.same_programs import are_one_side, build_run_by
from gpubench_ops.quality import gate
from gpubench_ops.records import Job, Point, Status, Task
from gpubench_ops.records.change import SeriesChange, observations_of
from gpubench_ops.warehouse.tables.alerts import CommitRange, Watch
from gpubench_ops.warehouse.tables.results import FingerprintRow, ResultRow, Series


def rows_as_one_side(
    experimenter: Experimenter, experiment: Experiment, tolerance_pct: float | None
) -> list[SeriesChange] | None:
    """Returns a comparison's rows if its sides have the same programs, and those run. Otherwise it needs pairs."""
    experiment.turns.wanted = experiment.new.points  # so that these builds serve pairs of either kind
    experimenter.run(experiment, lambda _: ())
    if not are_one_side(experiment.old, experiment.new):
        return None
    result = experimenter.run_alone(experiment.new)
    if result.status is not Status.OK or gate.quarantine([result]):
        return None
    stamped = result.fingerprint.replace(build=build_run_by(experiment.old))
    old = result.replace(job=result.job.replace(revision=experiment.old.revision), fingerprint=stamped)
    experiment.results.append((old, result))
    before, after = (observations_of(side, {}) for side in (old, result))

    def row(point: Point) -> SeriesChange:
        metric = experimenter.config.alerts.metric(point)
        change = change_between([before[point]], [after[point]], metric, "adjacent pairs")
        if change.has_values:
            change = change.replace(outcome="same", change_pct=0, low_pct=0, high_pct=0, pairs=0)
        shown = named(change, experiment.old, experiment.new, point)
        return gated(shown, lambda _: change, metric, tolerance_pct)

    return list(map(row, experiment.new.points))


def folded(
    job: Job, commits: Sequence[Commit], built: Collection[str], measured: Collection[str]
) -> list[Commit]:
    """Returns a range in which one commit stands for all from the first to the last with the programs of a `built` one.

    It is named as the first, which brought those programs, and runs as whichever is `measured` or an end. So no
    pair is lost. Only builds that were just made count, since an older one may have had other tools.
    """
    environment, shorter = job.environment, list(commits)
    if not (environment.build and commits):  # the ends may be an image's builds, with options of their own
        return shorter
    ids = {commit.build: built_id(environment, commit.build, environment.programs) for commit in commits}
    fixed = {commits[0].build, commits[-1].build, *measured}
    for own in dict.fromkeys(filter(None, map(ids.get, built))):
        places = [index for index, commit in enumerate(shorter) if ids[commit.build] == own]
        for first, last in reversed(list(pairwise(places))):
            run = shorter[first : last + 1]
            kept = [commit.build for commit in run if commit.build in fixed] or [run[0].build]
            if kept in ([run[0].build], [run[-1].build]) and all(commit.is_child for commit in run[1:]):
                alike = [name for commit in run for name in commit.commits][1:]
                shorter[first : last + 1] = [run[0]._replace(build=kept[0], alike=" ".join(alike))]
    return shorter


def fold_stored_ranges(session: Session, job: Job, series: Series, built: Collection[str]) -> bool:
    """Folds the environment's ranges once these commits are built. Says if any changed, and so has new verdicts due."""
    stored = session.scalars(select(CommitRange).filter_by(environment=CommitRange.key_of(series)))
    ranges = [(row, [Commit(*commit) for commit in row.commits]) for row in stored]
    # The query is dear, and is needed only where two builds are the same.
    if not (ranges := [(row, own) for row, own in ranges if folded(job, own, built, ()) != own]):
        return False
    place = {"host": series.host, "environment": series.environment, "variant": series.variant}
    results = select(ResultRow.fingerprint_id).filter_by(**place).where(ResultRow.suite != Task.BUILD.value)
    builds = session.scalars(select(FingerprintRow.build).where(FingerprintRow.id.in_(results)))
    measured, has_changed = set(filter(None, builds)), False
    for row, commits in ranges:
        if (shorter := folded(job, commits, built, measured)) != commits:
            row.commits, has_changed = list(map(list, shorter)), True
    asking = select(Watch).join(Series, Watch.series_id == Series.id).filter_by(**place)
    for watch in session.scalars(asking.where(Watch.request.is_not(None))) if has_changed else ():
        watch.dirty = True
    return has_changed
