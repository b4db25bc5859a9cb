"""Looks for planted secrets. Each of them holds `canary`."""

import gzip
import re
import sqlite3
from contextlib import closing, suppress

from tests.releases import every_row

_AROUND = re.compile(r".{0,40}canary(?! Islands).{0,20}", re.IGNORECASE)  # PostgreSQL knows the islands


def in_text(text):
    return _AROUND.findall(text) if "canary" in text.lower() else []


def in_files(*folders):
    """Reads every byte, so SQLite's free pages too, and the logs that a SQLite file holds compressed."""
    found = {}
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        content = path.read_bytes()
        if content.startswith(b"SQLite format"):
            with closing(sqlite3.connect(path)) as database, suppress(sqlite3.OperationalError):
                content += b"".join(
                    gzip.decompress(log) for (log,) in database.execute("SELECT gzipped FROM logs")
                )
        if hits := in_text(content.decode(errors="replace")):
            found[str(path)] = hits[:3]
    return found


def in_rows(warehouse):
    cells = ((name, cell) for name, rows in every_row(warehouse).items() for row in rows for cell in row)
    texts = ((name, gzip.decompress(cell) if isinstance(cell, bytes) else cell) for name, cell in cells)
    return {name: hits for name, text in texts if (hits := in_text(str(text)))}
