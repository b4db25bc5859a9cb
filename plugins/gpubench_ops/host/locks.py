"""One job per GPU, and the whole host for builds and cold loads, across all users and front ends."""

import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.errors import BadEnvironment, ProcessesWillNotEnd
from gpubench_ops.filelock import lock, try_lock
from gpubench_ops.host.family import Family
from gpubench_ops.host.launchers import launcher_for
from gpubench_ops.records import Place, Record, new_id

log = logging.getLogger(__name__)

_MARKER = re.compile(r"GPUBENCH_RUN_[0-9a-f]{32}")

# A shell costs nothing while it waits. If the pipe closes with no word, its owner is dead.
_WAIT = 'trap "" HUP INT TERM; read -r word || exec "$@"'


class _Holder(Record):
    devices: tuple[str, ...]
    whole_host: bool


def lock_folder() -> Path:
    # Not under $GPUBENCH_HOME or $TMPDIR: those differ between users and services.
    folder = Path(os.environ.get("GPUBENCH_LOCK_DIR") or "/tmp/gpubench-locks")
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    return folder.resolve()


class _Locks(ExitStack):
    """The lock files of some devices, and of the host."""

    _held: _Holder | None = None

    def cover(
        self, folder: Path, devices: Sequence[str], whole_host: bool, waiting: Callable[[], None]
    ) -> None:
        """Takes these locks too. If it lacks one it lets go of all first, or two holders could deadlock."""
        held = self._held or _Holder(devices=(), whole_host=False)
        wanted = _Holder(
            devices=tuple(sorted({*held.devices, *devices})), whole_host=held.whole_host or whole_host
        )
        if wanted == self._held:
            return
        self.close()
        self._held = None
        self.enter_context(try_lock(folder, shared=True))  # systemd-tmpfiles leaves a locked folder alone
        # The next in line keeps a queue, so that a stream of other jobs cannot starve it.
        for device in wanted.devices:
            name = re.sub(r"[^\w.]", "-", device)
            with lock(folder / f"gpu-{name}.queue", waiting=waiting):
                self.enter_context(lock(folder / f"gpu-{name}.lock", waiting=waiting))
        with lock(folder / "queue.lock", waiting=waiting):
            self.enter_context(lock(folder / "host.lock", shared=not wanted.whole_host, waiting=waiting))
        self._held = wanted


_kept: ContextVar[_Locks | None] = ContextVar("kept", default=None)


@contextmanager
def kept() -> Iterator[None]:
    """Keeps the locks that this thread takes until the block ends, so that no other job runs between its jobs."""
    with _Locks() as locks:
        token = _kept.set(locks)
        try:
            yield
        finally:
            _kept.reset(token)


@contextmanager
def hold(
    devices: Sequence[str], *, whole_host: bool, place: Place, waiting: Callable[[], None] = lambda: None
) -> Iterator[str]:
    """Holds the devices (by physical address), and yields the marker that the holder's processes carry."""
    folder = lock_folder()
    marker = f"GPUBENCH_RUN_{new_id()}"
    holder = _Holder(devices=tuple(devices), whole_host=whole_host)

    def wait_unless_nested() -> None:
        if any((folder / f"{name}.holder").exists() for name in _MARKER.findall(" ".join(os.environ))):
            raise BadEnvironment("gpubench runs inside a gpubench job, and would wait for it")
        waiting()

    with ExitStack() as held:
        locks = _kept.get() or held.enter_context(_Locks())
        locks.cover(folder, devices, whole_host, wait_unless_nested)
        held.enter_context(_watchdog(folder))
        note = folder / f"{marker}.holder"
        with lock(folder / "holders.lock", waiting=waiting):
            _end_leftovers(folder, holder)
            held.enter_context(lock(note))
            held.callback(_release, note)
            note.write_text(holder.model_dump_json())
            # Apart from the note, which all can read: a container's options may hold a secret.
            with open(note.with_suffix(".place"), "x", opener=partial(os.open, mode=0o600)) as file:
                file.write(place.replace(variables={}).model_dump_json())
        yield marker


def _release(note: Path) -> None:
    # A process that would not die keeps the note, so that the next holder meets it.
    if not Family(note.stem, launcher_for(Place())).members():
        _remove(note)


def _remove(note: Path) -> None:
    for path in (note.with_suffix(".place"), note):
        with suppress(PermissionError, FileNotFoundError):
            path.unlink()


def _own_place(note: Path) -> Place:
    """Another user's note could name any command prefix, so only our own places are entered."""
    with suppress(OSError, ValidationError), note.with_suffix(".place").open("rb") as file:
        if os.fstat(file.fileno()).st_uid == os.getuid():
            return Place.model_validate_json(file.read())
    return Place()


def _end_leftovers(folder: Path, newcomer: _Holder) -> None:
    for note in folder.glob("*.holder"):
        if not _MARKER.fullmatch(note.stem):
            continue
        with try_lock(note) as abandoned:
            if not abandoned:
                continue
            try:
                dead = _Holder.model_validate_json(note.read_bytes())
            except (ValidationError, FileNotFoundError):
                dead = _Holder(devices=(), whole_host=True)
            family = Family(note.stem, launcher_for(_own_place(note)))
            if left := family.members():
                log.warning("Ending %d processes that a dead job left running", len(left))
            if family.end(inside=True):
                _remove(note)
            elif dead.whole_host or newcomer.whole_host or set(dead.devices) & set(newcomer.devices):
                pids = ", ".join(map(str, sorted(family.members())))
                raise ProcessesWillNotEnd(f"an earlier job's processes will not end: {pids}")


@contextmanager
def _watchdog(folder: Path) -> Iterator[None]:
    """Ends the job's processes at once if this process dies inside the block, by running this module."""
    shell = subprocess.Popen(
        ["/bin/sh", "-c", _WAIT, "gpubench-watchdog", sys.executable, "-P", "-m", __name__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        shell.communicate(b"done\n")


if __name__ == "__main__":  # a dead holder's watchdog
    with lock(Path(sys.argv[1], "holders.lock")):
        _end_leftovers(Path(sys.argv[1]), _Holder(devices=(), whole_host=False))
