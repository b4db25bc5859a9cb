"""llama-bench's output in any format, with banners and crashes mixed in."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import column_name
from gpubench_ops.host.files.numbers import parse_number, split_unit
from gpubench_ops.importers import batch_tables
from gpubench_ops.importers.bench_params import series_params, varied_settings
from gpubench_ops.importers.evidence import stated_exit_code
from gpubench_ops.importers.log_run import LogRun, to_result
from gpubench_ops.importers.reading import OTHER_SUITE, THROUGHPUT_SUITE, ImportOptions, Reading
from gpubench_ops.importers.repeats import told_apart
from gpubench_ops.importers.sections import with_their_sections
from gpubench_ops.importers.sql_rows import BENCH_TABLES, inserted
from gpubench_ops.importers.statuses import failure_in
from gpubench_ops.llama.logs.bench_output import BENCHY, parse_bench
from gpubench_ops.llama.logs.bench_row import BenchRow, row_from_fields
from gpubench_ops.llama.logs.devices import parse_banners
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.records import TOKENS_PER_S, Point, Status
from gpubench_ops.records.units import conversion_factor
from gpubench_ops.warehouse.guesses import SERVER_BACKEND

# What these programs print before their first result. Scripts, notes and summaries use the same words otherwise.
_STARTED = re.compile(
    r"^[> ]*\|(?:[ *]*model[ *]*\|(?=.*\bbackend\b).*\|[ *]*test[ *]*\|[ *]*t/s|[ *]*PP[ *]*\|.*\bS_PP t/s)"
    r'|^"?build_commit"?[,;\t](?=.*\btest_time\b).*\bavg_ts\b'
    r'|"build_commit": *"\w*",\s*"build_number": *\d+,\s*"(?:cpu_info|cuda)"'
    r"|^INSERT INTO (?:llama_bench|test) \(build_commit",
    re.IGNORECASE | re.MULTILINE,
)
_SPEED_NAME = re.compile(r"avg_ts|t/s|speed_pp", re.IGNORECASE)
_LLAMA_BENCH = "llama-bench"
_FOOTER = re.compile(r"\s*build: \w+ \(\d+\)\s*$")
_EXIT = re.compile(r"failed \(exit (\d{1,3})\)")
_LOOKS_LIKE_A_ROW = re.compile(
    r'\| *[\d.,]+ [MG]iB *\||"build_commit" *:|^INSERT INTO (?:llama_bench|test) |^(?:\| *\d+ *){3}\||"n_kv_max":'
    r'|^"?[0-9a-f]{7,12}"?[,;\t]"?\d+\W|\d"?[,;\t]"?\d{4}-\d\d-\d\dT[\d:]{8}Z"?[,;\t]"?\d'
    r"|^\|[^|]*\| *(?:pp\d|tg\d|ctx_)[^|]*\| *[\d.,]+ ±"
)


@dataclass
class _Process:
    """The lines that one llama-bench process printed."""

    start: int
    lines: list[str]
    rows: list[BenchRow] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def unread_lines(self) -> list[int]:
        read = {row.line for row in self.rows}
        # `-oe` may have printed each of these as Markdown too.
        exact = any(row.test_time and not row.table for row in self.rows)
        unread, opened = [], 0
        for number, line in enumerate(self.lines, self.start):
            opened = number if line.rstrip().endswith("{") else opened
            start = opened if line.lstrip().lower().startswith('"build_commit":') else number
            if start not in read and _LOOKS_LIKE_A_ROW.search(line) and not (exact and line.startswith("|")):
                unread.append(number)
        return unread

    def outcome(self) -> tuple[Status, str | None, int | None]:
        text = self.text
        stated = _EXIT.search(text)
        # Some scripts report every failure as "exit 0".
        exit_code = (int(stated[1]) or None) if stated else None if self.rows else stated_exit_code(text)
        finished = not stated and any(_FOOTER.match(line) for line in self.lines)
        status, detail = classify(text, 0 if finished else exit_code)
        if status is not Status.OK:
            return status, detail, exit_code
        if not self.rows:
            return Status.NO_RESULT, "the output holds no whole result", exit_code
        bare = [line.strip() for line in self.lines]
        cut = any(number > self.rows[-1].line for number in self.unread_lines()) and not finished
        if cut or ("[" in bare and not any(line.endswith("}]") or line == "]" for line in bare)):
            return Status.CRASHED, "the output is cut short", exit_code
        return Status.OK, None, exit_code


def _rows(text: str) -> list[BenchRow]:
    sql = (row_from_fields(fields, line) for line, fields in inserted(text, BENCH_TABLES))
    rows = [*parse_bench(text), *filter(None, sql), *batch_tables.batch_rows(text)]
    # A row of totals names no model, and a summary of several runs has its own name for that column.
    named = [row for row in rows if row.model_file or row.model_type or row.tool != _LLAMA_BENCH]
    return sorted(named or (row for row in rows if row.table or row.test_time), key=lambda row: row.line)


def has_bench_output(text: str) -> bool:
    return bool(_STARTED.search(text) or (_SPEED_NAME.search(text) and _rows(text)))


def read_llama_bench(path: Path, text: str, options: ImportOptions) -> Reading:
    """The text holds a benchmark's output, or else is known to be that of a run that failed before it."""
    rows, warnings = told_apart(with_their_sections(_rows(text), text), text)
    processes = _processes(text, rows)
    models = {row.model_file or row.model_type for row in rows}
    if options.model and len(models) > 1:
        raise InputError.at(path, None, f"it holds {len(models)} models, so --model cannot name them")
    # A crash cuts one row short. More than that is the file's fault, and must not be stored as a failed run.
    if not rows and (damaged := max((process.unread_lines() for process in processes), key=len))[1:]:
        cause = "no row can be read: its cells do not fit the header, or its speed is not a number"
        raise InputError.at(path, damaged[0], cause)
    runs = [to_result(run, path, options) for run in _runs(processes, shares_file=len(models) > 1)]
    unread = [str(number) for process in processes for number in process.unread_lines()]
    warning = f"left out results that are cut short or unreadable, on line {', '.join(unread[:10])}"
    return Reading.of_log(
        rows[0].tool if rows else _LLAMA_BENCH, runs, (*warnings, *[warning] * bool(unread))
    )


