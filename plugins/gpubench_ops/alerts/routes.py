"""Fills in a route's URL, checks it, and sends one message to it."""

import logging
import os
import re
import urllib.parse
import urllib.request
from typing import TYPE_CHECKING, Any

from pydantic import SecretStr

from gpubench_ops.alerts.shortening import shortened_for
from gpubench_ops.config.connections import connection_in, read_connection
from gpubench_ops.host.secrets import request_for

if TYPE_CHECKING:
    import apprise

_APPRISE_TYPES = {"critical": "failure", "warning": "warning"}
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_LOGIN = re.compile(r"://([^/?]*)@")
_PARAMETER = re.compile(r"\?(?:.*&)?([^&=]*)=[^&]*$")
# Apprise decodes these once as parameters, and once more as a login.
_DECODED_TWICE = ("user", "pass", "password")


def url_of(template: SecretStr, *, is_heartbeat: bool) -> str:
    """Returns a Connection's URL, or the URL with its environment variables filled in where they are set.

    A variable in a login or a parameter is plain text, and is escaped. Anywhere else it is a piece of URL,
    such as a host with its port, or Slack's three tokens.
    """
    url = template.get_secret_value()
    if (conn_id := connection_in(url)) is not None:
        return read_connection(conn_id)
    login = _LOGIN.search(url)

    def escaped(text: str) -> str:
        return urllib.parse.quote(text, safe="")

    def filled_in(variable: re.Match[str]) -> str:
        value = os.environ.get(variable[1] or variable[2])
        if value is None:
            return variable[0]
        if login and login.start() < variable.start() < login.end():
            is_whole_login = login[1] == variable[0]
            return ":".join(map(escaped, value.split(":", 1) if is_whole_login else [value]))
        if parameter := _PARAMETER.search(url[: variable.start()]):
            is_decoded_twice = not is_heartbeat and parameter[1].lower() in _DECODED_TWICE
            return escaped(escaped(value) if is_decoded_twice else value)
        return value

    return _VARIABLE.sub(filled_in, url)


def fault_in(url: str, *, is_heartbeat: bool) -> str | None:
    """Says why nothing can be sent to a URL, as far as that shows without sending."""
    if unset := re.search(r"\$\{(\w+)\}", url):
        return f"the variable {unset[1]} is not set"
    if not is_heartbeat:
        return None if _services(url) else "Apprise does not understand the route's URL"
    try:
        parts = urllib.parse.urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return "the heartbeat is not a valid URL; write a / or # in its password as %2F or %23"
    return None if is_valid else "the heartbeat is not an http or https URL"


def ping(url: str) -> str | None:
    """Returns what went wrong, or None."""
    try:
        urllib.request.urlopen(request_for(url), timeout=15).close()
    except OSError as error:
        return str(error)
    return None


def _services(url: str) -> list["apprise.NotifyBase"]:
    import apprise

    apprise.logger.propagate = False  # it logs URLs
    for name in ("apprise", "urllib3"):
        logging.getLogger(name).setLevel(logging.WARNING)
    return list(apprise.Apprise(url))


def notify(url: str, severity: str, title: str, body: str, alert: dict[str, Any] | None = None) -> str | None:
    """Returns what went wrong, with no part of the URL in it, or None. A JSON webhook gets the alert too."""
    import apprise
    from apprise.plugins.custom_json import NotifyJSON

    kind, taken = apprise.NotifyType(_APPRISE_TYPES.get(severity, "info")), []
    with apprise.LogCapture(level=logging.WARNING, fmt="%(message)s") as warnings:  # type: ignore[no-untyped-call]
        for service in _services(url):
            heading, text = title, body
            if "overflow=" not in url:
                heading, text = shortened_for(service, title, body)
                service.overflow_mode = apprise.OverflowMode.TRUNCATE  # where not even the link fits
            if isinstance(service, NotifyJSON):
                service.payload_extras = {"alert": alert} | service.payload_extras
            sender = apprise.Apprise(service)
            taken.append(
                sender.notify(text, heading, notify_type=kind, body_format=apprise.NotifyFormat.TEXT)
            )
        said = " ".join(warnings.getvalue().split())
    if all(taken):
        return None
    parts = re.split(r"[/:@?&=]+", url)[1:]
    for _ in range(2):
        parts += list(map(urllib.parse.unquote, parts))
    for part in sorted(parts, key=len, reverse=True):
        said = said.replace(part, "***") if len(part) >= 6 else said
    return said[:300] or "the service refused it"
