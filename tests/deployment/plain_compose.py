"""Runs the services of docker-compose.yaml, and the systemd worker, as plain processes on loopback.

Commands and settings come from the files. Only what a container engine supplies is stood in for: folders for
volumes, loopback ports for service names, and the PostgreSQL image's first start.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.needs import missing
from tests.warehouse_fixtures import Postgres, free_port

REPOSITORY = Path(__file__).resolve().parents[2]
SYSTEMD = REPOSITORY / "include/systemd"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
# Patience only: the shipped values take minutes to notice a lost worker.
_IMPATIENT = {
    "AIRFLOW__EDGE__JOB_POLL_INTERVAL": "1",
    "AIRFLOW__EDGE__HEARTBEAT_INTERVAL": "4",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "30",
}


def compose(folder, *arguments):
    tools = Path(os.environ.get("GPUBENCH_TEST_LLAMA", REPOSITORY / ".test-llama"))
    program = shutil.which("docker-compose", path=f"{tools}/compose/bin:{PATH}")
    if not program:
        missing("docker-compose (make test-tools)")
    variables = {"PATH": PATH, "HOME": str(folder)}
    return subprocess.run([program, *arguments], cwd=folder, env=variables, capture_output=True, text=True)


def make_env(folder):
    return subprocess.run(
        [REPOSITORY / "include/compose/make-env.sh"], cwd=folder, capture_output=True, text=True
    )


def copy_project(folder):
    shutil.copy(REPOSITORY / "docker-compose.yaml", folder)
    shutil.copytree(REPOSITORY / "include/compose", folder / "include/compose")


def read_services(folder):
    done = compose(folder, "--profile", "*", "config", "--format", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.replace("$$", "$"))["services"]


def assignments(text):
    return dict(line.split("=", 1) for line in text.splitlines() if line and not line.startswith("#"))


class _ImagePostgres(Postgres):
    """Starts as the official image does: a password for TCP, the user's database, then the mounted scripts."""

    def __init__(self, service):
        self._settings = service["environment"]
        super().__init__()
        user = self._settings["POSTGRES_USER"]
        psql = [self.program("psql"), "-Xq", "-v", "ON_ERROR_STOP=1", "-h", self.folder, "-p", str(self.port)]
        subprocess.run([*psql, "-U", user, "-d", "postgres", "-c", f"CREATE DATABASE {user}"], check=True)
        for volume in service["volumes"]:
            if volume["target"].startswith("/docker-entrypoint-initdb.d/"):
                subprocess.run([*psql, "-U", user, "-f", volume["source"]], env=self._settings, check=True)

    def program(self, name):
        return Path(self._pg_ctl).resolve().with_name(name)

    def _control(self, *arguments):
        if arguments[0] == "initdb":
            (self.folder / "password").write_text(self._settings["POSTGRES_PASSWORD"])
            user = f"--username={self._settings['POSTGRES_USER']} --pwfile={self.folder}/password"
            arguments = (
                "initdb",
                "-o",
                f"{user} --auth-local=trust --auth-host=scram-sha-256 -E UTF8 --no-sync",
            )
        super()._control(*arguments)


class PlainCompose:
    def __init__(self, folder):
        self.folder = folder
        copy_project(folder)
        assert make_env(folder).returncode == 0
        self.secrets = assignments((folder / ".env").read_text())
        self.services = read_services(folder)
        self.postgres = _ImagePostgres(self.services["postgres"])
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.processes = {}

    def _own_folder(self, *names):
        folder = self.folder.joinpath(*names)
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    def _outside(self, name, text):
        places = {
            volume["target"]: self._own_folder("volumes", volume["source"])
            if volume["type"] == "volume"
            else volume["source"]
            for volume in self.services[name]["volumes"]
        }
        places |= {"/opt/gpubench/dags": str(REPOSITORY / "dags"), "/dev/shm": self._own_folder(name, "shm")}
        places |= {"postgres:5432": f"127.0.0.1:{self.postgres.port}", "0.0.0.0": "127.0.0.1"}
        places |= {f"{host}:8080": f"127.0.0.1:{self.port}" for host in ("api-server", "localhost")}
        whole = {"8080": self.port, "5432": self.postgres.port, "postgres": "127.0.0.1"}
        whole["pg_isready"] = self.postgres.program("pg_isready")
        return str(
            whole.get(text) or re.sub("|".join(map(re.escape, places)), lambda at: places[at[0]], text)
        )

    def _machine(self, name):
        """Each service is a machine of its own, so it shares no locks."""
        own = self._own_folder(name)
        return {
            "PATH": PATH,
            "HOME": own,
            "LANG": "C.UTF-8",
            "GPUBENCH_LOCK_DIR": f"{own}/locks",
            **_IMPATIENT,
        }

    def variables(self, name):
        own = {key: self._outside(name, value) for key, value in self.services[name]["environment"].items()}
        return own | self._machine(name)

    def _launch(self, name, command, variables):
        with (self.folder / f"{name}.log").open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            self.processes[name] = subprocess.Popen(command, env=variables, cwd=variables["HOME"], **options)
        return self.processes[name]

    def start(self, name):
        command = [self._outside(name, word) for word in self.services[name]["command"]]
        return self._launch(name, command, self.variables(name))

    def is_healthy(self, name):
        _, *words = self.services[name]["healthcheck"]["test"]
        command = [self._outside(name, word) for word in words]
        return subprocess.run(command, env=self.variables(name), capture_output=True).returncode == 0

    def start_unit(self, name, queue):
        """The worker's unit, with worker.env filled in as its comment says."""
        machine = self._machine(name)
        user, runtime = Path(machine["HOME"]), self._own_folder(name, "run")
        unit = (
            (SYSTEMD / "gpubench-worker.service").read_text().replace("%h", str(user)).replace("%t", runtime)
        )
        if not (user / "gpubench").exists():
            (user / "gpubench").symlink_to(REPOSITORY)
        variables = assignments("\n".join(re.findall(r"^Environment=(.*)", unit, re.MULTILINE)))
        blanks = self.secrets | {
            "HOST_QUEUE": queue,
            ":5432": f":{self.postgres.port}",
            ":8080": f":{self.port}",
        }
        for key, value in assignments((SYSTEMD / "worker.env").read_text()).items():
            variables[key] = re.sub("|".join(blanks), lambda blank: blanks[blank[0]], value)
        Path(variables["GPUBENCH_HOME"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(self.folder / "config/gpubench.yaml", variables["GPUBENCH_HOME"])
        emptied = re.search(r"^RuntimeDirectory=(.*)", unit, re.MULTILINE)[1]
        shutil.rmtree(Path(runtime, emptied), ignore_errors=True)
        Path(runtime, emptied).mkdir()
        line = re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1]
        command = [re.sub(r"\$\{(\w+)\}", lambda at: variables[at[1]], word) for word in shlex.split(line)]
        return self._launch(name, command, variables | machine)

    def family(self, name):
        if self.processes[name].poll() is not None:
            return []
        root = psutil.Process(self.processes[name].pid)
        return [root, *root.children(recursive=True)]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def check(self):
        for name, process in self.processes.items():
            assert process.poll() is None or name == "init", f"{name} stopped:\n{self.log(name)[-3000:]}"

    def down(self):
        for name, process in self.processes.items():
            for member in self.family(name):
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
            process.wait()
        self.postgres.remove()
