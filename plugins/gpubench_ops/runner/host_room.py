"""Keeps a run from being launched that the host cannot hold.

On a CPU, an APU or a DGX Spark nothing refuses too large a run. The kernel kills a process instead, and often takes
the user's systemd and every toolbox with it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.host.machine import host_room_mib
from gpubench_ops.llama.gguf.model_files import Stamp, shards
from gpubench_ops.llama.memory.flags import under_flags
from gpubench_ops.llama.memory.host_side import prompt_cache_mib
from gpubench_ops.llama.memory.layout import MemoryLayout, layout_if_known
from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory.scratch import scratch
from gpubench_ops.llama.memory_sizes import MIB, Offload, RunShape
from gpubench_ops.llama.settings import Settings, fits_itself
from gpubench_ops.records import NO_GPU
from gpubench_ops.runner.bench import Bench

_SHARE = 0.97  # the rest is for the driver's own memory, and for the desktop to grow


def shares_host_memory(bench: Bench) -> bool:
    return bool(bench.supervisor.gpu and bench.supervisor.gpu.shares_host_memory)


def room_mib(bench: Bench) -> float | None:
    """Returns None where the GPU has memory of its own, and its driver refuses what does not fit."""
    gpu = bench.supervisor.gpu
    if gpu and gpu.shares_host_memory:
        return _SHARE * gpu.room_mib()
    return _SHARE * host_room_mib() if bench.job.environment.backend == NO_GPU else None


def why_too_large(need_mib: float, room: float | None) -> str | None:
    if room is None or need_mib <= room:
        return None
    return f"not run: it needs about {need_mib:,.0f} MiB, and the host has room for {room:,.0f}"


@lru_cache(maxsize=4)
def _layout(path: Path, stamp: Stamp) -> MemoryLayout | None:
    """Reads a model's header once for all its processes: it is slow to skip a whole vocabulary."""
    return layout_if_known(path)


def why_llama_is_too_large(
    bench: Bench, run: RunShape, settings: Settings, requests: Sequence[int] | None = None
) -> str | None:
    """Counts all that a run takes, wherever in the shared memory it goes.

    A server saves the prompts of its `requests`, given in tokens. Without them, its whole prompt cache counts.
    """
    room, job = room_mib(bench), bench.job
    if room is None or "rpc" in settings or fits_itself(settings):
        return None
    path, on_gpu = Path(job.model.path or ""), job.environment.backend != NO_GPU
    # On a CPU, mapped weights are read again whenever the kernel needs their pages.
    is_mapped = settings.get("load_mode") == "mmap" and not on_gpu
    need = 0 if is_mapped else sum(file.stat().st_size for file in shards(path)) / MIB
    # A draft's or projector's file is read where the host has it, and not where a container does.
    files = {name: value for name, value in job.flags.items() if name in settings and isinstance(value, str)}
    layout = _layout(path, Stamp.of(path)) if path.is_file() else None
    with suppress(InputError):  # of a model or flags that cannot be predicted, the weights are still known
        run = replace(under_flags(run, {**settings, **files}), offload=Offload())
        run = replace(run, projector=run.projector and replace(run.projector, on_gpu=True))
        need += prompt_cache_mib(layout, run, requests)
        if layout:
            parts = predict(layout, run)
            need += parts.total_mib - parts.model_mib
            # Beside a GPU, the host has a copy of the masks. Without one, there is no driver.
            need += scratch(layout, run).masks if on_gpu else -parts.overhead["backend"]
    return why_too_large(need, room)
