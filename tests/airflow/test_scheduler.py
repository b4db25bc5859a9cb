"""The DAGs on the real scheduler. The machine is made up: see tests/fake_machine.py."""

import ipaddress
from contextlib import suppress

import psutil
import pytest

from gpubench_ops.airflow.names import ANALYSIS_DAG, COMPARE_DAG, NIGHTLY_DAG
from gpubench_ops.records import Status
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.stored_comparisons import read_comparisons
from tests.airflow_fixtures import real_airflow, wait_for
from tests.fake_machine import FakeMachine, stored_results

pytestmark = pytest.mark.airflow


@pytest.fixture(scope="module")
def machine(tmp_path_factory, gdn_model):
    machine = FakeMachine(tmp_path_factory.mktemp("machine"), gdn_model)
    machine.add_environment("broken", kind="prefix", prefix="false")
    machine.add_environment("radv")
    machine.add_environment("amdvlk", "AMDVLK 2025")
    machine.set_driver("amdvlk", "AMDVLK 2025", pp=800)
    machine.write_config(gdn={"environments": ["broken", "radv"]}, alerts={"confirm_minutes": 0})
    return machine


@pytest.fixture(scope="module")
def started(machine, tmp_path_factory):
    with real_airflow(machine.path, tmp_path_factory.mktemp("airflow")) as running:
        yield running


@pytest.fixture
def airflow(started, home, monkeypatch):
    started.share_state(monkeypatch)
    return started


@pytest.fixture(scope="module")
def first_night(started):
    """Unpausing starts the latest scheduled night."""
    started.unpause(ANALYSIS_DAG)
    started.unpause(NIGHTLY_DAG)
    (run,) = started.finished_runs(NIGHTLY_DAG).values()
    return run


def test_the_scheduler_makes_the_pools(airflow):
    slots = {pool["name"]: pool["slots"] for pool in airflow.api("GET", "pools")["pools"]}
    assert slots["gpubench.box.gpu0"] == slots["gpubench.box.cpu"] == 1


def test_a_broken_environment_stops_no_other_yet_the_run_is_red(airflow, machine, first_night):
    tasks = airflow.tasks(NIGHTLY_DAG, first_night["dag_run_id"])
    jobs = {task["rendered_map_index"]: task["state"] for task in tasks if task["task_id"] == "box.gpu0.gdn"}
    assert jobs == {"broken / qwen": "failed", "radv / qwen": "success"}
    assert (first_night["run_type"], first_night["state"]) == ("scheduled", "failed")
    statuses = {result.job.environment.name: result.status for result in stored_results()}
    assert statuses == {"broken": Status.ENVIRONMENT_ERROR, "radv": Status.OK}
    assert machine.events[:2] == ["before", "after"]


def test_new_results_trigger_the_analysis(airflow, first_night):
    def triggered():
        return [run for run in airflow.runs(ANALYSIS_DAG) if run["run_type"] == "asset_triggered"]

    (run,) = wait_for(triggered, "an asset-triggered run")
    assert airflow.finished_runs(ANALYSIS_DAG)[run["dag_run_id"]]["state"] == "success"
    airflow.api("PATCH", f"dags/{ANALYSIS_DAG}", is_paused=True)


def test_every_listening_socket_is_on_loopback(airflow, first_night):
    addresses = set()
    for process in airflow.processes():
        with suppress(psutil.NoSuchProcess):
            addresses |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


def compare(airflow, **form):
    airflow.unpause(COMPARE_DAG)
    run = airflow.trigger(COMPARE_DAG, **form)
    state = airflow.finished_runs(COMPARE_DAG)[run]["state"]
    with open_warehouse().reading() as session:
        return (
            state,
            airflow.log(COMPARE_DAG, run, *airflow.tasks(COMPARE_DAG, run)),
            read_comparisons(session),
        )


def test_the_compare_dag_runs_only_the_configs_suites(airflow):
    state, log, verdicts = compare(airflow, old="amdvlk", new="radv", suites=["load_time"])
    assert (state, verdicts) == ("failed", []) and "the config has no suite 'load_time'; it has gdn" in log
    state, _, (verdict,) = compare(airflow, old="amdvlk", new="radv")
    assert (state, verdict.tally) == ("success", "1 better, 1 same")
    assert stored_results("output") == [] and any("output was not checked" in note for note in verdict.notes)


def test_the_compare_dag_is_red_over_what_it_could_not_judge(airflow):
    state, _, (verdict, *_) = compare(airflow, old="radv", new="amdvlk", max_pairs=1)
    assert (state, verdict.tally) == ("failed", "2 undecided")
    assert verdict.title.endswith(", incomplete")


def start_a_hanging_night(airflow, machine):
    def hanging():
        found = []
        for process in airflow.processes():
            with suppress(psutil.NoSuchProcess):
                found += [process] if {"llama-bench", "--repetitions"} <= set(process.cmdline()) else []
        return found

    airflow.api("PATCH", f"dags/{ANALYSIS_DAG}", is_paused=True)
    machine.set_driver("radv", "Mesa 25.1", fault="hang")
    machine.events_file.unlink(missing_ok=True)
    return airflow.trigger(NIGHTLY_DAG), wait_for(hanging, "llama-bench to start")


def wait_until_gone(processes):
    wait_for(lambda: not any(process.is_running() for process in processes), "llama-bench to end", 60)


@pytest.mark.parametrize("marked", ["task", "run"])
def test_marking_failed_ends_the_processes_and_after_still_runs(airflow, machine, first_night, marked):
    run, processes = start_a_hanging_night(airflow, machine)
    tasks = airflow.tasks_path(NIGHTLY_DAG, run)
    if marked == "task":
        airflow.api("PATCH", f"{tasks}/box.gpu0.gdn/1", new_state="failed")
    else:
        airflow.api("PATCH", tasks.removesuffix("/taskInstances"), state="failed")
    wait_until_gone(processes)
    finished = airflow.finished_runs(NIGHTLY_DAG)[run]
    assert (finished["logical_date"], finished["state"]) == (None, "failed")
    assert machine.events == ["before", "after"]
    assert [r.status for r in stored_results() if r.job.environment.name == "radv"][-1] is Status.CANCELLED


def test_a_long_backfill_can_be_made_while_the_scheduler_writes(airflow, machine, first_night):
    machine.set_driver("radv", "Mesa 25.1")
    dates = {"from_date": "2025-01-01T00:00:00Z", "to_date": "2025-03-01T00:00:00Z"}
    backfill = airflow.api("POST", "backfills", dag_id=NIGHTLY_DAG, max_active_runs=1, **dates)
    airflow.api("PUT", f"backfills/{backfill['id']}/cancel")
    assert sum(run["run_type"] == "backfill" for run in airflow.finished_runs(NIGHTLY_DAG).values()) == 59


def test_stopping_airflow_ends_the_job_and_gives_the_host_back(airflow, machine, first_night):
    """It comes last, since it leaves no Airflow."""
    _, processes = start_a_hanging_night(airflow, machine)
    everything = airflow.processes()
    airflow.stop()
    wait_until_gone([*processes, *everything])
    assert machine.events == ["before", "after"]
