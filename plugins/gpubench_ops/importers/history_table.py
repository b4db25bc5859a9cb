"""History tables: one measurement in each row, in any order.

The rows are sorted into results in a temporary SQLite file, so memory does not grow with the table.
"""

import datetime as dt
import sqlite3
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from gpubench_ops.analysis.attribution import is_known_field
from gpubench_ops.errors import InputError
from gpubench_ops.host.files import Row
from gpubench_ops.importers.file_names import storable
from gpubench_ops.importers.history_columns import (
    Layout,
    open_history,
    params_of,
    point_of,
)
from gpubench_ops.importers.reading import (
    LOAD_SUITE,
    DateSource,
    ImportedRun,
    ImportOptions,
    Reading,
)
from gpubench_ops.importers.statuses import OUTCOME_COLUMNS, failure_in, status_of
from gpubench_ops.llama.gguf.model_files import model_name
from gpubench_ops.records import (
    Direction,
    Environment,
    Fingerprint,
    Gpu,
    Job,
    Measurement,
    Model,
    Point,
    Purpose,
    Result,
    Status,
    content_id,
)
from gpubench_ops.records.history import latest_possible_night
from gpubench_ops.runner.registry import all_metrics
from gpubench_ops.warehouse.joining import UNKNOWN

_NAME_COLUMNS = ("host", "gpu", "environment", "variant", "model")
_POINT_COLUMNS = ("test", "metric", "unit", "better")
_SEPARATOR = "\x1f"
_COLLISIONS_SHOWN = 5
_NO_TRUE_VALUES = (None, Status.CPU_FALLBACK, Status.DEFERRED, Status.WRONG_OUTPUT)
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (
        night INTEGER, series INTEGER, second INTEGER, line INTEGER, subject INTEGER, fields TEXT, value REAL
    );
    CREATE TABLE attempts (line INTEGER PRIMARY KEY, attempt INTEGER);
