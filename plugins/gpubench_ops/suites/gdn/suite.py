"""llama-bench throughput and GPU time. Gated Delta Net models also get a ubatch sweep and their kernel's time."""

import re
import statistics
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import groupby

from pydantic import Field, NonNegativeInt, PositiveInt

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.host.supervisor import Finished
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.logs.bench_output import parse_bench
from gpubench_ops.llama.logs.bench_row import bench_test_name
from gpubench_ops.llama.logs.facts import GdnMode, gdn_mode
from gpubench_ops.llama.logs.failures import gave_up_without_a_cause
from gpubench_ops.llama.logs.vulkan_timings import op_time, repetition_times, total_us
from gpubench_ops.llama.settings import Settings
from gpubench_ops.records import (
    GPU_US,
    KERNEL_US,
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    TOKENS_PER_S,
    WALL_S,
    Environment,
    Job,
    Model,
    Point,
    Purpose,
    Result,
    Scalar,
    Status,
)
from gpubench_ops.records.facts import ProfileFacts
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.llama_runs import DeviceFacts, LlamaRuns
from gpubench_ops.runner.spread import spread_marks
from gpubench_ops.runner.suite import Case, Needs, Resident, Room, Suite, SuiteSettings
from gpubench_ops.suites.gdn import turns
from gpubench_ops.suites.gdn.bench_tests import MEASURED_ONCE, BenchTest, bench_tests_of, processes_of
from gpubench_ops.suites.gdn.depth import keep_depth, points_at_depth
from gpubench_ops.suites.gdn.sampling import repetitions_for

KERNEL = "GATED_DELTA_NET"
# It jumps whenever a new build compiles its shaders, so it is kept but not watched.
_WARM_UP = WALL_S.replace(watched=False).at("warm-up")
_KERNELS_KEPT = 40  # a round number that keeps a result small
# Each token and each repetition adds a block of some kilobytes to the profile's log.
_PROFILED_GENERATION = "tg8"
_MOST_PROFILED_SAMPLES = 10
_LOADED = re.compile("llama_context:|sched_reserve:|failed to create context")


class GdnSettings(SuiteSettings):
    prompts: tuple[PositiveInt, ...] = (512, 1024, 2048)
    generations: tuple[PositiveInt, ...] = (128,)
    depths: tuple[NonNegativeInt, ...] | None = Field(None, min_length=1)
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
    kernels_us: dict[str, float] = {}  # only in older results: the slowest kernels' times, warm-up included


def _has_gdn(model: Model) -> bool:
    """Tells whether a model has GDN layers. One that cannot be read still gets a job, to store llama.cpp's reason."""
    try:
        return read_metadata(str(model.path)).has_gdn
    except InputError:
        return False


