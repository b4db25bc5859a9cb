"""Runs one planned job under the host's rules: its pause, its window, an idle GPU, one retry."""

import logging
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.night import environments, gpu_health
from gpubench_ops.night.host_state import changing_host_state, read_host_state
from gpubench_ops.records import NO_GPU, Job, Purpose, Result, Status, Task, utc_now
from gpubench_ops.runner.attempt import attempt
from gpubench_ops.runner.measuring import measure
from gpubench_ops.runner.registry import all_suites

log = logging.getLogger(__name__)

WINDOW_CLOSED = "the host's time window closed"
_NEEDS_TO_START = 0.8  # of its expected duration; with less time left, a shorter job can use it better


def fails_the_run(result: Result) -> bool:
    """Whether the run should show as failed. A known failure has been reported already."""
    if result.job.purpose is Purpose.CONTROL:  # the night falls back on history, and its report says so
        return False
    failures = [measurement.point for measurement in result.measurements if measurement.is_failure]
    if failures and result.status not in (Status.BUILD_FAILED, Status.CANCELLED):
        return not set(failures) <= set(result.job.known_failures)
    return result.status.is_failure


def final_results(results: Sequence[Result]) -> list[Result]:
    """Each job's last attempt. A retry that was deferred leaves the earlier outcome standing."""
    ordered = sorted(results, key=lambda result: (result.status is not Status.DEFERRED, result.finished_at))
    return sorted({result.job.id: result for result in ordered}.values(), key=lambda r: r.finished_at)


def _check_host(job: Job) -> None:
    if cancelled.is_set():
        raise JobFailed(Status.CANCELLED, "stopped from outside")
    # Somebody who starts a run by hand wants it now.
    if job.purpose is not Purpose.MANUAL and (refusal := read_host_state(job.host).refusal):
        raise JobFailed(Status.DEFERRED, refusal)
    if job.deadline and utc_now() >= job.deadline:
        raise JobFailed(Status.DEFERRED, WINDOW_CLOSED)


def check_time_left(job: Job) -> None:
    if job.deadline and job.expected_s and job.points and not job.pinned:
        left_s = (job.deadline - utc_now()).total_seconds()
        if left_s < job.expected_s * _NEEDS_TO_START:
            reason = f"it takes {job.expected_s / 60:.0f} minutes, and the window has {max(left_s, 0) / 60:.0f} left"
            raise JobFailed(Status.DEFERRED, reason)


def host_rules(
    job: Job, idle_wait_s: float, give_way: Callable[[], None] = lambda: None
) -> tuple[Callable[[GpuDevice | None], None], Callable[[], None]]:
    """Returns the `ready` and `check_in` that hold a job to its host's pause, window and idle GPU."""

    def check_in() -> None:
        _check_host(job)
        give_way()

    def ready(gpu: GpuDevice | None) -> None:
        check_in()
        if gpu:
            gpu_health.wait_until_idle(gpu, job, idle_wait_s, check_in)

    return ready, check_in


def _attempt(job: Job, results: Path, idle_wait_s: float, give_way: Callable[[], None]) -> Result:
    ready, check_in = host_rules(job, idle_wait_s, give_way)
    try:
        check_time_left(job)
        check_in()
    except JobFailed as refusal:
        return refused(job, results, refusal)
    if job.task is Task.BUILD:
        return environments.build(job, results, check_in)
    return measure(job, results, ready=ready, check_in=check_in)


def refused(job: Job, results: Path, failure: JobFailed) -> Result:
    with attempt(job, results) as this:
        raise failure
    return this.result


def run_job(
    job: Job,
    results: Path,
    *,
    idle_wait_s: float = 0,
    give_way: Callable[[], None] = lambda: None,
    retry: bool = True,
) -> list[Result]:
    """Every attempt is a result; `final_results` picks the outcome. `give_way` may raise JobFailed to end it."""
    if job.purpose is Purpose.NIGHTLY and read_host_state(job.host).is_old_night(job.night):
        job = job.replace(purpose=Purpose.BACKFILL)  # later nights' history is not rewritten
    attempts = [_attempt(job, results, idle_wait_s, give_way)]
    first = attempts[0]
    if retry and job.task is Task.MEASURE and first.status is Status.CRASHED and fails_the_run(first):
        log.warning("  crashed (%s); trying once more", first.detail)
        attempts.append(_attempt(_unfinished(job, first), results, idle_wait_s, give_way))
    last = attempts[-1]
    if last.status is not Status.OK:
        log.warning("  %s", last.in_words)
    hung = any(run.status in (Status.DEVICE_LOST, Status.TIMEOUT) for r in attempts for run in r.runs)
    if hung and job.gpu.name != NO_GPU and job.task is Task.MEASURE:
        attempts += _stop_host_if_dead(job, results)
    return attempts


def _unfinished(job: Job, first: Result) -> Job:
    again = {measurement.point for measurement in first.measurements if measurement.value is None}
    points = (
        tuple(point for point in job.points if point in again)
        if all_suites()[job.suite].independent_points
        else ()
    )
    return job.replace(points=points or job.points, expected_s=None)


def gpu_check_job(job: Job, night: date) -> Job:
    """That a GPU died or came back is tonight's news, whichever run or date found it."""
    latest = read_host_state(job.host).latest_night or night
    tonight = job.replace(purpose=Purpose.NIGHTLY, night=max(night, latest))
    return environments.beside(tonight, Task.GPU_CHECK, job.gpu.name)


def _stop_host_if_dead(job: Job, results: Path) -> list[Result]:
    fault = gpu_health.probe(job)
    if fault is None or cancelled.is_set() or read_host_state(job.host).stopped:
        return []
    reason = f"GPU {job.gpu.name} did not recover after {job.label}: {fault}"
    log.error("Stopping this host. %s", reason)
    with changing_host_state(job.host) as state:
        state.stopped, state.stopped_by = reason, job
    return [refused(gpu_check_job(job, job.night), results, JobFailed(Status.DEVICE_LOST, reason))]
