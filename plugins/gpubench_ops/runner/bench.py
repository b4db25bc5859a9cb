"""What a suite measures with: it starts processes, and collects their logs and the numbers."""

import dataclasses
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import JsonValue

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.family import status_mib
from gpubench_ops.host.process import Process
from gpubench_ops.host.sampler import Sampler
from gpubench_ops.host.secrets import hide_in_command
from gpubench_ops.host.supervisor import STUCK, Command, Finished, Judge, Running, Supervisor, cancelled
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.llama.logs.failures import classify_any_program
from gpubench_ops.records import (
    NO_GPU,
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    Environment,
    Fingerprint,
    Job,
    Measurement,
    Metric,
    Point,
    Run,
    Status,
)
from gpubench_ops.records.facts import Facts
from gpubench_ops.records.metric import GPU_VRAM_MIB

_LAST_OUTPUT_S = 0.1
_MANAGED = "GGML_CUDA_ENABLE_UNIFIED_MEMORY"  # with any value, even 0


def memory_metric(environment: Environment) -> Metric:
    """Returns the metric of a process's peak: VRAM, or host memory in an environment with no GPU."""
    return PEAK_RAM_MIB if environment.backend == NO_GPU else PEAK_VRAM_MIB


class Bench:
    """One job's means of running processes, and all that it has recorded so far."""

    llama: LlamaInstall  # set for a suite that needs llama.cpp
    project_folder: Path | None = None  # the built tree of a workload that has a `source`
    is_cold = False  # its first process may compile shaders, and must give no watched value

    def __init__(self, job: Job, supervisor: Supervisor, folder: Path, scratch: Path) -> None:
        self.job = job
        self.supervisor = supervisor
        self.folder = folder  # kept with the result
        self.scratch = scratch  # deleted after the job
        self.mounts: list[Path] = [scratch, *([job.model.path] if job.model.path else [])]
        self.runs: list[Run] = []
        self.measurements: list[Measurement] = []
        self.facts: dict[str, JsonValue] = {}
        self.fingerprint = Fingerprint()

    def inside(self, path: Path) -> str:
        """Returns a host path as the environment sees it, and mounts it. A Path in an argv needs no such call."""
        if path not in self.mounts and not path.is_relative_to(self.scratch):
            self.mounts.append(path)
        return self.supervisor.launcher.inside(path)

    def add_to_fingerprint(self, **fields: str | None) -> None:
        known = {name: value for name, value in fields.items() if value is not None}
        self.fingerprint = Fingerprint.from_flat({**self.fingerprint.flat(), **known})

    def note(self, facts: Facts) -> None:
        """Keeps the fields that were given with the result. Facts noted earlier stay."""
        self.facts |= facts.model_dump(mode="json", include=facts.model_fields_set)

    def record(self, measurement: Measurement) -> None:
        """Keeps a measurement, marked `throttled` if any of its runs was."""
        if any(self.runs[index].telemetry.throttled for index in measurement.runs):
            measurement = measurement.replace(marks=(*measurement.marks, "throttled"))
        self.measurements.append(measurement)

    def memory(self, point: Point, runs: Sequence[int]) -> Measurement:
        """Returns the measurement of these processes' peaks, for a point of `memory_metric`."""
        if point.metric == PEAK_VRAM_MIB.name and self._uses_managed_memory():
            return point.unknown(f"with {_MANAGED} the driver does not count llama.cpp's memory", runs=runs)
        sampled = [self.runs[index].telemetry for index in runs]
        peaks = [[peak] for telemetry in sampled if (peak := getattr(telemetry, point.metric)) is not None]
        if peaks:
            return point.measured(peaks, runs=runs)
        return point.unknown(sampled[-1].unknown.get(point.metric, "not sampled"), runs=runs)

    def _uses_managed_memory(self) -> bool:
        variables = f"{self.fingerprint.variables} {self.fingerprint.extra.get('llama_settings')}"
        return (
            hasattr(self, "llama")
            and self.job.environment.backend in ("cuda", "hip")
            and _MANAGED in variables
        )

    def memory_by_gpu(self) -> list[Measurement]:
        """Returns each GPU's own peak for every peak of VRAM that was recorded, where the job has several."""
        found = []
        for total in (one for one in self.measurements if one.metric == PEAK_VRAM_MIB.name and one.value):
            each = [peaks for index in total.runs if (peaks := self.runs[index].telemetry.vram_by_gpu_mib)]
            for gpu, peaks in zip(self.job.gpu.members, zip(*each, strict=True), strict=False):
                point, samples = (
                    GPU_VRAM_MIB.at(total.test, **total.params, gpu=gpu.name),
                    [[p] for p in peaks if p],
                )
                found += [point.measured(samples, runs=total.runs)] if samples else []
        return found

    def run(
        self,
        argv: Sequence[str | Path],
        *,
        label: str,
        variables: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stop_after_s: float | None = None,
        classifier: Judge = classify_any_program,
        sampled: bool = True,
    ) -> Finished:
        """Runs a process to its end, and keeps its log and telemetry.

        Raises JobFailed only if the whole job must end: it was cancelled, or the host is wanted back.
        """
        index = self._reserve(label)
        command = dataclasses.replace(
            self._command(index, argv, variables),
            cwd=cwd,
            timeout_s=self.job.timeout_s,
            stop_after_s=stop_after_s,
            judge=classifier,
            sampled=sampled,
        )
        finished = dataclasses.replace(self.supervisor.run(command), index=index)
        self.runs[index] = finished.run
        finished.raise_if_interrupted()
        return finished

    def not_run(self, label: str, status: Status, reason: str) -> Finished:
        """Puts on record a process that is not started, since it is sure to fail."""
        self.runs.append(Run(label=label, status=status, detail=reason))
        return Finished(self.runs[-1], "", "", len(self.runs) - 1)

    def set_status(self, finished: Finished, status: Status, detail: str | None) -> Finished:
        """Corrects a run's status, when its output shows more than its exit did."""
        self.runs[finished.index] = self.runs[finished.index].replace(status=status, detail=detail)
        return dataclasses.replace(finished, run=self.runs[finished.index])

    def check_in(self) -> None:
        """Raises JobFailed if the job must end. A suite that waits by itself calls this often."""
        if cancelled.is_set():
            raise JobFailed(Status.CANCELLED, "stopped from outside")
        self.supervisor.check_in()

    @contextmanager
    def serve(
        self,
        argv: Sequence[str | Path],
        *,
        label: str,
        variables: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        sampled: bool = False,
    ) -> Iterator["Server"]:
        """Keeps a process running for the block. The suite times it, and calls `check_in` while it waits."""
        index, running = self._reserve(label), None
        command = dataclasses.replace(self._command(index, argv, variables), cwd=cwd, sampled=sampled)
        try:
            with self.supervisor.running(command) as running:
                yield Server(self, running.process, index, running.sampler)
        finally:
            if running:
                self._note_served(index, argv, running)

    def _note_served(self, index: int, argv: Sequence[str | Path], running: Running) -> None:
        status, detail, process = self.runs[index].status, self.runs[index].detail, running.process
        if running.is_stuck:
            status, detail = Status.DEVICE_LOST, STUCK
        elif status is Status.CANCELLED:  # the suite has set none
            status, detail = Status.OK, None
            if running.had_exited:
                status, detail = classify_any_program(process.log.text(), process.exit_code)
        self.runs[index] = self.runs[index].replace(
            status=status,
            detail=detail,
            wall_s=running.wall_s,
            command=tuple(hide_in_command([*map(str, argv)])),
            telemetry=running.telemetry,
        )

    def _reserve(self, label: str) -> int:
        """Puts a run on record before it starts, so that its log is kept even after an exception."""
        self.check_in()
        log_name = f"{len(self.runs):03}-{re.sub(r'[^A-Za-z0-9.]+', '-', label)[:80]}.log"
        self.runs.append(Run(label=label, status=Status.CANCELLED, log=log_name))
        return len(self.runs) - 1

    def _command(
        self, index: int, argv: Sequence[str | Path], variables: Mapping[str, str] | None
    ) -> Command:
        run = self.runs[index]
        log_path = self.folder / str(run.log)
        return Command(argv, run.label, variables=variables or {}, mounts=self.mounts, log_path=log_path)


