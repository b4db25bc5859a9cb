"""What amdgpu's binary `gpu_metrics` table says of an APU. The layouts are the kernel's kgd_pp_interface.h."""

import struct
import time

_POWER, _HEAT = "power cap", "thermal slowdown"
_FLAGS_AT, _POWER_FLAGS, _HEAT_FLAGS = 120, 0xFF, 0xFFFF << 32  # from version 2.2 on
_COUNTERS_AT = 228  # in version 3.0: for how long each limit has held it back
_COUNTERS = (_HEAT, _POWER, _POWER, _POWER, _HEAT, _HEAT, _HEAT)
_SAME_RUN_S = 2
_DRAM_READS_AT = 94  # in version 3.0


def is_of_an_apu(table: bytes) -> bool:
    """Format 1 is that of discrete cards."""
    return table[2:3] in (b"\2", b"\3")


def dram_reads_mb_s(table: bytes) -> int | None:
    """Of the whole chip. The figure wraps around at 65,536."""
    is_there = tuple(table[2:4]) == (3, 0) and len(table) >= _DRAM_READS_AT + 2
    return int(struct.unpack_from("<H", table, _DRAM_READS_AT)[0]) if is_there else None


class ApuThrottling:
    def __init__(self) -> None:
        self._counters: tuple[int, ...] = ()
        self._read_at = 0.0

    def reasons(self, table: bytes) -> set[str] | None:
        """Returns None for a table that does not say."""
        version = tuple(table[2:4])
        if (2, 2) <= version < (3, 0) and len(table) >= _FLAGS_AT + 8:
            (flags,) = struct.unpack_from("<Q", table, _FLAGS_AT)
            found = {why for why, mask in ((_POWER, _POWER_FLAGS), (_HEAT, _HEAT_FLAGS)) if flags & mask}
            return None if flags == 2**64 - 1 else found  # the kernel fills what it does not know with ones
        if version != (3, 0) or len(table) < _COUNTERS_AT + 4 * len(_COUNTERS):
            return None
        before = self._counters if time.monotonic() - self._read_at < _SAME_RUN_S else ()
        self._counters = struct.unpack_from(f"<{len(_COUNTERS)}I", table, _COUNTERS_AT)
        self._read_at = time.monotonic()
        return {why for why, old, new in zip(_COUNTERS, before, self._counters, strict=False) if new != old}
