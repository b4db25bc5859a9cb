"""Reads stored measurements as the observations that a Change is made from."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import date

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from gpubench_ops.records import Status
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import latest_possible_night
from gpubench_ops.warehouse.history import HISTORY_ID, NOT_ATTEMPTS, members_of, rows_of
from gpubench_ops.warehouse.nights import IS_WATCHED
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series


def observe(
    session: Session, *conditions: ColumnElement[bool], pooled: bool = False
) -> dict[int, list[Observation]]:
    """Returns one observation a night for each history, oldest first, from the rows that meet the conditions.

    A night is its latest valid attempt, or with `pooled` all of them, or else its latest attempt.
    """
    row = MeasurementRow
    query = (
        select(
            HISTORY_ID, row.night, row.value, row.samples, row.status, row.marks, row.reason, row.quarantine
        )
        .add_columns(FingerprintRow.build, FingerprintRow.driver, FingerprintRow.kernel)
        .select_from(row)
        .join(Series)
        .join(ResultRow)
        .join(FingerprintRow)
        .where(row.night <= latest_possible_night())
        .where(*conditions, row.excluded.is_(None), row.status.not_in(NOT_ATTEMPTS))
        .order_by(ResultRow.started_at, row.id)
    )
    histories: dict[int, dict[date, Observation]] = defaultdict(dict)
    for history_id, night, value, samples, status, marks, reason, quarantine, build, *machine in (
        session.connection().execute(query).all()
    ):
        nights = histories[history_id]
        earlier = nights.get(night, Observation(None))
        if value is not None and quarantine is None:
            repeats = repeats_of(samples) or (value,)
            if pooled and earlier.value is not None:
                repeats = (*earlier.repeats, *repeats)
                value = statistics.median(repeats)
            nights[night] = Observation(value, night, build, repeats, machine=tuple(machine))
        elif earlier.value is None:
            failure = Status(status) if status != Status.OK and "expected" not in marks else None
            nights[night] = Observation(
                None, night, build, failure=failure, reason=quarantine or reason, quarantined=bool(quarantine)
            )
    return {key: [nights[night] for night in sorted(nights)] for key, nights in histories.items()}


def observe_histories(
    session: Session, history_ids: Collection[int], latest: int | None = None
) -> dict[int, list[Observation]]:
    """Returns these histories' watched nights. With `latest`, those before so many values may be left out."""
    found = observe(session, rows_of(session, members_of(session, history_ids), latest), IS_WATCHED)
    return {history_id: found.get(history_id, []) for history_id in history_ids}


def repeats_of(samples: Sequence[Sequence[float | str]]) -> tuple[float, ...]:
    """Returns each process's median. A sample that was not finite is stored as text, and is left out."""
    finite = ([sample for sample in process if not isinstance(sample, str)] for process in samples)
    return tuple(statistics.median(process) for process in finite if process)
