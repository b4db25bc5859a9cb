"""The kernel times of `test-backend-ops perf`, from its console or its SQL."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.host.files.numbers import parse_number
from gpubench_ops.importers.log_run import LogRun, to_result
from gpubench_ops.importers.reading import OTHER_SUITE, ImportOptions, Reading
from gpubench_ops.importers.sql_rows import inserted
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.records import Point

PROGRAM = "test-backend-ops"
SIGN = re.compile(r"runs - +\S+ us/run|INSERT INTO test_backend_ops", re.IGNORECASE)
_BACKEND = re.compile(r"\s*Backend \d+/\d+: *(\S+)")
_DEVICE = re.compile(r"\s*Device description: *(.*\S)")
_CASE = re.compile(r"\s*(\w+\(.*\)):")
_TIME = re.compile(r"\d runs - +([\d.,]+) us/run")


def _times(path: Path, text: str) -> Iterator[tuple[str, str | None, str, float]]:
    """Yields each case's backend, device, name and microseconds."""
    backend, device, case = "unknown", None, None
    for number, line in enumerate(text.split("\n"), 1):
        if found := _BACKEND.match(line):
            backend, device = found[1], None
        elif found := _DEVICE.match(line):
            device = found[1]
        elif found := _CASE.match(line):  # a backend's own chatter can push its time onto a later line
            case = found[1]
        if "us/run" in line:
            time = _TIME.search(line)
            if not (case and time and (microseconds := parse_number(time[1]))):
                raise InputError.at(path, number, "this time has no case before it, or is not a number")
            yield backend, device, case, microseconds
            case = None
    for _, row in inserted(text, ("test_backend_ops",)):
        if microseconds := parse_number(row.get("time_us", "")):
            name = f"{row.get('op_name')}({row.get('op_params')})"
            yield row.get("backend_name", backend), row.get("device_description"), name, microseconds


def read_backend_ops(path: Path, text: str, options: ImportOptions) -> Reading:
    found: dict[tuple[str, str | None], dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for backend, device, case, microseconds in _times(path, text):
        found[backend, device][case].append([microseconds])
    if not found:
        raise InputError.at(path, None, f"it holds no time: run `{PROGRAM} perf`")
    runs = [
        LogRun(
            OTHER_SUITE,
            text,
            *classify(text, None),
            measurements=[
                Point(
                    test=case,
                    metric="time_us",
                    unit="us",
                    better="lower",
                    params={"device": backend} if len(found) > 1 else {},
                ).measured(samples, runs=[0])
                for case, samples in cases.items()
            ],
            evidence=[backend, cases],
            model_type=PROGRAM,
            backend=backend.rstrip("0123456789"),
            fingerprint={"device": device} if device else {},
        )
        for (backend, device), cases in found.items()
    ]
    return Reading.of_log(PROGRAM, [to_result(run, path, options) for run in runs])
