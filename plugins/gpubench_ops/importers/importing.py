"""Imports files: reads each, passes its results through the gate, and loads them in batches."""

import gc
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import Literal, TypeGuard

from gpubench_ops.errors import InputError
from gpubench_ops.importers import (
    ImportedRun,
    ImportOptions,
    UnrecognisedError,
    find_files,
    read_file,
)
from gpubench_ops.importers.earlier_imports import EarlierImports
from gpubench_ops.importers.file_names import storable
from gpubench_ops.importers.log_run import READER
from gpubench_ops.importers.near_names import alias_hints
from gpubench_ops.quality import gate
from gpubench_ops.records import Measurement, Purpose, Result, utc_now
from gpubench_ops.records.facts import MODEL_BYTES
from gpubench_ops.runner.normalising import normalised
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.joining import LiveSeries, SeriesName
from gpubench_ops.warehouse.loading import known_ids, load_results, series_handle, series_identity
from gpubench_ops.warehouse.undoing import imported_from, make_way, undo_imports, undone_ids

log = logging.getLogger(__name__)

_BATCH_ROWS = 20_000
_BATCH_LOG_CHARACTERS = 32 * 2**20
_PROGRESS_EVERY_ROWS = 200_000
_READ_OTHERWISE = (
    "an earlier release imported it and read it in another way, so nothing was added;"
    " to replace that, use `gpubench import --undo` on it, and import it again"
)
_NO_DATE = "no date in its contents or path: give --date YYYY-MM-DD, or put it in a folder of that name"


@dataclass
class FileReport:
    path: Path | None
    state: Literal["read", "undated", "unreadable", "unrecognised"] = "read"
    format: str | None = None
    cause: str | None = None
    warnings: list[str] = field(default_factory=list)
    date_from: str | None = None
    first_date: date | None = None
    last_date: date | None = None
    runs: int = 0
    new_runs: int = 0
    failed_runs: int = 0
    measurements: int = 0
    quarantined: int = 0


@dataclass(frozen=True)
class RunReport:
    """What became of one run. `joins` and `quarantine` go by each measurement's position."""

    path: Path
    run: ImportedRun
    new: bool
    quarantine: Sequence[str | None]
    joins: Sequence[SeriesName | None]


@dataclass
class ImportReport:
    files: list[FileReport] = field(default_factory=list)
    # Each imported series, and the live ones that it fits. It joins one only if it fits no other.
    series: dict[SeriesName, list[SeriesName]] = field(default_factory=dict)
    hints: list[str] = field(default_factory=list)


def import_paths(
    paths: Iterable[Path],
    options: ImportOptions,
    warehouse: Warehouse,
    *,
    dry_run: bool = False,
    on_run: Callable[[RunReport], None] | None = None,
) -> ImportReport:
    """A file that cannot be read is reported, and the rest load. Running it again finishes one cut short."""
    importing = _Import(warehouse, dry_run, on_run)
    with _collecting_only_between_batches():
        for found in find_files(paths):
            if isinstance(found, InputError):
                importing.report.files.append(FileReport(None, "unreadable", cause=str(found)))
            else:
                importing.add_file(found, options)
        importing.flush()
    live = importing.live
    importing.report.hints += alias_hints(
        (name.renamed(live.aliases) for name in importing.report.series), live.names
    )
    return importing.report


def undo_paths(
    paths: Sequence[Path], options: ImportOptions, warehouse: Warehouse, *, dry_run: bool = False
) -> int:
    """Takes back what was imported from these paths, or from copies of their files. Returns how many runs."""
    ids: set[str] = set()
    earlier = EarlierImports(warehouse)
    for file in (found for found in find_files(paths) if isinstance(found, Path)):
        with suppress(InputError):  # it may have been moved or changed since, and is then found by its path
            runs = read_file(file, options).runs
            ids |= earlier.read_otherwise(runs) if _is_log(runs) else set()
            ids |= {run.result.id for run in runs}
    with warehouse.writing() as session:
        ids = ids.union(*(imported_from(session, storable(path.absolute())) for path in paths))
        return undo_imports(session, ids, dry_run=dry_run)


def _is_log(runs: Iterable[ImportedRun]) -> TypeGuard[list[ImportedRun]]:
    return isinstance(runs, list) and all(READER in run.result.facts for run in runs)


