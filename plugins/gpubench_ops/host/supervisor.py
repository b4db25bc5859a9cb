"""Runs commands in one place, under the locks, with a timeout and telemetry."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gpubench_ops.errors import BadEnvironment, JobFailed
from gpubench_ops.host import locks, shader_caches
from gpubench_ops.host.detached import DetachedProcess
from gpubench_ops.host.family import Family, all_pids
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.host.launchers import Launcher, launcher_for
from gpubench_ops.host.limit_tag import tagging
from gpubench_ops.host.privacy.mask import mask_of_place
from gpubench_ops.host.process import Process
from gpubench_ops.host.sampler import Sampler
from gpubench_ops.records import Place, Run, Status, Telemetry, new_id

log = logging.getLogger(__name__)

Judge = Callable[[str, int | None], tuple[Status, str | None]]

STUCK = "a process survived SIGKILL, so it is stuck in the kernel"
_HEARTBEAT_S = 30
_CHECK_IN_S = 1.0
_ASK_TIMEOUT_S = 120
_RENDER_NODES = 'for node in /dev/dri/renderD*; do (: <"$node") 2>/dev/null && echo "${node##*/}"; done; true'
_LIBRARIES_FIRST = ("sh", "-c", 'export LD_LIBRARY_PATH="$1:$LD_LIBRARY_PATH"; shift; exec "$@"', "sh")

# Set from a signal handler or by Airflow's on_kill; every wait in this process then gives up.
cancelled = threading.Event()


def by_exit_code(text: str, exit_code: int | None) -> tuple[Status, str | None]:
    if exit_code == 0:
        return Status.OK, None
    last_line = text.strip().rpartition("\n")[2][-300:]
    status = Status.ENVIRONMENT_ERROR if exit_code in (126, 127) else Status.CRASHED
    return status, f"exit code {exit_code}" + (f": {last_line}" if last_line else "")


@dataclass(frozen=True)
class Command:
    """A Path in `argv` is a host path: it is renamed or mounted for a container."""

    argv: Sequence[str | Path]
    label: str
    timeout_s: float | None = None
    stop_after_s: float | None = None  # stopping it then is a success
    variables: Mapping[str, str] = field(default_factory=dict)
    cwd: Path | None = None
    mounts: Sequence[Path] = ()
    log_path: Path | None = None
    judge: Judge = by_exit_code
    on_output: Callable[[bytes], None] | None = None
    sampled: bool = True
    on_stdout: Callable[[bytes], None] | None = None  # takes that stream from `on_output`


@dataclass(frozen=True)
class Finished:
    run: Run
    text: str  # both streams
    stdout: str
    index: int = -1  # its position in Result.runs

    @property
    def ok(self) -> bool:
        return self.run.status is Status.OK

    @property
    def reason(self) -> str:
        return self.run.detail or self.run.status.value

    def raise_if_interrupted(self) -> None:
        """Being stopped from outside says nothing about the command, and ends the whole job."""
        if self.run.status in (Status.CANCELLED, Status.DEFERRED):
            raise JobFailed(self.run.status, self.reason)


@dataclass
class Running:
    """A started command. Its last four fields are known once it has been stopped."""

    process: Process
    sampler: Sampler | None
    had_exited: bool = False
    is_stuck: bool = False
    wall_s: float = 0.0
    telemetry: Telemetry = field(default_factory=Telemetry)

    def stop(self) -> None:
        self.had_exited, self.wall_s = self.process.wait(0), self.process.elapsed_s()
        try:
            self.is_stuck = not self.process.stop()
        finally:
            if self.sampler:
                self.telemetry = self.sampler.finish()


class Supervisor:
    def __init__(
        self,
        launcher: Launcher,
        gpu: GpuDevice | None,
        marker: str,
        check_in: Callable[[], None] = lambda: None,
    ) -> None:
        self.check_in = check_in
        self.launcher = launcher
        self.mask = mask_of_place(launcher.place)
        self.gpu = gpu
        self._marker = marker
        self._numbers = itertools.count()
        self._selecting: dict[str, str] | None = None
        self.libraries: str | None = None  # a folder in the place, searched before its LD_LIBRARY_PATH

    def _selecting_variables(self) -> dict[str, str]:
        if self._selecting is None:
            self._selecting = self.gpu.selecting_variables() if self.gpu else {}
            # That variable is an index, among the GPUs that it can open.
            if self.gpu and "ROCR_VISIBLE_DEVICES" in self._selecting:
                self.gpu.restrict_to(self.ask(["sh", "-c", _RENDER_NODES], "render nodes").stdout.split())
                self._selecting = self.gpu.selecting_variables()
        return self._selecting

    def _start(self, command: Command, family: Family) -> Process:
        sharing = shader_caches.ONE_FOR_ALL_PROGRAMS if self.gpu else {}
        ours = {**sharing, **self._selecting_variables()}
        words = self.launcher.command(
            [*_LIBRARIES_FIRST, self.libraries, *command.argv] if self.libraries else command.argv,
            marker=family.marker,
            variables={**ours, **self.launcher.place.variables, **command.variables},
            cwd=command.cwd,
            mounts=command.mounts,
        )
        try:
            return Process(
                words,
                family,
                log_path=command.log_path,
                on_output=command.on_output,
                on_stdout=command.on_stdout,
            )
        except OSError as error:
            raise BadEnvironment(f"{error.filename or words[0]}: {error.strerror}") from error

    @contextmanager
    def running(self, command: Command) -> Iterator[Running]:
        """Starts a command, and stops all that is left of it after the block."""
        marker = f"{self._marker}_{next(self._numbers)}_"
        family = Family(marker, self.launcher, older=frozenset(all_pids()))
        sampler = Sampler(self.gpu, family) if command.sampled else None
        with family:
            running = Running(self._start(command, family), sampler)
            try:
                if sampler:
                    sampler.start()
                yield running
            finally:  # also for Airflow's timeout, which is no Exception
                running.stop()

    def run(self, command: Command) -> Finished:
        with self.running(command) as running:
            process = running.process
            interruption = _wait(process, command, self.check_in)
        text = process.log.text()
        if interruption is None:
            status, detail = command.judge(text, process.exit_code)
        else:
            # What a process printed before it hung says more than "timeout".
            status, detail = command.judge(text, 0)
            if status not in (Status.DEVICE_LOST, Status.OUT_OF_MEMORY) or cancelled.is_set():
                status, detail = interruption
        if running.is_stuck:
            status, detail = Status.DEVICE_LOST, STUCK
        run = Run(
            label=command.label,
            command=tuple(map(str, command.argv)),
            status=status,
            detail=detail and self.mask(detail),
            exit_code=process.exit_code,
            wall_s=running.wall_s,
            log=command.log_path.name if command.log_path else None,
            telemetry=running.telemetry,
        )
        return Finished(run, text, process.stdout.text())

    def ask(self, argv: Sequence[str | Path], label: str) -> Finished:
        """Runs a short command that is not measured."""
        return self.run(Command(argv, label, _ASK_TIMEOUT_S, sampled=False))

    def script_output(self, script: str, *arguments: str | Path, label: str) -> str:
        """Returns what a shell script prints. The script must fail only if the place does not start."""
        asked = self.ask(["sh", "-c", script, "sh", *arguments], label)
        asked.raise_if_interrupted()
        if not asked.ok:
            raise BadEnvironment(f"the environment does not start: {asked.reason}")
        return asked.stdout

    def run_leaving_daemons(self, command: Command) -> Finished:
        """For a user's own host command, which may start a server. Only a timeout ends what it started."""
        assert command.log_path
        # Without the holder's marker, or the next holder would take the server for a leftover.
        family = Family(f"GPUBENCH_RUN_{new_id()}_0_", Launcher(Place()), older=frozenset(all_pids()))
        words = [*tagging(family.marker), "env", *map(str, command.argv)]
        with family:
            process = DetachedProcess(words, family, command.log_path)
            try:
                interruption = _wait(process, command, self.check_in)
                wall_s = process.elapsed_s()
            finally:
                process.stop_if_running()
        text = process.text()
        status, detail = interruption or command.judge(text, process.exit_code)
        run = Run(
            label=command.label,
            status=status,
            detail=detail,
            exit_code=process.exit_code,
            wall_s=wall_s,
            log=command.log_path.name,
        )
        return Finished(run, text, text)


