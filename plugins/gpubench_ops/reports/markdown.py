"""Markdown in which users' names stay text."""

import re
from collections.abc import Iterable, Sequence

from gpubench_ops.records import Measurement


def text(value: object) -> str:
    """Escapes what Markdown or HTML would act on. An underscore inside a word is harmless."""
    # A control character would act on the terminal that prints the report.
    plain = re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", " ".join(str(value).split()))
    plain = plain.replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain)


def number(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.2f}" if abs(value) >= 10 else f"{value:.3g}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Padded, so that it reads in a terminal too."""
    cells = [[text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def outcome(measurement: Measurement | None, held_back: str | None = None) -> str:
    """A measurement as a table cell. A number that must not be trusted says so."""
    if measurement is None:
        return "-"
    if measurement.value is None:
        return "unknown" if measurement.status == "ok" else measurement.status.value.replace("_", " ")
    notes = [*measurement.marks, *(["quarantined"] if held_back else [])]
    return number(measurement.value) + (f" ({', '.join(notes)})" if notes else "")
