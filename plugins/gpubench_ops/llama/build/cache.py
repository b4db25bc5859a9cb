"""Finished builds, kept copies and work folders on disk, within a size limit."""

import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.errors import InputError
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.records import Record
from gpubench_ops.records.commits import same_commit

PROJECT_TREE = "tree"
CCACHE_SHARE = 0.25  # of the size limit; a round number, not measured
LIBRARY_SHARE = 0.5  # the most that kept libraries take of it; likewise
LIBRARIES = "libraries"
_TONIGHT_S = 12 * 3600
# A snapshot that is planned but not built yet cannot be made again. Nor can a copy, and last night's is a control.
_SPARED_S = {"snapshots": _TONIGHT_S, "failed": _TONIGHT_S, "kept": 48 * 3600}


class Build(Record):
    commit: str
    options: str
    toolchain: str
    bin_dir: Path
    build_s: float


def limit_bytes() -> int:
    setting = os.environ.get("GPUBENCH_BUILD_CACHE_GIB") or "20"
    with suppress(ValueError, OverflowError):
        if (limit := int(float(setting) * 2**30)) > 0:
            return limit
    raise InputError(f"GPUBENCH_BUILD_CACHE_GIB should be a number above 0, such as 7.5, not {setting!r}")


def entry_folder(key: str) -> Path:
    return state_folder("builds", "done") / key


def find(key: str) -> Build | None:
    folder = entry_folder(key)
    build = _read(folder)
    is_project = (folder / PROJECT_TREE).is_dir()
    if build is None or not (is_project or any(folder.glob("bin/llama-*"))):
        return None
    os.utime(folder)  # the least recently used goes first
    return build.replace(bin_dir=folder / (PROJECT_TREE if is_project else "bin"))


def note_latest(environment: str, build: Build) -> None:
    write_atomically(state_folder("builds", "latest") / environment, build.bin_dir.parent.name)


def latest(environment: str) -> Build | None:
    """Returns the llama.cpp that an environment's latest night built, if the cache still has it."""
    path = state_folder("builds", "latest") / environment
    return find(path.read_text()) if path.exists() else None


def _read(entry: Path) -> Build | None:
    try:
        return Build.model_validate_json((entry / "build.json").read_bytes())
    except (OSError, ValidationError):
        return None


def flush(folder: Path) -> None:
    """Writes a folder's files to disk, so that after a power cut an entry that has its name has its programs."""
    for path in folder.iterdir():
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def store(key: str, build: Build) -> Build:
    draft = entry_folder(f"{key}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(build.bin_dir, draft / "bin", symlinks=True)
    flush(draft / "bin")
    write_atomically(draft / "build.json", build.model_dump_json())
    shutil.rmtree(entry_folder(key), ignore_errors=True)
    draft.rename(entry_folder(key))
    (state_folder("builds", "failed") / key).unlink(missing_ok=True)
    return build.replace(bin_dir=entry_folder(key) / "bin")


def store_in_place(key: str, build: Build) -> Build:
    """Marks what was built in the entry's own folder as whole."""
    for folder, _, _ in os.walk(build.bin_dir):
        with suppress(OSError):  # a container's user may own some of it
            flush(Path(folder))
    write_atomically(entry_folder(key) / "build.json", build.model_dump_json())
    (state_folder("builds", "failed") / key).unlink(missing_ok=True)
    return build


def store_failure(key: str, reason: str, text: str) -> None:
    write_atomically(state_folder("builds", "failed") / key, f"{reason}\n{text}")


def recent_failure(key: str) -> tuple[str, str] | None:
    """The reason and the log of a build that failed tonight."""
    path = state_folder("builds", "failed") / key
    if not is_from_tonight(path):
        return None
    reason, _, text = path.read_text(errors="replace").partition("\n")
    return reason, text


def is_from_tonight(path: Path) -> bool:
    return path.exists() and _age_s(path) <= _TONIGHT_S


def _age_s(path: Path) -> float:
    """A file from a clock that was far ahead counts as old, or it would be tonight's until that date."""
    return abs(time.time() - path.stat().st_mtime)


def size_bytes(path: Path, counted: Collection[int] = ()) -> int:
    """Counts a file with several links once, and not at all if its inode is among those `counted`."""
    sizes = {stat.st_ino: stat.st_size for stat in (file.lstat() for file in (path, *path.rglob("*")))}
    return sum(size for inode, size in sizes.items() if inode not in counted)


def protect(commits: set[str]) -> None:
    """Names the commits that open alerts need. `trim` leaves their builds and snapshots alone."""
    write_atomically(state_folder("builds") / "protected", "\n".join(sorted(commits)))


def commit_of(entry: Path) -> str:
    build = _read(entry)
    return build.commit if build else entry.name.partition(".")[0]


def is_needed(entry: Path) -> bool:
    """Tells whether an open alert or a control needs an entry, or it is too new to know."""
    listed = state_folder("builds") / "protected"
    protected = listed.read_text().split() if listed.exists() else []
    commit = commit_of(entry)
    with suppress(FileNotFoundError):
        if _age_s(entry) < _SPARED_S.get(entry.parent.name, 0):
            return True
    return any(same_commit(commit, other) for other in protected)


def library_store() -> Path:
    """Returns the folder that has each kept library once, by its hash. A copy that uses one has a hard link to it."""
    return state_folder("builds", LIBRARIES)


def sweep_libraries() -> int:
    """Deletes the libraries that no copy links to, and returns the size of the others."""
    total = 0
    for path in library_store().iterdir():
        with suppress(FileNotFoundError):  # another job sweeps too
            if (stat := path.stat()).st_nlink > 1:
                total += stat.st_size
            else:
                path.unlink()
    return total


def trim(*, keep: tuple[Path, ...] = (), host_held: bool = True) -> None:
    """Deletes the least recently used entries until the cache fits its limit.

    Unless the whole host is held, other jobs may be running, so only kept copies that were not used lately go.
    """
    libraries = sweep_libraries()
    with os.scandir(library_store()) as stored:
        shared = {file.inode() for file in stored}
    ages, sizes = {}, {}
    for kind in ("done", "kept", "work", "snapshots", "failed"):
        for entry in state_folder("builds", kind).iterdir():
            with suppress(FileNotFoundError):  # snapshots are written without the host's lock
                ages[entry], sizes[entry] = _age_s(entry), size_bytes(entry, shared)
    excess = sum(sizes.values()) - limit_bytes() * (1 - CCACHE_SHARE)
    for entry in sorted(sizes, key=lambda entry: -ages[entry]):
        if excess + libraries <= 0:
            return
        if not (host_held or entry.parent.name == "kept") or entry in keep or is_needed(entry):
            continue
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)  # a container's root may own some of it
        else:
            entry.unlink(missing_ok=True)
        excess, libraries = excess - sizes[entry], sweep_libraries()
