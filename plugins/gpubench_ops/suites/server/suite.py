"""llama-server under requests: latency, throughput, its prompt cache, its memory, and whether it talks sense."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.logs.buffers import parse_buffers
from gpubench_ops.llama.logs.facts import reserved_outputs
from gpubench_ops.llama.memory.layout import layout_if_known
from gpubench_ops.llama.memory.sweep import SweepFacts
from gpubench_ops.llama.memory_sizes import SERVER_SLOTS, padded
from gpubench_ops.llama.settings import Settings, fits_itself, speculates
from gpubench_ops.records import (
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    TOKENS_PER_S,
    Environment,
    Job,
    Measurement,
    Model,
    Point,
    Scalar,
    Status,
)
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.host_room import shares_host_memory
from gpubench_ops.runner.llama_runs import LlamaRuns
from gpubench_ops.runner.passage import passage, passage_params
from gpubench_ops.runner.server_session import Session, launched
from gpubench_ops.runner.suite import ANY_TEST, Case, Needs, Resident, Suite, SuiteSettings
from gpubench_ops.suites.server import metrics, real_use
from gpubench_ops.suites.server.traffic import (
    IMPLAUSIBLE_AT_MOST,
    TURN_TOKENS,
    Load,
    Traffic,
    percentile,
    request_sizes,
)

MEMORY, SECOND_TURN, ALONE, BESIDE_OTHERS = "serving", "second-turn", "greedy-alone", "greedy-beside-others"
# Upstream spaces its checkpoints 8,192 tokens apart, and has lost the cache on either side of that.
_GPU_TURNS, _CPU_TURNS = (1024, 8448), (512,)
_SPARE_TOKENS = 128
_LATENCIES = (metrics.TTFT_MS, metrics.TPOT_MS, metrics.TPOT_P99_MS, metrics.ITL_MS, metrics.ITL_P99_MS)
_MOST_SLOTS = 64
_IN_TURNS = (metrics.TTFT_MS.name, metrics.TPOT_MS.name, TOKENS_PER_S.name)

# A point's samples in one process, or why it has none.
Samples = list[float] | str


class ServerSettings(SuiteSettings):
    text: Path | None = None
    prompt: int = Field(512, ge=8, le=2**20)
    generation: int = Field(64, ge=4, le=2**16)
    concurrency: tuple[Annotated[int, Field(ge=1, le=_MOST_SLOTS)], ...] = Field((1, 4), min_length=1)
    requests: int = Field(4, ge=1, le=1000)
    first_turns: tuple[Annotated[int, Field(ge=32, le=2**20)], ...] | None = None
    soak_requests: Annotated[int, Field(ge=100, le=10**6)] | None = 320
    threads: PositiveInt | None = None

    @property
    def test(self) -> str:
        return f"pp{self.prompt}+tg{self.generation}"

    def requests_at(self, concurrency: int) -> int:
        return max(self.requests, 2 * concurrency)

    def turns(self, environment: Environment, context: int | None) -> list[int]:
        """Returns the sizes of the first turns. A usual one is left out where the context cannot hold it."""
        usual = _CPU_TURNS if environment.backend == "cpu" else _GPU_TURNS
        sizes = usual if self.first_turns is None else self.first_turns
        return [size for size in sizes if self.first_turns or _with_second_turn(size) <= (context or 2**30)]


def _with_second_turn(first: int) -> int:
    return first + TURN_TOKENS + _SPARE_TOKENS


def _trained_context(model: Model) -> int | None:
    with suppress(InputError):  # measuring will report it
        return read_metadata(str(model.path)).trained_context
    return None


class ServerSuite(Suite[ServerSettings]):
    settings_type = ServerSettings
    needs = Needs(programs=("llama-server",), model=True)
    headlines = {"first token of {test}, {concurrency} at a time, ms": metrics.TTFT_MS.at(ANY_TEST)}
    above_zero = (metrics.TTFT_MS, metrics.TPOT_MS)
    shares = (
        metrics.CACHE_REUSE_PCT,
        metrics.DRAFT_ACCEPTED_PCT,
        metrics.PLAUSIBLE_PCT,
        metrics.WELL_FORMED_PCT,
    )
    metrics = (
        *(
            *_LATENCIES,
            TOKENS_PER_S,
            metrics.TOKENS_PER_J,
            metrics.DRAFT_ACCEPTED_PCT,
            metrics.CACHE_REUSE_PCT,
        ),
        *(PEAK_VRAM_MIB, PEAK_RAM_MIB, metrics.RAM_GROWTH_MIB, metrics.PLAUSIBLE_PCT),
        *(metrics.WELL_FORMED_PCT, metrics.GROWTH_KIB),
    )
    independent_points = True
    # A library that only llama-server needs can be missing from an image whose other programs run.
    checks = "environments"
    when_fine = "starts and answers"

    def plan(self, settings: ServerSettings, environment: Environment, models: Sequence[Model]) -> list[Case]:
        passage(settings.text, 1)  # names a file that cannot be read
        return [Case(model, list(_points(settings, environment, model))) for model in models]

    def under(self, case: Case, flags: Settings) -> Case:
        """Adds the drafts' acceptance under speculative decoding, and drops turns that the context cannot hold."""
        speeds = (point for point in case.points if point.metric == TOKENS_PER_S.name and speculates(flags))
        points = [*case.points, *(metrics.DRAFT_ACCEPTED_PCT.at(p.test, **p.params) for p in speeds)]
        context = int(flags.get("context", 0)) or 2**30
        points = [p for p in points if _with_second_turn(int(p.params.get("first_turn", 0))) <= context]
        if flags.keys() & real_use.SAVING_FLAGS:
            points = [point for point in points if point.test != real_use.SOAK]
        return super().under(replace(case, points=points), flags)

    def turn_groups(self, job: Job) -> list[list[Point]]:
        """Every turn has the same prompts, so a draft would come from the turn before."""
        speeds = [point for point in job.points if point.metric in _IN_TURNS]
        return (
            [speeds]
            if speeds and not (speculates(job.flags) or fits_itself(job.flags) or "rpc" in job.flags)
            else []
        )

    @contextmanager
    def resident(self, job: Job, settings: ServerSettings, bench: Bench) -> Iterator[Resident]:
        params = {"kv_unified": 1, **_server_params(job)}
        requests = _requests(job, settings)
        with launched(bench, LlamaRuns(bench), params, requests, "server, in turns", sampled=False) as loaded:
            yield lambda: partial(_turn, job, settings, Traffic(loaded(), passage(settings.text, 1)))

    def reproduction_hint(self, test: str) -> str:
        return f"Then send /completion the requests of: {test}"

    def measure(self, job: Job, settings: ServerSettings, bench: Bench) -> None:
        if timed := [point for point in job.points if point.test not in real_use.TESTS]:
            self._measure_timed(job.replace(points=timed), settings, bench)
        others = job.replace(points=[point for point in job.points if point not in timed])
        real_use.measure(others, bench, settings.soak_requests or 0)

    def _measure_timed(self, job: Job, settings: ServerSettings, bench: Bench) -> None:
        llama, found = LlamaRuns(bench), defaultdict[Point, list[tuple[int, Samples]]](list)
        params = _server_params(job)
        bench.note(
            SweepFacts(
                memory_layout=layout_if_known(str(job.model.path)),
                shares_host_memory=shares_host_memory(bench),
            )
        )
        requests = _requests(job, settings)
        try:
            for repeat in range(0 if bench.is_cold else 1, job.repeats + 1):
                run, label = len(bench.runs), f"server #{repeat}" if repeat else "warm-up"
                with launched(
                    bench, llama, {"kv_unified": 1, **params}, requests, label, sampled=True
                ) as loaded:
                    session = loaded()
                    for point, samples in _sample(job, settings, session, int(params["parallel"])):
                        if repeat:
                            found[point].append((run, samples))
                    _note_memory(bench, session.server.text(), params)
                for point in (point for point in job.points if repeat and point.metric.startswith("peak_")):
                    peak = bench.memory(point, [run])
                    found[point].append((run, [peak.value] if peak.value else str(peak.reason)))
        except JobFailed as failure:
            _record(bench, found)
            # Those that an earlier process measured would otherwise show no sign of it.
            for point in (point for point, own in found.items() if own[-1][0] != run):
                bench.record(point.failed(failure.status, failure.reason, runs=range(run, len(bench.runs))))
            raise
        _record(bench, found)


