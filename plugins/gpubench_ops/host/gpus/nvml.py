"""NVIDIA GPUs, through NVML."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pynvml

from gpubench_ops.host.gpus.device import MIB, GpuDevice, GpuLost, Identity, Unreadable, if_readable

log = logging.getLogger(__name__)

_NO_NVIDIA_HERE = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_GPU_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


def _call(function: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
    try:
        return function(*arguments, **keywords)
    except pynvml.NVMLError as error:
        kind = GpuLost if error.value in _GPU_LOST else Unreadable
        raise kind(f"NVML: {error}") from error


def _call_newer(newer: Callable[[], Any], older: Callable[[], Any]) -> Any:
    """CUDA 14 drops calls whose successors an older driver does not have yet."""
    try:
        return _call(newer)
    except Unreadable as error:
        if getattr(error.__cause__, "value", None) != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
    return _call(older)


class NvmlDevice(GpuDevice):
    source = "nvml"
    lists_host_pids = True

    def __init__(self, handle: object) -> None:
        self._handle = handle
        bus_id = _call(pynvml.nvmlDeviceGetPciInfo, handle).busId
        self.identity = Identity(
            # NVML pads the PCI domain to eight digits; sysfs and llama.cpp use four.
            address=(bus_id.decode() if isinstance(bus_id, bytes) else bus_id).lower()[-12:],
            name=_call(pynvml.nvmlDeviceGetName, handle),
            vendor="nvidia",
            uuid=if_readable(lambda: _call(pynvml.nvmlDeviceGetUUID, handle)),
        )
        self.shares_host_memory = self._has_no_memory_of_its_own()

    def _memory(self) -> Any:
        # Version 1 counts what the driver reserves; version 2 agrees with nvidia-smi.
        read = partial(pynvml.nvmlDeviceGetMemoryInfo, self._handle)
        return _call_newer(partial(read, version=pynvml.nvmlMemory_v2), read)

    def _has_no_memory_of_its_own(self) -> bool:
        """So a DGX Spark answers."""
        try:
            self._memory()
        except Unreadable as error:
            return bool(getattr(error.__cause__, "value", None) == pynvml.NVML_ERROR_NOT_SUPPORTED)
        return False

    def busy_pct(self) -> float:
        return float(_call(pynvml.nvmlDeviceGetUtilizationRates, self._handle).gpu)

    def used_mib(self) -> float:
        return float(self._memory().used / MIB)

    def total_mib(self) -> float:
        memory = self._memory()
        return float((memory.total - getattr(memory, "reserved", 0)) / MIB)

    def processes(self) -> dict[int, float | None]:
        compute = _call(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handle)
        graphics = if_readable(lambda: _call(pynvml.nvmlDeviceGetGraphicsRunningProcesses, self._handle))
        # A Vulkan process is in both lists. In a container, some drivers give 0 for "cannot tell".
        return {
            p.pid: p.usedGpuMemory / MIB if p.usedGpuMemory else None for p in [*(graphics or []), *compute]
        }

    def power_w(self) -> float:
        return float(_call(pynvml.nvmlDeviceGetPowerUsage, self._handle) / 1000)

    def energy_j(self) -> float:
        return float(_call(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle) / 1000)

    def temperature_c(self) -> float:
        calls = (pynvml.nvmlDeviceGetTemperatureV, pynvml.nvmlDeviceGetTemperature)
        return float(
            _call_newer(*(partial(call, self._handle, pynvml.NVML_TEMPERATURE_GPU) for call in calls))
        )

    def clock_mhz(self) -> float:
        return float(_call(pynvml.nvmlDeviceGetClockInfo, self._handle, pynvml.NVML_CLOCK_SM))

    def throttling(self) -> set[str]:
        calls = (
            pynvml.nvmlDeviceGetCurrentClocksEventReasons,
            pynvml.nvmlDeviceGetCurrentClocksThrottleReasons,
        )
        active = _call_newer(*(partial(call, self._handle) for call in calls))
        return {reason for bit, reason in _THROTTLE_REASONS.items() if active & bit}

    def fingerprint(self) -> dict[str, str | None]:
        handle = self._handle
        limit = if_readable(lambda: _call(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle))
        clock = if_readable(lambda: _call(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM))
        return {
            "gpu_name": self.identity.name,
            "driver": if_readable(lambda: _call(pynvml.nvmlSystemGetDriverVersion)),
            "power_limit_w": f"{limit / 1000:g}" if limit else None,
            "max_clock_mhz": str(clock) if clock else None,
        }

    def selecting_variables(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": self.identity.uuid} if self.identity.uuid else {}


def find() -> list[GpuDevice]:
    try:
        _call(pynvml.nvmlInit)
        count = _call(pynvml.nvmlDeviceGetCount)
    except Unreadable as error:
        # As after a driver upgrade with no reboot.
        if getattr(error.__cause__, "value", None) not in _NO_NVIDIA_HERE:
            log.warning("NVIDIA's driver does not answer. %s", error)
        return []
    devices: list[GpuDevice] = []
    for index in range(count):
        with suppress(Unreadable):  # one GPU that fell off the bus hides no other
            devices.append(NvmlDevice(_call(pynvml.nvmlDeviceGetHandleByIndex, index)))
    return devices
