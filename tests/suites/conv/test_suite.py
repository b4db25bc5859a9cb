"""Capture from MIOpen, with made-up GPUs and a fake ROCm Python, and what follows a night's result."""

import json
import sys
from datetime import date
from pathlib import Path

import psutil
import pytest
from sqlalchemy import select

from gpubench_ops.host import gpus
from gpubench_ops.night.running import fails_the_run, final_results
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Environment, Job, Place, Purpose, Status
from gpubench_ops.runner.measuring import measure
from gpubench_ops.suites.conv.dataset import read_dataset
from gpubench_ops.suites.conv.storing import store
from gpubench_ops.suites.conv.suite import SUITE, ConvSettings, collection_in
from gpubench_ops.suites.conv.tables import ConvVersionRow
from gpubench_ops.warehouse.results import read_results
from tests.llama_jobs import IdleGpu

pytestmark = pytest.mark.jobs


def made_up_gpu(number):
    gpu = IdleGpu("made up", address=f"0000:0{number}:00.0")
    gpu.selecting_variables = lambda: {"ROCR_VISIBLE_DEVICES": str(number)}
    return gpu


@pytest.fixture
def capture(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "SOURCES", [lambda: [made_up_gpu(number) for number in range(3)]])
    fake = tmp_path / "python"
    fake.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('faulty_python.py').read_text()}")
    fake.chmod(0o755)

    def run(names, python=fake, timeout_s=60, purpose=Purpose.NIGHTLY, **settings):
        rows = [f"{name},net,{batch},8,8" for batch, name in enumerate(names.split(), 1)]
        (tmp_path / "c.csv").write_text("\n".join(["config_name,model,batch_size,height,width", *rows]))
        settings = ConvSettings(model_configs=(tmp_path / "c.csv",), miopen=True, **settings)
        place = Place(variables={"SEEN": str(tmp_path)})
        environment = Environment(name="rocm", backend="hip", python=str(python), place=place)
        (case,) = SUITE.plan(settings, environment, [])
        where = {"night": date(2026, 1, 1), "host": "box", "environment": environment, "model": case.model}
        how = {"points": case.points, "settings": settings.model_dump(mode="json"), "timeout_s": timeout_s}
        result = measure(Job(suite="conv", purpose=purpose, **where, **how), spool_folder())
        return result, collection_in(spool_folder() / result.id)

    return run


def stored(warehouse):
    with warehouse.reading() as session:
        versions = session.scalars(select(ConvVersionRow).order_by(ConvVersionRow.created_at)).all()
        return read_results(session), versions


def test_jobs_go_round_the_chosen_gpus_under_their_locks(capture, tmp_path):
    result, collection = capture("a b c d e f", gpus=("2", "00:00.0"), jobs=3)
    assert (result.status, result.measurements[0].value) == (Status.OK, 6)
    assert sorted(shape.batch for shape in collection.shapes) == [1, 2, 3, 4, 5, 6]
    seen = [json.loads((tmp_path / name).read_text()) for name in "abcdef"]
    assert [one["gpu"] for one in seen] == ["2", "0", "2"] * 2
    assert len({one["pid"] for one in seen}) == 3
    assert all(one["locks"] == ["gpu-0000-00-00.0", "gpu-0000-02-00.0"] for one in seen)


def test_faults_cost_only_their_own_configuration(capture, tmp_path):
    result, collection = capture("a crash torn hang silent b", jobs=1, timeout_s=2)
    errors = {source.name: source.error for source in collection.sources if source.error}
    assert list(errors) == ["crash", "hang", "silent"]
    assert "Memory access fault" in errors["crash"] and "no progress" in errors["hang"]
    assert sorted(shape.batch for shape in collection.shapes) == [1, 3, 6]
    assert collection.sources[2].left_out == ("torn:2: -c has no value",)
    assert result.status.is_failure and "3 of 6 configurations failed" in result.detail
    assert result.runs[1].status is Status.TIMEOUT
    assert not psutil.pid_exists(json.loads((tmp_path / "hang").read_text())["pid"])


def test_a_job_whose_processes_keep_dying_gives_up(capture):
    result, collection = capture("crash1 crash2 crash3 crash4", jobs=1)
    assert len(result.runs) == 3
    assert collection.sources[3].error.startswith("not run")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"python": "no-such-python"}, "no-such-python"), ({"gpus": ("7",)}, "GPU 7 is not there")],
)
def test_a_broken_environment_gives_no_candidate(capture, settings, cause):
    result, collection = capture("a", **settings)
    assert (result.status, collection) == (Status.ENVIRONMENT_ERROR, None)
    assert cause in result.detail


def test_the_real_workload_refuses_to_capture_without_rocm(capture):
    if pytest.importorskip("torch").version.hip:
        pytest.skip("this torch has ROCm")
    result, _ = capture("a", python=sys.executable)
    assert result.status is Status.ENVIRONMENT_ERROR and "no ROCm GPU" in result.detail


def test_bad_nights_are_flagged_once_and_leave_the_last_good_dataset(capture, warehouse, home):
    out = home / "datasets/box/rocm/own-miopen"
    for names, rows in (("a b c", 3), ("a", 3), ("a b c d crash", 3), ("a b c d", 4)):
        capture(names)
        load_spool(warehouse)
        assert len(read_dataset(out)) == rows
    results, versions = stored(warehouse)
    assert [(v.published, v.added, v.torch) for v in versions] == [
        (True, 3, "0+rocm"),
        (False, 0, "0+rocm"),
        (False, 1, "0+rocm"),
        (True, 1, "0+rocm"),
    ]
    shrunk, crashed = (one.result for one in results if one.result.status.is_failure)
    assert "from 3 to 1 rows" in shrunk.detail and "Memory access fault" in crashed.detail
    assert results[-1].result.job.case == shrunk.job.case
    nights = final_results([one.result for one in results])
    assert [fails_the_run(result) for result in nights] == [False, True, True, False]


def test_the_step_is_safe_to_repeat(capture, warehouse, home):
    result, _ = capture("a")
    load_spool(warehouse)
    store(warehouse, stored(warehouse)[0][0], home / "results" / result.id)
    assert [len(rows) for rows in stored(warehouse)] == [2, 1]


def test_a_folder_that_cannot_be_written_is_a_failed_result(capture, warehouse, tmp_path):
    capture("a", out=tmp_path / "c.csv" / "out")
    load_spool(warehouse)
    results, versions = stored(warehouse)
    assert results[-1].result.status.is_failure and "cannot publish here" in results[-1].result.detail
    assert versions == []


def test_a_backfill_publishes_nothing(capture, warehouse, home):
    capture("a", purpose=Purpose.BACKFILL)
    load_spool(warehouse)
    assert not (home / "datasets").exists()


@pytest.mark.parametrize(
    ("environment", "settings", "planned"),
    [
        ({}, {}, True),
        ({"variant": "fast"}, {}, False),
        ({}, {"miopen": True}, False),
        ({"place": Place(kind="toolbox", container="c")}, {}, False),
        ({"place": Place(kind="toolbox", container="c"), "python": "python3"}, {}, True),
        ({"place": Place(kind="toolbox", container="c")}, {"environments": ["e"]}, True),
    ],
)
def test_where_it_is_planned(environment, settings, planned):
    cases = SUITE.plan(ConvSettings(**settings), Environment(name="e", **environment), [])
    assert [case.model.name for case in cases] == ["full"] * planned
