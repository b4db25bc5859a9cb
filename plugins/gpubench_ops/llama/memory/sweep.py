"""How a memory sweep is written into a result, and read back for calibration."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from datetime import date

from gpubench_ops.llama.memory.calibration import Calibration, Peak
from gpubench_ops.llama.memory.flags import under_flags
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory_sizes import RunShape
from gpubench_ops.records import (
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    Measurement,
    Metric,
    Point,
    Result,
    Scalar,
    Status,
)
from gpubench_ops.records.facts import Facts

SUITE_NAME, SERVER_SUITE_NAME = "llama_memory", "server"
PREFILL = "prefill"


class SweepFacts(Facts):
    memory_layout: MemoryLayout | None = None  # None for an architecture that cannot be predicted
    # Each point's parameters, and the sizes that llama.cpp printed.
    buffers: tuple[dict[str, Scalar], ...] = ()
    reserved_outputs: int | None = None  # the tokens that a server reserved logits for, if it said
    shares_host_memory: bool = False


def sweep_point(metric: Metric, run: RunShape) -> Point:
    return metric.at(PREFILL, context=run.context, n_ubatch=run.n_ubatch, kv_type=run.kv_type)


def run_shape(params: Mapping[str, Scalar]) -> RunShape:
    return RunShape(int(params["context"]), int(params["n_ubatch"]), str(params.get("kv_type", "f16")))


@dataclass(frozen=True)
class Sweep:
    """One model in one environment on one night."""

    host: str
    gpu: str
    environment: str
    model: str
    night: date
    calibration: Calibration
    out_of_memory: tuple[RunShape, ...]
    shares_host_memory: bool = False

    @property
    def label(self) -> str:
        return f"{self.environment} on {self.host} ({self.gpu}), {self.night}"

    @property
    def place(self) -> tuple[str, str, str]:
        return self.host, self.gpu, self.environment

    def need_mib(self, run: RunShape, layout: MemoryLayout | None = None) -> float:
        """A `layout` from the model's file may know more than the stored one."""
        return predict(layout or self.calibration.layout, run, self.calibration).total_mib


class _PassedFacts(Facts):
    not_passed: tuple[str, ...] = ()


def shape_of(result: Result, params: Mapping[str, Scalar]) -> RunShape:
    """Returns the run that gave one of a result's points."""
    job = result.job
    if job.suite != SERVER_SUITE_NAME:
        # llama-completion is not given a preset's flags for the server, so it has measured nothing of them.
        left_out = _PassedFacts.of(result).not_passed
        return under_flags(run_shape(params), {k: v for k, v in job.flags.items() if k not in left_out})
    run = RunShape(int(params["context"]), sequences=int(params["parallel"]), server=True)
    return under_flags(run, {"kv_unified": 1, **job.flags})


def _memory_points(result: Result, left_out: Container[int]) -> list[Measurement]:
    """Those of the GPU's memory, if there are any, or else the host's."""
    kept = [m for position, m in enumerate(result.measurements) if position not in left_out and m.watched]
    metric = (
        PEAK_VRAM_MIB if any(m.metric == PEAK_VRAM_MIB.name for m in result.measurements) else PEAK_RAM_MIB
    )
    return [m for m in kept if m.metric == metric.name]


def failed_runs(result: Result, left_out: Container[int] = ()) -> tuple[RunShape, ...]:
    """Returns the runs that ran out of memory. Under flags that are not modelled, what they needed is unknown."""
    points = [m for m in _memory_points(result, left_out) if m.status is Status.OUT_OF_MEMORY]
    return tuple(run for m in points if not (run := shape_of(result, m.params)).other_flags)


def read_sweep(result: Result, left_out: Container[int] = ()) -> Sweep | None:
    """Reads a result as a sweep, without the measurements at the `left_out` positions.

    Returns None if it has no peak, or an unknown architecture.
    """
    kept, facts, job = _memory_points(result, left_out), SweepFacts.of(result), result.job
    peaks = [Peak(shape_of(result, m.params), m.value) for m in kept if m.value is not None]
    if facts.memory_layout is None or not peaks:
        return None
    return Sweep(
        host=job.host,
        gpu=job.gpu.name,
        environment=job.environment.label,
        model=job.model.name,
        night=job.night,
        calibration=Calibration(
            facts.memory_layout,
            peaks,
            on_gpu=kept[0].metric == PEAK_VRAM_MIB.name,
            logits_for_slots=facts.reserved_outputs is not None,
            gpus=len(job.gpu.members) or 1,
            is_vulkan=job.environment.backend == "vulkan",
        ),
        out_of_memory=failed_runs(result, left_out),
        shares_host_memory=facts.shares_host_memory,
    )
