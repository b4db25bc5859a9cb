"""Queues a message wherever an alert differs from what was last told of it."""

from collections import Counter
from datetime import date, timedelta

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts import wording
from gpubench_ops.alerts.lifecycle import (
    ACKNOWLEDGED,
    OPEN,
    RESOLVED,
    STALE,
    WITHDRAWN,
    active_alerts,
    standing,
)
from gpubench_ops.alerts.outbox import GIVE_UP_AFTER, HEARTBEAT, enqueue
from gpubench_ops.alerts.view import severity_of, view_alert
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import Purpose, Record, Status, utc_now
from gpubench_ops.records.history import latest_possible_night
from gpubench_ops.reports.links import dashboard_link
from gpubench_ops.warehouse.tables.alerts import Alert
from gpubench_ops.warehouse.tables.results import ResultRow

# Should its host never get to it, an alert is told with what is known.
_HELD_AT_MOST = timedelta(hours=9)
_ENDS = {RESOLVED: "Resolved", STALE: "No longer measured", WITHDRAWN: "Withdrawn"}
# An alert that was told is news again once it is this many times as bad.
_MUCH_WORSE = 1.25


class Told(Record):
    """What the messages about an alert have said so far."""

    messages: int = 0
    state: str = ""
    cause: str = ""
    series: tuple[int | str, ...] = ()  # their ids, or the cases of members that have none
    worst_pct: float = 0
    critical: bool | None = None  # not known of what release 0.1.0 told
    mends: tuple[str, ...] = ()


def announce(session: Session, settings: AlertSettings) -> None:
    now = utc_now()
    unsettled = or_(Alert.state.in_((OPEN, ACKNOWLEDGED)), Alert.closed_at > now - GIVE_UP_AFTER)
    for alert in session.scalars(select(Alert).where(unsettled).order_by(Alert.id)).all():
        if not (alert.held_since and timedelta() <= now - alert.held_since < _HELD_AT_MOST):
            _announce_alert(session, alert, settings)
    nightly = ResultRow.purpose == Purpose.NIGHTLY.value
    latest = select(ResultRow.host, func.max(ResultRow.night)).where(
        nightly, ResultRow.night.between(now.date() - timedelta(days=2), latest_possible_night())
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
                body=dashboard_link("", settings.base_url) or "`gpubench alerts` has the details.",
            )


def _as_it_stands(alert: Alert, told: Told) -> Told:
    """Imported history raises alerts but no messages, so only members that were measured here count."""
    members = [member for member in standing(alert) if not member.imported]
    known = [member for member in members if member.verified or not alert.culprit] or members
    return Told(
        messages=told.messages + 1,
        state=OPEN if alert.state in (OPEN, ACKNOWLEDGED) else alert.state,
        cause=alert.culprit or alert.cause,
        series=sorted({*told.series, *(m.series_id or str(m.case) for m in known)}, key=str),
        worst_pct=max([told.worst_pct, *(abs(member.change_pct or 0) for member in known)]),
        critical=told.critical or severity_of(alert) == "critical",
        mends=sorted({*told.mends, *filter(None, (member.partly_mended for member in members))}),
    )


def _news(alert: Alert, told: Told, now: Told) -> tuple[str, str] | None:
    """Returns the start of a message's title and its first line, if there is anything to tell."""
    if now.state != OPEN:
        is_news = (
            now.state in _ENDS and told.state in (OPEN, STALE) and told.state != now.state and alert.members
        )
        return (f"{_ENDS[now.state]}: ", "") if is_news else None
    if told.state != OPEN:
        return (
            ("Open again: " if told.messages else "", "")
            if not all(m.imported for m in standing(alert))
            else None
        )
    if alert.kind == "improvement":
        return None
    new = set(now.series) - set(told.series)
    joined = [
        " / ".join(filter(None, (m.environment, m.model, m.test)))
        for m in alert.members
        if (m.series_id or m.case) in new
    ]
    is_worse = now.worst_pct > _MUCH_WORSE * told.worst_pct or (now.critical and told.critical is False)
    news = {
        "the cause has been found": now.cause != told.cause and now.cause != "unknown",
        f"it also affects {'; '.join(joined[:3])}{' and more' * (len(joined) > 3)}": joined,
        "it is worse than was told": is_worse and alert.kind == "regression",
        "it is partly mended": now.mends != told.mends,
    }
    return (
        ("Update: ", f"New: {'; '.join(said)}.\n")
        if (said := [line for line, holds in news.items() if holds])
        else None
    )


def _announce_alert(session: Session, alert: Alert, settings: AlertSettings) -> None:
    told = Told.model_validate(alert.told or {})
    now = _as_it_stands(alert, told)
    if not (news := _news(alert, told, now)):
        return
    view = view_alert(session, alert)
    severity = view.severity if now.state == OPEN or view.severity == "low" else "info"
    body = news[1] + wording.body(view, dashboard_link(f"alerts/{alert.id}", settings.base_url))
    title = f"[gpubench] {news[0]}{wording.title(view)}"
    enqueue(
        session,
        key=f"alert {alert.id} {now.messages}",
        severity=severity,
        title=title,
        body=body,
        alert_id=alert.id,
    )
    alert.told = now.model_dump(mode="json")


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
