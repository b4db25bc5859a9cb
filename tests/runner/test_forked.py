import sys
from contextlib import contextmanager
from datetime import date

import pytest

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.family import read_proc
from gpubench_ops.host.supervisor import supervise
from gpubench_ops.records import Environment, Job, Model, Status
from gpubench_ops.runner import forked as module
from gpubench_ops.runner.bench import Bench

FAULTY = """
import os, signal, time
from pathlib import Path

imported_by = os.getpid()
calls = []

def describe(device):
    if Path(__file__).with_name("no-fork").exists() and os.getpid() != imported_by:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    calls.append(1)
    return {"versions": {}, "peak_ram_mib": 1, "calls": len(calls), "importer": imported_by}

def hang(device):
    time.sleep(60)

def litter(device):
    if not (child := os.fork()):
        time.sleep(60)
    return {"peak_ram_mib": 1, "child": child}

def crash(device):
    os.kill(os.getpid(), signal.SIGSEGV)

def exhaust(device):
    raise MemoryError

def end_server(device):
    os.kill(imported_by, signal.SIGKILL)
"""


@pytest.fixture
def faulty(tmp_path):
    scripts = tmp_path / "scripts"
    scripts.mkdir()
    (scripts / "faulty.py").write_text(FAULTY)
    environment = Environment(name="here", python=sys.executable)
    job = Job(
        suite="any",
        purpose="manual",
        night=date(2026, 1, 1),
        host="box",
        environment=environment,
        model=Model(name="m"),
    )

    @contextmanager
    def start():
        with (
            supervise(environment.place, None, whole_host=True) as supervisor,
            module.forked(Bench(job, supervisor, tmp_path, tmp_path), scripts / "faulty.py") as workload,
        ):
            yield workload

    return start


def test_each_call_gets_a_fresh_process_whatever_became_of_the_last(faulty):
    with faulty() as workload:
        assert workload.call("hang", "hang", 0.2).status is Status.TIMEOUT
        assert workload.call("crash", "crash").reason == "killed by SIGSEGV"
        assert workload.call("exhaust", "exhaust").status is Status.OUT_OF_MEMORY
        report = workload.call("describe", "again").report
    assert (report["calls"], report["importer"]) == (1, workload.idle.report["importer"])


def test_a_library_that_cannot_be_forked_costs_only_time(faulty, tmp_path):
    (tmp_path / "scripts" / "no-fork").touch()
    with faulty() as workload:
        again = workload.call("describe", "again")
    assert again.report["importer"] != workload.idle.report["importer"]


def test_a_calls_own_children_end_with_it(faulty):
    with faulty() as workload:
        child = workload.call("litter", "litter").report["child"]
        workload.call("describe", "next")
        assert not read_proc(child, "cmdline")


def test_losing_the_server_ends_the_job(faulty):
    with faulty() as workload, pytest.raises(JobFailed, match="has ended"):
        workload.call("end_server", "fatal")


def test_a_run_has_its_own_host_memory_and_never_the_servers(faulty):
    with faulty() as workload:
        workload.call("crash", "crash")
    _, idle, crashed = (run.telemetry for run in workload._bench.runs)
    assert (idle.peak_ram_mib, crashed.peak_ram_mib) == (1, None)
    assert "peak_ram_mib" in crashed.unknown
