"""Several GPUs, other backends and forks. Every GPU and every llama.cpp here is a stand-in."""

import json
import threading
import time
from datetime import date
from pathlib import Path

import pytest

from gpubench_ops.doctor import examine
from gpubench_ops.errors import InputError
from gpubench_ops.host.gpus import unmonitored
from gpubench_ops.host.gpus.group import GpuGroup
from gpubench_ops.host.supervisor import supervise
from gpubench_ops.llama.placement import find_placement
from gpubench_ops.night.planning import plan_night
from gpubench_ops.records import Environment, Place, Status, utc_now
from tests import fake_llama
from tests.fake_machine import HOST, stored_results
from tests.llama_jobs import IdleGpu, set_gpus

NIGHT = date(2026, 3, 1)
PAIR = {"left": {"device": "01:00.0"}, "right": {"device": "02:00.0"}}
TWO = "Vulkan0=Intel UHD;Vulkan1=AMD Radeon A;Vulkan2=AMD Radeon B"
SWEEP = {"sweep_ubatches": [8], "sweep_prompt": 8, "generations": []}


class HeldGpu(IdleGpu):
    """A card on which every running fake llama-bench holds so many MiB."""

    def __init__(self, address, mib, used=0):
        super().__init__("Radeon", address=f"0000:{address}", used=used)
        self._mib, self._pids = mib, []

    def look_for_processes(self, pids):
        def is_llama(pid):
            try:
                return b"-SI\0" + fake_llama.__file__.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
            except OSError:
                return False

        self._pids = list(filter(is_llama, pids or ()))[:1]

    def processes(self):
        return dict.fromkeys(self._pids, self._mib)

    def selecting_variables(self):
        return {"VISIBLE": self.identity.address}


@pytest.fixture
def pair(machine, monkeypatch):
    set_gpus(monkeypatch, HeldGpu("01:00.0", 3000), HeldGpu("02:00.0", 1000))
    machine.add_environment("radv", gpu=["right", "left"])
    machine.set_driver("radv", "Mesa 25.1", devices=TWO, sleep_s=0.3)
    machine.write_config(gdn=SWEEP, host={"gpus": PAIR})
    return machine


def test_a_job_on_two_gpus_has_memory_for_each_and_in_total(pair):
    summary = pair.run_night(NIGHT)
    (result,) = stored_results()
    assert (summary.red, result.job.gpu.name) == (False, "left+right")
    peaks = {m.params.get("gpu"): m.value for m in result.measurements if m.unit == "MiB"}
    assert peaks == {None: 4000, "left": 3000, "right": 1000}
    assert {call[call.index("--device") + 1] for call in pair.calls} == {"Vulkan1,Vulkan2"}
    assert "Peak VRAM on each GPU" in summary.report.read_text()
    assert "| quarantined" not in summary.report.read_text()
    assert not [check for check in examine(pair.config, HOST) if check.state == "problem"]


def test_a_job_that_found_only_one_of_its_gpus_gives_no_number(pair):
    pair.set_driver("radv", "Mesa 25.1", devices="Vulkan0=AMD Radeon A")
    pair.run_night(NIGHT)
    assert "not on the 2 configured GPUs" in stored_results()[0].detail


def test_one_busy_member_defers_the_job(pair, monkeypatch):
    set_gpus(monkeypatch, HeldGpu("01:00.0", 1), HeldGpu("02:00.0", 1, used=6000))
    pair.run_night(NIGHT)
    assert [result.status for result in stored_results()] == [Status.DEFERRED]


@pytest.mark.parametrize("member", [0, 1])
def test_a_group_locks_each_member(member):
    cards, events = [HeldGpu("01:00.0", 1), HeldGpu("02:00.0", 1)], []

    def single():
        with supervise(Place(), cards[member], whole_host=False):
            events.append("single")

    with supervise(Place(), GpuGroup(cards), whole_host=False) as supervised:
        (other := threading.Thread(target=single)).start()
        assert supervised.ask(["sh", "-c", "echo $VISIBLE"], "").stdout == "0000:01:00.0,0000:02:00.0\n"
        time.sleep(0.3)
        events.append("group")
    other.join()
    assert events == ["group", "single"]


def test_a_groups_hours_come_on_top_of_its_members(pair):
    for name in PAIR:
        pair.add_environment(name, gpu=name)
    plan = plan_night(pair.write_config(host={"gpus": PAIR}), HOST, None, as_of=utc_now(), resolve=False)
    assert plan.hours * 3600 == pytest.approx(2 * plan.jobs[0].expected_s)


def test_an_unknown_member_is_named(pair):
    pair.add_environment("radv", gpu=["left", "rihgt"])
    with pytest.raises(InputError, match="did you mean 'right'"):
        pair.write_config(host={"gpus": PAIR})


@pytest.mark.parametrize(("backend", "device"), [("sycl", "SYCL0"), ("opencl", "GPUOpenCL")])
@pytest.mark.parametrize("address", [None, "03:00.0"])
def test_any_backend_runs_and_borrows_no_other_gpus_telemetry(machine, monkeypatch, backend, device, address):
    set_gpus(monkeypatch, HeldGpu("01:00.0", 3000))
    monkeypatch.setattr(unmonitored, "PCI_DEVICES", machine.folder / "pci")
    (card := machine.folder / "pci/0000:03:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x8086\n")
    (card / "device").write_text("0x56a0\n")
    listing = "[level_zero:gpu][level_zero:0] Intel(R) oneAPI Unified Runtime, Arc 12.55.8 [1.6.32961+8]"
    (machine.folder / "tools/sycl-ls").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (machine.folder / "tools/sycl-ls").chmod(0o755)
    machine.add_environment("radv", backend=backend)
    machine.set_driver("radv", "", devices=f"{device}=Intel Arc")
    config = machine.write_config(gdn=SWEEP, host={"gpus": {"arc": {"device": address}}})
    assert "| quarantined" not in machine.run_night(NIGHT).report.read_text()
    (result,) = stored_results()
    assert result.status is Status.OK
    assert result.fingerprint.driver == ("Level Zero 1.6.32961+8" if backend == "sycl" else None)
    (peak,) = [m for m in result.measurements if m.unit == "MiB"]
    assert (peak.value, "telemetry" in peak.reason) == (None, True)
    assert not [check for check in examine(config, HOST) if check.state == "problem"]
    machine.set_driver("radv", "", devices="")
    machine.run_night(NIGHT)
    assert stored_results()[-1].status is Status.CPU_FALLBACK


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"cuda": False, "vulkan": True}, Status.OK),  # as ik_llama.cpp prints it
        ({"cuda": False, "vulkan": False}, Status.CPU_FALLBACK),
        ({"backends": "Vulkan"}, Status.CPU_FALLBACK),
    ],
)
def test_an_empty_gpu_info_is_a_fall_back_only_in_builds_that_fill_it(fields, status):
    row = {"gpu_info": "", "n_prompt": 8, "n_gen": 0, "avg_ts": 9.0, "samples_ts": [9.0], **fields}
    environment = Environment(name="ik", backend="vulkan")
    assert (
        find_placement(json.dumps([row], indent=2), environment, gpus=[], device=None, settings={}).status
        is status
    )
