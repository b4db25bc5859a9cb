"""Reads every file before any is stored, since an option's use and a name's meaning depend on them all."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.importers.reading import ImportedRun, ImportOptions, Reading
from gpubench_ops.importers.recognise import UnrecognisedError, find_files, read_file
from gpubench_ops.records import Result
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.guesses import BY_BACKEND, KnownEnvironments, Subject
from gpubench_ops.warehouse.joining import UNKNOWN
from gpubench_ops.warehouse.loading import known_ids
from gpubench_ops.warehouse.undoing import undone_ids

# Files beyond this are read again when their turn comes.
_KEPT_CHARACTERS = 64 * 2**20
_LEAST_CHARACTERS = 2**14  # what a file's records take besides
_TABLE_CHARACTERS = 2**21  # the cache of its temporary database


def stored_ids(warehouse: Warehouse, ids: Iterable[str]) -> set[str]:
    with warehouse.reading() as session:
        known = known_ids(session, list(ids))
        return known - undone_ids(session, known)


class Survey:
    def __init__(self, paths: Iterable[Path], options: ImportOptions, warehouse: Warehouse) -> None:
        self._options = options
        self._found: list[tuple[Path | None, Reading | InputError | None]] = []
        self._by_backend: dict[str, tuple[Subject, str]] = {}
        self._kinds: set[str] = set()
        self._needed: set[str] = set()
        self._kept = 0
        with warehouse.reading() as session:
            self._names = KnownEnvironments(session)
        for name, backend in options.backends.items():
            self._names.add_environment(options.host or options.default_host, name, backend=backend)
        for found in find_files(paths):
            self._found.append((found, self._add(found)) if isinstance(found, Path) else (None, found))
        stored = stored_ids(warehouse, self._by_backend)  # a copy is no second place
        for subject, source in (one for id_, one in self._by_backend.items() if id_ not in stored):
            self._names.add_source(subject, source)

    def _read(self, path: Path) -> Reading | InputError:
        try:
            return read_file(path, self._options)
        except InputError as error:
            return type(error)(str(error))  # its traceback would keep the file's text

    def _add(self, path: Path) -> Reading | InputError | None:
        reading = self._read(path)
        if isinstance(reading, InputError):
            self._kinds |= set() if isinstance(reading, UnrecognisedError) else {"unreadable"}
            return reading
        self._kinds.add(reading.kind)
        self._needed |= reading.fallbacks
        for host, environment, model in reading.subjects:
            self._names.add_environment(host, environment, model)
        size = _TABLE_CHARACTERS if reading.kind == "table" else _LEAST_CHARACTERS
        for run in reading.runs if reading.kind != "table" else ():
            size += sum(map(len, run.logs.values()))
            if run.date_from and run.result.facts.get(BY_BACKEND) and reading.kind == "log":
                source = str(run.result.facts["imported_from"])
                self._by_backend.setdefault(run.result.id, (_subject(run.result), source))
        if self._kept + size > _KEPT_CHARACTERS:
            return None
        self._kept += size
        return reading

    def __iter__(self) -> Iterator[tuple[Path | None, Reading | InputError]]:
        for path, reading in self._found:
            if reading:
                yield path, reading
            elif path:
                yield path, self._read(path)

    def refuse_unused_options(self) -> None:
        """Where nothing was recognised, or a file is unreadable, that file's own error says more."""
        if not self._kinds or "unreadable" in self._kinds:
            return
        if "table" not in self._kinds and (given := self._options.given_for_tables):
            raise InputError(f"{given[0]} is for history tables, and there is none among these files")
        if self._kinds == {"result"} and (given := self._options.given_names):
            raise InputError(f"{given[0]} is not used: a result file keeps its own names and date")

    @property
    def unneeded(self) -> Sequence[str]:
        """Says which defaults no file fell back on. They were heeded, so they are not refused."""
        said = {
            "date": "--date changed nothing: every file has a date in its contents or path",
            "better": "--better changed nothing: each metric's direction is known or stated",
        }
        given = [name for name in said if getattr(self._options, name) and name not in self._needed]
        return [said[name] for name in given] if self._kinds else []

    def guess_in(self, run: ImportedRun) -> str | None:
        """Returns what is a guess about a run's names, and the option that settles it."""
        subject = _subject(run.result)
        if unknown := [name for name in ("model", "environment") if getattr(subject, name) == UNKNOWN]:
            options = " and ".join({"model": "--model", "environment": "--env"}[name] for name in unknown)
            return f"nothing names its {' or '.join(unknown)}: give {options}"
        if run.result.facts.get(BY_BACKEND) and (doubt := self._names.doubt(subject)):
            return f"only its backend is known, and {subject.environment!r} {doubt}: give --env, a folder at a time"
        return None


def _subject(result: Result) -> Subject:
    job = result.job
    return Subject(job.host, job.gpu.name, job.environment.name, job.environment.variant, job.model.name)
