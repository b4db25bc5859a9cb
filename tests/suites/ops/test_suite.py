"""The suite through `run`, `compare` and whole nights, with real git and CMake."""

import json

import pytest

from gpubench_ops.alerts.view import view_alert
from gpubench_ops.cli.main import main
from gpubench_ops.config import load_config
from gpubench_ops.experiments import operations
from gpubench_ops.records import Status
from gpubench_ops.warehouse.tables.alerts import Alert
from tests import fake_llama
from tests.experiments import test_investigation
from tests.experiments.test_investigation import lab  # noqa: F401
from tests.fake_machine import stored_results
from tests.llama.tiny_source import write_tree
from tests.llama_jobs import set_gpus
from tests.suites.ops import fake_ops

TEST_TARGETS = """if (LLAMA_BUILD_TESTS)
  add_custom_target(test-export-graph-ops)
  add_dependencies(llama-completion llama-bench)
  add_custom_target(test-backend-ops ${CMAKE_COMMAND} -E copy_directory ${CMAKE_SOURCE_DIR}/tests/programs bin)
endif()
"""
ERROR = "[OP] ERR = 0.1 > 0.0005"


@pytest.fixture
def programs(tmp_path, monkeypatch):
    set_gpus(monkeypatch)
    monkeypatch.chdir(tmp_path)

    def install(name, **settings):
        return str(fake_ops.install(fake_llama.install(tmp_path / name, devices=""), **settings))

    return install


def outcomes(result):
    return {(m.test.partition(")")[0], m.metric): m.value or m.status for m in result.measurements}


def test_each_fault_fails_only_its_own_shape(programs, gdn_model):
    overflow = "[GATED_DELTA_NET] NaN at index 0 (A=nan CPU=nan)"
    folder = programs("bin", crashes="ADD 512", says={"MUL_MAT 1$": ERROR, "GATED_DELTA_NET 512": overflow})
    assert main(["run", "ops", "--bin-dir", folder, "--model", str(gdn_model), "--repeats", "1"]) == 1
    found = outcomes(stored_results("ops")[0])
    assert {key: value for key, value in found.items() if isinstance(value, Status)} == {
        ("ADD(f32 256x512", "op_us"): Status.CRASHED,
        ("ADD(f32 256x512", "op_checks"): Status.CRASHED,
        ("MUL_MAT(f32 256", "op_checks"): Status.WRONG_OUTPUT,
    }
    assert (len(found), found["MUL_MAT(f32 256x512", "op_us"]) == (13, 5120)
    assert found["GATED_DELTA_NET(f32 256x512", "op_checks"] == 2  # the built-in ones


def test_named_operations_are_compared_without_a_model_and_checked_too(programs, capsys):
    old, new = programs("old"), programs("new", us={"GATED": 12}, says={"MUL_MAT": ERROR})

    def compared(pattern):
        code = main(["compare", old, new, "--measure", "--suite", "ops", "--test", pattern, "--json"])
        return code, {row["test"]: row["outcome"] for row in json.loads(capsys.readouterr().out)["series"]}

    slower = {f"GATED_DELTA_NET(type={kind},ne=[1,2])": "worse" for kind in ("f32", "f16")}
    assert compared("GATED_DELTA*") == (1, slower | {"GATED_DELTA_NET": "same"})
    assert compared("MUL_MAT(type=f16*") == (
        1,
        {"MUL_MAT": "newly failing", "MUL_MAT(type=f16,ne=[1,2])": "same"},
    )
    assert main(["compare", old, new, "--measure", "--suite", "ops", "--test", "GATES*"]) == 2
    assert "no operation like GATES*" in capsys.readouterr().err


def test_a_device_that_is_absent_is_a_failure_though_the_program_succeeds(programs, gdn_model):
    assert (
        main(["run", "ops", "--bin-dir", programs("bin", device="Vulkan0"), "--model", str(gdn_model)]) == 1
    )
    assert "named 0 of 6 operations on CPU" in stored_results("ops")[0].detail


