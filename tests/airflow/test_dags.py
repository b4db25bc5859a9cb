"""The DAGs as Airflow parses them, and as `dag.test()` runs them."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowRescheduleException

import gpubench_ops.airflow as public
from gpubench_ops.airflow import all_dags, nightly_dag
from gpubench_ops.airflow.backfill import _runs_left
from gpubench_ops.airflow.host_operators import _window_opens
from gpubench_ops.airflow.local import LocalAirflow
from gpubench_ops.airflow.names import pools
from gpubench_ops.airflow.wiring import laid_out
from gpubench_ops.errors import InputError
from gpubench_ops.night.host_state import changing_host_state
from gpubench_ops.records import Purpose, utc_now
from tests import made
from tests.conftest import REPOSITORY
from tests.fake_machine import HOST, stored_results

pytestmark = pytest.mark.airflow

OWN_DAG = """
from airflow.sdk import DAG
from gpubench_ops.airflow import BuildOperator, GdnOperator, LoadTimeOperator, QualityCheckOperator, nightly_dag

night = nightly_dag(dag_id="night")
with DAG("by_hand", params={"model": "zephyr"}) as by_hand:
    (
        BuildOperator(task_id="build")
        >> GdnOperator(task_id="gdn", environments=["built"], models=["{{ params.model }}"])
        >> LoadTimeOperator(task_id="misspelt", environments=["rdav"])
        >> QualityCheckOperator(task_id="check", trigger_rule="all_done")
    )

if __name__ == "__main__":
    import json, pathlib, sys
    runs = {"night": night.test(logical_date=None), "by_hand": by_hand.test()}
    states = {
        name: {"run": run.state, "dated": bool(run.logical_date)}
        | {task.task_id: task.state for task in run.get_task_instances()}
        for name, run in runs.items()
    }
    pathlib.Path(sys.argv[1]).write_text(json.dumps(states))
