"""Decides which measurements are quarantined, and which planned ones are missing."""

import math
from collections.abc import Sequence
from typing import Any

from gpubench_ops.quality.expectations import validate
from gpubench_ops.records import (
    PEAK_VRAM_MIB,
    TOKENS_PER_S,
    Job,
    Measurement,
    Purpose,
    Result,
    Status,
    utc_now,
)
from gpubench_ops.records.metric import SHARED_METRICS
from gpubench_ops.runner.normalising import normalised
from gpubench_ops.runner.registry import all_metrics, all_suites


def _columns_of_several() -> dict[str, list[str]]:
    suites = all_suites().values()
    above_zero = [metric for metric in SHARED_METRICS if metric.better == "lower"]
    above_zero += [metric for suite in suites for metric in suite.above_zero]
    return {
        "time_or_memory": [metric.name for metric in above_zero],
        "share_pct": [metric.name for suite in suites for metric in suite.shares],
    }


def _row(result: Result, measurement: Measurement) -> dict[str, Any]:
    job, value = result.job, measurement.non_finite or measurement.value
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
        "others_over_idle_mib": max(others, default=math.nan) - job.gpu.tolerated_mib(total),
    }


def quarantine(results: Sequence[Result]) -> dict[tuple[str, int], str]:
    """Returns why each measurement that fails the gate does, by result id and position in the result."""
    import pandas as pd

    valued = [
        (result, position, measurement)
        for result in results
        for position, measurement in enumerate(map(normalised, result.measurements))
        if measurement.value is not None
    ]
    if not valued:
        return {}
    frame = pd.DataFrame([_row(result, measurement) for result, _, measurement in valued])
    values, metrics = frame["value"].tolist(), frame["metric"].tolist()
    columns = {
        column: [value if metric in own else math.nan for value, metric in zip(values, metrics, strict=True)]
        for column, own in ({metric: [metric] for metric in all_metrics()} | _columns_of_several()).items()
    }
    frame = pd.DataFrame({name: frame[name] for name in frame} | columns)
    failures = validate("measurements", frame)
    # Whatever an edited suite leaves out, these have no number that a history could use.
    reasons = {(r.id, position): "not finite" for r, position, m in valued if m.non_finite}
    for index in range(len(valued)) if failures.table else failures.rows:
        result, position, measurement = valued[index]
        reason = "; ".join([*sorted(failures.rows.get(index, [])), *failures.table])
        runs = [run for number, run in enumerate(result.runs) if number in measurement.runs]
        if others := dict.fromkeys(name for run in runs for name in run.telemetry.other_processes):
            reason += f" (also on the GPU: {'; '.join(others)})"
        reasons[result.id, position] = reason
    return reasons


def try_suites() -> None:
    """Runs the expectations on a made-up result, and raises InputError if an edited file cannot be run."""
    point, now = TOKENS_PER_S.at("pp512"), utc_now()
    names = {
        "suite": "suite",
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


def missing(planned: Sequence[Job], results: Sequence[Result]) -> list[Job]:
    """Returns the planned jobs that have a point with neither a value nor a reason."""
    answered = {(result.job.id, m.point) for result in results for m in result.measurements}
    ran = {result.job.id for result in results}
    return [
        job
        for job in planned
        if job.id not in ran or any((job.id, point) not in answered for point in job.points)
    ]
