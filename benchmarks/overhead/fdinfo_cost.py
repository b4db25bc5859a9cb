"""What does one sample of an AMD GPU's memory cost, with one other client and with 30?

The sysfs and /proc trees are simulated, as plain files. So this measures gpubench's own work, and not the kernel's for
a real fdinfo. Looking for everybody, every 2 s, is included. The target is a cost that does not grow with the clients.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common.targets import say, target
from gpubench_ops.host.gpus import amdgpu
from gpubench_ops.host.machine import cpu_name

_SAMPLES = 2000  # at one a millisecond, from one search for everybody to the next
_FIELDS = [
    f"drm-{kind}-{region}" for kind in ("total", "shared", "resident", "memory") for region in ("vram", "gtt")
]


def simulate(root: Path, clients: int) -> None:
    card = root / "sys/class/drm/card0/device"
    card.mkdir(parents=True)
    (card / "uevent").write_text("DRIVER=amdgpu\nPCI_ID=1002:1586\nPCI_SLOT_NAME=0000:c1:00.0\n")
    for region in ("vram", "gtt"):
        (card / f"mem_info_{region}_used").write_text("1000000")
    for pid in range(1, clients + 2):
        for name in ("fd", "fdinfo"):
            (root / f"proc/{pid}/{name}").mkdir(parents=True)
        (root / f"proc/{pid}/fd/3").symlink_to("/dev/dri/renderD128")
        lines = [f"drm-client-id:\t{pid}", *(f"{field}:\t2048 KiB" for field in _FIELDS)]
        (root / f"proc/{pid}/fdinfo/3").write_text("\n".join(lines))


def sample_us(clients: int, *, everybody: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        simulate(Path(folder), clients)
        (gpu,) = amdgpu.find(Path(folder))
        started = time.process_time()
        gpu.look_for_processes(None)
        gpu.look_for_processes({1})
        for _ in range(_SAMPLES):
            if everybody:
                gpu.look_for_processes(None)
            if len(gpu.processes()) != clients + 1 or not gpu.used_mib():
                sys.exit("a client was missed")
        return 1e6 * (time.process_time() - started) / _SAMPLES


def main() -> int:
    one, thirty = sample_us(1, everybody=False), sample_us(30, everybody=False)
    say(f"{cpu_name()}: {one:.0f} us with 1 other client, and {thirty:.0f} us with 30")
    say(f"searching and reading all 30 at every sample would take {sample_us(30, everybody=True):.0f} us")
    return not target(
        f"30 clients cost {thirty / one:.2f} times as much as one; at most 1.5", thirty / one <= 1.5
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    sys.exit(main())
