"""What each layer of a model keeps between tokens: KV caches and recurrent state."""

import math

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.metadata import GgufFacts
from gpubench_ops.llama.memory import architectures
from gpubench_ops.records import Record

_GEMMA3N_CACHED_LAYERS = 20
_MOST_PASSES = 64


class CacheShape(Record):
    """One layer's KV cache. With a `window`, it keeps only that many tokens and one ubatch."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None
    tokens_a_cell: int = 1
    never_unified: bool = False


def caches_and_states(facts: GgufFacts, layers: int) -> tuple[list[tuple[CacheShape, ...]], list[int]]:
    """Returns each layer's caches, and the bytes of its state for one sequence."""
    attends, recurs = _layer_kinds(facts, layers)
    shapes = _cache_shapes(facts, layers) if any(attends) else []
    indexers = _indexers(facts, layers)
    passes = max(facts.integer("num_loops", 1), 1)  # over the same layers, each with caches of its own
    if passes > _MOST_PASSES:
        raise InputError.at(facts.path, None, f"has {passes} loops; up to {_MOST_PASSES} are possible")
    caches = [(shapes[at], *indexers[at]) * passes if attends[at] else () for at in range(layers)]
    state = _state_floats(facts, layers) if any(recurs) else 0
    states = [4 * (recurs[at] * state + _own_state_floats(facts, layers, at)) for at in range(layers)]
    return caches, states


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
        interval = facts.integer("full_attention_interval", architectures.ATTENTION_AT_INTERVALS[name]) or 1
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
    latent = facts.architecture in architectures.LATENT_ATTENTION and facts.integer(
        "attention.key_length_mla", 0
    )
    is_compressed = facts.architecture == "deepseek4"
    return [
        CacheShape(
            heads=heads,
            never_unified=is_compressed,
            key_size=facts.integer("attention.key_length_swa", key) if window else key,
            value_size=0
            if latent or is_compressed
            else facts.integer("attention.value_length_swa", value)
            if window
            else value,
            window=window,
        )
        for heads, window in zip(_kv_heads(facts, layers), _windows(facts, layers), strict=True)
    ]


def _indexers(facts: GgufFacts, layers: int) -> list[tuple[CacheShape, ...]]:
    """For each layer, the cache of its sparse attention's indexer, should the layer attend at all."""
    name = facts.architecture
    if name == "deepseek4":  # beside its window, a layer keeps one compressed key for so many tokens
        return [
            tuple(
                CacheShape(heads=1, key_size=size, value_size=0, tokens_a_cell=ratio, never_unified=True)
                for size in _compressed_sizes(facts, ratio)
            )
            for ratio in facts.per_layer("attention.compress_ratios", layers)
        ]
    if name not in architectures.INDEXED or not facts.integer("attention.indexer.top_k", 0):
        return [()] * layers
    owns = [1] * layers
    if name == "minimax-m3":
        owns = [layer >= facts.integer("leading_dense_block_count", 0) for layer in range(layers)]
    elif name not in ("deepseek32", "qwen4exp") and facts.get("attention.indexer.types") is not None:
        owns = list(facts.per_layer("attention.indexer.types", layers))
    elif name == "glm-dsa" and (facts.trained_context or 0) >= 2**20:  # GLM 5.2
        owns = [layer < 2 or layer % 4 == 2 for layer in range(layers)]
    pooled = 3 if facts.integer("attention.indexer.kpool", 0) else 1  # a gate and a pooled key as well
    values = facts.integer("attention.value_length") if name == "minimax-m3" else 0
    shape = CacheShape(
        heads=1, key_size=pooled * facts.integer("attention.indexer.key_length"), value_size=values
    )
    return [
        (shape,) if own and not window else ()
        for own, window in zip(owns, _windows(facts, layers), strict=True)
    ]


def _compressed_sizes(facts: GgufFacts, ratio: int) -> list[int]:
    keys = {4: ("attention.key_length", "attention.indexer.key_length"), 128: ("attention.key_length",)}
    return [facts.integer(key) for key in keys.get(ratio, ())]


def _own_state_floats(facts: GgufFacts, layers: int, layer: int) -> int:
    """The state that only some layers have."""
    # Keys and scores that wait to be compressed; at 4 the groups overlap.
    if facts.architecture == "deepseek4":
        ratio = facts.per_layer("attention.compress_ratios", layers)[layer]
        return 2 * (16 if ratio == 4 else ratio) * sum(_compressed_sizes(facts, ratio))
    if isinstance(embedding := facts.get("ple.layers"), tuple) and layer in embedding:
        sizes = ("ple.ngram_size", "hyper_connection.count", "embedding_length")
        return max(facts.integer("ple.conv_kernel") - 1, 0) * math.prod(map(facts.integer, sizes))
    return 0


def _windows(facts: GgufFacts, layers: int) -> list[int | None]:
    if facts.architecture in ("lfm2", "deepseek4"):
        return [facts.integer("attention.sliding_window", 0) or None] * layers
    rule = architectures.SLIDING_WINDOW.get(facts.architecture)
    if rule is None or rule.only_with_layers not in (None, layers):
        return [None] * layers
    if not (size := facts.integer("attention.sliding_window", rule.default_size)):
        return [None] * layers
    key = "attention.sliding_window_pattern"
    if rule.period is None or isinstance(facts.get(key), tuple):
        slides = list(map(bool, facts.per_layer(key, layers)))
    else:
        period = facts.integer(key, rule.period)
        full = 0 if rule.full_layer_first else period - 1
        slides = [period == 0 or layer % period != full for layer in range(layers)]
    return [(rule.fixed_size or size) if sliding else None for sliding in slides]


def conv_channels(facts: GgufFacts) -> int:
    groups = 0 if facts.architecture in ("mamba", "jamba") else facts.integer("ssm.group_count", 0)
    return facts.integer("ssm.inner_size", 0) + 2 * groups * facts.integer("ssm.state_size", 0)


def _state_floats(facts: GgufFacts, layers: int) -> int:
    """One recurrent layer's convolution history and state."""
    if facts.architecture.startswith("lfm2"):
        return facts.integer("embedding_length") * max(facts.integer("shortconv.l_cache") - 1, 0)
    if facts.architecture in architectures.RWKV:
        rows = facts.integer("token_shift_count", 2) + facts.integer("wkv.head_size")
        return rows * facts.integer("embedding_length")
    heads = facts.per_layer("attention.head_count", layers, 0)[0]
    if facts.architecture == "minimax-01":
        return (
            heads
            * facts.integer("attention.key_length", facts.integer("embedding_length") // (heads or 1)) ** 2
        )
    history = max(facts.integer("ssm.conv_kernel") - 1, 0)
    if facts.architecture in architectures.DELTA_ATTENTION:
        size = facts.integer("kda.head_dim")
        return (3 * history + size) * size * heads
    return history * conv_channels(facts) + facts.integer("ssm.state_size") * facts.integer("ssm.inner_size")