@dataclasses.dataclass
class Window:
    """A stretch of a server's life, kept as a run. Set its last three fields inside the block."""

    index: int
    run: Run
    status: Status = Status.OK
    detail: str | None = None
    peak_ram_mib: float | None = None  # the sampler's figure would be the server's own


class Server:
    def __init__(self, bench: Bench, process: Process, index: int, sampler: Sampler | None) -> None:
        self._bench, self._process, self._index, self._sampler = bench, process, index, sampler
        self._log = bench.runs[index].log

    def alive(self) -> bool:
        self._bench.check_in()
        return not self._process.wait(0)

    def wait(self, seconds: float) -> None:
        """Gives it time to exit, and for its last output to be read."""
        if self._process.wait(seconds):
            time.sleep(_LAST_OUTPUT_S)

    @property
    def exit_code(self) -> int | None:
        return self._process.exit_code

    def text(self) -> str:
        return self._process.log.text()

    def so_far(self) -> Finished:
        return Finished(self._bench.runs[self._index], self.text(), self._process.stdout.text(), self._index)

    def set_status(self, status: Status, detail: str) -> None:
        self._bench.set_status(self.so_far(), status, detail)

    def spent_j(self) -> float | None:
        """Returns the GPU's energy since the server started, if it is sampled."""
        return self._sampler.spent_j() if self._sampler else None

    def vram_mib(self) -> float | None:
        """Returns the GPU memory that it holds now, if it is sampled."""
        return self._sampler.latest_vram_mib if self._sampler else None

    def ram_mib(self) -> float | None:
        """Returns the host memory that it holds now."""
        return max(
            filter(None, (status_mib(pid, "VmRSS") for pid in self._process.family.workers())), default=None
        )

    @contextmanager
    def window(self, label: str) -> Iterator[Window]:
        """Samples all of the server's processes during the block."""
        runs = self._bench.runs
        runs.append(Run(label=label, status=Status.CANCELLED, log=self._log))
        window = Window(len(runs) - 1, runs[-1])
        sampler = Sampler(self._bench.supervisor.gpu, self._process.family)
        started = time.perf_counter()
        sampler.start()
        try:
            yield window
        finally:
            wall_s = time.perf_counter() - started
            telemetry = sampler.finish()
        unknown = dict(telemetry.unknown)
        if window.peak_ram_mib is None:
            unknown["peak_ram_mib"] = "the process did not report it"
        telemetry = telemetry.replace(peak_ram_mib=window.peak_ram_mib, unknown=unknown)
        window.run = runs[window.index] = window.run.replace(
            status=window.status, detail=window.detail, wall_s=wall_s, telemetry=telemetry
        )
