"""Times, checks and profiles convolutions. It adds a line to a file for each, so a crash loses none of the earlier."""

from __future__ import annotations

import json
import math
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ....runner.workloads import torch_memory
from .conv_errors import error_of, limit_of
from .conv_pass import Pass

SAMPLES = 5
SAMPLE_US, MOST_CALLS = 1000, 20  # a sample is as many calls as take this long
FIRST_SPIN, LONGEST_SPIN = 2**19, 2**26  # in the GPU's clock cycles
NAME_LENGTH = 120


def start(device: str) -> torch.device:
    # PyTorch has no variable for this, and an environment differs from another only by its variables.
    torch.backends.cudnn.enabled = os.environ.get("GPUBENCH_CUDNN") != "0"
    return torch_memory.start(device)


def describe(device: str) -> dict[str, Any]:
    report = torch_memory.describe(device)
    versions = {name: report["versions"][name] for name in ("python", "torch")}
    if device == "cuda":
        versions["MIOpen" if torch.version.hip else "cuDNN"] = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    return {**report, "versions": versions}


class Stopwatch:
    """Times calls on the device. They queue behind a kernel that spins, so Python's time to launch them is left out."""

    def __init__(self, one: Pass) -> None:
        self._pass = one
        self._spin = FIRST_SPIN

    def us_per_call(self, calls: int) -> float:
        if self._pass.device.type != "cuda":
            began = time.perf_counter()
            for _ in range(calls):
                self._pass.run()
            return 1e6 * (time.perf_counter() - began) / calls
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        while True:
            torch.cuda._sleep(self._spin)  # type: ignore[no-untyped-call]
            first.record()
            for _ in range(calls):
                self._pass.run()
            last.record()
            all_waited = not first.query()  # type: ignore[no-untyped-call]
            last.synchronize()
            # A call that waits for the GPU, or fills its queue, never gets ahead of it.
            if all_waited or self._spin >= LONGEST_SPIN:
                return float(1000 * first.elapsed_time(last) / calls)
            self._spin *= 2


def time_and_check(one: Pass) -> dict[str, Any]:
    one.run()  # chooses the kernel, and loads or compiles it
    stopwatch = Stopwatch(one)
    calls = max(1, min(int(SAMPLE_US / stopwatch.us_per_call(1)), MOST_CALLS))
    samples = [round(stopwatch.us_per_call(calls), 3) for _ in range(SAMPLES)]
    one.run().fill_(math.nan)  # the next result gets this memory, so an element that is not written shows
    return {"us": samples, "error": error_of(one, one.run()), "limit": limit_of(one)}


def kernels_of(one: Pass) -> dict[str, Any]:
    one.run()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        one.run()
        torch.cuda.synchronize()
    times: dict[str, float] = {}
    for event in profiler.events():
        if event.device_type.name == "CUDA":
            name = (
                re.sub(r"^void |\(anonymous namespace\)::", "", event.name)
                .partition("(")[0]
                .strip()[:NAME_LENGTH]
            )
            times[name] = times.get(name, 0) + event.time_range.elapsed_us()
    return {"kernels": sorted(times, key=lambda name: -times[name])}


def each(
    work: Callable[[Pass], dict[str, Any]],
    device: str,
    passes: list[dict[str, Any]],
    reports: str,
    seconds: float,
) -> dict[str, Any]:
    """Starts no further pass after `seconds`."""
    stop_at, started = time.monotonic() + seconds, start(device)
    with Path(reports).open("a") as file:
        for fields in passes:
            print(json.dumps(work(Pass(**fields, device=started))), file=file, flush=True)
            torch.cuda.empty_cache()  # a pass's time must not depend on those before it
            if time.monotonic() > stop_at:
                break
    return torch_memory.peaks(started)


def replay(**arguments: Any) -> dict[str, Any]:
    return each(time_and_check, **arguments)


def profile(**arguments: Any) -> dict[str, Any]:
    return each(kernels_of, **arguments)
