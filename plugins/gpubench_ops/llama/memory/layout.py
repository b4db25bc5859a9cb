"""What a model needs memory for, worked out from its GGUF metadata."""

import re
from collections import Counter
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.metadata import GgufFacts, read_metadata
from gpubench_ops.llama.memory import architectures
from gpubench_ops.llama.memory.caches import CacheShape, caches_and_states
from gpubench_ops.llama.memory.graph import Graph, graph_of
from gpubench_ops.records import Record

_MOST_LAYERS = 4096
_INPUT_TENSORS = ("token_embd.", "position_embd.", "token_types.", "per_layer_token_embd.")


class UnknownArchitecture(InputError):
    """How this architecture caches tokens is not known, and a guess could be wrong several times over."""


class Layer(Record):
    weight_bytes: int
    expert_bytes: int  # the part of the weights that -ncmoe keeps on the host
    caches: tuple[CacheShape, ...]
    state_bytes: int


class MemoryLayout(Record):
    """What a model needs memory for. It is stored with a sweep, so that predictions need no model file."""

    architecture: str
    trained_context: int | None
    weight_bytes: int
    gpu_weight_bytes: int
    caches: tuple[tuple[CacheShape, int], ...]  # each shape with its number of layers
    state_bytes: int  # for each sequence
    layers: tuple[Layer, ...] = ()  # a sweep of release 0.1.0 has none
    mtp_layers: tuple[Layer, ...] = ()  # for multi-token prediction: they come last, and load only to draft
    graph: Graph

    def is_same_model(self, other: "MemoryLayout") -> bool:
        """Tells whether two layouts take the same memory. A renamed copy does, and another quantization does not."""
        exact = ("architecture", "weight_bytes", "caches", "state_bytes")
        return all(getattr(self, name) == getattr(other, name) for name in exact)


def layout_if_known(path: Path | str) -> MemoryLayout | None:
    """Returns None for an unknown architecture or an unreadable file, which a suite still tries to measure."""
    try:
        return memory_layout(read_metadata(path))
    except InputError:
        return None


def memory_layout(facts: GgufFacts) -> MemoryLayout:
    if facts.architecture not in architectures.UNDERSTOOD:
        cause = f"the memory layout of architecture {facts.architecture!r} is not known"
        cause += f"; its weights alone take {sum(t.size_bytes for t in facts.tensors) / 2**20:,.0f} MiB"
        raise UnknownArchitecture.at(facts.path, None, cause)
    blocks = facts.integer("block_count")
    layers = blocks - facts.integer("nextn_predict_layers", 0)
    if not 0 < layers <= blocks <= _MOST_LAYERS:
        raise InputError.at(facts.path, None, f"has {layers} layers; 1 to {_MOST_LAYERS} are possible")
    caches, states = caches_and_states(facts, layers)
    weights, gpu_weights = _weight_bytes(facts, layers)
    own, experts = _bytes_by_layer(facts, ""), _bytes_by_layer(facts, r"ffn_(up|down|gate|gate_up)_(ch|)exps")
    # A layer that drafts attends as the last of the others does, and at most to every token.
    drafting = [of_layer[0].replace(window=None) for of_layer in caches if of_layer][-1:]
    return MemoryLayout(
        architecture=facts.architecture,
        trained_context=facts.trained_context,
        weight_bytes=weights,
        gpu_weight_bytes=gpu_weights,
        caches=tuple(Counter(shape for of_layer in caches for shape in of_layer).items()),
        state_bytes=sum(states),
        graph=graph_of(facts, layers),
        mtp_layers=tuple(
            Layer(weight_bytes=own[at], expert_bytes=experts[at], caches=tuple(drafting), state_bytes=0)
            for at in range(layers, blocks)
        ),
        layers=tuple(
            Layer(
                weight_bytes=own[at],
                expert_bytes=experts[at],
                caches=caches[at],
                state_bytes=states[at],
            )
            for at in range(layers)
        ),
    )


def _bytes_by_layer(facts: GgufFacts, name_start: str) -> Counter[int]:
    sizes = Counter[int]()
    for tensor in facts.tensors:
        if block := re.match(rf"blk\.(\d+)\.{name_start}", tensor.name):
            sizes[int(block[1])] += tensor.size_bytes
    return sizes


def _weight_bytes(facts: GgufFacts, layers: int) -> tuple[int, int]:
    """Returns the bytes of all weights, and of those on the GPU.

    Input embeddings stay on the host, but the GPU gets a copy if they are also the output layer.
    """
    sizes = {
        tensor.name: tensor.size_bytes
        for tensor in facts.tensors
        if not (block := re.match(r"blk\.(\d+)\.", tensor.name)) or int(block[1]) < layers
    }
    if not sizes:
        raise InputError.at(facts.path, None, "holds no weights")
    on_gpu = sum(size for name, size in sizes.items() if not name.startswith(_INPUT_TENSORS))
    tied = 0 if "output.weight" in sizes else sizes.get("token_embd.weight", 0)
    return sum(sizes.values()), on_gpu + tied
