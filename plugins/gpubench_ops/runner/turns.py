"""One pair in turns: both sides stay loaded, and answer short requests alternately.

Whatever slows the machine for longer than a request slows both alike. A loaded process also has a speed of its own for
its whole life, so all its turns together make one pair, and the next pair starts both sides afresh.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpubench_ops.analysis.spending import typical_of_turns, wants_more_turns
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.llama.settings import is_default
from gpubench_ops.records import NO_GPU, Job, Point, Result
from gpubench_ops.records.change import in_turns
from gpubench_ops.runner.attempt import attempt
from gpubench_ops.runner.measuring import prepared
from gpubench_ops.runner.registry import all_suites, metric_of

HostRules = tuple[Callable[[GpuDevice | None], None], Callable[[], None]]  # as `prepared` takes them

_ON_THE_CPU = ("n_gpu_layers", "n_cpu_moe", "tensor_buft_overrides", "no_kv_offload", "devices")
_SPINNING_S = 0.25  # llama.cpp has OpenMP's threads spin for 0.2 s after their work


def keeps_the_cpu_busy(job: Job) -> bool:
    """Tells whether a part of the model may run on the CPU, so that the number of threads matters."""
    offloading = (name for name in _ON_THE_CPU if name in job.flags)
    return job.environment.backend == NO_GPU or not all(is_default(n, job.flags[n]) for n in offloading)


class _SideEnded(Exception):
    """Its result says why."""


class _Side:
    """One side's attempt, held open between its steps."""

    def __init__(self, job: Job, results: Path) -> None:
        self._job, self._open = job, ExitStack()
        self._suite = all_suites()[job.suite]
        self.attempt = self._open.enter_context(
            attempt(job.replace(points=map(in_turns, job.points)), results)
        )
        self._pause_s = _SPINNING_S * (keeps_the_cpu_busy(job) and job.points[0].params.get("n_threads") != 1)
        self.samples: dict[Point, list[float]] = defaultdict(list)

    @contextmanager
    def _step(self) -> Iterator[None]:
        """What goes wrong in a step ends this side's attempt, and is never laid to the other."""
        try:
            yield
        except BaseException as error:
            if self.end(error):
                raise _SideEnded from None
            raise

    def end(self, error: BaseException | None = None) -> bool | None:
        return self._open.__exit__(type(error) if error else None, error, None)

    def prepare(self, rules: HostRules) -> None:
        with self._step():
            self._bench = self._open.enter_context(prepared(self._job, self.attempt, *rules))

    def launch(self) -> None:
        with self._step():
            settings = self._suite.settings_type.model_validate(self._job.settings)
            self._loaded = self._open.enter_context(self._suite.resident(self._job, settings, self._bench))

    def wait(self) -> None:
        with self._step():
            self._turn = self._loaded()

    def take_turn(self, point: Point) -> Mapping[Point, float]:
        time.sleep(self._pause_s)
        with self._step():
            self._bench.check_in()
            return self._turn(point)

    def record(self, point: Point, value: float) -> None:
        whole = in_turns(point).measured([self.samples[point]], runs=[0])
        self._bench.record(whole.replace(value=value))

    def give_up(self) -> None:
        for point in self._job.points if self.attempt.bench else ():
            self._bench.record(in_turns(point).unknown("the other side's turns ended"))


def take_turns(jobs: Sequence[Job], results: Path, rules: Callable[[Job], HostRules]) -> list[Result]:
    """Runs one pair, and writes each side's result however it ends. The caller must hold `locks.kept()`."""
    with ExitStack() as both:
        sides = []
        for job in jobs:
            sides.append(side := _Side(job, results))
            both.push(lambda _, error, __, side=side: side.end(error) and False)
        try:
            for side, job in zip(sides, jobs, strict=True):  # both find the GPU idle before either loads
                side.prepare(rules(job))
            _measure(sides, jobs[0].points)
        except _SideEnded:
            for side in sides:
                side.give_up()
    return [side.attempt.result for side in sides]


def _measure(sides: Sequence[_Side], points: Sequence[Point]) -> None:
    started = time.monotonic()
    for side in sides:
        side.launch()
    for side in sides:
        side.wait()
    load_s, (first, second) = time.monotonic() - started, sides
    for point in (point for point in points if point not in first.samples):
        for side in sides:  # the first request of a size builds its graph, and may compile shaders
            side.take_turn(point)
        started, min_change = time.monotonic(), metric_of(point).min_change_pct / 100
        while wants_more_turns(
            _ratios(first, second, point), time.monotonic() - started, load_s, min_change, len(points)
        ):
            order = random.sample(sides, 2)
            for side in (*order, *order[::-1]):
                for shown, sample in side.take_turn(point).items():
                    side.samples[shown].append(sample)
    for point in points:
        for side, value in zip(
            sides, typical_of_turns(first.samples[point], second.samples[point]), strict=True
        ):
            side.record(point, value)


def _ratios(first: _Side, second: _Side, point: Point) -> list[float]:
    return [math.log(b / a) for a, b in zip(first.samples[point], second.samples[point], strict=True)]
