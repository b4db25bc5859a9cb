"""How a memory sweep is written into a result, and read back for calibration."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from datetime import date

from gpubench_ops.llama.memory.calibration import Calibration, Peak
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.sizes import RunShape
from gpubench_ops.records import PEAK_VRAM_MIB, Metric, Point, Result, Scalar, Status
from gpubench_ops.records.facts import Facts

SUITE_NAME = "llama_memory"


class SweepFacts(Facts):
    memory_layout: MemoryLayout | None = None  # None for an architecture that cannot be predicted
    buffers: tuple[
        dict[str, Scalar], ...
    ] = ()  # each point's parameters, and the sizes that llama.cpp printed
    reserved_outputs: int | None = None  # the tokens that a server reserved logits for, if it said


def sweep_point(metric: Metric, run: RunShape) -> Point:
    return metric.at("prefill", context=run.context, n_ubatch=run.n_ubatch, kv_type=run.kv_type)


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

    @property
    def label(self) -> str:
        return f"{self.environment} on {self.host} ({self.gpu}), {self.night}"

    def failed_context(self, run: RunShape) -> int | None:
        """The smallest context that ran out of memory with this KV type and no larger a ubatch."""
        alike = (r for r in self.out_of_memory if r.kv_type == run.kv_type and r.n_ubatch <= run.n_ubatch)
        return min((failed.context for failed in alike), default=None)


def read_sweep(result: Result, left_out: Container[int] = ()) -> Sweep | None:
    """Reads a result as a sweep, without the measurements at the `left_out` positions.

    Returns None if it has no peak, an unknown architecture, or a preset's flags, which predictions do not model.
    """
    kept = [m for position, m in enumerate(result.measurements) if position not in left_out and m.watched]
    peaks = [Peak(run_shape(m.params), m.value) for m in kept if m.value is not None]
    layout, job = SweepFacts.of(result).memory_layout, result.job
    if layout is None or job.flags or not peaks:
        return None
    return Sweep(
        host=job.host,
        gpu=job.gpu.name,
        environment=job.environment.label,
        model=job.model.name,
        night=job.night,
        calibration=Calibration(layout, peaks, on_gpu=kept[0].metric == PEAK_VRAM_MIB.name),
        out_of_memory=tuple(run_shape(m.params) for m in kept if m.status is Status.OUT_OF_MEMORY),
    )
