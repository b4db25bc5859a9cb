"""The host's own part of a fingerprint."""

import platform
import re
from pathlib import Path

import psutil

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
