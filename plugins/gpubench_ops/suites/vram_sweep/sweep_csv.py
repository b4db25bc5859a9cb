"""Reads a batch sweep that somebody else measured."""

import re
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import Row, read_table
from gpubench_ops.records import Status
from gpubench_ops.suites.vram_sweep.formula import BatchRun

MAX_ROWS = 100_000
MAX_MIB = 10**8

_STATUSES = {
    **{status.value.replace("_", ""): status for status in Status},
    **dict.fromkeys(("", "success", "succeeded", "pass", "passed", "done", "completed"), Status.OK),
    **dict.fromkeys(("oom", "cudaoom", "cudaoutofmemory", "outofmemoryerror"), Status.OUT_OF_MEMORY),
    **dict.fromkeys(("fail", "failed", "failure", "error", "crash", "killed"), Status.CRASHED),
    "timedout": Status.TIMEOUT,
    "skipped": Status.DEFERRED,
}
LARGEST_BATCH = 10**9


def read_sweep(path: Path) -> list[BatchRun]:
    table = read_table(
        path,
        required=["batch_size", "peak_vram_mib"],
        optional=["status"],
        aliases={"batch_size": ["batch"], "peak_vram_mib": ["vram_mib", "peak_mib"]},
        limit_mib=20,
    )
    readings = []
    for row in table:
        readings.append(_reading(row))
        if len(readings) > MAX_ROWS:
            raise InputError.at(path, row.line, f"more than {MAX_ROWS:,} rows, which is the limit")
    return readings


def _status(text: str) -> Status | None:
    return _STATUSES.get(re.sub(r"[\s_-]", "", text.lower()))


def _reading(row: Row) -> BatchRun:
    batch = row.integer("batch_size")
    if batch is None or not 1 <= batch <= LARGEST_BATCH:
        raise row.error(f"batch_size {row.text('batch_size') or ''!r} must be from 1 to {LARGEST_BATCH:,}")
    status = _status(row.text("status") or "")
    if status is None:
        raise row.error(f"status {row.text('status')!r} is none of {', '.join(Status)}")
    cell = row.text("peak_vram_mib") or ""
    if _status(cell) is Status.OUT_OF_MEMORY:
        status = Status.OUT_OF_MEMORY
    # nvidia-smi puts its reason in brackets: [N/A], [Insufficient Permissions].
    if status is not Status.OK or re.fullmatch(r"\[\D*\]", cell):
        return BatchRun(batch_size=batch, status=status)
    mib = row.number("peak_vram_mib", "MiB")
    if mib is not None and not 0 <= mib <= MAX_MIB:
        raise row.error(f"peak_vram_mib {cell!r} must be from 0 to {MAX_MIB:,}; is it in MiB?")
    return BatchRun(batch_size=batch, mib=mib or None)  # No process runs in 0 MiB: the poll missed it.
