"""Store the three facts of a verdict: steps, acceptances and triage. Each alert so far is turned into them."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_Row = sa.Row[tuple[object, ...]]


def upgrade() -> None:
    _add_tables()
    connection, tables = op.get_bind(), sa.MetaData()
    tables.reflect(connection)
    alerts, members = tables.tables["alerts"], tables.tables["alert_members"]
    _carry_triage(connection, tables)
    for alert in connection.execute(
        sa.select(alerts, tables.tables["bisections"].c.document).outerjoin(tables.tables["bisections"])
    ).all():
        own = connection.execute(sa.select(members).where(members.c.alert_id == alert.id)).all()
        for member in own:
            _carry_member(connection, tables, alert, member)
        _carry_told(connection, tables, alert, list(own))
    _drop_checked_members(connection, tables.tables["bisections"])
    _drop_what_is_carried()


def _add_tables() -> None:
    with op.batch_alter_table("triage_steps") as steps:
        steps.alter_column("alert_id", existing_type=sa.Integer(), nullable=True)
        steps.add_column(sa.Column("result_id", sa.Text(), nullable=True))
        steps.add_column(sa.Column("until", sa.Date(), nullable=True))
        steps.add_column(sa.Column("takes_back", sa.JSON(), nullable=True))
    op.create_index(op.f("ix_triage_steps_result_id"), "triage_steps", ["result_id"])
    op.add_column("alert_members", sa.Column("resolution", sa.Text(), nullable=True))
    op.add_column("alert_members", sa.Column("ended_by", sa.Text(), nullable=True))
    op.add_column("alert_members", sa.Column("builds", sa.JSON(), nullable=True))
    op.add_column("alert_members", sa.Column("machine", sa.JSON(), nullable=True))
    op.add_column("alert_members", sa.Column("acceptance_id", sa.Integer(), nullable=True))
    op.add_column("alert_members", sa.Column("gain_date", sa.Date(), nullable=True))
    op.add_column("alert_members", sa.Column("revert_pct", sa.Double(), nullable=True))
    op.add_column("watches", sa.Column("bookmark", sa.JSON(), nullable=True))
    op.create_table(
        "steps",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("series_id", sa.Integer(), nullable=False),
        sa.Column("old_build", sa.Text(), nullable=True),
        sa.Column("new_build", sa.Text(), nullable=True),
        sa.Column("fingerprint_id", sa.Text(), nullable=False),
        sa.Column("night", sa.Date(), nullable=False),
        sa.Column("change", sa.JSON(), nullable=False),
        sa.Column("result_ids", sa.JSON(), nullable=False),
        sa.Column("first_bad_date", sa.Date(), nullable=True),
        sa.ForeignKeyConstraint(["series_id"], ["series.id"], name=op.f("fk_steps_series_id")),
        sa.ForeignKeyConstraint(
            ["fingerprint_id"], ["fingerprints.id"], name=op.f("fk_steps_fingerprint_id")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_steps")),
    )
    op.create_index(op.f("ix_steps_series_id"), "steps", ["series_id"])
    op.create_table(
        "acceptances",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("alert_id", sa.Integer(), nullable=False),
        sa.Column("series_id", sa.Integer(), nullable=True),
        sa.Column("case_key", sa.Text(), nullable=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=True),
        sa.Column("builds", sa.JSON(), nullable=True),
        sa.Column("machine", sa.JSON(), nullable=False),
        sa.Column("last_good_date", sa.Date(), nullable=False),
        sa.Column("first_bad_date", sa.Date(), nullable=False),
        sa.Column("change_pct", sa.Double(), nullable=True),
        sa.Column("worst_pct", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["alert_id"], ["alerts.id"], name=op.f("fk_acceptances_alert_id")),
        sa.ForeignKeyConstraint(["series_id"], ["series.id"], name=op.f("fk_acceptances_series_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_acceptances")),
    )
    op.create_index(op.f("ix_acceptances_series_id"), "acceptances", ["series_id"])
    op.create_table(
        "reverts",
        sa.Column("environment", sa.Text(), nullable=False),
        sa.Column("culprit", sa.Text(), nullable=False),
        sa.Column("onto", sa.Text(), nullable=False),
        sa.Column("reverted", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("environment", "culprit", "onto", name=op.f("pk_reverts")),
    )


def _carry_triage(connection: sa.Connection, tables: sa.MetaData) -> None:
    """From now on an alert's state follows from its steps, so each state that lacks its step gets one."""
    alerts, steps = tables.tables["alerts"], tables.tables["triage_steps"]
    for step in connection.execute(sa.select(steps).where(steps.c.action.startswith("muted until "))).all():
        until = sa.Date().python_type.fromisoformat(step.action.removeprefix("muted until "))
        connection.execute(steps.update().where(steps.c.id == step.id).values(action="muted", until=until))
    triaged = alerts.c.state.in_(("acknowledged", "muted", "accepted")) & (alerts.c.kind != "improvement")
    triaged |= alerts.c.state.in_(("acknowledged", "muted"))
    for alert in connection.execute(sa.select(alerts).where(triaged).order_by(alerts.c.id)).all():
        last = (
            sa.select(steps.c.action).where(steps.c.alert_id == alert.id).order_by(steps.c.id.desc()).limit(1)
        )
        if connection.scalar(last) != alert.state:
            connection.execute(
                steps.insert().values(alert_id=alert.id, action=alert.state, until=alert.muted_until)
            )
    op.execute(
        """INSERT INTO triage_steps (result_id, action, note)
        SELECT result_id, 'excluded', min(excluded) FROM measurements JOIN results ON results.id = result_id
        WHERE excluded IS NOT NULL AND purpose != 'undone' GROUP BY result_id ORDER BY result_id"""
    )


