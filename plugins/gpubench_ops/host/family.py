"""Finds and ends the processes of one command.

A process in a container is not its launcher's child, and a daemon leaves its session. So every
command carries a marker in its environment, which its descendants inherit wherever they go.
"""

import io
import logging
import os
import re
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.launchers import Launcher
from gpubench_ops.host.limit_tag import is_tagged
from gpubench_ops.host.privacy.mask import mask_of_place

log = logging.getLogger(__name__)

# Airflow sends SIGKILL a few seconds after SIGTERM, and the job must be gone by then.
_GRACE_S = 1.5
_KILL_WAIT_S = 30  # a generous guess at how long a driver may take to let a killed process go


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208


def read_proc(pid: int, name: str) -> bytes:
    """Reads /proc/PID/NAME. The result is empty if the process is gone or is another user's."""
    try:
        with io.FileIO(f"/proc/{pid}/{name}") as file:  # a scan reads thousands, and Path doubles the cost
            return file.readall()
    except OSError:
        return b""


def status_mib(pid: int, field: str) -> float | None:
    """Returns a size in /proc/PID/status, such as VmRSS."""
    size = re.search(field.encode() + rb":\s+(\d+) kB", read_proc(pid, "status"))
    return int(size[1]) / 1024 if size else None


def describe(pid: int) -> str:
    return f"{read_proc(pid, 'comm').decode(errors='replace').strip() or 'process'} (pid {pid})"


@dataclass(frozen=True)
class _Stat:
    parent: int
    session: int
    started: int  # tells a process from a later one with its pid


def _stat(pid: int) -> _Stat | None:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    if not fields or (fields[0] == b"Z" and fields[17] == b"1"):  # a zombie with threads still holds memory
        return None
    return _Stat(parent=int(fields[1]), session=int(fields[3]), started=int(fields[19]))


def _generation(pid: int, among: set[int]) -> int:
    """Counts how many of its ancestors in a row are among these processes."""
    stat = _stat(pid)
    return 1 + _generation(stat.parent, among - {pid}) if stat and stat.parent in among else 0


class Family:
    """All the processes that one command has started.

    Start the command inside `with family:`. A signal's exception can come when the command already runs, but
    before anybody holds its process.
    """

    def __init__(self, marker: str, launcher: Launcher, *, older: frozenset[int] = frozenset()) -> None:
        """`older` are the processes that ran before the command did; skipping them keeps a scan cheap."""
        self.marker = marker
        self.leader: int | None = None
        self._launcher = launcher
        self._older = set(older)
        self._seen: set[tuple[int, int]] = set()
        self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised and not self._ended:
            self.end(inside=True)

    def carries_marker(self, pid: int) -> bool:
        return self.marker.encode() in read_proc(pid, "environ")

    def is_launcher(self, pid: int) -> bool:
        """Tests for a process such as `podman exec`, which is ended with the job but is not measured."""
        return self.marker.encode() in read_proc(pid, "cmdline")

    def members(self) -> set[int]:
        """Returns the command's live processes: those that are marked, and their descendants."""
        running = all_pids() - {os.getpid()}
        self._older = self._older & running  # a pid that is free again may be ours next
        stats = {pid: stat for pid in running - self._older if (stat := _stat(pid))}
        found = {
            pid
            for pid, stat in stats.items()
            if (pid, stat.started) in self._seen  # a dying process has no environment, yet may hold the GPU
            or stat.session == self.leader
            or self.carries_marker(pid)
            or self.is_launcher(pid)
            or is_tagged(read_proc(pid, "limits"), self.marker)
        }
        while (
            descendants := {pid for pid, stat in stats.items() if {stat.parent, stat.session} & found} - found
        ):
            found |= descendants
        self._seen.update([(pid, stats[pid].started) for pid in found])
        return found

    def workers(self) -> set[int]:
        """Returns the members that do the job's work, which leaves out launchers."""
        on_host = self._launcher.place.kind == "host"
        return {
            pid
            for pid in self.members()
            if self.carries_marker(pid)
            or (on_host and self._has_started_its_program(pid) and not self.is_launcher(pid))
        }

    @staticmethod
    def _has_started_its_program(pid: int) -> bool:
        """Tests whether a child has called exec. Until then it shows the memory of gpubench itself."""
        return read_proc(pid, "cmdline") not in (b"", read_proc(os.getpid(), "cmdline"))

    def owns(self, pid: int) -> bool:
        if pid in self._older:
            return False
        if pid in self.members():
            return True
        # Root's processes in a container hide their environment, but not their cgroup.
        container = self._launcher.container_id
        hidden = not read_proc(pid, "environ")
        return bool(container) and hidden and str(container).encode() in read_proc(pid, "cgroup")

    def end(self, *, inside: bool) -> bool:
        """Sends SIGTERM, then SIGKILL. Returns False if a process is left, such as one stuck in the driver."""
        left = self._signal(self.members(), signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_S
        try:
            while left and time.monotonic() < deadline:
                time.sleep(0.02)
                left = self.members()
        finally:  # a second Ctrl-C cuts the grace short, not the killing
            self._signal(left, signal.SIGKILL)
        if inside:
            try:
                self._launcher.end_inside(self.marker)
            except JobFailed as error:
                cause = mask_of_place(self._launcher.place)(error.reason)
                log.warning("Could not look for leftovers in the container: %s", cause)
        deadline = time.monotonic() + _KILL_WAIT_S
        while (left := self._signal(self.members(), signal.SIGKILL)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._ended = True
        return not left

    @staticmethod
    def _signal(pids: set[int], number: int) -> set[int]:
        # A shell whose child ends first may exit without running its trap.
        for pid in sorted(pids, key=lambda pid: _generation(pid, pids)):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return pids
