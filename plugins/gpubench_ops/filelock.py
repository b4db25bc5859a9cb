"""Locks on files. The kernel releases them when their holder dies."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_S = 0.05


def _open(path: Path) -> int:
    # O_CREAT on another user's file is refused in a sticky folder, so creating comes second.
    while True:
        with suppress(FileNotFoundError):
            return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o644)
            return descriptor


@contextmanager
def try_lock(path: Path, *, shared: bool = False) -> Iterator[bool]:
    descriptor = _open(path)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            # A lock on a file that was deleted meanwhile keeps nobody out.
            held = os.fstat(descriptor).st_nlink > 0
        except BlockingIOError:
            held = False
        yield held
    finally:
        os.close(descriptor)


@contextmanager
def lock(path: Path, *, shared: bool = False, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Waits for the lock. `waiting` is called between tries, and may raise to give up."""
    while True:
        with try_lock(path, shared=shared) as held:
            if held:
                yield
                return
        waiting()
        time.sleep(_POLL_S)
