"""The simulated warehouses and result files that each release left in tests/fixtures/."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import JSON, DateTime, MetaData, event, make_url, select

from gpubench_ops.warehouse.backup import copy_rows
from gpubench_ops.warehouse.connection import connect, migrate, revision_of
from gpubench_ops.warehouse.migrations.draft import VERSION_TABLE, all_tables
from gpubench_ops.warehouse.tables.base import UtcDateTime

RELEASES = sorted(path.parent for path in (Path(__file__).parent / "fixtures").glob("*/warehouse.sql"))
# These stored secrets, kept triage in an alert's own row, and put no files in a backup.
EARLY_RELEASES, LATER_RELEASES = RELEASES[:2], RELEASES[2:]


def as_sqlite(release, path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript((release / "warehouse.sql").read_text())
    return path


def show_their_variable(folder, monkeypatch):
    """Lists the one variable that an upgrade would hide, so that it leaves all of a fixture as it is."""
    (folder / "gpubench.yaml").write_text(
        "{hosts: {box: {environments: {radv: {}}}}, show_variables: FAKE_DRIVER}"
    )
    monkeypatch.chdir(folder)


def in_postgres(old, url):
    """The same rows in the same old format."""
    tables = MetaData()

    @event.listens_for(tables, "column_reflect")
    def use_our_types(inspector, table, column):
        if isinstance(column["type"], DateTime):
            column["type"] = UtcDateTime()
        elif isinstance(column["type"], JSON):
            column["type"] = JSON(none_as_null=column["nullable"])

    with closing(connect(make_url(url))) as copy:
        migrate(copy, revision_of(old))
        with old.reading() as source, copy.writing() as target:
            tables.reflect(source.connection(), only=lambda name, _: name != VERSION_TABLE)
            copy_rows(source.connection(), target.connection(), tables)
    return url


def every_row(warehouse):
    with warehouse.reading() as session:
        return {
            table.name: sorted(map(tuple, session.execute(select(table))), key=repr)
            for table in all_tables().sorted_tables
        }
