"""Drafts the next migration from the tables: `python -m gpubench_ops.warehouse.migrations.draft "Add x"`.

Edit a module of `warehouse/tables/` first. Then make the draft in `versions/` work on both databases:
`sa.false()` for false, and `op.batch_alter_table` to change a column. Give a changed view its whole SQL, with
`CREATE OR REPLACE VIEW` on PostgreSQL so that grants stay.

A migration imports nothing of gpubench's, reads no file, has no downgrade, and never changes once released.
tests/warehouse/test_migrations.py upgrades each release's warehouse in tests/fixtures/, and
`python -m tests.fixtures.generate` writes a new release's.
"""

import sys
from typing import Literal

from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, create_engine

from gpubench_ops.discovery import modules_of, suite_modules
from gpubench_ops.warehouse.connection import MIGRATIONS, known_revisions
from gpubench_ops.warehouse.tables.base import Base, SafeText, UtcDateTime

VERSION_TABLE = "gpubench_version"  # apart from Airflow's, should the two share a database


def all_tables() -> MetaData:
    modules_of("gpubench_ops.warehouse.tables")
    suite_modules("tables")
    return Base.metadata


def render_type(kind: str, item: object, context: object) -> str | Literal[False]:
    """A migration names plain types, so that it means the same whatever becomes of ours."""
    plain: dict[type, str] = {SafeText: "sa.Text()", UtcDateTime: "sa.DateTime(timezone=True)"}
    return plain.get(type(item)) or False


def draft(message: str) -> None:
    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS))
    with create_engine("sqlite://").begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
        command.revision(config, message, autogenerate=True, rev_id=f"{len(known_revisions()) + 1:04}")


if __name__ == "__main__":
    draft(sys.argv[1])
