"""What shows that a log with no results is that of a failed run. A banner only shows that llama.cpp started."""

import re
from pathlib import Path

from gpubench_ops.importers.file_names import parse_file_name
from gpubench_ops.llama.logs.devices import parse_banners
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.records import Status

STDERR = re.compile(r"\.(?:stderr(?:\.log|\.txt)?|err)$", re.IGNORECASE)
_LOG_SUFFIXES = (".log", ".txt", ".out", ".stdout", ".jsonl")
_SERVER = re.compile(
    r"\bsrv +\S+: |\bslot +\w+: id |(?:HTTP server|server is) listening|llama server listening"
)
_EXIT_CODE = re.compile(r"^\W*exit[ _](?:code|status)\W{1,3}(\d{1,3})\W*$", re.IGNORECASE | re.MULTILINE)


def is_server_log(text: str) -> bool:
    return bool(_SERVER.search(text))


def stated_exit_code(text: str) -> int | None:
    """Returns the exit code that a script added on a line of its own."""
    codes = _EXIT_CODE.findall(text)
    return int(codes[-1]) if codes else None


def is_failed_run(path: Path, text: str) -> bool:
    """Judges a file that holds no benchmark's output. Notes and scripts quote errors too, so it must be a log."""
    is_stderr = bool(STDERR.search(path.name))
    named = parse_file_name(path).environment is not None
    exit_code = stated_exit_code(text)
    if classify(text, exit_code)[0] is not Status.OK:
        is_log = is_stderr or path.suffix.lower() in _LOG_SUFFIXES
        return named or (is_log and bool(parse_banners(text)))
    # A killed run says nothing. The file that was to hold its results ends where they should start.
    last_line = text.strip().rpartition("\n")[2]
    for_results = named and not is_stderr and path.suffix.lower() in (".log", ".jsonl")
    return for_results and exit_code is None and (not last_line or bool(parse_banners(last_line)))
