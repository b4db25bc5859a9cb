"""Finds series and results, for people who browse."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from functools import cache
from itertools import combinations
from operator import itemgetter
from typing import Any

from sqlalchemy import ColumnElement, Select, Text, cast, exists, func, literal, or_, select
from sqlalchemy.orm import Session, aliased

from gpubench_ops.records import Purpose, Status
from gpubench_ops.records.commits import SHORTEST_COMMIT
from gpubench_ops.records.facts import MODEL_BYTES
from gpubench_ops.warehouse.history import HISTORY_ID, members_of
from gpubench_ops.warehouse.nights import IS_WATCHED
from gpubench_ops.warehouse.tables.results import FingerprintRow, LogRow, MeasurementRow, ResultRow, Series

_MOST_WORDS = 12
_SHORTEST_ID = 4
_NAMES_TRIED = 30
_FAILURES = [status.value for status in Status if status.is_failure]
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
    test = func.length(s.test), s.test  # so that d4096 comes before d16384
    return query.order_by(_LAST_NIGHT.desc(), s.watched.desc(), s.model, s.suite, *test, s.environment, s.id)


def is_excluded(result: Any) -> ColumnElement[bool]:
    """`result` is ResultRow, or an alias of it."""
    row = MeasurementRow
    return exists().where(row.result_id == result.id, row.excluded.is_not(None)).correlate_except(row)


def exclusions(session: Session, result_ids: Iterable[str]) -> dict[str, str]:
    """Returns why each of these results that is excluded is so."""
    row = MeasurementRow
    query = select(row.result_id, row.excluded).where(row.result_id.in_(set(result_ids)))
    return {id_: str(why) for id_, why in session.execute(query.where(row.excluded.is_not(None)))}


def _result_has(r: Any, word: str) -> ColumnElement[bool]:
    names = (r.host, r.gpu, r.environment, r.variant, r.suite, r.model, r.status, r.purpose)
    ways = _has_words(word, *names, cast(r.night, Text))
    ways += [r.status.in_(_FAILURES)] * (word.lower() == "failed")
    ways += [is_excluded(r)] * (word.lower() == "excluded")
    if len(word) >= _SHORTEST_ID:  # a shorter word starts some id by chance
        ways += [column.istartswith(word, autoescape=True) for column in (r.id, r.side_build)]
        ways.append(r.fingerprint_id.in_(_of_build(word)))
    return or_(*ways)


def find_results(words: str, night: date | None) -> Select[Any]:
    """Each word must be part of a name, the status, the date or the build, or start the id.

    Each side of an experiment is listed once, and a control goes under its job. A failure is never folded away.
    """
    r, other, wanted = ResultRow, aliased(ResultRow), words.replace("+", " ").split()[:_MOST_WORDS]
    stands_for_it = exists().where(
        *(other.case == r.case, other.night == r.night, other.experiment == r.experiment),
        *(_result_has(other, word) for word in wanted),
        or_(r.status == Status.OK.value, r.status == other.status),
        or_(
            (r.purpose == Purpose.CONTROL.value) & (other.purpose != r.purpose),
            (other.side == r.side) & r.pair.is_not(None) & or_(other.pair.is_(None), other.pair > r.pair),
        ),
    )
    query = select(r).where(*(_result_has(r, word) for word in wanted))
    query = query.where(or_(r.experiment.is_(None), ~stands_for_it))
    query = query.order_by(r.night.desc(), r.started_at.desc(), r.id)
    return query.where(r.night == night) if night else query


def experiment_of(session: Session, own: ResultRow) -> Sequence[ResultRow]:
    """Returns the results of the experiment that one is part of, in the order in which they ran."""
    query = select(ResultRow).filter_by(night=own.night, experiment=own.experiment)
    return session.scalars(query.order_by(ResultRow.started_at)).all() if own.experiment else []


def _of_build(word: str) -> Select[Any]:
    """A commit may be stored in full and typed short, or the other way round."""
    build = FingerprintRow.build
    is_its_start = (func.length(build) >= SHORTEST_COMMIT) & literal(word.lower()).startswith(build)
    return select(FingerprintRow.id).where(build.istartswith(word, autoescape=True) | is_its_start)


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
    """A series' manual runs, re-runs, backfills and excluded points: the excluded first, then the newest."""
    row = MeasurementRow
    query = select(row, ResultRow).join(ResultRow).where(row.series_id.in_(members_of(session, [history_id])))
    query = query.where(or_(~IS_WATCHED, row.excluded.is_not(None)))
    query = query.order_by(row.excluded.is_(None), ResultRow.started_at.desc())
    return [(measurement, result) for measurement, result in session.execute(query.limit(limit))]


def read_fingerprints(session: Session, ids: Iterable[str]) -> dict[str, dict[str, str]]:
    query = select(FingerprintRow.id, FingerprintRow.fields).where(FingerprintRow.id.in_(set(ids)))
    return {row.id: row.fields for row in session.execute(query)}


def model_size_gib(session: Session, result_ids: Iterable[str]) -> float | None:
    """Returns a model's size, from the latest of these results that states it."""
    size = ResultRow.document["facts"][MODEL_BYTES].as_float()
    query = select(size).where(ResultRow.id.in_(set(result_ids))).order_by(ResultRow.night.desc())
    return next((found / 2**30 for found in session.scalars(query) if found), None)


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


def comparable_names(session: Session, by: str) -> dict[str, date]:
    """Returns the dates, environments, drivers or builds that there are, each with its last night, latest first."""
    if by == "date":
        nights = select(ResultRow.night).distinct().where(IS_WATCHED).order_by(ResultRow.night.desc())
        return {str(night): night for night in session.scalars(nights.limit(_NAMES_OFFERED))}
    if by == "environment":
        last = {
            series.environment_label: night
            for series, night in sorted(watched_series(session), key=itemgetter(1))
        }
        return dict(sorted(last.items(), key=lambda one: (-one[1].toordinal(), one[0]))[:_NAMES_OFFERED])
    name, night = _name_column(by), func.max(ResultRow.night)
    query = select(name, night).join(ResultRow).where(name.is_not(None)).group_by(name)
    return {
        row[0]: row[1] for row in session.execute(query.order_by(night.desc(), name).limit(_NAMES_OFFERED))
    }


def _name_column(by: str) -> Any:
    return FingerprintRow.driver if by == "driver" else FingerprintRow.build


def usual_pair(session: Session, by: str, names: Mapping[str, date]) -> tuple[str, str] | None:
    """Returns the latest old and new name that have a test in common."""
    tests: dict[str, set[object]] = defaultdict(set)
    for series, _ in watched_series(session) if by == "environment" else ():
        tests[series.environment_label].add((series.host, series.suite, series.model, series.test_label))

    @cache
    def tests_of(name: str) -> set[object]:
        if by == "environment":
            return tests[name]
        query = (
            select(HISTORY_ID).select_from(ResultRow).join(MeasurementRow).join(Series).join(FingerprintRow)
        )
        query = query.where(ResultRow.night == names[name], Series.watched)
        return set(session.scalars(query.where(IS_WATCHED if by == "date" else _name_column(by) == name)))

    pairs = combinations(list(names)[:_NAMES_TRIED], 2)
    return next(((old, new) for new, old in pairs if tests_of(old) & tests_of(new)), None)
