import sys
from datetime import date

import pyarrow
import pyarrow.parquet
import pytest
from pydantic import ValidationError

from gpubench_ops.records import Environment, Job, Status
from gpubench_ops.runner.measuring import measure
from gpubench_ops.runner.user_commands import argv_of, classify_command
from gpubench_ops.suites.vram_sweep.runs import mamba2_size
from gpubench_ops.suites.vram_sweep.suite import SUITE, VramSweepSettings

pytestmark = pytest.mark.jobs

HERE = Environment(name="here", python=sys.executable)
TRAINER = """
import sys, time
batch = int(sys.argv[1])
open("ready").close()
if batch == 45:
    print("torch.OutOfMemoryError: CUDA out of memory. Skipping this batch")
    sys.exit(0)
held = b"x" * ((batch + 15 * (batch > 100)) * 2**20)
time.sleep(60 if batch == 40 else float(sys.argv[2]))
"""


def swept(tmp_path, workload, environment=HERE, only=lambda point: True, **settings):
    settings = VramSweepSettings(workloads={"mine": workload}, **settings)
    (case,) = SUITE.plan(settings, environment, [])
    job = Job(
        suite=SUITE.name,
        purpose="manual",
        night=date(2026, 1, 1),
        host="box",
        environment=environment,
        model=case.model,
        points=list(filter(only, case.points)),
        settings=settings.model_dump(mode="json"),
        timeout_s=settings.timeout_s,
    )
    return measure(job, tmp_path / "results")


def of(result, test):
    return [measurement for measurement in result.measurements if measurement.test == test]


def trainer(tmp_path, seconds, **more):
    (tmp_path / "train.py").write_text(TRAINER)
    command = [sys.executable, "train.py", "{batch_size}", str(seconds)]
    return {"command": command, "folder": tmp_path, "setup": "touch ready", **more}


def test_a_command_is_swept_and_each_way_of_failing_is_told_apart(tmp_path):
    result = swept(tmp_path, trainer(tmp_path, 0.3, batch_sizes=[10, 30, 40, 45, 50]), timeout_s=3)
    small, large, hung, out_of_memory, larger = of(result, "sweep")
    assert large.metric == "peak_ram_mib"
    assert large.value - small.value == pytest.approx(20, abs=1)
    assert (out_of_memory.status, out_of_memory.value) == (Status.OUT_OF_MEMORY, None)
    assert not out_of_memory.is_failure and "not run" in larger.reason
    assert hung.status is result.status is Status.TIMEOUT


def test_stopping_a_command_after_its_observation_time_is_a_success(tmp_path):
    result = swept(tmp_path, trainer(tmp_path, 60, batch_sizes=[10, 20, 30], observe_s=1))
    assert result.status is Status.OK
    assert all(measurement.value > 10 for measurement in of(result, "sweep"))


def test_the_advised_batch_is_run_and_lowered_until_it_fits(tmp_path):
    workload = trainer(tmp_path, 0.2, batch_sizes=[5, 10, 20, 30, 60, 80], declared_mib={60: 30, 80: 500})
    result = swept(tmp_path, workload, budgets_mib=[1, 140])
    assert result.status is Status.OK
    assert of(result, "formula")[1].value == pytest.approx(1, abs=0.02)
    too_small, roomy = of(result, "budget")
    assert (too_small.value, "over_budget" in too_small.marks) == (0, True)
    assert roomy.marks == ("extrapolated", "budget_configured")
    first_try, second_try = result.facts["assessment"]["recommendations"][1]["checks"]
    assert first_try["mib"] > 140 >= second_try["mib"] == of(result, "verification")[1].value
    assert second_try["batch_size"] == roomy.value
    assert ["over_budget" in declared.marks for declared in of(result, "declared")] == [True, False]


def test_the_default_budget_never_fills_the_hosts_memory(tmp_path):
    result = swept(tmp_path, trainer(tmp_path, 0.2, batch_sizes=[10, 20, 30, 60]))
    assert of(result, "budget")[0].marks == ("extrapolated", "unverified")
    assert [run.label for run in result.runs][-1] == "batch 60"


@pytest.mark.parametrize(
    ("only", "batches"),
    [(lambda point: point.params.get("batch_size") == 20, 1), (lambda point: point.unit == "MiB/sample", 4)],
)
def test_a_confirmation_runs_what_its_one_point_needs(tmp_path, only, batches):
    result = swept(
        tmp_path, trainer(tmp_path, 0.2, batch_sizes=[10, 20, 30, 60]), only=only, budgets_mib=[55]
    )
    assert (result.status, len(result.measurements), len(result.runs)) == (Status.OK, 1, 1 + batches)


def test_a_command_that_ignores_its_batch_size_gets_a_refusal(tmp_path):
    result = swept(tmp_path, {"command": "sleep 0.2 # {batch_size}", "batch_sizes": [1, 2, 3]})
    assert result.status is Status.NO_RESULT
    assert "flat" in result.detail


