"""Starting a device, and what torch and the kernel say about this process's memory."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import platform
import time
from pathlib import Path
from typing import Any

import torch

MIB = 2**20
M_MMAP_THRESHOLD = -3
LINGER_S = 0.1
# They change which kernels run, and so how much memory a step takes.
LIBRARIES = ("transformers", "mamba_ssm", "causal_conv1d")


class BadInputError(Exception):
    """The user's model or data cannot be used."""


class NoGpuError(Exception):
    pass


def start(kind: str) -> torch.device:
    if kind == "cpu":
        # glibc moves this threshold as it goes and keeps freed blocks, which makes the peak a matter of luck.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 * 1024)
    elif not torch.cuda.is_available():
        raise NoGpuError(f"torch {torch.__version__} sees no GPU")
    torch.manual_seed(0)
    return torch.device(kind)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _host_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    sizes = dict(line.split()[:2] for line in lines if line.startswith("Vm"))
    # Sandboxed kernels may keep no high-water mark.
    return int(sizes.get(f"{field}:", sizes["VmRSS:"])) / 1024


def forget_host_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def in_use_mib(device: torch.device) -> float:
    return torch.cuda.memory_allocated() / MIB if device.type == "cuda" else _host_mib("VmRSS")


def peaks(device: torch.device) -> dict[str, Any]:
    if device.type != "cuda":
        return {"peak_ram_mib": _host_mib("VmHWM")}
    torch.cuda.synchronize()
    time.sleep(LINGER_S)  # Torch still holds its peak, so even a slow sampler sees it.
    return {
        "allocated_mib": torch.cuda.max_memory_allocated() / MIB,
        "reserved_mib": torch.cuda.max_memory_reserved() / MIB,
    }


def describe(device: str) -> dict[str, Any]:
    """Starts the device and reports versions. It does nothing else, so its peak is that of the bare context."""
    started = start(device)
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for library in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    card_mib = torch.cuda.mem_get_info()[1] / MIB if started.type == "cuda" else None
    torch.empty(1, device=started)
    return {"versions": versions, "card_mib": card_mib, **peaks(started)}
