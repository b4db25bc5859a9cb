"""A private Airflow in the state folder, on SQLite and loopback only.

`airflow standalone` will not do: its log servers listen on every interface.
"""

import importlib.util
import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.airflow import sqlite_savepoints
from gpubench_ops.airflow.names import pools
from gpubench_ops.config import Config, load_config
from gpubench_ops.errors import InputError, TemporaryError
from gpubench_ops.filelock import try_lock
from gpubench_ops.home import home, state_folder, write_atomically
from gpubench_ops.shipped import DAGS

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_COMPONENTS = {"api-server": [], "scheduler": ["--skip-serve-logs"], "dag-processor": []}
_START_LIMIT_S = 300
_STOP_LIMIT_S = 30


def _kept_secret(name: str, make: str) -> Path:
    path = state_folder("airflow") / name
    if not path.exists():
        write_atomically(path, make, mode=0o600)
    return path


def _database_settings() -> dict[str, str]:
    if not os.environ.get("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", "sqlite").startswith("sqlite"):
        return {}
    return {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONNECT_ARGS": f"{sqlite_savepoints.__name__}.CONNECT_ARGS"}


def _give_hosts_back(config: Config) -> None:
    """A night that is cut off by Ctrl-C must not leave the owner's model server stopped."""
    from gpubench_ops.night.host_session import give_back
    from gpubench_ops.night.spool import spool_folder

    for host in config.hosts:
        give_back(config, host, spool_folder())


@contextmanager
def _stops_put_off() -> Iterator[None]:
    """A stop that raised inside Popen would leave a process running that nobody knows of."""
    came, stops = list[int](), (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    usual = {stop: signal.signal(stop, lambda number, _: came.append(number)) for stop in stops}
    try:
        yield
    finally:
        for stop, handler in usual.items():
            signal.signal(stop, handler)
        for number in came:
            signal.raise_signal(number)


@dataclass(frozen=True)
class LocalAirflow:
    config_path: Path
    port: int = 8080

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def password_file(self) -> Path:
        # Left to itself, Airflow prints the password it makes, and lets everyone read the file.
        return _kept_secret("passwords.json", json.dumps({"admin": secrets.token_urlsafe(18)}))

    def variables(self) -> dict[str, str]:
        """Airflow settings that are already in the environment come first."""
        if importlib.util.find_spec("airflow") is None:
            raise InputError("Airflow is not installed: install gpubench-ops with its `airflow` extra")
        settings = {
            "CORE__DAGS_FOLDER": DAGS,
            "CORE__LOAD_EXAMPLES": False,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__EXECUTOR": "LocalExecutor",
            "CORE__PARALLELISM": len(pools(load_config(self.config_path)))
            + 2,  # each costs memory even when idle
            "CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin",
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": self.password_file,
            "API__HOST": LOOPBACK,
            "API__PORT": self.port,
            "API__BASE_URL": self.url,
            "API_AUTH__JWT_SECRET": _kept_secret("jwt-secret", secrets.token_hex(64)).read_text(),
            # Parsing takes CPU from the benchmarks, and only the config can change the DAGs.
            "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 300,
            "DAG_PROCESSOR__PARSING_PROCESSES": 1,
            "DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": 300,
            "CORE__DAGBAG_IMPORT_TIMEOUT": 240,
            "WORKERS__EXECUTION_API_TIMEOUT": 60,  # the usual 5 s is too short on a busy machine
        }
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        return {
            **{f"AIRFLOW__{name}": str(value) for name, value in settings.items()},
            **inherited,
            "AIRFLOW_HOME": str(state_folder("airflow")),
            "GPUBENCH_HOME": str(home()),
            "GPUBENCH_CONFIG": str(self.config_path),
            "NO_PROXY": ",".join(filter(None, [LOOPBACK, os.environ.get("NO_PROXY")])),
        }

    def log_path(self, name: str) -> Path:
        return state_folder("airflow", "logs") / f"{name}.log"

    def command(self, *arguments: str) -> None:
        with self.log_path("set-up").open("ab") as output:
            argv = [sys.executable, "-m", "airflow", *arguments]
            done = subprocess.run(
                argv, env=self.variables(), stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        if done.returncode:
            raise TemporaryError(f"`airflow {' '.join(arguments)}` failed: see {self.log_path('set-up')}")

    def set_up(self) -> None:
        log.info("Setting up Airflow in %s", state_folder("airflow"))
        self.command("db", "migrate")
        self.command("dags", "reserialize")

    @contextmanager
    def running(self) -> Iterator["Components"]:
        with try_lock(state_folder("airflow") / ".up.lock") as alone, ExitStack() as stack:
            if not alone:
                raise InputError(f"`gpubench up` already runs on {home()}")
            self._check_port()
            self.set_up()
            components = Components(self, {})
            stack.callback(_give_hosts_back, load_config(self.config_path))
            stack.callback(components.stop)
            for name in _COMPONENTS:
                components.start(name)
                if name == "api-server":
                    # The API that tasks report to sets itself up on its first request, which takes seconds.
                    components.wait_until_healthy("/execution/health")
            components.wait_until_healthy("/api/v2/monitor/health", "scheduler")
            yield components

    def _check_port(self) -> None:
        try:
            socket.create_server((LOOPBACK, self.port)).close()
        except (OSError, OverflowError) as error:
            raise InputError(
                f"port {self.port} cannot be used ({error}); choose another with --port"
            ) from None


@dataclass(frozen=True)
class Components:
    airflow: LocalAirflow
    processes: dict[str, "subprocess.Popen[bytes]"]

    def start(self, name: str) -> None:
        with self.airflow.log_path(name).open("ab") as output, _stops_put_off():
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "airflow", name, *_COMPONENTS[name]],
                env=_database_settings() | self.airflow.variables(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def check(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise TemporaryError(f"Airflow's {name} stopped: see {self.airflow.log_path(name)}")

    def wait_until_healthy(self, path: str, part: str | None = None) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + _START_LIMIT_S
        while time.monotonic() < deadline:
            self.check()
            with (
                suppress(OSError),
                direct.open(f"{self.airflow.url}{path}", timeout=5) as answer,
            ):
                health = json.load(answer)
                if (health[part] if part else health)["status"] == "healthy":
                    return
            time.sleep(0.5)
        raise TemporaryError(
            f"Airflow did not start in {_START_LIMIT_S} s: see {state_folder('airflow', 'logs')}"
        )

    def stop(self) -> None:
        """The scheduler goes before the API server, through which its tasks report."""
        for process in reversed(self.processes.values()):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_LIMIT_S)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
