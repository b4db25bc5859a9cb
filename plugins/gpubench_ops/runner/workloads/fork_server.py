"""Imports a workload once, before CUDA starts, then forks a fresh process for each request.

    python fork_server.py FOLDER WORKLOAD [NUMBER]

FOLDER is the mailbox. The server writes `ready`, then takes `1.request`, `2.request`... in turn. The child
writes `N.answer` and `N.log`; once it is gone, and its memory with it, the server writes `N.done`.
With NUMBER, this process answers that one request itself.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

POLL_S = 0.005
PACKAGE = "gpubench_workloads"
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def load(workload: str) -> ModuleType:
    """Imports a workload under a package name of our own, so that it cannot shadow a user's `tft.py`."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.machinery.ModuleSpec(PACKAGE, None)
    spec.submodule_search_locations = [str(here.parents[1])]
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{PACKAGE}.{workload}")


def post(path: Path, message: dict[str, Any]) -> None:
    draft = path.with_name(path.name + ".draft")
    draft.write_text(json.dumps(message))
    draft.replace(path)


def answer(workload: ModuleType, folder: Path, number: int) -> int:
    request = json.loads((folder / f"{number}.request").read_text())
    try:
        reply, exit_code = {"value": getattr(workload, request["call"])(**request["arguments"])}, 0
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        reply, exit_code = {"error": type(error).__name__, "message": str(error)}, 1
    post(folder / f"{number}.answer", reply)
    return exit_code


def become_child(name: str, workload: ModuleType, folder: Path, number: int, fork: bool) -> None:
    exit_code = 1
    try:
        os.setpgid(0, 0)
        log = os.open(folder / f"{number}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if not fork:
            os.execv(sys.executable, [sys.executable, __file__, str(folder), name, str(number)])
        exit_code = answer(workload, folder, number)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(exit_code)


def wait_for(pid: int, timeout_s: float) -> dict[str, Any]:
    deadline = time.monotonic() + timeout_s
    timed_out = False
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)  # Its own children must not count towards the next request.
            return {"exit_code": os.waitstatus_to_exitcode(status), "timed_out": timed_out}
        if not timed_out and time.monotonic() > deadline:
            timed_out = True
            os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_S)


def serve(name: str, workload: ModuleType, folder: Path) -> None:
    post(folder / "ready", {})
    number = 1
    while folder.is_dir():
        path = folder / f"{number}.request"
        if not path.exists():
            time.sleep(POLL_S)
            continue
        request = json.loads(path.read_text())
        sys.stdout.flush()
        pid = os.fork()
        if pid == 0:
            become_child(name, workload, folder, number, request["fork"])
        ending = wait_for(pid, request["timeout_s"])
        with contextlib.suppress(OSError), (folder / f"{number}.log").open(errors="replace") as log:
            print(f"--- {request['label']}: {ending}\n{log.read(100_000)}", flush=True)
        post(folder / f"{number}.done", ending)
        number += 1


def main(arguments: list[str]) -> int:
    # Without this, a library that asks whether there is a GPU starts CUDA, which no fork survives.
    os.environ[NVML_CHECK] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    folder, name = Path(arguments[0]), arguments[1]
    workload = load(name)
    del os.environ[NVML_CHECK]
    if arguments[2:]:
        return answer(workload, folder, int(arguments[2]))
    serve(name, workload, folder)
    return 0


if __name__ == "__main__":
    status = main(sys.argv[1:])
    sys.stdout.flush()
    os._exit(status)  # Unloading torch takes seconds.
