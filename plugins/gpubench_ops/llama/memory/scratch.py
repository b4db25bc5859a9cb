"""What a GPU holds beside weights and caches: the compute buffer, and the backend's own memory. It errs high.

The terms follow llama.cpp's `sched_reserve`, ggml's scheduler, and the CUDA and Vulkan backends.
"""

import math
from dataclasses import astuple, dataclass

from gpubench_ops.llama.memory.architectures import WITHOUT_FLASH_ATTENTION
from gpubench_ops.llama.memory.caches import CacheShape
from gpubench_ops.llama.memory.layout import MemoryLayout
from gpubench_ops.llama.memory_sizes import (
    MIB,
    Offload,
    RunShape,
    cache_bytes,
    cache_cells,
    layers_on,
    output_bytes,
    state_copies,
    weight_bytes_on_gpu,
)

CUDA_MIB, _VULKAN_MIB = 768, 128  # the most that a driver and its libraries take of each GPU
SLOT_LOGITS_BUILD = 9460  # from here on a server reserves logits for its slots, and masks are f16
GAPS = 1.25  # ggml's allocator leaves gaps between tensors of unlike sizes
PIPELINE_COPIES = 4  # GGML_SCHED_MAX_COPIES
_PIPELINE_INPUTS = 3  # tensors of the model's width that can cross from one GPU to the next
_PADDED_EXPERTS = 128  # some builds of the Vulkan backend pad each token's experts to a whole tile


@dataclass(frozen=True)
class Scratch:
    """In MiB. All but the last three are parts of the compute buffer."""

    activations: float = 0
    masks: float = 0
    logits: float = 0
    conversion: float = 0  # one layer's cache as f16, which flash attention reads
    scores: float = 0  # of attention without flash attention, and of an indexer
    staged: float = 0  # what is kept on the host, and copied over for a prompt
    pool: float = 0  # the backend's f16 copies of a product's operands
    filling: float = 0  # what that pool takes only as the context fills
    padding: float = 0  # Vulkan's copy of the experts' inputs

    def __add__(self, other: "Scratch") -> "Scratch":
        return Scratch(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def mib(self) -> float:
        return math.fsum(astuple(self))

    @property
    def compute_mib(self) -> float:
        return self.mib - self.pool - self.filling - self.padding

    @property
    def backend_mib(self) -> float:
        """What the hungrier of the backends takes beside the compute buffer."""
        return self.pool + self.filling + max(CUDA_MIB, _VULKAN_MIB + self.padding)

    def beyond(self, other: "Scratch") -> float:
        """Returns by how much this can exceed another. Each part errs high, so none is credited with a saving."""
        return math.fsum(max(mine - its, 0) for mine, its in zip(astuple(self), astuple(other), strict=True))


def scratch(layout: MemoryLayout, run: RunShape, gpu: int = 0, *, older: bool = False) -> Scratch:
    """With `older`, it is for a build before 9460, which has f32 masks and reserves a whole ubatch's logits."""
    graph, tokens, caches = layout.graph, run.tokens_at_once, [cache for cache, _ in layout.caches]
    there = layers_on(layout, run, gpu) if run.split else None
    if there == [] and run.offload == Offload():
        return Scratch()
    has_output = there is None or len(layout.layers) + len(layout.mtp_layers) in there
    is_flash = run.flash_attention and layout.architecture not in WITHOUT_FLASH_ATTENTION
    # With every layer on a GPU, each works on another ubatch, and so keeps several copies of its inputs.
    is_pipeline = len(run.split) > 1 and run.offload.cpu_moe_layers == 0 and not _attends_on_host(layout, run)
    copies = PIPELINE_COPIES if is_pipeline else 1
    mask_bytes = 4 * copies + 2 * is_flash if older else (2 if is_flash else 4) * copies
    # A recurrent layer's operations without weights can go to the next GPU, and then its wide tensors cross too.
    crossing = max(_PIPELINE_INPUTS * graph.width, graph.widest / 2 * bool(layout.state_bytes))
    inputs = copies * crossing * bool(run.split)
    state = max((layer.state_bytes for layer in layout.layers), default=0) * state_copies(layout, run)
    scores = 0 if is_flash else 4 * tokens * graph.heads * run.cells * bool(caches)
    outputs = (
        tokens if older or not run.server else run.sequences * (1 + (run.draft.tokens if run.draft else 0))
    )
    as_f16 = max((_f16_bytes(cache, run) for cache in caches), default=(0, 0), key=sum)
    is_latent = not is_flash and not as_f16[1]  # its values are then a transposed copy of its keys
    sizes = {
        "activations": 4 * tokens * (GAPS * graph.widest + inputs) + 3 * state,
        "masks": mask_bytes * tokens * sum({cache_cells(cache, run)[1] for cache in caches}),
        "logits": 4 * min(outputs, tokens) * graph.vocabulary * has_output,
        "conversion": sum(size for size, name in zip(as_f16, run.cache_types, strict=True) if name != "f16"),
        "scores": scores + as_f16[0] * is_latent + 4 * tokens * run.cells * graph.indexer_scores,
        "staged": _staged_bytes(layout, run, gpu),
        "pool": 2 * (graph.matrix + tokens * graph.widest),
        "padding": 2 * tokens * _PADDED_EXPERTS * graph.width * graph.has_experts,
        "filling": 0 if is_flash else scores / 2 + sum(as_f16),
    }
    return Scratch(**{name: size / MIB for name, size in sizes.items()})


def scratch_of_all(layout: MemoryLayout, run: RunShape, *, older: bool = False) -> Scratch:
    return sum((scratch(layout, run, gpu, older=older) for gpu in run.gpus), Scratch())


def _f16_bytes(cache: CacheShape, run: RunShape) -> tuple[int, int]:
    cells = math.prod(cache_cells(cache, run))
    return 2 * cells * cache.heads * cache.key_size, 2 * cells * cache.heads * cache.value_size


def _attends_on_host(layout: MemoryLayout, run: RunShape) -> bool:
    return run.offload.kv_on_host or 0 not in layers_on(layout, run)


def _staged_bytes(layout: MemoryLayout, run: RunShape, gpu: int) -> float:
    """The first GPU computes a prompt with the host's weights, a layer at a time. Any GPU may copy a cache."""
    if run.offload == Offload():
        return 0
    there = set(layers_on(layout, run))
    weights = [
        layer.weight_bytes - weight_bytes_on_gpu(layer, at, run.offload) * (at in there)
        for at, layer in enumerate(layout.layers)
    ]
    caches = [
        sum(cache_bytes(cache, run) for cache in layer.caches)
        for at, layer in enumerate(layout.layers)
        if at not in there or run.offload.kv_on_host
    ]
    return max(*weights, 0 if there else output_bytes(layout)) * (gpu == 0) + max(caches, default=0)
