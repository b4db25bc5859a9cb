"""Finds llama-bench's results in a log: Markdown, CSV, JSON and JSON Lines, with anything in between."""

import csv
import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from gpubench_ops.host.files.numbers import PLAIN_SIGNS, ambiguous_mark, parse_number
from gpubench_ops.llama.logs.bench_row import BenchRow, parse_time, row_from_fields
from gpubench_ops.llama.logs.text import decimal, plain

BENCHY = "llama-benchy"
_JSON_NAMES = {
    "model": "model_type",
    "size": "model_size",
    "params": "model_n_params",
    "backend": "backends",
    "ngl": "n_gpu_layers",
    "ncmoe": "n_cpu_moe",
    "threads": "n_threads",
    "sm": "split_mode",
    "mg": "main_gpu",
    "nkvo": "no_kv_offload",
    "fa": "flash_attn",
    "mmap": "use_mmap",
    "dio": "use_direct_io",
    "lm": "load_mode",
    "lzm": "lazy_mode",
    "embd": "embeddings",
    "nopo": "no_op_offload",
    "noh": "no_host",
    "rpk": "repack",
    "dev": "devices",
    "ts": "tensor_split",
    "ot": "tensor_buft_overrides",
    "fitt": "fit_target",
    "fitc": "fit_min_ctx",
}
# Consoles garble the plus-minus sign in many ways, so anything that is no part of a number stands for it.
_SPEED = re.compile(r"(\d+(?:[.,]\d+)?)(?:\s*[^\d\s.,e]{1,8}\s*(\d+(?:[.,]\d+)?))?")
_FOOTER = re.compile(r"\s*build: (\w+) \((\d{1,9})\)\s*")
_OBJECT_START = re.compile(r'\{(?=\s*"| *\n)')
_MEMBER = re.compile(r'\s*(?:\{\s*$|\}|"\w+"\s*:)')
_COUNT = re.compile(r"n_\w+|build_number")
_MEASURED = re.compile(r"t/s|\(m?s\)")
_SPEED_HEADINGS = {"t/s (total)": "t/s"}  # llama-benchy's, once it sends several requests at a time
_BENCHY_TEST = re.compile(r"(?:(ctx_pp|ctx_tg)(?= @))?(.*?)(?: ?\(c(\d{1,6})\))?", re.IGNORECASE)
_BENCHY_FOOTER = re.compile(r"\s*date: (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) \| latency mode")
_LONGEST_OBJECT = 1 << 17


def parse_bench(text: str) -> list[BenchRow]:
    """Every whole row, in the log's order. A row that is cut off, or has no positive speed, is left out."""
    text = plain(text)
    lines = text.split("\n")
    exact = [*_json_rows(text), *_csv_rows(lines)]
    # `-o md -oe jsonl` prints each result twice.
    known = {_as_printed(row) for row in exact}
    rounded = [row for row in _markdown_rows(lines) if _as_printed(row) not in known]
    return sorted([*exact, *rounded], key=lambda row: row.line)


def _as_printed(row: BenchRow) -> tuple[str | None, str, str]:
    return row.model_type, row.test, f"{row.mean:.2f} {row.stddev or 0:.2f}"


def _json_rows(text: str) -> Iterator[BenchRow]:
    line, counted = 1, 0
    starts = [found.start() for found in _OBJECT_START.finditer(text)]
    # A row holds no further objects, though a name or a log line within it may look like the start of one.
    for start, end in zip(starts, [*starts[3:], *[len(text)] * 3], strict=False):
        line += text.count("\n", counted, start)
        counted = start
        if "avg_ts" not in (rest := text[start : min(end, start + _LONGEST_OBJECT)]):
            continue
        fields = _decode(rest) or _decode(_without_log_lines(rest))
        if row := row_from_fields(fields, line):
            yield row


def _decode(text: str) -> dict[str, object]:
    try:
        return dict(json.JSONDecoder(strict=False).raw_decode(text)[0])
    except (ValueError, RecursionError):
        return {}


def _without_log_lines(text: str) -> str:
    """Returns a JSON object without the log lines that merged streams put between its members."""
    if not re.match(r"\{ *\n", text):
        return ""
    return "\n".join(line for line in text.split("\n", 400)[:400] if _MEMBER.match(line))


