"""What a run loads beside its model: a draft model, the layers for multi-token prediction, and a projector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.metadata import GgufFacts, read_metadata
from gpubench_ops.llama.memory.architectures import GRAPH_UNKNOWN
from gpubench_ops.llama.memory.layout import MemoryLayout, memory_layout
from gpubench_ops.llama.memory.scratch import GAPS, scratch
from gpubench_ops.llama.memory_sizes import (
    MIB,
    Draft,
    Offload,
    Projector,
    RunShape,
    cache_bytes,
    exact_mib,
    layers_on,
    weight_bytes_on_gpu,
)

_BACKEND_MIB = 64  # each has a backend of its own, with a stream and cuBLAS's workspace
_QWEN_IMAGE_TOKENS = 4096


@dataclass(frozen=True)
class Companion:
    """MiB on each GPU. With a reason why the rest is `unknown`, only what is certain."""

    mib: tuple[float, ...]
    certain_mib: float = 0  # its weights and caches, on all of them
    unknown: str | None = None


def companions(layout: MemoryLayout, run: RunShape, *, older: bool = False) -> dict[str, Companion]:
    def tried(what: str, size: Callable[[], Companion]) -> Companion:
        try:
            return size()
        except InputError as error:
            return Companion((0,) * len(run.gpus), unknown=f"the {what} is not counted: {error}")

    found = {}
    if (draft := run.draft) and draft.kind != "ngram":
        found["draft"] = tried("draft", lambda: _draft(layout, run, draft, older))
    if (projector := run.projector) and projector.on_gpu:
        found["projector"] = tried("projector", lambda: _projector(run, projector))
    return found


def _facts(path: str) -> GgufFacts:
    return _read(path, Path(path).stat().st_mtime_ns if Path(path).is_file() else 0)


@lru_cache(maxsize=8)  # the search for the largest context asks many times
def _read(path: str, _modified: int) -> GgufFacts:
    return read_metadata(path)


def draft_run(run: RunShape, draft: Draft) -> RunShape:
    """A draft has the model's context, slots and GPUs, but KV types of its own."""
    keys, values = draft.cache_types
    offload = run.offload if draft.kind == "mtp" else Offload(kv_on_host=run.offload.kv_on_host)
    return replace(run, kv_type=keys, value_type=values, offload=offload, draft=None, projector=None)


def draft_layout(draft: Draft) -> MemoryLayout:
    return memory_layout(_facts(draft.path))


def _draft(layout: MemoryLayout, run: RunShape, draft: Draft, older: bool) -> Companion:
    run = draft_run(run, draft)
    if draft.kind == "mtp":
        exact = [_mtp_mib(layout, run, gpu) for gpu in run.gpus]
    else:
        layout = draft_layout(draft)
        exact = [exact_mib(layout, run, gpu=gpu) for gpu in run.gpus]
    if layout.architecture in GRAPH_UNKNOWN:
        return Companion(tuple(exact), sum(exact), "the size of the draft's graph is not known")
    sizes = (exact[gpu] + scratch(layout, run, gpu, older=older).mib + _BACKEND_MIB for gpu in run.gpus)
    return Companion(tuple(sizes), sum(exact))


def _mtp_mib(layout: MemoryLayout, run: RunShape, gpu: int) -> float:
    if not layout.mtp_layers:
        raise InputError("the model, or its stored sweep, has no layers for multi-token prediction")
    there = layers_on(layout, run, gpu)
    return (
        sum(
            weight_bytes_on_gpu(layer, at, run.offload)
            + sum(cache_bytes(cache, run) for cache in layer.caches if not run.offload.kv_on_host)
            for at, layer in enumerate(layout.mtp_layers, len(layout.layers))
            if at in there
        )
        / MIB
    )


def _projector(run: RunShape, projector: Projector) -> Companion:
    """It is on the first GPU. Its buffer grows when the largest image comes, well beyond what a start reserves."""
    facts, others = _facts(projector.path), (0,) * (len(run.gpus) - 1)
    weights = sum(tensor.size_bytes for tensor in facts.tensors) / MIB
    kind = facts.get("projector_type")
    if kind == "gemma3":
        patches = (facts.integer("vision.image_size") // (facts.integer("vision.patch_size") or 1)) ** 2
    elif kind == "qwen3vl_merger":
        merged = facts.integer("vision.spatial_merge_size", 2) ** 2
        patches = merged * (projector.image_tokens or _QWEN_IMAGE_TOKENS)
    else:
        kind = kind or facts.get("vision.projector_type") or facts.architecture
        return Companion((weights, *others), weights, f"the graph of a {kind} projector is not known")
    width, feed = facts.integer("vision.embedding_length"), facts.integer("vision.feed_forward_length")
    # Features are taken from several layers, at a quarter of the patches, and copied as they are joined.
    outputs = 1 + sum(tensor.name.endswith("fc2.weight") for tensor in facts.tensors)
    floats = max(2 * feed, 6 * width) + 4 * width + outputs * facts.integer("vision.projection_dim") / 2
    floats += 0 if run.flash_attention else 1.5 * patches * facts.integer("vision.attention.head_count")
    pool = 2 * (width + feed)  # a product's operand and result, as f16
    return Companion((weights + patches * (4 * GAPS * floats + pool) / MIB + _BACKEND_MIB, *others), weights)
