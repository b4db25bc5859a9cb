"""Runs a command whose daemons may outlive it. They inherit its output, so that is a file and not a pipe."""

import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.host.capped_log import LOG_LIMIT_BYTES
from gpubench_ops.host.family import Family
from gpubench_ops.host.process import inherited_variables


class DetachedProcess:
    def __init__(self, command: Sequence[str], family: Family, log_path: Path) -> None:
        self._family = family
        self._log_path = log_path
        self._started = time.perf_counter()
        log_path.write_bytes(b"")
        with log_path.open("ab") as output:  # appending, so that it can be cut back under its writers
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=inherited_variables(),
                start_new_session=True,
            )
        family.leader = self._child.pid

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def elapsed_s(self) -> float:
        return time.perf_counter() - self._started

    def wait(self, seconds: float) -> bool:
        time.sleep(seconds)
        self._cap_log()
        return self.exit_code is not None

    def stop_if_running(self) -> None:
        if self.exit_code is None:
            self._family.end(inside=False)
        self._cap_log()

    def text(self) -> str:
        with self._log_path.open("rb") as log:
            return log.read(LOG_LIMIT_BYTES).decode(errors="replace")

    def _cap_log(self) -> None:
        if self._log_path.stat().st_size <= LOG_LIMIT_BYTES:
            return
        with self._log_path.open("a+b") as log:
            log.seek(-LOG_LIMIT_BYTES // 4, os.SEEK_END)
            ending = log.read(LOG_LIMIT_BYTES // 4)
            log.truncate(LOG_LIMIT_BYTES // 2)
            log.write(b"\n[gpubench left out some output here]\n" + ending)
