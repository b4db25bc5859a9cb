"""What earlier nights tell the planner about each case."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date
from functools import cache

from sqlalchemy import Date, Executable, Text, bindparam, func, or_, select
from sqlalchemy.orm import Session, aliased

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


@cache
def _queries() -> tuple[Executable, Executable]:
    """Returns those for a host's latest attempts, and for each case's latest peak. They are slow to build."""
    row, other, host, before = (
        ResultRow,
        aliased(ResultRow),
        bindparam("host", type_=Text),
        bindparam("before", type_=Date),
    )
    nightly_pairs = select(other.experiment).where(other.host == host, other.purpose == Purpose.NIGHTLY.value)
    recent = (
        select(
            row.id,
            row.case.label("case"),
            row.night,
            row.status,
            row.started_at,
            row.finished_at,
            row.experiment,
        )
        .add_columns(func.dense_rank().over(partition_by=row.case, order_by=row.night.desc()).label("age"))
        .where(row.host == host, row.night < before)
        .where(or_(row.purpose == Purpose.NIGHTLY.value, row.experiment.in_(nightly_pairs)))
        .where(or_(row.status.not_in(_NEVER_RAN), row.cut_short))
        .subquery()
    )
    peaks = (
        select(recent.c.case, func.max(MeasurementRow.value))
        .join(MeasurementRow, MeasurementRow.result_id == recent.c.id)
        .join(Series)
        .where(recent.c.age == 1, Series.metric == PEAK_VRAM_MIB.name, MeasurementRow.quarantine.is_(None))
        .group_by(recent.c.case)
    )
    return select(recent).where(recent.c.age <= _NIGHTS_REMEMBERED).order_by(recent.c.finished_at), peaks


def read_case_pasts(session: Session, host: str, before: date) -> dict[str, CasePast]:
    """By Job.case. A night's duration includes its retry and its control."""
    (latest, peaks), values = _queries(), {"host": host, "before": before}
    attempts: dict[str, dict[date, dict[str, tuple[str, float]]]] = defaultdict(lambda: defaultdict(dict))
    for attempt in session.execute(latest, values):
        # The processes of a job and its control are one attempt, which is done once the first of them is.
        own, key = attempts[attempt.case][attempt.night], attempt.experiment or attempt.id
        status, seconds = own.get(key, (attempt.status, 0))
        own[key] = status, seconds + (attempt.finished_at - attempt.started_at).total_seconds()
    pasts = {
        case: _past({night: list(own.values()) for night, own in nights.items()})
        for case, nights in attempts.items()
    }
    for case, peak in session.execute(peaks, values):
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
