"""What a model needs memory for, worked out from its GGUF metadata."""

import re
from collections import Counter
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.metadata import GgufFacts, read_metadata
from gpubench_ops.llama.memory import architectures
from gpubench_ops.records import Record

_MOST_LAYERS = 4096
_INPUT_TENSORS = ("token_embd.", "position_embd.", "token_types.", "per_layer_token_embd.")
_GEMMA3N_CACHED_LAYERS = 20


class UnknownArchitecture(InputError):
    """How this architecture caches tokens is not known, and a guess could be wrong several times over."""


class CacheShape(Record):
    """One layer's KV cache. With a `window`, it keeps only that many tokens and one ubatch."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None


class MemoryLayout(Record):
    """What a model needs memory for. It is stored with a sweep, so that predictions need no model file."""

    architecture: str
    trained_context: int | None
    weight_bytes: int
    gpu_weight_bytes: int
    caches: tuple[tuple[CacheShape, int], ...]  # each shape with its number of layers
    state_bytes: int  # for each sequence
    activation_bytes: int  # for each token of a ubatch; the only estimate here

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
        raise UnknownArchitecture.at(facts.path, None, cause)
    # Layers for multi-token prediction come last, and are loaded only for speculative decoding.
    layers = facts.integer("block_count") - facts.integer("nextn_predict_layers", 0)
    if not 0 < layers <= _MOST_LAYERS:
        raise InputError.at(facts.path, None, f"has {layers} layers; 1 to {_MOST_LAYERS} are possible")
    attends, recurs = _layer_kinds(facts, layers)
    shapes = _cache_shapes(facts, layers) if any(attends) else []
    weights, gpu_weights = _weight_bytes(facts, layers)
    return MemoryLayout(
        architecture=facts.architecture,
        trained_context=facts.trained_context,
        weight_bytes=weights,
        gpu_weight_bytes=gpu_weights,
        caches=tuple(Counter(shape for shape, used in zip(shapes, attends, strict=False) if used).items()),
        state_bytes=4 * sum(recurs) * _state_floats(facts, layers) if any(recurs) else 0,
        activation_bytes=4 * _activation_floats(facts, layers),
    )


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


def _kv_heads(facts: GgufFacts, layers: int) -> tuple[int, ...]:
    grouped = facts.get("attention.head_count_kv") is not None
    return facts.per_layer("attention.head_count_kv" if grouped else "attention.head_count", layers)


def _layer_kinds(facts: GgufFacts, layers: int) -> tuple[list[bool], list[bool]]:
    """For each layer, whether it has a KV cache of its own and whether it has a recurrent state."""
    name = facts.architecture
    if name in architectures.ALL_RECURRENT:
        return [False] * layers, [True] * layers
    if name in architectures.BOTH_IN_EVERY_LAYER:
        return [True] * layers, [True] * layers
    if name in architectures.ATTENTION_AT_INTERVALS:
        interval = facts.integer("full_attention_interval", 4) or 1
        recurs = [(layer + 1) % interval != 0 for layer in range(layers)]
        if facts.get("attention.recurrent_layers") is not None:
            recurs = list(map(bool, facts.per_layer("attention.recurrent_layers", layers)))
        return [not recurrent for recurrent in recurs], recurs
    heads = _kv_heads(facts, layers)
    if name in architectures.RECURRENT_WITHOUT_KV_HEADS:
        return [count > 0 for count in heads], [count == 0 for count in heads]
    if name in architectures.ONE_BLOCK_A_LAYER:
        blocks = list(zip(heads, facts.per_layer("feed_forward_length", layers, 0), strict=True))
        return [count > 0 and not width for count, width in blocks], [block == (0, 0) for block in blocks]
    # Gemma's later layers read the caches of earlier ones.
    shared = facts.integer("attention.shared_kv_layers", 0) if name == "gemma4" else 0
    cached = _GEMMA3N_CACHED_LAYERS if name == "gemma3n" else layers - shared
    return [layer < cached for layer in range(layers)], [False] * layers


def _cache_shapes(facts: GgufFacts, layers: int) -> list[CacheShape]:
    query_heads = facts.per_layer("attention.head_count", layers)
    usual = facts.integer("embedding_length") // (next(filter(None, query_heads), 1))
    key, value = facts.integer("attention.key_length", usual), facts.integer("attention.value_length", usual)
    if facts.architecture in architectures.LATENT_ATTENTION and facts.integer("attention.key_length_mla", 0):
        value = 0
    return [
        CacheShape(
            heads=heads,
            key_size=facts.integer("attention.key_length_swa", key) if window else key,
            value_size=facts.integer("attention.value_length_swa", value) if window else value,
            window=window,
        )
        for heads, window in zip(_kv_heads(facts, layers), _windows(facts, layers), strict=True)
    ]


def _windows(facts: GgufFacts, layers: int) -> list[int | None]:
    if facts.architecture == "lfm2":
        return [facts.integer("attention.sliding_window", 0) or None] * layers
    rule = architectures.SLIDING_WINDOW.get(facts.architecture)
    if rule is None or not (size := facts.integer("attention.sliding_window", rule.default_size)):
        return [None] * layers
    key = "attention.sliding_window_pattern"
    if rule.period is None or isinstance(facts.get(key), tuple):
        slides = list(map(bool, facts.per_layer(key, layers)))
    else:
        period = facts.integer(key, rule.period)
        full = 0 if rule.full_layer_first else period - 1
        slides = [period == 0 or layer % period != full for layer in range(layers)]
    return [(rule.fixed_size or size) if sliding else None for sliding in slides]


def _conv_channels(facts: GgufFacts) -> int:
    groups = 0 if facts.architecture in ("mamba", "jamba") else facts.integer("ssm.group_count", 0)
    return facts.integer("ssm.inner_size", 0) + 2 * groups * facts.integer("ssm.state_size", 0)


def _state_floats(facts: GgufFacts, layers: int) -> int:
    """One recurrent layer's convolution history and state."""
    if facts.architecture.startswith("lfm2"):
        return facts.integer("embedding_length") * max(facts.integer("shortconv.l_cache") - 1, 0)
    history = max(facts.integer("ssm.conv_kernel") - 1, 0)
    if facts.architecture == "kimi-linear":
        size, heads = facts.integer("kda.head_dim"), facts.per_layer("attention.head_count", layers)[0]
        return (3 * history + size) * size * heads
    return history * _conv_channels(facts) + facts.integer("ssm.state_size") * facts.integer("ssm.inner_size")


def _activation_floats(facts: GgufFacts, layers: int) -> int:
    """The graph's widest moment: the logits, or three copies of a layer's widest tensor."""
    width = facts.integer("embedding_length")
    experts = max(facts.per_layer("expert_used_count", layers, 0))
    widest = max(
        *facts.per_layer("feed_forward_length", layers, 0),
        experts * max(facts.per_layer("expert_feed_forward_length", layers, 0)),
        _conv_channels(facts),
    )
    return max(facts.vocabulary_size + 3 * width, 3 * widest + 5 * width)
