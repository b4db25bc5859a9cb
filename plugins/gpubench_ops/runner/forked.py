"""Runs a torch workload's calls, each in a fresh process forked from one that has done the imports."""

import json
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gpubench_ops.errors import BadEnvironment, JobFailed
from gpubench_ops.home import write_atomically
from gpubench_ops.host.supervisor import STUCK
from gpubench_ops.records import NO_GPU, PEAK_VRAM_MIB, Environment, Status
from gpubench_ops.records.facts import Facts
from gpubench_ops.runner.bench import Bench, Server
from gpubench_ops.runner.measured_process import MeasuredProcess
from gpubench_ops.runner.suite import SuiteSettings, python_of
from gpubench_ops.runner.user_commands import classify_command

log = logging.getLogger(__name__)

# Torch's own count. It is not watched, since it would only repeat the alert on the whole process's peak.
ALLOCATED_MIB = PEAK_VRAM_MIB.replace(name="allocated_mib", watched=False)

_POLL_S = 0.005
# Both limits are generous, and not measured: they only keep a hung process from holding the host.
_IMPORT_LIMIT_S = 600
_KILL_LIMIT_S = 30
_SET_UP_ERRORS = ("BadInputError", "ImportError", "ModuleNotFoundError", "NoGpuError")


class ForkFacts(Facts):
    forked: bool | None = None  # false if each process had to do its own imports


class Workload:
    """The client of a fork server."""

    idle: MeasuredProcess  # a process that only starts the device

    def __init__(self, bench: Bench, server: Server, mailbox: Path) -> None:
        self._bench = bench
        self._server = server
        self._mailbox = mailbox
        self._device = "cpu" if bench.job.environment.backend == NO_GPU else "cuda"
        self._requests = 0
        self._fork = True

    def start(self, python: str) -> None:
        """Waits for the imports, then measures an idle process, which also shows whether forking works."""
        if not self._wait_for("ready", _IMPORT_LIMIT_S):
            cause = self._server.text().strip().rpartition("\n")[2] or "its imports did not finish"
            raise BadEnvironment(f"{python} cannot run torch jobs: {cause}")
        self.idle = self.call("describe", "idle process", _IMPORT_LIMIT_S)
        if not self.idle.ok:
            log.info("The device does not start after a fork, so each process will do its own imports")
            self._fork = False
            self.idle = self.call("describe", "idle process, without a fork", _IMPORT_LIMIT_S)
        if not self.idle.ok:
            raise JobFailed(self.idle.status, self.idle.reason)
        versions = self.idle.report["versions"]
        self._bench.add_to_fingerprint(toolchain=", ".join(f"{name} {v}" for name, v in versions.items()))
        self._bench.note(ForkFacts(forked=self._fork))

    def call(
        self, function: str, label: str, timeout_s: float | None = None, **arguments: object
    ) -> MeasuredProcess:
        """Runs one function of the workload in a fresh process."""
        self._requests += 1
        number, timeout_s = self._requests, timeout_s or self._bench.job.timeout_s
        request = {
            "call": function,
            "arguments": {"device": self._device, **arguments},
            "label": label,
            "timeout_s": timeout_s,
            "fork": self._fork,
        }
        with self._server.window(label) as window:
            write_atomically(self._mailbox / f"{number}.request", json.dumps(request))
            done = self._wait_for(f"{number}.done", timeout_s + _KILL_LIMIT_S)
            answer = self._read(f"{number}.answer")
            window.status, window.detail = self._ending(number, answer, timeout_s) if done else self._lost()
            report = answer.get("value") or {}
            window.peak_ram_mib = report.get("peak_ram_mib")
        if not done:
            raise JobFailed(window.status, f"{label}: {window.detail}")
        if window.status is not Status.OK:
            return MeasuredProcess(window.index, window.status, window.detail or window.status.value)
        telemetry = window.run.telemetry
        mib = report["peak_ram_mib"] if self._device == "cpu" else telemetry.peak_vram_mib
        return MeasuredProcess(
            window.index, Status.OK, telemetry.unknown.get("peak_vram_mib", ""), mib, report
        )

    def _wait_for(self, name: str, limit_s: float) -> bool:
        deadline = time.monotonic() + limit_s
        while not (self._mailbox / name).exists():
            if not self._server.alive() or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        return True

    def _read(self, name: str) -> Any:
        path = self._mailbox / name
        return json.loads(path.read_bytes()) if path.exists() else {}

    def _lost(self) -> tuple[Status, str]:
        if self._server.alive():
            return Status.DEVICE_LOST, STUCK
        return Status.CRASHED, "the process that forks the workload has ended"

    def _ending(self, number: int, answer: dict[str, Any], timeout_s: float) -> tuple[Status, str | None]:
        ending = self._read(f"{number}.done")
        if ending["timed_out"]:
            return Status.TIMEOUT, f"still running after {timeout_s:.4g} s"
        if "value" in answer:
            return Status.OK, None
        if answer.get("error") in _SET_UP_ERRORS:
            return Status.ENVIRONMENT_ERROR, answer["message"]
        text = f"{answer['error']}: {answer['message']}" if answer else ""
        return classify_command(text, ending["exit_code"] or 1)


@contextmanager
def forked(bench: Bench, script: Path, python: str | None = None) -> Iterator[Workload]:
    """Starts a fork server for a script in a suite's `workloads/` folder."""
    # A container need not see this installation, but it does see the scratch folder. The copies keep
    # their depth in the package, so that their relative imports work.
    mailbox = Path(tempfile.mkdtemp(dir=bench.scratch))
    copy = partial(shutil.copytree, ignore=shutil.ignore_patterns("__pycache__"))
    shared = copy(Path(__file__).with_name("workloads"), mailbox / "package/runner/workloads")
    copy(script.parent, mailbox / "package/suites/current/workloads")
    module = f"suites.current.workloads.{script.stem}"
    python = python or python_of(bench.job.environment)
    argv: list[str | Path] = [python, shared / "fork_server.py", mailbox, module]
    with bench.serve(argv, label=script.stem) as server:
        started = Workload(bench, server, mailbox)
        started.start(python)
        yield started


def runs_torch(environment: Environment, settings: SuiteSettings) -> bool:
    """Tells whether to plan torch work here: the environment sets `python`, or the settings name it in full.

    A pattern such as `*` is not enough, since it also matches llama.cpp's containers, which have no torch.
    """
    return environment.python is not None or environment.name in settings.environments
