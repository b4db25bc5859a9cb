"""llama-bench throughput. Gated Delta Net models also get a ubatch sweep and their kernel's time."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import Field, NonNegativeInt, PositiveInt

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.host.supervisor import Finished
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.logs.bench_output import parse_bench
from gpubench_ops.llama.logs.bench_row import bench_test_name, bench_test_sizes
from gpubench_ops.llama.logs.facts import GdnMode, gdn_mode
from gpubench_ops.llama.logs.vulkan_timings import kernel_times, op_time
from gpubench_ops.records import (
    KERNEL_US,
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    TOKENS_PER_S,
    WALL_S,
    Environment,
    Job,
    Model,
    Point,
    Scalar,
    Status,
)
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.llama_runs import DeviceFacts, LlamaRuns
from gpubench_ops.runner.spread import spread_marks
from gpubench_ops.runner.suite import Case, Needs, Suite, SuiteSettings

KERNEL = "GATED_DELTA_NET"
# It jumps whenever a new build compiles its shaders, so it is kept but not watched.
_WARM_UP = WALL_S.replace(watched=False).at("warm-up")
_KERNELS_KEPT = 40  # a round number that keeps a result small
_LOADED = re.compile("llama_context:|sched_reserve:|failed to create context")


class GdnSettings(SuiteSettings):
    prompts: tuple[PositiveInt, ...] = (512, 1024, 2048)
    generations: tuple[PositiveInt, ...] = (128,)
    depths: tuple[NonNegativeInt, ...] = Field((0,), min_length=1)
    ubatch: PositiveInt = 512
    sweep_ubatches: tuple[PositiveInt, ...] = (256, 512, 1024, 2048)
    sweep_prompt: PositiveInt = 2048
    kernel_prompt: PositiveInt | None = 512
    other_prompts: tuple[PositiveInt, ...] = (512,)
    samples: int = Field(5, ge=1, le=1000)
    threads: PositiveInt | None = None

    def params(self, ubatch: int | None = None) -> dict[str, Scalar]:
        threads = {"n_threads": self.threads} if self.threads else {}
        return {"n_ubatch": ubatch or self.ubatch, "flash_attn": 1, **threads}


class GdnFacts(DeviceFacts):
    gdn_mode: GdnMode | None = "unknown"  # None for a model without such layers
    kernels_us: dict[str, float] = {}  # the slowest kernels' total times, from the profiled run


@dataclass
class _Trial:
    """One llama-bench test, and the points that are read off it."""

    test: str
    params: dict[str, Scalar]
    profiled: bool
    points: list[Point] = field(default_factory=list)
    samples: list[Sequence[float]] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)
    failure: Finished | None = None


def _has_gdn(model: Model) -> bool:
    """Tells whether a model has GDN layers. One that cannot be read still gets a job, to store llama.cpp's reason."""
    try:
        return read_metadata(str(model.path)).has_gdn
    except InputError:
        return False


def _processes(points: Sequence[Point]) -> list[list[_Trial]]:
    """Groups points into processes. Tests share one, to load the model less often, unless its peak is measured."""
    trials: dict[tuple[str, bool], _Trial] = {}
    for point in points:
        profiled = point.metric == KERNEL_US.name
        trial = trials.setdefault((point.label, profiled), _Trial(point.test, point.params, profiled))
        trial.points.append(point)
    processes: dict[object, list[_Trial]] = defaultdict(list)
    for key, trial in trials.items():
        alone = any(point.metric != TOKENS_PER_S.name for point in trial.points)
        processes[key if alone else (str(trial.params), bench_test_sizes(trial.test)[2])].append(trial)
    # In llama-bench's own order, so that the first test without a row is the one that failed.
    return [sorted(process, key=lambda trial: trial.test.startswith("tg")) for process in processes.values()]


class Gdn(Suite[GdnSettings]):
    settings_type = GdnSettings
    needs = Needs(programs=("llama-bench",), model=True)
    metrics = (TOKENS_PER_S, WALL_S, KERNEL_US, PEAK_VRAM_MIB, PEAK_RAM_MIB)
    independent_points = True

    def plan(self, settings: GdnSettings, environment: Environment, models: Sequence[Model]) -> list[Case]:
        return [Case(model, self._points(settings, environment, model)) for model in models]

    def _points(self, settings: GdnSettings, environment: Environment, model: Model) -> list[Point]:
        has_gdn = _has_gdn(model)
        sizes = [(prompt, 0) for prompt in (settings.prompts if has_gdn else settings.other_prompts)]
        sizes += [(0, generated) for generated in settings.generations]
        tests = [bench_test_name(*size, depth) for depth in settings.depths for size in sizes]
        points = [_WARM_UP, *(TOKENS_PER_S.at(test, **settings.params()) for test in tests)]
        if has_gdn:
            points += [
                metric.at(f"pp{settings.sweep_prompt}", **settings.params(ubatch))
                for ubatch in settings.sweep_ubatches
                for metric in (TOKENS_PER_S, memory_metric(environment))
            ]
            if environment.backend == "vulkan" and settings.kernel_prompt:
                points.append(KERNEL_US.at(f"pp{settings.kernel_prompt}", **settings.params()))
        return list(dict.fromkeys(points))

    def measure(self, job: Job, settings: GdnSettings, bench: Bench) -> None:
        processes = _processes([point for point in job.points if point != _WARM_UP])
        runner = _TrialRunner(bench, settings.samples)
        if job.warm_up and processes:
            runner.warm_up(processes[0])
        try:
            # Neighbouring processes are alike, so each point's repeats are spread over the whole job.
            for repeat in range(1, job.repeats + 1):
                for process in processes:
                    runner.repeat(process, repeat)
        finally:
            for trial in (trial for process in processes for trial in process):
                _record(trial, bench)


