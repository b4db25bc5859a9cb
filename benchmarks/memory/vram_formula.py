"""How long does the nine-point sweep take, how well does its formula predict, and is its batch safe?

    python -m benchmarks.memory.vram_formula [--budget-mib N] [--out FOLDER]

Beside it stands a line through two readings from `nvidia-smi`, polled every 2 seconds. That line gets its
best case: the two ends of the sweep, and a workload that keeps running until it has been polled twice.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from itertools import groupby
from pathlib import Path

from benchmarks.common.targets import say, target
from benchmarks.common.torch_jobs import jobs_here
from gpubench_ops.host.gpus import select_gpu
from gpubench_ops.host.supervisor import supervise
from gpubench_ops.records import Job
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.forked import ForkFacts, Workload, forked
from gpubench_ops.runner.measuring import measure
from gpubench_ops.suites.vram_sweep.assessment import Assessment, BatchSweepFacts
from gpubench_ops.suites.vram_sweep.budget import Recommendation
from gpubench_ops.suites.vram_sweep.formula import BatchRun
from gpubench_ops.suites.vram_sweep.runs import MAMBA2, mamba2_size
from gpubench_ops.suites.vram_sweep.suite import DEFAULT_BUDGET_MIB, SWEEP, VramSweepSettings

HELD_OUT = (47, 83, 115, 171, 209)
POLL_S = 2
MAX_SEARCH_STEPS = 6

Run = Callable[[int], BatchRun]


def sweep(job: Job, out: Path) -> tuple[Assessment, bool]:
    started = time.perf_counter()
    result = measure(job, out)
    wall_s = time.perf_counter() - started
    say(f"{job.gpu.name}; {result.detail or result.fingerprint.toolchain}")
    facts = BatchSweepFacts.of(result)
    say(f"{facts.size}; forked: {ForkFacts.of(result).forked}")
    swept = [one for one in result.measurements if one.test == SWEEP]
    for label, same in groupby(swept, key=lambda one: one.point.label):
        say(f"  {label}: " + ", ".join(one.reason or f"{one.metric} {one.value:,.0f}" for one in same))
    say("  seconds: " + ", ".join(f"{run.label} {run.wall_s or 0:.1f}" for run in result.runs))
    quick = target(
        f"the sweep takes {wall_s:.0f} s, imports and verification included (at most 90)", wall_s <= 90
    )
    assert facts.assessment, result.detail
    return facts.assessment, quick


def train(mamba2: Workload, batch: int, least_s: float = 0) -> BatchRun:
    size = mamba2_size(mamba2.idle.report["card_mib"])
    outcome = mamba2.call("train", f"batch {batch}", None, batch_size=batch, least_s=least_s, **size)
    say(f"  batch {batch}: {outcome.reason if outcome.mib is None else f'{outcome.mib:,.0f} MiB'}")
    return BatchRun(batch_size=batch, mib=outcome.mib, status=outcome.status)


def check_recommendation(advice: Recommendation, run: Run) -> bool:
    budget_mib, verified = advice.budget_mib, advice.verdict == "verified"
    checks = ", ".join(f"batch {one.batch_size}: {one.mib or one.status}" for one in advice.checks)
    text = f"batch {advice.max_batch} stays under {budget_mib:,.0f} MiB ({checks})"
    if not target(text, verified) or advice.max_batch is None:
        return False
    for larger in range(advice.max_batch + 1, advice.max_batch + 1 + MAX_SEARCH_STEPS):
        mib = run(larger).mib
        if mib is None or mib > budget_mib:
            share = advice.max_batch / (larger - 1)
            return target(
                f"it is {share:.1%} of the largest that does, {larger - 1} (at least 95%)", share >= 0.95
            )
    return target(f"the largest batch that fits is at least {MAX_SEARCH_STEPS} more", False)


def smi_used_mib(address: str) -> float:
    query = ["nvidia-smi", "-i", address, "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return float(subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout)


def polled_mib(mamba2: Workload, address: str, batch: int) -> float:
    idle, polls = smi_used_mib(address), []
    with ThreadPoolExecutor() as pool:
        training = pool.submit(train, mamba2, batch, least_s=2.5 * POLL_S)
        while wait([training], timeout=POLL_S).not_done:
            polls.append(smi_used_mib(address) - idle)
        training.result()
    say(f"    nvidia-smi, less an idle {idle:.0f} MiB, read {polls}")
    return max(polls)


def worst_error_pct(name: str, predict: Callable[[float], float], held_out: list[BatchRun]) -> float:
    errors = {one.batch_size: 100 * (predict(one.batch_size) / one.mib - 1) for one in held_out if one.mib}
    say(f"{name}: " + ", ".join(f"{error:+.2f}% at {batch}" for batch, error in errors.items()))
    return max(map(abs, errors.values()))


def compare_with_polling(
    mamba2: Workload, address: str, span: tuple[int, int], held_out: list[BatchRun]
) -> None:
    first, last = span
    low, high = (polled_mib(mamba2, address, batch) for batch in span)
    worst_error_pct(
        "two polled points", lambda batch: low + (high - low) * (batch - first) / (last - first), held_out
    )


def main(budget_mib: float, out: Path, scratch: Path) -> bool:
    (job,) = jobs_here("vram_sweep", VramSweepSettings(timeout_s=60, budgets_mib=(budget_mib,)))
    assessment, quick = sweep(job, out)
    if (formula := assessment.formula) is None:
        return target(str(assessment.refusal), False)
    say(f"{formula.shape}: {formula.text}; worst leave-one-out error {formula.held_out_pct:.2f}%")
    gpu = select_gpu(job.gpu.device)
    with (
        supervise(job.environment.place, gpu, whole_host=False) as supervisor,
        forked(Bench(job, supervisor, out, scratch), MAMBA2) as mamba2,
    ):
        run = cache(partial(train, mamba2))
        safe = check_recommendation(assessment.recommendations[0], run)
        held_out = [run(batch) for batch in HELD_OUT]
        error = worst_error_pct("the formula", formula.predict, held_out)
        accurate = target(f"held-out batch sizes are predicted within {error:.2f}% (at most 1%)", error <= 1)
        if job.gpu.device and shutil.which("nvidia-smi"):
            compare_with_polling(mamba2, job.gpu.device, formula.span, held_out)
    return quick and safe and accurate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget-mib", type=float, default=DEFAULT_BUDGET_MIB)
    parser.add_argument("--out", type=Path, help="keep the results and logs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(arguments.budget_mib, arguments.out or Path(folder), Path(folder)))
