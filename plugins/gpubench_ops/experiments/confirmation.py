"""Measures suspected series again, until the detector has its answer or the time is spent."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.detection import examine
from gpubench_ops.errors import JobFailed
from gpubench_ops.experiments.rerunning import Reading, Rerunner
from gpubench_ops.records import Point, utc_now
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import Rerun, Watch
from gpubench_ops.warehouse.tables.results import FingerprintRow, ResultRow, Series

log = logging.getLogger(__name__)

NEEDS_RUNS = Watch.next_step.in_(("pair", "rerun", "retry"))
_ROUNDS_A_TURN = 8  # so that one noisy case cannot take the whole night


class _Doubt(NamedTuple):
    """Series that the same processes can answer for."""

    step: str | None
    new_result_id: str
    good_result_id: str | None
    seconds: float


def _doubts(session: Session, host: str, gpu: str) -> dict[_Doubt, dict[int, Point]]:
    query = select(Watch, Series, ResultRow).join(Series, Watch.series_id == Series.id)
    query = query.join(ResultRow, Watch.new_result_id == ResultRow.id)
    doubts: dict[_Doubt, dict[int, Point]] = defaultdict(dict)
    for watch, series, result in session.execute(
        query.where(NEEDS_RUNS, ResultRow.host == host, ResultRow.gpu == gpu)
    ):
        seconds = (result.finished_at - result.started_at).total_seconds()
        doubts[_Doubt(watch.next_step, result.id, watch.good_result_id, seconds)][series.id] = point_of(
            series
        )
    return doubts


def build_of(session: Session, result_id: str | None) -> str | None:
    return session.scalar(select(FingerprintRow.build).join(ResultRow).where(ResultRow.id == result_id))


class Confirmation:
    def __init__(self, rerunner: Rerunner, host: str, gpu: str) -> None:
        self._rerunner = rerunner
        self._place = (host, gpu)
        self._rounds: Counter[_Doubt] = Counter()
        self._impossible: set[_Doubt] = set()

    def run(self, *, until: Callable[[], bool] = lambda: False) -> None:
        """Takes the cheapest cases first, in turns. Raises OutOfTime."""
        while not until():
            with self._rerunner.warehouse.reading() as session:
                doubts = _doubts(session, *self._place)
            if not (possible := doubts.keys() - self._impossible):
                return
            doubt = min(
                possible,
                key=lambda doubt: (self._rounds[doubt] // _ROUNDS_A_TURN, doubt.seconds, doubt.new_result_id),
            )
            self._rounds[doubt] += 1
            try:
                self._round(doubt, doubts[doubt])
            except JobFailed as failure:
                log.warning("Cannot measure again: %s", failure.reason)
                self._impossible.add(doubt)

    def _round(self, doubt: _Doubt, points: dict[int, Point]) -> None:
        rerunner = self._rerunner
        job, new_build = rerunner.job_of(doubt.new_result_id)
        with rerunner.warehouse.reading() as session:
            old_build = build_of(session, doubt.good_result_id)
        wanted = list(points.values())
        if self._rounds[doubt] == 1:
            log.info(
                "Measuring again: %s in %s", ", ".join(dict.fromkeys(p.label for p in wanted)), job.label
            )
        old: Reading | None = None
        if doubt.step == "pair" and old_build and new_build:
            old, new = rerunner.pair(job, wanted, old_build, new_build)
        else:
            new = rerunner.run(job, wanted)
        with rerunner.warehouse.writing() as session:
            session.add_all(
                Rerun(
                    series_id=series_id,
                    good_result_id=doubt.good_result_id if old else None,
                    new_result_id=doubt.new_result_id,
                    old=old.values.get(point) if old else None,
                    new=new.values.get(point),
                    measured_at=utc_now(),
                )
                for series_id, point in points.items()
            )
            examine(session, list(points), rerunner.config.alerts)
