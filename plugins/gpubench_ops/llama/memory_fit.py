"""Answers "will it fit?" from a model's layout and whatever sweeps there are."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.host_side import beside_gpu_mib, prompt_cache_mib
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.prediction import Prediction, predict
from gpubench_ops.llama.memory.scratch import SLOT_LOGITS_BUILD
from gpubench_ops.llama.memory.sweep import SERVER_SUITE_NAME, SUITE_NAME, Sweep
from gpubench_ops.llama.memory_sizes import CONTEXT_STEP, LARGEST_CONTEXT, RunShape, exact_mib
from gpubench_ops.llama.settings import fits_itself
from gpubench_ops.records import Record

_ROUNDING_MIB = 0.01
# These can move any part of the model off the GPU, so not even a lower bound is known.
_MOVING_FLAGS = frozenset({"rpc", "tensor_buft_overrides", "n_cpu_ffn", "ncffn", "override_kv"})
PART_NAMES = {
    "compute": "compute buffer",
    "backend": "driver and backend",
    "calibrated": "compute and backend",
    "draft": "draft",
    "projector": "projector",
    "host": "the host's buffers",
    "prompt_cache": "prompt cache",
}


class GpuShare(Record):
    total_mib: float
    budget_mib: float | None


class Fit(Record):
    """A prediction, as the sum of four parts.

    `fits` and `max_context` are None without a budget. A `lower_bound` can show only that a run does not fit.
    """

    total_mib: float
    model_mib: float
    kv_mib: float
    recurrent_mib: float
    overhead_mib: float
    overhead_parts: dict[str, float]
    lower_bound: bool
    gpus: tuple[GpuShare, ...]
    memory: str  # "gpu", "host" when calibrated on a CPU, or "shared" when the GPU's memory is the host's
    calibrated_by: str | None
    budget_mib: float | None
    fits: bool | None
    max_context: int | None  # also None if no context is known to fit
    notes: tuple[str, ...]

    @property
    def parts(self) -> dict[str, float]:
        exact = {"weights": self.model_mib, "KV cache": self.kv_mib, "recurrent state": self.recurrent_mib}
        return exact | {PART_NAMES[name]: mib for name, mib in self.overhead_parts.items()}

    @property
    def memory_name(self) -> str:
        return "VRAM" if self.memory == "gpu" else f"{self.memory} memory"

    @property
    def largest(self) -> str:
        if self.max_context:
            fits = "is known to fit" if self.fits is None else "fits"
            return f"The largest context that {fits} is {self.max_context:,}."
        return "" if self.lower_bound or self.fits is None else "No context does."

    @property
    def conclusion(self) -> str:
        if self.budget_mib is None:
            return ""
        said = {True: "It fits", False: "It does not fit", None: "It may or may not fit"}[self.fits]
        room = " + ".join(f"{gpu.budget_mib:,.0f}" for gpu in self.gpus)
        return f"{said} in {room} MiB ({self.budget_mib / 1024:.4g} GB). {self.largest}".strip()


def will_it_fit(
    layout: MemoryLayout,
    run: RunShape,
    sweeps: Sequence[Sweep] = (),
    *,
    budget_mib: float | Sequence[float] | None = None,
    environment: str | None = None,
    host: str | None = None,
    shared_memory: bool = False,
    build: int | None = None,
) -> Fit:
    """Predicts a run's memory, and whether it fits a budget: one for each GPU, or a total that the split divides.

    Of several sweeps of the model, the one that predicts the most is used. A CPU sweep is used only if named.
    Without a sweep or llama.cpp's `build` number, sizes are a current build's, and only what fits in any build fits.
    """
    own = [sweep for sweep in sweeps if sweep.calibration.layout.is_same_model(layout)]
    chosen = _able_to_calibrate(run, own, environment, host)
    usable = [sweep for sweep in chosen if sweep.calibration.on_gpu] or (chosen if environment else [])
    sweep = max(usable, key=lambda s: predict(layout, run, s.calibration).total_mib, default=None)
    flags, suite = dict(run.other_flags), SERVER_SUITE_NAME if run.server else SUITE_NAME
    if not sweep and (flags.keys() & _MOVING_FLAGS or fits_itself(flags)):
        raise InputError(
            f"the memory that {', '.join(flags)} takes can only be measured: run the suite {suite} with these flags"
        )
    # A sweep under other flags still shows what kind of memory the environment has.
    like = [sweep] if sweep else [s for s in own if environment == s.environment and host in (None, s.host)]
    is_shared = shared_memory or any(s.shares_host_memory or not s.calibration.on_gpu for s in like)
    memory = "host" if sweep and not sweep.calibration.on_gpu else "shared" if is_shared else "gpu"
    budgets, (ceiling, failure) = _budgets(run, budget_mib), _least_failure(run, own, sweep)

    # Whether the build is an older one: as the sizes are given, and at worst.
    is_older = build is not None and build < SLOT_LOGITS_BUILD
    may_be_older = is_older or (build is None and not sweep)

    def at(context: int, older: bool = is_older) -> Prediction:
        return _with_host(layout, replace(run, context=context), sweep, memory, older)

    def exceeds(predicted: Prediction) -> bool:
        return any(mib > room for mib, room in zip(predicted.gpu_mib, budgets, strict=True))

    def fits(context: int) -> bool | None:
        # A driver can refuse one large buffer while memory is free, so a failure outranks the budget.
        if exceeds(at(context)) or (
            sweep and sweep.need_mib(replace(run, context=context), layout) >= ceiling
        ):
            return False
        worst = at(context, may_be_older)
        return None if worst.unknown or exceeds(worst) else True

    predicted = at(run.context)
    notes = [*predicted.unknown, *predicted.notes, *failure, *_left_out(layout, run, memory)]
    if more := at(run.context, may_be_older).total_mib - predicted.total_mib:
        notes.append(
            f"a build before {SLOT_LOGITS_BUILD} can take {more:,.0f} MiB more, and what fits allows for that;"
            " give yours with --build"
        )
    if predicted.unknown:
        notes.append(f"to know more than a lower bound, run the suite {suite} with these flags and sizes")
    if others := [other for other in chosen if other is not sweep]:
        notes.append(f"name an environment or host to use another sweep: {_labels(others)}")
    if max_context := _largest_context(layout, run, fits) if budgets else None:
        notes += [f"at the largest context, {note}" for note in at(max_context).notes if note not in notes]
    return Fit(
        total_mib=round(predicted.total_mib, 2),
        model_mib=round(predicted.model_mib, 2),
        kv_mib=round(predicted.kv_mib, 2),
        recurrent_mib=round(predicted.recurrent_mib, 2),
        overhead_mib=round(predicted.overhead_mib, 2),
        overhead_parts={name: round(mib, 2) for name, mib in predicted.overhead.items()},
        lower_bound=bool(predicted.unknown),
        gpus=tuple(
            GpuShare(total_mib=round(mib, 2), budget_mib=round(budgets[gpu], 2) if budgets else None)
            for gpu, mib in enumerate(predicted.gpu_mib)
        ),
        memory=memory,
        calibrated_by=sweep.label if sweep else None,
        budget_mib=round(math.fsum(budgets), 6) if budgets else None,
        fits=fits(run.context) if budgets else None,
        max_context=max_context,
        notes=tuple(notes),
    )


def _with_host(
    layout: MemoryLayout, run: RunShape, sweep: Sweep | None, memory: str, older: bool
) -> Prediction:
    """Adds what the host holds of the same memory. Of a run that is partly unknown, it keeps only what is certain."""
    predicted = predict(layout, run, sweep.calibration if sweep else None, older=older)
    added = {"host": beside_gpu_mib(layout, run)} if memory == "shared" else {}
    added |= {"prompt_cache": prompt_cache_mib(layout, run)} if memory != "gpu" and run.server else {}
    if unknown := predicted.unknown + ("the prompt cache has no limit",) * (math.inf in added.values()):
        certain = predicted.certain_overhead
        exact = [exact_mib(layout, run, on_gpu=memory != "host", gpu=gpu) for gpu in run.gpus]
        exact[0] += sum(certain.values()) * (not run.split)
        return replace(predicted, overhead=certain, gpu_mib=tuple(exact), notes=(), unknown=unknown)
    first, *others = predicted.gpu_mib
    return replace(
        predicted, overhead=predicted.overhead | added, gpu_mib=(first + sum(added.values()), *others)
    )


def _left_out(layout: MemoryLayout, run: RunShape, memory: str) -> list[str]:
    if memory != "gpu" or not (saved := prompt_cache_mib(layout, run)):
        return []
    most = "any amount" if math.isinf(saved) else f"up to {saved:,.0f} MiB"
    return [
        f"the server also saves {most} of prompts in the host's memory; on an APU, --shared-memory counts that"
    ]


def _budgets(run: RunShape, budget_mib: float | Sequence[float] | None) -> list[float]:
    """Returns each GPU's budget, or none."""
    if budget_mib is None:
        return []
    given = list(budget_mib) if isinstance(budget_mib, Sequence) else [budget_mib]
    for mib in (mib for mib in given if not (math.isfinite(mib) and mib > 0)):
        raise InputError(f"the budget must be a positive number of MiB, not {mib}")
    if len(given) == len(run.gpus):
        return given
    if len(given) != 1:
        raise InputError(
            f"{len(given)} budgets need a tensor_split of as many shares, not of {len(run.gpus)}"
        )
    return [given[0] * share / sum(run.split) for share in run.split]


