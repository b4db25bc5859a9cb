"""Add VRAM formulas."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "vram_formulas",
        sa.Column("result_id", sa.Text(), nullable=False),
        sa.Column("case_key", sa.Text(), nullable=False),
        sa.Column("night", sa.Date(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("shape", sa.Text(), nullable=False),
        sa.Column("formula", sa.Text(), nullable=False),
        sa.Column("intercept_mib", sa.Double(), nullable=False),
        sa.Column("slope_mib", sa.Double(), nullable=False),
        sa.Column("held_out_pct", sa.Double(), nullable=False),
        sa.Column("drift_pct", sa.Double(), nullable=True),
        sa.Column("assessment", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["result_id"], ["results.id"], name=op.f("fk_vram_formulas_result_id")),
        sa.PrimaryKeyConstraint("result_id", name=op.f("pk_vram_formulas")),
    )
    op.create_index(
        op.f("ix_vram_formulas_case_key_version"), "vram_formulas", ["case_key", "version"], unique=False
    )
