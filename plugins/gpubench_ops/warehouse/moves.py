"""Which of a night's values lie furthest from the nights before it."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from itertools import islice
from typing import NamedTuple

from sqlalchemy import ColumnElement, exists, func, or_, select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.scale import percent_change
from gpubench_ops.records.history import Night
from gpubench_ops.warehouse.history import HISTORY_ID, members_of
from gpubench_ops.warehouse.nights import IS_VALID, IS_WATCHED, night_before
from gpubench_ops.warehouse.tables.alerts import Watch
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow, Series

_NIGHTS_COMPARED = 7
_SHORTLIST = 100  # of losses, and of gains


class LatestMove(NamedTuple):
    """A night's value, and how far it lies from the median of the nights before it.

    The distance is cheap enough to sort every series by. Only a Change says whether it means anything.
    """

    history_id: int
    value: float
    earlier_nights: int
    gain_pct: float  # negative for a loss


def _gain_pct(earlier: Sequence[float], value: float, better: str) -> float:
    return percent_change(statistics.median(earlier or [value]), value) * (1 if better == "higher" else -1)


def latest_move(nights: Sequence[Night], series: Series) -> tuple[date | None, float | None]:
    """Returns the night of a history's latest value, and its gain."""
    valued = ((one.night, one.value) for one in reversed(nights) if one.valid and one.value is not None)
    if not (latest := list(islice(valued, _NIGHTS_COMPARED + 1))):
        return None, None
    (night, value), *earlier = latest
    return night, _gain_pct([one for _, one in earlier], value, series.better)


def read_moves(session: Session, night: date) -> tuple[int, list[LatestMove]]:
    """Returns how many watched values the night has, and at least its largest losses and gains, largest first."""
    first = night
    for _ in range(_NIGHTS_COMPARED):
        first = night_before(session, first) or first
    is_pending = or_(exists().where(Watch.dirty), exists().where(~ResultRow.analysed))
    if night != night_before(session) or session.scalar(select(is_pending)):
        moves = _moves(session, night, ResultRow.night.between(first, night))
        return len(moves), moves
    tonight = select(Watch.series_id).where(Watch.moved_night == night)
    ends = (tonight.order_by(order).limit(_SHORTLIST) for order in (Watch.moved_pct, Watch.moved_pct.desc()))
    ids = [id_ for query in ends for id_ in session.scalars(query)]
    members = members_of(session, ids)
    chosen = MeasurementRow.series_id.in_(members) & MeasurementRow.night.between(first, night)
    count = session.scalar(select(func.count()).select_from(tonight.subquery()))
    return count or 0, _moves(session, night, chosen)


def _moves(session: Session, night: date, chosen: ColumnElement[bool]) -> list[LatestMove]:
    row = MeasurementRow
    query = (
        select(HISTORY_ID, Series.better, row.night, row.value).select_from(ResultRow).join(row).join(Series)
    )
    values: dict[int, dict[date, float]] = defaultdict(dict)
    directions = {}
    for history_id, better, day, value in session.connection().execute(
        query.where(chosen, IS_WATCHED, Series.watched, IS_VALID).order_by(ResultRow.started_at, row.id)
    ):
        assert value is not None
        values[history_id][day], directions[history_id] = value, better
    moves = [
        LatestMove(id_, tonight, len(by_night), _gain_pct(list(by_night.values()), tonight, directions[id_]))
        for id_, by_night in values.items()
        if (tonight := by_night.pop(night, None)) is not None
    ]
    return sorted(moves, key=lambda move: (-abs(move.gain_pct), move.history_id))
