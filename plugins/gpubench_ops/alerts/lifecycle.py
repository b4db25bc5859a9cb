"""An alert's states. One cause has one alert, and its state follows from its members and people's triage."""

from collections.abc import Sequence
from datetime import date, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.records import utc_now
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember

OPEN, ACKNOWLEDGED, MUTED, STALE = "open", "acknowledged", "muted", "stale"
ACCEPTED, RESOLVED, WITHDRAWN = "accepted", "resolved", "withdrawn"
ACTIVE = (OPEN, ACKNOWLEDGED, MUTED)
LISTED = (*ACTIVE, STALE)  # none of these is known to be over

# A small step's first night is an estimate, and differs a little from series to series.
_ONSET_SLACK = timedelta(days=2)
_SHARP_PCT = 8

Span = tuple[date, date]


def span_of(last_good: date | None, first_bad: date, change_pct: float | None) -> Span:
    """Returns the nights on which a change may have begun."""
    slack = timedelta() if abs(change_pct or 0) > _SHARP_PCT else _ONSET_SLACK
    return min(
        last_good + timedelta(days=1) if last_good else first_bad, first_bad
    ) - slack, first_bad + slack


def began_within(member: AlertMember, span: Span) -> bool:
    start, end = span_of(member.last_good_date, member.first_bad_date, member.change_pct)
    return start <= span[1] and span[0] <= end


def active_alerts(session: Session) -> Sequence[Alert]:
    return session.scalars(select(Alert).where(Alert.state.in_(ACTIVE)).order_by(Alert.id)).all()


def standing(alert: Alert) -> list[AlertMember]:
    return [member for member in alert.members if member.stands]


def alert_of(session: Session, kind: str, signature: str, culprit: str | None, span: Span) -> Alert | None:
    """Returns the alert of a cause. A commit is one cause whenever it shows; anything else, only at one time."""
    query = select(Alert).filter_by(kind=kind, culprit=culprit).order_by(Alert.id.desc())
    if culprit:
        return session.scalar(query.limit(1))
    for alert in session.scalars(query.filter_by(signature=signature)).all():
        # Results stop arriving on different nights, since cases take turns.
        if alert.state in ACTIVE if kind == "missing" else any(began_within(m, span) for m in alert.members):
            return alert
    return None


def open_alert(session: Session, kind: str, signature: str) -> Alert:
    alert = Alert(
        kind=kind, state=OPEN, cause="unknown", changed={}, signature=signature, opened_at=utc_now()
    )
    session.add(alert)
    return alert


def settle(alert: Alert) -> None:
    """Gives an alert the state that its members call for. One that was accepted stays so."""
    lapses = {member.lapsed for member in alert.members if member.resolved_date is None}
    if alert.state == ACCEPTED or (None in lapses and alert.state in ACTIVE):
        return
    if None in lapses:
        alert.state, alert.closed_at = OPEN, None
    elif alert.kind == "improvement":
        close(alert, ACCEPTED)
    else:
        is_mended = any(member.resolved_date for member in alert.members)
        close(alert, STALE if STALE in lapses else RESOLVED if is_mended else WITHDRAWN)


def close(alert: Alert, state: str) -> None:
    if alert.state != state:
        alert.state, alert.closed_at, alert.held_since, alert.muted_until = state, utc_now(), None, None
