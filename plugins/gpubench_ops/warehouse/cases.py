"""What earlier nights tell the planner about each case."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from gpubench_ops.records import PEAK_VRAM_MIB, Purpose, Status
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow, Series

_NIGHTS_REMEMBERED = 5
# These say nothing about how long a case takes, or whether it works.
_NEVER_RAN = [status.value for status in (Status.DEFERRED, Status.CANCELLED, Status.BUILD_FAILED)]


@dataclass
class CasePast:
    last_night: date | None = None  # of its last turn
    durations_s: list[float] = field(default_factory=list)
    peak_vram_mib: float | None = None
    at_least_s: float = 0  # how long it had run when a window closed on it, since it last finished


def read_case_pasts(session: Session, host: str, before: date) -> dict[str, CasePast]:
    """By Job.case. A night's duration includes its retry."""
    row = ResultRow
    recent = (
        select(row.id, row.case.label("case"), row.night, row.status, row.started_at, row.finished_at)
        .add_columns(func.dense_rank().over(partition_by=row.case, order_by=row.night.desc()).label("age"))
        .where(row.host == host, row.purpose == Purpose.NIGHTLY.value, row.night < before)
        .where(or_(row.status.not_in(_NEVER_RAN), row.cut_short))
        .subquery()
    )
    attempts: dict[str, dict[date, list[tuple[str, float]]]] = defaultdict(lambda: defaultdict(list))
    for attempt in session.execute(select(recent).where(recent.c.age <= _NIGHTS_REMEMBERED)):
        seconds = (attempt.finished_at - attempt.started_at).total_seconds()
        attempts[attempt.case][attempt.night].append((attempt.status, seconds))
    pasts = {case: _past(nights) for case, nights in attempts.items()}
    peaks = (
        select(recent.c.case, func.max(MeasurementRow.value))
        .join(MeasurementRow, MeasurementRow.result_id == recent.c.id)
        .join(Series)
        .where(recent.c.age == 1, Series.metric == PEAK_VRAM_MIB.name, MeasurementRow.quarantine.is_(None))
        .group_by(recent.c.case)
    )
    for case, peak in session.execute(peaks):
        pasts[case].peak_vram_mib = peak
    return pasts


def _past(nights: dict[date, list[tuple[str, float]]]) -> CasePast:
    past = CasePast()
    for night, attempts in sorted(nights.items()):
        durations = sorted(seconds for _, seconds in attempts)
        if any(status != Status.DEFERRED for status, _ in attempts):
            past.last_night, past.at_least_s = night, 0
            past.durations_s.append(sum(durations[-2:]))
            continue
        if past.at_least_s:  # cut short again: that was its turn, or it would head every night
            past.last_night = night
        past.at_least_s = max(past.at_least_s, durations[-1])
    return past
