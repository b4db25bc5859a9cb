"""The watched history of a series: one point a night."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from gpubench_ops.records import WATCHED_PURPOSES, Status
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series

# A series that joins another is read as part of that one's history.
HISTORY_ID = func.coalesce(Series.joins_id, Series.id)

NOT_ATTEMPTS = (Status.DEFERRED.value, Status.CANCELLED.value)


class Night(NamedTuple):
    """A night's latest valid attempt, or its latest attempt if none was valid."""

    night: date
    value: float | None
    status: str
    reason: str | None
    quarantine: str | None
    marks: list[Any]
    result_id: str
    fingerprint_id: str
    purpose: str

    @property
    def valid(self) -> bool:
        return self.value is not None and self.quarantine is None

    @property
    def failed(self) -> bool:
        return self.status != Status.OK and "expected" not in self.marks


def read_histories(session: Session, history_ids: Sequence[int]) -> dict[int, list[Night]]:
    """Oldest first. Ask for a few hundred at a time."""
    wanted = or_(Series.id.in_(history_ids), Series.joins_id.in_(history_ids))
    members = {
        member[0]: member[1] for member in session.execute(select(Series.id, HISTORY_ID).where(wanted))
    }
    row = MeasurementRow
    query = (
        select(
            row.series_id,
            row.night,
            row.value,
            row.status,
            row.reason,
            row.quarantine,
            row.marks,
            row.result_id,
        )
        .add_columns(ResultRow.fingerprint_id, ResultRow.purpose)
        .join(ResultRow)
        .where(row.series_id.in_(members), row.excluded.is_(None), row.status.not_in(NOT_ATTEMPTS))
        .where(ResultRow.purpose.in_([purpose.value for purpose in WATCHED_PURPOSES]))
        .order_by(ResultRow.started_at, row.id)
    )
    nights: dict[int, dict[date, Night]] = defaultdict(dict)
    for series_id, *fields in session.connection().execute(query):
        attempt = Night(*fields)
        history = nights[members[series_id]]
        if attempt.valid or attempt.night not in history or not history[attempt.night].valid:
            history[attempt.night] = attempt
    return {
        history_id: [nights[history_id][night] for night in sorted(nights[history_id])]
        for history_id in history_ids
    }


def read_fingerprint(session: Session, fingerprint_id: str) -> dict[str, str]:
    return dict(session.get_one(FingerprintRow, fingerprint_id).fields)
