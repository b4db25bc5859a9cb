"""Predicted against measured llama.cpp memory, at contexts that the calibration never saw.

Runs the llama_memory suite's default context sweep and one context between each two of its points.
"""

import argparse
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, cast, get_args

from gpubench_ops.llama.gguf.model_files import model_name
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory.scratch import scratch
from gpubench_ops.llama.memory.sweep import read_sweep, run_shape, sweep_point
from gpubench_ops.llama.memory_sizes import RunShape
from gpubench_ops.records import Backend, Environment, Job, Model, Purpose, Result, utc_now
from gpubench_ops.runner.bench import memory_metric
from gpubench_ops.runner.measuring import measure
from gpubench_ops.suites.llama_memory.suite import SUITE, LlamaMemorySettings

TARGET_PCT = 2
TARGET_BUFFER_MIB = 1


def plan(arguments: argparse.Namespace) -> tuple[Job, list[RunShape]]:
    """The job, and which of its runs are held out."""
    environment = Environment(
        name="benchmark", backend=arguments.backend, bin_dir=str(arguments.bin_dir.resolve())
    )
    model = Model(name=model_name(arguments.model), path=arguments.model.resolve())
    settings = (
        LlamaMemorySettings() if arguments.all_axes else LlamaMemorySettings(sweep_ubatches=(), kv_types=())
    )
    [case] = SUITE.plan(settings, environment, [model])
    contexts = sorted({run_shape(point.params).context for point in case.points})
    held_out = [RunShape((low + high) // 2) for low, high in pairwise(contexts)]
    if arguments.all_axes:
        held_out += [
            RunShape(run.context, *mix) for run in held_out[-1:] for mix in ((384, "q8_0"), (1024, "q4_0"))
        ]
    job = Job(
        suite=SUITE.name,
        suite_version=SUITE.version,
        purpose=Purpose.MANUAL,
        night=utc_now().date(),
        host="benchmark",
        environment=environment,
        model=model,
        points=(*case.points, *(sweep_point(memory_metric(environment), run) for run in held_out)),
        timeout_s=300,
    )
    return job, held_out


def worst_buffer_error_mib(result: Result, layout: MemoryLayout) -> float:
    prefix = "host_" if result.job.environment.backend == "cpu" else ""
    names = ("kv_mib", "recurrent_mib") if prefix else ("kv_mib", "recurrent_mib", "model_mib")
    return max(
        float(abs(printed.get(prefix + name, 0) - getattr(predict(layout, run_shape(printed)), name)))
        for printed in cast(list[dict[str, Any]], result.facts["buffers"])
        for name in names
    )


def report(result: Result, held_out: list[RunShape]) -> bool:
    peaks = {run_shape(m.params): m.value for m in result.measurements if m.value is not None}
    sweep = read_sweep(
        result, [i for i, m in enumerate(result.measurements) if run_shape(m.params) in held_out]
    )
    if sweep is None or len(peaks) < len(result.measurements) or not held_out:
        reasons = {m.reason for m in result.measurements if m.reason}
        sys.exit(f"Nothing to compare ({result.status}): {reasons or 'unknown architecture, or one context'}")
    layout = sweep.calibration.layout
    device = result.fingerprint.gpu_name or result.fingerprint.cpu
    print(f"{sweep.model} on {device}, build {result.fingerprint.build}: {result.measurements[0].metric}")
    print("context ubatch KV    measured  calibrated  metadata alone")
    errors = []
    for run, mib in sorted(peaks.items(), key=lambda peak: peak[0].context):
        row = f"{run.context:7} {run.n_ubatch:6} {run.kv_type:5} {mib:8.1f}"
        if run in held_out:
            excess = predict(layout, run, sweep.calibration).total_mib - mib
            # It allows for the f16 copy of a quantized cache, which no sweep's short prompt takes.
            errors.append(100 * (excess - min(max(excess, 0), scratch(layout, run).conversion)) / mib)
            row += f" {errors[-1]:+10.2f}% {100 * (predict(layout, run).total_mib / mib - 1):+14.2f}%"
        print(row)
    worst, buffer_error = max(map(abs, errors)), worst_buffer_error_mib(result, layout)
    print(f"Worst held-out error: {worst:.2f}% (target {TARGET_PCT}%)")
    print(f"Worst difference from llama.cpp's buffers: {buffer_error:.2f} MiB (target {TARGET_BUFFER_MIB})")
    return worst <= TARGET_PCT and buffer_error <= TARGET_BUFFER_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin-dir", type=Path, required=True)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--backend", choices=get_args(Backend), default="cpu")
    parser.add_argument(
        "--all-axes", action="store_true", help="also sweep ubatch and KV type, and hold out mixes"
    )
    job, held_out = plan(parser.parse_args())
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("GPUBENCH_HOME", folder)
        result = measure(job, Path(folder, "results"))
    met = report(result, held_out)
    print(f"{len(result.runs)} processes in {time.monotonic() - started:.0f} s")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
