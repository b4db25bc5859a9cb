"""Replaces several files of a folder in one step, leaving its other files alone.

Each file is a link through `.gpubench/current`, which is itself a link to one complete version. Renaming
that one link publishes them all, so a crash at any point leaves the old set or the new one.
"""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.filelock import lock

KEPT_VERSIONS = 10
_STORE = ".gpubench"


class DatasetFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._store = path / _STORE
        self._current = self._store / "current"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder. Hold it from reading the old dataset until the new one is in place."""
        try:
            self._store.mkdir(parents=True, exist_ok=True)
            with lock(self._store / "lock"):
                yield
        except OSError as error:
            raise InputError.at(self.path, None, f"cannot publish here: {error}") from error

    def publish(self, files: Mapping[str, bytes]) -> None:
        self._adopt([name for name in files if not self._is_ours(name)])
        if files != self._read(self._current):
            self._link(self._current, self._write_version(files, "version").name)
        for entry in self.path.iterdir():
            if self._is_ours(entry.name) and entry.name not in files:
                entry.unlink()
        self._prune()

    def _adopt(self, names: list[str]) -> None:
        """Turns files into links without changing what they hold. The originals are kept for good."""
        theirs = {name: (self.path / name).read_bytes() for name in names if (self.path / name).exists()}
        if theirs:
            found = self._write_version({**self._read(self._current), **theirs}, "found")
            self._link(self._current, found.name)
        for name in names:
            self._link(self.path / name, f"{_STORE}/current/{name}")

    def _is_ours(self, name: str) -> bool:
        path = self.path / name
        return path.is_symlink() and path.readlink() == Path(_STORE, "current", name)

    def _write_version(self, files: Mapping[str, bytes], kind: str) -> Path:
        number = 1 + max((number for number, _ in self._versions(kind)), default=0)
        draft = self._store / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        for name, content in files.items():
            (draft / name).write_bytes(content)
            _sync(draft / name)
        _sync(draft)
        return draft.rename(self._store / f"{kind}-{number}")

    def _link(self, link: Path, target: str) -> None:
        draft = self._store / "link"
        draft.unlink(missing_ok=True)
        draft.symlink_to(target)
        if link.is_dir() and not link.is_symlink() and link == self._current:
            shutil.rmtree(link)  # the folder was copied by a tool that follows links
        draft.replace(link)
        _sync(link.parent)

    def _versions(self, kind: str) -> list[tuple[int, Path]]:
        paths = {path: path.name.removeprefix(f"{kind}-") for path in self._store.glob(f"{kind}-*")}
        return sorted((int(number), path) for path, number in paths.items() if number.isdecimal())

    def _prune(self) -> None:
        for _, path in self._versions("version")[:-KEPT_VERSIONS]:
            if path.resolve() != self._current.resolve():
                shutil.rmtree(path)

    @staticmethod
    def _read(version: Path) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in version.glob("*") if path.is_file()}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
