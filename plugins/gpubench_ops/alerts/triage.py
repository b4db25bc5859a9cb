"""What a person can do with an alert or a result."""

from datetime import date

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import ACCEPTED, ACKNOWLEDGED, ACTIVE, LISTED, MUTED, OPEN, close
from gpubench_ops.errors import InputError
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.warehouse.results import whole_id
from gpubench_ops.warehouse.tables.alerts import Alert, TriageStep, Watch
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow

_LARGEST_ID = 2**31 - 1


def find_alert(session: Session, alert_id: int) -> Alert:
    if not 0 < alert_id <= _LARGEST_ID or (alert := session.get(Alert, alert_id)) is None:
        raise InputError(f"there is no alert {alert_id}; `gpubench alerts --all` lists them")
    return alert


def _noted(
    session: Session,
    alert_id: int,
    action: str,
    note: str | None,
    who: str | None,
    states: tuple[str, ...] = ACTIVE,
) -> Alert:
    """Adds a step to an alert's history. The same step twice, as from a double click, is one."""
    alert = find_alert(session, alert_id)
    if alert.state not in states:
        raise InputError(f"alert {alert_id} is already {alert.state}")
    last = alert.steps[-1] if alert.steps else None
    if not (last and (last.action, last.who) == (action, who) and note in (None, last.note)):
        alert.steps.append(TriageStep(at=utc_now(), who=who, action=action, note=note))
    alert.note = note or alert.note
    return alert


def acknowledge(session: Session, alert_id: int, note: str | None = None, who: str | None = None) -> None:
    alert = _noted(session, alert_id, ACKNOWLEDGED, note, who)
    alert.state, alert.muted_until = ACKNOWLEDGED, None


def reopen(session: Session, alert_id: int, note: str | None = None, who: str | None = None) -> None:
    """Takes back an acknowledgement or a mute."""
    alert = _noted(session, alert_id, "reopened", note, who)
    alert.state, alert.muted_until = OPEN, None
    _judge_again(session, alert)


def mute(
    session: Session, alert_id: int, until: date, note: str | None = None, who: str | None = None
) -> None:
    if until <= utc_now().date():
        raise InputError(f"{until} is not in the future")
    alert = _noted(session, alert_id, f"muted until {until}", note, who)
    alert.state, alert.muted_until = MUTED, until
    _judge_again(session, alert)


def accept(session: Session, alert_id: int, note: str | None = None, who: str | None = None) -> None:
    """Closes an alert for good. Its cause raises nothing more, on any series, and later changes count from here."""
    alert = _noted(session, alert_id, ACCEPTED, note, who, (*LISTED, ACCEPTED))
    close(alert, ACCEPTED)
    _judge_again(session, alert)


def _judge_again(session: Session, alert: Alert) -> None:
    series = [member.series_id for member in alert.members]
    session.execute(update(Watch).where(Watch.series_id.in_(series)).values(stale=True))


def exclude(session: Session, result_id: str, reason: str | None) -> str:
    """Keeps a result out of every history, or with no reason lets it back in. Its id may be shortened."""
    result = session.get_one(ResultRow, whole_id(session, result_id))
    ids = [result.id]
    if (
        result.experiment and result.purpose == Purpose.NIGHTLY
    ):  # the night's other processes would take its place
        ids = list(
            session.scalars(
                select(ResultRow.id).filter_by(job_id=result.job_id, experiment=result.experiment)
            )
        )
    session.execute(update(MeasurementRow).where(MeasurementRow.result_id.in_(ids)).values(excluded=reason))
    result.analysed = False
    return result.id
