"""On a real GPU: do unchanged nights stay quiet, and is a small slowdown named on its first night?

Every number is from real llama.cpp. To spare the GPU machine its compiling, a commit's "build" is a script that
starts the given llama-bench. Each unchanged night has a new commit, so the control runs. In each trial eight
commits land, and from one of them on the script preloads a library that makes llama.cpp lose `--slowdown` percent
of its speed. Every trial starts from a copy of the warehouse of the unchanged nights.
It measures pp512, or that and tg128 (`--tests speeds`), or the default suites. With either of the latter, the message
must list both prompts and generation, and the re-runs must take at most 120 s and 80 loads.
"""

import argparse
import random
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from sqlalchemy import func, select

from benchmarks.common.drill_lab import Lab, about, culprits
from benchmarks.common.faults import preloading
from benchmarks.common.llama_jobs import llama_parser
from benchmarks.common.targets import say, target
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.warehouse.results import read_results
from gpubench_ops.warehouse.tables.results import ResultRow

_CMAKE_LISTS = """cmake_minimum_required(VERSION 3.14)
project(llama.cpp NONE)
add_custom_target(llama-completion)
add_custom_target(llama-server)
add_custom_target(llama-bench ${CMAKE_COMMAND} -E copy_directory ${CMAKE_SOURCE_DIR}/programs bin)
"""
_COMMITS, _SUCCESSES = 8, 0.9
_QUIET_S, _MOST_SECONDS, _MOST_LOADS = 30, 120, 80


def write_program(lab: Lab, bin_dir: Path, *variables: str, prelude: str = "") -> None:
    (lab.repository / "CMakeLists.txt").write_text(_CMAKE_LISTS)
    for folder in ("programs", "tools/completion"):
        (lab.repository / folder).mkdir(parents=True, exist_ok=True)
    (lab.repository / "tools/completion/main.cpp").touch()
    for name in ("llama-bench", "llama-completion", "llama-server"):
        script = lab.repository / "programs" / name
        script.write_text(
            f'#!/bin/sh\n{prelude}exec env {shlex.join([*variables, str(bin_dir.absolute() / name)])} "$@"\n'
        )
        script.chmod(0o755)


def say_noise(lab: Lab) -> None:
    with lab.warehouse.reading() as session:
        controls = read_results(session, ResultRow.purpose == Purpose.CONTROL.value, ResultRow.suite == "gdn")
    speeds = (m for stored in controls for m in stored.valid if m.metric == "tokens_per_s")
    values = [m.value for m in speeds if m.test == "pp512" and m.value]
    if len(values) > 1:
        spread = statistics.stdev(values) / statistics.fmean(values)
        say(f"pp512: {spread:.1%} between the control's {len(values)} processes")
    say(f"{lab.runs(Purpose.CONFIRMATION, Purpose.BISECTION)} re-runs")


def is_whole_and_quick(lab: Lab, culprit: str, since: datetime) -> bool:
    again = ResultRow.purpose.in_([Purpose.CONFIRMATION.value, Purpose.BISECTION.value])
    with lab.warehouse.reading() as session:
        results = [one.result for one in read_results(session, again, ResultRow.started_at >= since)]
    loads = sum(len(result.runs) for result in results if result.job.suite)
    times = [moment for result in results for moment in (result.started_at, result.finished_at)] or [since]
    seconds, alert = (max(times) - min(times)).total_seconds(), about(lab.alerts(), culprit)
    proven = [one for one in alert.series if one.verified and one.metric == "tokens_per_s"] if alert else []
    for one in proven:
        say(f"  {one.test_label}: {one.change_pct:+.1f}%, from {one.evidence}")
    met = [
        target("it lists prompts and generation", {(one.test or "")[:2] for one in proven} == {"pp", "tg"}),
        target(f"the re-runs took {seconds:.0f} s", seconds <= _MOST_SECONDS),
        target(f"and {loads} loads", loads <= _MOST_LOADS),
    ]
    return all(met)


