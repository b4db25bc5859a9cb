"""Connection settings for the SQLite database of `gpubench up`.

Airflow makes a backfill's runs in savepoints that read and then write. If the scheduler writes in between, SQLite
refuses at once, and the Backfill form fails with "database is locked". Taking the write lock first makes it wait.
"""

import sqlite3
from typing import Any, Self


class _Cursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        if sql.startswith("SAVEPOINT") and not self.connection.in_transaction:
            super().execute("BEGIN IMMEDIATE")
        return super().execute(sql, parameters)


class _Connection(sqlite3.Connection):
    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)


# The scheduler must outwait the making of a long backfill.
CONNECT_ARGS = {"factory": _Connection, "timeout": 300}
