"""Keep every step of an alert's triage, and each history's latest move. An alert's note becomes its first step."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "triage_steps",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("alert_id", sa.Integer(), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("who", sa.Text(), nullable=True),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("note", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["alert_id"], ["alerts.id"], name=op.f("fk_triage_steps_alert_id_alerts")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_triage_steps")),
    )
    op.create_index(op.f("ix_triage_steps_alert_id"), "triage_steps", ["alert_id"])
    op.execute(
        """INSERT INTO triage_steps (alert_id, action, note)
        SELECT id, 'noted', note FROM alerts WHERE note IS NOT NULL ORDER BY id"""
    )
    op.add_column("watches", sa.Column("moved_night", sa.Date(), nullable=True))
    op.add_column("watches", sa.Column("moved_pct", sa.Double(), nullable=True))
    op.execute("UPDATE watches SET stale = true")
