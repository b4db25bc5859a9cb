"""Runs one command with its stdin closed and its output capped, and ends all that it leaves behind."""

import os
import selectors
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpubench_ops.host.capped_log import CappedLog
from gpubench_ops.host.family import Family

# The job's output is stored and shown, so it must not be able to print these.
_PRIVATE_PREFIXES = ("AIRFLOW__", "AIRFLOW_CONN_", "GPUBENCH_WAREHOUSE")


def inherited_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_PRIVATE_PREFIXES)}


class Process:
    def __init__(
        self,
        command: Sequence[str],
        family: Family,
        *,
        log_path: Path | None,
        variables: Mapping[str, str] | None = None,
        on_output: Callable[[bytes], None] | None = None,
        on_stdout: Callable[[bytes], None] | None = None,
    ) -> None:
        self.family = family
        self.log = CappedLog(log_path)
        self.stdout = CappedLog()
        self.wall_s = 0.0
        self._on_stdout, self._on_stderr = on_stdout or on_output, on_output
        self._exited = threading.Event()
        self._stopped = threading.Event()
        self._started = time.perf_counter()
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**inherited_variables(), **(variables or {})},
            start_new_session=True,
        )
        family.leader = self._child.pid
        self._pump = threading.Thread(target=self._drain, daemon=True)
        self._pump.start()
        threading.Thread(target=self._time_exit, daemon=True).start()

    @property
    def exit_code(self) -> int | None:
        return self._child.returncode

    def elapsed_s(self) -> float:
        return self.wall_s if self._exited.is_set() else time.perf_counter() - self._started

    def wait(self, seconds: float) -> bool:
        return self._exited.wait(seconds)

    def stop(self) -> bool:
        """Ends whatever still runs, also after a clean exit. Returns False if something would not die."""
        try:
            return self.family.end(inside=not self._exited.is_set() or self.exit_code != 0)
        finally:
            self._exited.wait(1)
            self._stopped.set()
            self._pump.join()
            self.log.close()

    def _time_exit(self) -> None:
        self._child.wait()
        self.wall_s = time.perf_counter() - self._started
        self._exited.set()

    def _drain(self) -> None:
        out, err = self._child.stdout, self._child.stderr
        assert out and err
        with out, err, selectors.DefaultSelector() as selector:
            selector.register(out, selectors.EVENT_READ)
            selector.register(err, selectors.EVENT_READ)
            last_rounds = 20  # a process that escaped could hold the pipes open for ever
            while selector.get_map() and last_rounds:
                last_rounds -= self._stopped.is_set()
                for key, _ in selector.select(0.02):
                    if not (chunk := os.read(key.fd, 2**16)):
                        selector.unregister(key.fileobj)
                    self.log.write(chunk)
                    if key.fileobj is out:
                        self.stdout.write(chunk)
                    show = self._on_stdout if key.fileobj is out else self._on_stderr
                    if show and chunk:
                        with suppress(OSError):  # its reader has gone, as after `| head`; the job goes on
                            show(chunk)
