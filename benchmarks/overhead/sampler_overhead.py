"""Does llama-bench's pp2048 change when gpubench supervises and samples it?

The same command runs bare and supervised in adjacent pairs, each pair in random order, until the time is up.
The target is met only if the whole 95% interval of the change lies within 1%.
"""

import argparse
import math
import random
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from scipy import stats

from benchmarks.common.llama_jobs import (
    HOST,
    hardware,
    llama_parser,
    only_result,
    pp2048_config,
    run_bare,
    scratch_home,
)
from benchmarks.common.targets import say, target
from gpubench_ops.host.gpus import select_gpu
from gpubench_ops.host.supervisor import Command, supervise
from gpubench_ops.llama.logs.bench_output import parse_bench
from gpubench_ops.night.manual import ManualRequest, plan_request
from gpubench_ops.records import Place
from gpubench_ops.runner.measuring import measure

LIMIT_PCT = 1.0
FEWEST_PAIRS = 3


def tokens_per_s(stdout: str) -> float:
    (row,) = parse_bench(stdout)
    return statistics.median(row.samples)


def change_pct(bare: Sequence[float], sampled: Sequence[float]) -> list[float]:
    """The mean change over the pairs, and the ends of its 95% interval."""
    logs = [math.log(after / before) for before, after in zip(bare, sampled, strict=True)]
    margin = float(stats.t.ppf(0.975, len(logs) - 1)) * statistics.stdev(logs) / math.sqrt(len(logs))
    return [100 * math.expm1(statistics.fmean(logs) + offset) for offset in (0, -margin, margin)]


def main(arguments: argparse.Namespace, folder: Path) -> bool:
    stop_at = time.monotonic() + arguments.seconds
    (job,) = plan_request(pp2048_config(arguments, samples=5), HOST, ManualRequest()).jobs
    first = only_result([measure(job, folder)])  # warms up, and checks that the GPU does the work
    command = Command(first.runs[-1].command, "pp2048", job.timeout_s, log_path=folder / "pp2048.log")
    say(hardware(first))
    gpu = None if job.environment.backend == "cpu" else select_gpu(job.gpu.device)
    speeds: dict[str, list[float]] = {"bare": [], "sampled": []}
    order, pair_s = random.Random(0), 0.0
    with supervise(Place(), gpu, whole_host=True) as supervisor:
        while len(speeds["bare"]) < FEWEST_PAIRS or time.monotonic() + pair_s < stop_at:
            started = time.monotonic()
            for arm in order.sample(list(speeds), 2):
                if arm == "bare":
                    speeds[arm].append(tokens_per_s(run_bare(first.runs[-1].command)[1]))
                elif (finished := supervisor.run(command)).ok:
                    speeds[arm].append(tokens_per_s(finished.stdout))
                else:
                    sys.exit(f"the supervised command failed: {finished.reason}")
            pair_s = time.monotonic() - started
            say("  " + "  ".join(f"{arm} {values[-1]:,.0f}" for arm, values in speeds.items()))
    telemetry = finished.run.telemetry
    if telemetry.sample_interval_ms:
        say(
            f"VRAM was sampled every {telemetry.sample_interval_ms:.2f} ms: {telemetry.peak_vram_mib} MiB at most"
        )
    change, low, high = change_pct(speeds["bare"], speeds["sampled"])
    say(f"bare pp2048: {statistics.median(speeds['bare']):,.0f} tokens/s")
    say(
        f"under the sampler: {change:+.2f}% (95% interval {low:+.2f}% to {high:+.2f}%, {len(speeds['bare'])} pairs)"
    )
    return target(f"the interval lies within {LIMIT_PCT:g}%", low >= -LIMIT_PCT and high <= LIMIT_PCT)


if __name__ == "__main__":
    parser = llama_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="the time to spend in all")
    with scratch_home() as home:
        sys.exit(not main(parser.parse_args(), home))