class Gdn(Suite[GdnSettings]):
    settings_type = GdnSettings
    needs = Needs(programs=("llama-bench",), model=True)
    metrics = (TOKENS_PER_S, WALL_S, KERNEL_US, GPU_US, PEAK_VRAM_MIB, PEAK_RAM_MIB)
    independent_points = True
    takes_sizes = True
    shows = "speed"

    def plan(self, settings: GdnSettings, environment: Environment, models: Sequence[Model]) -> list[Case]:
        return [Case(model, self._points(settings, environment, model)) for model in models]

    def with_sizes(self, settings: GdnSettings, sizes: Mapping[str, Sequence[int]]) -> GdnSettings:
        if not sizes.keys() & {"prompts", "generations"}:
            return settings.replace(**sizes)
        # Just these tests, with no sweep or profile.
        prompts, generations = ([n for n in sizes.get(name, ()) if n] for name in ("prompts", "generations"))
        return settings.replace(
            prompts=prompts,
            other_prompts=prompts,
            generations=generations,
            depths=sizes.get("depths", [0]),
            sweep_ubatches=[],
            kernel_prompt=None,
        )

    def _points(self, settings: GdnSettings, environment: Environment, model: Model) -> list[Point]:
        has_gdn = _has_gdn(model)
        sizes = [(prompt, 0) for prompt in (settings.prompts if has_gdn else settings.other_prompts)]
        sizes += [(0, generated) for generated in settings.generations]
        tests = [bench_test_name(*size, depth) for depth in settings.depths or (0,) for size in sizes]
        points = [_WARM_UP, *(TOKENS_PER_S.at(test, **settings.params()) for test in tests)]
        if has_gdn:
            points += [
                metric.at(f"pp{settings.sweep_prompt}", **settings.params(ubatch))
                for ubatch in settings.sweep_ubatches
                for metric in (TOKENS_PER_S, memory_metric(environment))
            ]
        if environment.backend == "vulkan" and settings.kernel_prompt:
            prompt = f"pp{settings.kernel_prompt}"
            profiled = [prompt, _PROFILED_GENERATION] if settings.generations else [prompt]
            points += [KERNEL_US.at(prompt, **settings.params())] if has_gdn else []
            points += [GPU_US.at(test, **settings.params()) for test in profiled]
        return list(dict.fromkeys(points))

    def under(self, case: Case, flags: Settings) -> Case:
        """Leaves out the context, which llama-bench sizes to each test, and ubatches that the batch would lower."""
        flags = {name: value for name, value in flags.items() if name != "context"}
        usual, batch = case.points[1].params["n_ubatch"] if case.points[1:] else 0, flags.get("n_batch")
        points = [
            point
            for point in case.points
            if not batch
            or (ubatch := point.params.get("n_ubatch", usual)) == usual
            or int(ubatch) <= int(batch)
        ]
        return super().under(replace(case, points=points), flags)

    def sized(self, settings: GdnSettings, case: Case, room: Room) -> Case:
        if settings.depths or not settings.generations:
            return case
        return replace(case, points=[*case.points, *points_at_depth(case, room, settings.params())])

    def settings_after(
        self, settings: GdnSettings, points: Sequence[Point], earlier: Sequence[Result]
    ) -> GdnSettings:
        is_chosen = settings.samples != GdnSettings().samples
        return (
            settings
            if is_chosen
            else settings.replace(samples=repetitions_for(points, earlier) or settings.samples)
        )

    def moving_together(self, points: Sequence[Point]) -> tuple[str, list[Point]]:
        speeds = (point for point in points if point.metric == TOKENS_PER_S.name)
        return "all generation", [point for point in speeds if point.test.startswith("tg")]

    def turn_groups(self, job: Job) -> list[list[Point]]:
        return turns.groups_of(job.points)

    def resident(self, job: Job, settings: GdnSettings, bench: Bench) -> AbstractContextManager[Resident]:
        return turns.resident(job, bench)

    def measure(self, job: Job, settings: GdnSettings, bench: Bench) -> None:
        bench_tests = bench_tests_of([point for point in job.points if point.test != _WARM_UP.test])
        runner = _TrialRunner(bench, settings)
        if (warm_up := _warm_up_point(job)) and not job.warm_up:
            bench.record(warm_up.unknown("this job has no warm-up"))
        chosen = [] if settings.depths else [bench_test for bench_test in bench_tests if bench_test.depth]
        if chosen and "--n-depth" not in bench.llama.help(bench.llama.bench):
            bench_tests = [bench_test for bench_test in bench_tests if not bench_test.depth]
            for bench_test in chosen:
                bench.record(bench_test.points[0].unknown("this build's llama-bench has no --n-depth"))
        try:
            # Neighbouring processes are alike, so each point's repeats are spread over the whole job.
            for repeat in range(1, job.repeats + 1):
                processes = processes_of(bench_tests, first=repeat == 1)
                if repeat == 1 and job.warm_up and processes:
                    processes = runner.warm_up(processes)
                for process in processes:
                    runner.repeat(process, repeat)
        finally:
            for bench_test in bench_tests:
                _record(bench_test, bench)
            if profiles := {
                bench_test.test: _slowest_kernels(bench_test)
                for bench_test in bench_tests
                if bench_test.profiles
            }:
                bench.note(ProfileFacts(profiles=profiles))
        for bench_test in (
            bench_test for bench_test in chosen if bench_test.speeds and job.purpose is Purpose.NIGHTLY
        ):
            keep_depth(job, bench_test.points[0])


