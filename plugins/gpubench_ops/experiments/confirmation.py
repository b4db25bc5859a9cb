"""Measures suspected series again, until the detector has its answer or the time is spent."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sqlalchemy import select

from gpubench_ops.alerts.detection import examine
from gpubench_ops.errors import JobFailed
from gpubench_ops.experiments.loop import Experiment, Experimenter, at_commit
from gpubench_ops.experiments.stored_jobs import build_of, job_of
from gpubench_ops.records import Point, content_id, utc_now
from gpubench_ops.records.change import Observation
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import Rerun, Watch
from gpubench_ops.warehouse.tables.results import ResultRow, Series

log = logging.getLogger(__name__)

NEEDS_RUNS = Watch.next_step.in_(("pair", "rerun", "retry"))
_ROUNDS_A_TURN = (
    8  # enough for a clear change, and few enough that one noisy case cannot take the whole night
)


class _SuspectedCase(NamedTuple):
    """The suspects that the same processes can answer for. With no good result, there is no old side."""

    seconds: float
    new_result_id: str
    good_result_id: str


class Confirmation:
    def __init__(self, experimenter: Experimenter, warehouse: Warehouse, host: str, gpu: str) -> None:
        self._experimenter = experimenter
        self._warehouse = warehouse
        self._place = (ResultRow.host == host, ResultRow.gpu == gpu)
        self._rounds: Counter[_SuspectedCase] = Counter()
        self._impossible: set[_SuspectedCase] = set()

    def run(self, *, until: Callable[[], bool] = lambda: False) -> None:
        """Measures the cases in turns, the cheapest first. Raises OutOfTime."""
        while not until() and (cases := self._suspected().keys() - self._impossible):
            case = min(cases, key=lambda case: (self._rounds[case] // _ROUNDS_A_TURN, case))
            try:
                self._take_turn(case)
            except JobFailed as failure:
                log.warning("Cannot measure again: %s", failure.reason)
                self._impossible.add(case)

    def _suspected(self) -> dict[_SuspectedCase, dict[Point, int]]:
        """Returns each case's points, with their series' ids."""
        query = select(Watch, Series, ResultRow).join(Series, Watch.series_id == Series.id)
        query = query.join(ResultRow, Watch.new_result_id == ResultRow.id).where(NEEDS_RUNS, *self._place)
        cases: dict[_SuspectedCase, dict[Point, int]] = defaultdict(dict)
        with self._warehouse.reading() as session:
            for watch, series, result in session.execute(query):
                seconds = (result.finished_at - result.started_at).total_seconds()
                good = watch.good_result_id if watch.next_step == "pair" else None
                cases[_SuspectedCase(seconds, result.id, good or "")][point_of(series)] = series.id
        return cases

    def _take_turn(self, case: _SuspectedCase) -> None:
        with self._warehouse.reading() as session:
            job = job_of(session, self._experimenter.config, case.new_result_id)
            old, new = build_of(session, case.good_result_id), build_of(session, case.new_result_id)
        points = self._suspected()[case]
        if not self._rounds[case]:
            log.info(
                "Measuring again: %s in %s", ", ".join(dict.fromkeys(p.label for p in points)), job.label
            )
        if not (old and new):
            self._store(case, points, {}, self._experimenter.run_alone(job, list(points)))
            return

        def while_suspected(experiment: Experiment) -> list[Point]:
            nonlocal points
            if experiment.results:
                olds, news = (
                    {point: experiment.pairs[point][-1][side] for point in points} for side in (0, 1)
                )
                self._store(case, points, olds, news)
                points = self._suspected()[case] if self._rounds[case] % _ROUNDS_A_TURN else {}
            return list(points)

        sides = at_commit(job, old), at_commit(job, new)
        self._experimenter.run(
            Experiment(*sides, id=content_id(case), pairs_run=self._rounds[case]), while_suspected
        )

    def _store(
        self,
        case: _SuspectedCase,
        points: Mapping[Point, int],
        old: Mapping[Point, Observation],
        new: Mapping[Point, Observation],
    ) -> None:
        self._rounds[case] += 1
        with self._warehouse.writing() as session:
            session.add_all(
                Rerun(
                    series_id=series_id,
                    good_result_id=case.good_result_id if old else None,
                    new_result_id=case.new_result_id,
                    old=old[point].value if old else None,
                    new=new[point].value,
                    measured_at=utc_now(),
                )
                for point, series_id in points.items()
            )
            examine(session, list(points.values()), self._experimenter.config.alerts)
