"""Finds the libraries with which a kept copy starts: as many of today's as it can, and its own for the rest."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.errors import JobFailed
from gpubench_ops.home import write_atomically
from gpubench_ops.host.supervisor import Supervisor
from gpubench_ops.llama.build import cache
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.llama.kept.checks import DoesNotStart, check_start
from gpubench_ops.llama.kept.copies import Copy, find_copy
from gpubench_ops.llama.kept.start_folder import Start, lay_out, linkage_of
from gpubench_ops.llama.linkage import Linkage, all_libraries
from gpubench_ops.records import Record, Status, content_id


class _Checked(Record):
    """The last start that passed, so that the processes of a night's pairs need not try it again."""

    start: Start
    state: str


@dataclass(frozen=True)
class Started:
    folder: Path
    linkage: Linkage
    is_on_todays: bool  # it uses none of its kept libraries


def ready_copy(supervisor: Supervisor, today: LlamaInstall, build: str) -> LlamaInstall:
    """Returns a kept build in place of today's. Raises JobFailed unless it starts, and is that build alone."""
    copy = find_copy(today.environment, build)
    if copy is None:
        raise JobFailed(Status.ENVIRONMENT_ERROR, f"{today.environment.label} has no kept copy of {build}")
    os.utime(copy.folder)  # the least recently used goes first
    started = start(supervisor, copy, today)
    return today.in_folder(started.folder, started.linkage)


def start(supervisor: Supervisor, copy: Copy, today: LlamaInstall) -> Started:
    memo = copy.starts / "checked.json"

    def state(linkage: Linkage) -> str:
        files = sorted(path.name for path in copy.files.iterdir())
        now = (today.linkage, today.environment.place, today.circumstances)
        return content_id(str(copy.folder), files, copy.contents().libraries, linkage, now)

    with suppress(OSError, ValidationError):
        last = _Checked.model_validate_json(memo.read_bytes())
        if cache.is_from_tonight(memo) and last.state == state(
            found := linkage_of(supervisor, copy, last.start)
        ):
            return Started(copy.starts / last.start.name, found, not last.start.kept)
    for old in copy.starts.glob("*/"):
        if not cache.is_from_tonight(old):
            shutil.rmtree(old, ignore_errors=True)
    chosen, linkage = _first_that_starts(supervisor, copy, today.linkage)
    write_atomically(memo, _Checked(start=chosen, state=state(linkage)).model_dump_json())
    return Started(copy.starts / chosen.name, linkage, not chosen.kept)


def _first_that_starts(supervisor: Supervisor, copy: Copy, today: Linkage) -> tuple[Start, Linkage]:
    failures, loads = [], copy.contents().loads
    # Some libraries have always had a symbol that nothing defines, and never call it.
    for bind in (True, False):
        for one, linkage in _choices(supervisor, copy, today):
            try:
                loaded = check_start(
                    supervisor, copy.starts / one.name, copy.build, copy.programs(), loads, bind=bind
                )
            except DoesNotStart as failure:
                failures.append(failure)
                continue
            if loaded and not loads:
                copy.note(loads=loaded)
            return one, linkage
    raise failures[-1]


def _choices(supervisor: Supervisor, copy: Copy, today: Linkage) -> Iterator[tuple[Start, Linkage]]:
    """Yields the copy with only those of its libraries that are missing today, and then with all of them."""
    available, kept = set(copy.contents().libraries), set[str]()
    while True:
        one, linkage = lay_out(supervisor, copy, kept, today)
        missing = {name for name, file in all_libraries(linkage.values()).items() if file is None}
        if not (more := (missing & available) - kept):
            break
        kept |= more  # which may need others in turn
    yield one, linkage
    if kept != available:
        yield lay_out(supervisor, copy, available, today)