def _points(settings: ServerSettings, environment: Environment, model: Model) -> Iterator[Point]:
    turns, slots = (
        settings.turns(environment, _trained_context(model)),
        max(SERVER_SLOTS, *settings.concurrency),
    )
    tokens = max(
        slots * (settings.prompt + settings.generation + _SPARE_TOKENS), *map(_with_second_turn, [0, *turns])
    )
    params: dict[str, Scalar] = {
        "context": padded(tokens),
        "parallel": slots,
        **passage_params(settings.text),
    }
    threads = {"n_threads": settings.threads} if settings.threads else {}
    params |= threads
    energy = [] if environment.backend == "cpu" else [metrics.TOKENS_PER_J]
    for concurrency in dict.fromkeys(settings.concurrency):
        for metric in (*_LATENCIES, TOKENS_PER_S, *energy):
            yield metric.at(settings.test, concurrency=concurrency, **params)
    yield from (
        metrics.CACHE_REUSE_PCT.at(SECOND_TURN, first_turn=size, **params) for size in dict.fromkeys(turns)
    )
    yield from (metrics.PLAUSIBLE_PCT.at(test, **params) for test in (ALONE, BESIDE_OTHERS))
    for metric in dict.fromkeys([memory_metric(environment), PEAK_RAM_MIB, metrics.RAM_GROWTH_MIB]):
        yield metric.at(MEMORY, **params)
    yield from real_use.points_of(model, environment, threads, soaks=bool(settings.soak_requests))