@contextmanager
def _collecting_only_between_batches() -> Iterator[None]:
    """Python's collector would walk each batch's records again and again, for a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Import:
    def __init__(
        self, warehouse: Warehouse, dry_run: bool, on_run: Callable[[RunReport], None] | None
    ) -> None:
        self.report = ImportReport()
        self._warehouse = warehouse
        self._dry_run = dry_run
        self._on_run = on_run
        with warehouse.reading() as session:
            self.live = LiveSeries(session)
        self._batch: list[tuple[Path, FileReport, ImportedRun]] = []
        self._rows = self._log_characters = self._rows_done = 0
        self._joins: dict[Hashable, SeriesName | None] = {}
        self._earlier = EarlierImports(warehouse)
        self._sizes: dict[str, tuple[object, Path]] = {}
        self._log_ids: set[str] = set()
        self._log_points: dict[tuple[Hashable, date], Path] = {}

    def add_file(self, path: Path, options: ImportOptions) -> None:
        file = FileReport(path)
        self.report.files.append(file)
        try:
            reading = read_file(path, options)
        except InputError as error:
            file.state = "unrecognised" if isinstance(error, UnrecognisedError) else "unreadable"
            file.cause = str(error)
            return
        file.format, file.warnings = reading.format, list(reading.warnings)
        if _is_log(reading.runs) and self._earlier.read_otherwise(reading.runs):
            file.warnings = [_READ_OTHERWISE]
            file.runs = len(reading.runs)
            return
        for run in reading.runs:
            self._batch.append((path, file, run))
            self._rows += 1 + len(run.result.measurements)
            self._log_characters += sum(map(len, run.logs.values()))
            if self._rows >= _BATCH_ROWS or self._log_characters >= _BATCH_LOG_CHARACTERS:
                self.flush()
                gc.collect(2 if gc.get_count()[2] >= 10 else 1)  # the oldest objects only now and then

    def flush(self) -> None:
        dated = {run.result.id: run for _, _, run in reversed(self._batch) if run.date_from}
        with self._warehouse.reading() as session:
            known = known_ids(session, list(dated))
            known -= undone_ids(session, known)
        results = [run.result for run in reversed(dated.values()) if run.result.id not in known]
        held_back: dict[tuple[str, int], str] = {}
        if results and not self._dry_run:
            held_back = gate.quarantine(results)
            with self._warehouse.writing() as session:
                make_way(session, [result.id for result in results])
                results = load_results(
                    session,
                    results,
                    held_back,
                    lambda r: {n: t.encode() for n, t in dated[r.id].logs.items()},
                )
        new_ids = {result.id for result in results}
        for path, file, run in self._batch:
            result = run.result
            new = result.id in new_ids
            new_ids.discard(result.id)  # a second copy in the same batch is not new
            reasons = [
                held_back.get((result.id, n)) if new else None for n in range(len(result.measurements))
            ]
            joins = [self._join(result, measurement) for measurement in result.measurements]
            outcome = RunReport(path, run, new, reasons, joins)
            _count(file, outcome)
            self._note_collisions(file, outcome)
            if self._on_run:
                self._on_run(outcome)
        before = self._rows_done
        self._rows_done += sum(len(run.result.measurements) for _, _, run in self._batch)
        if self._rows_done // _PROGRESS_EVERY_ROWS > before // _PROGRESS_EVERY_ROWS:
            log.info("%s measurements so far", f"{self._rows_done:,}")
        self._batch, self._rows, self._log_characters = [], 0, 0

    def _join(self, result: Result, measurement: Measurement) -> SeriesName | None:
        job = result.job
        handle = series_handle(job, measurement)
        if handle not in self._joins:
            name = SeriesName.of(series_identity(job, measurement) | {"unit": normalised(measurement).unit})
            matches = self.report.series[name] = self.live.matching(
                name, lambda: result.fingerprint.extra.get("threads")
            )
            self._joins[handle] = matches[0] if len(matches) == 1 else None
        return self._joins[handle]

    def _note_collisions(self, file: FileReport, outcome: RunReport) -> None:
        """Between logs. A history table finds its own, without holding every row in memory."""
        result = outcome.run.result
        is_log = outcome.run.logs and result.job.purpose is Purpose.IMPORTED
        if not is_log or not outcome.run.date_from or result.id in self._log_ids:
            return
        self._log_ids.add(result.id)
        if size := result.facts.get(MODEL_BYTES):
            first_size, first = self._sizes.setdefault(result.job.model.name, (size, outcome.path))
            if not math.isclose(float(str(size)), float(str(first_size)), rel_tol=0.02):
                file.warnings.append(
                    f"its model has another size than that of the same name in {first}; use --model"
                )
        points = [(series_handle(result.job, m), result.job.night) for m in result.measurements]
        if other := next((self._log_points[point] for point in points if point in self._log_points), None):
            file.warnings.append(
                f"measures the same series on the same date as {other}, and the history uses the later run; "
                "if they differ in a setting, import each with its own --variant"
            )
        self._log_points |= dict.fromkeys(points, outcome.path)


def _tomorrow() -> date:
    return utc_now().date() + timedelta(days=1)


def _count(file: FileReport, outcome: RunReport) -> None:
    result, night = outcome.run.result, outcome.run.result.job.night
    file.runs += 1
    file.new_runs += outcome.new
    file.failed_runs += result.status.is_failure
    file.measurements += len(result.measurements)
    if reasons := [reason for reason in outcome.quarantine if reason]:
        if not file.quarantined:
            file.warnings.append(f"first quarantined: {night} {result.job.label}: {reasons[0]}")
        file.quarantined += len(reasons)
    if outcome.run.date_from is None:
        file.state, file.cause = "undated", f"{outcome.path}: {_NO_DATE}"
    else:
        # One mistyped year would make every other series look long ended.
        if night > _tomorrow() >= (file.last_date or date.min):
            file.warnings.append(f"{night} is in the future; check the date")
        file.date_from = outcome.run.date_from
        file.first_date = min(night, file.first_date or night)
        file.last_date = max(night, file.last_date or night)