def trial(lab: Lab, arguments: argparse.Namespace, number: int) -> bool:
    slow_at, told, culprit = random.randrange(_COMMITS), len(lab.messages), ""
    for index in range(_COMMITS):
        if index == slow_at:
            preload = preloading(lab.folder)
            write_program(lab, arguments.bin_dir, preload, f"SLOW_PCT={arguments.slowdown}")
        commit = lab.commit(f"Change {index + 1} of trial {number}")
        culprit = commit if index == slow_at else culprit
    with lab.warehouse.reading() as session:
        since = session.scalar(select(func.max(ResultRow.finished_at))) or utc_now()
    named, titles = culprits(lab.night()), [message["title"] for message in lab.messages[told:]]
    wrong = [commit for commit in named if commit not in (culprit, None)]
    met = named == [culprit] and [culprit[:12] in title for title in titles] == [True]
    target(f"trial {number}: one message names the commit; other commits named: {len(wrong)}", met)
    return (arguments.tests == "pp512" or is_whole_and_quick(lab, culprit, since)) and met


def script_parser(description: str | None) -> argparse.ArgumentParser:
    parser = llama_parser(description)
    parser.add_argument("--backend", default="vulkan", help="cpu only tries the script out")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="gets the warehouses")
    return parser


def script_lab(folder: Path, arguments: argparse.Namespace) -> Lab:
    """Returns a lab that measures pp512, on builds that `write_program` makes."""
    say(", ".join(f"{gpu.identity.name}, driver {gpu.fingerprint()['driver']}" for gpu in find_gpus()))
    host = {
        "gpus": {"gpu0": {}},
        "models": [str(arguments.model.absolute())],
        "environments": {"drill": {"source": "drill", "backend": arguments.backend}},
    }
    sizes = {"prompts": [512], "generations": [], "sweep_ubatches": [], "kernel_prompt": None}
    return Lab(folder, host, {"gdn": {**sizes, "threads": arguments.threads}})


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("--slowdown", type=float, default=5, metavar="PCT")
    parser.add_argument("--nights", type=int, default=30, help="unchanged ones")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--confirm-minutes", type=float, help="each night's time for re-runs")
    parser.add_argument("--tests", choices=("pp512", "speeds", "default"), default="pp512")
    arguments = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lab = script_lab(folder, arguments)
        if arguments.tests == "speeds":
            lab.config["suites"]["gdn"]["generations"] = [128]
        elif arguments.tests == "default":
            del lab.config["suites"]
        lab.config["alerts"]["confirm_minutes"] = arguments.confirm_minutes
        write_program(lab, arguments.bin_dir)
        seconds = []
        for night in range(arguments.nights):
            last_good, started = lab.commit(f"Change nothing on night {night}"), time.monotonic()
            lab.night()
            seconds.append(time.monotonic() - started)
        say(f"each night's seconds: {' '.join(f'{one:.0f}' for one in seconds)}")
        say_noise(lab)
        typical = statistics.median(seconds)
        said = f"a quiet night takes {typical:.0f} s, and at most {max(seconds):.0f}"
        quick = target(said, typical <= _QUIET_S)
        quiet = target(
            f"{arguments.nights} unchanged nights send nothing: {len(lab.messages)}", not lab.messages
        )
        kept = arguments.keep or folder
        lab.keep(kept / "quiet.db")
        wins = 0
        for number in range(1, arguments.trials + 1):
            wins += trial(lab, arguments, number)
            lab.keep(kept / f"trial-{number}.db")
            shutil.copy(kept / "quiet.db", lab.database)
            lab.git("reset", "--quiet", "--hard", last_good)
        enough = wins >= _SUCCESSES * arguments.trials
        return not (target(f"{wins} trials of {arguments.trials} succeed", enough) and quiet and quick)


if __name__ == "__main__":
    sys.exit(main())
