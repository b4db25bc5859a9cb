"""Samples a GPU and the job's host memory while a process runs."""

import dataclasses
import statistics
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from gpubench_ops.host.family import Family, status_mib
from gpubench_ops.host.gpus.device import GpuDevice, Unreadable
from gpubench_ops.host.vram_watch import VramWatch
from gpubench_ops.records import Telemetry, TracePoint

T = TypeVar("T")

# Short enough to catch an allocation of 5 ms (benchmarks/memory/short_allocations.py). The other intervals are round
# numbers; benchmarks/overhead/sampler_overhead.py measures what they all cost.
_VRAM_INTERVAL_S = 0.001
_RAM_INTERVAL_S = 0.02
_ROUNDS_PER_SENSOR_READING = 5
_ROUNDS_PER_FULL_SCAN = 100
_TRACE_POINTS = 400


class Sampler:
    """Collects one process's telemetry. Make it before the process starts, since it takes a baseline."""

    def __init__(self, gpu: GpuDevice | None, family: Family) -> None:
        self._gpu = gpu
        self._family = family
        self._vram = VramWatch(gpu, family.owns) if gpu else None
        several = gpu.members if gpu and len(gpu.members) > 1 else ()
        self._vram_by_gpu = [VramWatch(member, family.owns) for member in several]
        self._running_before = family.members()
        self._unknown: dict[str, str] = {}
        self._trace: list[TracePoint] = []
        self._throttled: set[str] = set()
        self._recent_vram: float | None = None
        self.latest_vram_mib: float | None = None
        self._peak_ram_mib = 0.0
        self._vram_samples = 0
        self._followed_to_the_end = False
        self._done = threading.Event()
        self._first_energy = self._read("energy_j", gpu.energy_j) if gpu else None
        self._started = time.perf_counter()
        self._threads = [threading.Thread(target=self._follow_ram_and_sensors, daemon=True)]
        if self._vram:  # its own thread, so that a slow sensor never makes it miss a peak
            self._threads.append(threading.Thread(target=self._follow_vram, args=[self._vram], daemon=True))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def finish(self) -> Telemetry:
        self._done.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(5)  # a lost device can block a driver call for ever
        if not self._peak_ram_mib:
            self._unknown["peak_ram_mib"] = "the process ended before it was sampled, or cannot be read"
        if not (self._gpu and self._vram):
            self._unknown["peak_vram_mib"] = "no GPU with telemetry was in use"
            return Telemetry(peak_ram_mib=self._peak_ram_mib or None, unknown=self._unknown)
        return self._gpu_telemetry(self._gpu, self._vram)

    def spent_j(self) -> float | None:
        """Returns the GPU's energy so far: by its counter, or else by its mean power."""
        now = self._read("energy_j", self._gpu.energy_j) if self._gpu else None
        if self._first_energy is not None and now is not None and now > self._first_energy:
            return now - self._first_energy
        powers = [point.power_w for point in self._trace if point.power_w is not None]
        return statistics.fmean(powers) * (time.perf_counter() - self._started) if powers else None

    def _gpu_telemetry(self, gpu: GpuDevice, watch: VramWatch) -> Telemetry:
        elapsed_s = time.perf_counter() - self._started
        if not self._trace:
            self._read_sensors(gpu)
        elif self._recent_vram is not None:
            self._trace.append(TracePoint(at_s=round(elapsed_s, 3), vram_mib=self._recent_vram))
        vram = watch.outcome()
        if not self._followed_to_the_end:
            vram = dataclasses.replace(
                vram, peak_mib=None, source=None, reason="the driver stopped answering"
            )
        if vram.reason:
            self._unknown["peak_vram_mib"] = vram.reason
        powers = [point.power_w for point in self._trace if point.power_w is not None]
        clocks = [point.clock_mhz for point in self._trace if point.clock_mhz is not None]
        temperatures = [point.temperature_c for point in self._trace if point.temperature_c is not None]
        mean_power = statistics.fmean(powers) if powers else None
        energy = self.spent_j()
        total = self._read("total_vram_mib", gpu.total_mib)
        known = {"energy_j": energy, "mean_power_w": mean_power}
        return Telemetry(
            peak_vram_mib=vram.peak_mib,
            vram_source=vram.source,
            vram_by_gpu_mib=tuple(
                one.outcome().peak_mib if vram.peak_mib else None for one in self._vram_by_gpu
            ),
            total_vram_mib=total,
            peak_ram_mib=self._peak_ram_mib or None,
            mean_power_w=mean_power,
            energy_j=energy,
            power_includes_cpu=gpu.power_includes_cpu,
            max_temperature_c=max(temperatures, default=None),
            median_clock_mhz=statistics.median(clocks) if clocks else None,
            throttled=tuple(sorted(self._throttled)),
            other_processes=vram.others,
            others_vram_mib=vram.others_mib,
            sample_interval_ms=1000 * elapsed_s / self._vram_samples if self._vram_samples else None,
            trace=_thinned(self._trace),
            unknown={name: why for name, why in self._unknown.items() if known.get(name) is None},
        )

    def _read(self, field: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except Unreadable as error:
            self._unknown[field] = str(error)
            return None

    def _follow_vram(self, watch: VramWatch) -> None:
        last = False
        while not last:
            last = self._done.is_set()  # a reading after the job has gone shows a baseline that was dirty
            due = time.perf_counter() + _VRAM_INTERVAL_S
            self.latest_vram_mib = now_mib = watch.sample()
            if now_mib is not None:
                self._recent_vram = max(self._recent_vram or 0, now_mib)
            for one in self._vram_by_gpu:
                one.sample()
            self._vram_samples += 1
            time.sleep(max(0.0002, due - time.perf_counter()))
        self._followed_to_the_end = True

    def _follow_ram_and_sensors(self) -> None:
        rounds = 0
        members: set[int] = set()
        while not self._done.is_set():
            # Short commands are over within the first rounds, so those all look for processes.
            if rounds % _ROUNDS_PER_SENSOR_READING == 0 or rounds < 25:
                members = self._family.workers()
                if self._gpu:
                    everyone = (rounds + _ROUNDS_PER_SENSOR_READING) % _ROUNDS_PER_FULL_SCAN == 0
                    self._gpu.look_for_processes(None if everyone else members)
            if self._gpu and rounds % _ROUNDS_PER_SENSOR_READING == 0:
                self._read_sensors(self._gpu)
            self._read_ram(members)
            rounds += 1
            self._done.wait(_RAM_INTERVAL_S)

    def _read_ram(self, members: set[int]) -> None:
        for pid in members:
            # The kernel's high-water mark misses no peak, but an older process set its own before we looked.
            size = status_mib(pid, "VmRSS" if pid in self._running_before else "VmHWM")
            self._peak_ram_mib = max(self._peak_ram_mib, size or 0)

    def _read_sensors(self, gpu: GpuDevice) -> None:
        vram, self._recent_vram = self._recent_vram, None
        self._throttled |= self._read("throttled", gpu.throttling) or set()
        self._trace.append(
            TracePoint(
                at_s=round(time.perf_counter() - self._started, 3),
                vram_mib=vram,
                power_w=self._read("mean_power_w", gpu.power_w),
                temperature_c=self._read("max_temperature_c", gpu.temperature_c),
                clock_mhz=self._read("median_clock_mhz", gpu.clock_mhz),
            )
        )


def _thinned(trace: list[TracePoint]) -> tuple[TracePoint, ...]:
    """Shortens a trace, keeping each stretch's point of highest memory so that the peak stays in it."""
    step = -(-len(trace) // _TRACE_POINTS)
    stretches = (trace[start : start + step] for start in range(0, len(trace), step))
    return tuple(max(stretch, key=lambda point: point.vram_mib or 0) for stretch in stretches)
