"""Opens, joins and resolves alerts. One cause gives one alert, however many series moved."""

from collections.abc import Sequence
from datetime import date, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.watched import Changes, Finding, Watched
from gpubench_ops.records import content_id, utc_now
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember

OPEN, ACKNOWLEDGED, MUTED, ACCEPTED, RESOLVED = "open", "acknowledged", "muted", "accepted", "resolved"
ACTIVE = (OPEN, ACKNOWLEDGED, MUTED)

# A small step's first night is an estimate, and differs a little from series to series.
_ONSET_SLACK = timedelta(days=2)
_NAMES_THE_CAUSE = {"driver": {"driver"}, "environment": {"image"}}


def active_alerts(session: Session) -> Sequence[Alert]:
    return session.scalars(select(Alert).where(Alert.state.in_(ACTIVE)).order_by(Alert.id)).all()


def standing(alert: Alert) -> list[AlertMember]:
    return [member for member in alert.members if member.resolved_date is None]


def _signature(finding: Finding, host: str, source: object) -> str:
    """Series are measured on different nights, so their old values may differ while the cause is the same."""
    if finding.cause == "code":
        return content_id(finding.kind, finding.status, "code", source)
    new = {name: values[1] for name, values in finding.changed.items() if name != "build"}
    telling = _NAMES_THE_CAUSE.get(finding.cause, set()) & new.keys()
    cause = {name: new[name] for name in telling or new}
    return content_id(
        finding.kind, finding.status, finding.cause, cause, None if finding.cause == "driver" else host
    )


def _overlaps(member: AlertMember, other: AlertMember) -> bool:
    """Whether one moment can explain both: each began after its last good night, and by its first bad one."""

    def span(of: AlertMember) -> tuple[date, date]:
        start = of.last_good_date + timedelta(days=1) if of.last_good_date else of.first_bad_date
        exact = of.rerunnable or of.provisional or (of.change_pct is not None and abs(of.change_pct) > 8)
        slack = timedelta() if exact else _ONSET_SLACK
        return min(start, of.first_bad_date) - slack, (
            of.alerted_date if of.rerunnable else of.first_bad_date
        ) + slack

    (start, end), (other_start, other_end) = span(member), span(other)
    return start <= other_end and other_start <= end


class Lifecycle:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._active = list(active_alerts(session))

    def raise_finding(self, watched: Watched, finding: Finding) -> None:
        series, tonight = watched.series, watched.nights[-1]
        member = AlertMember(
            series_id=series.id,
            host=series.host,
            gpu=series.gpu,
            environment=series.environment_label,
            model=series.model,
            test=series.test,
            metric=series.metric,
            last_good_date=finding.last_good and finding.last_good.night,
            first_bad_date=finding.first_bad.night,
            alerted_date=tonight.night,
            imported=not watched.is_live,
            good_result_id=finding.last_good and finding.last_good.result_id,
            bad_result_id=(watched.points[-1] if finding.baseline is not None else tonight).result_id,
            **{name: getattr(finding, name) for name in _COPIED},
        )
        recipe = watched.lookups.job(tonight).environment.recipe if finding.rerunnable else None
        signature = _signature(finding, series.host, recipe and recipe.source.model_dump())
        replaced = [m for m in watched.members_of(finding.kind, standing=True) if m.provisional]
        watched.members = [member for member in watched.members if member not in replaced]
        unsettled = watched.is_live and (finding.provisional or finding.rerunnable)
        self.add(
            member,
            finding.kind,
            signature,
            cause=finding.cause,
            changed=finding.changed,
            hold=unsettled,
            replacing=replaced,
        )

    def add(
        self,
        member: AlertMember,
        kind: str,
        signature: str,
        *,
        cause: str = "unknown",
        changed: Changes | None = None,
        hold: bool = False,
        replacing: Sequence[AlertMember] = (),
    ) -> Alert:
        """Puts the member under the alert of its cause, opening one if there is none."""
        same_cause = (a for a in self._active if a.signature == signature and a.state in ACTIVE)
        # Results stop arriving on different nights, since cases take turns.
        alert = next(
            (a for a in same_cause if kind == "missing" or any(_overlaps(member, m) for m in a.members)), None
        )
        if alert is None and replacing and all(m.provisional for m in replacing[0].alert.members):
            alert = replacing[0].alert  # whoever was told of it keeps the same alert
            alert.signature, alert.cause, alert.changed = signature, cause, dict(changed or {})
            alert.held_since = utc_now() if hold else None
        if alert is None:
            alert = Alert(
                kind=kind, state=OPEN, cause=cause, changed=dict(changed or {}), signature=signature
            )
            alert.opened_at = utc_now()
            alert.held_since = utc_now() if hold else None
            self._session.add(alert)
            self._active.append(alert)
        alert.members.append(member)
        for superseded in replacing:
            former = superseded.alert
            former.members.remove(superseded)
            self._session.delete(superseded)
            if not standing(former):
                close(former, RESOLVED, f"now part of alert {alert.id}" if alert.id else None)
        self._session.flush()
        return alert


_COPIED = (
    "level_since",
    "baseline",
    "change_pct",
    "low_pct",
    "high_pct",
    "status",
    "evidence",
    "provisional",
    "rerunnable",
)


def resolve(member: AlertMember, on: date, note: str | None = None, state: str = RESOLVED) -> None:
    """An alert ends with the last of its members."""
    member.resolved_date = on
    if member.alert.state in ACTIVE and not standing(member.alert):
        close(member.alert, state, note)


def close(alert: Alert, state: str, note: str | None) -> None:
    alert.state, alert.closed_at, alert.held_since, alert.muted_until = state, utc_now(), None, None
    alert.note = note or alert.note