def test_memory_that_cannot_be_read_is_unknown_and_no_failure(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubench_ops.host.gpus.SOURCES", [])
    blind = Environment(name="blind", backend="cuda")
    result = swept(tmp_path, {"command": "echo {batch_size}", "batch_sizes": [1, 2, 3]}, blind)
    assert result.status is Status.OK
    assert all(one.value is None and one.reason for one in result.measurements)


def test_a_sweep_in_which_nothing_fits_has_failed(tmp_path):
    workload = {"command": "echo 'CUDA out of memory' at {batch_size}; exit 1", "batch_sizes": [1, 2, 3]}
    assert swept(tmp_path, workload).status is Status.OUT_OF_MEMORY


def test_a_failed_set_up_ends_the_job(tmp_path):
    result = swept(tmp_path, {"command": "echo {batch_size}", "setup": "echo no data; exit 3"})
    assert result.status is Status.ENVIRONMENT_ERROR
    assert "no data" in result.detail
    assert len(result.runs) == 1


def test_mamba2_trains_on_the_numeric_columns_of_a_parquet_file(tmp_path):
    pytest.importorskip("transformers")
    columns = {"name": ["a"] * 60, "price": [None, *map(float, range(59))], "constant": [7] * 60}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "prices.parquet")
    result = swept(tmp_path, {"data": tmp_path / "prices.parquet", "batch_sizes": [8, 108, 208]})
    assert result.status is Status.OK, result.detail
    first, second, third = (measurement.value for measurement in of(result, "sweep"))
    assert third - second == pytest.approx(second - first, rel=0.3)
    assert third > first + 20
    assert result.facts["forked"]
    assert "transformers" in result.fingerprint.toolchain


@pytest.mark.parametrize(
    ("columns", "cause"),
    [({"name": ["a"] * 50}, "no numeric column among name"), ({"x": [1, 2]}, "2 rows"), (None, "as Parquet")],
)
def test_unusable_data_is_refused_by_name(tmp_path, columns, cause):
    mamba2 = pytest.importorskip("gpubench_ops.suites.vram_sweep.workloads.mamba2")
    path = tmp_path / "data.parquet"
    pyarrow.parquet.write_table(pyarrow.table(columns), path) if columns else path.write_text("a,b\n")
    with pytest.raises(mamba2.BadInputError, match=f"data.parquet: .*{cause}"):
        mamba2.read_series(str(path), 17)


def test_a_python_that_is_not_there_is_the_environments_fault(tmp_path):
    result = swept(tmp_path, {}, Environment(name="bare", python=str(tmp_path / "python")))
    assert result.status is Status.ENVIRONMENT_ERROR
    assert "cannot run torch jobs" in result.detail


def test_the_built_in_workload_runs_only_where_torch_is_promised():
    toolbox = Environment(name="vulkan", backend="vulkan")
    assert SUITE.plan(VramSweepSettings(), toolbox, []) == []
    (case,) = SUITE.plan(VramSweepSettings(environments=["vulkan"]), toolbox, [])
    assert {point.metric for point in case.points if point.test == "sweep"} == {
        "peak_vram_mib",
        "allocated_mib",
        "reserved_mib",
    }


def test_the_model_grows_with_the_card():
    assert [mamba2_size(mib)["hidden"] for mib in (None, 8000, 16_000, 24_000)] == [32, 128, 256, 512]


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        ({"command": "train"}, "placeholder"),
        ({"batch_sizes": [8, 8, 16]}, "3 different"),
        ({"batch_sizes": [0, 8, 16]}, "greater than or equal to 1"),
        ({"observe_s": 5}, "needs a command"),
        ({"command": "train {batch_size}", "observe_s": 900}, "shorter than timeout_s"),
    ],
)
def test_settings_that_cannot_work_are_refused(workload, cause):
    with pytest.raises(ValidationError, match=cause):
        VramSweepSettings(workloads={"mine": workload})


def test_only_placeholders_are_filled_in_and_values_stay_text():
    command = argv_of("awk '{print}' ${HOME} {report}", {"report": "a b; c"})
    assert command == ["sh", "-c", "awk '{print}' ${HOME} 'a b; c'"]


def test_talk_of_memory_in_a_good_run_is_no_failure():
    assert classify_command("tip: lower the batch if you run out of memory", 0)[0] is Status.OK
    assert classify_command("fatal: out of memory", 1)[0] is Status.OUT_OF_MEMORY


def test_a_command_that_only_prints_of_a_crash_has_not_crashed(tmp_path):
    says = "echo Segmentation fault in a child, which was restarted"
    workload = {"setup": says, "command": f"{says}; [ {{batch_size}} != 3 ]", "batch_sizes": [1, 2, 3]}
    result = swept(tmp_path, workload, only=lambda point: point.test == "sweep")
    assert [m.status for m in result.measurements] == [Status.OK, Status.OK, Status.CRASHED]
