"""Runs that are used a second time, on the real scheduler. The machine is made up: see tests/fake_machine.py."""

import os
import signal
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from gpubench_ops.airflow.names import NIGHTLY_DAG
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.records import Status, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.stored_comparisons import read_comparisons
from gpubench_ops.warehouse.tables.alerts import Message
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


def start_the_night_with_the_api_stalled(airflow, database):
    """As on a very busy machine, the API answers nothing until Airflow has given up on `plan`."""
    api = airflow.components.processes["api-server"]
    os.killpg(api.pid, signal.SIGSTOP)
    try:
        with closing(sqlite3.connect(database, timeout=60, isolation_level=None)) as connection:
            connection.execute("UPDATE dag SET is_paused = 0 WHERE dag_id = ?", [NIGHTLY_DAG])
            query = "SELECT 1 FROM task_instance WHERE task_id = 'box.plan' AND state IN ('failed', 'up_for_retry')"
            wait_for(lambda: connection.execute(query).fetchall(), "plan to time out")
    finally:
        os.killpg(api.pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def started(machine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("airflow")
    with pytest.MonkeyPatch.context() as patch:
        # Patience only: the shipped values would wait out five minutes of stall.
        patch.setenv("AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT", "15")
        patch.setenv("AIRFLOW__WORKERS__EXECUTION_API_RETRIES", "2")
        with real_airflow(machine.path, folder) as running:
            start_the_night_with_the_api_stalled(running, folder / "home/airflow/airflow.db")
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


def backfill(airflow, **conf):
    def all_closed():
        return all(
            one["completed_at"] for one in airflow.api("GET", f"backfills?dag_id={NIGHTLY_DAG}")["backfills"]
        )

    wait_for(all_closed, "the earlier backfill to close")
    dates = {"from_date": TICK.isoformat(), "to_date": TICK.isoformat()}
    airflow.api(
        "POST", "backfills", dag_id=NIGHTLY_DAG, reprocess_behavior="completed", dag_run_conf=conf, **dates
    )
    return state(airflow)


def newest_verdict():
    with open_warehouse().reading() as session:
        return read_comparisons(session)[0]


def red_tasks(airflow):
    return {
        task["task_id"] for task in airflow.tasks(NIGHTLY_DAG, airflow.run_id) if task["state"] == "failed"
    }


def shown_log(airflow, name):
    return airflow.unfolded_log(NIGHTLY_DAG, airflow.run_id, task_named(airflow, name))


def test_a_plan_that_timed_out_on_airflows_api_is_tried_again(airflow, machine):
    plan = task_named(airflow, "box.plan")
    assert (plan["state"], plan["try_number"], machine.events) == ("success", 2, ["before", "after"])


def test_a_skipped_task_says_why_where_the_log_is_not_folded(airflow):
    assert task_named(airflow, "driver_verdict")["state"] == "skipped"
    assert "Skipped: no backfill waits for a verdict" in shown_log(airflow, "driver_verdict")
    assert "no work for gpu0.backfill" in shown_log(airflow, "box.gpu0.backfill_jobs")


def test_a_cleared_task_runs_with_the_fixed_config(airflow, machine):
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
    for driver, pp, tg in (("Mesa 25.2", 1200, 70), ("Mesa 25.2", 1200, 70), ("Mesa 25.3", 1500, 90)):
        machine.set_driver("radv", driver, pp=pp, tg=tg)
        assert backfill(airflow) == "success"
        counts.append(len(stored_results()))
    assert counts == [3, 3, 4]
    link = link_of(airflow, "driver_verdict")
    assert link.endswith(f"/verdicts/{newest_verdict().id}")
    with open_warehouse().reading() as session:
        assert link in session.get(Message, f"verdict {newest_verdict().id}").body


def test_a_green_task_that_is_cleared_stays_green_and_linked(airflow):
    link = link_of(airflow, "driver_verdict")
    assert clear(airflow, "driver_verdict") == "success"
    assert (task_named(airflow, "driver_verdict")["state"], link_of(airflow, "driver_verdict")) == (
        "success",
        link,
    )
    assert clear(airflow, "box.gpu0.backfill") == "success"
    *earlier, result = stored_results()
    assert (len(earlier), result.status, task_named(airflow, "box.gpu0.backfill")["state"]) == (
        4,
        "ok",
        "success",
    )
    assert link_of(airflow, "box.gpu0.backfill").endswith(f"/results/{result.id}")


def test_a_backfills_environment_and_then_its_driver_are_fixed_by_clear(airflow, machine):
    machine.add_environment("radv", kind="prefix", prefix="false")
    machine.write_config(schedule=SCHEDULE)
    assert backfill(airflow) == "failed" and "driver_verdict" in red_tasks(airflow)
    assert "does not start" in newest_verdict().gate.reasons[0]

    machine.add_environment("radv")
    machine.write_config(schedule=SCHEDULE)
    machine.set_driver("radv", "Mesa 25.4", fault="no_gpu")
    assert clear(airflow, "box.gpu0.backfill") == "failed"
    assert stored_results()[-1].status is Status.CPU_FALLBACK and newest_verdict().gate.result == "fail"

    machine.set_driver("radv", "Mesa 25.5", pp=1200, tg=110)
    assert clear(airflow, "box.gpu0.backfill") == "failed" and red_tasks(airflow) == {"driver_verdict"}
    verdict = newest_verdict()
    assert verdict.title == "Driver Mesa 25.5 against Mesa 25.3 on box: 1 worse, 1 better"
    assert link_of(airflow, "driver_verdict").endswith(verdict.id)


def test_a_date_that_could_not_be_planned_does_not_show_its_earlier_verdict(airflow):
    assert backfill(airflow, driver="99") == "failed" and "driver_verdict" in red_tasks(airflow)
    assert newest_verdict().gate.reasons[0].startswith("box could not plan")
    assert task_named(airflow, "box.plan")["state"] == "failed"


def test_a_typo_in_mid_night_gives_the_host_back_and_turns_the_run_red(airflow, machine):
    machine.events_file.unlink()
    run = airflow.trigger(NIGHTLY_DAG)
    wait_for(lambda: machine.events, "the night to begin")
    machine.path.write_text(machine.path.read_text() + "timezon: UTC\n")
    assert airflow.finished_runs(NIGHTLY_DAG)[run]["state"] == "failed"
    assert machine.events == ["before", "after"] and stored_results()[-1].status is Status.OK
    (outcome,) = (task for task in airflow.tasks(NIGHTLY_DAG, run) if task["task_id"] == "box.outcome")
    assert "timezon" in airflow.log(NIGHTLY_DAG, run, outcome)