def _server_params(job: Job) -> dict[str, Scalar]:
    own = job.points[0].params
    return {name: own[name] for name in ("context", "parallel", "n_threads") if name in own}


def _turn(job: Job, settings: ServerSettings, traffic: Traffic, point: Point) -> dict[Point, float]:
    """One request from each client."""
    at_once = int(point.params["concurrency"])
    load, found = traffic.load(settings.prompt, settings.generation, at_once, at_once), {}
    for own in (own for own in job.points if own.params == point.params):
        if isinstance(samples := _of_load(own.metric, load), str):
            raise JobFailed(Status.NO_RESULT, samples)
        found[own] = statistics.median(samples)
    return found


def _requests(job: Job, settings: ServerSettings) -> list[int]:
    """Returns the tokens of all that one process may be asked, since it saves their state in host memory."""
    own = job.points[0].params
    loaded = sum(map(settings.requests_at, set(settings.concurrency)))
    turns = settings.turns(job.environment, int(own["context"]))
    return request_sizes(settings.prompt, settings.generation, loaded, int(own["parallel"]), turns)


def _sample(
    job: Job, settings: ServerSettings, session: Session, slots: int
) -> Iterator[tuple[Point, Samples]]:
    """Sends the requests that the job's points need. Memory depends on all of them, so it needs them all."""
    needs_all, context = (
        any(point.test == MEMORY for point in job.points),
        int(job.points[0].params["context"]),
    )

    def wanted(test: str, **params: int) -> list[Point]:
        return [p for p in job.points if p.test == test and params.items() <= p.params.items()]

    traffic = Traffic(session, passage(settings.text, 1))
    traffic.warm_up(settings.prompt, slots)
    warm_mib = session.server.ram_mib()
    for at_once in dict.fromkeys(settings.concurrency):
        if (points := wanted(settings.test, concurrency=at_once)) or needs_all:
            load = traffic.load(settings.prompt, settings.generation, at_once, settings.requests_at(at_once))
            yield from ((point, _of_load(point.metric, load)) for point in points)
    for test, beside in ((ALONE, 0), (BESIDE_OTHERS, max(slots - 1, 1))):
        if (points := wanted(test)) or needs_all:
            judged = [100.0 * is_plausible for is_plausible in traffic.plausible(beside)]
            yield from ((point, judged or "the server names no tokens to judge") for point in points)
    longest = min(context, _trained_context(job.model) or context)
    for size in dict.fromkeys(settings.turns(job.environment, longest)):
        if (points := wanted(SECOND_TURN, first_turn=size)) or (
            needs_all and _with_second_turn(size) <= context
        ):
            reuse = traffic.cache_reuse_pct(size)
            yield from ((point, [reuse]) for point in points)
    last_mib = session.server.ram_mib()
    for point in (point for point in job.points if point.metric == metrics.RAM_GROWTH_MIB.name):
        yield point, [last_mib - warm_mib] if warm_mib and last_mib else "the server's memory cannot be read"


