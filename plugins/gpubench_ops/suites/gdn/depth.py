"""The points at depth of a config that names no `depths`.

A depth names its series, so nothing that varies from night to night goes into the choice, and the depth that a night
has measured is kept from then on.
"""

import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import psutil

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.home import home, state_folder, write_atomically
from gpubench_ops.host.gpus.device import if_readable
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.gguf.model_files import Stamp
from gpubench_ops.llama.logs.bench_row import bench_test_name, bench_test_sizes
from gpubench_ops.llama.memory.flags import under_flags
from gpubench_ops.llama.memory.layout import MemoryLayout, memory_layout
from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory_sizes import MIB, Offload, RunShape, can_cache_as, padded
from gpubench_ops.llama.settings import Settings, fits_itself
from gpubench_ops.records import NO_GPU, TOKENS_PER_S, Gpu, Job, Point, content_id
from gpubench_ops.records.measurement import params_label
from gpubench_ops.runner.job_gpu import device_of
from gpubench_ops.runner.suite import Case, Room

QUANTIZED_CACHE = {"type_k": "q8_0", "type_v": "q8_0"}
_GENERATED = 32
# Deeper ones would make a default night more than half as long again.
_GPU_DEPTHS, _CPU_DEPTHS = (8192, 4096, 2048, 1024), (1024, 512)
# Round numbers: a modest GPU and CPU, and the share of a night that filling one cache may take on them.
_GPU_FLOPS, _CPU_FLOPS, _WINDOW_SHARE = 5e12, 2e11, 0.01
_MEMORY_SHARE = 0.9
_LARGE_CACHE_MIB = 0.5  # a token, where the layout is not known: that of a 7B model without grouped queries
_FOLDER = "depths"


class _Size(NamedTuple):
    trained_context: int
    active_parameters: float  # those that one token passes through
    weights_mib: float
    layout: MemoryLayout | None


@lru_cache(maxsize=4)
def _size_of(path: Path, _stamp: Stamp) -> _Size:
    facts, layout = read_metadata(path), None
    with suppress(InputError):
        layout = memory_layout(facts)
    used = (facts.integer("expert_used_count", 0) or 1) / (facts.integer("expert_count", 0) or 1)
    active = sum(math.prod(one.shape) * (used if "_exps" in one.name else 1) for one in facts.tensors)
    return _Size(facts.trained_context or 0, active, sum(t.size_bytes for t in facts.tensors) / MIB, layout)


def points_at_depth(case: Case, room: Room, params: Settings) -> list[Point]:
    """Returns generation at one depth, and the same with a q8_0 cache where the model and the flags allow it."""
    path = Path(case.model.path or "")
    try:
        size = _size_of(path, Stamp.of(path))
        depth = _kept(_file(room.host, room.gpu, case.model.name, case.flags)) or _deepest(size, case, room)
    except (InputError, JobFailed, OSError):  # the job will say what is wrong with the model or the GPU
        return []
    if not depth:
        return []
    test, params = bench_test_name(0, _GENERATED, depth), {**params, **case.flags}
    is_chosen = case.flags.keys() & QUANTIZED_CACHE or params["flash_attn"] != 1
    can_quantize = not is_chosen and size.layout and size.layout.caches and can_cache_as(size.layout, "q8_0")
    caches = [{}, QUANTIZED_CACHE] if can_quantize else [{}]
    return [TOKENS_PER_S.at(test, **params, **cache) for cache in caches]


def _deepest(size: _Size, case: Case, room: Room) -> int | None:
    offloads = (
        under_flags(RunShape(1), case.flags).offload != Offload() or "tensor_buft_overrides" in case.flags
    )
    is_slow = room.environment.backend == NO_GPU or offloads
    depths, flops = (_CPU_DEPTHS, _CPU_FLOPS) if is_slow else (_GPU_DEPTHS, _GPU_FLOPS)
    in_time = _WINDOW_SHARE * 3600 * room.window_hours * flops / (2 * size.active_parameters or 1)
    memory_mib = _MEMORY_SHARE * _total_mib(room, case.flags)
    fitting = (
        depth
        for depth in depths
        if depth <= min(size.trained_context / 2, in_time)
        and _need_mib(size, depth, case.flags) <= memory_mib
    )
    return next(fitting, None)


def _total_mib(room: Room, flags: Settings) -> float:
    """Returns all the memory there is, and not what is free just now."""
    if "rpc" in flags or fits_itself(flags):
        return math.inf
    if room.environment.backend == NO_GPU:
        return psutil.virtual_memory().total / MIB
    gpu = device_of(room.gpu, room.environment.backend)
    return (gpu and if_readable(gpu.total_mib)) or math.inf


def _need_mib(size: _Size, depth: int, flags: Settings) -> float:
    if not size.layout:
        return size.weights_mib + depth * _LARGE_CACHE_MIB
    return predict(size.layout, under_flags(RunShape(padded(depth + _GENERATED)), flags)).total_mib


def _file(host: str, gpu: Gpu, model: str, flags: Settings) -> Path:
    """The environments of one GPU share a depth, so that they can be compared."""
    return home() / _FOLDER / f"{content_id(host, gpu.name, model, params_label(flags))}.json"


def _kept(file: Path) -> int | None:
    with suppress(FileNotFoundError, ValueError):
        return int(file.read_text())
    return None


def keep_depth(job: Job, measured: Point) -> None:
    if not _kept(file := _file(job.host, job.gpu, job.model.name, job.flags)):
        write_atomically(state_folder(_FOLDER) / file.name, str(bench_test_sizes(measured.test)[2]))
