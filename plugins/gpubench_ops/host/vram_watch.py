"""Follows a GPU's memory, and decides which figure is the job's own."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.host.family import describe
from gpubench_ops.host.gpus.device import GpuDevice, Unreadable, if_readable
from gpubench_ops.records.job import IDLE_MIB

# These four are chosen by judgement, not fitted; tests/host/test_vram_watch.py holds the cases they serve.
_STEADY_MIB = 8  # a total that moves less than this stands still
_SETTLE_LIMIT_S = 15
_STEADY_FOR_S = 1.0
_TOLERATED_SHARE = 0.02  # of the job's figure, for what else moved in the device's total
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel


def sees_host_pids() -> bool:
    try:
        return str(Path("/proc/self/ns/pid").readlink()) == _FIRST_PID_NAMESPACE
    except OSError:
        return False


def settled_baseline(gpu: GpuDevice) -> float:
    """Waits until the GPU's memory in use stands still, and returns it: the last job's may linger."""
    started = since = time.monotonic()
    level = gpu.used_mib()
    while (now := time.monotonic()) - since < (0.02 if level < IDLE_MIB else _STEADY_FOR_S):
        if now - started > _SETTLE_LIMIT_S:
            raise Unreadable(f"the GPU's memory did not settle in {_SETTLE_LIMIT_S} s")
        time.sleep(0.01)
        if abs((used := gpu.used_mib()) - level) > _STEADY_MIB:
            level, since = used, time.monotonic()
    return level


@dataclass(frozen=True)
class VramOutcome:
    peak_mib: float | None
    source: str | None
    reason: str | None  # why there is no peak
    others: tuple[str, ...]
    others_mib: float | None


class VramWatch:
    def __init__(self, gpu: GpuDevice, owns: Callable[[int], bool]) -> None:
        self._gpu = gpu
        self._owns = owns
        self._is_ours: dict[int, bool] = {}
        self._names: dict[int, str] = {}
        self._other_peaks: dict[int, float] = {}
        self._others_at_start: dict[int, float] = {}
        self._own_peak = self._rise_peak = self._deepest_fall = self._others_moved = 0.0
        self._baseline: float | None = None
        self._no_baseline = ""
        try:
            self._baseline = settled_baseline(gpu)
        except Unreadable as error:
            self._no_baseline = str(error)
        gpu.look_for_processes(None)
        self._own_at_start = self._sample_processes()
        self._others_at_start = dict(self._other_peaks)

    def _sample_processes(self) -> float:
        listed = if_readable(self._gpu.processes)
        if listed is None:
            return 0
        own = 0.0
        for pid, mib in listed.items():
            if pid not in self._is_ours:
                self._is_ours[pid] = self._owns(pid)
                self._names[pid] = describe(pid)
            if self._is_ours[pid]:
                own += mib or 0
            else:
                self._other_peaks[pid] = max(self._other_peaks.get(pid, 0), mib or 0)
        moved = sum(abs((listed.get(pid) or 0) - mib) for pid, mib in self._others_at_start.items())
        self._others_moved = max(self._others_moved, moved)
        self._own_peak = max(self._own_peak, own)
        return own

    def sample(self) -> float | None:
        """Takes one reading, and returns the best guess at the job's memory now."""
        own = self._sample_processes()
        rise = None
        if self._baseline is not None and (used := if_readable(self._gpu.used_mib)) is not None:
            rise = max(0, used - self._baseline)
            self._rise_peak = max(self._rise_peak, rise)
            self._deepest_fall = max(self._deepest_fall, self._baseline - used)
        return own if self._own_peak else rise

    def outcome(self) -> VramOutcome:
        others = dict(self._other_peaks)
        newcomers = [pid for pid in others if pid not in self._others_at_start]
        # NVML lists the host's pids also in a container, where a lone newcomer must be the job itself.
        if len(newcomers) == 1 and not self._own_peak and self._lists_foreign_pids():
            del others[newcomers.pop()]
        peak, source, reason = self._choose_peak([others[pid] for pid in newcomers])
        # Other users' processes may be hidden, but their memory is in the baseline.
        unlisted = None if self._baseline is None else max(0, self._baseline - self._own_at_start)
        # Two processes that share a buffer both list it, though the device holds it once.
        listed_twice = 0 if unlisted is None else max(0, sum(self._others_at_start.values()) - unlisted)
        return VramOutcome(
            peak,
            source and f"{self._gpu.source}: {source}",
            reason,
            others=tuple(
                f"{self._names[pid]}{f', {mib:.0f} MiB' if mib else ''}" for pid, mib in others.items()
            ),
            others_mib=max(sum(others.values()) - listed_twice, unlisted or 0) if others else unlisted,
        )

    def _lists_foreign_pids(self) -> bool:
        return self._gpu.lists_host_pids and not any(self._is_ours.values()) and not sees_host_pids()

    def _choose_peak(self, newcomers_mib: list[float]) -> tuple[float | None, str | None, str | None]:
        """Returns the peak and its source, or else the reason for having none."""
        others_moved = self._others_moved + sum(newcomers_mib)
        # A figure far under the device's rise lacks what the driver does not account to processes.
        partial = self._gpu.may_list_too_little and self._own_peak < (self._rise_peak - others_moved) / 2
        if self._own_peak and not partial:
            return self._own_peak, "the job's processes", None
        tolerated = max(_STEADY_MIB, _TOLERATED_SHARE * self._rise_peak)
        if self._baseline is None:
            reason = self._no_baseline
        elif others_moved > tolerated or 0 in newcomers_mib:
            reason = "other processes changed the device's total"
        elif self._deepest_fall > tolerated:
            reason = f"the baseline held {self._deepest_fall:.0f} MiB that were released later"
        elif self._rise_peak <= _STEADY_MIB:
            return None, None, "the job was not seen on the GPU"
        else:
            return self._rise_peak, "device total over a settled baseline", None
        return None, None, f"no figure for the job's processes, and {reason}"
