"""Whole nights with a control, on Vulkan. The fake llama.cpp lets a build set its speed and its kernels' times."""

import shutil
from datetime import timedelta

import pytest

from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.warehouse import open_warehouse
from tests.fake_machine import HOST, at_one, stored_results


class Nights:
    def __init__(self, machine):
        self.machine, self.date = machine, utc_now().date() - timedelta(days=6)

    def run(self, build=None):
        """`build` upgrades the environment's own llama.cpp in place; variables may follow its name."""
        self.date += timedelta(days=1)
        if build:
            self.machine._programs(self.machine.folder / "own", build)
        else:
            self.machine.commit(at_one(self.date) - timedelta(hours=1))
        self.machine.run_night(self.date)
        warehouse = open_warehouse()
        follow_up_night(self.machine.config, warehouse, HOST, within_window=False)
        with warehouse.reading() as session:
            return list_alerts(session).alerts

    def controls(self):
        results = (
            r for r in stored_results() if r.job.purpose is Purpose.CONTROL and r.job.night == self.date
        )
        return {result.fingerprint.build for result in results}


@pytest.fixture
def nights(machine):
    return Nights(machine)


def test_the_control_stays_the_same_build_and_can_be_turned_off(machine, nights):
    machine.add_environment("radv", builds=True)
    machine.write_config()
    nights.run()
    assert nights.controls() == set()
    first = stored_results()[0].fingerprint.build
    for _ in range(2):
        assert nights.run() == ()
        assert nights.controls() == {first}
    machine.write_config(alerts={"control": False})
    nights.run()
    assert nights.controls() == set()


def test_a_kernel_that_throughput_hides_is_named_from_a_kept_copy(machine, nights):
    machine.write_config(gdn={"kernel_prompt": 8})
    for _ in range(2):
        nights.run("0123abc")
    (alert,) = nights.run("4567def FAKE_LLAMA_KERNEL_US=300")
    assert "0123abc" in nights.controls()
    assert (alert.cause, alert.changed["build"]) == ("code", ("0123abc", "4567def"))
    assert {series.metric for series in alert.series} == {"gpu_us", "kernel_us"}
    (kernel,) = alert.kernels
    assert kernel.startswith("GATED_DELTA_NET (+20.0%, +") and "% to +" in kernel


def test_without_its_kept_copy_a_series_falls_back_to_history_and_says_so(nights, home):
    for _ in range(3):
        nights.run("0123abc")
    shutil.rmtree(home / "builds/kept")
    (alert,) = nights.run("4567def FAKE_LLAMA_PP=700")
    assert alert.changed == {"build": ("0123abc", "4567def")}
    assert "no older build could be run" in alert.series[0].evidence
