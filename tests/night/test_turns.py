"""Whole nights on a CPU whose fake llama-bench sways by 5% a pair, and whose fake server is steady."""

import pytest

from gpubench_ops.alerts.detection import analyse
from gpubench_ops.alerts.wording import title
from gpubench_ops.records import WATCHED_PURPOSES, Purpose
from gpubench_ops.records.change import IN_TURNS
from gpubench_ops.warehouse import open_warehouse
from tests.fake_machine import stored_results
from tests.night.test_output_and_server import SERVER, night_after

GENERATION = {"prompts": [], "threads": 1}


def in_turns(suite):
    return [one for one in stored_results(suite) if one.measurements[0].metric.endswith(IN_TURNS)]


@pytest.fixture
def on_a_cpu(machine):
    machine.add_environment("radv", builds=True, backend="cpu")
    machine.set_driver("radv", "none", devices="", sleep_s=0.08, sway=0.025)
    return machine


def test_the_proof_of_a_noisy_series_takes_turns_and_says_so(on_a_cpu, monkeypatch):
    on_a_cpu.write_config(gdn=GENERATION)
    for days_ago in (4, 3, 2, 1):
        assert night_after(on_a_cpu, days_ago, {"load_s": days_ago})[1] == ()
    commit = on_a_cpu.commit
    monkeypatch.setattr(on_a_cpu, "commit", lambda at, load_s, **_: commit(at, tg=load_s))
    commits, (alert,), _ = night_after(on_a_cpu, 0, {"load_s": 1000}, {"load_s": 750}, {"load_s": 750})
    assert commits[1][:7] in title(alert) and alert.bisection.proof.method == "turns"
    assert alert.series[0].change_pct == pytest.approx(-25) and "taking turns" in alert.series[0].evidence
    assert not {one.job.purpose for one in in_turns("gdn")} & set(WATCHED_PURPOSES)


def test_the_servers_control_takes_its_closer_look_in_turns(on_a_cpu, monkeypatch):
    monkeypatch.setattr("gpubench_ops.experiments.control.NOISY_PAIR", 0)
    monkeypatch.setattr("gpubench_ops.experiments.control.looks_changed", lambda *_: True)
    monkeypatch.setattr(
        "gpubench_ops.experiments.turns.turns_agree", lambda *_: True
    )  # threads sleep unevenly
    monkeypatch.setattr("tests.night.test_output_and_server.follow_up_night", lambda *_, **__: None)
    on_a_cpu.write_config(suites={"server": SERVER | {"threads": 1}})
    night_after(on_a_cpu, 4, {})
    analyse(open_warehouse(), on_a_cpu.config.alerts)
    night_after(on_a_cpu, 3, {"load_s": 2})
    old, new = sorted(in_turns("server"), key=lambda one: one.job.position.side == "new")
    assert (
        old.job.purpose is new.job.purpose is Purpose.CONTROL
        and old.fingerprint.build != new.fingerprint.build
    )
    assert {one.metric for one in new.measurements if one.value} == {
        f"{name}{IN_TURNS}" for name in ("ttft_ms", "tpot_ms", "tokens_per_s")
    }
