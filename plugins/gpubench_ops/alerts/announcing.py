"""Queues a message wherever an alert differs from what was last told of it."""

from collections import Counter
from collections.abc import Sequence
from datetime import date, timedelta
from typing import NamedTuple, get_args

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts import wording
from gpubench_ops.alerts.caveats import read_caveats
from gpubench_ops.alerts.lifecycle import (
    ACCEPTED,
    ACKNOWLEDGED,
    OPEN,
    RESOLVED,
    STALE,
    WITHDRAWN,
    active_alerts,
)
from gpubench_ops.alerts.outbox import GIVE_UP_AFTER, HEARTBEAT, enqueue
from gpubench_ops.alerts.view import bisection_of, view_alert
from gpubench_ops.analysis.attribution import Cause
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import Purpose, Record, Status, utc_now
from gpubench_ops.records.history import latest_possible_night
from gpubench_ops.reports.links import dashboard_link
from gpubench_ops.warehouse.tables.alerts import LAGGING, Alert, AlertMember
from gpubench_ops.warehouse.tables.results import ResultRow

# Should its host never get to it, an alert is told with what is known.
_WAITS_AT_MOST = timedelta(hours=9)
_ENDS = {
    RESOLVED: "Resolved",
    STALE: "No longer measured",
    WITHDRAWN: "Withdrawn",
    ACCEPTED: "Back to what was accepted",
}
# A series that was told is news again once it is this many times as bad, and worse by this many points.
_MUCH_WORSE, _WORSE_POINTS = 1.25, 2
_JOINED_SHOWN = 3


class Told(Record):
    """What the messages about an alert have said so far."""

    messages: int = 0
    state: str = ""
    cause: str = ""
    sizes: dict[str, float] = {}  # by series, or by case where there is none
    provisional: bool = False
    gains_until: date = date.min


class _News(NamedTuple):
    title: str  # its start
    lines: Sequence[str] = ()
    is_good: bool = False


def announce(session: Session, settings: AlertSettings) -> None:
    now = utc_now()
    unsettled = or_(Alert.state.in_((OPEN, ACKNOWLEDGED)), Alert.closed_at > now - GIVE_UP_AFTER)
    for alert in session.scalars(select(Alert).where(unsettled).order_by(Alert.id)).all():
        if not (alert.waiting_since and timedelta() <= now - alert.waiting_since < _WAITS_AT_MOST):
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


def _key(member: AlertMember) -> str:
    return str(member.series_id or member.case)


def told_of(alert: Alert) -> Told:
    return Told.model_validate(alert.told or {})


def _to_tell(alert: Alert) -> list[AlertMember]:
    """Imported history raises alerts but no messages, so only members that were measured here count."""
    return [member for member in alert.members if member.is_open and not member.imported]


def _as_it_stands(alert: Alert, told: Told) -> Told:
    members = _to_tell(alert)
    bisection = bisection_of(alert) if alert.cause != "code" else None
    commit = alert.culprit or (bisection and bisection.culprit and bisection.culprit.commit)
    return Told(
        messages=told.messages,
        state=OPEN if alert.state in (OPEN, ACKNOWLEDGED) else alert.state,
        cause=commit or alert.cause,
        sizes=told.sizes | {_key(member): abs(member.change_pct or 0) for member in members},
        provisional=all(member.provisional for member in members),
        gains_until=max([told.gains_until, *filter(None, (member.gain_date for member in members))]),
    )


def note_as_seen(alert: Alert) -> None:
    """Somebody who accepts an alert, or takes that back, needs no message about it."""
    alert.told = _as_it_stands(alert, told_of(alert)).model_dump(mode="json")


def _news(alert: Alert, told: Told, now: Told) -> _News | None:
    if now.state != OPEN:
        is_news = (
            now.state in _ENDS and told.state in (OPEN, STALE) and told.state != now.state and alert.members
        )
        is_old_gain = alert.kind == "improvement" and now.state == ACCEPTED
        return _News(f"{_ENDS[now.state]}: ", is_good=True) if is_news and not is_old_gain else None
    members = _to_tell(alert)
    if told.state != OPEN:
        title = (
            "Beyond what was accepted: " if told.state == ACCEPTED else "Open again: " * bool(told.messages)
        )
        return _News(title) if members else None
    if alert.kind == "improvement" or not members:
        return None
    joined = [
        " / ".join(filter(None, (m.environment, m.model, m.test)))
        for m in members
        if _key(m) not in told.sizes
    ]
    bad = {
        "the cause has been found": now.cause not in (told.cause, "unknown")
        and (now.cause != "code" or told.cause in get_args(Cause)),
        f"it also affects {'; '.join(joined[:_JOINED_SHOWN])}{' and more' * (len(joined) > _JOINED_SHOWN)}": joined,
        "it is worse than was told": alert.kind in ("regression", LAGGING)
        and any(
            now.sizes[key] > max(_MUCH_WORSE * size, size + _WORSE_POINTS) for key, size in told.sizes.items()
        ),
        "later nights bear it out": told.provisional and not now.provisional,
    }
    lines = [line for line, holds in bad.items() if holds]
    gains = [str(m.partly_fixed) for m in members if m.gain_date and m.gain_date > told.gains_until]
    return _News("Update: ", [*lines, *gains[:1]], is_good=not lines) if lines or gains else None


def _announce_alert(session: Session, alert: Alert, settings: AlertSettings) -> None:
    told = told_of(alert)
    now = _as_it_stands(alert, told)
    if not (news := _news(alert, told, now)):
        return
    view = view_alert(session, alert)
    body = wording.body(view, dashboard_link(f"alerts/{alert.id}", settings.base_url))
    enqueue(
        session,
        key=f"alert {alert.id} {told.messages + 1}",
        severity="info" if news.is_good and view.severity != "low" else view.severity,
        title=f"[gpubench] {news.title}{wording.title(view)}",
        body=f"New: {'; '.join(news.lines)}.\n{body}" if news.lines else body,
        alert=view.model_dump(mode="json"),
    )
    alert.told = now.replace(messages=told.messages + 1).model_dump(mode="json")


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
    said = f"[gpubench] {host}, {night}: {jobs}; {len(alerts)} open alert{'s' * (len(alerts) != 1)}"
    return "; ".join(filter(None, [said, read_caveats(session).said()]))