class _TrialRunner:
    def __init__(self, bench: Bench, samples: int) -> None:
        self._bench = bench
        self._llama = LlamaRuns(bench)
        self._samples = samples

    def warm_up(self, process: Sequence[_Trial]) -> None:
        """Runs one verbose process, which compiles shaders and shows the GDN mode."""
        tests = [trial.test for trial in process]
        first = self._llama.llama_bench(
            tests, process[0].params, repetitions=1, label="warm-up", verbose=True
        )
        # llama.cpp reports on the fused op for any model, whether it has such layers or not.
        self._bench.note(GdnFacts(gdn_mode=gdn_mode(first.text) if _has_gdn(self._bench.job.model) else None))
        # Once the model has loaded, a smaller test may still work. A hang is not worth waiting for at each.
        loaded = _LOADED.search(first.text) and first.run.status is not Status.TIMEOUT
        if not (first.ok or loaded or parse_bench(first.stdout)):
            raise JobFailed(first.run.status, first.reason)
        if _WARM_UP in self._bench.job.points:
            whole = _WARM_UP.measured([[first.run.wall_s or 0]], runs=[first.index])
            self._bench.record(whole if first.ok else _WARM_UP.unknown(first.reason, runs=[first.index]))

    def repeat(self, process: Sequence[_Trial], number: int) -> None:
        """Runs a process's tests once. After a failure, a new process goes on with the tests that are left."""
        waiting = [trial for trial in process if trial.failure is None]
        while waiting:
            finished = self._run(waiting, f"{number}")
            rows = {row.test: row for row in parse_bench(finished.stdout)}
            done = [trial for trial in waiting if trial.test in rows]
            for trial in done:
                trial.runs.append(finished.index)
                row = rows[trial.test]
                trial.samples.append(
                    self._kernel_time(finished) if trial.profiled else row.samples or [row.mean]
                )
            if finished.ok:
                return
            unfinished = [trial for trial in waiting if trial.test not in rows]
            culprit, *waiting = unfinished or done[-1:]  # with every row printed, it crashed on the way out
            culprit.failure = self._diagnosed(culprit, finished)

    def _run(self, trials: Sequence[_Trial], suffix: str, *, verbose: bool = False) -> Finished:
        tests, first = [trial.test for trial in trials], trials[0]
        return self._llama.llama_bench(
            tests,
            first.params,
            repetitions=self._samples,
            label=f"{'profile ' * first.profiled}{' '.join(tests)} ub{first.params.get('n_ubatch')} #{suffix}",
            verbose=verbose,
            variables={"GGML_VK_PERF_LOGGER": "1"} if first.profiled else None,
        )

    def _diagnosed(self, trial: _Trial, failed: Finished) -> Finished:
        """Runs a failed test again verbosely, since only then does llama-bench say that memory ran out."""
        if failed.run.status is Status.CRASHED and "failed to" in failed.reason:
            again = self._run([trial], "diagnosis", verbose=True)
            return failed if again.ok else again
        return failed

    def _kernel_time(self, finished: Finished) -> list[float]:
        kernels = kernel_times(finished.text)
        slowest = sorted(kernels.items(), key=lambda entry: -entry[1].total_us)[:_KERNELS_KEPT]
        self._bench.note(GdnFacts(kernels_us={name: round(time.total_us, 1) for name, time in slowest}))
        time = op_time(kernels, KERNEL)
        return [time.mean_us] if time else []


def _record(trial: _Trial, bench: Bench) -> None:
    samples = [process for process in trial.samples if process]
    for point in trial.points:
        if trial.runs and point.metric == memory_metric(bench.job.environment).name:
            bench.record(bench.memory(point, trial.runs))
        elif samples:
            bench.record(point.measured(samples, marks=spread_marks(samples), runs=trial.runs))
        elif trial.runs:
            bench.record(point.unknown(f"the profile has no {KERNEL} kernel", runs=trial.runs))
    if failure := trial.failure:
        bench.record(trial.points[0].failed(failure.run.status, failure.reason, runs=[failure.index]))
        if not trial.runs:
            for point in trial.points[1:]:
                bench.record(point.unknown("its process failed", runs=[failure.index]))


SUITE = Gdn()
