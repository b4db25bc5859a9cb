"""The simulated warehouses and result files that each release left in tests/fixtures/."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import select

from gpubench_ops.warehouse.migrations.draft import all_tables

RELEASES = sorted(path.parent for path in (Path(__file__).parent / "fixtures").glob("*/warehouse.sql"))


def as_sqlite(release, path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript((release / "warehouse.sql").read_text())
    return path


def every_row(warehouse):
    with warehouse.reading() as session:
        return {
            table.name: sorted(map(tuple, session.execute(select(table))), key=repr)
            for table in all_tables().sorted_tables
        }
