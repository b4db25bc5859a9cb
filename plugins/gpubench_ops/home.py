"""The state folder, and writing into it safely."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

from gpubench_ops.records import new_id

_resolved: Callable[[Path], Path] = lru_cache(maxsize=1)(Path.resolve)


def home() -> Path:
    configured = os.environ.get("GPUBENCH_HOME")
    return _resolved(Path(configured or "~/.local/share/gpubench").expanduser().absolute())


def state_folder(*names: str) -> Path:
    """Returns a folder in the state folder, which no other user can enter."""
    root = home()
    folder = root.joinpath(*names)
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
    facts = root.stat()
    # One with the sticky bit, such as /tmp, is meant for everybody. `doctor` reports any that stays open.
    if facts.st_mode & 0o077 and facts.st_uid == os.geteuid() and not facts.st_mode & stat.S_ISVTX:
        with suppress(OSError):  # a read-only disk, or one that has no modes
            root.chmod(facts.st_mode & 0o7700)
    return folder


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yields a name to write to. That file takes the place of `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name[:50]}.{new_id()}")  # a file system limits a name's length
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # a write to a full disk names no file
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes, *, mode: int = 0o666) -> None:
    """Writes a file so that a reader, or a restart after a power cut, finds the old one or the whole new one."""
    with draft_of(path) as draft, open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
