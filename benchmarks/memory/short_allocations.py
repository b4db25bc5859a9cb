"""Does the sampler catch 100 of 100 allocations that are held for 5 ms, and how many does nvidia-smi catch?

One supervised process makes them, each of a size of its own. An allocation counts as caught if its size, over the
idle CUDA context, is in the trace that is stored with any run. The same rule judges a 2-second nvidia-smi poll.
It needs an NVIDIA GPU.
"""

import argparse
import itertools
import signal
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common.targets import say, target
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.host.supervisor import Command, Finished, supervise
from gpubench_ops.records import Place

STEP_MIB = 8  # the driver's own books move by 2 MiB
SIZES_MIB = [32 + STEP_MIB * number for number in range(100)]
SLOWEST_MS = 2.0


def caught(readings: Sequence[float]) -> list[int]:
    """The most common reading is the idle context."""
    idle = statistics.mode(readings) if readings else 0
    return [size for size in SIZES_MIB if any(abs(mib - idle - size) < STEP_MIB / 2 for mib in readings)]


def allocate_beside_poll(gpu: GpuDevice) -> tuple[Finished, list[float]]:
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "-l", "2"]
    argv = [
        sys.executable,
        str(Path(__file__).resolve().with_name("brief_allocator.py")),
        *map(str, SIZES_MIB),
    ]
    with supervise(Place(), gpu, whole_host=True) as supervisor:
        poll = subprocess.Popen(
            ["nvidia-smi", "-i", gpu.identity.uuid or gpu.identity.address, *query],
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            finished = supervisor.run(Command(argv, "allocations", timeout_s=60))
        finally:
            poll.send_signal(signal.SIGINT)  # so that it writes out what it has
            try:
                polled = poll.communicate(timeout=2.5)[0]
            except subprocess.TimeoutExpired:
                poll.kill()
                polled = poll.communicate()[0]
    return finished, [float(word) for word in polled.split() if word.isdigit()]


def main() -> bool:
    gpu = next((gpu for gpu in find_gpus() if gpu.identity.vendor == "nvidia"), None)
    if gpu is None:
        sys.exit("this benchmark needs an NVIDIA GPU")
    finished, polled = allocate_beside_poll(gpu)
    if not finished.ok:
        sys.exit(finished.reason)
    telemetry = finished.run.telemetry
    readings = [point.vram_mib for point in telemetry.trace if point.vram_mib]
    ours, interval_ms = caught(readings), telemetry.sample_interval_ms or float("inf")
    lives_ms = [float(word) for word in finished.stdout.split()]
    say(f"{gpu.identity.name}; {telemetry.vram_source}; peak {telemetry.peak_vram_mib} MiB")
    say(
        f"held for 5 ms each; with the calls that allocate and free, {statistics.median(lives_ms):.1f} ms (median)"
    )
    say(f"gpubench:   {len(ours)} of {len(SIZES_MIB)} caught, sampling every {interval_ms:.2f} ms")
    say(f"nvidia-smi: {len(caught(polled))} of {len(SIZES_MIB)} caught, in {len(polled)} readings 2 s apart")
    if missed := [size for size in SIZES_MIB if size not in ours]:
        gap_s = max(after.at_s - before.at_s for before, after in itertools.pairwise(telemetry.trace))
        say(f"missed (MiB): {missed}\nthe trace, whose points are at most {gap_s:.3f} s apart: {readings}")
    every_one = target("every allocation is caught", not missed)
    return target(f"sampled every {SLOWEST_MS:g} ms or faster", interval_ms <= SLOWEST_MS) and every_one


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    sys.exit(not main())
