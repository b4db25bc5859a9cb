"""Time to load a model and generate one token, from disk and from the page cache."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import psutil
from pydantic import Field

from gpubench_ops.errors import JobFailed
from gpubench_ops.host import page_cache
from gpubench_ops.host.supervisor import Finished
from gpubench_ops.llama.gguf.model_files import shards
from gpubench_ops.llama.logs.facts import load_time_s
from gpubench_ops.records import (
    LOAD_S,
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    WALL_S,
    Environment,
    Job,
    Measurement,
    Model,
    Point,
)
from gpubench_ops.records.facts import Facts
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.llama_runs import LlamaRuns
from gpubench_ops.runner.spread import spread_marks
from gpubench_ops.runner.suite import Case, Needs, Suite, SuiteSettings

# Shares of the model in the page cache. Round numbers, which allow for a header that is read and for read-ahead.
_COLD_AT_MOST = 0.05
_WARM_AT_LEAST = 0.95


class LoadTimeSettings(SuiteSettings):
    context: int = Field(4096, ge=16)
    states: tuple[Literal["cold", "warm"], ...] = Field(("cold", "warm"), min_length=1)


class LoadTimeFacts(Facts):
    warm_up_s: float | None = None


class _WrongCacheState(Exception):
    pass


def _file_system(path: Path) -> str:
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def _make_cold(files: Sequence[Path]) -> None:
    if _file_system(files[0]) == "zfs":  # it would pass the check below, and still be read from memory
        raise _WrongCacheState("ZFS keeps a cache of its own, which only root can empty")
    page_cache.evict(files)
    if (share := page_cache.cached_share(files)) > _COLD_AT_MOST:
        raise _WrongCacheState(
            f"{share:.0%} of the model stays cached: it is on a RAM disk, or another process maps it"
        )


def _make_warm(files: Sequence[Path]) -> None:
    if page_cache.cached_share(files) < _WARM_AT_LEAST:
        if sum(file.stat().st_size for file in files) > psutil.virtual_memory().available:
            raise _WrongCacheState("the model is larger than the free memory, so it cannot be cached")
        page_cache.preload(files)
        _check_warm(files)


def _check_warm(files: Sequence[Path]) -> None:
    if (share := page_cache.cached_share(files)) < _WARM_AT_LEAST:
        raise _WrongCacheState(f"only {share:.0%} of the model stays cached")


class LoadTime(Suite[LoadTimeSettings]):
    settings_type = LoadTimeSettings
    # Any other job would compete for the disk and the cache.
    needs = Needs(programs=("llama-completion",), model=True, whole_host=True)
    metrics = (WALL_S, LOAD_S, PEAK_VRAM_MIB, PEAK_RAM_MIB)
    headlines = {"cold start, s": WALL_S.at("cold")}
    independent_points = True
    shows = "load"

    def plan(
        self, settings: LoadTimeSettings, environment: Environment, models: Sequence[Model]
    ) -> list[Case]:
        metrics = (WALL_S, LOAD_S, memory_metric(environment))
        states = dict.fromkeys(settings.states)
        points = [metric.at(state, context=settings.context) for state in states for metric in metrics]
        return [Case(model, points) for model in models]

    def measure(self, job: Job, settings: LoadTimeSettings, bench: Bench) -> None:
        llama = LlamaRuns(bench)
        if job.warm_up:  # the first run on a new build or driver compiles shaders
            first = llama.completion(context=settings.context, label="warm-up")
            if not first.ok:
                raise JobFailed(first.run.status, first.reason)
            bench.note(LoadTimeFacts(warm_up_s=first.run.wall_s))
        for state in dict.fromkeys(point.test for point in job.points):
            self._measure_state(state, job, settings, bench, llama)

    def _measure_state(
        self, state: str, job: Job, settings: LoadTimeSettings, bench: Bench, llama: LlamaRuns
    ) -> None:
        points = [point for point in job.points if point.test == state]
        files = shards(str(job.model.path))
        prepare = partial(_make_cold if state == "cold" else _make_warm, files)
        loads: list[Finished] = []
        failure = None
        try:
            for repeat in range(1, job.repeats + 1):
                load = llama.completion(context=settings.context, label=f"{state} {repeat}", prepare=prepare)
                if not load.ok:
                    failure = load
                    break
                if state == "warm":
                    _check_warm(files)  # with shared memory, loading the model can push its own file out
                loads.append(load)
        except _WrongCacheState as skipped:
            if not loads:
                for point in points:
                    bench.record(point.unknown(str(skipped)))
        finally:
            if loads:
                for point in points:
                    bench.record(_measurement(point, loads, bench))
        if failure:
            for point in points:
                bench.record(point.failed(failure.run.status, failure.reason, runs=[failure.index]))


def _measurement(point: Point, loads: Sequence[Finished], bench: Bench) -> Measurement:
    runs = [load.index for load in loads]
    if point.metric == memory_metric(bench.job.environment).name:
        return bench.memory(point, runs)
    seconds = [load.run.wall_s if point.metric == WALL_S.name else load_time_s(load.text) for load in loads]
    samples = [[value] for value in seconds if value is not None]
    return point.measured(samples, marks=spread_marks(samples), runs=runs)


SUITE = LoadTime()
