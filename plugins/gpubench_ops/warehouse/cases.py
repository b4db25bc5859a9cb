"""What earlier nights tell the planner about each case."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.records import PEAK_VRAM_MIB, Purpose, Status
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow, Series

_NIGHTS_REMEMBERED = 5
# These say nothing about how long a case takes, or whether it works.
_NEVER_RAN = [status.value for status in (Status.DEFERRED, Status.CANCELLED, Status.BUILD_FAILED)]


@dataclass
class CasePast:
    last_night: date | None = None
    durations_s: list[float] = field(default_factory=list)
    peak_vram_mib: float | None = None


def read_case_pasts(session: Session, host: str, before: date) -> dict[str, CasePast]:
    """By Job.case. A night's duration includes its retry."""
    row = ResultRow
    recent = (
        select(row.id, row.case.label("case"), row.night, row.status, row.started_at, row.finished_at)
        .add_columns(func.dense_rank().over(partition_by=row.case, order_by=row.night.desc()).label("age"))
        .where(row.host == host, row.purpose == Purpose.NIGHTLY.value, row.night < before)
        .where(row.status.not_in(_NEVER_RAN))
        .subquery()
    )
    attempts: dict[str, dict[date, list[float]]] = defaultdict(lambda: defaultdict(list))
    for attempt in session.execute(select(recent).where(recent.c.age <= _NIGHTS_REMEMBERED)):
        attempts[attempt.case][attempt.night].append(
            (attempt.finished_at - attempt.started_at).total_seconds()
        )
    pasts = {
        case: CasePast(max(nights), [sum(sorted(durations)[-2:]) for durations in nights.values()])
        for case, nights in attempts.items()
    }
    peaks = (
        select(recent.c.case, func.max(MeasurementRow.value))
        .join(MeasurementRow, MeasurementRow.result_id == recent.c.id)
        .join(Series)
        .where(recent.c.age == 1, Series.metric == PEAK_VRAM_MIB.name)
        .group_by(recent.c.case)
    )
    for case, peak in session.execute(peaks):
        pasts[case].peak_vram_mib = peak
    return pasts


def latest_night(session: Session, host: str) -> date | None:
    query = select(func.max(ResultRow.night)).where(
        ResultRow.host == host, ResultRow.purpose == Purpose.NIGHTLY.value
    )
    return session.scalar(query)
