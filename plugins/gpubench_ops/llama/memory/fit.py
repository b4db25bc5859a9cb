"""Answers "will it fit?" from a model's layout and whatever sweeps there are."""

from collections.abc import Sequence
from dataclasses import replace

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.prediction import largest_context, predict
from gpubench_ops.llama.memory.sizes import CONTEXT_STEP, RunShape
from gpubench_ops.llama.memory.sweep import Sweep
from gpubench_ops.records import Record


class Fit(Record):
    """A prediction, as the sum of four parts. `fits` and `max_context` are None without a budget."""

    total_mib: float
    model_mib: float
    kv_mib: float
    recurrent_mib: float
    overhead_mib: float
    memory: str  # "gpu", or "host" when calibrated on a CPU
    calibrated_by: str | None
    budget_mib: float | None
    fits: bool | None
    max_context: int | None  # also None if no context fits
    notes: tuple[str, ...]


def will_it_fit(
    layout: MemoryLayout,
    run: RunShape,
    sweeps: Sequence[Sweep] = (),
    *,
    budget_mib: float | None = None,
    environment: str | None = None,
    host: str | None = None,
) -> Fit:
    """Predicts a run's memory, and whether it fits a budget.

    Of several sweeps of the model, the one that predicts the most is used. A CPU sweep is used only if named.
    """
    own = [sweep for sweep in sweeps if sweep.calibration.layout.is_same_model(layout)]
    chosen = [s for s in own if environment in (None, s.environment) and host in (None, s.host)]
    if not chosen and (environment or host):
        where = " on ".join(filter(None, (environment, host)))
        raise InputError(f"this model has no sweep for {where}; it has: {_labels(own) or 'none'}")
    usable = [sweep for sweep in chosen if sweep.calibration.on_gpu] or (chosen if environment else [])
    sweep = max(usable, key=lambda s: predict(layout, run, s.calibration).total_mib, default=None)
    calibration = sweep.calibration if sweep else None
    predicted = predict(layout, run, calibration)
    notes = list(predicted.notes)
    if others := [other for other in chosen if other is not sweep]:
        notes.append(f"name an environment or host to use another sweep: {_labels(others)}")
    # A driver can refuse one large buffer while memory is free, so a failure outranks the arithmetic.
    failed_context = sweep.failed_context(run) if sweep else None
    if failed_context:
        notes.append(f"the sweep ran out of memory at a context of {failed_context:,}")
    fits = max_context = None
    if budget_mib is not None:
        below = failed_context and max(failed_context - CONTEXT_STEP + 1, 1)
        max_context = largest_context(layout, run, budget_mib, calibration, below=below)
        fits = predicted.total_mib <= budget_mib and not (below and run.context >= below)
    if max_context:
        at_most = predict(layout, replace(run, context=max_context), calibration)
        notes += [f"at the largest context, {note}" for note in at_most.notes if note not in notes]
    return Fit(
        total_mib=round(predicted.total_mib, 2),
        model_mib=round(predicted.model_mib, 2),
        kv_mib=round(predicted.kv_mib, 2),
        recurrent_mib=round(predicted.recurrent_mib, 2),
        overhead_mib=round(predicted.overhead_mib, 2),
        memory="host" if calibration and not calibration.on_gpu else "gpu",
        calibrated_by=sweep.label if sweep else None,
        budget_mib=budget_mib,
        fits=fits,
        max_context=max_context,
        notes=tuple(notes),
    )


def _labels(sweeps: Sequence[Sweep]) -> str:
    return "; ".join(sweep.label for sweep in sweeps)
