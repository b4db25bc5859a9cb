import json
import re
import signal
import subprocess
import sys
import time

import pytest

from gpubench_ops.records import Result, Status
from gpubench_ops.runner.attempt import attempt, close_if_abandoned
from gpubench_ops.runner.measuring import measure
from tests import fake_llama, made
from tests.llama_jobs import job_for

MODULE = ["-m", "gpubench_ops.runner.measuring"]


@pytest.fixture
def job_file(gdn_model, tmp_path):
    def write(**settings):
        programs = fake_llama.install(tmp_path / "bin", devices="", calls=tmp_path / "calls", **settings)
        (tmp_path / "job.json").write_text(
            job_for("load_time", programs, gdn_model, states=["warm"]).model_dump_json()
        )
        return tmp_path / "job.json"

    return write


def stored_in(folder):
    (path,) = folder.glob("*/result.json")
    return Result.model_validate_json(path.read_bytes())


def test_measuring_needs_no_database_airflow_torch_or_great_expectations(job_file, tmp_path):
    command = [sys.executable, "-X", "importtime", *MODULE, job_file(), tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)\S*$", done.stderr, re.MULTILINE))
    assert "pydantic" in imported
    assert not imported & {"sqlalchemy", "alembic", "airflow", "torch", "great_expectations", "pandas"}
    assert json.loads(done.stdout)["id"] == stored_in(tmp_path / "out").id


def test_a_file_that_is_no_job_is_bad_usage(tmp_path):
    (tmp_path / "job.json").write_text("{}")
    done = subprocess.run(
        [sys.executable, *MODULE, tmp_path / "job.json", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "job.json is no job: purpose" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_still_gets_its_result_and_log(number, job_file, tmp_path):
    job = job_file(fault="hang", fault_calls="1")
    with subprocess.Popen(
        [sys.executable, *MODULE, job, tmp_path / "out"], stdout=subprocess.DEVNULL
    ) as process:
        while not (tmp_path / "calls").exists():
            assert process.poll() is None
            time.sleep(0.05)
        (folder,) = (tmp_path / "out").iterdir()
        assert not close_if_abandoned(folder)
        process.send_signal(number)
    assert close_if_abandoned(folder)
    result = stored_in(tmp_path / "out")
    assert {result.status, *(m.status for m in result.measurements)} == {Status.CANCELLED}
    assert (folder / result.runs[0].log).exists()
    assert measure(result.job, tmp_path / "next").status is Status.OK  # and it ends what was left running


def test_a_fault_in_a_suite_is_a_result(tmp_path):
    with attempt(made.job(), tmp_path):
        raise KeyError("x")
    assert "a fault in gpubench itself: KeyError" in stored_in(tmp_path).measurements[0].reason


def test_a_job_from_another_version_is_refused(tmp_path):
    result = measure(made.job(suite_version=99), tmp_path)
    assert result.status is Status.ENVIRONMENT_ERROR
    assert "no version 99" in result.detail


def test_a_folder_without_llama_cpp_is_named(gdn_model, tmp_path):
    result = measure(job_for("gdn", tmp_path / "nowhere", gdn_model), tmp_path)
    assert (result.status, result.detail) == (
        Status.ENVIRONMENT_ERROR,
        f"no llama-bench in {tmp_path / 'nowhere'}",
    )


def test_secret_variables_are_not_stored(gdn_model, tmp_path):
    programs = fake_llama.install(tmp_path / "bin", devices="")
    job = job_for("load_time", programs, gdn_model, variables={"HF_TOKEN": "hunter2"}, states=["warm"])
    assert measure(job, tmp_path / "out").status is Status.OK
    assert not [path for path in (tmp_path / "out").glob("*/*") if "hunter2" in path.read_text()]
