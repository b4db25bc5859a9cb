"""Taking a made-up host, and giving it back."""

import subprocess
import sys
from datetime import timedelta

import pytest

from gpubench_ops.experiments import standalone as night
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.night import running
from gpubench_ops.night.host_session import HostSession, give_back, host_held_for, host_taken
from gpubench_ops.night.host_state import changing_host_state, read_host_state
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.warehouse import open_warehouse
from tests import made
from tests.fake_machine import HOST


@pytest.mark.parametrize("ending", [KeyboardInterrupt, RuntimeError])
def test_after_runs_however_the_night_ends(machine, monkeypatch, ending):
    def interrupted(*_, **__):
        cancelled.set()
        raise ending

    monkeypatch.setattr(running, "measure", interrupted)
    with pytest.raises(ending):
        night.run_night(machine.config, HOST)
    cancelled.clear()
    assert machine.events == ["before", "after"]


def test_of_overlapping_runs_the_first_runs_before_and_the_last_after(machine):
    with host_taken(machine.config, HOST, Purpose.BACKFILL, spool_folder()):
        assert read_host_state(HOST).ahead_of_backfills is None
        with host_taken(machine.config, HOST, Purpose.NIGHTLY, spool_folder()):
            assert read_host_state(HOST).ahead_of_backfills.purpose is Purpose.NIGHTLY
        assert machine.events == ["before"]
    assert machine.events == ["before", "after"]


def test_a_run_that_was_killed_outright_does_not_keep_the_host(machine):
    killed = (
        "import os; from gpubench_ops.experiments.standalone import *; from gpubench_ops.config import load_config\n"
        "with host_taken(load_config(), 'box', Purpose.NIGHTLY, spool_folder()): os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
    assert read_host_state(HOST).ahead_of_backfills is None
    night.run_night(machine.config, HOST)
    assert machine.events == ["before", "before", "after"]


def test_a_failed_refresh_is_red_even_if_another_process_loaded_it(machine, monkeypatch):
    machine.add_environment("radv", refresh="exit 3")
    machine.write_config()
    carry_out = night.carry_out
    monkeypatch.setattr(night, "carry_out", lambda *a: (carry_out(*a), load_spool(open_warehouse())))
    summarise = night.store_and_summarise
    monkeypatch.setattr(night, "store_and_summarise", lambda plan, warehouse, _: summarise(plan, warehouse))
    summary = night.run_night(machine.config, HOST)
    assert [result.job.name for result in summary.failures] == ["refresh"]


def test_a_paused_host_runs_nothing_and_is_not_red(machine):
    with changing_host_state(HOST) as state:
        state.paused_until = utc_now() + timedelta(hours=1)
    summary = night.run_night(machine.config, HOST)
    assert not summary.red and "paused" in summary.plan.deferred[0].reason
    assert machine.events == machine.calls == []


def test_a_job_takes_the_host_again_once_airflow_has_given_it_back(machine):
    def run_a_job():
        with host_held_for(machine.config, made.job(), "a run", spool_folder()):
            return machine.events

    HostSession(machine.config, HOST, "a run", made.night(0), Purpose.NIGHTLY, spool_folder()).open()
    assert run_a_job() == machine.events == ["before"]
    give_back(machine.config, HOST, spool_folder())
    assert run_a_job() == ["before", "after", "before"] and machine.events == ["before", "after"] * 2


def test_nights_count_again_after_two_with_the_clock_a_year_ahead(machine, monkeypatch):
    today, ahead = utc_now().date(), utc_now() + timedelta(days=365)
    machine.run_night(today - timedelta(days=1))
    with monkeypatch.context() as wrong:
        wrong.setattr("gpubench_ops.night.host_state.utc_now", lambda: ahead)
        for days in (0, 1):
            machine.run_night(ahead.date() + timedelta(days=days))
    assert machine.run_night(today - timedelta(days=2)).plan.purpose is Purpose.BACKFILL
    assert machine.run_night(today).plan.purpose is Purpose.NIGHTLY
    assert read_host_state(HOST).latest_night == today


@pytest.mark.parametrize(("days", "counts"), [(2, True), (3, False)])
def test_a_stored_night_counts_up_to_two_days_ahead(days, counts):
    with changing_host_state(HOST) as state:
        state.latest_night = utc_now().date() + timedelta(days=days)
    assert read_host_state(HOST).is_old_night(utc_now().date()) is counts


@pytest.mark.parametrize("pid", [None, 1])
def test_a_run_that_was_killed_with_the_clock_ahead_does_not_keep_the_host(machine, monkeypatch, pid):
    with monkeypatch.context() as wrong:
        wrong.setattr("gpubench_ops.night.host_session.utc_now", lambda: utc_now() + timedelta(days=365))
        HostSession(
            machine.config, HOST, "a run", made.night(0), Purpose.NIGHTLY, spool_folder(), pid=pid
        ).open()
    assert read_host_state(HOST).ahead_of_backfills is None
    night.run_night(machine.config, HOST)
    assert machine.events == ["before", "before", "after"]
