"""Starts commands and lock holders for the tests, and looks at what became of them."""

import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

import psutil
import pytest

from gpubench_ops.host.family import all_pids, read_proc
from gpubench_ops.host.supervisor import Command, supervise
from gpubench_ops.records import Place

HOST = Place()
_HOLDER = """
import sys
from gpubench_ops.host.supervisor import Command, supervise
from gpubench_ops.records import Place
with supervise(Place.model_validate_json(sys.argv[1]), None, whole_host=False) as supervisor:
    supervisor.launcher.prepare()
    supervisor.run(Command(["sh", "-c", sys.argv[2]], "job", 300, sampled=False))
"""


def run(argv, *, place=HOST, gpu=None, timeout_s=120, check_in=lambda: None, **fields):
    with supervise(place, gpu, whole_host=False, check_in=check_in) as supervisor:
        supervisor.launcher.prepare()
        argv = ["sh", "-c", argv] if isinstance(argv, str) else argv
        return supervisor.run(Command(argv, "job", timeout_s, **fields))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return answer


class Sleep:
    """A `sleep` command that no other process on the machine runs."""

    def __init__(self):
        self._seconds = f"200.{uuid.uuid4().int % 10**9}"

    def __str__(self):
        return f"sleep {self._seconds}"

    def running(self):
        words = f"sleep\0{self._seconds}\0".encode()
        return [pid for pid in all_pids() if read_proc(pid, "cmdline") == words]


@contextmanager
def interrupted_at_the_start_of(sleep):
    """Ctrl-C comes when the command runs, but before its caller has been handed the process."""
    start = subprocess.Popen.__init__

    def interrupted(self, words, **options):
        start(self, words, **options)
        if str(sleep) in " ".join(map(str, words)):
            eventually(sleep.running)
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(subprocess.Popen, "__init__", interrupted)
        yield


@contextmanager
def killed_holder(script, sleep, place=HOST, *, with_watchdog=True):
    """Inside the block, a gpubench that ran `script` has been killed. If its watchdog has too, `sleep` runs on."""
    with subprocess.Popen([sys.executable, "-c", _HOLDER, place.model_dump_json(), script]) as holder:
        try:
            eventually(sleep.running)
            for child in psutil.Process(holder.pid).children():
                if with_watchdog and "gpubench-watchdog" in child.cmdline():
                    child.kill()
        finally:
            holder.kill()
    assert sleep.running() or not with_watchdog
    yield
