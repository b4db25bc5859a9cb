"""What a person can do with an alert or a result. Each step is stored, and judging never clears one."""

from datetime import date

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from gpubench_ops.alerts.announcing import note_as_seen
from gpubench_ops.alerts.lifecycle import (
    ACCEPTED,
    ACKNOWLEDGED,
    ACTIVE,
    LISTED,
    MUTED,
    REOPENED,
    WITHDRAWN,
    judge_again,
    settle,
)
from gpubench_ops.errors import InputError
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.warehouse.results import whole_id
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember
from gpubench_ops.warehouse.tables.facts import AcceptanceRow, TriageStep
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow

_LARGEST_ID = 2**31 - 1


def find_alert(session: Session, alert_id: int) -> Alert:
    if not 0 < alert_id <= _LARGEST_ID or (alert := session.get(Alert, alert_id)) is None:
        raise InputError(f"there is no alert {alert_id}; `gpubench alerts --all` lists them")
    return alert


def _in_state(session: Session, alert_id: int, states: tuple[str, ...]) -> Alert:
    if (alert := find_alert(session, alert_id)).state not in states:
        raise InputError(f"alert {alert_id} is already {alert.state}")
    return alert


def _add(session: Session, alert: Alert, step: TriageStep, *, changes_something: bool = False) -> None:
    """Adds a step to an alert's history. The same step twice, as from a double click, is one."""
    last = alert.steps[-1] if alert.steps else None
    is_repeat = last and (last.action, last.until, last.who) == (step.action, step.until, step.who)
    if changes_something or not (last and is_repeat and step.note in (None, last.note)):
        step.at = utc_now()
        alert.steps.append(step)
    alert.note = step.note or alert.note
    settle(alert, utc_now().date())
    judge_again(session, alert)


def acknowledge(session: Session, alert_id: int, note: str | None = None, who: str | None = None) -> None:
    _add(session, _in_state(session, alert_id, ACTIVE), TriageStep(action=ACKNOWLEDGED, note=note, who=who))


def mute(
    session: Session, alert_id: int, until: date, note: str | None = None, who: str | None = None
) -> None:
    if until <= utc_now().date():
        raise InputError(f"{until} is not in the future")
    _add(
        session,
        _in_state(session, alert_id, ACTIVE),
        TriageStep(action=MUTED, until=until, note=note, who=who),
    )


def accept(session: Session, alert_id: int, note: str | None = None, who: str | None = None) -> None:
    """Accepts the alert's cause on each of its series, at the size that it shows now."""
    alert = _in_state(session, alert_id, (*LISTED, ACCEPTED))
    shown = [
        member for member in alert.members if member.acceptance_id is None and member.lapsed != WITHDRAWN
    ]
    for member in shown:
        session.add(acceptance := _acceptance_of(member))
        session.flush()
        member.acceptance_id = acceptance.id
    _add(session, alert, TriageStep(action=ACCEPTED, note=note, who=who), changes_something=bool(shown))
    note_as_seen(alert)


def _acceptance_of(member: AlertMember) -> AcceptanceRow:
    names = ("alert_id", "series_id", "case", "status", "builds", "first_bad_date", "change_pct")
    return AcceptanceRow(
        **{name: getattr(member, name) for name in names},
        kind=member.alert.kind,
        machine=member.machine or {},
        last_good_date=member.last_good_date or member.first_bad_date,
        worst_pct=max(filter(None, [member.low_pct, member.high_pct]), key=abs, default=None),
    )


def reopen(session: Session, alert_id: int, note: str | None = None, who: str | None = None) -> None:
    """Takes back an acknowledgement, a mute or an acceptance."""
    alert = _in_state(session, alert_id, (*ACTIVE, ACCEPTED))
    ids = {member.acceptance_id for member in alert.members if member.acceptance_id}
    if alert.state == ACCEPTED and not ids:
        raise InputError(f"alert {alert_id} is over, and nobody accepted it")
    ids.update(session.scalars(select(AcceptanceRow.id).filter_by(alert_id=alert.id)))
    was_accepted = alert.state == ACCEPTED
    for member in alert.members:
        member.acceptance_id = None
    step = TriageStep(action=REOPENED, takes_back=sorted(ids) or None, note=note, who=who)
    _add(session, alert, step, changes_something=was_accepted)
    if was_accepted:
        note_as_seen(alert)


def exclude(session: Session, result_id: str, note: str | None = None, who: str | None = None) -> str:
    """Keeps a result out of every history. Its id may be shortened, and is returned whole."""
    reason = " ".join([note or "excluded by hand", *([f"({who})"] if who else [])])
    return _mark(session, result_id, reason, TriageStep(action="excluded", note=note, who=who))


def include(session: Session, result_id: str, note: str | None = None, who: str | None = None) -> str:
    return _mark(session, result_id, None, TriageStep(action="included", note=note, who=who))


def _mark(session: Session, result_id: str, reason: str | None, step: TriageStep) -> str:
    result = session.get_one(ResultRow, whole_id(session, result_id))
    ids = [result.id]
    # The night's other processes would take its place.
    if result.experiment and result.purpose == Purpose.NIGHTLY:
        ids = list(
            session.scalars(
                select(ResultRow.id).filter_by(job_id=result.job_id, experiment=result.experiment)
            )
        )
    session.execute(update(MeasurementRow).where(MeasurementRow.result_id.in_(ids)).values(excluded=reason))
    step.result_id, step.at, result.analysed = result.id, utc_now(), False
    session.add(step)
    return result.id
