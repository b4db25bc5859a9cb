"""Connections to the warehouse: its transactions, its faults and its format."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError
from sqlalchemy.orm import Session

from gpubench_ops.config.connections import ConnectionUnreadable, connection_in, read_connection
from gpubench_ops.errors import InputError, TemporaryError
from gpubench_ops.home import state_folder

if TYPE_CHECKING:
    from gpubench_ops.warehouse.cleaning.known_secrets import KnownSecrets

MIGRATIONS = Path(__file__).parent / "migrations"
_WRITER_LOCK = 0x67707562  # any number that other programs in the database do not use
# A host that loses power in a transaction would keep every other writer out for hours.
_TAKE_TURN = (
    "SELECT set_config('idle_in_transaction_session_timeout', '15min', true),"
    f" pg_advisory_xact_lock({_WRITER_LOCK})"
)
_SQLITE_CACHE_KIB = 128 * 1024
_SQLITE_WAIT_S = 300
_SQLITE_OPTIONS = {"timeout": _SQLITE_WAIT_S, "isolation_level": None}
# Without keepalives, a client waits as long for a server that has vanished.
_POSTGRES_OPTIONS = {"connect_timeout": 10, "keepalives_idle": 60, "keepalives_interval": 10}


class WarehouseUnavailable(TemporaryError):
    """The database is down, full or locked. Results wait in the spool."""


class WarehouseUnusable(WarehouseUnavailable, InputError):
    """It is damaged, too new or forbidden. Results wait as in an outage, but only a person can end it."""


def _is_damaged_or_forbidden(error: BaseException) -> bool:
    damaged = getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    # PostgreSQL's codes for a missing privilege, no schema to create in, and corrupt data.
    return damaged or getattr(error, "sqlstate", None) in ("42501", "3F000", "XX001", "XX002")


class Warehouse:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @property
    def name(self) -> str:
        return self.engine.url.set(query={}).render_as_string(hide_password=True)

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with self._outages(), Session(self.engine, expire_on_commit=False) as session:
            yield session

    @contextmanager
    def snapshot(self) -> Iterator[Session]:
        """Like `reading`, but every query sees the same moment. On SQLite that is so anyway."""
        with self.reading() as session:
            if self.engine.dialect.name == "postgresql":
                session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """One transaction. Writers take turns on both databases, so "look, then insert" is safe."""
        engine = self.engine.execution_options(gpubench_writing=True)
        with self._outages(), Session(engine, expire_on_commit=False) as session, session.begin():
            yield session

    @contextmanager
    def _outages(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.DatabaseError) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            if _is_damaged_or_forbidden(getattr(error, "orig", error)):
                raise WarehouseUnusable(f"{self.name} cannot be read as a warehouse: {cause}") from error
            is_outage = isinstance(error, OperationalError | InterfaceError | sqlite3.OperationalError)
            # PostgreSQL's class 54 is a row that passes one of its limits, which no waiting fixes.
            is_too_large = str(getattr(getattr(error, "orig", None), "sqlstate", "")).startswith("54")
            if is_too_large or not (is_outage or getattr(error, "connection_invalidated", False)):
                raise
            raise WarehouseUnavailable(f"the warehouse {self.name} is unavailable: {cause}") from error

    def set_journal(self, mode: Literal["WAL", "DELETE"]) -> None:
        """For SQLite, and outside any transaction. It retries, since SQLite's timeout does not cover this."""
        until = time.monotonic() + _SQLITE_WAIT_S
        with self._outages(), self.engine.connect() as connection:
            while True:
                try:
                    connection.connection.cursor().execute(f"PRAGMA journal_mode = {mode}")
                    return
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > until:
                        raise
                time.sleep(0.05)

    def check(self) -> None:
        """Raises WarehouseUnusable if a page of SQLite's is damaged, or if PostgreSQL's role may not write."""
        with self.reading() as session:
            if self.engine.dialect.name == "sqlite":
                found = str(session.scalar(text("PRAGMA quick_check(1)")))
                fault = None if found == "ok" else f"is damaged: {found.splitlines()[-1]}"
            else:
                may_write = session.scalar(text("SELECT has_table_privilege('results', 'INSERT')"))
                fault = None if may_write else "does not let this role add results"
        if fault:
            raise WarehouseUnusable(f"{self.name} {fault}")

    def close(self) -> None:
        self.engine.dispose()


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path))


