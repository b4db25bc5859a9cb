"""The state folder, and writing into it safely."""

import os
from pathlib import Path

from gpubench_ops.records import new_id


def home() -> Path:
    configured = os.environ.get("GPUBENCH_HOME")
    return Path(configured or "~/.local/share/gpubench").expanduser().resolve()


def state_folder(*names: str) -> Path:
    folder = home().joinpath(*names)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, content: str | bytes, *, mode: int = 0o666) -> None:
    """A reader, or a restart after a power cut, finds the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{new_id()}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
