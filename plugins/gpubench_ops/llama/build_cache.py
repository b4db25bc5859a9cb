"""Finished builds and work folders on disk, within a size limit."""

import os
import shutil
import time
from pathlib import Path

from gpubench_ops.home import state_folder
from gpubench_ops.records import Record

CCACHE_SHARE = 0.25
_IN_USE_S = 12 * 3600


class Build(Record):
    commit: str
    options: str
    toolchain: str
    bin_dir: Path
    build_s: float


def limit_bytes() -> int:
    return int(float(os.environ.get("GPUBENCH_BUILD_CACHE_GIB") or 20) * 2**30)


def entry_folder(key: str) -> Path:
    return state_folder("builds", "done") / key


def find(key: str) -> Build | None:
    folder = entry_folder(key)
    if not (folder / "build.json").exists():
        return None
    folder.touch()  # the least recently used goes first
    return Build.model_validate_json((folder / "build.json").read_bytes()).model_copy(
        update={"bin_dir": folder / "bin"}
    )


def store(key: str, build: Build) -> Build:
    draft = entry_folder(f"{key}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(build.bin_dir, draft / "bin", symlinks=True)
    (draft / "build.json").write_text(build.model_dump_json())
    shutil.rmtree(entry_folder(key), ignore_errors=True)
    draft.rename(entry_folder(key))
    return build.model_copy(update={"bin_dir": entry_folder(key) / "bin"})


def size_bytes(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path, *path.rglob("*")))


def protect(commits: set[str]) -> None:
    """Names the commits that open alerts need. `trim` leaves their builds and snapshots alone."""
    (state_folder("builds") / "protected").write_text("\n".join(sorted(commits)))


def _commit_of(entry: Path) -> str:
    record = entry / "build.json"
    return (
        Build.model_validate_json(record.read_bytes()).commit
        if record.exists()
        else entry.name.partition(".")[0]
    )


def trim(*, keep: tuple[Path, ...] = ()) -> None:
    """Call it with the whole host held, so that no job is running from what goes."""
    listed = state_folder("builds") / "protected"
    protected = set(listed.read_text().split()) if listed.exists() else set()
    entries = [
        entry for kind in ("done", "work", "snapshots") for entry in state_folder("builds", kind).iterdir()
    ]
    sizes = {entry: size_bytes(entry) for entry in entries}
    excess = sum(sizes.values()) - limit_bytes() * (1 - CCACHE_SHARE)
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime):
        if excess <= 0:
            return
        # A snapshot that is planned but not built yet cannot be made again.
        planned = entry.parent.name == "snapshots" and time.time() - entry.stat().st_mtime < _IN_USE_S
        if entry not in keep and not planned and _commit_of(entry) not in protected:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            excess -= sizes[entry]
