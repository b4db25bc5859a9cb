"""Finds the files under the given paths, and tells each one's format from its contents."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import MissingColumnsError, NotTextError, read_text
from gpubench_ops.host.files.csv_table import TABLE_LIMIT_MIB
from gpubench_ops.host.files.text import open_text
from gpubench_ops.importers import backend_ops
from gpubench_ops.importers.bundle_file import looks_like_a_bundle
from gpubench_ops.importers.evidence import STDERR, is_failed_run, is_server_log
from gpubench_ops.importers.history_table import read_history_table
from gpubench_ops.importers.llama_bench import has_bench_output, read_llama_bench
from gpubench_ops.importers.load_log import is_load_log, read_load_log
from gpubench_ops.importers.reading import ImportOptions, Reading
from gpubench_ops.importers.result_file import is_result_file, read_result_file
from gpubench_ops.importers.sql_rows import database_as_json, is_database
from gpubench_ops.importers.vllm_serve import is_vllm_result, read_vllm_result
from gpubench_ops.llama.logs.devices import parse_banners
from gpubench_ops.llama.logs.text import plain
from gpubench_ops.runner.attempt import RESULT_FILE

_STDOUT_SUFFIXES = (".jsonl", ".json", ".csv", ".md", ".log", ".stdout.log", ".stdout", ".out")
_RESULT_SUFFIXES = (".jsonl", ".json", ".csv", ".md", ".sql")  # beside these, NAME.log may be the stderr
_BINARY_SUFFIXES = (".gguf", ".parquet", ".safetensors")
_FORMATS = "a benchmark's output, a load-time log, a result file or a history table"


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
    if looks_like_a_bundle(head):
        raise InputError.at(path, None, "a bundle of somebody's results; say whose with --as NAME")
    if is_result_file(head):
        return read_result_file(path, read_text(path))
    if is_vllm_result(head):
        return read_vllm_result(path, read_text(path), options)
    hint = f"not {_FORMATS}"
    if not has_bench_output(head):
        try:
            return read_history_table(path, options)
        except MissingColumnsError as error:
            if len(error.missing) <= 2 + ("value" in error.found) and len(error.found) > 2:
                hint = f"as a history table it lacks {', '.join(error.missing)}; if a column of"
                hint += f" {', '.join(error.found)[:200]} holds that, use --column {error.missing[0]}=NAME"
    if reading := _read_log(path, options):
        return reading
    raise UnrecognisedError.at(path, None, hint)


def _read_log(path: Path, options: ImportOptions) -> Reading | None:
    is_stderr = bool(STDERR.search(path.name))
    if is_stderr and (stdout := _beside(path, STDERR.sub("", path.name), _STDOUT_SUFFIXES)):
        return Reading(f"stderr, read with {stdout.name}", ())
    own = plain(read_text(path))
    if path.suffix == ".log" and _could_be_stderr(own):
        for stdout in (path.with_suffix(suffix) for suffix in _RESULT_SUFFIXES):
            if has_bench_output(_text_or_nothing(stdout)):
                return Reading(f"stderr, read with {stdout.name}", ())
    text = own if is_stderr else "\n".join([own, *_stderr_of(path, own)])
    if backend_ops.SIGN.search(text):
        return backend_ops.read_backend_ops(path, text, options)
    if has_bench_output(text):
        return read_llama_bench(path, text, options)
    if is_server_log(text):
        raise UnrecognisedError.at(path, None, "a log of llama-server, which is no benchmark")
    if is_load_log(text) and (reading := read_load_log(path, text, options)):
        return reading
    if is_failed_run(path, text):
        return read_llama_bench(path, text, options)
    if parse_banners(text):
        raise UnrecognisedError.at(path, None, "it names a GPU, but holds no result and shows no failed run")
    return None


def _stderr_of(path: Path, text: str) -> Iterator[str]:
    stem = path.stem.removesuffix(".stdout")
    if stderr := _beside(path, stem, (".stderr.log", ".stderr.txt", ".stderr", ".err")):
        yield plain(read_text(stderr))
    if path.suffix in _RESULT_SUFFIXES and (log := _text_or_nothing(path.with_suffix(".log"))):
        yield from [log] if _could_be_stderr(log) and has_bench_output(text) else []


def _could_be_stderr(text: str) -> bool:
    """A log with results of its own, or from the server that was measured, is a file in its own right."""
    return not (has_bench_output(text) or is_server_log(text) or backend_ops.SIGN.search(text))


def _text_or_nothing(path: Path) -> str:
    try:
        return plain(read_text(path))
    except InputError:  # it is missing, or is reported when its own turn comes
        return ""


def _beside(path: Path, stem: str, suffixes: Iterable[str]) -> Path | None:
    others = (path.with_name(stem + suffix) for suffix in suffixes)
    return next(filter(os.path.isfile, others), None)