def _of_load(metric: str, load: Load) -> Samples:
    if metric == TOKENS_PER_S.name:
        return [load.generated / load.seconds]
    if metric == metrics.TOKENS_PER_J.name:
        return [load.generated / load.joules] if load.joules else "the GPU reports no energy or power"
    if metric == metrics.DRAFT_ACCEPTED_PCT.name:
        drafted = sum(reply.drafted for reply in load.replies)
        return (
            [100 * sum(reply.accepted for reply in load.replies) / drafted]
            if drafted
            else "nothing was drafted"
        )
    streamed = [reply for reply in load.replies if reply.streamed]
    per_token, gaps = (
        [reply.tpot_ms for reply in streamed],
        [gap for reply in streamed for gap in reply.gaps_ms],
    )
    samples = {
        metrics.TTFT_MS.name: [reply.ttft_ms for reply in streamed],
        metrics.TPOT_MS.name: per_token,
        metrics.TPOT_P99_MS.name: per_token and [percentile(per_token, 99)],
        metrics.ITL_MS.name: [round(gap, 3) for gap in gaps],
        metrics.ITL_P99_MS.name: gaps and [percentile(gaps, 99)],
    }
    return samples[metric] or "the server streamed no text before the end"


def _note_memory(bench: Bench, log: str, params: Settings) -> None:
    buffers = {**params, **parse_buffers(log)}
    bench.note(SweepFacts(buffers=(buffers,), reserved_outputs=reserved_outputs(log)))


def _record(bench: Bench, found: dict[Point, list[tuple[int, Samples]]]) -> None:
    for point, processes in found.items():
        runs, samples = [run for run, _ in processes], [own for _, own in processes if isinstance(own, list)]
        if not samples:
            bench.record(point.unknown(str(processes[-1][1]), runs=runs))
        elif point.metric == metrics.PLAUSIBLE_PCT.name:
            bench.record(_judged(point, max(samples, key=lambda own: own.count(0)), runs))
        else:
            has_cpu = (
                point.metric == metrics.TOKENS_PER_J.name and bench.runs[runs[0]].telemetry.power_includes_cpu
            )
            bench.record(point.measured(samples, marks=["whole chip"] if has_cpu else [], runs=runs))


def _judged(point: Point, tokens: list[float], runs: Sequence[int]) -> Measurement:
    if (implausible := tokens.count(0)) <= IMPLAUSIBLE_AT_MOST:
        return point.measured([[sum(tokens) / len(tokens)]], runs=runs)
    reason = f"{implausible} of {len(tokens)} tokens of a greedy answer are unlikely, by the server's own batched pass"
    return point.failed(Status.WRONG_OUTPUT, reason, runs=runs)


SUITE = ServerSuite()
