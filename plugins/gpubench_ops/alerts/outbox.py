"""Messages wait in the warehouse until each of their routes has taken them."""

import logging
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import ACKNOWLEDGED, OPEN
from gpubench_ops.alerts.routes import fault_in, notify, ping, url_of
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.config.connections import ConnectionUnreadable
from gpubench_ops.records import utc_now
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.tables.alerts import Alert, Delivery, Message

log = logging.getLogger(__name__)

HEARTBEAT = "heartbeat"  # a severity, and the name of its one route
GIVE_UP_AFTER = timedelta(days=7)
_SENDER_PRESUMED_DEAD = timedelta(minutes=10)
_NO_ROUTE = "the config no longer has this route"


@dataclass(frozen=True)
class Undelivered:
    route: str
    title: str
    attempts: int
    error: str

    def __str__(self) -> str:
        return f"not delivered to {self.route} ({self.attempts} tries; {self.error}): {self.title}"


def enqueue(
    session: Session, *, key: str, severity: str, title: str, body: str, alert: dict[str, Any] | None = None
) -> bool:
    """False if a message with this key was ever queued. The body's last line says where to read more."""
    if session.get(Message, key):
        return False
    one_line = " ".join(title.split())  # it becomes an email's header
    session.add(
        Message(
            key=key,
            severity=severity,
            title=one_line,
            body=body,
            created_at=utc_now(),
            alert_id=alert["id"] if alert else None,
            alert=alert,
            routed=False,
        )
    )
    session.flush()
    return True


def _routes_for(severity: str, settings: AlertSettings) -> list[str]:
    if severity == HEARTBEAT:
        return [HEARTBEAT] if settings.heartbeat else []
    return [name for name, route in settings.routes.items() if severity in route.severities]


def deliver(warehouse: Warehouse, settings: AlertSettings) -> list[Undelivered]:
    """Tries everything that waits once, and returns what still does."""
    with warehouse.writing() as session:
        for message in session.scalars(select(Message).where(~Message.routed)).all():
            message.routed = True  # a route that is added later gets no old news
            routes = _routes_for(message.severity, settings)
            session.add_all(Delivery(message_key=message.key, route=route, attempts=0) for route in routes)
        waiting = _waiting(session)
    for delivery, message in waiting:
        key = (delivery.message_key, delivery.route)
        if _claim(warehouse, key):
            error = send(
                settings, delivery.route, message.severity, message.title, message.body, message.alert
            )
            log.info("%s to %s: %s", "Not sent" if error else "Sent", delivery.route, message.title)
            with warehouse.writing() as session:
                row = session.get_one(Delivery, key)
                row.sending_since, row.error, row.sent_at = None, error, None if error else utc_now()
    with warehouse.reading() as session:
        return undelivered(session)


def _waiting(session: Session) -> list[tuple[Delivery, Message]]:
    """A message about an alert that is still open waits for as long as it takes."""
    query = select(Delivery, Message).join(Message).order_by(Message.created_at, Message.key)
    is_open = Message.alert_id.in_(select(Alert.id).where(Alert.state.in_((OPEN, ACKNOWLEDGED))))
    is_recent = Message.created_at > utc_now() - GIVE_UP_AFTER
    rows = session.execute(
        query.where(
            Delivery.sent_at.is_(None), or_(is_recent, is_open & (Delivery.error.is_distinct_from(_NO_ROUTE)))
        )
    )
    return [(delivery, message) for delivery, message in rows]


def undelivered(session: Session) -> list[Undelivered]:
    return [
        Undelivered(delivery.route, message.title, delivery.attempts, delivery.error)
        for delivery, message in _waiting(session)
        if delivery.error
    ]


def _claim(warehouse: Warehouse, key: tuple[str, str]) -> bool:
    with warehouse.writing() as session:
        row = session.get_one(Delivery, key)
        if row.sent_at or (row.sending_since and utc_now() - row.sending_since < _SENDER_PRESUMED_DEAD):
            return False
        row.sending_since = utc_now()
        row.attempts += 1
        return True


def send(
    settings: AlertSettings,
    route: str,
    severity: str,
    title: str,
    body: str,
    alert: dict[str, Any] | None = None,
) -> str | None:
    """What went wrong, or None. The text never holds the route's URL, which may be a secret."""
    is_heartbeat, known = severity == HEARTBEAT, settings.routes.get(route)
    if (secret := settings.heartbeat if is_heartbeat else known.url if known else None) is None:
        return _NO_ROUTE
    try:
        url = url_of(secret, is_heartbeat=is_heartbeat)
        fault = fault_in(url, is_heartbeat=is_heartbeat)
        return fault or (ping(url) if is_heartbeat else notify(url, severity, title, body, alert))
    except ConnectionUnreadable as error:
        return str(error)
    except Exception as error:  # it must stop no other route, and its text may quote the URL
        return f"sending failed with {type(error).__name__}"
