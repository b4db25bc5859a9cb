"""How long does `compare --measure` take with the default suites, how precise is it, and is it right?

Each trial is the whole command, with a state folder of its own. Its sides are scripts that start the same llama.cpp.
In a `slower` trial the new side preloads a library that slows generation alone. `--release` names a whole checkout
of another gpubench, for the trials `release` and `release-slower`. Last comes each method's cost: the variance of a
pair's ratio, times a pair's seconds.
"""

import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.common.faults import preloading
from benchmarks.common.llama_jobs import llama_parser
from benchmarks.common.targets import say, target
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.records import Result
from gpubench_ops.records.change import IN_TURNS

_PROGRAMS = ("llama-bench", "llama-completion", "llama-perplexity", "llama-server")
_SECONDS, _PROMPT_POINTS, _GENERATION_POINTS = 60, 1, 2


def side(folder: Path, bin_dir: Path, *variables: str) -> Path:
    folder.mkdir()
    for name in _PROGRAMS:
        (folder / name).write_text(
            f'#!/bin/sh\nexec env {shlex.join([*variables, str(bin_dir / name)])} "$@"\n'
        )
        (folder / name).chmod(0o755)
    return folder


def compare(
    words: Sequence[object], variables: dict[str, str], limit_s: float
) -> tuple[int | None, Any, float]:
    """Returns the exit code, the answer and the seconds. A command that is stopped at the limit has only the last."""
    command = [sys.executable, "-m", "gpubench_ops", "compare", "--measure", "--json", *map(str, words)]
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        try:
            answer = process.communicate(timeout=limit_s)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # a background job ignores SIGINT
            process.communicate()
            return None, None, limit_s
    return process.returncode, json.loads(answer), time.monotonic() - started


def margin(rows: Sequence[Any]) -> float:
    widths = (math.inf if row["low_pct"] is None else row["high_pct"] - row["low_pct"] for row in rows)
    return max(widths, default=math.inf) / 2


def judge(kind: str, code: int | None, answer: Any, seconds: float) -> None:
    if answer is None:
        target(f"{kind}: no answer in {seconds:.0f} s", False)
        return
    if "series" not in answer:
        target(f"{kind}: exit code {code}, with no comparison: {answer}", False)
        return
    speeds = [row for row in answer["series"] if row["metric"] == "tokens_per_s"]
    prompts, generation = ([row for row in speeds if row["test"].startswith(start)] for start in ("pp", "tg"))
    for row in answer["series"]:
        numbers = " ".join(
            f"{row[n]:+.2f}" for n in ("change_pct", "low_pct", "high_pct") if row[n] is not None
        )
        say(
            f"  {row['test']} {row['metric']}: {row['outcome']} {numbers}, {row['pairs']} {row.get('method', '')}"
        )
    say(" ".join(answer["notes"]))
    if kind.endswith("slower"):
        worse = [row for row in answer["series"] if row["outcome"] == "worse"]
        said = f"{kind}: {len(worse)} rows are worse, and only generation may be; exit code {code}"
        target(said, bool(worse) and all(row in generation or row.get("together") for row in worse))
    else:
        target(f"{kind}: exit code {code}", code == 0)
        target(f"{kind}: prompts to {margin(prompts):.1f} points", margin(prompts) <= _PROMPT_POINTS)
        target(
            f"{kind}: generation to {margin(generation):.1f} points", margin(generation) <= _GENERATION_POINTS
        )
    target(f"{kind}: {seconds:.0f} s", seconds <= _SECONDS)


def say_costs(folder: Path) -> None:
    """Counts a process whole for each of its tests, and so a life of two servers."""
    pairs: dict[tuple[str, str, str], dict[tuple[str, int | None], dict[str, tuple[float, float]]]]
    pairs = defaultdict(lambda: defaultdict(dict))
    for file in folder.glob("*/*/*/result.json"):
        result = Result.model_validate_json(file.read_bytes())
        who = "release" if file.parents[2].name.startswith("release") else "now"
        for one in result.measurements:
            at, run = result.job.position, result.runs[one.runs[0]] if one.runs else None
            if at and run and one.value and one.metric.startswith("tokens_per_s"):
                seconds = (run.wall_s or 0) / (2 if one.metric.endswith(IN_TURNS) else 1)
                pairs[one.point.label, who, one.metric][at.experiment, at.pair][at.side] = one.value, seconds
    for name, own in sorted(pairs.items()):
        whole = {key: pair for key, pair in own.items() if len(pair) == 2}
        ratios = defaultdict(list)
        for (experiment, _), pair in whole.items():
            ratios[experiment].append(100 * math.log(pair["new"][0] / pair["old"][0]))
        if freedom := len(whole) - len(ratios):
            variance = sum(len(each) * statistics.pvariance(each) for each in ratios.values()) / freedom
            seconds = statistics.fmean(pair["old"][1] + pair["new"][1] for pair in whole.values())
            said = f"{len(whole)} pairs of {seconds:.1f} s vary by {math.sqrt(variance):.2f}%"
            say(f"{', '.join(name)}: {said}; cost {variance * seconds:.1f}")


def main() -> None:
    parser = llama_parser(__doc__)
    parser.add_argument("trials", nargs="+", choices=("equal", "slower", "release", "release-slower"))
    parser.add_argument("--slowdown", type=float, default=3, metavar="PCT")
    parser.add_argument("--release", type=Path, metavar="FOLDER")
    parser.add_argument("--limit", type=float, default=600, metavar="SECONDS", help="for each trial")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="gets the state folders")
    parser.add_argument("--options", default="", help="more options for compare, to try the script out")
    arguments = parser.parse_args()
    say(", ".join(f"{gpu.identity.name}, driver {gpu.fingerprint()['driver']}" for gpu in find_gpus()))
    with tempfile.TemporaryDirectory() as name:
        folder, bin_dir = Path(name), arguments.bin_dir.absolute()
        homes = arguments.keep or folder / "homes"
        slowing = (preloading(folder), f"SLOW_PCT={arguments.slowdown}")
        old, copy = side(folder / "old", bin_dir), side(folder / "copy", bin_dir)
        slower = side(folder / "slower", bin_dir, *slowing, "SLOW_ONLY=generation")
        for number, kind in enumerate(arguments.trials):
            variables = {"GPUBENCH_HOME": str(homes / f"{kind}-{number}")}
            if kind.startswith("release"):
                variables["PYTHONPATH"] = (
                    f"{arguments.release / 'plugins'}:{os.environ.get('PYTHONPATH', '')}"
                )
            words = [old, slower if kind.endswith("slower") else copy, "--model", arguments.model]
            judge(kind, *compare([*words, *shlex.split(arguments.options)], variables, arguments.limit))
        say_costs(homes)


if __name__ == "__main__":
    main()
