"""Finds the files under the given paths, and tells each one's format from its contents."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import MissingColumnsError, NotTextError, read_text
from gpubench_ops.host.files.csv_table import TABLE_LIMIT_MIB
from gpubench_ops.host.files.text import open_text
from gpubench_ops.importers import backend_ops
from gpubench_ops.importers.file_names import parse_file_name
from gpubench_ops.importers.history_table import read_history_table
from gpubench_ops.importers.llama_bench import has_bench_output, read_llama_bench
from gpubench_ops.importers.load_log import is_load_log, read_load_log
from gpubench_ops.importers.reading import ImportOptions, Reading
from gpubench_ops.importers.result_file import is_result_file, read_result_file
from gpubench_ops.importers.sql_rows import database_as_json, is_database
from gpubench_ops.llama.logs.devices import parse_banners
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.logs.text import plain
from gpubench_ops.records import Status
from gpubench_ops.runner.attempt import RESULT_FILE

_STDERR = re.compile(r"\.(?:stderr(?:\.log|\.txt)?|err)$")
_STDOUT_SUFFIXES = (".jsonl", ".json", ".csv", ".md", ".log", ".stdout.log", ".stdout", ".out")
_BINARY_SUFFIXES = (".gguf", ".parquet", ".safetensors")
_FORMATS = "a llama.cpp benchmark's output, a load-time log, a result file or a history table"


class UnrecognisedError(InputError):
    """The file holds no results, as opposed to results that cannot be read."""


def find_files(paths: Iterable[Path]) -> Iterator[Path | InputError]:
    """Each file once, in order, and an error for each folder that cannot be listed."""
    seen: set[str] = set()
    for top in paths:
        for found in _walk(top) if os.path.isdir(top) else [top]:  # noqa: PTH112 (is_dir can raise)
            if isinstance(found, InputError):
                yield found
            elif (real := os.path.realpath(found)) not in seen:
                seen.add(real)
                yield found


def _walk(top: Path) -> Iterator[Path | InputError]:
    errors: list[OSError] = []
    visited: set[str] = set()
    for folder, subfolders, names in os.walk(top, onerror=errors.append, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        if RESULT_FILE in names and _is_ours(Path(folder, RESULT_FILE)):
            subfolders.clear()
            names = [RESULT_FILE]  # the logs beside it are the same measurements
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))
    yield from (InputError.at(error.filename, None, f"cannot list it: {error.strerror}") for error in errors)


def _is_ours(path: Path) -> bool:
    try:
        return is_result_file(read_text(path))
    except InputError:
        return False


def read_file(path: Path, options: ImportOptions) -> Reading:
    """Raises InputError before any run is given out, so a file loads whole or not at all."""
    if path.suffix in _BINARY_SUFFIXES:
        raise UnrecognisedError.at(path, None, "not a text file")
    if path.is_file() and is_database(path):
        if rows := database_as_json(path):
            return read_llama_bench(path, rows, options)
        raise UnrecognisedError.at(
            path, None, "a database with no rows of llama-bench; for a backup, see `restore`"
        )
    try:
        with open_text(path, limit_mib=TABLE_LIMIT_MIB) as stream:
            head = stream.read(65_536)
    except NotTextError as error:
        raise UnrecognisedError(str(error)) from None
    if is_result_file(head):
        return read_result_file(path, read_text(path))
    hint = f"not {_FORMATS}"
    if not has_bench_output(head):
        try:
            return read_history_table(path, options)
        except MissingColumnsError as error:
            if len(error.missing) <= 2 and len(error.found) > 2:
                hint = f"as a history table it lacks {', '.join(error.missing)}; if a column of"
                hint += f" {', '.join(error.found)[:200]} holds that, use --column {error.missing[0]}=NAME"
    if reading := _read_log(path, options):
        return reading
    raise UnrecognisedError.at(path, None, hint)


def _read_log(path: Path, options: ImportOptions) -> Reading | None:
    is_stderr = bool(_STDERR.search(path.name))
    if is_stderr and (stdout := _beside(path, _STDERR.sub("", path.name), _STDOUT_SUFFIXES)):
        return Reading(f"stderr, read with {stdout.name}", ())
    text = plain(read_text(path))
    stem = path.stem.removesuffix(".stdout")
    stderr = None if is_stderr else _beside(path, stem, (".stderr.log", ".stderr.txt", ".stderr", ".err"))
    if stderr:
        text += "\n" + plain(read_text(stderr))
    if backend_ops.SIGN.search(text):
        return backend_ops.read_backend_ops(path, text, options)
    if has_bench_output(text):
        return read_llama_bench(path, text, options)
    if is_load_log(text):
        return read_load_log(path, text, options)
    # A run can die before it prints anything of its own: then only the name says that it was one.
    named = parse_file_name(path).environment is not None
    failed = classify(text, None)[0] is not Status.OK
    started = bool(parse_banners(text))
    if is_stderr and started and not failed:
        raise UnrecognisedError.at(path, None, "the stderr of a run whose results are not beside it")
    is_log = path.suffix.lower() in (".log", ".jsonl") or is_stderr
    if (started and (failed or named or is_log)) or (named and (failed or (is_log and not text.strip()))):
        return read_llama_bench(path, text, options)
    return None


def _beside(path: Path, stem: str, suffixes: Iterable[str]) -> Path | None:
    others = (path.with_name(stem + suffix) for suffix in suffixes)
    return next(filter(os.path.isfile, others), None)
