"""Place results in their experiments, and keep what was told of each alert. Open alerts are carried over."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    columns: dict[str, dict[str, sa.Text | sa.Integer | sa.JSON]] = {
        "results": {
            "experiment": sa.Text(),
            "pair": sa.Integer(),
            "side": sa.Text(),
            "side_build": sa.Text(),
        },
        "watches": {"request": sa.JSON(), "outlook": sa.JSON()},
        "alerts": {"culprit": sa.Text(), "told": sa.JSON()},
        "alert_members": {"lapsed": sa.Text(), "partly_mended": sa.Text()},
        "messages": {"alert_id": sa.Integer()},
    }
    for table, types in columns.items():
        for name, kind in types.items():
            op.add_column(table, sa.Column(name, kind, nullable=True))
    for name in ("verified", "inherited"):
        op.add_column(
            "alert_members", sa.Column(name, sa.Boolean(), server_default=sa.false(), nullable=False)
        )
    op.create_table(
        "commit_ranges",
        sa.Column("environment", sa.Text(), nullable=False),
        sa.Column("old", sa.Text(), nullable=False),
        sa.Column("new", sa.Text(), nullable=False),
        sa.Column("commits", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("environment", "old", "new", name=op.f("pk_commit_ranges")),
    )
    op.execute("UPDATE watches SET stale = true")
    op.execute(
        """UPDATE alert_members SET inherited = true
        WHERE resolved_date IS NULL AND series_id IS NOT NULL AND NOT provisional"""
    )
    _carry_alerts_over(op.get_bind())


def _carry_alerts_over(connection: sa.Connection) -> None:
    tables = sa.MetaData()
    alerts, members, bisections, messages = (
        sa.Table(name, tables, autoload_with=connection)
        for name in ("alerts", "alert_members", "bisections", "messages")
    )
    for alert in connection.execute(sa.select(alerts, bisections.c.document).outerjoin(bisections)).all():
        document = alert.document or {}
        proof = document.get("proof") or {}
        culprit = proof["commit"] if proof.get("verdict") == "bad" else None
        if culprit:
            checked = members.c.id.in_(document.get("checked_members", []))
            connection.execute(
                members.update().where(members.c.alert_id == alert.id, checked).values(verified=True)
            )
        its_messages = messages.c.key.startswith(f"alert {alert.id} ")
        connection.execute(messages.update().where(its_messages).values(alert_id=alert.id))
        keys = connection.scalars(
            sa.select(messages.c.key).where(its_messages).order_by(messages.c.created_at)
        ).all()
        values: dict[str, object] = {"culprit": culprit}
        if keys:
            said = [key.split(" ", 2)[2] for key in keys]
            own = connection.execute(sa.select(members).where(members.c.alert_id == alert.id)).all()
            values["told"] = {
                "messages": len(keys),
                "state": "resolved" if "resolved" in said else "open",
                "cause": next((news for news in reversed(said) if news != "resolved"), ""),
                "series": sorted({m.series_id or m.case_key for m in own}, key=str),
                "worst_pct": max((abs(m.change_pct or 0) for m in own), default=0),
            }
        connection.execute(alerts.update().where(alerts.c.id == alert.id).values(values))