"""


def read_history_table(path: Path, options: ImportOptions) -> Reading:
    history = _History(open_history(path, options), options)
    scratch = sqlite3.connect("")
    try:
        scratch.executescript(_SCHEMA)
        scratch.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", history.rows())
        warnings = (*history.settle_collisions(scratch), *history.lookalikes())
        warnings += tuple(history.doubts(scratch))
    except BaseException as error:
        scratch.close()
        if isinstance(error, sqlite3.OperationalError):
            raise InputError.at(
                path, None, f"it cannot be sorted in {tempfile.gettempdir()}: {error}"
            ) from None
        raise
    if history.left_out:
        warnings += (
            f"left out {history.left_out} exported row(s) that were not part of the watched history",
        )
    elif not history.series:
        warnings += ("it has no rows",)
    subjects = (
        (_host(host, options.default_host), name, model) for _, host, _, name, _, model in history.subjects
    )
    runs = history.runs(scratch)
    return Reading(
        "history table", runs, warnings, "table", frozenset(subjects), frozenset(history.fallbacks)
    )


class _History:
    def __init__(self, layout: Layout, options: ImportOptions) -> None:
        self.layout = layout
        self.options = options
        columns = layout.table.columns
        self.date_from: DateSource = "contents" if "date" in columns else "option"
        self.fields = (*layout.fingerprint, *(["status"] if layout.has_status else []))
        self.source = storable(layout.table.path.absolute())
        self.left_out = 0
        self.fallbacks = {"date"} if self.date_from == "option" else set()
        self.latest = latest_possible_night()
        # A subject is a suite, host, GPU, environment, variant and model: what one result is about.
        self.subjects: dict[tuple[str, ...], int] = {}
        self.series: dict[tuple[int, Point, Direction], int] = {}

    def rows(self) -> Iterator[tuple[object, ...]]:
        positions = self.layout.table.header.positions
        naming = (*_NAME_COLUMNS, *_POINT_COLUMNS, *self.layout.params)
        naming += ("suite", "params") if self.layout.is_export else ()
        spelling_of = itemgetter(*(positions[column] for column in naming if column in positions))
        fields = [positions[column] for column in self.fields]
        ignored = [column for column in OUTCOME_COLUMNS if column in positions and column not in self.fields]
        ignored = [
            column for column in ignored if not (column == "status" and self.layout.status_is_the_logs)
        ]
        spellings: dict[object, tuple[int, int, str]] = {}
        for row in self.layout.table:
            if self.layout.is_export and not self.layout.is_history(row):
                self.left_out += 1
                continue
            if ignored and (failure := failure_in({column: row.text(column) or "" for column in ignored})):
                raise row.error(f"{failure[1]}, so that column cannot be ignored or made a parameter")
            spelling = spelling_of(row.cells), row.unit("value")
            if spelling not in spellings:
                spellings[spelling] = self._identify(row)
            subject, series, unit = spellings[spelling]
            moment = self._moment(row)
            cells = _SEPARATOR.join([row.cells[position].replace(_SEPARATOR, " ") for position in fields])
            second = int(moment.timestamp())
            yield moment.toordinal(), series, second, row.line, subject, cells, row.number("value", unit)

    def _moment(self, row: Row) -> dt.datetime:
        if moment := row.moment("date"):
            if moment.date() > self.latest:  # one mistyped year would make every other series look long ended
                raise row.error(f"{moment:%Y-%m-%d} is in the future")
            return moment
        if self.date_from == "contents" or self.options.date is None:
            raise row.error("the date is empty")
        return dt.datetime.combine(self.options.date, dt.time(), dt.UTC)

    def _identify(self, row: Row) -> tuple[int, int, str]:
        host, gpu, environment, variant, model = (
            self.layout.text(row, column) if option is None else option
            for column, option in zip(_NAME_COLUMNS, self.options.names, strict=True)
        )
        if not environment or not model:
            raise row.error(f"the {'model' if environment else 'environment'} is empty")
        if model.lower().endswith(".gguf") or "/" not in model:  # org/name is a name, not a path
            model = model_name(model)
        suite, test, metric, unit, better = point_of(row, self.layout, self.options.better)
        if self.options.better and not row.text("better") and metric not in all_metrics():
            self.fallbacks.add("better")
        if self.layout.is_export and suite != LOAD_SUITE:
            suite = row.text("suite") or suite
        params = params_of(row, self.layout)
        point = Point(test=test, metric=metric, unit=unit, better=better, params=params)
        names = (suite, host or UNKNOWN, gpu or UNKNOWN, environment, variant or "", model)
        subject = self.subjects.setdefault(names, len(self.subjects))
        return subject, self.series.setdefault((subject, point, better), len(self.series)), unit

    def lookalikes(self) -> Iterator[str]:
        """Names that differ only in case or a stray mark are most likely one, but only the user knows."""
        for position, column in enumerate(_NAME_COLUMNS, 1):
            first: dict[str, str] = {}
            for name in dict.fromkeys(subject[position] for subject in self.subjects):
                other = first.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(" .,;"), name)
                if other != name:
                    yield f"the {column}s {other!r} and {name!r} make separate series; is that meant?"

    def doubts(self, scratch: sqlite3.Connection) -> Iterator[str]:
        """Names the status words that are not known, and the columns that would make every cause unknown."""
        (nights,) = scratch.execute("SELECT count(DISTINCT night) FROM rows").fetchone()
        seen: dict[str, set[str]] = {name: set() for name in self.fields}
        for (cells,) in scratch.execute("SELECT DISTINCT fields FROM rows LIMIT 100000"):
            for name, cell in zip(self.fields, cells.split(_SEPARATOR), strict=False):
                seen[name].add(cell)
        if unknown := sorted(word for word in seen.pop("status", ()) if status_of(word) is None):
            yield (
                f"the status {', '.join(map(repr, unknown[:5]))[:200]} is not known, so those rows count as failed;"
                " write ok, or use --ignore status"
            )
        for name, cells in seen.items():
            if not is_known_field(name) and len(cells - {""}) >= max(3, nights / 2):
                yield (
                    f"the column {name} keeps changing, so no alert could name a cause; use --ignore {name},"
                    f" or --param {name} if it is a test's setting"
                )

    def settle_collisions(self, scratch: sqlite3.Connection) -> tuple[str, ...]:
        """Rows of one series and night become successive attempts. Exact repeats are dropped."""
        scratch.execute("CREATE INDEX by_night ON rows (night, series)")
        clashing = scratch.execute(
            "SELECT night, series, line, second, fields, value FROM rows JOIN"
            " (SELECT night, series FROM rows GROUP BY 1, 2 HAVING count(*) > 1) USING (night, series)"
            " ORDER BY night, series, second, line"
        )
        examples: list[str] = []
        differing: set[str] = set()
        collisions = 0
        for _, group in groupby(clashing, itemgetter(0, 1)):
            rows = list(group)
            lines = {row[3:]: row[2] for row in rows}
            order = {line: attempt for attempt, line in enumerate(lines.values())}
            marks = [(row[2], order.get(row[2], -1)) for row in rows]
            scratch.executemany("INSERT INTO attempts VALUES (?, ?)", marks)
            if len(lines) > 1:
                collisions += len(lines) - 1
                cells = zip(*(row[4].split(_SEPARATOR) for row in rows), strict=True)
                differing |= {
                    name for name, seen in zip(self.fields, cells, strict=False) if len(set(seen)) > 1
                }
                if len(examples) < _COLLISIONS_SHOWN:
                    examples.append(" and ".join(map(str, list(order)[:4])))
        return (_collision_warning(collisions, examples, differing),) if collisions else ()

    def runs(self, scratch: sqlite3.Connection) -> Iterator[ImportedRun]:
        subjects, points = list(self.subjects), [point for _, point, _ in self.series]
        labels = [f"{point.label} {point.metric}" for point in points]
        # A subject's runs come together, and their ids start alike, so a batch changes few pages of any index.
        stems = [content_id(subject)[:6] for subject in subjects]
        parts = cache(lambda subject: _job_parts(subjects[subject], self.options.default_host))
        with closing(scratch):
            ordered = scratch.execute(
                "SELECT night, subject, coalesce(attempt, 0), fields, second, series, value"
                " FROM rows LEFT JOIN attempts USING (line) WHERE attempt IS NOT -1 ORDER BY 2, 1, 3, 4"
            )
            for (night, subject, attempt, cells), group in groupby(ordered, itemgetter(0, 1, 2, 3)):
                rows = sorted(group, key=lambda row: labels[row[5]])
                fields = {k: v for k, v in zip(self.fields, cells.split(_SEPARATOR), strict=False) if v}
                evidence = [(labels[row[5]], row[4], row[6]) for row in rows]
                result_id = stems[subject] + content_id(subjects[subject], attempt, fields, evidence)[:26]
                job = Job(id=result_id, night=dt.date.fromordinal(night), **parts(subject))
                # The microseconds put a later row's attempt after an earlier one's.
                moment = dt.datetime.fromtimestamp(max(row[4] for row in rows) + attempt / 1e6, dt.UTC)
                yield self._run(job, moment, fields, [(points[row[5]], row[6]) for row in rows])

    def _run(
        self, job: Job, moment: dt.datetime, fields: dict[str, str], values: list[tuple[Point, float | None]]
    ) -> ImportedRun:
        word = fields.pop("status", None)
        status = status_of(word)
        detail = None if status is Status.OK else f"the table says {word}"
        finished = status is Status.OK or (self.layout.status_is_the_logs and status not in _NO_TRUE_VALUES)
        if finished and (failure := failure_in(fields)):
            (status, detail), finished = failure, False
        status = status or Status.NO_RESULT
        result = Result(
            id=job.id,
            job=job,
            status=status,
            detail=detail,
            started_at=moment,
            finished_at=moment,
            fingerprint=Fingerprint.from_flat(fields),
            measurements=tuple(
                _measurement(point, value, status, detail, finished=finished) for point, value in values
            ),
            facts={"imported_from": self.source, "date_from": self.date_from},
        )
        return ImportedRun(result, self.date_from)


def _host(stated: str, default: str) -> str:
    return default if stated == UNKNOWN else stated


def _job_parts(names: tuple[str, ...], default_host: str) -> dict[str, Any]:
    suite, host, gpu, environment, variant, model = names
    return {
        "suite": suite,
        "purpose": Purpose.IMPORTED,
        "host": _host(host, default_host),
        "gpu": Gpu(name=gpu),
        "environment": Environment(name=environment, variant=variant),
        "model": Model(name=model),
    }


def _measurement(
    point: Point, value: float | None, status: Status, detail: str | None, *, finished: bool
) -> Measurement:
    if value is None:
        return point.failed(status, detail or "the table gives no value")
    if not finished or (status is not Status.OK and value <= 0):
        return point.failed(status, f"{detail}, beside {value:g} {point.unit}")
    return Measurement(**vars(point), value=value, samples=((value,),))


def _collision_warning(collisions: int, examples: list[str], differing: set[str]) -> str:
    warning = (
        f"{collisions} row(s) collide with one of the same series and date (lines {'; '.join(examples)}). "
        "All are kept, and the history uses the last"
    )
    if not differing:
        return warning
    return (
        f"{warning}. They differ in {', '.join(sorted(differing))}: if one is a test parameter, use --param"
    )
