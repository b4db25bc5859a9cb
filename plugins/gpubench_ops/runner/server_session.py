"""One life of llama-server: it is started, waited for, sent requests under a deadline, and always ended."""

import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.endpoint import endpoint_in
from gpubench_ops.host.supervisor import Supervisor
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.options import Options
from gpubench_ops.llama.settings import Settings
from gpubench_ops.records import Scalar, Status, new_id
from gpubench_ops.runner.bench import Bench, Server
from gpubench_ops.runner.llama_runs import LlamaRuns
from gpubench_ops.runner.server_client import BadAnswer, Client, Unreachable

T = TypeVar("T")

NO_SAVING = {"cache_ram": 0, "ctx_checkpoints": 0}  # of earlier prompts' state, in host memory

_CHECK_IN_S = 0.5
_POLL_S = 0.05
_LISTENING = re.compile(r"\blistening on \w+://")  # its last line before it serves
_EXIT_WAIT_S = 10  # after it drops a connection, for its last words; a debugger may be writing a backtrace


class Session:
    def __init__(self, server: Server, client: Client, timeout_s: float) -> None:
        self.server, self.client = server, client
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s

    def ask(self, requests: Sequence[Callable[[], T]], at_once: int = 1) -> list[T]:
        """Makes the requests, a new one as soon as one ends. Raises JobFailed if the server fails any."""
        pool = ThreadPoolExecutor(at_once)
        futures = [pool.submit(request) for request in requests]
        try:
            while True:
                done, left = wait(futures, _CHECK_IN_S, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if not left:
                    return [future.result() for future in futures]
                self._check_running("answering")
        except BadAnswer as error:
            self._fail(error)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # ending the server frees the threads that wait

    def wait_until_ready(self, alias: str, supervisor: Supervisor) -> None:
        """Only a server that has not begun to listen, or that says so itself, is still loading."""
        was_let_in = False
        while True:
            listens = _LISTENING.search(self.server.text())
            if (state := self.ask([lambda: self._state(alias)])[0]) is True:
                return
            cause = state.__cause__ if state else None
            if isinstance(cause, PermissionError) and not was_let_in:
                self.client.endpoint.let_us_in(supervisor)
                was_let_in = True
            elif cause and (listens or not isinstance(cause, FileNotFoundError | ConnectionRefusedError)):
                self.server.wait(_EXIT_WAIT_S)
                self._check_running("loading")
                self._end(Status.ENVIRONMENT_ERROR, f"llama-server runs, but cannot be reached: {cause}")
            self._check_running("loading")
            time.sleep(_POLL_S)

    def _state(self, alias: str) -> bool | Unreachable:
        try:
            return self.client.is_ready(alias)
        except Unreachable as error:
            return error

    def _check_running(self, doing: str) -> None:
        if not self.server.alive():
            self._end(Status.CRASHED, f"llama-server exited while {doing}")
        if time.monotonic() > self._deadline:
            self._end(Status.TIMEOUT, f"llama-server was still {doing} after {self._timeout_s:.4g} s")

    def _fail(self, error: BadAnswer) -> NoReturn:
        is_gone = isinstance(error, Unreachable)
        self.server.wait(_EXIT_WAIT_S if is_gone else _POLL_S)
        self._end(Status.CRASHED if is_gone else Status.NO_RESULT, f"llama-server: {error}")

    def _end(self, status: Status, reason: str) -> NoReturn:
        """What the server logged, or how it exited, says more than what its client saw."""
        logged, detail = classify(self.server.text(), self.server.exit_code)
        is_cause = self.server.exit_code or logged in (Status.DEVICE_LOST, Status.OUT_OF_MEMORY)
        if is_cause and logged is not Status.OK:
            status, reason = logged, f"{reason}: {detail}"
        self.server.set_status(status, reason)
        raise JobFailed(status, reason)


def where_listed(bench: Bench, params: Settings) -> dict[str, Scalar]:
    """Returns those that this build's server has."""
    options = Options(bench.llama.help(bench.llama.program("llama-server")))
    return {name: value for name, value in params.items() if options.knows(name)}


@contextmanager
def launched(
    bench: Bench, llama: LlamaRuns, params: Settings, requests: Sequence[int], label: str, *, sampled: bool
) -> Iterator[Callable[[], Session]]:
    """Yields a function that waits until the server has loaded, so that another can load meanwhile."""
    endpoint = endpoint_in(bench.supervisor, Path(tempfile.mkdtemp(dir=bench.scratch)))
    # llama-server takes any of its keys, so ours works beside one from a variable or a config.ini.
    alias, key = f"gpubench-{new_id()}", secrets.token_hex(16)
    listening = ["--host", endpoint.host, *(["--port", str(endpoint.port)] if endpoint.port else [])]
    argv, params = llama.server_command(params, [*listening, "--alias", alias, "--api-key", key], requests)
    with bench.serve(endpoint.command(argv), label=label, sampled=sampled) as server:

        def loaded() -> Session:
            session = Session(server, Client(endpoint, key), bench.job.timeout_s)
            session.wait_until_ready(alias, bench.supervisor)
            llama.check_server(server.so_far(), params)
            return session

        yield loaded
