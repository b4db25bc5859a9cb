"""How much memory a llama.cpp run takes, and the largest context that fits a budget."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory import sizes as memory_sizes
from gpubench_ops.llama.memory.calibration import Calibration, Overhead
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.sizes import CONTEXT_STEP, LARGEST_CONTEXT, RunShape

_UNCALIBRATED = (
    "not calibrated: the compute buffer is an estimate, and the driver's own memory "
    "(up to several hundred MiB) is left out"
)


@dataclass(frozen=True)
class Prediction:
    """A run's memory. `overhead_mib` is the compute buffer and, when calibrated, all else that the process holds."""

    model_mib: float
    kv_mib: float
    recurrent_mib: float
    overhead_mib: float
    notes: tuple[str, ...]

    @property
    def total_mib(self) -> float:
        return self.model_mib + self.kv_mib + self.recurrent_mib + self.overhead_mib


def predict(layout: MemoryLayout, run: RunShape, calibration: Calibration | None = None) -> Prediction:
    """Predicts a run's memory on the GPU, or on the host if the calibration was measured there."""
    estimate = Overhead(memory_sizes.estimated_compute_mib(layout, run), (_UNCALIBRATED,))
    overhead = calibration.overhead(run) if calibration else estimate
    notes, on_gpu = list(overhead.notes), calibration.on_gpu if calibration else True
    if layout.trained_context and run.context > layout.trained_context * run.sequences:
        notes.append(f"the model was trained for a context of {layout.trained_context:,}")
    return Prediction(
        model_mib=memory_sizes.model_mib(layout, run, on_gpu=on_gpu),
        kv_mib=memory_sizes.kv_mib(layout, run, on_gpu=on_gpu),
        recurrent_mib=memory_sizes.recurrent_mib(layout, run, on_gpu=on_gpu),
        overhead_mib=overhead.mib,
        notes=tuple(notes),
    )


def largest_context(
    layout: MemoryLayout,
    run: RunShape,
    budget_mib: float,
    calibration: Calibration | None = None,
) -> int | None:
    """Returns the largest context that fits a budget, up to the trained one, or None if none fits."""
    if not (math.isfinite(budget_mib) and budget_mib > 0):
        raise InputError(f"the budget must be a positive number of MiB, not {budget_mib}")
    step = CONTEXT_STEP * run.streams
    limit = min((layout.trained_context or LARGEST_CONTEXT) * run.streams, LARGEST_CONTEXT)
    contexts = range(step, max(limit, step) + 1, step)

    def total_mib(context: int) -> float:
        return predict(layout, replace(run, context=context), calibration).total_mib

    fitting = bisect_right(contexts, budget_mib, key=total_mib)
    return contexts[fitting - 1] if fitting else None