@pytest.fixture
def ops_lab(lab, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setattr(test_investigation, "CMAKE_LISTS", test_investigation.CMAKE_LISTS + TEST_TARGETS)
    write_tree(lab.repository / "tests", {"test-backend-ops.cpp": "", "test-export-graph-ops.cpp": ""})
    lab.calls, commit = tmp_path / "calls", lab.commit

    def with_operations(subject, pp=1000, **settings):
        fake_ops.install(lab.repository / "tests/programs", calls=str(lab.calls), **settings)
        return commit(subject, pp=pp, calls=lab.calls)

    lab.commit = with_operations
    return lab


def test_nights_trace_a_slow_shape_and_a_wrong_one_and_forget_one_that_goes(ops_lab, monkeypatch):
    ops_lab.config()
    document = json.loads(ops_lab.config_path.read_text()) | {
        "suites": {"ops": {"graphs": ["prompt"], "repeats": 1}}
    }
    ops_lab.config_path.write_text(json.dumps(document))
    monkeypatch.setattr(ops_lab, "config", lambda: load_config(ops_lab.config_path))
    ops_lab.good_nights(2)
    faults = {"ops": fake_ops.OPS[1:], "first_op": 1}
    ops_lab.commit("Fuse the addition", **faults)
    slow = ops_lab.commit("Unroll less", **(faults := faults | {"us": {"GATED": 9000}}))
    wrong = ops_lab.commit("Skip a barrier", **faults, says={"MUL_MAT": ERROR})
    found = {
        alert.bisection.culprit.commit: [(one.test[:-7], one.status) for one in alert.series]
        for alert in ops_lab.night().alerts
    }
    assert found == {
        slow: [("GATED_DELTA_NET(f32 256x512)", None)],
        wrong: [("MUL_MAT(f32 256x512)", "wrong_output")],
    }


@pytest.mark.parametrize("is_the_cause", [True, False])
def test_a_models_loss_is_searched_on_its_operation_and_proven_on_the_model(
    ops_lab, monkeypatch, is_the_cause
):
    monkeypatch.setattr(operations, "_WITHOUT_A_PROFILER", ("cpu",))
    ops_lab.good_nights(2)
    assert not stored_results("ops")
    commits = []
    for number in range(8):
        # 512 tokens take 512 ms, and then 640. Two runs of the operation add as much.
        us = {
            "GATED_DELTA_NET 512": 5120 + 64_000 * (number >= (2 if is_the_cause else 5)),
            "ADD": 5120 + number,
        }
        commits.append(
            ops_lab.commit(f"Change {number}", pp=800 if number >= 2 else 1000, us=us, first_op=number // 7)
        )
    (alert,) = ops_lab.night().alerts
    assert alert.changed["build"] == (commits[1], commits[2])
    with ops_lab.warehouse.reading() as session:
        kernels = view_alert(session, session.get_one(Alert, alert.id)).kernels
    assert [line.partition(")")[0] for line in kernels] == ["2 x GATED_DELTA_NET(f32 256x512"] * is_the_cause
    if is_the_cause:
        loaded = {one.fingerprint.build for one in stored_results("gdn")}.intersection(commits)
        assert loaded == {commits[1], commits[2], commits[-1]}
        # The two ends of the range, and then of the alert.
        assert sum("export" in call[0] for call in fake_llama.calls(ops_lab.calls)) <= 5


def test_cases_that_cannot_be_listed_leave_a_comparison_undecided(programs, gdn_model, capsys):
    sides = [programs(name, device="Vulkan0") for name in ("old", "new")]
    command = [
        "compare",
        *sides,
        "--measure",
        "--suite",
        "ops",
        "--suite",
        "output",
        "--model",
        str(gdn_model),
    ]
    assert main(command) == 3
    assert "its cases cannot be listed" in capsys.readouterr().out
