"""The watched history of a series: one point a night."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any

from sqlalchemy import ColumnElement, Executable, Text, bindparam, cast, false, func, or_, select
from sqlalchemy.orm import Session

from gpubench_ops.records import Status
from gpubench_ops.records.history import Night, latest_possible_night
from gpubench_ops.warehouse.nights import IS_VALID, IS_WATCHED
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series

# A series that joins another is read as part of that one's history.
HISTORY_ID = func.coalesce(Series.joins_id, Series.id)
_MEMBERS = select(Series.id, HISTORY_ID).where(
    or_(Series.id.in_(bindparam("ids")), Series.joins_id.in_(bindparam("ids")))
)

NOT_ATTEMPTS = (Status.DEFERRED.value, Status.CANCELLED.value)
# Each attempt's series, and the fields of its Night.
ATTEMPTS = (
    select(MeasurementRow.series_id, MeasurementRow.night, MeasurementRow.value, MeasurementRow.status)
    .add_columns(MeasurementRow.reason, MeasurementRow.quarantine, cast(MeasurementRow.marks, Text))
    .add_columns(MeasurementRow.result_id, ResultRow.fingerprint_id, ResultRow.purpose)
    .join(ResultRow)
    .where(MeasurementRow.night <= bindparam("last_night"), MeasurementRow.status.not_in(NOT_ATTEMPTS))
    .order_by(ResultRow.started_at, ResultRow.id, MeasurementRow.id)
)
_marks = lru_cache(json.loads)  # few differ, and decoding each row's takes a third of the reading


def members_of(session: Session, history_ids: Collection[int]) -> dict[int, int]:
    """Returns the series that make up these histories, each with its history's id."""
    return dict(session.execute(_MEMBERS, {"ids": list(history_ids)}).all())


def rows_of(session: Session, series_ids: Collection[int], latest: int | None = None) -> ColumnElement[bool]:
    """Selects these series' measurements, or only as far back as each one's `latest` watched values."""
    row = MeasurementRow
    if latest is None:
        return row.series_id.in_(series_ids)
    first = (
        select(row.night)
        .distinct()
        .join(ResultRow)
        .where(row.series_id == Series.id, row.night <= latest_possible_night(), IS_WATCHED, IS_VALID)
        .order_by(row.night.desc())
        .offset(latest - 1)
        .limit(1)
    )
    since: dict[date, list[int]] = defaultdict(list)
    firsts = select(Series.id, first.scalar_subquery()).where(Series.id.in_(series_ids))
    for series_id, night in session.execute(firsts):
        since[night or date.min].append(series_id)
    return or_(false(), *(row.series_id.in_(ids) & (row.night >= night) for night, ids in since.items()))


def read_histories(
    session: Session, history_ids: Sequence[int], latest: int | None = None
) -> dict[int, list[Night]]:
    """Returns each history's nights, oldest first. Ask for a few hundred at a time.

    With `latest`, nights before so many values may be left out.
    """
    members = members_of(session, history_ids)
    query = ATTEMPTS.where(rows_of(session, members, latest), IS_WATCHED, MeasurementRow.excluded.is_(None))
    attempts = read_attempts(session, query, members)
    return {id_: nights_of(Night(*attempt) for attempt in attempts[id_]) for id_ in history_ids}


def nights_of(attempts: Iterable[Night]) -> list[Night]:
    """Picks each night's latest valid attempt, or else its latest."""
    nights: dict[date, Night] = {}
    for attempt in attempts:
        if attempt.night not in nights or attempt.valid or not nights[attempt.night].valid:
            nights[attempt.night] = attempt
    return [nights[night] for night in sorted(nights)]


def read_attempts(
    session: Session, query: Executable, members: Mapping[int, int]
) -> dict[int, list[Sequence[Any]]]:
    """Runs a query that is made from ATTEMPTS, and returns each history's attempts in the order they began."""
    values = {"last_night": latest_possible_night(), "members": list(members)}
    attempts: dict[int, list[Sequence[Any]]] = defaultdict(list)
    for attempt in session.connection().execute(query, values).all():
        attempts[members[attempt[0]]].append((*attempt[1:6], _marks(attempt[6]), *attempt[7:]))
    return attempts


def read_fingerprint(session: Session, fingerprint_id: str) -> dict[str, str]:
    return dict(session.get_one(FingerprintRow, fingerprint_id).fields)
