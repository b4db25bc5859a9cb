import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.errors import JobFailed
from gpubench_ops.host import family
from gpubench_ops.host.capped_log import LOG_LIMIT_BYTES, CappedLog
from gpubench_ops.host.limit_tag import tagging
from gpubench_ops.host.supervisor import Command, cancelled, supervise
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.records import Place, Status
from tests.host.watching import HOST, Sleep, eventually, interrupted_at_the_start_of, run
from tests.needs import missing

TREES = {
    "ignores SIGTERM": "trap '' TERM; {sleep} & wait",
    "daemonises": "(setsid {sleep} >/dev/null 2>&1 &); sleep 200",
    "clears its environment": "exec env -i sh -c '({sleep} &); sleep 200'",
    "does all three": "trap '' TERM; (env -i setsid {sleep} >/dev/null 2>&1 &); sleep 200",
    "starts anew when ended": "trap '{sleep} &' TERM; {sleep} & while :; do sleep 0.05; done",
    "is stopped": "{sleep} & sleep 0.2; kill -STOP $! $$",
}


@pytest.fixture(autouse=True)
def _short_grace_and_no_cancellation_left(monkeypatch):
    monkeypatch.setattr(family, "_GRACE_S", 0.3)
    yield
    cancelled.clear()


def once_running(sleep, action):
    """A `check_in` that acts as soon as the sleep is there."""
    return lambda: action() if sleep.running() else None


def test_stdin_is_closed_even_if_ours_is_open():
    reading, writing = os.pipe()
    ours = os.dup(0)
    os.dup2(reading, 0)
    try:
        finished = run("cat; echo done", timeout_s=20)
    finally:
        os.dup2(ours, 0)
        for descriptor in (reading, writing, ours):
            os.close(descriptor)
    assert (finished.ok, finished.stdout) == (True, "done\n")


def test_streams_exit_code_and_log(tmp_path):
    finished = run("echo out; sleep 0.1; printf 'bad \\377 byte' >&2; exit 3", log_path=tmp_path / "job.log")
    assert (finished.run.status, finished.run.exit_code) == (Status.CRASHED, 3)
    assert finished.reason == "exit code 3: bad \ufffd byte"
    assert finished.stdout == "out\n"
    assert (tmp_path / finished.run.log).read_bytes() == b"out\nbad \xff byte"
    assert finished.run.wall_s >= 0.1


def test_a_missing_program_is_the_environments_fault():
    assert run(["no-such-program"]).run.status is Status.ENVIRONMENT_ERROR
    with pytest.raises(JobFailed, match="no-such-launcher: No such file"):
        run("true", place=Place(kind="prefix", prefix=("no-such-launcher",)))


def test_a_program_named_like_a_variable_runs(tmp_path):
    (tmp_path / "ub=512").symlink_to("/bin/echo")
    assert run([tmp_path / "ub=512", "ran"]).stdout == "ran\n"


def test_airflows_secrets_do_not_reach_the_job(monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "hunter2")
    monkeypatch.setenv("HSA_ENABLE_SDMA", "0")
    text = run(["env"]).stdout
    assert "hunter2" not in text
    assert "HSA_ENABLE_SDMA=0" in text


def test_a_chat_program_that_prompts_for_ever_is_ended_and_the_next_job_runs(tmp_path):
    finished = run("echo banner; yes '> '", timeout_s=1.5, log_path=tmp_path / "job.log")
    log = (tmp_path / "job.log").read_text()
    assert finished.run.status is Status.TIMEOUT
    assert log == finished.text
    assert log.startswith("banner\n> ")
    assert "gpubench left out" in log
    assert len(log) < LOG_LIMIT_BYTES + 100
    assert run("true").ok


@given(st.lists(st.text("ab", max_size=30)), st.integers(1, 20))
def test_a_capped_log_keeps_both_ends(chunks, half):
    log, whole = CappedLog(limit=2 * half), "".join(chunks)
    for chunk in chunks:
        log.write(chunk.encode())
    note = f"\n[gpubench left out {len(whole) - 2 * half} bytes here]\n"
    assert log.text() == (whole if len(whole) <= 2 * half else whole[:half] + note + whole[-half:])


@pytest.mark.parametrize("tree", TREES)
def test_a_timeout_ends_the_whole_tree(tree):
    if tree == "does all three" and not tagging(f"GPUBENCH_RUN_{'0' * 32}_0_"):
        missing("prlimit")
    sleep, seen = Sleep(), []
    script = TREES[tree].format(sleep=sleep)
    finished = run(script, timeout_s=1.3, check_in=lambda: seen.extend(sleep.running()))
    assert finished.run.status is Status.TIMEOUT
    assert seen
    assert not sleep.running()


