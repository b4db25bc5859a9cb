"""Decides what is worth a message, and queues each such thing once."""

from collections import Counter
from datetime import date, timedelta

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts import wording
from gpubench_ops.alerts.lifecycle import ACTIVE, MUTED, RESOLVED, active_alerts
from gpubench_ops.alerts.outbox import GIVE_UP_AFTER, HEARTBEAT, enqueue
from gpubench_ops.alerts.view import read_bisection, view_alert
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import Purpose, Status, utc_now
from gpubench_ops.reports.links import dashboard_link
from gpubench_ops.warehouse.tables.alerts import Alert, Message
from gpubench_ops.warehouse.tables.results import ResultRow

# Should its host never get to it, an alert is told with what is known.
_HELD_AT_MOST = timedelta(hours=9)


def announce(session: Session, settings: AlertSettings) -> None:
    now = utc_now()
    recently_resolved = (Alert.state == RESOLVED) & (Alert.closed_at > now - GIVE_UP_AFTER)
    for alert in session.scalars(select(Alert).where(or_(Alert.state.in_(ACTIVE), recently_resolved))).all():
        is_held = alert.held_since and now - alert.held_since < _HELD_AT_MOST
        if not (is_held or alert.state == MUTED or all(member.imported for member in alert.members)):
            _announce_alert(session, alert, settings)
    nightly = ResultRow.purpose == Purpose.NIGHTLY.value
    latest = select(ResultRow.host, func.max(ResultRow.night)).where(
        nightly, ResultRow.night >= now.date() - timedelta(days=2)
    )
    for host, night in session.execute(latest.group_by(ResultRow.host)).all():
        if settings.heartbeat:
            enqueue(
                session,
                key=f"heartbeat {host} {night}",
                severity=HEARTBEAT,
                title=f"heartbeat of {night}",
                body="",
            )
        if settings.digest:
            line = digest(session, host, night)
            enqueue(
                session,
                key=f"digest {host} {night}",
                severity="info",
                title=line,
                body=dashboard_link("", settings.base_url),
            )


def _announce_alert(session: Session, alert: Alert, settings: AlertSettings) -> None:
    """It is told when it opens, again only if its cause has been found since, and when it is over."""
    told = set(session.scalars(select(Message.key).where(Message.key.startswith(f"alert {alert.id} "))))
    bisection = read_bisection(session, alert.bisection_id)
    news = bisection.culprit.commit if bisection and bisection.culprit else alert.cause
    key = f"alert {alert.id} {RESOLVED if alert.state == RESOLVED else news}"
    if key in told or (alert.state == RESOLVED and not told):
        return
    view = view_alert(session, alert)
    severity, prefix = view.severity, "Update: " if told else ""
    if alert.state == RESOLVED:
        severity, prefix = "low" if view.severity == "low" else "info", "Resolved: "
    body = wording.body(view, dashboard_link(f"alerts/{alert.id}", settings.base_url))
    enqueue(session, key=key, severity=severity, title=f"[gpubench] {prefix}{wording.title(view)}", body=body)


def digest(session: Session, host: str, night: date) -> str:
    query = select(ResultRow.job_id, ResultRow.status).filter_by(
        host=host, night=night, purpose=Purpose.NIGHTLY.value
    )
    outcomes = {
        job_id: Status(status) for job_id, status in session.execute(query.order_by(ResultRow.finished_at))
    }
    counts = Counter("failed" if status.is_failure else status.value for status in outcomes.values())
    alerts = [
        a
        for a in active_alerts(session)
        if a.kind != "improvement" and any(m.host == host for m in a.members)
    ]
    jobs = ", ".join(f"{counts[name]} {name}" for name in ("ok", "failed", "deferred"))
    return f"[gpubench] {host}, {night}: {jobs}; {len(alerts)} open alert{'s' * (len(alerts) != 1)}"
