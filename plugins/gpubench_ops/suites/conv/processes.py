"""Runs the configurations in a few long-lived processes, side by side."""

import json
import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from gpubench_ops.errors import BadEnvironment
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.records import Status
from gpubench_ops.runner.bench import Bench
from gpubench_ops.suites.conv.records import ConvCollection, ConvConfig
from gpubench_ops.suites.conv.workload_output import MARK, ShapeCollector

log = logging.getLogger(__name__)

WORKLOAD = Path(__file__).parent / "workloads" / "conv_shapes.py"
_POLL_S = 0.05
_PROGRESS_S = 15
_IMPORT_LIMIT_S = 600  # generous, and not measured: it only ends a process that hangs
_MOST_DEATHS = 3  # of one job's processes; a GPU that is gone would otherwise cost one per configuration


def run_models(
    bench: Bench, python: str, configs: Sequence[ConvConfig], gpus: Sequence[GpuDevice], jobs: int
) -> ConvCollection:
    """Traces, or with `gpus` captures MIOpen's log. Configurations and GPUs are dealt to the jobs in turn."""
    collector = ShapeCollector(configs, "miopen" if gpus else "trace")
    # A container need not see this installation, but it does see the scratch folder.
    shutil.copy(WORKLOAD, bench.scratch)
    jobs = min(jobs, len(configs))
    workers = [
        _Worker(
            bench, python, collector, list(configs[number::jobs]), gpus[number % len(gpus)] if gpus else None
        )
        for number in range(jobs)
    ]
    with ExitStack() as running:
        for worker in workers:
            running.callback(worker.stop)
            worker.start()
        announce_at = time.monotonic() + _PROGRESS_S
        while [worker for worker in workers if worker.poll()]:
            time.sleep(_POLL_S)
            if time.monotonic() > announce_at:
                log.info(
                    "  %d of %d configurations", sum(worker.finished for worker in workers), len(configs)
                )
                announce_at += _PROGRESS_S
    return collector.collection()


@dataclass
class _Worker:
    """Runs a share of the configurations. After a crash or a hang, a new process goes on with the next one."""

    bench: Bench
    python: str
    collector: ShapeCollector
    waiting: list[ConvConfig]
    gpu: GpuDevice | None
    finished: int = 0
    _deaths: int = 0
    _process: ExitStack = field(default_factory=ExitStack)

    def start(self) -> None:
        bench = self.bench
        self._run = len(bench.runs)
        self._report, listing = bench.scratch / f"{self._run}.report", bench.scratch / f"{self._run}.json"
        entries = [
            dict(config, folder=config.folder and bench.inside(config.folder)) for config in self.waiting
        ]
        listing.write_text(json.dumps(entries))
        self._report.touch()
        self._new_lines = self._process.enter_context(self._report.open("rb"))
        self._give_up_at = time.monotonic() + _IMPORT_LIMIT_S
        variables: Mapping[str, str] = {}
        device, label = "meta", "trace"
        if self.gpu:
            variables = {"MIOPEN_ENABLE_LOGGING_CMD": "1", **self.gpu.selecting_variables()}
            device, label = "cuda", f"MIOpen on {self.gpu.identity.address}"
        script = bench.scratch / WORKLOAD.name
        argv: list[str | Path] = [self.python, script, listing, self._report, device]
        self._server = self._process.enter_context(bench.serve(argv, label=label, variables=variables))

    def stop(self) -> None:
        self._process.close()

    def poll(self) -> bool:
        """Checks on the process, and replaces it if it died or hung. Returns whether any work is left."""
        if not self.waiting:
            return False
        alive, news = self._server.alive(), self._new_lines.read()
        if MARK.encode() in news:
            self.finished += news.count(f'{MARK}{{"end"'.encode())
            self._give_up_at = time.monotonic() + self.bench.job.timeout_s
        if alive and time.monotonic() < self._give_up_at:
            return True
        self.stop()
        self._read_report(hung=alive)
        if self.waiting:
            self.start()
        return bool(self.waiting)

    def _read_report(self, *, hung: bool) -> None:
        """Takes in what a process reported, and works out which configurations still wait."""
        runs = self.bench.runs
        if hung:
            detail = f"no progress for {self.bench.job.timeout_s:.4g} s"
            runs[self._run] = runs[self._run].replace(status=Status.TIMEOUT, detail=detail)
        ending = runs[self._run].detail or "the process ended early"
        with self._report.open(encoding="utf-8", errors="replace") as lines:
            self.collector.read(lines, ending)
        before, self.waiting = self.waiting, self.collector.pending(self.waiting)
        if self.waiting == before:
            cause = self._server.text().strip().rpartition("\n")[2] or ending
            hint = (
                "; install gpubench-ops with its `torch` extra" if "No module named 'torch" in cause else ""
            )
            raise BadEnvironment(f"{self.python} cannot run the models: {cause}{hint}")
        self._deaths += 1
        if self._deaths >= _MOST_DEATHS:
            for config in self.waiting:
                self.collector.fail(config.name, f"not run, as {self._deaths} processes had died before it")
            self.waiting = []
