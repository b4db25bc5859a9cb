"""Removes old logs and traces from the warehouse. Results and their measurements stay for ever."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Text, cast, delete, exists, select, update
from sqlalchemy.orm import Session

from gpubench_ops.records import Purpose
from gpubench_ops.warehouse.connection import Warehouse
from gpubench_ops.warehouse.tables.results import LogRow, ResultRow

_RESULTS_PER_TURN = 200  # other writers wait no longer than this takes


def _expired(
    warehouse: Warehouse, having: ColumnElement[bool], before: datetime, needed: set[str]
) -> Iterator[Sequence[str]]:
    # An import is old from its first day, and its logs were brought in on purpose.
    old = ResultRow.finished_at < before, ResultRow.purpose != Purpose.IMPORTED.value
    with warehouse.reading() as session:
        ids = [id_ for id_ in session.scalars(select(ResultRow.id).where(*old, having)) if id_ not in needed]
    for start in range(0, len(ids), _RESULTS_PER_TURN):
        yield ids[start : start + _RESULTS_PER_TURN]


def remove_logs(warehouse: Warehouse, before: datetime, needed: set[str], *, dry_run: bool) -> int:
    """Returns the number of results that lose theirs."""
    count = 0
    for ids in _expired(warehouse, exists().where(LogRow.result_id == ResultRow.id), before, needed):
        count += len(ids)
        if not dry_run:
            with warehouse.writing() as session:
                session.execute(delete(LogRow).where(LogRow.result_id.in_(ids)))
    return count


def remove_traces(warehouse: Warehouse, before: datetime, needed: set[str], *, dry_run: bool) -> int:
    """Returns the number of results that lose theirs. Peaks and means stay."""
    count = 0
    for ids in _expired(
        warehouse, cast(ResultRow.document, Text).like('%"trace": [{"at_s"%'), before, needed
    ):
        count += len(ids)
        if not dry_run:
            with warehouse.writing() as session:
                _drop_traces(session, ids)
    return count


def _drop_traces(session: Session, ids: Sequence[str]) -> None:
    for id_, document in session.execute(
        select(ResultRow.id, ResultRow.document).where(ResultRow.id.in_(ids))
    ).all():
        for run in document.get("runs", ()):
            run.get("telemetry", {}).pop("trace", None)
        session.execute(update(ResultRow).where(ResultRow.id == id_).values(document=document))
