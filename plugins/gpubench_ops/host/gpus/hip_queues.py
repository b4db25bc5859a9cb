"""Tells a working GPU from one that only an idle HIP process keeps at 100% busy.

On RDNA 3 and 4, ROCm's open queues can hold the reading there until their process ends. Their work is in no fdinfo.
"""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

_WINDOW_S, _LOOKS = 1.0, 10
# Chosen by judgement. A process that feeds a GPU submits kernels, and spins while it waits for them.
_WORKING_CPUS = 0.05
_WORKING_ENGINES = 0.3


def queue_holders(root: Path, gpu_ids: Collection[str]) -> set[int]:
    """Returns the host's pids of the processes that have a compute queue on a GPU, whoever owns them."""
    pids = set()
    for path in (root / "sys/class/kfd/kfd/proc").glob("[0-9]*/queues/*/gpuid"):
        with suppress(OSError, ValueError):
            if path.read_text().strip() in gpu_ids:
                pids.add(int(path.parents[2].name))
    return pids


def _cpu_s(proc: Path, pids: Collection[int]) -> float | None:
    """None if one of them cannot be seen, as from inside a container."""
    try:
        stats = [(proc / str(pid) / "stat").read_bytes().rpartition(b")")[2].split() for pid in pids]
    except OSError:
        return None
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def nobody_works(
    proc: Path,
    holders: Collection[int],
    engines_s: Callable[[], float],
    moves_data: Callable[[], bool | None],
) -> bool:
    """Watches for a moment. Any sign of work counts, and so does having no way to see the holders' work."""
    cpu_before, engines_before, traffic = _cpu_s(proc, holders), engines_s(), []
    for _ in range(_LOOKS):
        time.sleep(_WINDOW_S / _LOOKS)
        traffic.append(moves_data())
    cpu_after = _cpu_s(proc, holders)
    if any(traffic) or engines_s() - engines_before >= _WORKING_ENGINES * _WINDOW_S:
        return False
    if cpu_before is None or cpu_after is None:
        return None not in traffic
    return cpu_after - cpu_before < _WORKING_CPUS * _WINDOW_S
