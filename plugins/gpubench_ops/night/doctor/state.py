"""Checks the GPUs, and what gpubench keeps: the warehouse, the spool, edited expectations and a pause."""

import shutil
from collections.abc import Iterator

from gpubench_ops.config import Config
from gpubench_ops.errors import InputError, JobFailed, TemporaryError
from gpubench_ops.home import home, state_folder
from gpubench_ops.host.gpus import select_gpu
from gpubench_ops.host.gpus.device import if_readable
from gpubench_ops.host.gpus.unmonitored import UnmonitoredGpu
from gpubench_ops.night.doctor.check import Check, fine, problem, warning
from gpubench_ops.night.gpu_health import why_busy
from gpubench_ops.night.host_state import read_host_state
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.quality import gate
from gpubench_ops.runner.attempt import RESULT_FILE
from gpubench_ops.warehouse import open_warehouse

_LEAST_FREE_GIB = 2


def check_gpu(config: Config, host: str, name: str) -> Iterator[Check]:
    subject, gpu = f"GPU {name}", config.hosts[host].gpus[name]
    try:
        device = select_gpu(gpu.device)
    except JobFailed as failure:
        yield problem(subject, failure.reason, "set its `device` to one that was found, or mend the driver")
        return
    if device is None:
        fix = "see that `nvidia-smi` works, or that the amdgpu module is loaded"
        yield warning(subject, "no NVIDIA or AMD GPU answers, so there will be no VRAM or power figures", fix)
        return
    if isinstance(device, UnmonitoredGpu):
        finding = f"{device.identity.name} at {device.identity.address}; its VRAM and power will be unknown"
        yield fine(subject, finding)
        return
    total = if_readable(device.total_mib)
    memory = f", {total:,.0f} MiB" if total else ""
    yield fine(subject, f"{device.identity.name} at {device.identity.address}{memory}")
    if in_the_way := why_busy(device, gpu.idle_mib):
        fix = "stop it before the night (the host's `before` command can), or raise `idle_mib` if it is the desktop"
        yield warning(subject, f"is not idle, so jobs would wait and be deferred: {in_the_way}", fix)


def check_warehouse(config: Config) -> Check:
    try:
        warehouse = open_warehouse(config.warehouse_url)
    except TemporaryError as outage:
        return problem("warehouse", str(outage), "start the database; until then results wait in the spool")
    except InputError as error:
        return problem("warehouse", str(error), "correct `warehouse` in the config, or $GPUBENCH_WAREHOUSE")
    warehouse.close()
    return fine("warehouse", warehouse.name)


def check_spool() -> Iterator[Check]:
    if waiting := len(list(spool_folder().glob(f"*/{RESULT_FILE}"))):
        fix = "the next night or `gpubench run` loads them, once the warehouse is up"
        yield warning("spool", f"{waiting} waiting in {spool_folder()}", fix)
    else:
        yield fine("spool", "no result waits")
    if aside := len(list(home().glob("unreadable/*"))):
        yield warning(
            "spool", f"{aside} set aside in {home() / 'unreadable'}", "look at them, then delete them"
        )
    if (free_gib := shutil.disk_usage(state_folder()).free / 2**30) < _LEAST_FREE_GIB:
        yield warning(
            "state folder", f"{free_gib:.1f} GiB free in {home()}", "free some, or move $GPUBENCH_HOME"
        )


def check_expectations() -> Iterator[Check]:
    if not any(home().glob("expectations/*.yaml")):
        return
    try:
        gate.try_suites()
    except InputError as error:
        yield problem(
            "quality gate", str(error), "mend the file, or delete it to use the one that is shipped"
        )
    else:
        yield fine("quality gate", f"the suites in {home() / 'expectations'} run")


def check_pause(host: str) -> Iterator[Check]:
    state = read_host_state(host)
    if state.stopped:
        yield problem(
            "host", state.stopped, "reset the GPU or reboot; the next night resumes once it answers"
        )
    elif state.refusal:
        yield warning("host", state.refusal, "wait, or run `gpubench pause --resume`")
