"""An alert's states. One cause has one alert, and its state follows from its members and people's triage."""

from collections.abc import Sequence
from datetime import date, timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from gpubench_ops.records import utc_now
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, Watch
from gpubench_ops.warehouse.tables.results import Series

OPEN, ACKNOWLEDGED, MUTED, STALE = "open", "acknowledged", "muted", "stale"
ACCEPTED, RESOLVED, WITHDRAWN = "accepted", "resolved", "withdrawn"
ACTIVE = (OPEN, ACKNOWLEDGED, MUTED)
REOPENED = "reopened"  # a step of triage, as are acknowledged, muted and accepted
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


def alert_of(
    session: Session,
    kind: str,
    signature: str,
    culprit: str | None,
    span: Span,
    member: AlertMember,
    builds: tuple[str, str] | None = None,
) -> Alert | None:
    """Returns the alert of a cause. A commit is one cause whenever it shows; anything else, only at one time."""
    query = select(Alert).filter_by(kind=kind, culprit=culprit).order_by(Alert.id.desc())
    if culprit:
        return session.scalar(query.limit(1))
    alerts = session.scalars(query.filter_by(signature=signature)).all()
    for alert in alerts:
        if member.series_id and any(
            m.series_id == member.series_id and m is not member and m.stands for m in alert.members
        ):
            continue  # two findings on one series are two causes
        # Results stop arriving on different nights, since cases take turns.
        if alert.state in ACTIVE if kind == "missing" else any(began_within(m, span) for m in alert.members):
            return alert
    # A range's series may have left it, to wait under a commit that was then ruled out.
    deserted = (alert for alert in alerts if builds and not alert.members)
    return next((alert for alert in deserted if alert.changed.get("build") == list(builds or ())), None)


def new_member(series: Series, alerted: date, **fields: object) -> AlertMember:
    names = {name: getattr(series, name) for name in ("host", "gpu", "model", "test", "metric")}
    return AlertMember(
        **names, series_id=series.id, environment=series.environment_label, alerted_date=alerted, **fields
    )


def open_alert(session: Session, kind: str, signature: str) -> Alert:
    alert = Alert(
        kind=kind, state=OPEN, cause="unknown", changed={}, signature=signature, opened_at=utc_now()
    )
    session.add(alert)
    return alert


def judge_again(session: Session, alert: Alert) -> None:
    series = [member.series_id for member in alert.members]
    session.execute(update(Watch).where(Watch.series_id.in_(series)).values(dirty=True))


def settle(alert: Alert, today: date) -> None:
    """Gives an alert the state that its members and its triage call for."""
    if any(member.is_open for member in alert.members):
        actions = (ACKNOWLEDGED, MUTED, ACCEPTED, REOPENED)
        step = next((step for step in reversed(alert.steps) if step.action in actions), None)
        until = step.until if step and step.until and step.until > today else None
        alert.state = MUTED if until else ACKNOWLEDGED if step and step.action == ACKNOWLEDGED else OPEN
        alert.muted_until, alert.closed_at = until, None
    elif alert.state != (state := _closed_state(alert)):
        alert.state, alert.closed_at, alert.waiting_since, alert.muted_until = state, utc_now(), None, None


def _closed_state(alert: Alert) -> str:
    members = [member for member in alert.members if member.lapsed != WITHDRAWN]
    others = [member for member in members if member.acceptance_id is None]
    if not members:
        return WITHDRAWN
    if alert.kind != "improvement" and any(member.lapsed == STALE for member in others):
        return STALE
    is_over = others and not any(member.stands for member in members)
    return RESOLVED if is_over and alert.kind != "improvement" else ACCEPTED
