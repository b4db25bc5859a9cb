"""A rebuild of llama.cpp after a one-file change, against a cold build. Target: 5 times faster.

    python -m benchmarks.overhead.rebuild SOURCE [--backend cuda] [--state FOLDER]

SOURCE is an archive or a tree. Each time includes reading the source and storing the build.
"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import get_args

from gpubench_ops.home import state_folder
from gpubench_ops.host.machine import cpu_name
from gpubench_ops.llama.build.builder import Builder
from gpubench_ops.llama.build.cache import Build
from gpubench_ops.llama.build.source import check_out, resolve
from gpubench_ops.records import Backend, Environment, Recipe, Source

TARGET = 5
CHANGED_FILE = "src/llama-context.cpp"  # large, and often changed upstream
NEW_SYMBOL = "added_by_the_rebuild_benchmark"


def timed_build(label: str, source: Source, backend: Backend) -> tuple[Build, float]:
    started, cpu_before = time.perf_counter(), sum(os.times()[:4])
    environment = Environment(name="rebuild", backend=backend, recipe=Recipe(source=source))
    build = Builder(environment, resolve(source), state_folder("logs", label)).ensure()
    seconds, cpu_s = time.perf_counter() - started, sum(os.times()[:4]) - cpu_before
    subprocess.run([build.bin_dir / "llama-bench", "--help"], check=True, capture_output=True)
    print(
        f"{label:<10} {seconds:7.1f} s {cpu_s:7.1f} CPU s   load average {os.getloadavg()[0]:.1f}", flush=True
    )
    return build, seconds


def has_change(build: Build) -> bool:
    return any(NEW_SYMBOL.encode() in file.read_bytes() for file in build.bin_dir.iterdir())


def compare(location: Path, backend: Backend) -> float:
    source = Source(path=location) if location.is_dir() else Source(archive=str(location))
    cold, cold_s = timed_build("cold", source, backend)
    timed_build("unchanged", source, backend)
    tree = state_folder("changed-tree")
    check_out(resolve(source), tree)
    with (tree / CHANGED_FILE).open("a") as file:
        file.write(f'\nextern "C" int {NEW_SYMBOL}();\nextern "C" int {NEW_SYMBOL}() {{ return 1; }}\n')
    rebuilt, rebuilt_s = timed_build("one-file", Source(path=tree), backend)
    if has_change(cold) or not has_change(rebuilt):
        sys.exit("the change must be in the second build, and in that one only")
    print(f"{cpu_name()} x{len(os.sched_getaffinity(0))}; {cold.toolchain}; ccache: {shutil.which('ccache')}")
    return cold_s / rebuilt_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--backend", choices=get_args(Backend), default="cpu")
    parser.add_argument("--state", type=Path, help="a new folder, to keep the builds and logs in")
    arguments = parser.parse_args()
    if arguments.state and arguments.state.exists():
        parser.error(f"{arguments.state} exists, so the first build might not be cold")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GPUBENCH_HOME"] = str(arguments.state or scratch)
        ratio = compare(arguments.source.resolve(), arguments.backend)
    print(f"cold / rebuild: {ratio:.1f} (target {TARGET}: {'met' if ratio >= TARGET else 'missed'})")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