def _carry_member(connection: sa.Connection, tables: sa.MetaData, alert: _Row, member: _Row) -> None:
    members, results = tables.tables["alert_members"], tables.tables["results"]
    own = sa.select(tables.tables["fingerprints"]).join(results)
    good, bad = (
        connection.execute(own.where(results.c.id == id_)).first()
        for id_ in (member.good_result_id, member.bad_result_id)
    )
    # The alert's changes are those of its first series. Another may have had its turn with other builds.
    proof = (alert.document or {}).get("proof") or {}
    builds = (
        [good.build, bad.build]
        if good and bad and good.build and bad.build and good.build != bad.build
        else None
    )
    if member.verified and proof:
        builds = [proof["against"], proof["commit"]]
    elif member.rerunnable and builds and builds[1] == alert.changed.get("build", [None])[-1]:
        builds = alert.changed["build"]
    builds = builds if alert.cause in ("code", "unknown") else None
    machine = {
        name: new for name, (_, new) in alert.changed.items() if name != "build" and alert.cause != "code"
    }
    is_accepted = alert.state == "accepted" and alert.kind != "improvement" and member.lapsed != "withdrawn"
    # Release 0.1.0 stored the day of accepting as the day on which it ended.
    ended = None if is_accepted and alert.kind != "failure" else member.resolved_date
    values = {"builds": builds or sa.null(), "machine": machine, "resolved_date": ended}
    values |= {"resolution": ended and "recovered", "partly_mended": None}
    if is_accepted:
        names = ("alert_id", "series_id", "case_key", "status", "first_bad_date", "change_pct")
        acceptance = (
            tables.tables["acceptances"]
            .insert()
            .values(
                **{name: getattr(member, name) for name in names},
                kind=alert.kind,
                builds=builds or sa.null(),
                machine=machine,
                last_good_date=member.last_good_date or member.first_bad_date,
                worst_pct=max(filter(None, [member.low_pct, member.high_pct]), key=abs, default=None),
            )
        )
        values["acceptance_id"] = connection.scalar(acceptance.returning(tables.tables["acceptances"].c.id))
    connection.execute(members.update().where(members.c.id == member.id).values(values))
    if alert.kind == "regression" and ended and bad:
        sides = dict(zip(("old_build", "new_build"), builds or (), strict=False))
        ending = {"night": ended, "first_bad_date": member.first_bad_date, "change": {"outcome": "same"}}
        names_of = {"series_id": member.series_id, "fingerprint_id": bad.id, "result_ids": []}
        connection.execute(tables.tables["steps"].insert().values(**sides, **ending, **names_of))
    stands = not (ended or member.provisional or member.lapsed == "withdrawn")
    if alert.kind == "regression" and stands and bad and member.baseline and member.change_pct:
        _add_step(connection, tables, member, bad.id, builds if member.rerunnable else None)
        if member.verified and member.rerunnable and proof:
            _add_range(connection, tables, member, proof)


