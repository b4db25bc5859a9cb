"""Imports files: reads each, passes its results through the gate, and loads them in batches."""

import gc
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from pathlib import Path
from typing import Literal

from gpubench_ops.errors import InputError
from gpubench_ops.importers import (
    ImportedRun,
    ImportOptions,
    Reading,
    UnrecognisedError,
)
from gpubench_ops.importers.earlier_imports import EarlierImports
from gpubench_ops.importers.file_names import storable
from gpubench_ops.importers.near_names import alias_hints
from gpubench_ops.importers.survey import Survey, stored_ids
from gpubench_ops.quality import gate
from gpubench_ops.records import Measurement, Purpose, Result, utc_now
from gpubench_ops.records.facts import MODEL_BYTES
from gpubench_ops.runner.normalising import normalised
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.garbage import without_collecting
from gpubench_ops.warehouse.guesses import GUESSED
from gpubench_ops.warehouse.joining import LiveSeries, SeriesName
from gpubench_ops.warehouse.loading import load_results, series_handle, series_identity
from gpubench_ops.warehouse.undoing import imported_from, make_way, undo_imports

log = logging.getLogger(__name__)

_BATCH_ROWS = 20_000
_BATCH_LOG_CHARACTERS = 32 * 2**20
_PROGRESS_EVERY_ROWS = 200_000
_READ_OTHERWISE = (
    "it was imported before, and read or named in another way, so nothing was added;"
    " to replace that, use `gpubench import --undo` on it, and import it again"
)
_NO_RUNS_NOW = (
    "an earlier release took it for a run, which is still in the history; use `gpubench import --undo` on it"
)
_NO_DATE = "no date in its contents or path: give --date YYYY-MM-DD, or put it in a folder of that name"


@dataclass
class FileReport:
    path: Path | None
    state: Literal["read", "undated", "unnamed", "unreadable", "unrecognised"] = "read"
    format: str | None = None
    cause: str | None = None
    warnings: list[str] = field(default_factory=list)
    date_from: str | None = None
    first_date: date | None = None
    last_date: date | None = None
    runs: int = 0
    new_runs: int = 0
    unstored_runs: int = 0  # for want of a date or a name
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
    guess: str | None = None  # what is a guess about its names
    stored: bool = True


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
    with without_collecting():
        survey = Survey(paths, options, warehouse)
        survey.refuse_unused_options()
        importing = _Import(warehouse, survey, options, dry_run, on_run)
        for path, reading in survey:
            importing.add_file(path, reading)
        importing.flush()
    importing.report.hints += survey.unneeded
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
    survey = Survey(paths, options, warehouse)
    survey.refuse_unused_options()
    for _, reading in survey:
        if isinstance(reading, InputError):  # it was moved or changed since, and is found by its path
            continue
        runs = reading.runs
        if reading.kind == "log":
            runs = list(runs)
            ids |= earlier.read_otherwise(runs, grown_too=True)
        ids |= {run.result.id for run in runs}
    if (given := options.given_names + options.given_for_tables) and not stored_ids(warehouse, ids):
        raise InputError(
            f"{given[0]} is not used: these files were not imported with these options."
            " Without any, --undo takes back all that came from these paths"
        )
    with warehouse.writing() as session:
        ids = ids.union(*(imported_from(session, storable(path.absolute())) for path in paths))
        return undo_imports(session, ids, dry_run=dry_run)