def _least_failure(run: RunShape, own: Sequence[Sweep], sweep: Sweep | None) -> tuple[float, list[str]]:
    """Returns the least that a run like this one needed when it ran out of memory there, and a note of it."""
    failures = [
        (other.need_mib(failed), failed)
        for other in own
        if sweep and other.place == sweep.place
        for failed in other.out_of_memory
        if failed.split == run.split and other.calibration.applies_to(replace(failed, server=True))
    ]
    if not failures:
        return math.inf, []
    mib, failed = min(failures, key=lambda failure: failure[0])
    return mib - _ROUNDING_MIB, [
        f"the sweep ran out of memory at a context of {failed.context:,} (ubatch {failed.n_ubatch},"
        f" KV {failed.kv_type}), which needs {mib:,.0f} MiB"
    ]


def _largest_context(layout: MemoryLayout, run: RunShape, fits: Callable[[int], bool | None]) -> int | None:
    """Returns the largest context that is known to fit, up to the trained one."""
    step = CONTEXT_STEP * run.streams
    limit = min((layout.trained_context or LARGEST_CONTEXT) * run.streams, LARGEST_CONTEXT)
    contexts = range(step, max(limit, step) + 1, step)
    fitting = bisect_left(contexts, True, key=lambda context: not fits(context))
    return contexts[fitting - 1] if fitting else None


def _able_to_calibrate(
    run: RunShape, own: Sequence[Sweep], environment: str | None, host: str | None
) -> list[Sweep]:
    """Returns, of each GPU and environment that is asked for, the sweep that is most like the run."""
    wanted = [s for s in own if environment in (None, s.environment) and host in (None, s.host)]
    if (environment or host) and all(s.calibration.first.server > run.server for s in wanted):
        where = " on ".join(filter(None, (environment, host)))
        has = "only the server's, which needs --server" if wanted else _labels(own) or "none"
        raise InputError(f"this model has no sweep for {where}; it has: {has}")

    def likeness(sweep: Sweep) -> tuple[bool, ...]:
        first = sweep.calibration.first
        same = ("draft", "projector", "offload", "server", "cache_types", "n_ubatch", "sequences", "swa_full")
        return tuple(getattr(first, name) == getattr(run, name) for name in same)

    able = [sweep for sweep in wanted if sweep.calibration.applies_to(run)]
    return list({sweep.place: sweep for sweep in sorted(able, key=likeness)}.values())


def _labels(sweeps: Sequence[Sweep]) -> str:
    return "; ".join(dict.fromkeys(sweep.label for sweep in sweeps))
