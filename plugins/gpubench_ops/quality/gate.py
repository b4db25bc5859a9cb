"""Decides which measurements are quarantined, and which planned ones are missing."""

import math
from collections.abc import Sequence
from typing import Any

from gpubench_ops.quality.expectations import validate
from gpubench_ops.records import (
    KERNEL_US,
    LOAD_S,
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    TOKENS_PER_S,
    WALL_S,
    Job,
    Measurement,
    Purpose,
    Result,
    Status,
    utc_now,
)

_TIMES_AND_PEAKS = [metric.name for metric in (LOAD_S, WALL_S, KERNEL_US, PEAK_VRAM_MIB, PEAK_RAM_MIB)]


def _row(result: Result, measurement: Measurement) -> dict[str, Any]:
    job, value = result.job, measurement.value
    runs = [result.runs[index] for index in measurement.runs if 0 <= index < len(result.runs)]
    expected = job.environment.backend
    used = next((run.backend for run in runs if run.backend not in (None, expected)), expected)
    others = [run.telemetry.others_vram_mib for run in runs if run.telemetry.others_vram_mib is not None]
    total = next((run.telemetry.total_vram_mib for run in runs if run.telemetry.total_vram_mib), None)
    is_vram = measurement.metric == PEAK_VRAM_MIB.name
    return {
        "host": job.host,
        "environment": job.environment.name,
        "suite": job.suite,
        "model": job.model.name,
        "test": measurement.test,
        "metric": measurement.metric,
        "value": value,
        "share_of_gpu_memory": value / total if is_vram and total and value is not None else math.nan,
        "backend_expected": expected,
        "backend_used": used,
        "others_over_idle_mib": max(others, default=math.nan) - job.gpu.idle_mib,
    }


def quarantine(results: Sequence[Result]) -> dict[tuple[str, int], str]:
    """The reason for each measurement that fails, by result id and position. Failures have no value to check."""
    import pandas as pd

    valued = [
        (result, position, measurement)
        for result in results
        for position, measurement in enumerate(result.measurements)
        if measurement.value is not None
    ]
    if not valued:
        return {}
    frame = pd.DataFrame([_row(result, measurement) for result, _, measurement in valued])
    for metric in (TOKENS_PER_S.name, *_TIMES_AND_PEAKS):
        frame[metric] = frame["value"].where(frame["metric"] == metric)
    frame["time_or_memory"] = frame["value"].where(frame["metric"].isin(_TIMES_AND_PEAKS))
    failures = validate("measurements", frame)
    reasons = {}
    for index in range(len(valued)) if failures.table else failures.rows:
        result, position, measurement = valued[index]
        reason = "; ".join([*sorted(failures.rows.get(index, [])), *failures.table])
        runs = [run for number, run in enumerate(result.runs) if number in measurement.runs]
        if others := dict.fromkeys(name for run in runs for name in run.telemetry.other_processes):
            reason += f" (also on the GPU: {'; '.join(others)})"
        reasons[result.id, position] = reason
    return reasons


def try_suites() -> None:
    """Raises InputError if an edited suite cannot be run."""
    point, now = TOKENS_PER_S.at("pp512"), utc_now()
    names = {
        "suite": "gdn",
        "host": "host",
        "environment": {"name": "environment"},
        "model": {"name": "model"},
    }
    job = Job.model_validate({**names, "purpose": Purpose.MANUAL, "night": now.date(), "points": [point]})
    result = Result(
        id="",
        job=job,
        status=Status.OK,
        started_at=now,
        finished_at=now,
        measurements=(point.measured([[1]]),),
    )
    quarantine([result])
    missing([job], [result])


def missing(planned: Sequence[Job], results: Sequence[Result]) -> list[Job]:
    """The jobs with a point that has neither a value nor a reason."""
    import pandas as pd

    answered = {(result.job.id, m.point) for result in results for m in result.measurements}
    answered_jobs = {result.job.id for result in results}
    rows = [
        {"job": job.id, "suite": job.suite, "environment": job.environment.name, "model": job.model.name}
        | {"answered": (job.id, point) in answered if point else job.id in answered_jobs}
        for job in planned
        for point in job.points or [None]
    ]
    if not rows:
        return []
    failed = {rows[index]["job"] for index in validate("plan", pd.DataFrame(rows)).rows}
    return [job for job in planned if job.id in failed]
