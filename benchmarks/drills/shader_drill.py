"""On a real GPU, with real Vulkan builds and the default suites: how long is a quiet night, and is a slow shader named?

It takes the folder that shader_builds.py made. The first night meets the imported commit, and each quiet night one
more harmless commit. On the last night all the others land. One message must name the slow commit and its kernel.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.common.drill_lab import Lab, about
from benchmarks.common.targets import say, target
from benchmarks.drills.shader_builds import QUIET_COMMITS, SLOW_SUBJECT
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.records import Purpose
from gpubench_ops.starter_config import Found, starter_config

_KERNEL, _QUIET_S = "GATED_DELTA_NET", 30


def default_suites() -> dict[str, object]:
    """Returns those that `gpubench init` writes."""
    return dict(yaml.safe_load(starter_config(Found([], [], [], None, "vulkan")))["suites"])


def fetch(lab: Lab, history: Path) -> list[list[str]]:
    """Returns each commit and its subject, oldest first."""
    lab.git("fetch", "--quiet", str(history))
    lines = lab.git("log", "--reverse", "--format=%H %s", "FETCH_HEAD").splitlines()
    return [line.split(" ", 1) for line in lines]


def are_quiet(lab: Lab, log: list[list[str]], first: int, quiet_nights: int) -> bool:
    met = []
    for night in range(quiet_nights + 1):
        commit, subject = log[min(first + night, len(QUIET_COMMITS))]
        lab.git("reset", "--quiet", "--hard", commit)
        started, controls = time.monotonic(), lab.runs(Purpose.CONTROL)
        lab.night()
        seconds, control = time.monotonic() - started, lab.runs(Purpose.CONTROL) > controls
        said = f"{subject!r}, with{'' if control else 'out'} a control, takes {seconds:.0f} s"
        met += [target(f"a quiet night at {said}", seconds <= _QUIET_S)] if night else []
    return target(f"{quiet_nights} quiet nights send nothing: {len(lab.messages)}", not lab.messages) and all(
        met
    )


def is_named(lab: Lab, log: list[list[str]]) -> bool:
    lab.git("reset", "--quiet", "--hard", log[-1][0])
    culprit, told = next(commit for commit, subject in log if subject == SLOW_SUBJECT), len(lab.messages)
    alert, messages = about(lab.night(), culprit), lab.messages[told:]
    names = [culprit[:12] in one["title"] and _KERNEL in one["message"] for one in messages]
    is_first = bool(alert and alert.kernels and alert.kernels[0].startswith(_KERNEL))
    return target("one message names the commit and its kernel", names == [True] and is_first)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("builds", type=Path, metavar="FOLDER")
    parser.add_argument("--model", type=Path, required=True, help="a GGUF file with Gated Delta Net layers")
    parser.add_argument(
        "--nights", type=int, default=20, help="quiet ones; once the commits run out, none is new"
    )
    parser.add_argument("--first", type=int, default=0, help="the number of the first night's commit")
    parser.add_argument("--suite", action="append", help="only these of the default suites")
    parser.add_argument("--minutes", type=float, help="for each night's re-runs; by default, no limit")
    parser.add_argument("--quiet-only", action="store_true", help="leave out the last night")
    parser.add_argument("--backend", default="vulkan", help="cpu only tries the script out")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="gets the warehouse")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gpubench_ops.experiments").setLevel(logging.INFO)
    os.environ["DRILL_BUILDS"] = str(arguments.builds.resolve() / "builds")
    say(", ".join(f"{gpu.identity.name}, driver {gpu.fingerprint()['driver']}" for gpu in find_gpus()))
    environment = {
        "source": "drill",
        "backend": arguments.backend,
        "cmake": {"Vulkan_GLSLC_EXECUTABLE": "unused"},
    }
    host = {
        "gpus": {"gpu0": {}},
        "models": [str(arguments.model.absolute())],
        "environments": {"drill": environment},
    }
    suites = {name: own for name, own in default_suites().items() if name in (arguments.suite or [name])}
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), host, suites)
        lab.config["alerts"]["confirm_minutes"] = arguments.minutes
        try:
            log = fetch(lab, arguments.builds.resolve() / "history")
            quiet = are_quiet(lab, log, arguments.first, arguments.nights)
            return not ((arguments.quiet_only or is_named(lab, log)) and quiet)
        finally:
            if arguments.keep:
                lab.keep(arguments.keep)


if __name__ == "__main__":
    sys.exit(main())
