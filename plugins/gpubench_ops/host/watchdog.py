"""Ends a job's processes at once if gpubench itself is killed."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A shell costs nothing while it waits. If the pipe closes with no word, its owner is dead.
_WAIT = 'trap "" HUP INT TERM; read -r word || exec "$@"'


@contextmanager
def watchdog(module: str, folder: Path) -> Iterator[None]:
    """Runs `python -m MODULE FOLDER` if this process dies inside the block."""
    shell = subprocess.Popen(
        ["/bin/sh", "-c", _WAIT, "gpubench-watchdog", sys.executable, "-P", "-m", module, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        shell.communicate(b"done\n")
