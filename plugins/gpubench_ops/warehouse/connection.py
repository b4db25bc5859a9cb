"""Opens the warehouse, creating or upgrading it on first use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError
from sqlalchemy.orm import Session

from gpubench_ops.errors import InputError, TemporaryError
from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder

MIGRATIONS = Path(__file__).parent / "migrations"
_WRITER_LOCK = 0x67707562  # any number that other programs in the database do not use


class WarehouseUnavailable(TemporaryError):
    """The database is down, full or locked. Results wait in the spool."""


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
    def writing(self) -> Iterator[Session]:
        """One transaction. Writers take turns on both databases, so "look, then insert" is safe."""
        engine = self.engine.execution_options(gpubench_writing=True)
        with self._outages(), Session(engine, expire_on_commit=False) as session, session.begin():
            yield session

    @contextmanager
    def _outages(self) -> Iterator[None]:
        try:
            yield
        except (OperationalError, InterfaceError) as error:
            cause = str(error.orig).strip().partition("\n")[0]
            raise WarehouseUnavailable(f"the warehouse {self.name} is unavailable: {cause}") from error

    def close(self) -> None:
        self.engine.dispose()


def warehouse_url(configured: str | None = None) -> URL:
    given = os.environ.get("GPUBENCH_WAREHOUSE") or configured
    if not given:
        return URL.create("sqlite", database=str(state_folder() / "warehouse.db"))
    try:
        url = make_url(given)
    except (ArgumentError, ValueError):
        raise InputError("the warehouse is not a URL such as postgresql://user@host/gpubench") from None
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise InputError(f"the warehouse must be SQLite or PostgreSQL, not {url.drivername}")
    return url


def _engine(url: URL) -> Engine:
    is_sqlite = url.get_backend_name() == "sqlite"
    arguments = {"timeout": 300, "isolation_level": None} if is_sqlite else {"connect_timeout": 10}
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

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        writing = connection.get_execution_options().get("gpubench_writing")
        if is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
        elif writing:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITER_LOCK})")

    return engine


def known_revisions() -> list[str]:
    """Migrations are numbered, so that seeing whether one is due need not import Alembic."""
    return sorted(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9][0-9][0-9][0-9]_*.py"))


def _revision(warehouse: Warehouse) -> str | None:
    with warehouse.reading() as session:
        if not inspect(session.connection()).has_table("gpubench_version"):
            return None
        return session.scalar(text("SELECT version_num FROM gpubench_version"))  # type: ignore[no-any-return]


def _upgrade(warehouse: Warehouse) -> None:
    from alembic import command
    from alembic.config import Config

    if warehouse.engine.dialect.name == "sqlite":
        # Switching to WAL does not wait for other connections as a transaction would.
        with lock(state_folder() / ".warehouse.lock"), warehouse.engine.connect() as connection:
            connection.connection.cursor().execute("PRAGMA journal_mode = WAL")
    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with warehouse.writing() as session:
        config.attributes["connection"] = session.connection()
        command.upgrade(config, "head")


def open_warehouse(configured_url: str | None = None) -> Warehouse:
    """$GPUBENCH_WAREHOUSE comes first, then the config's URL, then SQLite in the state folder."""
    warehouse = Warehouse(_engine(warehouse_url(configured_url)))
    known = known_revisions()
    try:
        revision = _revision(warehouse)
    except DBAPIError as error:
        raise InputError(f"{warehouse.name} cannot be read as a warehouse: {error.orig}") from None
    if revision is not None and revision not in known:
        raise InputError(
            f"{warehouse.name} was written by a newer gpubench (format {revision}): upgrade this one"
        )
    if revision != known[-1]:
        _upgrade(warehouse)
    return warehouse
