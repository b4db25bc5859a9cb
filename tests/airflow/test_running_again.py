"""Runs that are used a second time, on the real scheduler. The machine is made up: see tests/fake_machine.py."""

from datetime import timedelta

import pytest

from gpubench_ops.airflow.names import NIGHTLY_DAG
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.records import Status, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.verdicts import read_verdicts
from tests.airflow_fixtures import real_airflow, wait_for
from tests.fake_machine import FakeMachine, stored_results

pytestmark = [pytest.mark.airflow, pytest.mark.timeout(900)]

TICK = (utc_now() - timedelta(hours=12)).replace(minute=0, second=0, microsecond=0)
SCHEDULE = f"0 {TICK.hour} * * *"


@pytest.fixture(scope="module")
def machine(tmp_path_factory, gdn_model):
    if find_gpus():
        pytest.skip("a real GPU's driver would be read instead of the made-up one")
    machine = FakeMachine(tmp_path_factory.mktemp("machine"), gdn_model)
    machine.add_environment("radv", bin_dir="/nowhere")
    machine.write_config(schedule=SCHEDULE)
    return machine


@pytest.fixture(scope="module")
def started(machine, tmp_path_factory):
    with real_airflow(machine.path, tmp_path_factory.mktemp("airflow")) as running:
        running.unpause(NIGHTLY_DAG)
        (running.run_id,) = running.finished_runs(NIGHTLY_DAG)
        yield running


@pytest.fixture
def airflow(started, home, monkeypatch):
    started.share_state(monkeypatch)
    return started


def state(airflow):
    return airflow.finished_runs(NIGHTLY_DAG)[airflow.run_id]["state"]


def task_named(airflow, name):
    return next(task for task in airflow.tasks(NIGHTLY_DAG, airflow.run_id) if task["task_id"] == name)


def link_of(airflow, name):
    path = f"{airflow.tasks_path(NIGHTLY_DAG, airflow.run_id)}/{name}/links"
    links = airflow.api("GET", f"{path}?map_index={task_named(airflow, name)['map_index']}")
    return next(iter(links["extra_links"].values()))


def clear(airflow, task):
    chosen = {
        "dag_run_id": airflow.run_id,
        "task_ids": [task],
        "include_downstream": True,
        "only_failed": False,
    }
    airflow.api("POST", f"dags/{NIGHTLY_DAG}/clearTaskInstances", dry_run=False, **chosen)
    return state(airflow)


def backfill(airflow):
    def all_closed():
        return all(
            one["completed_at"] for one in airflow.api("GET", f"backfills?dag_id={NIGHTLY_DAG}")["backfills"]
        )

    wait_for(all_closed, "the earlier backfill to close")
    dates = {"from_date": TICK.isoformat(), "to_date": TICK.isoformat()}
    airflow.api("POST", "backfills", dag_id=NIGHTLY_DAG, reprocess_behavior="completed", **dates)
    return state(airflow)


def newest_tally():
    with open_warehouse().reading() as session:
        return read_verdicts(session)[0].comparisons[0].tally


def test_a_cleared_task_runs_with_the_mended_config(airflow, machine):
    assert state(airflow) == "failed" and "/nowhere" in stored_results()[-1].detail
    machine.add_environment("radv")
    machine.write_config(schedule=SCHEDULE)
    assert clear(airflow, "box.gpu0.gdn") == "success"
    assert [result.status for result in stored_results()] == [Status.ENVIRONMENT_ERROR, Status.OK]
    assert link_of(airflow, "box.gpu0.gdn").endswith(f"/results/{stored_results()[-1].id}")
    log = airflow.log(NIGHTLY_DAG, airflow.run_id, task_named(airflow, "box.quality_check"))
    assert "Models by environments" in log and "great_expectations" not in log


def test_a_backfill_measures_after_a_repeat_that_had_nothing_to_do(airflow, machine):
    counts = []
    for driver in ("Mesa 25.2", "Mesa 25.2", "Mesa 25.3"):
        machine.set_driver("radv", driver)
        assert backfill(airflow) == "success"
        counts.append(len(stored_results()))
    assert counts == [3, 3, 4]
    assert "/verdicts/" in link_of(airflow, "driver_verdict")


def test_a_backfill_that_could_not_see_the_gpu_is_mended_by_clear(airflow, machine):
    machine.set_driver("radv", "Mesa 25.4", fault="no_gpu")
    assert backfill(airflow) == "failed" and stored_results()[-1].status is Status.CPU_FALLBACK
    machine.set_driver("radv", "Mesa 25.4", pp=800)
    assert clear(airflow, "box.gpu0.backfill") == "success"
    assert newest_tally().startswith("1 worse")


def test_a_typo_in_mid_night_gives_the_host_back_and_turns_the_run_red(airflow, machine):
    machine.events_file.unlink()
    run = airflow.trigger(NIGHTLY_DAG)
    wait_for(lambda: machine.events, "the night to begin")
    machine.path.write_text(machine.path.read_text() + "timezon: UTC\n")
    assert airflow.finished_runs(NIGHTLY_DAG)[run]["state"] == "failed"
    assert machine.events == ["before", "after"] and stored_results()[-1].status is Status.OK
    (outcome,) = (task for task in airflow.tasks(NIGHTLY_DAG, run) if task["task_id"] == "box.outcome")
    assert "timezon" in airflow.log(NIGHTLY_DAG, run, outcome)
