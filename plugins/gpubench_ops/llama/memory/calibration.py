"""Learns from measured peaks what metadata cannot give: compute buffers and the backend's own memory.

That overhead is flat in the context and then rises, so one straight line misses it. It is interpolated
between neighbouring measurements instead, along each axis of the sweep.
"""

import statistics
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.companions import companions
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.scratch import PIPELINE_COPIES, Scratch, scratch_of_all
from gpubench_ops.llama.memory_sizes import MIB, RunShape, exact_mib

Curve = list[tuple[int, float]]

# For each pair of a ubatch token and a cache cell, builds keep an f16 mask, an f32 one, or both.
_SMALLEST_MASK_BYTES, _LARGEST_MASK_BYTES = 2, 6
_CUBLAS_MIB = 128  # CUDA loads cuBLAS only once a product needs it, which a smaller run may not
_SAME_SLOPE = 0.8  # a slope of this share of another counts as the same; a judgement, not fitted


@dataclass(frozen=True)
class Peak:
    run: RunShape
    mib: float


@dataclass(frozen=True)
class Overhead:
    """Memory beyond the weights and caches. `notes` say where it goes beyond what was measured."""

    mib: float
    notes: tuple[str, ...]


class Calibration:
    """One model's peaks in one environment: of the GPU's memory, or with `on_gpu=False` of the host's.

    `logits_for_slots` says that the build's server reserves logits for its slots alone. The peaks are the sum
    over so many `gpus`.
    """

    def __init__(
        self,
        layout: MemoryLayout,
        peaks: Iterable[Peak],
        *,
        on_gpu: bool = True,
        logits_for_slots: bool = False,
        gpus: int = 1,
        is_vulkan: bool = False,
    ) -> None:
        self._gpus, self._is_vulkan = gpus, is_vulkan
        self.layout, self.on_gpu, self._logits_for_slots = layout, on_gpu, logits_for_slots
        peaks = list(peaks)
        overheads: dict[RunShape, list[float]] = defaultdict(list)
        for peak in peaks:
            overheads[_rounded(peak.run)].append(peak.mib - exact_mib(layout, peak.run, on_gpu=on_gpu))
        if not overheads:
            raise InputError("a calibration needs at least one measured peak")
        self.first = min((peak.run for peak in peaks), key=lambda run: run.context)
        self._measured = {run: statistics.median(values) for run, values in overheads.items()}
        settings = Counter((run.n_ubatch, run.kv_type) for run in self._measured)
        (self._ubatch, self._kv_type), _ = settings.most_common(1)[0]
        self._by_context: Curve = sorted(
            (run.context, mib)
            for run, mib in self._measured.items()
            if (run.n_ubatch, run.kv_type) == (self._ubatch, self._kv_type)
        )

    def applies_to(self, run: RunShape) -> bool:
        """A draft or a projector can be added to what was measured. Nothing can be taken away from it."""
        first = self.first
        return (
            all(
                getattr(first, name) == getattr(run, name)
                for name in ("other_flags", "split", "flash_attention")
            )
            and first.server <= run.server
            and first.draft in (None, run.draft)
            and first.projector in (None, run.projector)
        )

    def has_measured(self, run: RunShape) -> bool:
        """Tells whether a run with all that this one loads, and at least as large, was measured."""
        first = self.first
        same = ("draft", "offload", "swa_full")
        # No suite sends an image, so a projector's largest buffer is never measured.
        is_alike = all(getattr(first, name) == getattr(run, name) for name in same) and not run.projector
        return (
            is_alike
            and run.sequences <= first.sequences
            and any(
                run.context <= one.context and run.n_ubatch <= one.n_ubatch and run.kv_type == one.kv_type
                for one in self._measured
            )
        )

    def overhead(self, run: RunShape) -> Overhead:
        found = self._of_server(run) if run.server else self._swept(run)
        notes = ["estimated: the sweep kept another part of the model on the host"] * (
            run.offload != self.first.offload
        )
        wanted, had = (
            companions(self.layout, one, older=not self._logits_for_slots) for one in (run, self.first)
        )
        notes += [f"estimated: the sweep had no {name}" for name in wanted if name not in had]
        measured = {
            name: one.certain_mib if name == "projector" else sum(one.mib) for name, one in had.items()
        }
        added = sum(max(sum(one.mib) - measured.get(name, 0), 0) for name, one in wanted.items())
        return Overhead(found.mib + added, (*found.notes, *notes))

    def _scratch(self, run: RunShape) -> Scratch:
        if self._gpus > 1 and not run.split and self.layout.layers:
            run = replace(run, split=(1,) * self._gpus)
        found = scratch_of_all(self.layout, run, older=not self._logits_for_slots)
        found = found if self._is_vulkan else replace(found, padding=0)
        return found if self.on_gpu else replace(found, conversion=0, staged=0, pool=0, filling=0)

    def _of_server(self, run: RunShape) -> Overhead:
        """A server is measured at one size, so what it takes beyond that is estimated."""
        first, notes = self.first, []
        if not first.server:
            notes.append(
                "estimated from llama-completion's sweep: the server suite would calibrate it better"
            )
        elif (run.cells, run.n_ubatch, run.sequences) != (first.cells, first.n_ubatch, first.sequences):
            notes.append(
                f"estimated: the server was measured at context {first.context:,}, ubatch {first.n_ubatch}"
            )
        if not self._logits_for_slots:
            notes.append("before build 9460, as here, the server reserves logits for a whole ubatch")
        wanted, had = self._scratch(run), self._scratch(first)
        # Fewer logits are a sure saving, less the activations that may have shared their place.
        saved = max(had.logits - wanted.logits - min(had.activations, wanted.activations), 0)
        if growth := wanted.beyond(had):
            growth += min(had.masks, had.logits)  # they too may have shared a place, and need not again
            growth += _CUBLAS_MIB * (self.on_gpu and not self._is_vulkan)
        return Overhead(self._measured[_rounded(first)] + growth - saved, tuple(notes))

    def _swept(self, run: RunShape) -> Overhead:
        """A sweep computes one ubatch, and some backends take their scratch memory only as the context fills."""
        found, wanted = self._interpolated(run), self._scratch(run)
        mib = found.mib
        if wanted.conversion:
            mib = max(mib, self._interpolated(replace(run, kv_type=self._kv_type)).mib + wanted.conversion)
        had = self._scratch(replace(run, offload=self.first.offload, swa_full=self.first.swa_full))
        return Overhead(mib + wanted.filling + wanted.beyond(had), found.notes)

    def _interpolated(self, run: RunShape) -> Overhead:
        notes = ["the sweep ran one sequence; several may need more scratch memory"] * (run.sequences > 1)
        run = _rounded(run)
        if run in self._measured:
            return Overhead(self._measured[run], tuple(notes))
        first, last = self._by_context[0][0], self._by_context[-1][0]
        if not first <= run.context <= last:
            notes.append(f"extrapolated: the sweep's contexts are from {first:,} to {last:,}")
        if run.n_ubatch != self._ubatch or run.kv_type != self._kv_type:
            notes.append("this mix of context, ubatch and KV type is put together from separate sweeps")
        mib = self._at_ubatch(run, notes) + self._kv_type_change(run, notes)
        return Overhead(mib, tuple(notes))

    def _at_context(self, context: int) -> float:
        last_context, last_mib = self._by_context[-1]
        if context <= last_context:
            return _interpolate(self._by_context, context)
        return last_mib + (context - last_context) * self._final_slope()

    def _final_slope(self) -> float:
        """Returns the slope past the last context: the last one if it has settled, else the steepest a mask can
        cause.
        """
        slopes = [0.0, 0.0, *_slopes(self._by_context)]
        copies = 1 if self._gpus == 1 else PIPELINE_COPIES * self._gpus
        mask_byte = copies * self._ubatch / MIB if self.layout.caches else 0.0
        rising = slopes[-1] >= _SAME_SLOPE * _SMALLEST_MASK_BYTES * mask_byte
        if rising and slopes[-2] >= _SAME_SLOPE * slopes[-1]:
            return slopes[-1]
        return max(slopes[-1], _LARGEST_MASK_BYTES * mask_byte)

    def _at_ubatch(self, run: RunShape, notes: list[str]) -> float:
        if run.n_ubatch == self._ubatch:
            return self._at_context(run.context)
        swept = [r for r in self._measured if r.n_ubatch != self._ubatch and r.kv_type == self._kv_type]
        if not swept:
            notes.append(f"estimated: the sweep has only ubatch {self._ubatch}")
            usual = self._scratch(replace(run, n_ubatch=self._ubatch))
            return self._at_context(run.context) + self._scratch(run).beyond(usual)
        context = statistics.mode(r.context for r in swept)
        curve = [(r.n_ubatch, self._measured[r]) for r in swept if r.context == context]
        curve = sorted([*curve, (self._ubatch, self._at_context(context))])
        (smallest, _), (largest, largest_mib) = curve[0], curve[-1]
        if not smallest <= run.n_ubatch <= largest:
            notes.append(f"extrapolated: the sweep's ubatches are from {smallest:,} to {largest:,}")
        mib = _interpolate(curve, run.n_ubatch)
        if run.n_ubatch > largest:
            mib = largest_mib + (run.n_ubatch - largest) * max(_slopes(curve)[-1], 0.0)
        # What grows with the context is the mask, which has a row for each token of the ubatch.
        growth = self._at_context(run.context) - self._at_context(context)
        return mib + growth * run.n_ubatch / self._ubatch

    def _kv_type_change(self, run: RunShape, notes: list[str]) -> float:
        if run.kv_type == self._kv_type:
            return 0.0
        changes = sorted(
            (r.context, mib - self._at_context(r.context))
            for r, mib in self._measured.items()
            if (r.n_ubatch, r.kv_type) == (self._ubatch, run.kv_type)
        )
        if not changes:
            notes.append(f"estimated: the sweep has no KV type {run.kv_type}")
            return 0.0
        # Some backends convert one layer's quantized cache to f16, which takes more as the context grows.
        context, change = changes[-1]
        if run.context > context and len(changes) > 1:
            return change + (run.context - context) * max(_slopes(changes)[-1], 0.0)
        return _interpolate(changes, run.context)


def _rounded(run: RunShape) -> RunShape:
    return RunShape(RunShape(run.context).cells, run.n_ubatch, run.kv_type)


def _slopes(curve: Sequence[tuple[int, float]]) -> list[float]:
    return [(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in pairwise(curve)]


def _interpolate(curve: Curve, x: int) -> float:
    """Interpolates linearly, and stays level beyond either end."""
    index = bisect_left(curve, x, key=lambda point: point[0])
    if index in (0, len(curve)):
        return curve[-1 if index else 0][1]
    (x0, y0), (x1, y1) = curve[index - 1], curve[index]
    return y0 + (y1 - y0) * (x - x0) / (x1 - x0)
