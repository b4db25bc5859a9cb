"""`gpubench conv --mode full` against a process and a real forward pass per configuration.

The whole command is timed, gate and warehouse included, with an empty state folder. Nothing is cached
between runs. The other way is estimated from a seeded random sample of the same configurations.
"""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from gpubench_ops.suites.conv.dataset import read_dataset
from gpubench_ops.suites.conv.modes import mode_configs

TARGET_RATIO = 30
TARGET_MIB = 1536

FORWARD_PASS = """
import sys, torch, torchvision
model = torchvision.models.get_model(sys.argv[1], weights=None).eval()
with torch.no_grad():
    model(torch.randn(*map(int, sys.argv[2:])))
"""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float  # of all its processes together


def cost_of(*command: str, home: Path) -> Cost:
    cpu_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env={**os.environ, "GPUBENCH_HOME": str(home)}, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{command} ended with exit code {process.returncode}")
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
    return Cost(time.perf_counter() - started, cpu_s, peak / 2**20)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=12, help="configurations to run for real")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    configs = mode_configs("full")
    with tempfile.TemporaryDirectory() as scratch:
        home, out = Path(scratch, "home"), Path(scratch, "out")
        gpubench = str(Path(sys.executable).with_name("gpubench"))
        traced = cost_of(gpubench, "conv", "--mode", "full", "--out", str(out), home=home)
        print(f"traced {len(configs)} configurations into {len(read_dataset(out))} shapes")
        print(f"  {traced.wall_s:.1f} s wall, {traced.cpu_s:.1f} s CPU, {traced.peak_mib:.0f} MiB at most")
        real = []
        for config in random.Random(arguments.seed).sample(configs, arguments.sample):
            size = map(str, (config.batch, config.channels, *config.size))
            cost = cost_of(sys.executable, "-Wignore", "-c", FORWARD_PASS, config.model, *size, home=home)
            print(f"  real pass, {config.name}: {cost.wall_s:.1f} s wall, {cost.cpu_s:.1f} s CPU", flush=True)
            real.append(cost)
    ratios = []
    for clock, name in (("wall_s", "wall"), ("cpu_s", "CPU")):
        ours, times = getattr(traced, clock), [getattr(cost, clock) * len(configs) for cost in real]
        ratios.append(statistics.mean(times) / ours)
        print(
            f"{name} time: {ratios[-1]:.0f} times faster than an estimated {statistics.mean(times):.0f} s "
            f"({min(times) / ours:.0f} times, were every pass as quick as the sample's quickest)"
        )
    met = min(ratios) >= TARGET_RATIO and traced.peak_mib < TARGET_MIB
    print(f"target of {TARGET_RATIO} times in under {TARGET_MIB} MiB: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