def _warm_up_point(job: Job) -> Point | None:
    return next((point for point in job.points if point.test == _WARM_UP.test), None)


class _TrialRunner:
    def __init__(self, bench: Bench, settings: GdnSettings) -> None:
        self._bench = bench
        self._llama = LlamaRuns(bench)
        self._samples = settings.samples
        self._profiled_samples = min(settings.samples, _MOST_PROFILED_SAMPLES)
        if bench.job.warm_up:
            self._llama.note_server_arguments(settings.params())

    def warm_up(self, processes: list[list[BenchTest]]) -> list[list[BenchTest]]:
        """Runs a verbose process, which compiles shaders and shows the GDN mode. Returns the processes left.

        Where the shaders are compiled already, the profile serves as that process, unless it fails, or the first
        timed one is at a depth.
        """
        timed = [process for process in processes if not process[0].profiled]
        if processes[0][0].profiled and not (self._bench.is_cold or (timed and timed[0][0].depth)):
            profile, *processes = processes
            first = self._run(profile, "1, warm-up", verbose=True)
            self._check_loaded(first)
            self.repeat(self._read(profile, first, verbose=True), 1)
            if first.ok or not timed:
                self._record_warm_up(first)
                return processes
        lead = (timed or processes)[0]
        wanted = [bench_test for bench_test in lead if bench_test.params == lead[0].params]
        wanted += processes[0] if self._bench.is_cold and processes[0][0].profiled else []
        for number, (_, alike) in enumerate(
            groupby(wanted, lambda bench_test: (bench_test.params, bench_test.depth))
        ):
            bench_tests = list(alike)
            tests = list(dict.fromkeys(bench_test.test for bench_test in bench_tests))
            done = self._llama.llama_bench(
                tests, bench_tests[0].params, repetitions=1, label="warm-up", verbose=True
            )
            if number == 0:
                self._check_loaded(done)
                self._record_warm_up(done)
        return processes

    def _check_loaded(self, first: Finished) -> None:
        """Notes the GDN mode from a verbose process, and raises JobFailed if no test is worth trying after it."""
        # llama.cpp reports on the fused op for any model, whether it has such layers or not.
        self._bench.note(GdnFacts(gdn_mode=gdn_mode(first.text) if _has_gdn(self._bench.job.model) else None))
        # Once the model has loaded, a smaller test may still work. A hang is not worth waiting for at each.
        loaded = _LOADED.search(first.text) and first.run.status is not Status.TIMEOUT
        if not (first.ok or loaded or parse_bench(first.stdout)):
            raise JobFailed(first.run.status, first.reason)

    def _record_warm_up(self, first: Finished) -> None:
        if point := _warm_up_point(self._bench.job):
            whole = point.measured([[first.run.wall_s or 0]], runs=[first.index])
            self._bench.record(whole if first.ok else point.unknown(first.reason, runs=[first.index]))

    def repeat(self, process: Sequence[BenchTest], number: int) -> None:
        """Runs a process's tests once. After a failure, a new process goes on with the tests that are left."""
        waiting = [bench_test for bench_test in process if bench_test.failure is None]
        while waiting:
            waiting = self._read(waiting, self._run(waiting, f"{number}"))

    def _read(
        self, bench_tests: Sequence[BenchTest], finished: Finished, *, verbose: bool = False
    ) -> list[BenchTest]:
        """Gives each test its samples or its failure, and returns those that the process did not reach."""
        rows, is_sweep = (
            parse_bench(finished.stdout),
            len({bench_test.ubatch for bench_test in bench_tests}) > 1,
        )
        tests = [bench_test.test for bench_test in bench_tests]
        profiles = (
            repetition_times(finished.text, tests, self._profiled_samples) if bench_tests[0].profiled else {}
        )
        unfinished = []
        for bench_test in bench_tests:
            own = (row for row in rows if not is_sweep or row.params.get("n_ubatch") == bench_test.ubatch)
            if (row := next((row for row in own if row.test == bench_test.test), None)) is None:
                unfinished.append(bench_test)
                continue
            bench_test.runs.append(finished.index)
            if not bench_test.profiled:
                bench_test.speeds.append(row.samples or [row.mean])
            elif bench_test.test in profiles:
                bench_test.profiles.append(profiles[bench_test.test])
        if finished.ok:
            return []
        # With every row printed, it crashed on the way out.
        culprit, *waiting = unfinished or bench_tests[-1:]
        culprit.failure = finished if verbose else self._diagnosed(culprit, finished)
        return waiting

    def _run(self, bench_tests: Sequence[BenchTest], suffix: str, *, verbose: bool = False) -> Finished:
        first = bench_tests[0]
        tests = list(dict.fromkeys(bench_test.test for bench_test in bench_tests))
        ubatches = list(dict.fromkeys(bench_test.ubatch for bench_test in bench_tests))
        return self._llama.llama_bench(
            tests,
            first.params,
            repetitions=self._profiled_samples if first.profiled else self._samples,
            label=f"{'profile ' * first.profiled}{' '.join(tests)} ub{','.join(map(str, ubatches))} #{suffix}",
            verbose=verbose,
            profiled=first.profiled,
            ubatches=ubatches if len(ubatches) > 1 else (),
        )

    def _diagnosed(self, bench_test: BenchTest, failed: Finished) -> Finished:
        """Runs a failed test again verbosely, since only then does llama-bench say that memory ran out."""
        if failed.run.status is Status.CRASHED and gave_up_without_a_cause(failed.text):
            again = self._run([bench_test], "diagnosis", verbose=True)
            return failed if again.ok else again
        return failed


