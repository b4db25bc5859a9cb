"""Reads facts about the host: its part of a fingerprint, and how many compilers it can run."""

import os
import platform
import re
from pathlib import Path

import psutil

_BYTES_PER_COMPILER = 1536 * 2**20  # a rule of thumb, not a measurement; `build_jobs` overrides it
# The rest of the kernel's command line names disks, and changes without meaning.
_KERNEL_OPTION = re.compile(
    r"(amd|intel)_(iommu|pstate)|iommu|(amd)?ttm\.|amdgpu\.|nvidia|mitigations|transparent_hugepage"
)


def _text(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def cpu_name() -> str:
    named = re.search(r"^model name\s*:\s*(.+)", _text("/proc/cpuinfo"), re.MULTILINE)
    return named[1] if named else platform.machine()


def compile_jobs() -> int:
    """Returns how many compilers the CPUs and the memory allow, within a container's limits too."""
    cpus, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
    if quota := re.fullmatch(r"(\d+) (\d+)", _text("/sys/fs/cgroup/cpu.max")):
        cpus = min(cpus, -(-int(quota[1]) // int(quota[2])))
    if (limit := _text("/sys/fs/cgroup/memory.max")).isdigit():
        memory = min(memory, int(limit))
    return max(1, min(cpus, memory // _BYTES_PER_COMPILER))


def host_room_mib() -> float:
    """Returns the memory that a new process can take, within a container's limit too."""
    room = psutil.virtual_memory().available
    if (limit := _text("/sys/fs/cgroup/memory.max")).isdigit():
        anonymous = re.search(r"^anon (\d+)", _text("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
        room = min(room, int(limit) - (int(anonymous[1]) if anonymous else 0))
    return room / 2**20


def machine_fingerprint() -> dict[str, str | None]:
    options = sorted(word for word in _text("/proc/cmdline").split() if _KERNEL_OPTION.match(word))
    governor = _text("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
    profile = _text("/sys/firmware/acpi/platform_profile")
    return {
        "kernel": platform.release(),
        "kernel_options": " ".join(options) or "none",
        "cpu": f"{cpu_name()} x{psutil.cpu_count()}",
        "cpu_governor": " ".join(filter(None, [governor, profile])) or None,
        "ram_gib": f"{psutil.virtual_memory().total / 2**30:.0f}",
    }
