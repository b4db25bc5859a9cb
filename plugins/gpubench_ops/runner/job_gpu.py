"""Finds the device that a job's configured GPU, or group of GPUs, is on this machine."""

from gpubench_ops.host.gpus import select_gpu
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.host.gpus.group import GpuGroup
from gpubench_ops.llama.backends import monitored_vendors
from gpubench_ops.records import Backend, Gpu


def device_of(gpu: Gpu, backend: Backend) -> GpuDevice | None:
    """Returns None for the CPU, and where nothing says which device it is. Raises JobFailed if one is missing."""
    if gpu.members:
        return GpuGroup([found for member in gpu.members if (found := select_gpu(member.device))])
    # The machine's only GPU with telemetry is not the one that SYCL drives.
    return select_gpu(gpu.device) if backend != "cpu" and (gpu.device or monitored_vendors(backend)) else None
