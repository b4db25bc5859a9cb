"""Add alerts."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "bisections",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("document", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_bisections")),
    )
    op.create_table(
        "messages",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("severity", sa.Text(), nullable=False),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("routed", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_messages")),
    )
    op.create_index(op.f("ix_messages_routed"), "messages", ["routed"], unique=False)
    op.create_table(
        "alerts",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("changed", sa.JSON(), nullable=False),
        sa.Column("signature", sa.Text(), nullable=False),
        sa.Column("opened_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("closed_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("muted_until", sa.Date(), nullable=True),
        sa.Column("note", sa.Text(), nullable=True),
        sa.Column("held_since", sa.DateTime(timezone=True), nullable=True),
        sa.Column("bisection_id", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["bisection_id"], ["bisections.id"], name=op.f("fk_alerts_bisection_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_alerts")),
    )
    op.create_index(op.f("ix_alerts_state"), "alerts", ["state"], unique=False)
    op.create_table(
        "deliveries",
        sa.Column("message_key", sa.Text(), nullable=False),
        sa.Column("route", sa.Text(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("sending_since", sa.DateTime(timezone=True), nullable=True),
        sa.Column("sent_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["message_key"], ["messages.key"], name=op.f("fk_deliveries_message_key")),
        sa.PrimaryKeyConstraint("message_key", "route", name=op.f("pk_deliveries")),
    )
    op.create_index(op.f("ix_deliveries_sent_at"), "deliveries", ["sent_at"], unique=False)
    op.create_table(
        "alert_members",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("alert_id", sa.Integer(), nullable=False),
        sa.Column("series_id", sa.Integer(), nullable=True),
        sa.Column("case_key", sa.Text(), nullable=True),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("gpu", sa.Text(), nullable=False),
        sa.Column("environment", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("test", sa.Text(), nullable=True),
        sa.Column("metric", sa.Text(), nullable=True),
        sa.Column("last_good_date", sa.Date(), nullable=True),
        sa.Column("first_bad_date", sa.Date(), nullable=False),
        sa.Column("alerted_date", sa.Date(), nullable=False),
        sa.Column("level_since", sa.Date(), nullable=True),
        sa.Column("resolved_date", sa.Date(), nullable=True),
        sa.Column("baseline", sa.Double(), nullable=True),
        sa.Column("change_pct", sa.Double(), nullable=True),
        sa.Column("low_pct", sa.Double(), nullable=True),
        sa.Column("high_pct", sa.Double(), nullable=True),
        sa.Column("status", sa.Text(), nullable=True),
        sa.Column("evidence", sa.Text(), nullable=False),
        sa.Column("provisional", sa.Boolean(), nullable=False),
        sa.Column("imported", sa.Boolean(), nullable=False),
        sa.Column("rerunnable", sa.Boolean(), nullable=False),
        sa.Column("good_result_id", sa.Text(), nullable=True),
        sa.Column("bad_result_id", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["alert_id"], ["alerts.id"], name=op.f("fk_alert_members_alert_id")),
        sa.ForeignKeyConstraint(
            ["bad_result_id"], ["results.id"], name=op.f("fk_alert_members_bad_result_id")
        ),
        sa.ForeignKeyConstraint(
            ["good_result_id"], ["results.id"], name=op.f("fk_alert_members_good_result_id")
        ),
        sa.ForeignKeyConstraint(["series_id"], ["series.id"], name=op.f("fk_alert_members_series_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_alert_members")),
    )
    op.create_index(op.f("ix_alert_members_alert_id"), "alert_members", ["alert_id"], unique=False)
    op.create_index(op.f("ix_alert_members_series_id"), "alert_members", ["series_id"], unique=False)
    op.create_table(
        "reruns",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("series_id", sa.Integer(), nullable=False),
        sa.Column("good_result_id", sa.Text(), nullable=True),
        sa.Column("new_result_id", sa.Text(), nullable=False),
        sa.Column("old", sa.Double(), nullable=True),
        sa.Column("new", sa.Double(), nullable=True),
        sa.Column("measured_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["good_result_id"], ["results.id"], name=op.f("fk_reruns_good_result_id")),
        sa.ForeignKeyConstraint(["new_result_id"], ["results.id"], name=op.f("fk_reruns_new_result_id")),
        sa.ForeignKeyConstraint(["series_id"], ["series.id"], name=op.f("fk_reruns_series_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_reruns")),
    )
    op.create_index(op.f("ix_reruns_series_id"), "reruns", ["series_id"], unique=False)
    op.create_table(
        "watches",
        sa.Column("series_id", sa.Integer(), nullable=False),
        sa.Column("stale", sa.Boolean(), nullable=False),
        sa.Column("baseline_from", sa.Date(), nullable=True),
        sa.Column("next_step", sa.Text(), nullable=True),
        sa.Column("first_bad_date", sa.Date(), nullable=True),
        sa.Column("change_pct", sa.Double(), nullable=True),
        sa.Column("good_result_id", sa.Text(), nullable=True),
        sa.Column("new_result_id", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["good_result_id"], ["results.id"], name=op.f("fk_watches_good_result_id")),
        sa.ForeignKeyConstraint(["new_result_id"], ["results.id"], name=op.f("fk_watches_new_result_id")),
        sa.ForeignKeyConstraint(["series_id"], ["series.id"], name=op.f("fk_watches_series_id")),
        sa.PrimaryKeyConstraint("series_id", name=op.f("pk_watches")),
    )
    op.create_index(op.f("ix_watches_next_step"), "watches", ["next_step"], unique=False)
    op.create_index(op.f("ix_watches_stale"), "watches", ["stale"], unique=False)
