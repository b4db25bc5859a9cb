"""The words in which people's tables say how a row's run ended."""

import re
from collections.abc import Mapping

from gpubench_ops.host.files import column_name
from gpubench_ops.records import Status

_EXIT_CODES = ("exit_code", "exit_status", "exitcode", "return_code", "returncode")
_SWITCHES = ("ok", "success", "passed")
OUTCOME_COLUMNS = ("status", "run_status", "test_status", "result", "outcome", *_EXIT_CODES, *_SWITCHES)
_STATUS_WORDS = {
    **{status.value: status for status in Status},
    **dict.fromkeys(["success", "succeeded", "pass", "passed", "done", "complete", "completed"], Status.OK),
    **dict.fromkeys(["successful", "good", "finished", "valid", "exit_0"], Status.OK),
    **dict.fromkeys(["skip", "skipped"], Status.DEFERRED),
    **dict.fromkeys(["fail", "failed", "failure", "error", "crash", "mem_fault"], Status.CRASHED),
    **dict.fromkeys(["rocm_error", "hsa_aperture"], Status.CRASHED),
    **dict.fromkeys(["hang", "gpu_hang"], Status.DEVICE_LOST),
    "oom": Status.OUT_OF_MEMORY,
}
# For longer phrases, such as `FAILED (exit 134)`. None of them can make a row good.
_FAILURE_PHRASES = {
    r"time[d_]*out": Status.TIMEOUT,
    r"out_of_mem|(?:^|_)oom|killed|sigkill": Status.OUT_OF_MEMORY,
    r"device_?lost|(?<![a-z])(?:gpu)?h[au]ng": Status.DEVICE_LOST,
    r"fail|error|crash|abort|(?<!de)fault|core_dump|^exit_(?:code_)?[1-9]": Status.CRASHED,
}


def status_of(word: str | None) -> Status | None:
    """Returns None for a word that it does not know."""
    name = column_name(word) if word else "ok"
    found = (status for phrase, status in _FAILURE_PHRASES.items() if re.search(phrase, name))
    return _STATUS_WORDS.get(name) or next(found, None)


def failure_in(cells: Mapping[str, str]) -> tuple[Status, str] | None:
    """Returns the failure that a row's cells state, under any usual heading, and the reason to give."""
    for heading, cell in cells.items():
        if (column := column_name(heading)) not in OUTCOME_COLUMNS:
            continue
        word = cell
        if column in _EXIT_CODES:
            word = f"exit {cell}"
        elif column in _SWITCHES and cell.lower() in ("false", "no", "0"):
            word = "failed"
        if (status := status_of(word)) and status is not Status.OK:
            return status, f"the table says {cell if column == 'status' else f'{heading} = {cell}'}"
    return None
