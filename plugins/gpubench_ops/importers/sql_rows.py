"""The rows of llama.cpp's `-o sql`, as text or in the SQLite file that it was piped into. None of it is run."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from gpubench_ops.errors import InputError

_INSERT = re.compile(r"INSERT +INTO +\W?(\w+)\W? *\(([\w, ]+)\) *VALUES *\('(.*)'\);", re.IGNORECASE)
BENCH_TABLES = ("llama_bench", "test")  # its name now, and until 2025
_MOST_ROWS = 50_000


def inserted(text: str, tables: tuple[str, ...]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each whole statement's line and fields. llama.cpp quotes every value, and escapes nothing."""
    for number, line in enumerate(text.split("\n"), 1):
        if (found := _INSERT.fullmatch(line.strip())) and found[1].lower() in tables:
            names, values = re.findall(r"\w+", found[2].lower()), re.split("', *'", found[3])
            if len(names) == len(values):
                yield number, dict(zip(names, values, strict=True))


def is_database(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    except OSError:  # whoever reads it as text says why
        return False


def database_as_json(path: Path) -> str:
    """Returns llama-bench's rows as its JSON Lines, or nothing if the database has none."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            database.row_factory = sqlite3.Row
            present = {
                row["name"] for row in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            }
            rows = [
                dict(row)
                for table in BENCH_TABLES
                if table in present
                for row in database.execute(f"SELECT * FROM {table} LIMIT {_MOST_ROWS + 1}")
            ]
    except sqlite3.Error as error:
        raise InputError.at(path, None, f"it cannot be read as a database: {error}") from None
    if len(rows) > _MOST_ROWS:
        raise InputError.at(path, None, f"it has more than {_MOST_ROWS:,} rows, which is the limit; split it")
    return "".join(json.dumps(row, default=str) + "\n" for row in rows if "avg_ts" in row)
