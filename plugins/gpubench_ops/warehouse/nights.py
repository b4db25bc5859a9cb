"""What one night's jobs came to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

from sqlalchemy import Text, and_, bindparam, cast, exists, func, or_, select, true
from sqlalchemy.orm import Session

from gpubench_ops.records import TOKENS_PER_S, WATCHED_PURPOSES, Job, Point, Purpose, Status
from gpubench_ops.records.history import latest_possible_night
from gpubench_ops.records.measurement import BUDGET_MISSED
from gpubench_ops.runner.registry import headlines_of
from gpubench_ops.runner.suite import ANY_TEST
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.results import MeasurementRow, PlannedJob, ResultRow, Series

IS_WATCHED = ResultRow.purpose.in_([purpose.value for purpose in WATCHED_PURPOSES])
IS_VALID = and_(
    MeasurementRow.value.is_not(None), MeasurementRow.quarantine.is_(None), MeasurementRow.excluded.is_(None)
)
_IS_PLANNED = PlannedJob.purpose == Purpose.NIGHTLY.value
_LATEST_NIGHTS = select(
    *(
        select(night)
        .where(counts, night < bindparam("later"))
        .order_by(night.desc())
        .limit(1)
        .scalar_subquery()
        for night, counts in ((ResultRow.night, IS_WATCHED), (PlannedJob.night, _IS_PLANNED))
    )
)
_HOST_REMEMBERED = timedelta(days=14)


class Absent(NamedTuple):
    job: Job
    reason: str


class Quarantined(NamedTuple):
    result_id: str
    series: Series
    value: float | None
    reason: str


@dataclass(frozen=True)
class NightOutcome:
    night: date
    results: list[ResultRow]  # each job's last attempt
    missing: list[Absent]
    deferred: list[Absent]
    quarantined: list[Quarantined]
    over_budget: set[str]  # the ids of those results that miss a budget
    silent_hosts: dict[str, date]  # those that ran lately but not on this night, and when they last did

    @property
    def failed(self) -> list[ResultRow]:
        return [result for result in self.results if Status(result.status).is_failure]

    @property
    def succeeded(self) -> list[ResultRow]:
        return [result for result in self.results if result.status == Status.OK]

    @property
    def hosts(self) -> list[str]:
        planned = {absent.job.host for absent in (*self.missing, *self.deferred)}
        return sorted(planned | {result.host for result in self.results})

    @property
    def unanalysed(self) -> int:
        return sum(not result.analysed for result in self.results)


def night_before(session: Session, later: date = date.max) -> date | None:
    """Returns the latest night with a plan or a result."""
    later = min(later, latest_possible_night() + timedelta(days=1))
    return max(filter(None, session.execute(_LATEST_NIGHTS, {"later": later}).one()), default=None)


def night_after(session: Session, earlier: date) -> date | None:
    found = [
        session.scalar(
            select(night)
            .where(counts, night > earlier, night <= latest_possible_night())
            .order_by(night)
            .limit(1)
        )
        for night, counts in ((ResultRow.night, IS_WATCHED), (PlannedJob.night, _IS_PLANNED))
    ]
    return min(filter(None, found), default=None)


def read_night(session: Session, night: date) -> NightOutcome:
    attempts = session.scalars(select(ResultRow).where(ResultRow.night == night, IS_WATCHED)).all()
    results = _last_attempts(attempts)
    missing, deferred = _absent(session, night, results)
    return NightOutcome(
        night,
        results,
        missing,
        deferred,
        _quarantined(session, night, results),
        _over_budget(session, night) & {row.id for row in results},
        _silent(session, night),
    )


def _last_attempts(attempts: Sequence[ResultRow]) -> list[ResultRow]:
    """A retry or a second run of the night replaces the first, unless it never got to run."""
    never_ran = (Status.DEFERRED, Status.CANCELLED)
    ordered = sorted(attempts, key=lambda row: (row.status not in never_ran, row.finished_at, row.started_at))
    # Imported logs of one case hold different tests, so none stands for another.
    last = {row.id if row.purpose == Purpose.IMPORTED else row.case: row for row in ordered}
    return sorted(last.values(), key=lambda row: (row.host, row.suite, row.environment, row.model))


def _absent(session: Session, night: date, results: list[ResultRow]) -> tuple[list[Absent], list[Absent]]:
    answered = exists().where(ResultRow.case == PlannedJob.case, ResultRow.night == night, IS_WATCHED)
    query = select(PlannedJob).where(PlannedJob.night == night, _IS_PLANNED, ~answered)
    plans = {plan.case: plan for plan in session.scalars(query.order_by(PlannedJob.planned_at))}.values()
    missing = [
        Absent(Job.model_validate(plan.job), f"planned at {plan.planned_at:%H:%M} UTC; no result has arrived")
        for plan in plans
        if plan.deferred is None
    ]
    deferred = [Absent(Job.model_validate(plan.job), plan.deferred) for plan in plans if plan.deferred]
    deferred += [
        Absent(Job.model_validate(row.document["job"]), row.detail or "")
        for row in results
        if row.status == Status.DEFERRED
    ]
    return missing, deferred


def _quarantined(session: Session, night: date, results: list[ResultRow]) -> list[Quarantined]:
    row, standing = MeasurementRow, {result.id for result in results}
    query = select(row, Series).join(Series).join(ResultRow).order_by(row.id)
    return [
        Quarantined(m.result_id, series, m.value, m.quarantine or "")
        for m, series in session.execute(query.where(ResultRow.night == night, row.quarantine.is_not(None)))
        if m.result_id in standing
    ]


def _silent(session: Session, night: date) -> dict[str, date]:
    since = date.fromordinal(max(1, night.toordinal() - _HOST_REMEMBERED.days))
    latest: dict[str, date] = {}
    for table in (PlannedJob, ResultRow):
        query = select(table.host, func.max(table.night)).group_by(table.host)
        lately = query.where(table.purpose == Purpose.NIGHTLY.value, table.night.between(since, night))
        for host, last in session.execute(lately):
            latest[host] = max(last, latest.get(host, last))
    return {host: last for host, last in sorted(latest.items()) if last < night}


def read_main_values(session: Session, results: Sequence[ResultRow]) -> dict[str, dict[Point, float]]:
    """Returns each result's valid, watched speeds, and the values of its suite's headlines."""
    row = MeasurementRow
    headlines = {
        (point.test, point.metric)
        for suite in {r.suite for r in results}
        for point in headlines_of(suite).values()
    }
    is_main = or_(
        Series.watched & (Series.metric == TOKENS_PER_S.name),
        *(
            (Series.metric == metric) & (Series.test == test if test != ANY_TEST else true())
            for test, metric in sorted(headlines)
        ),
    )
    query = select(row.result_id, row.value, Series).join(Series).where(IS_VALID, is_main).order_by(row.id)
    values: dict[str, dict[Point, float]] = defaultdict(dict)
    for result_id, value, series in session.execute(query.where(row.result_id.in_([r.id for r in results]))):
        assert value is not None
        values[result_id][point_of(series)] = value
    return values


def _over_budget(session: Session, night: date) -> set[str]:
    """Returns the night's results that miss a budget that the user set."""
    marks = cast(MeasurementRow.marks, Text)
    query = select(ResultRow.id).join(MeasurementRow).where(ResultRow.night == night, IS_VALID)
    return set(session.scalars(query.where(*map(marks.contains, sorted(BUDGET_MISSED)))))
