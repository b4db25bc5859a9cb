"""Add aliases."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "aliases",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("old_name", sa.Text(), nullable=False),
        sa.Column("new_name", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("kind", "old_name", name=op.f("pk_aliases")),
    )
    op.add_column("series", sa.Column("nightly", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.add_column("series", sa.Column("imported", sa.Boolean(), server_default=sa.false(), nullable=False))
