import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from sqlalchemy import create_engine, make_url

from gpubench_ops.warehouse import connection, open_warehouse, opening
from tests.needs import missing


def open_at(url):
    with patch.dict(os.environ, GPUBENCH_WAREHOUSE=url):
        return open_warehouse()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    """A real server of our own, on loopback."""

    def __init__(self):
        found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")), shutil.which("pg_ctl")]
        if not found[0]:
            missing("PostgreSQL")
        self._pg_ctl = str(found[0])
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self.folder = Path(tempfile.mkdtemp(prefix="gpubench-postgres-"))
        if self._user:
            shutil.chown(self.folder, self._user)
        self.port = free_port()
        self._control("initdb", "-o", "--auth=trust --username=gpubench --encoding=UTF8 --no-sync")
        self.start()

    def _control(self, *arguments):
        command = [self._pg_ctl, "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c fsync=off"
        self._control("start", "-w", "-l", self.folder / "log", "-o", options)

    def stop(self):
        self._control("stop", "-w", "-m", "immediate")

    def url(self, database):
        return f"postgresql+psycopg://gpubench@127.0.0.1:{self.port}/{database}"

    def new_database(self, template="template1"):
        name = f"test_{uuid.uuid4().hex}"
        engine = create_engine(self.url("postgres"), isolation_level="AUTOCOMMIT")
        with engine.connect() as server:
            server.exec_driver_sql(f"CREATE DATABASE {name} TEMPLATE {template}")
        engine.dispose()
        return self.url(name)

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture(scope="session")
def postgres_template(postgres):
    """The name of a database that has been migrated, and holds nothing."""
    url = postgres.new_database()
    migrated = connection.connect(make_url(url))
    connection.migrate(migrated)
    migrated.close()
    return url.rpartition("/")[2]


@cache
def _empty_sqlite_warehouse():
    """The statements that make what the migrations make."""
    engine = create_engine("sqlite://")
    with engine.begin() as migrated:
        connection.run_migrations(migrated)
        return list(migrated.connection.driver_connection.iterdump())[1:-1]  # less BEGIN and COMMIT


@pytest.fixture(autouse=True)
def migrated_once(request, monkeypatch):
    """A new SQLite warehouse is a copy of the first, except in the tests of migrations."""

    def run_migrations(opened, **options):
        if opened.dialect.name != "sqlite" or connection.revision_in(opened):
            connection.run_migrations(opened, **options)
        else:
            for statement in _empty_sqlite_warehouse():
                opened.exec_driver_sql(statement)

    if request.path.name not in ("test_migrations.py", "test_backup.py"):
        monkeypatch.setattr(opening, "run_migrations", run_migrations)


@pytest.fixture(params=["sqlite", "postgresql"])
def warehouse(request, home, monkeypatch):
    """An empty warehouse, on each database in turn. The CLI opens the same one."""
    if request.param == "postgresql":
        server, template = map(request.getfixturevalue, ("postgres", "postgres_template"))
        monkeypatch.setenv("GPUBENCH_WAREHOUSE", server.new_database(template))
    opened = open_warehouse()
    yield opened
    opened.close()
