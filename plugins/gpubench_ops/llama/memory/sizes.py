"""The sizes of llama.cpp's buffers for one way of running a model, with flash attention on."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.caches import CacheShape
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.records import Scalar

MIB = 1 << 20
CONTEXT_STEP = 256  # llama.cpp rounds every cache up to this
LARGEST_CONTEXT = 1 << 30
MOST_SEQUENCES = 256
SERVER_SLOTS = 4  # unless it is told a number, llama-server has so many, in one unified cache
# Values in a block, and its bytes.
KV_TYPES = {
    "f32": (1, 4),
    "f16": (1, 2),
    "bf16": (1, 2),
    "q8_0": (32, 34),
    "q5_1": (32, 24),
    "q5_0": (32, 22),
    "q4_1": (32, 20),
    "q4_0": (32, 18),
    "iq4_nl": (32, 18),
}


@dataclass(frozen=True)
class Offload:
    """What of a model stays on the host: llama.cpp's -ngl, -ncmoe and -nkvo."""

    gpu_layers: int | None = None  # None for all
    cpu_moe_layers: int = 0
    kv_on_host: bool = False


@dataclass(frozen=True)
class RunShape:
    """llama.cpp's -c, -ub, -ctk and -np. The sequences divide the context among them, unless it is `unified`."""

    context: int
    n_ubatch: int = 512
    kv_type: str = "f16"
    sequences: int = 1
    _: KW_ONLY
    server: bool = False
    unified: bool = False
    value_type: str | None = None  # -ctv, where it is not `kv_type`
    swa_full: bool = False
    offload: Offload = Offload()
    other_flags: tuple[tuple[str, Scalar], ...] = ()  # those whose effect only a measurement can give

    def __post_init__(self) -> None:
        limits = {"context": LARGEST_CONTEXT, "n_ubatch": LARGEST_CONTEXT, "sequences": MOST_SEQUENCES}
        for name, limit in limits.items():
            if not 1 <= getattr(self, name) <= limit:
                raise InputError(f"{name} must be from 1 to {limit:,}, not {getattr(self, name)}")
        for name in (name for name in self.cache_types if name not in KV_TYPES):
            raise InputError(f"no KV type {name!r}; choose from {', '.join(KV_TYPES)}")

    @property
    def cache_types(self) -> tuple[str, str]:
        return self.kv_type, self.value_type or self.kv_type

    @property
    def streams(self) -> int:
        """The number of separate caches."""
        return 1 if self.unified else self.sequences

    @property
    def cells(self) -> int:
        """Tokens that one stream's cache holds."""
        return padded(padded(self.context) // self.streams)

    @property
    def tokens_at_once(self) -> int:
        return min(self.n_ubatch, self.context)


def padded(tokens: int) -> int:
    return -(-tokens // CONTEXT_STEP) * CONTEXT_STEP


def can_cache_as(layout: MemoryLayout, kv_type: str) -> bool:
    block, _ = KV_TYPES[kv_type]
    return not any(cache.key_size % block or cache.value_size % block for cache, _ in layout.caches)


def _layers_on_gpu(layout: MemoryLayout, offload: Offload) -> range:
    """The output layer goes to the GPU first, and then the others from the last one back."""
    if not layout.layers:
        raise InputError(
            "this sweep is too old to tell the layers apart: ask with the model file, or sweep again"
        )
    count = len(layout.layers)
    return range(0 if offload.gpu_layers is None else max(count + 1 - offload.gpu_layers, 0), count)


def model_mib(layout: MemoryLayout, run: RunShape, *, on_gpu: bool = True) -> float:
    if not on_gpu:
        return layout.weight_bytes / MIB
    if run.offload == Offload():
        return layout.gpu_weight_bytes / MIB
    there, experts_from = _layers_on_gpu(layout, run.offload), run.offload.cpu_moe_layers
    on_host = sum(
        layer.weight_bytes if at not in there else layer.expert_bytes * (at < experts_from)
        for at, layer in enumerate(layout.layers)
    )
    return 0 if run.offload.gpu_layers == 0 else (layout.gpu_weight_bytes - on_host) / MIB


def _cached(
    layout: MemoryLayout, run: RunShape, on_gpu: bool
) -> tuple[Iterable[tuple[CacheShape, int]], float]:
    """Returns the caches in the memory that is asked about, and the bytes of one sequence's state there."""
    if not on_gpu or run.offload == Offload():
        return layout.caches, layout.state_bytes
    there = [layout.layers[at] for at in _layers_on_gpu(layout, run.offload) if not run.offload.kv_on_host]
    return [(cache, 1) for layer in there for cache in layer.caches], sum(one.state_bytes for one in there)


def kv_mib(layout: MemoryLayout, run: RunShape, *, on_gpu: bool = True) -> float:
    for name in (name for name in run.cache_types if not can_cache_as(layout, name)):
        block = KV_TYPES[name][0]
        raise InputError(f"this model's cache cannot be {name}: its head size is no multiple of {block}")
    key_bytes, value_bytes = (KV_TYPES[name][1] / KV_TYPES[name][0] for name in run.cache_types)
    total = 0.0
    for cache, layers in _cached(layout, run, on_gpu)[0]:
        streams = run.sequences if cache.never_unified else run.streams
        cells = padded(-(-run.cells // cache.tokens_a_cell))
        if cache.window and not run.swa_full:
            cells = min(cells, padded(cache.window * (run.sequences // streams) + run.tokens_at_once))
        cell_bytes = cache.heads * (cache.key_size * key_bytes + cache.value_size * value_bytes)
        total += streams * layers * cells * cell_bytes
    return total / MIB


def recurrent_mib(layout: MemoryLayout, run: RunShape, *, on_gpu: bool = True) -> float:
    return run.sequences * _cached(layout, run, on_gpu)[1] / MIB


def exact_mib(layout: MemoryLayout, run: RunShape, *, on_gpu: bool = True) -> float:
    """Returns the weights, KV cache and recurrent state, which the metadata gives exactly."""
    return sum(part(layout, run, on_gpu=on_gpu) for part in (model_mib, kv_mib, recurrent_mib))


def estimated_compute_mib(layout: MemoryLayout, run: RunShape) -> float:
    """Estimates the activations and the attention mask. The true size depends on the backend and the build."""
    cells = run.cells if layout.caches else 0
    if run.server and layout.hidden_bytes:
        # Since build 9460 a server reserves logits for its slots, and not for each token of a ubatch.
        hidden = run.tokens_at_once * (layout.hidden_bytes + 2 * cells)
        return max(hidden, run.sequences * layout.activation_bytes) / MIB
    return run.tokens_at_once * (layout.activation_bytes + 4 * cells) / MIB


def older_compute_mib(layout: MemoryLayout, run: RunShape) -> float:
    """Estimates the same for a build that reserves a ubatch's logits, and casts an f32 mask to f16.

    The masks are gone before the logits are made, so the buffer is flat in the context until they outgrow those.
    """
    if not layout.hidden_bytes:
        return estimated_compute_mib(layout, run)
    masks = 6 * run.cells if layout.caches else 0
    return run.tokens_at_once * max(layout.activation_bytes, layout.hidden_bytes + masks) / MIB
