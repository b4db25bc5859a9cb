"""Which memory is the job's, on a simulated GPU."""

import itertools
import time

import pytest

from gpubench_ops.host import vram_watch
from gpubench_ops.host.gpus.device import Unreadable
from gpubench_ops.host.vram_watch import VramWatch, settled_baseline

OURS, ALSO_OURS, STRANGER, ANOTHER = 5_000_001, 5_000_002, 5_000_003, 5_000_004


class SimulatedGpu:
    source = "simulated"
    lists_host_pids = True
    may_list_too_little = False

    def __init__(self, used, listed):
        self.used, self.listed = used, listed

    def used_mib(self):
        if self.used is None:
            raise Unreadable("Not Supported")
        return self.used

    def processes(self):
        return self.listed

    def look_for_processes(self, pids):
        pass


@pytest.fixture(autouse=True)
def _on_a_real_host(monkeypatch):
    monkeypatch.setattr(vram_watch, "sees_host_pids", lambda: True)
    monkeypatch.setattr(vram_watch, "_STEADY_FOR_S", 0.02)


@pytest.fixture
def _in_a_container(monkeypatch):
    monkeypatch.setattr(vram_watch, "sees_host_pids", lambda: False)


def outcome(start, *moments, **traits):
    """Each moment is the device's total, and the listed processes."""
    gpu = SimulatedGpu(*start)
    vars(gpu).update(traits)
    watch = VramWatch(gpu, lambda pid: pid in (OURS, ALSO_OURS))
    for gpu.used, gpu.listed in moments:
        watch.sample()
    return watch.outcome()


def test_our_processes_are_summed_at_each_moment_and_others_are_noted():
    seen = outcome(
        (900, {STRANGER: 900}),
        (1400, {STRANGER: 900, OURS: 500}),
        (4600, {STRANGER: 4000, OURS: 200, ALSO_OURS: 400}),
    )
    assert (seen.peak_mib, seen.source) == (600, "simulated: the job's processes")
    assert (seen.others, seen.others_mib) == ((f"process (pid {STRANGER}), 4000 MiB",), 4000)


def test_a_process_figure_needs_no_device_total():
    assert outcome((None, {}), (None, {OURS: 700})).peak_mib == 700


@pytest.mark.parametrize("listed", [{}, {OURS: None}], ids=["no list", "no figure"])
def test_without_a_process_figure_the_rise_over_the_baseline_is_used(listed):
    seen = outcome((300, {}), (1300, listed), (300, {}))
    assert (seen.peak_mib, seen.source) == (1000, "simulated: device total over a settled baseline")
    assert (seen.others, seen.others_mib) == ((), 300)


@pytest.mark.usefixtures("_in_a_container")
def test_in_a_container_a_lone_new_pid_is_the_job_and_two_are_nobodys():
    alone = outcome((0, {}), (1008, {STRANGER: 1000}))
    assert (alone.peak_mib, alone.others) == (1008, ())
    crowded = outcome((0, {}), (1500, {STRANGER: 1000, ANOTHER: 500}))
    assert (crowded.peak_mib, len(crowded.others)) == (None, 2)


@pytest.mark.parametrize(
    ("start", "moment"),
    [((0, {}), {STRANGER: 3000}), ((0, {}), {STRANGER: None}), ((100, {STRANGER: 100}), {STRANGER: 2000})],
    ids=["starts", "starts with no figure", "grows"],
)
def test_a_strangers_memory_is_never_the_jobs(start, moment):
    seen = outcome(start, (3000, moment))
    assert seen.peak_mib is None
    assert "other processes changed" in seen.reason
    assert len(seen.others) == 1


def test_a_desktop_that_stirs_a_little_does_not_spoil_the_figure():
    assert outcome((200, {STRANGER: 200}), (60_230, {STRANGER: 230})).peak_mib == 60_030


def test_a_baseline_that_is_released_during_the_run_gives_no_figure():
    seen = outcome((45_719, {}), (68_014, {}), (14, {}))
    assert seen.peak_mib is None
    assert "baseline held 45705 MiB" in seen.reason


def test_the_baseline_waits_for_the_last_job_to_be_released(monkeypatch):
    gpu = SimulatedGpu(0, {})
    readings = itertools.chain([45_719, 45_719, 30_000, 30_000, 9000], itertools.repeat(14))
    gpu.used_mib = lambda: next(readings)
    monkeypatch.setattr(vram_watch, "_STEADY_FOR_S", 10)
    assert settled_baseline(gpu) == 14


def test_a_baseline_that_never_settles_is_a_reason(monkeypatch):
    monkeypatch.setattr(vram_watch, "_SETTLE_LIMIT_S", 0.01)
    monkeypatch.setattr(vram_watch, "_STEADY_FOR_S", 10)
    seen = outcome((0, {}), (0, {}), used_mib=lambda: time.monotonic() * 1e6)
    assert seen.peak_mib is None
    assert "did not settle" in seen.reason


def test_a_job_that_never_touched_the_gpu_has_no_figure_rather_than_zero():
    seen = outcome((14, {}), (16, {}))
    assert (seen.peak_mib, seen.reason) == (None, "the job was not seen on the GPU")


def test_a_figure_that_lacks_rocms_allocations_is_not_used():
    assert outcome((14, {}), (24_014, {OURS: 5}), may_list_too_little=True).peak_mib == 24_000
    crowded = outcome((14, {}), (26_014, {OURS: 5, STRANGER: 2000}), may_list_too_little=True)
    assert crowded.peak_mib is None
