"""Finds a CSV file's header row and its delimiter."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from gpubench_ops.errors import InputError

HEADER_WITHIN_LINES = 100
_LONGEST_LINE = 65_536
_DELIMITERS = ",;\t|"


class MissingColumnsError(InputError):
    """No row holds all the required names. `found` are the names in the row that came closest."""

    found: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()


@dataclass(frozen=True)
class CsvHeader:
    line: int
    delimiter: str
    cells: tuple[str, ...]
    positions: dict[str, int]


def column_name(heading: str) -> str:
    """Turns a heading into a column name: 'Peak VRAM (MiB)' becomes peak_vram_mib."""
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_")


def _letters(heading: str) -> str:
    return column_name(heading).replace("_", "")


def _names(cells: Sequence[str], wanted: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns each cell's column name. Of a wanted column's spellings, the first that is present wins."""
    letters = [_letters(cell) for cell in cells]
    # pandas heads its index column with nothing, or with "Unnamed: 0".
    names = ["" if re.fullmatch(r"unnamed_\d+", name) else name for name in map(column_name, cells)]
    for name, spellings in wanted.items():
        present = next((_letters(s) for s in spellings if _letters(s) in letters), None)
        if present is not None:
            for position, found in enumerate(letters):
                if found == present:
                    names[position] = name
                elif names[position] == name:
                    names[position] = f"original_{name}"
    return names


def _candidates(stream: TextIO) -> Iterator[tuple[int, str, list[str]]]:
    delimiters = _DELIMITERS
    for number in range(1, HEADER_WITHIN_LINES + 1):
        line = stream.readline(_LONGEST_LINE)
        if len(line) == _LONGEST_LINE:
            return
        if stated := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', line, re.IGNORECASE):
            delimiters = stated[1]
            continue
        for delimiter in delimiters:
            yield number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def find_header(
    path: Path, stream: TextIO, required: Sequence[str], wanted: Mapping[str, Sequence[str]]
) -> CsvHeader:
    """Returns the first row that, split by one of the delimiters, holds all the `required` names."""
    closest: list[str] = []
    for number, delimiter, cells in _candidates(stream):
        names = _names(cells, wanted)
        present = [name for name in names if name]
        if present and all(name in present for name in required):
            if twice := sorted({name for name in present if present.count(name) > 1}):
                raise InputError.at(path, number, f"the column {twice[0]} appears twice; rename one")
            positions = {name: position for position, name in enumerate(names) if name}
            return CsvHeader(number, delimiter, tuple(cell.strip() for cell in cells), positions)
        if present:
            closest = max(closest, present, key=lambda row: len(set(row) & set(required)))
    missing = [name for name in required if name not in closest]
    seen = f"the closest row has {', '.join(closest)[:300]}" if len(missing) < len(required) else None
    seen = seen or f"no header in the first {HEADER_WITHIN_LINES} lines"
    error = MissingColumnsError(f"{path}: no column named {', '.join(missing)} ({seen})")
    error.found, error.missing = tuple(closest), tuple(missing)
    raise error
