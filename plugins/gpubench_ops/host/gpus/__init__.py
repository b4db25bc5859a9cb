"""The GPUs of this machine. A new telemetry source is a module and a line in SOURCES."""

from collections.abc import Callable

from gpubench_ops.errors import BadEnvironment, GpuMissing
from gpubench_ops.host.gpus import amdgpu, nvml, unmonitored
from gpubench_ops.host.gpus.device import GpuDevice

SOURCES: list[Callable[[], list[GpuDevice]]] = [nvml.find, amdgpu.find]


def find_gpus() -> list[GpuDevice]:
    return [device for find in SOURCES for device in find()]


def select_gpu(device: str | None) -> GpuDevice | None:
    """The GPU with this PCI address or UUID; given neither, the only GPU. None where there is no telemetry."""
    present = find_gpus()
    if device is None and len(present) <= 1:
        return present[0] if present else None
    for gpu in present:
        names = (gpu.identity.address, gpu.identity.address.removeprefix("0000:"), gpu.identity.uuid or "?")
        if device and device.lower() in (name.lower() for name in names):
            return gpu
    if device and (other := unmonitored.at_address(device)):
        return other
    listing = ", ".join(f"{gpu.identity.address} ({gpu.identity.name})" for gpu in present) or "none"
    if device:
        raise GpuMissing(f"GPU {device} is not there; found: {listing}")
    raise BadEnvironment(f"there are several GPUs, so name one by its address; found: {listing}")