def _processes(text: str, rows: Sequence[BenchRow]) -> list[_Process]:
    """A log that was appended to holds several, each ending in a footer or a report of its failure."""
    lines = text.split("\n")
    ends = [number for number, line in enumerate(lines, 1) if _FOOTER.match(line) or _EXIT.search(line)]
    processes: list[_Process] = []
    for start, end in zip([0, *ends], [*ends, len(lines)], strict=True):
        process = _Process(start + 1, lines[start:end])
        if processes and not has_bench_output(process.text) and not _starts_anew(process, processes[-1]):
            processes[-1].lines += process.lines
        else:
            processes.append(process)
    starts = [process.start for process in processes]
    for row in rows:
        processes[bisect.bisect_right(starts, row.line) - 1].rows.append(row)
    return processes


def _starts_anew(process: _Process, previous: _Process) -> bool:
    """A banner at the end belongs to the same process if it printed none before: stderr was added later."""
    return bool(parse_banners(process.text) and parse_banners(previous.text))


def _runs(processes: Sequence[_Process], *, shares_file: bool) -> Iterator[LogRun]:
    """One for each model, build and night. A failure belongs to the rows that came last before it."""
    groups: dict[tuple[object, ...], list[BenchRow]] = defaultdict(list)
    texts: dict[tuple[object, ...], dict[int, str]] = defaultdict(dict)
    outcomes = {}
    for process in processes:
        outcome, text = process.outcome(), process.text
        # Among other runs, a banner alone is the stderr of one of them.
        silent = outcome[0] is Status.NO_RESULT and len(processes) > 1 and not _STARTED.search(text)
        if not process.rows and not silent:
            yield LogRun(THROUGHPUT_SUITE, text, *outcome, shares_file=shares_file)
        for row in process.rows:
            own = outcome if _identity(row) == _identity(process.rows[-1]) else (Status.OK, None, None)
            key = (*_identity(row), own)
            groups[key].append(row)
            texts[key][process.start] = text
            outcomes[key] = own
    for key, rows in groups.items():
        yield _run(rows, "\n".join(texts[key].values()), outcomes[key], shares_file)


def _identity(row: BenchRow) -> tuple[object, ...]:
    night = row.test_time and row.test_time.date()
    return row.model_file or row.model_type, row.build_commit, row.backends, row.gpu_info, night, row.tool


def _point_under(heading: str, test: str) -> Point:
    """Names the results under a heading such as `ttfr (ms)` or `peak t/s`."""
    metric = column_name(heading.replace("t/s", TOKENS_PER_S.name))
    if "t/s" in heading:
        return Point(test=test, metric=metric, unit=TOKENS_PER_S.unit, better="higher")
    return Point(test=test, metric=metric, unit="ms" if "(ms)" in heading else "s", better="lower")


def _bytes(size: str | None) -> int | None:
    number, unit = split_unit(size or "")
    value, factor = parse_number(number), conversion_factor(unit or "bytes", "bytes")
    return round(value * factor) if value and factor else None


def _run(
    rows: Sequence[BenchRow], text: str, outcome: tuple[Status, str | None, int | None], shares_file: bool
) -> LogRun:
    varied = varied_settings(rows)
    samples: dict[Point, list[tuple[float, ...]]] = defaultdict(list)
    failures: dict[Point, tuple[Status, str]] = {}
    for row in rows:
        params = series_params(row, varied)
        if failure := failure_in({name: str(value) for name, value in row.params.items()}):
            failures[TOKENS_PER_S.at(row.test).replace(params=params)] = failure
            continue
        samples[TOKENS_PER_S.at(row.test).replace(params=params)].append(row.samples or (row.mean,))
        for heading, value in row.measured.items():
            samples[_point_under(heading, row.test).replace(params=params)].append((value,))
    measurements = [point.measured(processes, runs=[0]) for point, processes in samples.items()]
    measurements += [
        point.failed(*failure, runs=[0]) for point, failure in failures.items() if point not in samples
    ]
    if failures and outcome[0] is Status.OK:
        outcome = (*next(iter(failures.values())), None)
    first = rows[0]
    unstated = SERVER_BACKEND if first.tool == BENCHY else None
    backends, gpu_backends = first.backends, first.gpu_backends
    threads = None if "n_threads" in varied else first.params.get("n_threads")
    fingerprint = {"build": first.build_commit, "device": first.gpu_info, "threads": threads}
    return LogRun(
        THROUGHPUT_SUITE
        if first.tool == _LLAMA_BENCH
        else OTHER_SUITE,  # another tool's pp512 is another test
        text,
        *outcome,
        measurements=measurements,
        evidence=[(r.test, r.mean, r.stddev, r.test_time, r.build_commit, r.model_type) for r in rows],
        times=[row.test_time for row in rows if row.test_time],
        model_file=first.model_file,
        model_type=first.model_type,
        model_bytes=_bytes(first.model_size),
        shares_file=shares_file,
        backend=gpu_backends[0] if gpu_backends else "cpu" if backends else unstated,
        on_cpu=bool(backends) and not gpu_backends,
        profiled="Vulkan Timings:" in text,
        fingerprint={name: str(value) for name, value in fingerprint.items() if value},
    )
