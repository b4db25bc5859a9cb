"""How much memory a llama.cpp run takes on each GPU."""

import math
from dataclasses import dataclass

from gpubench_ops.llama import memory_sizes as sizes
from gpubench_ops.llama.memory.architectures import GRAPH_UNKNOWN
from gpubench_ops.llama.memory.calibration import Calibration
from gpubench_ops.llama.memory.companions import companions
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.scratch import CUDA_MIB, scratch
from gpubench_ops.llama.memory_sizes import MIB, RunShape

_UNCALIBRATED = (
    f"not calibrated: the estimate errs high, and allows {CUDA_MIB} MiB a GPU for CUDA's driver, "
    "most of which Vulkan does not need"
)


@dataclass(frozen=True)
class Prediction:
    """A run's memory. The `overhead` is all but the model's own weights and caches, by what it is for.

    With reasons why some of it is `unknown`, it is only an estimate of the rest, and only `certain_overhead` is sure.
    """

    model_mib: float
    kv_mib: float
    recurrent_mib: float
    overhead: dict[str, float]
    gpu_mib: tuple[float, ...]
    notes: tuple[str, ...]
    unknown: tuple[str, ...]
    certain_overhead: dict[str, float]

    @property
    def overhead_mib(self) -> float:
        return math.fsum(self.overhead.values())

    @property
    def total_mib(self) -> float:
        return self.model_mib + self.kv_mib + self.recurrent_mib + self.overhead_mib


def predict(
    layout: MemoryLayout, run: RunShape, calibration: Calibration | None = None, *, older: bool = False
) -> Prediction:
    """Predicts a run's memory on the GPU, or on the host if the calibration was measured there.

    Without a calibration it is for current llama.cpp, or with `older` for a build before 9460.
    """
    on_gpu = calibration.on_gpu if calibration else True
    beside, own = (
        companions(layout, run, older=older),
        [scratch(layout, run, gpu, older=older) for gpu in run.gpus],
    )
    estimates = {
        "compute": [one.compute_mib for one in own],
        "backend": [one.backend_mib for one in own],
        **{name: list(companion.mib) for name, companion in beside.items()},
    }
    overhead, notes = {name: sum(mib) for name, mib in estimates.items()}, [_UNCALIBRATED]
    shares = [sum(of_gpu) / sum(overhead.values()) for of_gpu in zip(*estimates.values(), strict=True)]
    if calibration:
        measured = calibration.overhead(run)
        overhead, notes = {"calibrated": measured.mib}, list(measured.notes)
        notes += ["the sweep measured the GPUs' sum, and its shares are estimated"] * bool(run.split)
    if layout.trained_context and run.context > layout.trained_context * run.sequences:
        notes.append(f"the model was trained for a context of {layout.trained_context:,}")
    unknown = [companion.unknown for companion in beside.values() if companion.unknown]
    return Prediction(
        model_mib=sizes.model_mib(layout, run, on_gpu=on_gpu),
        kv_mib=sizes.kv_mib(layout, run, on_gpu=on_gpu),
        recurrent_mib=sizes.recurrent_mib(layout, run, on_gpu=on_gpu),
        overhead=overhead,
        gpu_mib=tuple(
            sizes.exact_mib(layout, run, on_gpu=on_gpu, gpu=gpu) + share * sum(overhead.values())
            for gpu, share in enumerate(shares)
        ),
        notes=tuple(notes),
        unknown=()
        if calibration and calibration.has_measured(run)
        else (*_not_modelled(layout, run), *unknown),
        certain_overhead={name: companion.certain_mib for name, companion in beside.items()},
    )


def _not_modelled(layout: MemoryLayout, run: RunShape) -> list[str]:
    reasons = []
    if layout.architecture in GRAPH_UNKNOWN:
        reasons.append(f"the compute buffer of {layout.architecture} depends on the build and the backend")
        if unfused := 4 * run.tokens_at_once * run.cells * layout.graph.indexer_scores / MIB:
            reasons[0] += f": where its indexer is not fused, that alone takes about {unfused:,.0f} MiB more"
    if not layout.graph.width and (run.split or not run.flash_attention):
        reasons.append("this sweep is too old to know the model's widths")
    if run.other_flags:
        reasons.append(
            f"the memory that {', '.join(name for name, _ in run.other_flags)} takes is not modelled"
        )
    return reasons
