"""Two backfills from Airflow's own form, in a real browser on the real scheduler.

The machine is made up, and so are its drivers and numbers: see tests/fake_machine.py.
"""

from datetime import timedelta

import pytest
from sqlalchemy import select

from gpubench_ops.airflow.names import NIGHTLY_DAG
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.stored_comparisons import read_comparisons
from gpubench_ops.warehouse.tables.alerts import Message
from tests.airflow_fixtures import logged_in_page, real_airflow, wait_for
from tests.fake_machine import FakeMachine, stored_results

pytestmark = [pytest.mark.airflow, pytest.mark.timeout(1500)]


def backfill_from_the_form(page, airflow, ticks, driver=None):
    def backfills():
        return airflow.api("GET", f"backfills?dag_id={NIGHTLY_DAG}")["backfills"]

    wait_for(
        lambda: all(backfill["completed_at"] for backfill in backfills()), "the earlier backfill to close"
    )
    page.goto(f"/dags/{NIGHTLY_DAG}")
    page.get_by_test_id("trigger-dag-button").click()
    form = page.get_by_role("dialog")
    form.get_by_text("Backfill", exact=True).click()
    for tick in (ticks[0], ticks[-1]):
        form.get_by_text("Select date and time").first.click()
        day = page.get_by_placeholder("YYYY/MM/DD").filter(visible=True)
        day.fill(f"{tick:%Y/%m/%d}")
        page.get_by_placeholder("HH:mm").filter(visible=True).fill(f"{tick:%H:%M}")
        form.get_by_text("Date Range", exact=True).click()
        day.wait_for(state="hidden")
    form.get_by_text("All Runs", exact=True).click()
    if driver:
        form.get_by_text("Override parameters on existing runs").click()
        form.locator("#element_driver").fill(driver)
    form.get_by_text("3 runs will be triggered").wait_for()
    with page.expect_response("**/api/v2/backfills") as answer:
        form.get_by_role("button", name="Run Backfill").click()
    assert answer.value.ok
    return airflow.finished_runs(NIGHTLY_DAG)


def warehouse_now():
    with open_warehouse().reading() as session:
        return (
            read_histories(session, range(1, 10)),
            read_comparisons(session),
            session.scalars(select(Message)).all(),
        )


def test_two_backfills_for_two_drivers_over_dates_that_ran(tmp_path, gdn_model):
    if find_gpus():
        pytest.skip("a real GPU's driver would be read instead of the made-up one")
    latest = (utc_now() - timedelta(hours=12)).replace(minute=0, second=0, microsecond=0)
    ticks = [latest - timedelta(days=back) for back in (2, 1, 0)]
    machine = FakeMachine(tmp_path / "machine", gdn_model)
    commits = [machine.commit(tick - timedelta(hours=1)) for tick in ticks]
    machine.add_environment("radv", "Mesa 25.1", builds=True)
    machine.write_config(schedule=f"0 {latest.hour} * * *")
    with real_airflow(machine.path, tmp_path) as airflow, logged_in_page(airflow) as page:
        run_ids = [airflow.trigger(NIGHTLY_DAG, tick) for tick in ticks]
        airflow.unpause(NIGHTLY_DAG)
        assert [run["state"] for run in airflow.finished_runs(NIGHTLY_DAG).values()] == ["success"] * 3
        nightly, (histories, _, _) = stored_results(), warehouse_now()
        assert [(r.job.purpose, r.fingerprint.build) for r in nightly] == [
            (Purpose.NIGHTLY, c) for c in commits
        ]

        machine.set_driver("radv", "Mesa 25.2", pp=800)
        runs = backfill_from_the_form(page, airflow, ticks, driver="25.2")
        assert [runs[run]["conf"]["driver"] for run in run_ids] == ["25.2"] * 3
        assert [runs[run]["state"] for run in run_ids].count("failed") == 1  # the one with the verdict
        after_the_first = stored_results()

        # With nothing typed, though Airflow leaves the first backfill's parameter on the runs.
        machine.set_driver("radv", "Mesa 25.3", pp=1100, tg=70)
        runs = backfill_from_the_form(page, airflow, ticks)
        assert {name: (run["run_type"], run["state"]) for name, run in runs.items()} == dict.fromkeys(
            run_ids, ("backfill", "success")
        )
        page.goto(f"/dags/{NIGHTLY_DAG}/runs/{run_ids[-1]}/tasks/driver_verdict")
        page.get_by_text("Driver Mesa 25.3 against Mesa 25.2 on box: 2 better").first.wait_for()

        page.goto(f"/dags/{NIGHTLY_DAG}/runs/{run_ids[0]}/tasks/driver_verdict")
        page.get_by_text("the last one writes the verdict").filter(visible=True).first.wait_for()

        histories_now, (second, first), messages = warehouse_now()
        found = [
            (one.old, one.new, row.outcome, round(row.change_pct, 1), row.pairs)
            for one in (first, second)
            for row in one.series
            if row.test.startswith("pp8")
        ]
        assert found == [
            ("Mesa 25.1", "Mesa 25.2", "worse", -20, 3),
            ("Mesa 25.2", "Mesa 25.3", "better", 37.5, 3),
        ]
        results = stored_results()
        assert [result.fingerprint.build for result in results] == commits * 3
        assert (results[:3], results[:6], histories_now) == (nightly, after_the_first, histories)
        assert sorted(message.title for message in messages) == [first.title, second.title]