def _csv_rows(lines: list[str]) -> Iterator[BenchRow]:
    names: list[str] = []
    delimiter = ","
    for number, line in enumerate(lines, 1):
        if "avg_ts" in line.lower() and not {"{", ":"} & set(line):
            delimiter = max(",;\t", key=line.count)
            names = [name.lower() for name in _csv_cells(line, delimiter)]
        elif names:
            cells = _csv_cells(line, delimiter)
            whole = len(cells) == len(names)
            fields = dict(zip(names, cells, strict=True)) if whole else _realigned(names, cells)
            if row := row_from_fields({name: _unformatted(name, fields[name]) for name in fields}, number):
                yield row


def _unformatted(name: str, cell: str) -> str:
    """Undoes a spreadsheet's number formats. A count is whole, so the mark in 2,048 or 2.048 groups digits."""
    text = cell.translate(PLAIN_SIGNS)
    if name == "tensor_split" and parse_number(text) == 0:
        return "0.00"
    if not _COUNT.fullmatch(name):
        return cell
    if mark := ambiguous_mark(text):
        return cell if text.endswith("000") else text.replace(mark, "")
    number = parse_number(text)
    return str(int(number)) if number is not None and number.is_integer() else cell


def _realigned(names: list[str], cells: list[str]) -> dict[str, str]:
    """Reads a row that stands under another build's header, by matching columns from both ends.

    Returns nothing unless the row's speed agrees with its time.
    """
    try:
        head = dict(zip(names[: names.index("flash_attn") + 1], cells, strict=False))
        tail = dict(zip(reversed(names[names.index("n_prompt") :]), reversed(cells), strict=False))
        speed = (int(tail["n_prompt"]) + int(tail["n_gen"])) * 1e9 / int(tail["avg_ns"])
        consistent = math.isclose(speed, float(tail["avg_ts"]), rel_tol=0.02) and ":" in tail["test_time"]
        return head | tail if consistent and head["split_mode"].isalpha() else {}
    except (ArithmeticError, KeyError, ValueError):
        return {}


def _csv_cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return []
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


def markdown_cells(line: str) -> list[str]:
    return [cell.strip(" \t*`") for cell in re.split(r"(?<!\\)\|", line)]


def _markdown_rows(lines: list[str]) -> list[BenchRow]:
    rows: list[BenchRow] = []
    names: list[str] = []
    table_start = header = 0
    for number, line in enumerate(lines, 1):
        cells = markdown_cells(line)
        headings = [_SPEED_HEADINGS.get(cell.lower(), cell.lower()) for cell in cells]
        if {"test", "t/s"} <= set(headings):
            names = [_JSON_NAMES.get(heading, heading) for heading in headings]
            if len(cells) > 1 and cells[1].lower() == "model":
                names[0] = ""  # a quote mark or a log line before the table
            table_start, header = len(rows), number
        elif footer := _FOOTER.fullmatch(line):
            # Only the last table's: an earlier one without a footer is another run's, which crashed.
            rows[table_start:] = [
                replace(row, build_commit=footer[1], build_number=int(footer[2]))
                for row in rows[table_start:]
            ]
            table_start = len(rows)
        elif footer := _BENCHY_FOOTER.match(line):
            rows[table_start:] = [replace(row, test_time=parse_time(footer[1])) for row in rows[table_start:]]
            table_start = len(rows)
        elif len(cells) == len(names) and (row := _markdown_row(names, cells, number)):
            rows.append(replace(row, table=header))
    return rows


def _markdown_row(names: list[str], cells: list[str], number: int) -> BenchRow | None:
    fields: dict[str, object] = dict(zip(names, cells, strict=True))
    speed = _SPEED.fullmatch(str(fields.pop("t/s")))
    # With no bar after it, only the deviation's two decimals show that the line is whole.
    if not speed or (names[-1] == "t/s" and not re.search(r"[.,]\d\d$", speed[2] or "")):
        return None
    # llama-benchy has llama-bench's table, with further results where that has settings.
    others = {
        name: _SPEED.fullmatch(str(fields.pop(name))) for name in list(fields) if _MEASURED.search(name)
    }
    fields |= {"avg_ts": speed[1], "stddev_ts": speed[2]}
    test = _BENCHY_TEST.fullmatch(str(fields["test"]))
    if not others or not test:
        return row_from_fields(fields, number)
    # Its tests of a cached context have no size of their own, so a stand-in lets the depth be read.
    context, sizes, concurrency = test.groups()
    row = row_from_fields(
        fields | {"test": f"pp1{sizes}" if context else sizes, "concurrency": concurrency}, number
    )
    measured = {name: decimal(found[1]) for name, found in others.items() if found}
    name = row and (row.test.replace("pp1", context.lower(), 1) if context else row.test)
    return replace(row, test=name, tool=BENCHY, measured=measured) if row and name else None
