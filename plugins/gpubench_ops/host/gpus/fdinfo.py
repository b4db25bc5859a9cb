"""The memory of one DRM client, from /proc/PID/fdinfo/FD."""

import re
from dataclasses import dataclass

_MIB_PER_UNIT = {"": 2**-20, "KiB": 2**-10, "MiB": 1.0, "GiB": 2.0**10}
_SIZE = re.compile(r"([0-9]{1,20})\s*(KiB|MiB|GiB|)")


@dataclass(frozen=True)
class DrmClient:
    address: str | None
    client_id: str | None
    memory_mib: float | None  # VRAM and GTT: on an APU the model sits in GTT


def parse_fdinfo(text: str) -> DrmClient:
    fields = {
        name.strip(): value.strip() for name, _, value in (line.partition(":") for line in text.splitlines())
    }
    sizes = []
    for region in ("vram", "gtt"):
        # New kernels print the same figure under both names.
        value = fields.get(f"drm-resident-{region}") or fields.get(f"drm-memory-{region}", "")
        if size := _SIZE.fullmatch(value):
            sizes.append(int(size[1]) * _MIB_PER_UNIT[size[2]])
    return DrmClient(fields.get("drm-pdev"), fields.get("drm-client-id"), sum(sizes) if sizes else None)
