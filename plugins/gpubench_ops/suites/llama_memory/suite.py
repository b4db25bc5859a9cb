"""llama.cpp's peak memory by context, ubatch and KV type, one axis at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, Field

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.supervisor import Finished
from gpubench_ops.llama.logs.buffers import parse_buffers
from gpubench_ops.llama.logs.facts import reserved_outputs
from gpubench_ops.llama.memory.layout import MemoryLayout, layout_if_known
from gpubench_ops.llama.memory.sweep import PREFILL, SweepFacts, run_shape, sweep_point
from gpubench_ops.llama.memory_sizes import KV_TYPES, LARGEST_CONTEXT, RunShape, can_cache_as
from gpubench_ops.llama.settings import Settings
from gpubench_ops.records import (
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    Environment,
    Job,
    Measurement,
    Model,
    Point,
    Scalar,
    Status,
)
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.host_room import shares_host_memory, why_llama_is_too_large
from gpubench_ops.runner.llama_runs import LlamaRuns
from gpubench_ops.runner.suite import Case, Needs, Suite, SuiteSettings

_GPU_CONTEXTS, _CPU_CONTEXTS = (2048, 4096, 8192, 16384, 32768, 65536), (1024, 2048, 4096, 8192)
_GPU_UBATCHES, _CPU_UBATCHES = (256, 1024, 2048), (128, 256)
_SPARE_TOKENS = 16  # for the start token, the answer, and the margin that llama.cpp insists on


def _known_kv_type(name: str) -> str:
    if name not in KV_TYPES:
        raise ValueError(f"choose from {', '.join(KV_TYPES)}")
    return name


Tokens = Annotated[int, Field(ge=32, le=LARGEST_CONTEXT)]
Ubatch = Annotated[int, Field(ge=1, le=65536)]


class LlamaMemorySettings(SuiteSettings):
    """The axes of the sweep. The default axes are shorter on a CPU than on a GPU."""

    contexts: tuple[Tokens, ...] | None = Field(None, min_length=1)
    ubatch: Ubatch = 512
    sweep_ubatches: tuple[Ubatch, ...] | None = None
    kv_types: tuple[Annotated[str, AfterValidator(_known_kv_type)], ...] = ("q8_0", "q4_0")
    repeats: int = Field(1, ge=1, le=100)  # the same run allocates the same buffers


def _runs(settings: LlamaMemorySettings, layout: MemoryLayout | None, *, on_gpu: bool) -> list[RunShape]:
    """Returns the runs of a sweep, which varies one axis at a time."""
    longest = (layout and layout.trained_context) or LARGEST_CONTEXT
    usual = {min(context, longest) for context in (_GPU_CONTEXTS if on_gpu else _CPU_CONTEXTS)}
    contexts = sorted(settings.contexts or usual)
    ubatches = settings.sweep_ubatches
    if ubatches is None:
        ubatches = _GPU_UBATCHES if on_gpu else _CPU_UBATCHES
    roomy = next((context for context in contexts if context > max(ubatches, default=0)), contexts[-1])
    kv_types = [t for t in settings.kv_types if not layout or (layout.caches and can_cache_as(layout, t))]
    runs = [RunShape(context, settings.ubatch) for context in contexts]
    runs += [RunShape(roomy, ubatch) for ubatch in sorted(ubatches) if ubatch <= roomy]
    # At both ends, since a quantized cache can need scratch memory that grows with the context.
    runs += [RunShape(c, settings.ubatch, t) for t in kv_types for c in (contexts[0], contexts[-1])]
    return list(dict.fromkeys(runs))


def _prefill(llama: LlamaRuns, run: RunShape, label: str) -> Finished:
    """Runs a prompt of one whole ubatch, since only then does a backend take all its scratch memory."""
    # Tokenizers part letters from digits, so each character is one token.
    prompt = ("a1" * run.n_ubatch)[: max(min(run.n_ubatch, run.context - _SPARE_TOKENS), 1)]
    kv_types = {} if run.kv_type == "f16" else {"type_k": run.kv_type, "type_v": run.kv_type}
    params: Settings = {"n_ubatch": run.n_ubatch, **kv_types}
    return llama.completion(context=run.context, params=params, prompt=prompt, label=label)


class _SweepRunner:
    def __init__(self, job: Job, bench: Bench) -> None:
        self.job, self.bench, self.llama = job, bench, LlamaRuns(bench)
        self.layout = layout_if_known(str(job.model.path))
        self.too_large: list[RunShape] = []
        self.buffers: list[dict[str, Scalar]] = []
        bench.note(SweepFacts(memory_layout=self.layout, shares_host_memory=shares_host_memory(bench)))

    def measure(self, point: Point, *, must_fit: bool) -> Measurement:
        run = run_shape(point.params)
        if any(
            r.kv_type == run.kv_type and r.context <= run.context and r.n_ubatch <= run.n_ubatch
            for r in self.too_large
        ):
            return point.failed(
                Status.OUT_OF_MEMORY, "not run: a smaller one ran out of memory", marks=["expected"]
            )
        if reason := self.would_exhaust_host(run):  # free memory comes and goes, so that is no bound to keep
            return point.unknown(reason)
        indexes = []
        for _ in range(self.job.repeats):
            finished = _prefill(self.llama, run, point.label)
            indexes.append(finished.index)
            if not finished.ok:
                return self._failed(point, finished, must_fit=must_fit)
        self.buffers.append({**point.params, **parse_buffers(finished.text)})
        self.bench.note(
            SweepFacts(buffers=tuple(self.buffers), reserved_outputs=reserved_outputs(finished.text))
        )
        return self.bench.memory(point, indexes)

    def would_exhaust_host(self, run: RunShape) -> str | None:
        return why_llama_is_too_large(self.bench, run, self.job.flags)

    def _failed(self, point: Point, finished: Finished, *, must_fit: bool) -> Measurement:
        out_of_memory = finished.run.status is Status.OUT_OF_MEMORY
        if out_of_memory:
            self.too_large.append(run_shape(point.params))
        marks = ["expected"] if out_of_memory and not must_fit else []
        return point.failed(finished.run.status, finished.reason, marks=marks, runs=[finished.index])


class LlamaMemory(Suite[LlamaMemorySettings]):
    settings_type = LlamaMemorySettings
    needs = Needs(programs=("llama-completion",), model=True)
    metrics = (PEAK_VRAM_MIB, PEAK_RAM_MIB)
    headlines = {
        "VRAM at context {context}, MiB": PEAK_VRAM_MIB.at(PREFILL),
        "host memory at context {context}, MiB": PEAK_RAM_MIB.at(PREFILL),
    }
    independent_points = True
    has_control = False  # sizes repeat exactly, so an earlier build is run only once one has changed
    every_days = 7  # a sweep takes long, and its result seldom changes

    def nightly_point(self, points: Sequence[Point]) -> Point:
        return points[0]  # the one that must fit

    def plan(
        self, settings: LlamaMemorySettings, environment: Environment, models: Sequence[Model]
    ) -> list[Case]:
        metric, on_gpu = memory_metric(environment), environment.backend != "cpu"
        return [
            Case(
                model,
                [
                    sweep_point(metric, run)
                    for run in _runs(settings, layout_if_known(str(model.path)), on_gpu=on_gpu)
                ],
            )
            for model in models
        ]

    def under(self, case: Case, flags: Settings) -> Case:
        """Drops the axis of KV types if the preset chooses its own, or lacks the flash attention that they need."""
        if flags.keys() & {"type_k", "type_v"} or flags.get("flash_attn") == 0:
            points = [
                point.replace(
                    params={name: value for name, value in point.params.items() if name != "kv_type"}
                )
                for point in case.points
                if point.params["kv_type"] == "f16"
            ]
            case = replace(case, points=points)
        return super().under(case, flags)

    def measure(self, job: Job, settings: LlamaMemorySettings, bench: Bench) -> None:
        runner = _SweepRunner(job, bench)
        for index, point in enumerate(job.points):
            run = run_shape(point.params)
            # Compiling shaders takes memory too. A model that cannot run at all is not tried at every point.
            if index == 0 and job.warm_up and not runner.would_exhaust_host(run):
                warm_up = _prefill(runner.llama, run, "warm-up")
                if not warm_up.ok:
                    raise JobFailed(warm_up.run.status, warm_up.reason)
            bench.record(runner.measure(point, must_fit=index == 0))


SUITE = LlamaMemory()
