"""Reads the warehouse's URL, or an alert route's, from one of Airflow's Connections."""

from contextlib import closing

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from gpubench_ops.config.connections import ConnectionUnreadable, read_connections_with
from gpubench_ops.errors import InputError, TemporaryError

# A PostgreSQL Connection's extras may also hold settings of Airflow's own hook, which libpq refuses.
_LIBPQ_OPTIONS = (
    "ssl",
    "gss",
    "krb",
    "options",
    "application_name",
    "channel_binding",
    "target_session_attrs",
)


class GpubenchHook(BaseHook):
    """:param conn_id: a `postgres` Connection, or one of any other type whose password is the whole URL."""

    conn_name_attr = "conn_id"
    default_conn_name = "gpubench_default"
    conn_type = "gpubench"
    hook_name = "gpubench"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.conn_id = conn_id

    def get_url(self) -> str:
        from sqlalchemy import URL

        try:
            found = self.get_connection(self.conn_id)
        except AirflowNotFoundException:  # Airflow says the same when a secrets backend is down
            raise ConnectionUnreadable(
                f"Airflow has no Connection {self.conn_id!r}, or its secrets backend does not answer"
            ) from None
        except PermissionError:
            raise ConnectionUnreadable(f"Airflow refuses this task the Connection {self.conn_id!r}") from None
        if found.conn_type in ("postgres", "postgresql"):
            options = {k: str(v) for k, v in found.extra_dejson.items() if k.startswith(_LIBPQ_OPTIONS)}
            parts = (found.login, found.password, found.host, found.port, found.schema, options)
            return URL.create("postgresql", *parts).render_as_string(hide_password=False)
        if "://" not in (url := (found.password or "").strip()):
            raise ConnectionUnreadable(
                f"the Connection {self.conn_id!r} must be of type postgres, or hold a whole URL as its password"
            )
        return url

    def test_connection(self) -> tuple[bool, str]:
        """Reaches a warehouse without changing it, or sends a route a trial message."""
        from gpubench_ops.alerts.routes import fault_in, notify
        from gpubench_ops.warehouse.connection import connect, parsed_url, revision_of

        try:
            url = self.get_url()
            if url.startswith(("postgres", "sqlite")):
                with closing(connect(parsed_url(url))) as warehouse:
                    revision_of(warehouse)
                return True, f"{warehouse.name} answers"
        except (InputError, TemporaryError) as error:
            return False, str(error)
        body = "This is a trial of an Airflow Connection. Nothing is wrong."
        fault = fault_in(url, is_heartbeat=False) or notify(url, "info", "[gpubench] Trial message", body)
        return not fault, fault or "A trial message was sent"


def use_connections() -> None:
    """From now on, this process can read the config's `connection://ID`."""
    read_connections_with(lambda conn_id: GpubenchHook(conn_id).get_url())
