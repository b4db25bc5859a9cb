"""The SQL views of `include/views/`, for migrations. One that changes a view's file calls `create_views`."""

from alembic import op

from gpubench_ops.shipped import INCLUDE


def create_views(*names: str) -> None:
    for name in names:
        query = (INCLUDE / "views" / f"{name}.sql").read_text(encoding="utf-8")
        # Replacing keeps the grants and dependent views that users have made in PostgreSQL.
        if op.get_bind().dialect.name == "postgresql":
            op.execute(f"CREATE OR REPLACE VIEW {name} AS\n{query}")
        else:
            op.execute(f"DROP VIEW IF EXISTS {name}")
            op.execute(f"CREATE VIEW {name} AS\n{query}")