"""


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def test_each_dag_file_gives_its_dag_and_all_dags_gives_them_all(machine):
    files = sorted((REPOSITORY / "dags").glob("*.py"))
    dags = [runpy.run_path(str(file))["dag"] for file in files]
    for dag in dags:
        dag.validate()
        dag.check_cycle()
    assert (
        [dag.dag_id for dag in dags]
        == [file.stem for file in files]
        == sorted([*all_dags(), "gpubench_example"])
    )
    assert [dag.dag_id for dag in dags if dag.is_paused_upon_creation] == ["gpubench_example"]
    assert all(getattr(public, name) for name in public.__all__)


def test_parsing_imports_nothing_heavy(machine):
    script = "import sys, gpubench_ops.airflow as a; a.all_dags(); print('LOADED', *sys.modules)"
    loaded = set(python("-c", script).partition("LOADED")[2].split())
    assert "airflow.sdk" in loaded and not loaded & {
        "great_expectations",
        "pandas",
        "torch",
        "matplotlib",
        "scipy",
    }


def test_each_gpu_has_its_own_tasks_pool_and_queue(machine):
    machine.add_environment("radv", gpu="left")
    machine.add_environment("rocm", gpu="right")
    gpus = {"left": {"device": "01:00.0"}, "right": {"device": "02:00.0"}}
    config = machine.write_config(gdn={"pinned": ["qwen"]}, host={"gpus": gpus, "queue": "lab"})
    dag = nightly_dag()
    pooled = {task.task_id: task for task in dag.tasks if task.pool != "default_pool"}
    assert {name: task.pool for name, task in pooled.items()} == {
        f"box.{gpu}.{stage}": f"gpubench.box.{gpu}"
        for gpu in gpus
        for stage in ("gdn_pinned", "gdn", "backfill")
    }
    assert {task.pool for task in pooled.values()} <= pools(config).keys()
    assert {task.queue for task in pooled.values()} == {"lab"} == {dag.get_task("box.release").queue}
    assert "box.right.gdn_pinned" in pooled["box.left.gdn"].upstream_task_ids
    assert pooled["box.left.backfill"].priority_weight < pooled["box.left.gdn"].priority_weight
    assert "All Runs" in dag.description and not any(dag.params.validate().values())


def test_conv_collects_with_no_gpu_and_replays_on_one(machine):
    machine.add_environment("rocm", backend="hip")

    def pooled(**conv):
        machine.write_config(suites={"conv": conv}, host={"gpus": {"gpu0": {}}})
        return {task.pool for task in nightly_dag().tasks if task.task_id.endswith(".conv")}

    assert pooled() == {"gpubench.box.cpu"}
    assert pooled(replay={}) == {"gpubench.box.cpu", "gpubench.box.gpu0"}


def test_what_a_night_hangs_on_is_retried_and_a_job_is_not(machine):
    once = {task.task_id for task in nightly_dag().tasks if not task.retries}
    assert once == {"box.build", "box.gpu0.gdn", "box.gpu0.backfill"}
    assert LocalAirflow(machine.path).variables()["AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT"] == "60"


def test_the_ignore_file_keeps_airflow_from_running_the_package_as_plugins(machine, tmp_path):
    from airflow._shared.module_loading import find_path_from_directory

    def loaded(folder):
        return [
            path
            for path in find_path_from_directory(folder, ".airflowignore", "glob")
            if path.endswith(".py")
        ]

    copy = shutil.copytree(
        REPOSITORY / "plugins", tmp_path / "plugins", ignore=shutil.ignore_patterns("*.pyc")
    )
    assert loaded(copy) == []
    (copy / ".airflowignore").unlink()
    assert loaded(copy)


def test_a_run_with_no_date_and_operators_used_by_hand(machine, tmp_path):
    machine.add_models("zephyr", "{{ 1 + x.y }}")
    machine.commit(utc_now() - timedelta(days=1))
    machine.add_environment("built", builds=True)
    machine.write_config(gdn={"environments": ["built"]})
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/own.py").write_text(OWN_DAG)
    local = LocalAirflow(machine.path)
    local.command("db", "migrate")
    variables = local.variables() | {"AIRFLOW__CORE__DAGS_FOLDER": str(tmp_path / "dags")}
    output = python(tmp_path / "dags/own.py", tmp_path / "states.json", **variables)
    night, by_hand = json.loads((tmp_path / "states.json").read_text()).values()
    assert (night["run"], night["dated"], night["box.build"]) == ("success", False, "success")
    assert [by_hand[task] for task in ("build", "gdn", "misspelt", "check")] == ["success"] * 2 + [
        "failed",
        "success",
    ]
    assert "did you mean 'radv'" in output
    measured = sorted((result.job.purpose, result.job.model.name) for result in stored_results())
    nightly = [(Purpose.NIGHTLY, name) for name in ("qwen", "zephyr", "{{ 1 + x.y }}")]
    assert measured == [(Purpose.MANUAL, "zephyr"), *nightly]
    assert machine.events == ["before", "after"] * 3


def test_a_late_scheduled_run_keeps_its_window_and_waits_out_a_short_pause(machine):
    tick = utc_now() - timedelta(hours=3)

    def opens(run_type="scheduled", clear_number=0):
        run = SimpleNamespace(run_type=run_type, clear_number=clear_number, run_after=tick)
        return _window_opens(machine.config, HOST, {"dag_run": run})

    assert opens() > tick  # the host's first night
    with changing_host_state(HOST) as state:
        state.latest_night = made.night(0)
        state.paused_until = tick + timedelta(hours=9)
    assert opens() == tick < min(opens("manual"), opens(clear_number=1))
    with changing_host_state(HOST) as state:
        state.paused_until = tick + timedelta(hours=4)
    with pytest.raises(AirflowRescheduleException):
        opens()


def test_two_dates_that_end_together_do_not_wait_for_each_other():
    states = {"a": "running", "b": "running", "c": "queued"}

    def count(dag_id, run_ids=None, states=(), actual=states):
        return sum(state in states and run in (run_ids or actual) for run, state in actual.items())

    context = {"ti": SimpleNamespace(get_dr_count=count), "dag_run": SimpleNamespace(dag_id="night")}
    assert _runs_left(context, ["a", "b", "c"]) == 1
    states["c"] = "failed"
    assert (_runs_left(context, ["a"]), _runs_left(context, ["a", "b"])) == (1, 0)


def test_up_refuses_a_port_that_is_taken(machine):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        LocalAirflow(machine.path, taken.getsockname()[1]).running().__enter__()


def test_up_leaves_nothing_running_if_it_is_interrupted_as_a_component_starts(machine, monkeypatch):
    started, start = [], subprocess.Popen

    def interrupted(_, **options):
        started.append(start(["sleep", "20"], **options))
        signal.raise_signal(signal.SIGINT)
        return started[-1]

    machine.write_config()
    monkeypatch.setattr(LocalAirflow, "set_up", lambda _: None)
    monkeypatch.setattr(subprocess, "Popen", interrupted)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            LocalAirflow(machine.path, port=0).running().__enter__()
    finally:
        signal.signal(signal.SIGINT, usual)
    assert [process.poll() for process in started] == [-signal.SIGTERM]


def test_tasks_on_several_gpus_never_run_beside_those_on_one_of_them(machine):
    for name, gpu in (("radv", ["left", "right"]), ("one", "left"), ("other", "right")):
        machine.add_environment(name, gpu=gpu)
    gpus = {"left": {"device": "01:00.0"}, "right": {"device": "02:00.0"}}
    config = machine.write_config(gdn={"pinned": ["qwen"]}, host={"gpus": gpus})
    dags = all_dags()
    for dag, steps in (("nightly", ("gdn_pinned", "gdn", "backfill")), ("analysis", ("investigate",))):
        for step in steps:
            left, right, both = (
                dags[f"gpubench_{dag}"].get_task(f"{HOST}.{gpu}.{step}") for gpu in (*gpus, "left_and_right")
            )
            assert {left.task_id, right.task_id} <= both.upstream_task_ids
            assert (
                right.task_id not in left.get_flat_relative_ids(upstream=True) | left.get_flat_relative_ids()
            )
            assert (both.trigger_rule, both.pool in pools(config)) == ("all_done", True)


@pytest.mark.parametrize(
    ("count", "existing", "removed"), [(0, 0, ()), (0, 3, ()), (2, 3, (0, 2)), (2500, 0, ())]
)
def test_every_ticket_gets_an_index_that_airflow_will_run(count, existing, removed):
    tickets = [{"plan": "p", "job": f"j{number}", "label": "radv / qwen"} for number in range(count)]
    laid = laid_out(tickets, existing, removed, 1024)
    runnable = (ticket for index, ticket in enumerate(laid) if index not in removed and ticket["job"])
    assert [job for one in runnable for job in (one["job"], *one.get("more", ()))] == [
        t["job"] for t in tickets
    ]
    assert existing <= len(laid) <= 1024 and bool(laid) == bool(count or existing)
