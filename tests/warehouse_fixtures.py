import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path
from unittest.mock import patch

import pytest
from sqlalchemy import create_engine

from gpubench_ops.warehouse import open_warehouse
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

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        engine = create_engine(self.url("postgres"), isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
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


@pytest.fixture(params=["sqlite", "postgresql"])
def warehouse(request, home, monkeypatch):
    """An empty warehouse, on each database in turn. The CLI opens the same one."""
    if request.param == "postgresql":
        monkeypatch.setenv("GPUBENCH_WAREHOUSE", request.getfixturevalue("postgres").new_database())
    opened = open_warehouse()
    yield opened
    opened.close()
