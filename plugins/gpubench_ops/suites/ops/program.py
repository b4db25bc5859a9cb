"""Runs test-backend-ops on the job's device."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.supervisor import Finished
from gpubench_ops.llama.backends import device_prefix
from gpubench_ops.llama.install import BACKEND_OPS
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.placement import find_placement
from gpubench_ops.records import Status
from gpubench_ops.runner.bench import Bench
from gpubench_ops.suites.ops.rows import OpRow, parse_rows

Mode = Literal["perf", "test", "support"]
Arguments = Sequence[str | Path]
# After these it goes on with the next case, and prints no row for this one.
_GAVE_UP = {
    Status.OUT_OF_MEMORY: re.compile(r"failed to allocate (?:weight )?tensors"),
    Status.CRASHED: re.compile(r"ggml_backend_graph_compute failed.*"),
}


class Missing(NamedTuple):
    """Why a case has no row. With the status `ok`, the build has no such case."""

    status: Status
    reason: str


class Outcome(NamedTuple):
    row: OpRow | Missing
    run: int


def _classify(text: str, exit_code: int | None) -> tuple[Status, str | None]:
    """A failed check makes it exit with 1."""
    status, detail = classify(text, 0 if exit_code == 1 and parse_rows(text) else exit_code)
    if status is Status.OK or exit_code == 1:
        for cause, pattern in _GAVE_UP.items():
            if found := pattern.search(text):
                return cause, found[0]
    return status, detail


class BackendOps:
    def __init__(self, bench: Bench) -> None:
        self._bench, backend = bench, bench.job.environment.backend
        self._path = bench.llama.program(BACKEND_OPS).path
        first = (bench.llama.device() or f"{device_prefix(backend)}0").split(",")[0]
        self.device = "CPU" if backend == "cpu" else first

    def operation_names(self) -> list[str]:
        done = self._bench.run([self._path, "--list-ops"], label="list the operations", sampled=False)
        if not done.ok:
            raise JobFailed(done.run.status, done.reason)
        return re.findall(r"^ +(\w+)\s*$", done.stdout, re.MULTILINE)

    def run(self, mode: Mode, arguments: Arguments, label: str) -> tuple[Finished, list[OpRow]]:
        """Raises JobFailed if the device is not the job's. Asked for one that is absent, it exits with 0."""
        bench, gpu = self._bench, self._bench.supervisor.gpu
        argv = [self._path, mode, "-b", self.device, "--output", "sql", *arguments]
        done = bench.run(argv, label=label, classifier=_classify, sampled=mode == "perf")
        gpus = [member.identity for member in gpu.members][:1] if gpu and len(gpu.members) == 1 else []
        placement = find_placement(
            done.text, bench.job.environment, gpus=gpus, device=self.device, settings={}
        )
        bench.runs[done.index] = done.run.replace(backend=placement.backend)
        if placement.status is not Status.OK:
            bench.set_status(done, placement.status, placement.reason)
            raise JobFailed(placement.status, str(placement.reason))
        if banner := placement.banner:
            bench.add_to_fingerprint(
                capabilities=placement.capabilities, gpu_name=bench.fingerprint.gpu_name or banner.name
            )
        return done, parse_rows(done.stdout)

    def each(
        self, mode: Mode, names: Sequence[str], select: Callable[[Sequence[str]], Arguments], label: str
    ) -> dict[str, Outcome]:
        """Runs these cases. If the process fails, they are halved until the cases at fault are alone."""
        if not names:
            return {}
        done, rows = self.run(mode, select(names), label)
        found = {row.name: Outcome(row, done.index) for row in rows if row.name in names}
        left = [name for name in names if name not in found]
        if len(names) > 1 and done.run.status in (Status.CRASHED, Status.OUT_OF_MEMORY):
            for half in (left[: len(left) // 2], left[len(left) // 2 :]):
                found |= self.each(mode, half, select, label)
            return found
        missing = Missing(done.run.status, "this build has no such case" if done.ok else done.reason)
        return found | dict.fromkeys(left, Outcome(missing, done.index))
