"""The sizes of llama.cpp's buffers for one way of running a model, with flash attention on."""

from dataclasses import dataclass

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.layout import MemoryLayout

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
class RunShape:
    """llama.cpp's -c, -ub, -ctk and -ctv, and -np. The sequences divide the context among them."""

    context: int
    n_ubatch: int = 512
    kv_type: str = "f16"
    sequences: int = 1

    def __post_init__(self) -> None:
        limits = {"context": LARGEST_CONTEXT, "n_ubatch": LARGEST_CONTEXT, "sequences": MOST_SEQUENCES}
        for name, limit in limits.items():
            if not 1 <= getattr(self, name) <= limit:
                raise InputError(f"{name} must be from 1 to {limit:,}, not {getattr(self, name)}")
        if self.kv_type not in KV_TYPES:
            raise InputError(f"no KV type {self.kv_type!r}; choose from {', '.join(KV_TYPES)}")

    @property
    def cells(self) -> int:
        """Tokens that one sequence's cache holds."""
        return padded(padded(self.context) // self.sequences)

    @property
    def tokens_at_once(self) -> int:
        return min(self.n_ubatch, self.context)


def padded(tokens: int) -> int:
    return -(-tokens // CONTEXT_STEP) * CONTEXT_STEP


def can_cache_as(layout: MemoryLayout, kv_type: str) -> bool:
    block, _ = KV_TYPES[kv_type]
    return not any(cache.key_size % block or cache.value_size % block for cache, _ in layout.caches)


def model_mib(layout: MemoryLayout, *, on_gpu: bool = True) -> float:
    return (layout.gpu_weight_bytes if on_gpu else layout.weight_bytes) / MIB


def kv_mib(layout: MemoryLayout, run: RunShape) -> float:
    block, block_bytes = KV_TYPES[run.kv_type]
    if not can_cache_as(layout, run.kv_type):
        raise InputError(
            f"this model's cache cannot be {run.kv_type}: its head size is no multiple of {block}"
        )
    values = 0
    for cache, layers in layout.caches:
        cells = min(run.cells, padded(cache.window + run.tokens_at_once)) if cache.window else run.cells
        values += layers * cells * cache.heads * (cache.key_size + cache.value_size)
    return run.sequences * values // block * block_bytes / MIB


def recurrent_mib(layout: MemoryLayout, run: RunShape) -> float:
    return run.sequences * layout.state_bytes / MIB


def exact_mib(layout: MemoryLayout, run: RunShape, *, on_gpu: bool = True) -> float:
    """Returns the weights, KV cache and recurrent state, which the metadata gives exactly."""
    return model_mib(layout, on_gpu=on_gpu) + kv_mib(layout, run) + recurrent_mib(layout, run)


def estimated_compute_mib(layout: MemoryLayout, run: RunShape) -> float:
    """Estimates the activations and the attention mask. The true size depends on the backend and the build."""
    mask_bytes = 4 * run.cells if layout.caches else 0
    return run.tokens_at_once * (layout.activation_bytes + mask_bytes) / MIB
