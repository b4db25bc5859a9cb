"""Whether a GPU is free to measure on, and whether it is alive at all."""

import logging
import time
from collections.abc import Callable

from gpubench_ops.errors import GpuMissing, JobFailed, ProcessesWillNotEnd
from gpubench_ops.home import state_folder
from gpubench_ops.host.family import describe
from gpubench_ops.host.gpus.device import GpuDevice, GpuLost, Unreadable, if_readable
from gpubench_ops.host.supervisor import Command, cancelled, supervise
from gpubench_ops.llama.backends import monitored_vendors
from gpubench_ops.llama.build.builder import Builder
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.llama.logs.devices import parse_device_list
from gpubench_ops.records import Gpu, Job, Status
from gpubench_ops.runner.job_gpu import device_of
from gpubench_ops.runner.registry import all_suites

log = logging.getLogger(__name__)

RESET_WAIT_S = 60.0  # a driver that recovers from a hang takes some seconds to reset the GPU
_POLL_S = 1.0
_BUSY_PCT = 30  # a desktop at rest shows up to 11
_ACTIVITY_S = 1.5
_NOBODY_MIB = 64
_MEMORY_TOLERANCE = 0.98  # a sweep fills the GPU, and must not be deferred because a desktop grew a little


def is_working(gpu: GpuDevice) -> bool:
    """A driver averages its figure over up to a second, so our own last process may still be in it."""
    until = time.monotonic() + _ACTIVITY_S
    while (if_readable(gpu.busy_pct) or 0) >= _BUSY_PCT:
        if time.monotonic() > until:
            if is_idle := gpu.only_seems_busy():
                log.info("The GPU reads 100% busy, but only for a HIP process that does no work")
            return not is_idle
        time.sleep(_ACTIVITY_S / 20)
    return False


def why_busy(gpu: GpuDevice, configured: Gpu, expected_mib: float | None = None) -> str | None:
    """Says what holds the GPU. Returns None if it is idle, with room for a job of the expected size."""
    gpu.look_for_processes(None)
    others = if_readable(gpu.processes) or {}
    used = if_readable(gpu.used_mib)
    used = sum(mib or 0 for mib in others.values()) if used is None else used
    total = if_readable(gpu.total_mib)
    # A job that would not fit on the empty GPU either is run, and its failure stored.
    needed = _MEMORY_TOLERANCE * (expected_mib or 0)
    too_full = total and others and total - used < needed < total
    holds_little = used <= configured.tolerated_mib(total) and not too_full
    if holds_little and not (used > _NOBODY_MIB and is_working(gpu)):
        return None
    largest = sorted(others, key=lambda pid: -(others[pid] or 0))[:3]
    names = ", ".join(describe(pid) for pid in largest) or "a process that this user cannot see"
    return (
        f"the GPU is kept busy by {names}"
        if holds_little
        else f"{used:.0f} MiB of the GPU is held by {names}"
    )


def wait_until_idle(gpu: GpuDevice, job: Job, wait_s: float, check_in: Callable[[], None]) -> None:
    give_up_at = time.monotonic() + wait_s
    announced = False
    # How a job's memory is split among several GPUs is not known beforehand.
    expected_mib = None if job.gpu.members else job.expected_mib
    each = list(zip(gpu.members, job.gpu.members or [job.gpu], strict=True))
    while in_the_way := next(filter(None, (why_busy(one, own, expected_mib) for one, own in each)), None):
        if time.monotonic() >= give_up_at:
            raise JobFailed(Status.DEFERRED, in_the_way)
        if not announced:
            log.info("Waiting up to %.0f minutes: %s", wait_s / 60, in_the_way)
            announced = True
        try:
            check_in()
        except JobFailed as ending:
            raise JobFailed(ending.status, f"{ending.reason}, while {in_the_way}") from None
        time.sleep(min(_POLL_S, wait_s))


def _fault(job: Job) -> str | None:
    try:
        gpu = device_of(job.gpu, job.environment.backend)
        if gpu:
            _raise_if_lost(gpu)
        if not all_suites()[job.suite].needs.programs:
            return (
                None if gpu or not monitored_vendors(job.environment.backend) else "the driver lists no GPU"
            )
        build = (
            Builder(job.environment, job.revision, state_folder("scratch")).ensure() if job.revision else None
        )
        with supervise(job.environment.place, gpu, whole_host=gpu is None) as supervisor:
            llama = LlamaInstall(
                supervisor, job.environment, build.bin_dir if build else None, circumstances="probe"
            )
            argv = [llama.completion.path, "--list-devices"]
            listing = supervisor.run(Command(argv, "probe", 60, mounts=llama.mounts, sampled=False))
    except (GpuMissing, GpuLost, ProcessesWillNotEnd) as failure:
        return str(failure)
    except JobFailed:  # an environment that does not start says nothing about the GPU
        return None
    if listing.run.status in (Status.TIMEOUT, Status.DEVICE_LOST):
        return f"listing the devices hangs: {listing.reason}"
    return "llama.cpp lists no device" if listing.ok and not parse_device_list(listing.text) else None


def _raise_if_lost(gpu: GpuDevice) -> None:
    try:
        gpu.used_mib()
    except GpuLost:
        raise
    except Unreadable:  # a working GPU may keep the figure from this user
        return


def probe(job: Job) -> str | None:
    """Why the job's GPU is dead, or None if it answers."""
    give_up_at = time.monotonic() + RESET_WAIT_S
    while (fault := _fault(job)) and time.monotonic() < give_up_at and not cancelled.is_set():
        time.sleep(min(5, RESET_WAIT_S))
    return fault
