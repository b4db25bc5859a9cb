"""Checks the GPUs, and what gpubench keeps: the warehouse, the spool, edited expectations and a pause."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from gpubench_ops.alerts.outbox import HEARTBEAT
from gpubench_ops.alerts.routes import fault_in, url_of
from gpubench_ops.config import Config
from gpubench_ops.config.connections import connection_in
from gpubench_ops.doctor.check import Check, fine, problem, warning
from gpubench_ops.errors import InputError, JobFailed, TemporaryError
from gpubench_ops.home import home, state_folder
from gpubench_ops.host.gpus import select_gpu
from gpubench_ops.host.gpus.amdgpu import AmdDevice
from gpubench_ops.host.gpus.device import if_readable
from gpubench_ops.host.gpus.unmonitored import UnmonitoredGpu
from gpubench_ops.night.gpu_health import why_busy
from gpubench_ops.night.host_state import read_host_state
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.quality import gate
from gpubench_ops.runner.attempt import RESULT_FILE
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.connection import WarehouseUnusable

_LEAST_FREE_GIB = 2


def check_gpu(config: Config, host: str, name: str) -> Iterator[Check]:
    subject, gpu = f"GPU {name}", config.hosts[host].gpus[name]
    try:
        device = select_gpu(gpu.device)
    except JobFailed as failure:
        yield problem(subject, failure.reason, "set its `device` to one that was found, or fix the driver")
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
    if isinstance(device, AmdDevice):
        yield from check_access(subject, [*device.render_nodes, Path("/dev/kfd")])
    if in_the_way := why_busy(device, gpu.named(name)):
        fix = "stop it before the night (the host's `before` command can), or raise `idle_mib` if it is the desktop"
        yield warning(subject, f"is not idle, so jobs would wait and be deferred: {in_the_way}", fix)


def check_access(subject: str, nodes: Iterable[Path]) -> Iterator[Check]:
    """A login lends its user the GPU until they log out. A service that lingers needs the node's group."""
    for node in filter(Path.exists, nodes):
        facts = node.stat()
        by_group = facts.st_gid in (os.getgid(), *os.getgroups()) and facts.st_mode & stat.S_IWGRP
        if not (os.getuid() in (0, facts.st_uid) or by_group or facts.st_mode & stat.S_IWOTH):
            fix = f"run `sudo usermod -aG {node.group()} $USER`, and reboot"
            if os.access(node, os.W_OK):
                yield warning(subject, f"{node} is yours only while you are logged in at the screen", fix)
            else:
                yield problem(subject, f"this user cannot open {node}", fix)


def check_warehouse(config: Config) -> Check:
    try:
        with closing(open_warehouse(config)) as warehouse:
            warehouse.check()
    except WarehouseUnusable as fault:
        return problem("warehouse", str(fault), "see docs/warehouse.md; until then results wait in the spool")
    except TemporaryError as outage:
        return problem("warehouse", str(outage), "start the database; until then results wait in the spool")
    except InputError as error:
        return problem("warehouse", str(error), "correct `warehouse` in the config, or $GPUBENCH_WAREHOUSE")
    return fine("warehouse", warehouse.name)


def check_routes(config: Config) -> Iterator[Check]:
    """Sends nothing."""
    urls = {f"route {name}": route.url for name, route in config.alerts.routes.items()}
    for subject, url in (urls | {HEARTBEAT: config.alerts.heartbeat}).items():
        is_heartbeat = subject == HEARTBEAT
        if url and (conn_id := connection_in(url.get_secret_value())) is not None:
            finding = f"only Airflow can read its Connection {conn_id!r}, so it was not checked"
            yield warning(subject, finding, "a route's can be tried with `airflow connections test`")
        elif url and (fault := fault_in(url_of(url, is_heartbeat=is_heartbeat), is_heartbeat=is_heartbeat)):
            yield problem(subject, fault, "correct it under `alerts`: see docs/alerts.md")
        elif url:
            yield fine(
                subject, "its URL is understood" + "; `gpubench alerts test` tries it" * (subject in urls)
            )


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
    if state_folder().stat().st_mode & 0o077:
        yield warning(
            "state folder", f"other users can enter {home()}", "use a folder that this user owns alone"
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
        yield problem("quality gate", str(error), "fix the file, or delete it to use the one that is shipped")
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