def _add_step(
    connection: sa.Connection,
    tables: sa.MetaData,
    member: _Row,
    fingerprint_id: str,
    builds: list[str] | None,
) -> None:
    change = {name: getattr(member, name) for name in ("change_pct", "low_pct", "high_pct")}
    change |= {
        "outcome": "worse",
        "old": member.baseline,
        "new": member.baseline * (1 + member.change_pct / 100),
    }
    connection.execute(
        tables.tables["steps"]
        .insert()
        .values(
            series_id=member.series_id,
            old_build=builds and builds[0],
            new_build=builds and builds[1],
            fingerprint_id=fingerprint_id,
            night=max(member.alerted_date, member.first_bad_date),
            change=change,
            result_ids=[],
            first_bad_date=member.first_bad_date,
        )
    )


def _add_range(connection: sa.Connection, tables: sa.MetaData, member: _Row, proof: dict[str, str]) -> None:
    """Lists a culprit after its parent, so that it is known as one without git."""
    ranges, old, new = tables.tables["commit_ranges"], proof["against"], proof["commit"]
    key = {"environment": f"{member.host} / {member.environment}", "old": old, "new": new}
    if not connection.execute(sa.select(ranges).filter_by(**key)).first():
        commits = [[old, old, None, True], [new, new, proof.get("subject"), True]]
        connection.execute(ranges.insert().values(**key, commits=commits))


def _carry_told(connection: sa.Connection, tables: sa.MetaData, alert: _Row, members: list[_Row]) -> None:
    """Nothing is told twice, and neither is a gain from before this upgrade."""
    told, alerts = alert.told or {}, tables.tables["alerts"]
    if not told and alert.state != "accepted":
        return
    latest = connection.scalar(
        sa.select(sa.func.max(tables.tables["results"].c.night)).filter_by(purpose="nightly")
    )
    unverified = [m.series_id for m in members if told and alert.culprit and not m.verified]
    sizes = {str(m.series_id): abs(m.change_pct or 0) for m in members if m.series_id in unverified}
    values = {
        "messages": told.get("messages", 0),
        "state": "accepted"
        if alert.state == "accepted" and alert.kind != "improvement"
        else told.get("state", ""),
        "cause": told.get("cause", ""),
        "sizes": sizes | {str(key): told.get("worst_pct", 0) for key in told.get("series", ())},
        "provisional": bool(members) and all(member.provisional for member in members),
        **({"gains_until": latest.isoformat()} if latest else {}),
    }
    connection.execute(alerts.update().where(alerts.c.id == alert.id).values(told=values))


def _drop_checked_members(connection: sa.Connection, bisections: sa.Table) -> None:
    """Each of them has been `verified` since revision 0009."""
    for row in connection.execute(sa.select(bisections)).all():
        document = {key: value for key, value in row.document.items() if key != "checked_members"}
        connection.execute(bisections.update().where(bisections.c.id == row.id).values(document=document))


def _drop_what_is_carried() -> None:
    """The runs that `reruns` summed up are in `results`."""
    op.drop_table("reruns")
    with op.batch_alter_table("alert_members") as members:
        for name in ("level_since", "inherited", "baseline"):
            members.drop_column(name)
    with op.batch_alter_table("watches") as watches:
        watches.drop_column("baseline_from")
        watches.drop_column("good_result_id")
    op.execute("UPDATE watches SET stale = true, outlook = NULL, request = NULL, next_step = NULL")
