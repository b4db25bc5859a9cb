"""On a real GPU: do unchanged nights stay quiet, and are a real slowdown and a real VRAM rise confirmed?

Every number is from real llama.cpp through Vulkan. To spare the GPU machine its compiling, a commit's "build" is
two scripts that start the given programs. Each night has a new commit, so a suspicious point starts real pairs.
One commit then leaves Vulkan's profiler on and quadruples the context of a load; both cost what they really do.
"""

import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from drill_lab import Lab
from llama_jobs import llama_parser
from torch_jobs import say, target

from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.records import Purpose
from gpubench_ops.warehouse.results import read_results
from gpubench_ops.warehouse.tables.results import ResultRow

_CMAKE_LISTS = """cmake_minimum_required(VERSION 3.14)
project(llama.cpp NONE)
add_custom_target(llama-completion)
add_custom_target(llama-bench ${CMAKE_COMMAND} -E copy_directory ${CMAKE_SOURCE_DIR}/programs bin)
"""
_LOAD_EVERY_DAYS = 10


def write_programs(lab: Lab, bin_dir: Path, *, worse: bool) -> None:
    (lab.repository / "CMakeLists.txt").write_text(_CMAKE_LISTS)
    for folder in ("programs", "tools/completion"):
        (lab.repository / folder).mkdir(parents=True, exist_ok=True)
    (lab.repository / "tools/completion/main.cpp").touch()
    extras = {"llama-bench": ("GGML_VK_PERF_LOGGER=1", ""), "llama-completion": ("", "--ctx-size 16384")}
    for name, (variable, flag) in extras.items():
        program = shlex.quote(str(bin_dir.absolute() / name))
        script = lab.repository / "programs" / name
        script.write_text(f'#!/bin/sh\nexec env {variable * worse} {program} "$@" {flag * worse}\n')
        script.chmod(0o755)


def say_noise(lab: Lab) -> None:
    with lab.warehouse.reading() as session:
        nightly = read_results(session, ResultRow.purpose == Purpose.NIGHTLY.value, ResultRow.suite == "gdn")
    for test in ("pp512", "tg128"):
        values = [
            statistics.median(s)
            for stored in nightly
            for m in stored.valid
            if m.test == test
            for s in m.samples
        ]
        say(
            f"{test}: {statistics.stdev(values) / statistics.fmean(values):.1%} between {len(values)} processes"
        )
    say(f"{lab.runs(Purpose.CONFIRMATION)} confirming processes")


def main() -> int:
    parser = llama_parser(__doc__)
    parser.add_argument("--nights", type=int, default=30, help="unchanged ones; a multiple of 10")
    parser.add_argument("--backend", default="vulkan", help="cpu only tries the script out")
    parser.add_argument("--confirm-minutes", type=float, default=1, help="on an unchanged night")
    arguments = parser.parse_args()
    say(", ".join(f"{gpu.identity.name}, driver {gpu.fingerprint()['driver']}" for gpu in find_gpus()))
    environment = {"source": "drill", "backend": arguments.backend}
    host = {
        "gpus": {"gpu0": {}},
        "models": [str(arguments.model.absolute())],
        "environments": {"drill": environment},
    }
    suites = {
        "gdn": {
            "prompts": [512],
            "sweep_ubatches": [],
            "kernel_prompt": None,
            "samples": 2,
            "threads": arguments.threads,
        },
        "load_time": {"states": ["warm"], "repeats": 1, "every_days": _LOAD_EVERY_DAYS},
    }
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), host, suites)
        lab.config["alerts"]["confirm_minutes"] = arguments.confirm_minutes
        write_programs(lab, arguments.bin_dir, worse=False)
        raised = set()
        for night in range(arguments.nights):
            lab.commit(f"Change nothing on night {night}")
            raised |= {alert.id for alert in lab.night().alerts}
        say_noise(lab)
        quiet = target(f"{arguments.nights} unchanged nights raise no alert: {len(raised)}", not raised)

        write_programs(lab, arguments.bin_dir, worse=True)
        lab.commit("Leave the profiler on, and load a larger context")
        lab.config["alerts"]["confirm_minutes"] = 2.5
        proven = [alert for alert in lab.night().alerts if alert.cause == "code" and not alert.provisional]
        metrics = {series.metric for alert in proven for series in alert.series}
        slowdown = target("the slowdown is confirmed", "tokens_per_s" in metrics)
        return not (target("the VRAM rise is confirmed", "peak_vram_mib" in metrics) and slowdown and quiet)


if __name__ == "__main__":
    sys.exit(main())
