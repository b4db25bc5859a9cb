import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from gpubench_ops.errors import JobFailed, ProcessesWillNotEnd
from gpubench_ops.filelock import lock, try_lock
from gpubench_ops.host import family, locks
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.records import Place, Status
from tests.host.watching import HOST, Sleep, eventually, killed_holder, run

GPU, OTHER_GPU = "0000:c1:00.0", "0000:01:00.0"
HOLD = """
import sys
from gpubench_ops.host.locks import hold
from gpubench_ops.records import Place
with hold(sys.argv[2:], whole_host=sys.argv[1] == "True", place=Place()):
    print("held", flush=True)
    sys.stdin.read()
"""


class WouldWait(Exception):
    pass


def give_up():
    raise WouldWait


def is_free(*devices, whole_host=False):
    try:
        with locks.hold(devices, whole_host=whole_host, place=HOST, waiting=give_up):
            return True
    except WouldWait:
        return False


@contextmanager
def held_by_another_process(*devices, whole_host=False):
    command = [sys.executable, "-c", HOLD, str(whole_host), *devices]
    variables = {**os.environ, "GPUBENCH_HOME": "/another/users/state"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as holder:
        assert holder.stdout.readline() == b"held\n"
        yield


def test_a_gpu_has_one_job_and_other_gpus_are_free():
    with held_by_another_process(GPU):
        assert not is_free(GPU)
        assert not is_free(OTHER_GPU, GPU)
        assert not is_free(whole_host=True)
        assert is_free(OTHER_GPU)
    assert is_free(GPU, whole_host=True)
    assert not list(locks.lock_folder().glob("GPUBENCH_RUN_*"))


def test_the_whole_host_keeps_every_gpu_job_out():
    with held_by_another_process(whole_host=True):
        assert not is_free(GPU)
        assert not is_free()


@pytest.mark.parametrize(
    "wanted", [{"devices": [], "whole_host": True}, {"devices": [GPU], "whole_host": False}]
)
def test_a_stream_of_jobs_does_not_starve_the_next_in_line(wanted):
    done, jobs = threading.Event(), []

    def stream(device):
        while not done.is_set() and len(jobs) < 100:
            with locks.hold([device], whole_host=False, place=HOST):
                jobs.append(device)
                time.sleep(0.2)

    streams = [threading.Thread(target=stream, args=[device]) for device in (GPU, OTHER_GPU)]
    for thread in streams:
        thread.start()
    eventually(lambda: len(set(jobs)) == 2)
    before = jobs.count(GPU)
    with locks.hold(**wanted, place=HOST):
        overtaking = jobs.count(GPU) - before
        done.set()
    for thread in streams:
        thread.join()
    assert overtaking <= 2


def test_waiting_for_a_lock_can_be_cancelled():
    with locks.hold([], whole_host=True, place=HOST):
        try:
            with pytest.raises(JobFailed) as raised:
                run("true", check_in=cancelled.set)
        finally:
            cancelled.clear()
    assert raised.value.status is Status.CANCELLED


def test_gpubench_inside_a_job_does_not_wait_for_that_job():
    finished = run([sys.executable, "-c", HOLD, "True"])
    assert "runs inside a gpubench job" in finished.reason


@pytest.mark.parametrize("script", ["trap '' TERM; {}", "(env -i setsid {} &); sleep 200"])
def test_a_new_holder_ends_what_a_killed_one_left(script):
    sleep = Sleep()
    with killed_holder(script.format(sleep), sleep), locks.hold([GPU], whole_host=False, place=HOST):
        assert not sleep.running()
    assert not list(locks.lock_folder().glob("GPUBENCH_RUN_*"))


def test_a_killed_holders_processes_end_with_no_next_job():
    sleep = Sleep()
    with killed_holder(f"trap '' TERM; (env -i setsid {sleep} &); {sleep}", sleep, with_watchdog=False):
        eventually(lambda: not sleep.running() and not list(locks.lock_folder().glob("GPUBENCH_RUN_*")))


def test_a_new_holder_spares_a_living_ones_processes():
    sleep, survivors = Sleep(), []

    def take_another_gpu():
        if sleep.running() and is_free(OTHER_GPU):
            survivors.extend(sleep.running())
            raise JobFailed(Status.DEFERRED, "seen enough")

    assert run(str(sleep), check_in=take_another_gpu).reason == "seen enough"
    assert survivors


def test_a_leftover_that_will_not_die_keeps_the_host_from_being_used(monkeypatch):
    sleep = Sleep()
    with killed_holder(str(sleep), sleep):
        with monkeypatch.context() as stuck:
            stuck.setattr(family.os, "kill", lambda pid, number: None)
            stuck.setattr(family, "_GRACE_S", 0)
            stuck.setattr(family, "_KILL_WAIT_S", 0)
            with pytest.raises(ProcessesWillNotEnd, match=f"will not end: .*{sleep.running()[0]}"):
                is_free(whole_host=True)
        assert is_free(whole_host=True)
        assert not sleep.running()


def test_other_users_can_take_the_locks_and_read_no_secret():
    place = Place(
        kind="podman", container="c", options=("--env", "TOKEN=hunter2"), variables={"A": "hunter2"}
    )
    before = os.umask(0o077)
    try:
        with locks.hold([GPU], whole_host=False, place=place):
            files = list(locks.lock_folder().iterdir())
            public = {path: path.read_text() for path in files if path.stat().st_mode & 0o004}
    finally:
        os.umask(before)
    assert locks.lock_folder().stat().st_mode & 0o7777 == 0o1777
    assert [path.suffix for path in files if path not in public] == [".place"]
    assert "hunter2" not in "".join(public.values())


def test_shared_locks_go_together_and_keep_out_an_exclusive_one(tmp_path):
    path = tmp_path / "a.lock"
    with lock(path, shared=True), try_lock(path, shared=True) as shared, try_lock(path) as exclusive:
        assert (shared, exclusive) == (True, False)
