"""Finds series and results, for people who browse."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any

from sqlalchemy import ColumnElement, Select, Text, cast, func, or_, select
from sqlalchemy.orm import Session

from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.nights import IS_WATCHED
from gpubench_ops.warehouse.tables.results import FingerprintRow, LogRow, MeasurementRow, ResultRow, Series

_MOST_WORDS = 12
_NAMES_OFFERED = 300
_LAST_NIGHT = (
    select(func.max(MeasurementRow.night)).where(MeasurementRow.series_id == Series.id).scalar_subquery()
)


def _has_words(words: str, *columns: Any) -> list[ColumnElement[bool]]:
    return [
        or_(*(column.icontains(word, autoescape=True) for column in columns))
        for word in words.replace("+", " ").split()[:_MOST_WORDS]
    ]


def find_series(words: str) -> Select[Any]:
    """Each word must be part of some name. The most recently measured come first."""
    s = Series
    names = (s.host, s.gpu, s.environment, s.variant, s.suite, s.model, s.test, s.metric)
    query = select(s).where(s.joins_id.is_(None), *_has_words(words, *names, cast(s.params, Text)))
    return query.order_by(_LAST_NIGHT.desc(), s.watched.desc(), s.model, s.suite, s.test, s.environment, s.id)


def find_results(words: str, night: date | None) -> Select[Any]:
    r = ResultRow
    names = (r.host, r.gpu, r.environment, r.variant, r.suite, r.model, r.status, r.purpose)
    query = select(r).where(*_has_words(words, *names)).order_by(r.night.desc(), r.started_at.desc(), r.id)
    return query.where(r.night == night) if night else query


def series_by_id(session: Session, ids: Iterable[int]) -> dict[int, Series]:
    return {series.id: series for series in session.scalars(select(Series).where(Series.id.in_(list(ids))))}


def last_nights(session: Session, *conditions: ColumnElement[bool]) -> dict[int, date]:
    """When each history was last measured."""
    latest: dict[int, date] = {}
    for history_id, night in session.execute(select(HISTORY_ID, _LAST_NIGHT).where(*conditions)):
        if night:
            latest[history_id] = max(night, latest.get(history_id, night))
    return latest


def watched_series(session: Session) -> list[tuple[Series, date]]:
    """Each with its last night."""
    latest = last_nights(session, Series.nightly | Series.imported)
    heads = session.scalars(select(Series).where(Series.joins_id.is_(None), Series.watched))
    return [(series, latest[series.id]) for series in heads if series.id in latest]


def in_other_environments(session: Session, own: Series) -> list[Series]:
    """The same model and test on the same host, the most recently measured first."""
    query = select(Series).filter_by(host=own.host, model=own.model, test=own.test, metric=own.metric)
    others = query.where(Series.joins_id.is_(None), Series.id != own.id)
    found = session.scalars(others.order_by(_LAST_NIGHT.desc(), Series.environment, Series.variant))
    return [series for series in found if series.params == own.params]


def outside_history(session: Session, history_id: int, limit: int) -> list[tuple[MeasurementRow, ResultRow]]:
    """A series' manual runs, re-runs, backfills and excluded points, newest first."""
    members = select(Series.id).where(or_(Series.id == history_id, Series.joins_id == history_id))
    row = MeasurementRow
    query = select(row, ResultRow).join(ResultRow).where(row.series_id.in_(session.scalars(members).all()))
    query = query.where(or_(~IS_WATCHED, row.excluded.is_not(None))).order_by(ResultRow.started_at.desc())
    return [(measurement, result) for measurement, result in session.execute(query.limit(limit))]


def read_fingerprints(session: Session, ids: Iterable[str]) -> dict[str, dict[str, str]]:
    query = select(FingerprintRow.id, FingerprintRow.fields).where(FingerprintRow.id.in_(set(ids)))
    return {row.id: row.fields for row in session.execute(query)}


def measurement_rows(session: Session, result_id: str) -> Sequence[MeasurementRow]:
    """In the order of the result's measurements."""
    return session.scalars(
        select(MeasurementRow).filter_by(result_id=result_id).order_by(MeasurementRow.id)
    ).all()


def log_names(session: Session, result_id: str) -> set[str]:
    return set(session.scalars(select(LogRow.name).filter_by(result_id=result_id)))


def previous_result(session: Session, own: ResultRow) -> ResultRow | None:
    """The same case's, from its last night before this one."""
    query = select(ResultRow).where(ResultRow.case == own.case, ResultRow.night < own.night, IS_WATCHED)
    return session.scalar(query.order_by(ResultRow.night.desc(), ResultRow.started_at.desc()).limit(1))


def comparable_names(session: Session, by: str) -> list[str]:
    """The dates, environments, drivers or builds that there are, the most recent first."""
    if by == "date":
        nights = select(ResultRow.night).distinct().where(IS_WATCHED).order_by(ResultRow.night.desc())
        return [str(night) for night in session.scalars(nights.limit(_NAMES_OFFERED))]
    if by == "environment":
        newest_first = sorted(
            watched_series(session), key=lambda s: (-s[1].toordinal(), s[0].environment_label)
        )
        return list(dict.fromkeys(series.environment_label for series, _ in newest_first))[:_NAMES_OFFERED]
    name = FingerprintRow.driver if by == "driver" else FingerprintRow.build
    query = select(name).join(ResultRow).where(name.is_not(None)).group_by(name)
    found = session.scalars(query.order_by(func.max(ResultRow.night).desc(), name).limit(_NAMES_OFFERED))
    return list(filter(None, found))
