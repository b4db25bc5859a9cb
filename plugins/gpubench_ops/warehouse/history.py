"""The watched history of a series: one point a night."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date
from functools import lru_cache
from typing import Any

from sqlalchemy import ColumnElement, Text, cast, false, func, or_, select, true
from sqlalchemy.orm import Session

from gpubench_ops.records import WATCHED_PURPOSES, Purpose, Status
from gpubench_ops.records.history import Night, latest_possible_night
from gpubench_ops.warehouse.nights import IS_VALID, IS_WATCHED
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series

# A series that joins another is read as part of that one's history.
HISTORY_ID = func.coalesce(Series.joins_id, Series.id)

NOT_ATTEMPTS = (Status.DEFERRED.value, Status.CANCELLED.value)
_marks = lru_cache(json.loads)  # few differ, and decoding each row's takes a third of the reading


def members_of(session: Session, history_ids: Collection[int]) -> dict[int, int]:
    """Returns the series that make up these histories, each with its history's id."""
    wanted = or_(Series.id.in_(history_ids), Series.joins_id.in_(history_ids))
    return dict(session.execute(select(Series.id, HISTORY_ID).where(wanted)).all())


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
    attempts = read_attempts(session, history_ids, WATCHED_PURPOSES, latest=latest)
    return {id_: nights_of(Night(*attempt) for attempt in attempts[id_]) for id_ in history_ids}


def nights_of(attempts: Iterable[Night]) -> list[Night]:
    """Picks each night's latest valid attempt, or else its latest."""
    nights: dict[date, Night] = {}
    for attempt in attempts:
        if attempt.valid or attempt.night not in nights or not nights[attempt.night].valid:
            nights[attempt.night] = attempt
    return [nights[night] for night in sorted(nights)]


def read_attempts(
    session: Session,
    history_ids: Sequence[int],
    purposes: Iterable[Purpose],
    more: Sequence[Any] = (),
    latest: int | None = None,
    *,
    with_excluded: bool = False,
) -> dict[int, list[Sequence[Any]]]:
    """Returns the fields of a Night, and `more` columns, for each history's attempts in the order they began."""
    members = members_of(session, history_ids)
    row = MeasurementRow
    query = (
        select(
            row.series_id, row.night, row.value, row.status, row.reason, row.quarantine, cast(row.marks, Text)
        )
        .add_columns(row.result_id, ResultRow.fingerprint_id, ResultRow.purpose, *more)
        .join(ResultRow)
        .where(rows_of(session, members, latest), row.night <= latest_possible_night())
        .where(true() if with_excluded else row.excluded.is_(None), row.status.not_in(NOT_ATTEMPTS))
        .where(ResultRow.purpose.in_([purpose.value for purpose in purposes]))
        .order_by(ResultRow.started_at, ResultRow.id, row.id)
    )
    attempts: dict[int, list[Sequence[Any]]] = defaultdict(list)
    for attempt in session.connection().execute(query).all():
        attempts[members[attempt[0]]].append((*attempt[1:6], _marks(attempt[6]), *attempt[7:]))
    return attempts


def read_fingerprint(session: Session, fingerprint_id: str) -> dict[str, str]:
    return dict(session.get_one(FingerprintRow, fingerprint_id).fields)
