"""Markdown in which users' names stay text."""

import re
from collections.abc import Container, Iterable, Sequence

from gpubench_ops.records import Point, Status
from gpubench_ops.warehouse.results import StoredResult

# A control character would act on the terminal that prints the report.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def text(value: object) -> str:
    """Escapes what Markdown or HTML would act on. An underscore inside a word is harmless."""
    plain = _CONTROL.sub("?", " ".join(str(value).split()))
    plain = plain.replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain)


def code_block(command: str) -> str:
    """Returns one line as an indented block, which no text inside it can end."""
    return "    " + _CONTROL.sub("?", command)


def number(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.2f}" if abs(value) >= 10 else f"{value:.3g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a Markdown table, padded so that it reads in a terminal too."""
    cells = [[text(value) for value in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def cell(stored: StoredResult, point: Point | None, hidden_marks: Container[str] = ()) -> str:
    """Returns a point's outcome as a table cell: its value with any reason to distrust it, or its status."""
    outcomes = []
    # A point that failed in a later repeat has its value first, and then the failure.
    for position, found in enumerate(stored.result.measurements):
        if found.point != point:
            continue
        if found.value is None:
            outcomes.append("unknown" if found.status is Status.OK else found.status.value.replace("_", " "))
            continue
        notes = [mark for mark in found.marks if mark not in hidden_marks]
        notes += ["quarantined"] if position in stored.quarantined else []
        outcomes.append(number(found.value) + (f" ({', '.join(notes)})" if notes else ""))
    return ", then ".join(outcomes) or "-"


def points_of(stored: StoredResult) -> list[Point]:
    """Returns the points that a result has outcomes for, once each and in order."""
    return list(dict.fromkeys(measurement.point for measurement in stored.result.measurements))


def points_table(results: Sequence[StoredResult]) -> str:
    """Returns a table of every point of these results. It is the report of a suite that has no `report.py`."""
    rows = [
        (stored.result.job.label, point.label, point.metric, cell(stored, point), point.unit)
        for stored in results
        for point in points_of(stored)
    ]
    return table(["job", "test", "metric", "value", "unit"], rows)