def _wait(
    process: Process | DetachedProcess, command: Command, check_in: Callable[[], None]
) -> tuple[Status, str | None] | None:
    """None if the process ended by itself."""
    next_heartbeat, next_check_in = _HEARTBEAT_S, _CHECK_IN_S
    while not process.wait(0.02):
        elapsed = process.elapsed_s()
        if cancelled.is_set():
            return Status.CANCELLED, "stopped from outside"
        if command.stop_after_s is not None and elapsed >= command.stop_after_s:
            return Status.OK, None
        if command.timeout_s is not None and elapsed >= command.timeout_s:
            return Status.TIMEOUT, f"still running after {command.timeout_s:.4g} s"
        if elapsed >= next_check_in:
            next_check_in = elapsed + _CHECK_IN_S
            try:
                check_in()
            except JobFailed as ending:
                return ending.status, ending.reason
        if elapsed >= next_heartbeat and not command.on_output:
            log.info("  %s: running for %.0f s", command.label, elapsed)
            next_heartbeat *= 2
    return None


@contextmanager
def supervise(
    place: Place,
    gpu: GpuDevice | None,
    *,
    whole_host: bool,
    more_gpus: Sequence[GpuDevice] = (),
    check_in: Callable[[], None] = lambda: None,
) -> Iterator[Supervisor]:
    """Waits for the locks, and holds them for the block. `check_in` may raise JobFailed to end any wait."""
    announce_at = time.monotonic() + 1

    def wait_on() -> None:
        nonlocal announce_at
        if cancelled.is_set():
            raise JobFailed(Status.CANCELLED, "stopped while it waited for another job")
        if time.monotonic() > announce_at:
            log.info("Waiting for another gpubench job on this host")
            announce_at += 10 * _HEARTBEAT_S
        check_in()

    devices = [one.identity.address for device in (gpu, *more_gpus) if device for one in device.members]
    with locks.hold(devices, whole_host=whole_host, place=place, waiting=wait_on) as marker:
        yield Supervisor(launcher_for(place), gpu, marker, check_in)
