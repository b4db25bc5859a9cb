"""What a run keeps in the host's memory. On a CPU, an APU or a DGX Spark, that is the GPU's memory too."""

import math
from collections.abc import Sequence
from contextlib import suppress

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.caches import CacheShape
from gpubench_ops.llama.memory.companions import draft_layout
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory.scratch import scratch
from gpubench_ops.llama.memory_sizes import MIB, RunShape, cache_cells, cell_bytes, exact_mib, output_bytes

# llama-server makes a checkpoint at the first and last user message, two near a prompt's end, and one every so often.
_CHECKPOINTS_A_REQUEST, _CHECKPOINT_TOKENS = 4, 8192


def beside_gpu_mib(layout: MemoryLayout, run: RunShape) -> float:
    """Returns the weights and caches that stay on the host, and its copy of the graph's inputs."""
    # An embedding that is also the output layer is in both memories, and a layout does not say whether it is.
    twice = (
        output_bytes(layout)
        if layout.weight_bytes - layout.gpu_weight_bytes < output_bytes(layout) / 2
        else 0
    )
    left = exact_mib(layout, run, on_gpu=False) - exact_mib(layout, run) + twice * bool(layout.layers) / MIB
    own = scratch(layout, run)
    return left + own.masks + own.logits + own.activations


def prompt_cache_mib(
    layout: MemoryLayout | None, run: RunShape, requests: Sequence[int] | None = None
) -> float:
    """Returns the most that llama-server saves of earlier prompts: its prompt cache, and its slots' checkpoints.

    `requests` are the tokens of each request that it will get. Without them it serves for ever.
    """
    if not run.server:
        return 0
    limit = math.inf if run.prompt_cache_mib < 0 else run.prompt_cache_mib
    if layout is None:
        return limit if math.isfinite(limit) else RunShape.prompt_cache_mib
    if requests is None:
        return limit + run.sequences * run.checkpoints * _saved_mib(layout, run, run.cells)[1]
    saved = [_saved_mib(layout, run, tokens) for tokens in requests]
    counts = [
        min(_CHECKPOINTS_A_REQUEST + tokens // _CHECKPOINT_TOKENS, run.checkpoints) for tokens in requests
    ]
    checkpoints = [count * checkpoint for count, (_, checkpoint) in zip(counts, saved, strict=True)]
    # A slot keeps its checkpoints when it is saved, and a later turn adds to those of the first.
    in_slots = 2 * sum(sorted(checkpoints)[-run.sequences :])
    return min(limit, sum(whole for whole, _ in saved) + sum(checkpoints)) + in_slots


def _saved_mib(layout: MemoryLayout, run: RunShape, tokens: int) -> tuple[float, float]:
    """Returns the size of a prompt's whole state, and of a checkpoint: the part that cannot be rolled back."""

    def size(cache: CacheShape, types: tuple[str, str]) -> float:
        return min(tokens / cache.tokens_a_cell, cache_cells(cache, run)[1]) * cell_bytes(cache, types)

    whole = layout.state_bytes + sum(layers * size(cache, run.cache_types) for cache, layers in layout.caches)
    windows = sum(layers * size(cache, run.cache_types) for cache, layers in layout.caches if cache.window)
    part, drafted = layout.state_bytes + windows * (not run.swa_full), 0.0
    if run.draft and run.draft.kind != "ngram":
        with suppress(InputError):  # the draft is then reported as not counted
            layers = layout.mtp_layers if run.draft.kind == "mtp" else draft_layout(run.draft).layers
            drafted = sum(
                layer.state_bytes + sum(size(cache, run.draft.cache_types) for cache in layer.caches)
                for layer in layers
            )
    return (whole + drafted) / MIB, (part + drafted) / MIB if part else 0
