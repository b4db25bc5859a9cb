"""Takes imported results out of every history. They stay stored until their file is imported again."""

from collections.abc import Collection, Iterator, Sequence

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from gpubench_ops.records import Purpose
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.tables.alerts import AlertMember, Watch
from gpubench_ops.warehouse.tables.results import LogRow, MeasurementRow, ResultRow

_AT_A_TIME = 500


def _among(session: Session, ids: Collection[str], purpose: Purpose) -> Iterator[Sequence[str]]:
    ordered = sorted(ids)
    for start in range(0, len(ordered), _AT_A_TIME):
        query = select(ResultRow.id).where(ResultRow.id.in_(ordered[start : start + _AT_A_TIME]))
        if found := session.scalars(query.where(ResultRow.purpose == purpose.value)).all():
            yield found


def imported_from(session: Session, path: str) -> set[str]:
    """Returns the ids of the imports that came from this file, or from under this folder."""
    source = ResultRow.document["facts"]["imported_from"].as_string()
    query = select(ResultRow.id, source).where(ResultRow.purpose == Purpose.IMPORTED.value)
    found = session.execute(query.where(source.startswith(path, autoescape=True)))
    return {id_ for id_, own in found if own == path or own.startswith(f"{path.rstrip('/')}/")}


def undo_imports(session: Session, ids: Collection[str], *, dry_run: bool = False) -> int:
    """Returns how many of these results were imports. No other is touched."""
    count, connection = 0, session.connection()
    for some in _among(session, ids, Purpose.IMPORTED):
        count += len(some)
        if not dry_run:
            own = MeasurementRow.result_id.in_(some)
            histories = select(HISTORY_ID).join(MeasurementRow).where(own)
            connection.execute(update(Watch).where(Watch.series_id.in_(histories)).values(dirty=True))
            connection.execute(update(MeasurementRow).where(own).values(excluded="its import was undone"))
            connection.execute(
                update(ResultRow).where(ResultRow.id.in_(some)).values(purpose=Purpose.UNDONE.value)
            )
    return count


def undone_ids(session: Session, ids: Collection[str]) -> set[str]:
    return {id_ for some in _among(session, ids, Purpose.UNDONE) for id_ in some}


def make_way(session: Session, ids: Collection[str]) -> None:
    """Deletes those that were undone, for the same results as they are read now."""
    connection = session.connection()
    links = (AlertMember.good_result_id, AlertMember.bad_result_id, Watch.new_result_id)
    for some in _among(session, ids, Purpose.UNDONE):
        for link in links:
            connection.execute(update(link.class_).where(link.in_(some)).values({link: None}))
        for table in (MeasurementRow, LogRow):
            connection.execute(delete(table).where(table.result_id.in_(some)))
        connection.execute(delete(ResultRow).where(ResultRow.id.in_(some)))
