"""Reads and changes every row of a table, in whatever format the warehouse has."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, MetaData, RowMapping, Table, select, tuple_

from gpubench_ops.records.earlier_releases import upgraded

_ROWS_AT_ONCE = 200
_HOLDING_JOBS = {"results": "document", "planned_jobs": "job", "backfill_dates": "document"}


class Rewriter:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        reflected = MetaData()
        reflected.reflect(connection)
        self.tables = reflected.tables

    def rows(self, table: Table, *conditions: ColumnElement[bool]) -> Iterator[RowMapping]:
        """Reads a page at a time, so that rows can be changed meanwhile."""
        keys = list(table.primary_key)
        query = first = select(table).where(*conditions).order_by(*keys).limit(_ROWS_AT_ONCE)
        while rows := self.connection.execute(query).mappings().all():
            yield from rows
            if len(rows) < _ROWS_AT_ONCE:
                return
            query = first.where(tuple_(*keys) > tuple(rows[-1][key.name] for key in keys))

    def update(self, table: Table, row: RowMapping, values: dict[str, Any]) -> None:
        if changed := {name: value for name, value in values.items() if value != row[name]}:
            its_own = (key == row[key.name] for key in table.primary_key)
            self.connection.execute(table.update().where(*its_own).values(changed))


def upgrade_documents(connection: Connection) -> None:
    """Brings the jobs and facts of earlier releases into today's form, as their files are when they are read."""
    rewriter = Rewriter(connection)
    for name, column in _HOLDING_JOBS.items():
        for row in rewriter.rows(table := rewriter.tables[name]):
            rewriter.update(table, row, {column: upgraded(row[column])})
