import json
import threading
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.cli.commands.pause import moment_from
from gpubench_ops.cli.main import main
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.standalone import run_night
from gpubench_ops.night.host_state import read_host_state
from gpubench_ops.records import Status
from tests.airflow_fixtures import wait_for
from tests.fake_machine import HOST, stored_results

NOW = datetime(2026, 3, 28, 20, 0, tzinfo=ZoneInfo("Europe/Rome"))  # the clocks go forward that night


def test_plan_lists_jobs_and_hours_and_runs_nothing(machine, capsys):
    machine.add_models("zephyr")
    machine.write_config(gdn={"pinned": ["zephyr"]}, host={"window_hours": 0.01})
    assert main(["plan", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["jobs"][0]["model"], plan["jobs"][0]["pinned"]) == ("zephyr", True)
    assert plan["hours"] == pytest.approx(sum(job["minutes"] for job in plan["jobs"]) / 60, abs=1e-3)
    assert main(["plan"]) == 0 and "of 0.01 hours" in capsys.readouterr().out
    assert machine.events == machine.calls == [] and read_host_state(HOST).latest_night is None


def test_a_pause_ends_the_running_job_gives_the_host_back_and_can_be_ended(machine, capsys):
    machine.set_driver("radv", "Mesa 25.1", fault="hang")
    night = threading.Thread(target=run_night, args=(machine.config, HOST))
    night.start()
    wait_for(lambda: machine.calls, "the job to start", 60)
    assert main(["pause", "--until", "2h"]) == 0
    night.join()
    assert [result.status for result in stored_results()] == [Status.DEFERRED]
    assert machine.events == ["before", "after"]
    assert main(["plan"]) == 0 and "Nothing runs while the host is paused" in capsys.readouterr().out
    assert main(["pause", "--resume"]) == 0 and read_host_state(HOST).refusal is None


def test_a_pause_in_the_past_is_refused(machine, capsys):
    assert main(["pause", "--until", "2020-01-01"]) == 2 and "has passed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("12h", "2026-03-29T09:00+02:00"),
        (" 90 Minutes", "2026-03-28T21:30+01:00"),
        ("21:30", "2026-03-28T21:30+01:00"),
        ("9:00 AM", "2026-03-29T09:00+02:00"),
        ("2026-04-02", "2026-04-02T00:00+02:00"),
        ("2026-04-02 09:00", "2026-04-02T09:00+02:00"),
        ("2026-04-02T09:00Z", "2026-04-02T09:00+00:00"),
        ("2026-04-02T09:00:00-05:00", "2026-04-02T09:00-05:00"),
        ("2 April 2026", "2026-04-02T00:00+02:00"),
    ],
)
def test_times_are_read_in_the_configs_zone(typed, meant):
    assert moment_from(typed, NOW).isoformat(timespec="minutes") == meant


def test_an_ambiguous_date_is_refused():
    with pytest.raises(InputError, match="day or month first"):
        moment_from("04/05/2026", NOW)


@given(st.text("0123456789:-+/. hdwmapzT", max_size=24))
def test_any_text_gives_a_time_or_a_clear_error(typed):
    try:
        assert moment_from(typed, NOW).tzinfo
    except InputError as error:
        assert "--until" in str(error)
