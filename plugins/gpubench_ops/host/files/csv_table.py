"""Reads a CSV file row by row, and decides for each column how its numbers and dates are spelt."""

import csv
import datetime as dt
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import dates, numbers
from gpubench_ops.host.files.csv_header import CsvHeader, find_header
from gpubench_ops.host.files.text import open_text
from gpubench_ops.records.units import conversion_factor

TABLE_LIMIT_MIB = 2048
_LONGEST_LINE = 2**20


def read_table(
    path: Path | str,
    *,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    limit_mib: float = TABLE_LIMIT_MIB,
) -> "Table":
    """Opens a CSV file whose header holds the `required` names, in any letter case and spacing.

    `aliases` gives a column's other names: {"batch_size": ["batch", "bs"]}. They are tried in order after
    the column's own name, unless that is listed among them.
    """
    wanted: dict[str, Sequence[str]] = {name: [name] for name in (*required, *optional)}
    for name, spellings in (aliases or {}).items():
        wanted[name] = spellings if name in spellings else [name, *spellings]
    with open_text(path, limit_mib=limit_mib) as stream:
        return Table(Path(path), find_header(Path(path), stream, required, wanted), limit_mib)


class Table:
    """The rows of a CSV file. Each iteration reads the file again, so memory does not grow with its length."""

    def __init__(self, path: Path, header: CsvHeader, limit_mib: float) -> None:
        self.path = path
        self.header = header
        self.columns = tuple(header.positions)
        self._limit_mib = limit_mib
        self._marks: dict[str | None, set[str]] = {}
        self._orders: dict[str, set[dates.Order]] = {}
        self._year_first: dict[str, bool] = {}
        self._moments: dict[tuple[str, str], dt.datetime] = {}

    def __iter__(self) -> Iterator["Row"]:
        return (Row(self, line, cells) for line, cells in self._rows())

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        header, line = self.header, self.header.line + 1
        heading, width = list(header.cells), max(header.positions.values()) + 1
        with open_text(self.path, limit_mib=self._limit_mib) as stream:
            body = islice(self._lines(stream), header.line, None)
            reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
            try:
                for raw in reader:
                    cells = list(map(str.strip, raw))
                    if any(cells) and cells != heading and not _is_comment(cells, width):
                        if len(cells) > width and any(cells[width:]):
                            cause = f"{len(cells)} cells under {width} headings; put quotes around a cell"
                            raise InputError.at(self.path, line, f"{cause} that holds {header.delimiter!r}")
                        yield line, cells + [""] * (width - len(cells)) if len(cells) < width else cells
                    line = header.line + reader.line_num + 1
            except csv.Error as error:
                raise InputError.at(self.path, line, f"a quote is unclosed or misplaced ({error})") from None

    def _lines(self, stream: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(partial(stream.readline, _LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise InputError.at(
                    self.path, number, f"the line is over the limit of {_LONGEST_LINE:,} characters"
                )
            yield line

    def _cells(self, column: str | None) -> Iterator[str]:
        if column is None:
            return (cell for _, cells in islice(self._rows(), 1000) for cell in cells)
        position = self.header.positions[column]
        return (cells[position] for _, cells in self._rows())

    def decimal_marks(self, column: str | None) -> set[str]:
        """Returns the decimal marks that a column proves to be in use, or for None the file's first rows."""
        if column not in self._marks:
            self._marks[column] = numbers.decimal_marks(self._cells(column))
        return self._marks[column]

    def _may_be_year_first(self, column: str) -> bool:
        if column not in self._year_first:
            self._year_first[column] = dates.may_be_year_first(self._cells(column))
        return self._year_first[column]

    def moment(self, column: str, text: str, line: int) -> dt.datetime:
        if known := self._moments.get((column, text)):
            return known
        day_first, month_first = dates.parse_moment(text, "day"), dates.parse_moment(text, "month")
        if day_first and month_first and day_first != month_first:
            if column not in self._orders:
                self._orders[column] = dates.orders(self._cells(column))
            if len(self._orders[column]) != 1:
                cause = f"{column} {text!r} could be {day_first:%Y-%m-%d} or {month_first:%Y-%m-%d}"
                raise InputError.at(self.path, line, f"{cause}; write dates as YYYY-MM-DD")
            day_first = day_first if "day" in self._orders[column] else None
        moment = day_first or month_first
        if moment is None:
            raise InputError.at(self.path, line, f"{column} {text[:60]!r} is not a date; write YYYY-MM-DD")
        if (
            (other := dates.with_short_year_first(text))
            and other != moment
            and self._may_be_year_first(column)
        ):
            cause = f"{column} {text!r} could be {moment:%Y-%m-%d} or {other:%Y-%m-%d}"
            raise InputError.at(self.path, line, f"{cause}; write dates as YYYY-MM-DD")
        if len(self._moments) < 100_000:
            self._moments[column, text] = moment
        return moment


def _is_comment(cells: list[str], width: int) -> bool:
    # A full row may start with a name such as "#1".
    first = cells[0]
    if first.startswith("```"):  # copied from Markdown
        return True
    return first[:1] == "#" and (first[:2] in ("#", "# ", "##") or len(cells) < width or not any(cells[1:]))


class Row:
    """One row of a CSV file. Every getter gives None for an empty cell or an absent column."""

    __slots__ = ("cells", "line", "table")

    def __init__(self, table: Table, line: int, cells: list[str]) -> None:
        self.table = table
        self.line = line
        self.cells = cells

    def error(self, cause: str) -> InputError:
        return InputError.at(self.table.path, self.line, cause)

    def text(self, column: str) -> str | None:
        position = self.table.header.positions.get(column)
        if position is None:
            return None
        cell = self.cells[position]
        return (cell if cell.isascii() else unicodedata.normalize("NFC", cell).replace("\xa0", " ")) or None

    def number(self, column: str, unit: str | None = None) -> float | None:
        """Reads a cell as a finite number. NA, N/A, NaN, null and a dash count as empty.

        The cell may give a spread, and a unit that converts to `unit`.
        """
        return self._number(column, whole=False, unit=unit)

    def unit(self, column: str) -> str | None:
        """Returns the unit that a cell gives after its number."""
        return numbers.split_unit(self.text(column) or "")[1]

    def integer(self, column: str) -> int | None:
        value = self._number(column, whole=True)
        if value is not None and not value.is_integer():
            raise self.error(f"{column} {self.text(column)!r} is not a whole number")
        return None if value is None else int(value)

    def moment(self, column: str) -> dt.datetime | None:
        """Reads a cell as a date and time: midnight where no time is given, and UTC where no zone is."""
        text = self.text(column)
        return None if text is None else self.table.moment(column, text, self.line)

    def date(self, column: str) -> dt.date | None:
        moment = self.moment(column)
        return None if moment is None else moment.date()

    def _number(self, column: str, *, whole: bool, unit: str | None = None) -> float | None:
        cell = self.text(column)
        if cell is None:
            return None
        text, stated = numbers.split_unit(cell if cell.isascii() else cell.translate(numbers.PLAIN_SIGNS))
        mark = numbers.ambiguous_mark(text)
        value = numbers.parse_number(text, self._decimal_mark(column, text, mark, whole) if mark else ".,")
        if value is None and cell.lower() not in numbers.NO_NUMBER:
            raise self.error(f"{column} {cell[:60]!r} is not a number; write it like 1234.5")
        if value is None or stated is None:
            return value
        if not (factor := conversion_factor(stated, unit or "")):
            raise self.error(f"{column} {cell!r} is not a number{f' in {unit}' if unit else ' with no unit'}")
        return float(value * factor)

    def _decimal_mark(self, column: str, text: str, mark: str, whole: bool) -> str:
        proven = self.table.decimal_marks(column)
        if not proven and whole and not text.endswith("000"):
            return "," if mark == "." else "."
        if not proven:
            # Other columns hold versions such as 6.4, so a point there says nothing in a semicolon file.
            semicolons = self.table.header.delimiter == ";"
            if semicolons or self.table.header.delimiter == "\t":
                proven = self.table.decimal_marks(None) - {"."}
            if not proven and mark == "." and not semicolons and not whole:
                proven = {"."}
            if not proven and mark == "," and whole and self.table.header.delimiter == ",":
                proven = {"."}
        if len(proven) == 1:
            return next(iter(proven))
        large, small = text.replace(mark, ""), text.replace(mark, ".")
        raise self.error(f"{column} {text!r} could be {large} or {small}; write {large} or {small}0")
