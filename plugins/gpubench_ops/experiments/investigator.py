"""Measures whatever the verdicts of one GPU's series ask for, a step at a time, until they ask for nothing."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import date
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.detection import judge_new_results
from gpubench_ops.analysis.verdict.evidence import Commit
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.trials import USUAL_NOISE
from gpubench_ops.errors import JobFailed
from gpubench_ops.experiments.builds import commits_between, reverted, sides_of
from gpubench_ops.experiments.loop import Experiment, Experimenter
from gpubench_ops.experiments.one_side import fold_stored_ranges
from gpubench_ops.experiments.operations import Explainer
from gpubench_ops.experiments.stored_jobs import job_of
from gpubench_ops.night.spool import load_spool
from gpubench_ops.records import Job, Point, Purpose
from gpubench_ops.records.commits import short
from gpubench_ops.records.control import ControlPlan
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.cases import read_case_pasts
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import CommitRange, RevertRow, Watch
from gpubench_ops.warehouse.tables.results import ResultRow, Series

log = logging.getLogger(__name__)

PURPOSES = {"search": Purpose.BISECTION, "retest": Purpose.BISECTION, "link": Purpose.CONTROL}
# Enough for a clear culprit, and few enough that one noisy series cannot take the whole night.
_STEPS_A_TURN = 40
# No verdict needs so many of one request. A series that still asks is not getting its results.
_MOST_STEPS = 80
# Cases count as equally quick until one's night takes this many times another's, or this long. Round numbers.
_SLOWER, _QUICK_S = 4, 60


class _Wanted(NamedTuple):
    series: Series
    request: Request
    case: str
    result_id: str  # of the series' latest night
    size_pct: float | None  # None for a failure
    noise: float  # of one pair


class Investigator:
    def __init__(
        self,
        experimenter: Experimenter,
        warehouse: Warehouse,
        host: str,
        gpu: str,
        only: Collection[int] | None = None,
    ) -> None:
        self._experimenter, self._warehouse = experimenter, warehouse
        self._explainer = Explainer(experimenter, warehouse)
        self._chosen = [
            ResultRow.host == host,
            ResultRow.gpu == gpu,
            *([] if only is None else [Series.id.in_(only)]),
        ]
        self._steps: Counter[int] = Counter()
        self._asked: Counter[tuple[int, str, str]] = Counter()
        self._impossible: set[int] = set()
        self._searching: int | None = None  # the series that leads the search
        self._ahead: dict[tuple[str, str], int] = {}  # a series, by its case and the good build
        self._proofs: dict[int, tuple[str, str]] = {}  # each series' first commit and parent
        self._experiments: dict[tuple[str, str, str], Experiment] = {}
        self._jobs: dict[str, Job] = {}
        with warehouse.reading() as session:
            self._pasts = read_case_pasts(session, host, date.max)

    def run(self, *, with_the_gpu: bool = True) -> None:
        """Raises OutOfTime. What was measured is stored, so any later night goes on from there."""
        while wanted := [one for one in self._wanted() if with_the_gpu or not one.request.needs_a_gpu]:
            first = min(wanted, key=self._turn)
            together = [
                one for one in wanted if (one.case, *one.request[:3]) == (first.case, *first.request[:3])
            ]
            if together[1:] and self._goes_ahead(first):
                together = [first]
            self._steps.update(one.series.id for one in together)
            self._asked.update((one.series.id, one.request.old, one.request.new) for one in together)
            if first.request.aim == "search":
                self._searching = first.series.id
                together += self._tried_anyway(first, [one for one in wanted if one not in together])
            try:
                self._serve(*self._on_a_lead(first, together))
            except JobFailed as failure:
                log.warning("Cannot look into %s: %s", first.series.test_label, failure.reason)
                self._impossible.update(one.series.id for one in together)
            load_spool(self._warehouse)
            judge_new_results(self._warehouse, self._experimenter.config.alerts)

    def _wanted(self) -> list[_Wanted]:
        query = select(Watch, Series, ResultRow.case).join(Series, Watch.series_id == Series.id)
        query = query.join(ResultRow, Watch.new_result_id == ResultRow.id).where(
            Watch.next_step != "wait", *self._chosen
        )
        with self._warehouse.reading() as session:
            wanted = [
                _Wanted(
                    series,
                    Request(*watch.request),
                    case,
                    watch.new_result_id,
                    watch.change_pct,
                    _noise(watch),
                )
                for watch, series, case in session.execute(query)
                if watch.request and watch.new_result_id and series.id not in self._impossible
            ]
        return [
            one
            for one in wanted
            if self._asked[one.series.id, one.request.old, one.request.new] < _MOST_STEPS
        ]

    def _turn(self, wanted: _Wanted) -> tuple[object, ...]:
        """Puts quick cases first, since a culprit that one of them proves takes the slow ones only a few pairs.

        When everything slowed at once, naming the commit is worth more than confirming one more series. The
        series that shows its change most clearly for the time leads the search, until it has its culprit.
        """
        past = self._pasts.get(wanted.case)
        seconds = statistics.median(past.durations_s) if past and past.durations_s else 0
        slowness = int(math.log(max(seconds / _QUICK_S, 1), _SLOWER))
        aim, turns = wanted.request.aim, self._steps[wanted.series.id] // _STEPS_A_TURN
        size = abs(wanted.size_pct or 100)
        clarity = (size / wanted.noise) ** 2 / max(seconds, 1)
        return (
            wanted.request.needs_a_gpu,
            aim == "link",
            turns,
            slowness,
            aim != "search",
            aim == "search" and wanted.series.id != self._searching,
            -clarity if aim in ("search", "check") else -size,
            wanted.series.id,
        )

    def _goes_ahead(self, first: _Wanted) -> bool:
        """Lets one series of a case look for the commit alone. The others then need only that commit's pairs."""
        if not (first.request.may_go_ahead and self._job(first).environment.recipe):
            return False
        return self._ahead.setdefault((first.case, first.request.old), first.series.id) == first.series.id

    def _job(self, wanted: _Wanted) -> Job:
        if wanted.result_id not in self._jobs:
            with self._warehouse.reading() as session:
                self._jobs[wanted.result_id] = job_of(session, self._experimenter.config, wanted.result_id)
        return self._jobs[wanted.result_id]

    def _tried_anyway(self, first: _Wanted, others: Sequence[_Wanted]) -> list[_Wanted]:
        """Returns the series of the same case that moved too, if these are its first commit and parent.

        Any later two are likelier to be the rest of the range than a culprit.
        """
        moved = [
            one._replace(request=first.request)
            for one in others
            if one.case == first.case and one.request.aim in ("search", "check") and one.size_pct
        ]
        if not (moved and first.size_pct) or first.request.in_turns:
            return []
        ends = first.request.old, first.request.new
        with self._warehouse.reading() as session:
            ranges = session.scalars(
                select(CommitRange.commits).filter_by(environment=CommitRange.key_of(first.series))
            )
            builds = ([Commit(*commit).build for commit in commits] for commits in ranges)
            are_neighbours = any(ends in pairwise(own) for own in builds)
        return moved if are_neighbours and self._proofs.setdefault(first.series.id, ends) == ends else []

    def _on_a_lead(self, first: _Wanted, together: Sequence[_Wanted]) -> tuple[_Wanted, Sequence[_Wanted]]:
        """Puts the proof of a commit that one operation points to in place of a search that loads the model."""
        if first.request.aim != "search" or not (builds := self._explainer.lead(first.series)):
            return first, together
        request = Request("search", *builds)
        return first._replace(request=request), [one._replace(request=request) for one in together]

    def _serve(self, first: _Wanted, together: Sequence[_Wanted]) -> None:
        points = [point_of(one.series) for one in together]
        job, (aim, old, new, count, *_) = self._job(first).replace(points=points), first.request
        job = job.replace(purpose=PURPOSES.get(aim, Purpose.CONFIRMATION))
        if not first.request.needs_a_gpu:
            key = CommitRange.key_of(first.series)
            row = (
                CommitRange(
                    environment=key, old=old, new=new, commits=list(map(list, commits_between(job, old, new)))
                )
                if aim == "list"
                else RevertRow(environment=key, culprit=old, onto=new, reverted=reverted(job, old, new))
            )
            with self._warehouse.writing() as session:
                session.merge(row)
                _judge_again(session, together)
        elif aim == "rerun":
            log.info("Measuring again: %s in %s", _labels(points), job.label)
            for _ in range(count):
                self._experimenter.run_alone(job)
        elif not self._spares_the_pairs(job, first.series, old, new):
            noisy = [one for one in together if one.request.in_turns]
            try:
                self._run_pairs(job, old, new, count, [point_of(one.series) for one in noisy])
            finally:
                if noisy:  # turns are stored in other series, which have no verdicts
                    with self._warehouse.writing() as session:
                        _judge_again(session, noisy)

    def _spares_the_pairs(self, job: Job, series: Series, old: str, new: str) -> bool:
        """Builds two commits. If either has the programs of another in its range, the verdicts ask anew."""
        if (job.case, old, new) in self._experiments:
            return False
        self._experimenter.run(Experiment(*sides_of(job, old, new)), lambda _: ())
        with self._warehouse.writing() as session:
            return fold_stored_ranges(session, job, series, (old, new))

    def _run_pairs(self, job: Job, old: str, new: str, count: int, in_turns: Sequence[Point]) -> None:
        if (key := (job.case, old, new)) not in self._experiments:
            log.info(
                "Measuring %s against %s: %s in %s", short(new), short(old), _labels(job.points), job.label
            )
            self._experiments[key] = Experiment(*sides_of(job, old, new), builds=(old, new))
        experiment = self._experiments[key]
        experiment.old, experiment.new = (
            side.replace(points=job.points, purpose=job.purpose) for side in (experiment.old, experiment.new)
        )
        experiment.turns.wanted, enough = in_turns, experiment.pairs_run + count
        self._experimenter.run(experiment, lambda _: job.points if experiment.pairs_run < enough else ())


def _noise(watch: Watch) -> float:
    return (
        ControlPlan.model_validate(watch.control_plan).expectation.noise if watch.control_plan else 0
    ) or USUAL_NOISE


def _judge_again(session: Session, wanted: Sequence[_Wanted]) -> None:
    for one in wanted:
        session.get_one(Watch, one.series.id).dirty = True


def _labels(points: Sequence[Point]) -> str:
    return ", ".join(dict.fromkeys(point.label for point in points))
