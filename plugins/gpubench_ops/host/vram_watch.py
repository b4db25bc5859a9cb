"""Follows a GPU's memory, and decides which figure is the job's own."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gpubench_ops.host.family import describe
from gpubench_ops.host.gpus.device import GpuDevice, Unreadable, if_readable
from gpubench_ops.records.job import IDLE_MIB

_STEADY_MIB = 8
_SETTLE_LIMIT_S = 15


def settled_baseline(gpu: GpuDevice) -> float:
    """The memory in use once it has stopped moving: the last job's may take seconds to be released."""
    started = since = time.monotonic()
    level = gpu.used_mib()
    while (now := time.monotonic()) - since < (0.02 if level < IDLE_MIB else 1.0):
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
        self._own_peak = self._rise_peak = 0.0
        self._baseline: float | None = None
        self._no_baseline = ""
        try:
            self._baseline = settled_baseline(gpu)
        except Unreadable as error:
            self._no_baseline = str(error)
        gpu.look_for_processes(None)
        self._held_at_start = self._sample_processes()
        self._there_before = set(self._other_peaks)

    def _sample_processes(self) -> float:
        own = 0.0
        for pid, mib in (if_readable(self._gpu.processes) or {}).items():
            if pid not in self._is_ours:
                self._is_ours[pid] = self._owns(pid)
                self._names[pid] = describe(pid)
            if self._is_ours[pid]:
                own += mib or 0
            else:
                self._other_peaks[pid] = max(self._other_peaks.get(pid, 0), mib or 0)
        self._own_peak = max(self._own_peak, own)
        return own

    def sample(self) -> float | None:
        """Takes one reading, and returns the best guess at the job's memory now."""
        own = self._sample_processes()
        rise = None
        if self._baseline is not None and (used := if_readable(self._gpu.used_mib)) is not None:
            rise = max(0, used - self._baseline)
            self._rise_peak = max(self._rise_peak, rise)
        return own if self._own_peak else rise

    def outcome(self) -> VramOutcome:
        others = dict(self._other_peaks)
        newcomers = set(others) - self._there_before
        # ROCm's allocations do not always show in fdinfo; a figure far under the device's rise is partial.
        partial = self._gpu.source == "amdgpu" and not newcomers and self._own_peak < self._rise_peak / 2
        peak, source, reason = None, None, None
        if self._own_peak and not partial:
            peak, source = self._own_peak, f"{self._gpu.source}: the job's processes"
        elif len(newcomers) > 1:
            reason = "several processes started on the GPU, and none is known to be the job's"
        else:
            # In a container the driver lists the host's pids, so a lone newcomer is the job itself.
            others = {pid: mib for pid, mib in others.items() if pid not in newcomers}
            if self._baseline is None:
                reason = f"no figure for the job's processes, and {self._no_baseline}"
            elif self._rise_peak <= _STEADY_MIB:
                reason = "the job was not seen on the GPU"
            else:
                peak, source = self._rise_peak, f"{self._gpu.source}: device total over a settled baseline"
        # Other users' processes may be hidden, but their memory is in the baseline.
        unlisted = None if self._baseline is None else max(0, self._baseline - self._held_at_start)
        return VramOutcome(
            peak,
            source,
            reason,
            others=tuple(
                f"{self._names[pid]}{f', {mib:.0f} MiB' if mib else ''}" for pid, mib in others.items()
            ),
            others_mib=max(sum(others.values()), unlisted or 0) if others else unlisted,
        )
