"""The files of the state folder that judging needs. A backup holds them in a table beside the warehouse's own."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path, PurePosixPath

from gpubench_ops.errors import InputError
from gpubench_ops.home import home, write_atomically

_SPARES = "references/spare"
# By folder. What is not listed is not backed up: it holds secrets, is of the moment, or can be made again.
_KEPT = {
    "references/standing": "*.npz",
    _SPARES: "*.npz",  # for backfills, and for outputs that wait to be accepted
    "models": "*.json",  # a model that lost its name would lose its history
    "benchmarks": "*.json",  # without them, one that is no longer reported is not missed
    "depths": "*.json",  # a point at another depth would be another series
    "datasets": "replayed.txt",  # without it, other convolutions may take the place of those with a history
    "expectations": "*.yaml",  # the user's own quality gate
    "builds/commits": "*",  # the names of installed builds, which their results go by
}
SPARE_BYTES = 256 * 2**20  # each night adds some, and they would make every backup 2 GiB
_TABLE = "state_files"


@dataclass
class RestoredFiles:
    written: int = 0
    kept: list[Path] = field(default_factory=list)  # those that were there already, and differ


def add_state_files(backup: Path) -> None:
    with closing(sqlite3.connect(backup)) as database, database:
        database.execute(f"CREATE TABLE {_TABLE} (path TEXT PRIMARY KEY, content BLOB NOT NULL)")
        database.executemany(f"INSERT INTO {_TABLE} VALUES (?, ?)", _contents())


def state_files_in(backup: Path) -> list[str]:
    """A warehouse holds none, nor does the backup of an earlier release."""
    with closing(sqlite3.connect(backup)) as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [_TABLE]).fetchone():
            return []
        return [str(name) for (name,) in database.execute(f"SELECT path FROM {_TABLE} ORDER BY rowid DESC")]


def _contents() -> Iterator[tuple[str, bytes]]:
    for folder, pattern in _KEPT.items():
        found = []
        for path in (home() / folder).glob(pattern):
            with suppress(FileNotFoundError):  # a night may be running
                if not path.name.startswith("."):  # a draft
                    found.append((path.stat(), path))
        found.sort(key=lambda one: one[0].st_mtime, reverse=True)
        for total, (_, path) in zip(accumulate(stat.st_size for stat, _ in found), found, strict=True):
            with suppress(FileNotFoundError):
                if folder != _SPARES or total <= SPARE_BYTES:
                    yield f"{folder}/{path.name}", path.read_bytes()


def restore_state_files(copy: Path, backup: Path) -> RestoredFiles:
    """Writes those that are missing, from a checked copy of the backup. The newest come last, and so stay newest."""
    names, restored = state_files_in(copy), RestoredFiles()
    for name in names:
        place = PurePosixPath(name)
        pattern = _KEPT.get(str(place.parent))
        if not pattern or place.name.startswith(".") or not place.match(pattern):
            raise InputError.at(backup, None, f"it holds {name!r}, which is no file that gpubench backs up")
    with closing(sqlite3.connect(copy)) as database:
        for name in names:
            (content,) = database.execute(f"SELECT content FROM {_TABLE} WHERE path = ?", [name]).fetchone()
            if not (path := home() / name).exists():
                write_atomically(path, content, mode=0o600)
                restored.written += 1
            elif path.read_bytes() != content:
                restored.kept.append(path)
    return restored
