"""Messages wait in the warehouse until each of their routes has taken them."""

import logging
import re
import urllib.parse
import urllib.request
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import ACKNOWLEDGED, OPEN
from gpubench_ops.config.alert_settings import AlertSettings, revealed
from gpubench_ops.host.secrets import request_for
from gpubench_ops.records import utc_now
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.tables.alerts import Alert, Delivery, Message

if TYPE_CHECKING:
    import apprise

log = logging.getLogger(__name__)

HEARTBEAT = "heartbeat"  # a severity, and the name of its one route
GIVE_UP_AFTER = timedelta(days=7)
_SENDER_PRESUMED_DEAD = timedelta(minutes=10)
_NO_ROUTE = "the config no longer has this route"
_APPRISE_TYPES = {"critical": "failure", "warning": "warning"}


@dataclass(frozen=True)
class Undelivered:
    route: str
    title: str
    attempts: int
    error: str

    def __str__(self) -> str:
        return f"not delivered to {self.route} ({self.attempts} tries; {self.error}): {self.title}"


def enqueue(
    session: Session, *, key: str, severity: str, title: str, body: str, alert_id: int | None = None
) -> bool:
    """False if a message with this key was ever queued."""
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
            alert_id=alert_id,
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
            error = send(settings, delivery.route, message.severity, message.title, message.body)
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


def send(settings: AlertSettings, route: str, severity: str, title: str, body: str) -> str | None:
    """What went wrong, or None. The text never holds the route's URL, which may be a secret."""
    is_heartbeat, known = severity == HEARTBEAT, settings.routes.get(route)
    if (secret := settings.heartbeat if is_heartbeat else known.url if known else None) is None:
        return _NO_ROUTE
    url = revealed(secret)
    try:
        fault = fault_in(url, is_heartbeat=is_heartbeat)
        return fault or (_ping(url) if is_heartbeat else _notify(url, severity, title, body))
    except Exception as error:  # it must stop no other route, and its text may quote the URL
        return f"sending failed with {type(error).__name__}"


def fault_in(url: str, *, is_heartbeat: bool) -> str | None:
    """Says why nothing can be sent to a URL, as far as that shows without sending."""
    if unset := re.search(r"\$\{(\w+)\}", url):
        return f"the variable {unset[1]} is not set"
    if not is_heartbeat:
        return None if _sender(url) else "Apprise does not understand the route's URL"
    try:
        parts = urllib.parse.urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return "the heartbeat is not a valid URL; write a / or # in its password as %2F or %23"
    return None if is_valid else "the heartbeat is not an http or https URL"


def _ping(url: str) -> str | None:
    try:
        urllib.request.urlopen(request_for(url), timeout=15).close()
    except OSError as error:
        return str(error)
    return None


def _sender(url: str) -> "apprise.Apprise":
    import apprise

    apprise.logger.propagate = False  # it logs URLs
    for name in ("apprise", "urllib3"):
        logging.getLogger(name).setLevel(logging.WARNING)
    sender = apprise.Apprise()
    sender.add(url)
    for service in sender if "overflow=" not in url else ():
        service.overflow_mode = apprise.OverflowMode.SPLIT  # a service refuses a message over its limit
    return sender


def _notify(url: str, severity: str, title: str, body: str) -> str | None:
    import apprise

    sender, kind = _sender(url), apprise.NotifyType(_APPRISE_TYPES.get(severity, "info"))
    with apprise.LogCapture(level=logging.WARNING, fmt="%(message)s") as warnings:  # type: ignore[no-untyped-call]
        if sender.notify(body=body, title=title, notify_type=kind, body_format=apprise.NotifyFormat.TEXT):
            return None
        said = " ".join(warnings.getvalue().split())
    for part in sorted(re.split(r"[/:@?&=]+", url)[1:], key=len, reverse=True):
        said = said.replace(part, "***") if len(part) >= 6 else said
    return said[:300] or "the service refused it"
