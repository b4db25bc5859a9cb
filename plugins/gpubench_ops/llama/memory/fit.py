"""Answers "will it fit?" from a model's layout and whatever sweeps there are."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.prediction import largest_context, predict
from gpubench_ops.llama.memory.sizes import RunShape
from gpubench_ops.llama.memory.sweep import Sweep
from gpubench_ops.records import Record

_ROUNDING_MIB = 0.01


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
    chosen = _able_to_calibrate(run, own, environment, host)
    usable = [sweep for sweep in chosen if sweep.calibration.on_gpu] or (chosen if environment else [])
    sweep = max(usable, key=lambda s: predict(layout, run, s.calibration).total_mib, default=None)
    if run.other_flags and not sweep:
        names, suite = (
            ", ".join(name for name, _ in run.other_flags),
            "server" if run.server else "llama_memory",
        )
        raise InputError(
            f"the memory that {names} takes can only be measured: run the suite {suite} with these flags"
        )
    calibration = sweep.calibration if sweep else None
    predicted = predict(layout, run, calibration)
    notes = list(predicted.notes)
    if others := [other for other in chosen if other is not sweep]:
        notes.append(f"name an environment or host to use another sweep: {_labels(others)}")
    # A driver can refuse one large buffer while memory is free, so a failure outranks the budget.
    failures = [
        (s.need_mib(one), one) for s in own if sweep and s.place == sweep.place for one in s.out_of_memory
    ]
    ceiling, failed = min(failures, key=lambda failure: failure[0], default=(math.inf, None))
    if failed:
        notes.append(
            f"the sweep ran out of memory at a context of {failed.context:,} (ubatch {failed.n_ubatch},"
            f" KV {failed.kv_type}), which needs {ceiling:,.0f} MiB"
        )
    fits = max_context = None
    if budget_mib is not None:
        room = min(budget_mib, ceiling - _ROUNDING_MIB)
        max_context = largest_context(
            layout, run, room if math.isfinite(budget_mib) else budget_mib, calibration
        )
        fits = predicted.total_mib <= room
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


def _able_to_calibrate(
    run: RunShape, own: Sequence[Sweep], environment: str | None, host: str | None
) -> list[Sweep]:
    """Returns, of each GPU and environment that is asked for, the sweep that is most like the run."""
    wanted = [s for s in own if environment in (None, s.environment) and host in (None, s.host)]
    able = [
        s
        for s in wanted
        if s.calibration.first.other_flags == run.other_flags and s.calibration.first.server <= run.server
    ]
    if not able and (environment or host) and not run.other_flags:
        where = " on ".join(filter(None, (environment, host)))
        has = "only the server's, which needs --server" if wanted else _labels(own) or "none"
        raise InputError(f"this model has no sweep for {where}; it has: {has}")

    def likeness(sweep: Sweep) -> tuple[bool, ...]:
        first = sweep.calibration.first
        same = ("offload", "server", "cache_types", "n_ubatch", "sequences", "swa_full")
        return tuple(getattr(first, name) == getattr(run, name) for name in same)

    return list({sweep.place: sweep for sweep in sorted(able, key=likeness)}.values())


def _labels(sweeps: Sequence[Sweep]) -> str:
    return "; ".join(dict.fromkeys(sweep.label for sweep in sweeps))