class _Import:
    def __init__(
        self,
        warehouse: Warehouse,
        survey: Survey,
        options: ImportOptions,
        dry_run: bool,
        on_run: Callable[[RunReport], None] | None,
    ) -> None:
        self.report = ImportReport()
        self._warehouse = warehouse
        self._survey = survey
        self._guess_names = options.guess_names
        self._dry_run = dry_run
        self._on_run = on_run
        with warehouse.reading() as session:
            self.live = LiveSeries(session)
        self._batch: list[tuple[Path, FileReport, ImportedRun, str | None]] = []
        self._rows = self._log_characters = self._rows_done = 0
        self._joins: dict[Hashable, SeriesName | None] = {}
        self._earlier = EarlierImports(warehouse)
        self._sizes: dict[str, tuple[object, Path]] = {}
        self._log_ids: set[str] = set()
        self._log_points: dict[tuple[Hashable, date], Path] = {}

    def add_file(self, path: Path | None, reading: Reading | InputError) -> None:
        file = FileReport(path)
        self.report.files.append(file)
        if path is None or isinstance(reading, InputError):
            file.state = "unrecognised" if isinstance(reading, UnrecognisedError) else "unreadable"
            file.cause = str(reading)
            file.warnings += [_NO_RUNS_NOW] * bool(
                path and file.state == "unrecognised" and self._earlier.came_from(path)
            )
            return
        file.format, file.warnings = reading.format, list(reading.warnings)
        runs = list(reading.runs) if reading.kind == "log" else None
        if not runs and self._earlier.came_from(path):  # it is a table now, or another file's stderr
            file.warnings = [_READ_OTHERWISE if runs is None else _NO_RUNS_NOW]
            return
        if runs and self._would_double(runs):
            file.warnings, file.runs = [_READ_OTHERWISE], len(runs)
            return
        for run in reading.runs:
            guess = None if reading.kind == "result" else self._survey.guess_in(run)
            if guess:
                run = replace(run, result=run.result.replace(facts=run.result.facts | {GUESSED: True}))
            self._batch.append((path, file, run, guess))
            self._rows += 1 + len(run.result.measurements)
            self._log_characters += sum(map(len, run.logs.values()))
            if self._rows >= _BATCH_ROWS or self._log_characters >= _BATCH_LOG_CHARACTERS:
                self.flush()
                gc.collect(2 if gc.get_count()[2] >= 10 else 1)  # the oldest objects only now and then

    def _would_double(self, runs: Sequence[ImportedRun]) -> bool:
        ids = {run.result.id for run in runs}
        return stored_ids(self._warehouse, ids) != ids and bool(self._earlier.read_otherwise(runs))

    def flush(self) -> None:
        known = stored_ids(self._warehouse, {run.result.id for _, _, run, _ in self._batch if run.date_from})
        fit = {
            run.result.id: run
            for _, _, run, guess in reversed(self._batch)
            if run.date_from and (self._guess_names or not guess)
        }
        results = [run.result for run in reversed(fit.values()) if run.result.id not in known]
        quarantined = gate.quarantine(results) if results else {}
        if results and not self._dry_run:
            with self._warehouse.writing() as session:
                make_way(session, [result.id for result in results])
                results = load_results(
                    session,
                    results,
                    quarantined,
                    lambda r: {n: t.encode() for n, t in fit[r.id].logs.items()},
                )
        new_ids = {result.id for result in results}
        for path, file, run, guess in self._batch:
            result = run.result
            new = result.id in new_ids
            new_ids.discard(result.id)  # a second copy in the same batch is not new
            reasons = [
                quarantined.get((result.id, n)) if new else None for n in range(len(result.measurements))
            ]
            stored = result.id in fit or result.id in known
            joins = [
                self._join(result, measurement) if stored or not guess else None
                for measurement in result.measurements
            ]
            outcome = RunReport(path, run, new, reasons, joins, guess, stored)
            _count(file, outcome)
            self._note_collisions(file, outcome)
            if self._on_run:
                self._on_run(outcome)
        before = self._rows_done
        self._rows_done += sum(len(run.result.measurements) for _, _, run, _ in self._batch)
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
        if not is_log or not outcome.stored or result.id in self._log_ids:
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
    if not outcome.stored:
        file.unstored_runs += 1
        causes = [_NO_DATE] * (not outcome.run.date_from) + [outcome.guess or ""] * bool(outcome.guess)
        file.state = "unnamed" if outcome.run.date_from else "undated"
        file.cause = f"{outcome.path}: {'; '.join(causes)}"
    if outcome.run.date_from:
        # One mistyped year would make every other series look long ended.
        if night > _tomorrow() >= (file.last_date or date.min):
            file.warnings.append(f"{night} is in the future; check the date")
        file.date_from = outcome.run.date_from
        file.first_date = min(night, file.first_date or night)
        file.last_date = max(night, file.last_date or night)
