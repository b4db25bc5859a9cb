"""Parses numbers with either decimal mark and any thousands separator."""

import math
import re
from collections.abc import Iterable

NO_NUMBER = frozenset({"na", "n/a", "[n/a]", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014"})
_SPACES = "' \u2019\u00a0\u202f\u2009"
# The typographic minus, and the full-width forms of East Asian keyboards.
PLAIN_SIGNS = {0x2212: "-", **{code + 0xFEE0: chr(code) for code in range(ord("+"), ord("9") + 1)}}
_NO_SPACES = str.maketrans("", "", _SPACES)
_SHAPE = str.maketrans("12345678", "99999999")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_ANNOTATED = re.compile(r"(.*?\d)(?: *(?:±|\+/?-) *[\d.,]+)? *([A-Za-z%\u00b5\u03bc][A-Za-z/_]*)?")


def split_unit(text: str) -> tuple[str, str | None]:
    """Parts a cell such as `1991 MiB` or `1126.4 ± 3.2 t/s` into its number and its unit. The spread is dropped."""
    found = _ANNOTATED.fullmatch(text) if len(text) < 60 and text.strip("0123456789.,") else None
    return (found[1], found[2]) if found else (text, None)


def _spelling(mark: str, other: str) -> re.Pattern[str]:
    grouped = "|".join(
        [
            rf"[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+",
            rf"[1-9]\d{{0,2}}(?:[{_SPACES}]\d{{3}})+",
            rf"[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}",  # lakhs
        ]
    )
    # Digits before an exponent are never grouped, so the comma of 2,048E+03 is a decimal one.
    ungrouped = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    return re.compile(rf"[-+]?(?:(?:{grouped})(?:[{mark}]\d*)?|{ungrouped})", re.ASCII)


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def ambiguous_mark(text: str) -> str | None:
    """Returns the mark in a number such as 1,234, which could be a decimal mark or a thousands separator."""
    match = _EITHER.fullmatch(text)
    return match[1] if match else None


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Returns the decimal marks that these cells prove to be in use."""
    marks = set()
    for shape in {cell.translate(_SHAPE) for cell in cells if len(cell) < 40}:
        fitting = [
            mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(split_unit(shape.strip())[0])
        ]
        if len(fitting) == 1:
            marks.add(fitting[0])
    return marks


def parse_number(text: str, marks: str = ".,") -> float | None:
    """Returns the finite number that `text` spells with the first decimal mark that fits, or None."""
    for mark in marks:
        if _SPELLINGS[mark].fullmatch(text):
            bare = text.replace("," if mark == "." else ".", "").replace(",", ".")
            try:
                value = float(bare)
            except ValueError:
                value = float(bare.translate(_NO_SPACES))
            return value if math.isfinite(value) else None
    return None