def warehouse_url(configured: str | None = None) -> URL:
    given = os.environ.get("GPUBENCH_WAREHOUSE") or configured
    if not given:
        return sqlite_url(state_folder() / "warehouse.db")
    if (conn_id := connection_in(given)) is None:
        return parsed_url(given)
    try:
        return parsed_url(read_connection(conn_id))
    except ConnectionUnreadable as error:
        raise WarehouseUnavailable(
            f"the warehouse is unavailable: {error}. Outside Airflow, set $GPUBENCH_WAREHOUSE to its URL"
        ) from None


def parsed_url(given: str) -> URL:
    try:
        url = make_url(given)
    except (ArgumentError, ValueError):
        raise InputError("the warehouse is not a URL such as postgresql://user@host/gpubench") from None
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise InputError(f"the warehouse must be SQLite or PostgreSQL, not {url.drivername}")
    return url


def connect(url: URL) -> Warehouse:
    """As it is, whatever its format: see `open_warehouse`."""
    is_sqlite = url.get_backend_name() == "sqlite"
    arguments = _SQLITE_OPTIONS if is_sqlite else _POSTGRES_OPTIONS
    try:
        engine = create_engine(url, connect_args=arguments, pool_pre_ping=not is_sqlite, hide_parameters=True)
    except ModuleNotFoundError as error:
        raise InputError(
            f"PostgreSQL needs {error.name}: install gpubench-ops with its `postgres` extra"
        ) from None

    @event.listens_for(engine, "connect")
    def set_up(connection: Any, record: object) -> None:
        if is_sqlite:
            connection.execute("PRAGMA foreign_keys = ON")
            # The default 2 MiB would read a large warehouse's indexes again for each series.
            connection.execute(f"PRAGMA cache_size = -{_SQLITE_CACHE_KIB}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        writing = connection.get_execution_options().get("gpubench_writing")
        if is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
        elif writing:
            connection.exec_driver_sql(_TAKE_TURN)

    return Warehouse(engine)


def known_revisions() -> list[str]:
    """Migrations are numbered, so that seeing whether one is due need not import Alembic."""
    return sorted(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9][0-9][0-9][0-9]_*.py"))


def revision_in(connection: Connection) -> str | None:
    if not inspect(connection).has_table("gpubench_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM gpubench_version"))  # type: ignore[no-any-return]


def revision_of(warehouse: Warehouse) -> str | None:
    with warehouse.reading() as session:
        return revision_in(session.connection())


@contextmanager
def migrating(warehouse: Warehouse) -> Iterator[Connection]:
    """Yields the one transaction of a migration. Every other writer waits for its end."""
    if warehouse.engine.dialect.name == "sqlite":
        warehouse.set_journal("WAL")
    with warehouse.writing() as session:
        yield session.connection()


def holds_secrets(revision: str | None) -> bool:
    return revision is not None and revision < "0012"


def run_migrations(
    connection: Connection, revision: str = "head", secrets: "KnownSecrets | None" = None
) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    config.attributes["connection"] = connection
    before = revision_in(connection)
    command.upgrade(config, revision)
    if holds_secrets(before) and not holds_secrets(revision_in(connection)):
        from gpubench_ops.warehouse.cleaning.known_secrets import KnownSecrets
        from gpubench_ops.warehouse.cleaning.rows import clean_rows
        from gpubench_ops.warehouse.rewriting import upgrade_documents

        clean_rows(connection, secrets or KnownSecrets())
        upgrade_documents(connection)


def migrate(warehouse: Warehouse, revision: str = "head") -> None:
    """Makes no backup, so it is for new files and scratch copies."""
    with migrating(warehouse) as connection:
        run_migrations(connection, revision)
