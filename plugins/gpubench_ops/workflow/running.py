"""Runs one planned job under the host's rules: its pause, its window, an idle GPU, one retry."""

import logging
from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.records import Job, Purpose, Result, Status, utc_now
from gpubench_ops.suites.attempt import attempt
from gpubench_ops.suites.measuring import measure
from gpubench_ops.workflow import environments, gpu_health
from gpubench_ops.workflow.host_state import read_host_state, update_host_state

log = logging.getLogger(__name__)

HOST_STOPPED = "host"


def reddens(result: Result) -> bool:
    """Whether the run should show as failed. A known failure has been reported already."""
    failures = [measurement.point for measurement in result.measurements if measurement.is_failure]
    if failures and result.status is not Status.BUILD_FAILED:
        return not set(failures) <= set(result.job.known_failures)
    return result.status.is_failure


def final_results(results: Sequence[Result]) -> list[Result]:
    """Each job's last attempt."""
    return list({result.job.id: result for result in sorted(results, key=lambda r: r.finished_at)}.values())


def _check_in(job: Job) -> None:
    if cancelled.is_set():
        raise JobFailed(Status.CANCELLED, "stopped from outside")
    # Somebody who starts a run by hand wants it now.
    if job.purpose is not Purpose.MANUAL and (refusal := read_host_state(job.host).refusal):
        raise JobFailed(Status.DEFERRED, refusal)
    if job.deadline and utc_now() >= job.deadline:
        raise JobFailed(Status.DEFERRED, "the host's time window closed")


def _attempt(job: Job, results: Path, idle_wait_s: float) -> Result:
    def ready(gpu: GpuDevice | None) -> None:
        _check_in(job)
        if gpu:
            gpu_health.wait_until_idle(gpu, job, idle_wait_s, lambda: _check_in(job))

    try:
        _check_in(job)
    except JobFailed as refusal:
        return refused(job, results, refusal)
    if job.suite == environments.BUILD:
        return environments.build(job, results, lambda: _check_in(job))
    return measure(job, results, ready=ready, check_in=lambda: _check_in(job))


def refused(job: Job, results: Path, failure: JobFailed) -> Result:
    with attempt(job, results) as this:
        raise failure
    return this.result


def run_job(job: Job, results: Path, *, idle_wait_s: float = 0) -> list[Result]:
    """Every attempt is a result; the last one that belongs to the job is its outcome."""
    latest = read_host_state(job.host).latest_night
    if job.purpose is Purpose.NIGHTLY and latest and job.night < latest:
        job = job.model_copy(update={"purpose": Purpose.BACKFILL})  # later nights' history is not rewritten
    log.info("%s", job.label)
    attempts = [_attempt(job, results, idle_wait_s)]
    first = attempts[0]
    if first.status is Status.CRASHED and reddens(first):
        log.warning("  crashed (%s); trying once more", first.detail)
        # A suite that derives numbers from a whole sweep needs all of it again.
        again = {m.point for m in first.measurements if m.value is None}
        points = tuple(p for p in job.points if p in again) if job.model.path else job.points
        attempts.append(_attempt(job.model_copy(update={"points": points}), results, idle_wait_s))
    last = attempts[-1]
    if last.status is not Status.OK:
        log.warning("  %s: %s", last.status.value, last.detail)
    if any(run.status is Status.DEVICE_LOST for result in attempts for run in result.runs):
        attempts += _stop_host_if_dead(job, results)
    return attempts


def _stop_host_if_dead(job: Job, results: Path) -> list[Result]:
    fault = gpu_health.probe(job)
    if fault is None or read_host_state(job.host).stopped:
        return []
    reason = f"GPU {job.gpu.name} did not recover after {job.label}: {fault}"
    log.error("Stopping this host. %s", reason)
    update_host_state(job.host, stopped=reason, stopped_by=job)
    return [
        refused(
            environments.chore(job, HOST_STOPPED, job.gpu.name),
            results,
            JobFailed(Status.DEVICE_LOST, reason),
        )
    ]
