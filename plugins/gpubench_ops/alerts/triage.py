"""What a person can do with an alert or a result."""

from datetime import date

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import ACCEPTED, ACKNOWLEDGED, ACTIVE, MUTED, OPEN, close, standing
from gpubench_ops.errors import InputError
from gpubench_ops.records import utc_now
from gpubench_ops.warehouse.tables.alerts import Alert, Watch
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow

_LARGEST_ID = 2**31 - 1


def find_alert(session: Session, alert_id: int) -> Alert:
    if not 0 < alert_id <= _LARGEST_ID or (alert := session.get(Alert, alert_id)) is None:
        raise InputError(f"there is no alert {alert_id}; `gpubench alerts --all` lists them")
    return alert


def _active(session: Session, alert_id: int, note: str | None) -> Alert:
    alert = find_alert(session, alert_id)
    if alert.state not in ACTIVE:
        raise InputError(f"alert {alert_id} is already {alert.state}")
    alert.note = note or alert.note
    return alert


def acknowledge(session: Session, alert_id: int, note: str | None = None) -> None:
    alert = _active(session, alert_id, note)
    alert.state, alert.muted_until = ACKNOWLEDGED, None


def reopen(session: Session, alert_id: int, note: str | None = None) -> None:
    """Takes back an acknowledgement or a mute."""
    alert = _active(session, alert_id, note)
    alert.state, alert.muted_until = OPEN, None


def mute(session: Session, alert_id: int, until: date, note: str | None = None) -> None:
    if until <= utc_now().date():
        raise InputError(f"{until} is not in the future")
    alert = _active(session, alert_id, note)
    alert.state, alert.muted_until = MUTED, until


def accept(session: Session, alert_id: int, note: str | None = None) -> None:
    """A regression's level becomes its series' baseline. Any other trouble stays quiet for as long as it lasts."""
    alert = _active(session, alert_id, note)
    for member in standing(alert) if alert.kind in ("regression", "improvement") else ():
        member.resolved_date = utc_now().date()
        if member.series_id and alert.kind == "regression":
            watch = session.get_one(Watch, member.series_id)
            watch.baseline_from = max(
                member.level_since or member.first_bad_date, watch.baseline_from or date.min
            )
            watch.stale = True
    close(alert, ACCEPTED, note)


def exclude(session: Session, result_id: str, reason: str | None) -> str:
    """Keeps a result out of every history, or with no reason lets it back in. Its id may be shortened."""
    matching = select(ResultRow).where(ResultRow.id.startswith(result_id, autoescape=True)).limit(2)
    found = session.scalars(matching).all() if len(result_id) >= 6 else []
    if len(found) != 1:
        raise InputError(f"{'several results have' if found else 'no result has'} an id like {result_id!r}")
    session.execute(
        update(MeasurementRow).where(MeasurementRow.result_id == found[0].id).values(excluded=reason)
    )
    found[0].analysed = False
    return found[0].id