def test_a_clean_exit_leaves_no_daemon_and_spares_a_stranger():
    daemon, stranger, started = Sleep(), Sleep(), []

    def start_stranger(chunk):
        eventually(daemon.running)
        started.append(subprocess.Popen(str(stranger).split()))

    assert run(f"(setsid {daemon} &); echo; sleep 1", on_output=start_stranger).ok
    with started[0]:
        survived = started[0].poll() is None
        started[0].kill()
    assert survived
    assert not daemon.running()


def test_a_job_may_clean_up_on_sigterm(monkeypatch):
    monkeypatch.setattr(family, "_GRACE_S", 30)
    finished = run("trap 'echo flushed; exit' TERM; sleep 200 & wait", stop_after_s=0.5)
    assert (finished.ok, finished.stdout) == (True, "flushed\n")


def test_a_shell_gets_sigterm_before_the_child_that_it_waits_for(monkeypatch):
    class Wrapped(int):  # once pids have wrapped around, a child's is the lower one
        def __lt__(self, other):
            return int(self) > int(other)

    class ChildFirst(set):
        def __iter__(self):
            return iter(sorted(map(Wrapped, super().__iter__())))

    members, kill = family.Family.members, os.kill
    monkeypatch.setattr(family.Family, "members", lambda self: ChildFirst(members(self)))
    monkeypatch.setattr(os, "kill", lambda pid, number: kill(pid, number) or time.sleep(0.2))
    test_a_job_may_clean_up_on_sigterm(monkeypatch)


def test_what_it_printed_before_it_hung_is_the_status():
    finished = run("echo vk::DeviceLostError; sleep 200", timeout_s=0.5, judge=classify)
    assert finished.run.status is Status.DEVICE_LOST


def test_an_exception_from_a_signal_handler_ends_the_tree_and_the_threads():
    class TaskTimeout(BaseException):
        pass

    def handler(number, frame):
        raise TaskTimeout

    sleep, threads = Sleep(), set(threading.enumerate())
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TaskTimeout):
            run(
                f"trap '' TERM; {sleep}",
                check_in=once_running(sleep, lambda: signal.raise_signal(signal.SIGUSR1)),
            )
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not sleep.running()
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert run("true").ok


@pytest.mark.parametrize("way", ["run", "run_leaving_daemons"])
def test_an_interrupt_while_a_command_starts_ends_it(way, tmp_path):
    sleep = Sleep()
    command = Command(["sh", "-c", f"trap '' TERM; {sleep}"], "job", log_path=tmp_path / "log")
    with supervise(HOST, None, whole_host=False) as supervisor, interrupted_at_the_start_of(sleep):
        getattr(supervisor, way)(command)
    assert not sleep.running()


def test_cancelling_ends_the_run():
    sleep = Sleep()
    finished = run(f"trap '' TERM; {sleep}", check_in=once_running(sleep, cancelled.set))
    assert not sleep.running()
    with pytest.raises(JobFailed) as raised:
        finished.raise_if_interrupted()
    assert raised.value.status is Status.CANCELLED


def test_a_check_in_may_defer_the_run():
    def wanted_back():
        raise JobFailed(Status.DEFERRED, "the host is paused")

    finished = run("sleep 200", check_in=wanted_back)
    assert (finished.run.status, finished.reason) == (Status.DEFERRED, "the host is paused")


@pytest.mark.parametrize("start", [[], ["env", "-i"]])
def test_peak_ram_is_the_jobs_and_not_ours(start):
    ours = b"x" * 300 * 2**20
    script = "import time; data = b'x' * 100 * 2**20; del data; time.sleep(0.5)"
    seen = run([*start, sys.executable, "-S", "-c", script]).run.telemetry
    assert 100 < seen.peak_ram_mib < 130 < len(ours) / 2**20
    assert seen.peak_vram_mib is None
    assert seen.unknown["peak_vram_mib"]


def users_command(script, tmp_path, timeout_s):
    with supervise(HOST, None, whole_host=True) as supervisor:
        command = Command(["sh", "-c", script], "after", timeout_s, log_path=tmp_path / "after.log")
        return supervisor.run_leaving_daemons(command)


def test_a_server_that_a_users_command_starts_outlives_the_next_job(tmp_path):
    server = Sleep()
    assert users_command(f"{server} & echo started", tmp_path, 60).text == "started\n"
    (pid,) = eventually(server.running)
    run("true")
    assert server.running() == [pid]
    os.kill(pid, signal.SIGKILL)


def test_a_users_command_has_a_timeout_and_a_capped_log_too(tmp_path):
    sleep = Sleep()
    finished = users_command(f"setsid {sleep} & echo first; head -c 9000000 /dev/zero; wait", tmp_path, 1)
    assert finished.run.status is Status.TIMEOUT
    assert finished.text.startswith("first\n")
    assert (tmp_path / "after.log").stat().st_size <= LOG_LIMIT_BYTES
    assert not sleep.running()
