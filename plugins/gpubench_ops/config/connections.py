"""A URL in the config may be `connection://ID`, which names one of Airflow's Connections.

It is read each time that it is used. So only a task that sends a message sees a route's secret, and a
Connection that cannot be read stops nothing else.
"""

from collections.abc import Callable

from gpubench_ops.errors import TemporaryError

_SCHEME = "connection://"
_reader: Callable[[str], str] | None = None


class ConnectionUnreadable(TemporaryError):
    """Its text holds no secret."""


def read_connections_with(reader: Callable[[str], str]) -> None:
    """`reader` gives a Connection's URL from its id, or raises ConnectionUnreadable."""
    global _reader
    _reader = reader


def connection_in(url: str) -> str | None:
    return url.removeprefix(_SCHEME) if url.startswith(_SCHEME) else None


def read_connection(conn_id: str) -> str:
    if _reader is None:
        raise ConnectionUnreadable(f"only Airflow can read its Connection {conn_id!r}")
    return _reader(conn_id)
