"""Finds and ends the processes of one command.

A process in a container is not its launcher's child, and a daemon leaves its session. So every
command carries a marker in its environment, which its descendants inherit wherever they go.
"""

import logging
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.launchers import Launcher

log = logging.getLogger(__name__)

# Airflow sends SIGKILL a few seconds after SIGTERM, and the job must be gone by then.
_GRACE_S = 1.5
_KILL_WAIT_S = 30


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208


def read_proc(pid: int, name: str) -> bytes:
    """Empty if the process is gone or is another user's."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def describe(pid: int) -> str:
    return f"{read_proc(pid, 'comm').decode(errors='replace').strip() or 'process'} (pid {pid})"


@dataclass(frozen=True)
class _Stat:
    parent: int
    session: int


def _stat(pid: int) -> _Stat | None:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    if not fields or (fields[0] == b"Z" and fields[17] == b"1"):  # a zombie with threads still holds memory
        return None
    return _Stat(parent=int(fields[1]), session=int(fields[3]))


class Family:
    def __init__(self, marker: str, launcher: Launcher, *, older: frozenset[int] = frozenset()) -> None:
        """`older` are the processes that ran before the command did; skipping them keeps a scan cheap."""
        self.marker = marker
        self.leader: int | None = None
        self._launcher = launcher
        self._older = set(older)

    def carries_marker(self, pid: int) -> bool:
        if environment := read_proc(pid, "environ"):
            return self.marker.encode() in environment
        return False

    def members(self) -> set[int]:
        running = all_pids()
        self._older &= running  # a pid that is free again may be ours next
        stats = {pid: stat for pid in running - self._older if (stat := _stat(pid))}
        found = {
            pid
            for pid, stat in stats.items()
            if stat.session == self.leader
            or self.carries_marker(pid)
            or self.marker.encode() in read_proc(pid, "cmdline")
        }
        while children := {pid for pid, stat in stats.items() if stat.parent in found} - found:
            found |= children
        return found - {os.getpid()}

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
        """SIGTERM, then SIGKILL. False if something is left, such as a process stuck in the driver."""
        known = self._signal(self.members(), signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_S
        while known and time.monotonic() < deadline:
            time.sleep(0.02)
            known = self._survivors(known)
        self._signal(known, signal.SIGKILL)
        if inside:
            try:
                self._launcher.end_inside(self.marker)
            except JobFailed as error:
                log.warning("Could not look for leftovers in the container: %s", error)
        deadline = time.monotonic() + _KILL_WAIT_S
        while known and time.monotonic() < deadline:
            time.sleep(0.02)
            known = self._signal(self._survivors(known), signal.SIGKILL)
        return not known

    def _survivors(self, known: set[int]) -> set[int]:
        # A dying process has no environment left to read, yet it may still hold the GPU.
        return {pid for pid in known if _stat(pid)} | self.members()

    @staticmethod
    def _signal(pids: set[int], number: int) -> set[int]:
        for pid in pids:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return pids
