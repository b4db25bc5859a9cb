"""Logs of llama-cli or llama-completion loading a model, with or without a timing script's lines."""

import re
from pathlib import Path

from gpubench_ops.importers.log_run import LogRun, to_result
from gpubench_ops.importers.reading import LOAD_SUITE, ImportOptions, Reading
from gpubench_ops.llama.logs.devices import parse_banners, used_devices
from gpubench_ops.llama.logs.facts import load_time_s
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.logs.text import decimal
from gpubench_ops.records import LOAD_S, WALL_S, Measurement, Status

_SECONDS = r"(\d*[.,]?\d+) ?s"
_ELAPSED = re.compile(rf"Elapsed #\d+: *{_SECONDS}")
_RUN_END = re.compile(r"Run #\d+ status: *(\d{1,3})")
_AVERAGE = re.compile(rf"Avg over \d+ runs?: *{_SECONDS}")
_LOAD_LOG = re.compile(r"Elapsed #\d|: +load time = |main: llama backend init")


def is_load_log(text: str) -> bool:
    return bool(_LOAD_LOG.search(text))


def read_load_log(path: Path, text: str, options: ImportOptions) -> Reading | None:
    """Returns None for a log that has neither a time nor a sign of failure, as a chat's has."""
    loads: list[list[float]] = []
    walls: list[list[float]] = []
    status, detail, exit_code = Status.OK, None, None
    for process, code in _processes(text):
        outcome, cause = classify(process, code)
        if outcome is not Status.OK:  # a load that fails at once would look like a record
            status, detail, exit_code = outcome, cause, code
            continue
        if load := load_time_s(process):
            loads.append([round(load, 6)])
        if elapsed := _ELAPSED.search(process):
            walls.append([decimal(elapsed[1])])
    # The script keeps only its last run's lines, so its mean over all that succeeded is a test of its own.
    means = [[decimal(mean)] for mean in _AVERAGE.findall(text)]
    found = {LOAD_S.at("load"): loads, WALL_S.at("load"): walls, WALL_S.at("load_mean"): means}
    measurements: list[Measurement] = [
        point.measured(samples, runs=[0]) for point, samples in found.items() if samples
    ]
    if status is Status.OK and not measurements:
        if not _RUN_END.search(text):
            return None
        status, detail = Status.NO_RESULT, "the log ends before any load time"
    run = LogRun(
        LOAD_SUITE,
        text,
        status,
        detail,
        exit_code,
        measurements=measurements,
        evidence=[loads, walls, means],
        on_cpu="buffer size" in text and not used_devices(text) and not parse_banners(text),
    )
    return Reading.of_log("load-time log", [to_result(run, path, options)])


def _processes(text: str) -> list[tuple[str, int | None]]:
    """Each process's lines and exit code."""
    pieces = _RUN_END.split(text)
    if len(pieces) > 1:
        return [(lines, int(code)) for lines, code in zip(pieces[::2], pieces[1::2], strict=False)]
    pieces = re.split(r"(?=main: llama backend init)", text)
    return [(piece, None) for piece in ["".join(pieces[:2]), *pieces[2:]]]
