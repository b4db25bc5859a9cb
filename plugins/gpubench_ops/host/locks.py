"""One job per GPU, and the whole host for builds and cold loads, across all users and front ends."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.errors import JobFailed
from gpubench_ops.filelock import lock, try_lock
from gpubench_ops.host.family import Family
from gpubench_ops.host.launchers import launcher_for
from gpubench_ops.records import Place, Record, Status, new_id

log = logging.getLogger(__name__)

_MARKER = re.compile(r"GPUBENCH_RUN_[0-9a-f]{32}")


class _Holder(Record):
    place: Place
    devices: tuple[str, ...]
    whole_host: bool


def lock_folder() -> Path:
    # Not under $GPUBENCH_HOME or $TMPDIR: those differ between users and services.
    folder = Path(os.environ.get("GPUBENCH_LOCK_DIR") or "/tmp/gpubench-locks")
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    return folder


@contextmanager
def hold(
    devices: Sequence[str], *, whole_host: bool, place: Place, waiting: Callable[[], None] = lambda: None
) -> Iterator[str]:
    """Holds the devices (by physical address), and yields the marker that the holder's processes carry."""
    folder = lock_folder()
    marker = f"GPUBENCH_RUN_{new_id()}"
    # Variables may be secret, and the note is readable by all.
    holder = _Holder(
        place=place.model_copy(update={"variables": {}}), devices=tuple(devices), whole_host=whole_host
    )
    with ExitStack() as held:
        for device in sorted(set(devices)):
            name = re.sub(r"[^\w.]", "-", device)
            held.enter_context(lock(folder / f"gpu-{name}.lock", waiting=waiting))
        # Whoever waits for the whole host keeps the queue, so a stream of GPU jobs cannot starve it.
        with lock(folder / "queue.lock", waiting=waiting):
            held.enter_context(lock(folder / "host.lock", shared=not whole_host, waiting=waiting))
        note = folder / f"{marker}.holder"
        with lock(folder / "holders.lock", waiting=waiting):
            _end_leftovers(folder, holder)
            held.enter_context(lock(note))
            held.callback(_release, note, holder)
            note.write_text(holder.model_dump_json())
        yield marker


def _release(note: Path, holder: _Holder) -> None:
    # A process that would not die keeps the note, so that the next holder meets it.
    if not Family(note.stem, launcher_for(holder.place)).members():
        note.unlink(missing_ok=True)


def _end_leftovers(folder: Path, newcomer: _Holder) -> None:
    for note in folder.glob("*.holder"):
        if not _MARKER.fullmatch(note.stem):
            continue
        with try_lock(note) as abandoned:
            if not abandoned:
                continue
            try:
                dead = _Holder.model_validate_json(note.read_bytes())
                mine = note.stat().st_uid == os.getuid()
            except (ValidationError, FileNotFoundError):
                dead, mine = _Holder(place=Place(), devices=(), whole_host=True), False
            # Another user's note could name any command prefix, so only our own are entered.
            family = Family(note.stem, launcher_for(dead.place if mine else Place()))
            if left := family.members():
                log.warning("Ending %d processes that a dead job left running", len(left))
            if family.end(inside=mine):
                with suppress(PermissionError, FileNotFoundError):
                    note.unlink()
            elif dead.whole_host or newcomer.whole_host or set(dead.devices) & set(newcomer.devices):
                pids = ", ".join(map(str, sorted(family.members())))
                raise JobFailed(Status.ENVIRONMENT_ERROR, f"an earlier job's processes will not end: {pids}")
