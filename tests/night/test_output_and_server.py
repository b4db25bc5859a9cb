"""Whole nights in which one commit of several spoils the output or the server. The llama.cpp is fake."""

from datetime import timedelta

import pytest

from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.alerts.wording import title
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.records import utc_now
from gpubench_ops.warehouse import open_warehouse
from tests.fake_machine import HOST, at_one

# Its latencies are those of sleeping threads on a busy machine, so they are kept from alerting.
SERVER = {"prompt": 8, "generation": 4, "requests": 1, "concurrency": [1], "first_turns": [192], "repeats": 1}
SERVER |= {"soak_requests": None}
UNWATCHED = dict.fromkeys(("ttft_ms", "tpot_ms", "tokens_per_s", "peak_ram_mib"), 10**6)


def night_after(machine, days_ago, *behaviours):
    date = utc_now().date() - timedelta(days=days_ago)
    commits = [
        machine.commit(at_one(date) - timedelta(hours=12 - at), tg=1000, pp=100000, **behaviour)
        for at, behaviour in enumerate(behaviours)
    ]
    summary = machine.run_night(date)
    warehouse = open_warehouse()
    follow_up_night(machine.config, warehouse, HOST, within_window=False)
    with warehouse.reading() as session:
        return commits, list_alerts(session).alerts, summary


@pytest.mark.parametrize("wrong", ["all", "decode", "nan"])
def test_wrong_output_in_two_models_is_one_alert_that_names_its_commit(machine, wrong):
    machine.add_environment("radv", builds=True)
    machine.add_models("gemma")
    machine.write_config(suites={"output": {}})
    assert night_after(machine, 4, {})[1] == ()
    commits, (alert,), _ = night_after(machine, 3, {"rounding": 0.1}, *[{"wrong": wrong}] * 3)
    assert commits[1][:7] in title(alert)
    assert (alert.severity, "wrong output" in title(alert)) == ("critical", True)
    assert night_after(machine, 2, {"rounding": 0.1})[1] == ()


def test_a_server_that_loses_its_cache_is_told_with_its_commit(machine):
    machine.add_environment("radv", builds=True)
    machine.write_config(suites={"server": SERVER}, alerts={"min_change_pct": UNWATCHED})
    assert night_after(machine, 4, {})[1] == ()
    commits, (alert,), _ = night_after(machine, 3, {}, {"cache": "lost"}, {"cache": "lost"})
    assert {series.metric for series in alert.series} == {"cache_reuse_pct"}
    assert commits[1][:7] in title(alert)


@pytest.mark.parametrize(
    ("before", "fault", "tests"),
    [
        ({"chat": "weak"}, {"chat": "500"}, {"chat", "chat-template"}),
        ({"chat": "404"}, {"chat": "404", "leak_kib": 200}, {"soak"}),
    ],
)
def test_what_was_never_there_is_not_missed_and_what_breaks_is_told(machine, before, fault, tests):
    machine.add_environment("radv", builds=True)
    server = SERVER | {"soak_requests": 100 if "soak" in tests else None}
    machine.write_config(suites={"server": server}, alerts={"min_change_pct": UNWATCHED})
    assert night_after(machine, 4, before)[1] == ()
    commits, alerts, _ = night_after(machine, 3, before, fault, fault)
    assert {series.test for alert in alerts for series in alert.series} == tests
    assert all(commits[1][:7] in title(alert) for alert in alerts)


def test_a_cache_that_is_lost_with_no_recorded_change_is_told_that_night(machine):
    machine.write_config(suites={"server": SERVER}, alerts={"min_change_pct": UNWATCHED})
    machine.set_driver("radv", "Mesa 25.1", tg=1000, pp=100000)
    assert night_after(machine, 4)[1] == ()
    machine.set_driver("radv", "Mesa 25.1", tg=1000, pp=100000, cache="lost")
    (alert,) = night_after(machine, 3)[1]
    assert [(series.metric, series.change_pct) for series in alert.series] == [("cache_reuse_pct", -100)]
    assert (alert.cause, alert.changed, alert.provisional) == ("unknown", {}, False)
