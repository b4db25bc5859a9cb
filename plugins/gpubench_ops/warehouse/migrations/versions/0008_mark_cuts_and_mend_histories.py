"""Mark the results that a window cut short, and take out of histories what 0.1.0 let in by mistake."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("results", sa.Column("cut_short", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.execute("UPDATE results SET cut_short = true WHERE detail = 'the host''s time window closed'")
    # A sample that is not finite is stored as text, so only then do the samples hold a quotation mark.
    op.execute(
        """UPDATE measurements SET quarantine = 'a sample is not finite'
        WHERE quarantine IS NULL AND value IS NOT NULL AND CAST(samples AS TEXT) LIKE '%"%'"""
    )
    op.execute(
        """UPDATE series SET joins_id = NULL
        WHERE unit <> (SELECT head.unit FROM series AS head WHERE head.id = series.joins_id)"""
    )
