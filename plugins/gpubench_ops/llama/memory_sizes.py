"""One way of running a model, and the sizes of the buffers that its metadata gives exactly."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from ctypes import c_float
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Literal

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.architectures import ROLLS_BACK
from gpubench_ops.llama.memory.caches import CacheShape
from gpubench_ops.llama.memory.layout import Layer, MemoryLayout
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
class Draft:
    """Speculative decoding: by a second model, by the model's own MTP layers, or from n-grams."""

    kind: Literal["model", "mtp", "ngram"]
    tokens: int = 3  # the most in one draft
    path: str = ""
    cache_types: tuple[str, str] = ("f16", "f16")


@dataclass(frozen=True)
class Projector:
    """llama.cpp's --mmproj, --image-max-tokens and --mmproj-offload."""

    path: str
    image_tokens: int | None = None
    on_gpu: bool = True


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
    split: tuple[float, ...] = ()  # -ts, for several GPUs
    flash_attention: bool = True
    draft: Draft | None = None
    projector: Projector | None = None
    prompt_cache_mib: int = 8192  # the server's --cache-ram; negative for no limit
    checkpoints: int = 32  # its --ctx-checkpoints, for each slot
    other_flags: tuple[tuple[str, Scalar], ...] = ()  # those whose effect only a measurement can give

    def __post_init__(self) -> None:
        limits = {"context": LARGEST_CONTEXT, "n_ubatch": LARGEST_CONTEXT, "sequences": MOST_SEQUENCES}
        for name, limit in limits.items():
            if not 1 <= getattr(self, name) <= limit:
                raise InputError(f"{name} must be from 1 to {limit:,}, not {getattr(self, name)}")
        types = self.cache_types + (self.draft.cache_types if self.draft else ())
        for name in (name for name in types if name not in KV_TYPES):
            raise InputError(f"no KV type {name!r}; choose from {', '.join(KV_TYPES)}")

    @property
    def cache_types(self) -> tuple[str, str]:
        return self.kv_type, self.value_type or self.kv_type

    @property
    def gpus(self) -> range:
        return range(len(self.split) or 1)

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


def layers_on(layout: MemoryLayout, run: RunShape, gpu: int | None = None) -> list[int]:
    """Returns the layers on one GPU, or on any. Those for MTP follow the others, and the output layer is last.

    -ngl counts from the output layer back, and -ts divides the layers by their number, whatever their sizes.
    """
    if not layout.layers:
        raise InputError(
            "this sweep is too old to tell the layers apart: ask with the model file, or sweep again"
        )
    count = len(layout.layers) + len(layout.mtp_layers) + 1
    there = range(
        count - min(count if run.offload.gpu_layers is None else run.offload.gpu_layers, count), count
    )
    if gpu is None or not run.split:
        return list(there)
    sums = list(accumulate(map(_single, run.split), lambda total, share: _single(total + share)))
    ends = [_single(total / sums[-1]) for total in sums]
    return [at for order, at in enumerate(there) if bisect_right(ends, _single(order / len(there))) == gpu]


def _single(number: float) -> float:
    """llama.cpp divides the layers in single precision, which decides where one on a boundary goes."""
    return c_float(number).value


def _is_whole(run: RunShape, on_gpu: bool, gpu: int | None) -> bool:
    return not on_gpu or (run.offload == Offload() and (gpu is None or not run.split))


def weight_bytes_on_gpu(layer: Layer, at: int, offload: Offload) -> int:
    return layer.weight_bytes - layer.expert_bytes * (at < offload.cpu_moe_layers)


def model_mib(layout: MemoryLayout, run: RunShape, *, on_gpu: bool = True, gpu: int | None = None) -> float:
    if _is_whole(run, on_gpu, gpu):
        return (layout.gpu_weight_bytes if on_gpu else layout.weight_bytes) / MIB
    sizes = [weight_bytes_on_gpu(layer, at, run.offload) for at, layer in enumerate(layout.layers)]
    sizes += [0] * len(layout.mtp_layers) + [output_bytes(layout)]
    return sum(sizes[at] for at in layers_on(layout, run, gpu)) / MIB


def output_bytes(layout: MemoryLayout) -> int:
    return layout.gpu_weight_bytes - sum(layer.weight_bytes for layer in layout.layers)


def _cached(
    layout: MemoryLayout, run: RunShape, on_gpu: bool, gpu: int | None
) -> tuple[Iterable[tuple[CacheShape, int]], float]:
    """Returns the caches in the memory that is asked about, and the bytes of one sequence's state there."""
    if _is_whole(run, on_gpu, gpu):
        return layout.caches, layout.state_bytes
    indexes = set(layers_on(layout, run, gpu))
    there = [one for at, one in enumerate(layout.layers) if at in indexes and not run.offload.kv_on_host]
    return [(cache, 1) for layer in there for cache in layer.caches], sum(one.state_bytes for one in there)


def cache_cells(cache: CacheShape, run: RunShape) -> tuple[int, int]:
    """Returns the streams of one layer's cache, and the cells of each."""
    streams = run.sequences if cache.never_unified else run.streams
    cells = padded(-(-run.cells // cache.tokens_a_cell))
    if cache.window and not run.swa_full:
        cells = min(cells, padded(cache.window * (run.sequences // streams) + run.tokens_at_once))
    return streams, cells


def cell_bytes(cache: CacheShape, types: tuple[str, str]) -> float:
    key_bytes, value_bytes = (KV_TYPES[name][1] / KV_TYPES[name][0] for name in types)
    return cache.heads * (cache.key_size * key_bytes + cache.value_size * value_bytes)


def cache_bytes(cache: CacheShape, run: RunShape) -> float:
    return math.prod(cache_cells(cache, run)) * cell_bytes(cache, run.cache_types)


def kv_mib(layout: MemoryLayout, run: RunShape, *, on_gpu: bool = True, gpu: int | None = None) -> float:
    for name in (name for name in run.cache_types if not can_cache_as(layout, name)):
        block = KV_TYPES[name][0]
        raise InputError(f"this model's cache cannot be {name}: its head size is no multiple of {block}")
    caches = _cached(layout, run, on_gpu, gpu)[0]
    if not run.flash_attention:  # values are then transposed, and as wide in every layer as in the widest
        widest = max((cache.heads * cache.value_size for cache, _ in layout.caches), default=0)
        caches = [
            (cache.replace(heads=1, key_size=cache.heads * cache.key_size, value_size=widest), layers)
            if cache.value_size
            else (cache, layers)
            for cache, layers in caches
        ]
    return sum(layers * cache_bytes(cache, run) for cache, layers in caches) / MIB


def state_copies(layout: MemoryLayout, run: RunShape) -> int:
    rolls_back = run.draft and run.draft.kind == "mtp" and layout.architecture in ROLLS_BACK
    return run.sequences * (1 + run.draft.tokens if run.draft and rolls_back else 1)


def recurrent_mib(
    layout: MemoryLayout, run: RunShape, *, on_gpu: bool = True, gpu: int | None = None
) -> float:
    return state_copies(layout, run) * _cached(layout, run, on_gpu, gpu)[1] / MIB


def exact_mib(layout: MemoryLayout, run: RunShape, *, on_gpu: bool = True, gpu: int | None = None) -> float:
    """Returns the weights, KV cache and recurrent state, which the metadata gives exactly."""
    return sum(part(layout, run, on_gpu=on_gpu, gpu=gpu) for part in (model_mib, kv_mib, recurrent_mib))