def _slowest_kernels(bench_test: BenchTest) -> dict[str, float]:
    """Returns the slowest kernels' median times in one repetition. Where a kernel did not run, it took none."""
    repetitions = [kernels for process in bench_test.profiles for kernels in process]
    medians = {
        name: statistics.median(kernels[name].total_us if name in kernels else 0 for kernels in repetitions)
        for name in dict.fromkeys(name for kernels in repetitions for name in kernels)
    }
    slowest = sorted(medians.items(), key=lambda entry: -entry[1])[:_KERNELS_KEPT]
    return {name: round(time_us, 2) for name, time_us in slowest if time_us}


def _samples(bench_test: BenchTest, point: Point) -> list[Sequence[float]]:
    if point.metric == GPU_US.name:
        return [list(map(total_us, process)) for process in bench_test.profiles]
    if point.metric == KERNEL_US.name:
        times = ([op_time(kernels, KERNEL) for kernels in process] for process in bench_test.profiles)
        return [means for process in times if (means := [time.mean_us for time in process if time])]
    return bench_test.speeds


def _record(bench_test: BenchTest, bench: Bench) -> None:
    for point in bench_test.points if bench_test.runs else ():
        if point.metric == memory_metric(bench.job.environment).name:
            bench.record(
                bench.memory(point, bench_test.runs[:1] if point.metric in MEASURED_ONCE else bench_test.runs)
            )
        elif samples := _samples(bench_test, point):
            bench.record(point.measured(samples, marks=spread_marks(samples), runs=bench_test.runs))
        else:
            reason = (
                f"the profile has no {KERNEL} kernel"
                if bench_test.profiles
                else "the log has no whole profile"
            )
            bench.record(point.unknown(reason, runs=bench_test.runs))
    if failure := bench_test.failure:
        bench.record(bench_test.points[0].failed(failure.run.status, failure.reason, runs=[failure.index]))
        if not bench_test.runs:
            for point in bench_test.points[1:]:
                bench.record(point.unknown("its process failed", runs=[failure.index]))


SUITE = Gdn()
