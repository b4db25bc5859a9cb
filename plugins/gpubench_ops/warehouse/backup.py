"""A backup is a SQLite warehouse in one file, whichever database it came from or goes to.

One that a user asks for also holds the files of the state folder that judging needs.
"""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import (
    JSON,
    Column,
    ColumnElement,
    Connection,
    DateTime,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    bindparam,
    cast,
    func,
    literal,
    select,
)

from gpubench_ops.config import Config
from gpubench_ops.errors import InputError
from gpubench_ops.home import state_folder
from gpubench_ops.warehouse.cleaning.known_secrets import KnownSecrets
from gpubench_ops.warehouse.connection import (
    Warehouse,
    connect,
    known_revisions,
    migrate,
    migrating,
    revision_in,
    revision_of,
    run_migrations,
    sqlite_url,
)
from gpubench_ops.warehouse.migrations.draft import VERSION_TABLE, all_tables
from gpubench_ops.warehouse.state_files import (
    RestoredFiles,
    add_state_files,
    restore_state_files,
    state_files_in,
)
from gpubench_ops.warehouse.tables.base import UtcDateTime

RowCounts = dict[str, int]

_ROWS_AT_ONCE = 200  # a row of `logs` may hold megabytes


class _JsonText(TypeDecorator[str]):
    """JSON as it is stored. Parsing it would make one thing of JSON's null and SQL's."""

    impl = Text
    cache_ok = True

    def column_expression(self, column: ColumnElement[str]) -> ColumnElement[str]:
        return cast(column, Text)


def back_up(warehouse: Warehouse, path: Path) -> RowCounts:
    """One moment's rows, while writers go on."""
    if not path.parent.is_dir():
        raise InputError.at(path.parent, None, "there is no such folder")
    with warehouse.snapshot() as source:
        if not _tables_with_rows(source.connection()):  # as when a cron job lacks the variables
            raise InputError(f"{warehouse.name} is empty, so there is nothing to back up")
        return write_backup(source.connection(), path, add_state_files)


def write_backup(
    source: Connection, path: Path, complete: Callable[[Path], None] = lambda draft: None
) -> RowCounts:
    """Writes what a transaction sees, in the format that it has there. The file gets its name once it is whole."""
    _refuse_existing(path)
    revision = revision_in(source)
    assert revision, "an opened warehouse has its tables"
    with tempfile.TemporaryDirectory(prefix=".gpubench-backup-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        with closing(connect(sqlite_url(draft))) as copy:
            migrate(copy, revision)
            copy.set_journal("DELETE")  # one file, which a read-only disk can serve
            with copy.writing() as target:
                counts = copy_rows(source, target.connection(), _tables_in(target.connection()))
        complete(draft)
        _refuse_existing(path)
        draft.rename(path)
    return counts


def _tables_in(copy: Connection) -> MetaData:
    """Returns the tables that the migrations have made. The code declares only those of today's format."""
    tables = MetaData()
    tables.reflect(copy, only=lambda name, _: name != VERSION_TABLE)
    for column in (column for table in tables.sorted_tables for column in table.c):
        if isinstance(column.type, DateTime):
            column.type = UtcDateTime()
        elif isinstance(column.type, JSON):
            column.type = _JsonText()
    return tables


def _tables_with_rows(connection: Connection) -> list[str]:
    tables = all_tables().sorted_tables
    return [t.name for t in tables if connection.scalar(select(literal(1)).select_from(t).limit(1))]


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError.at(path, None, "it exists, and a backup never replaces a file")


def restore(
    path: Path, warehouse: Warehouse, config: Config | None = None
) -> tuple[RowCounts, RestoredFiles]:
    """Restores all rows or none, and only into an empty warehouse. The file is only read.

    `config` tells which values of an earlier release's backup are secrets.
    """
    with _checked_copy(path) as copy, closing(connect(sqlite_url(copy))) as backup:
        with migrating(backup) as connection:
            run_migrations(connection, secrets=KnownSecrets(config))
        with backup.snapshot() as source, warehouse.writing() as target:
            if used := _tables_with_rows(target.connection()):
                raise InputError(
                    f"{warehouse.name} already has rows (in {', '.join(used)}), and a restore replaces none:"
                    " point $GPUBENCH_WAREHOUSE at an empty one, or give --state-only for this machine's files"
                )
            rows = copy_rows(source.connection(), target.connection(), all_tables())
            return rows, restore_state_files(copy, path)


def restore_state(path: Path) -> RestoredFiles:
    """For a machine that has lost its state folder, while its warehouse is elsewhere."""
    with _checked_copy(path) as copy:
        if not state_files_in(copy):
            raise InputError.at(path, None, "it holds no files of a state folder")
        return restore_state_files(copy, path)


@contextmanager
def _checked_copy(path: Path) -> Iterator[Path]:
    if not path.is_file():
        raise InputError.at(path, None, "there is no such file")
    with tempfile.TemporaryDirectory(dir=state_folder("scratch")) as folder:
        _copy_if_sound(path, copy := Path(folder, "backup.db"))
        with closing(connect(sqlite_url(copy))) as opened:
            revision = revision_of(opened)
        if revision is None:
            raise InputError.at(path, None, "it is no gpubench backup")
        if revision not in known_revisions():
            raise InputError.at(
                path, None, f"a newer gpubench wrote it (format {revision}): upgrade this one"
            )
        yield copy


def _copy_if_sound(path: Path, copy: Path) -> None:
    """Through SQLite, since a live warehouse keeps its newest rows in a second file."""
    try:
        with (
            closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as source,
            closing(sqlite3.connect(copy)) as target,
        ):
            (verdict,) = source.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise InputError.at(path, None, f"it is damaged: {verdict.splitlines()[-1]}")
            source.backup(target)
    except sqlite3.Error as error:
        raise InputError.at(path, None, f"it cannot be restored: {error}") from None


def copy_rows(source: Connection, target: Connection, tables: MetaData) -> RowCounts:
    return {table.name: _copy_table(source, target, table) for table in tables.sorted_tables}


def _copy_table(source: Connection, target: Connection, table: Table) -> int:
    # A row may point to a later one of its own table, so such columns are filled in afterwards.
    looping = [key.parent for key in table.foreign_keys if key.column.table is table]
    query = select(*(column for column in table.c if column not in looping)).order_by(*table.primary_key)
    count = 0
    for rows in source.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)).mappings().partitions():
        target.execute(table.insert(), [dict(row) for row in rows])
        count += len(rows)
    for column in looping:
        _copy_column(source, target, column)
    if count and target.dialect.name == "postgresql" and (numbered := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(table.name, numbered.name)
        target.execute(select(func.setval(sequence, func.max(numbered))))
    return count


def _copy_column(source: Connection, target: Connection, column: Column[object]) -> None:
    (key,) = column.table.primary_key
    found = source.execute(select(key, column).where(column.is_not(None)))
    if links := [{"row": row, "link": link} for row, link in found]:
        target.execute(
            column.table.update().where(key == bindparam("row")).values({column: bindparam("link")}), links
        )
