"""How llama.cpp's settings change a run's shape."""

from dataclasses import replace

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.sizes import SERVER_SLOTS, Offload, RunShape
from gpubench_ops.llama.settings import Settings, naming_settings

_TAKE_NO_MEMORY = frozenset(
    """
    n_batch n_threads cpu_mask cpu_strict poll main_gpu prio tb threads_batch jinja metrics
    temp top_k top_p min_p repeat_penalty presence_penalty seed
    """.split()  # noqa: SIM905
)


def asked_run(
    context: int, n_ubatch: int, kv_type: str, parallel: int | None, server: bool, flags: Settings
) -> RunShape:
    """Returns the run that somebody asks about. Told a number of slots, llama-server divides its context."""
    unified = server and parallel is None
    sequences = (SERVER_SLOTS if server else 1) if parallel is None else parallel
    return under_flags(RunShape(context, n_ubatch, kv_type, sequences, server=server, unified=unified), flags)


def under_flags(run: RunShape, flags: Settings) -> RunShape:
    """Returns a run with a preset's flags, which win over its own values."""
    left = {name: value for name, value in naming_settings(flags).items() if name not in _TAKE_NO_MEMORY}

    def take(name: str, otherwise: int) -> int:
        if not isinstance(value := left.pop(name, otherwise), int):
            raise InputError(f"{name} takes a whole number or a switch, not {value!r}")
        return value

    if left.get("load_mode") == "mmap":  # the same pages, in the page cache
        del left["load_mode"]
    keys, values = (
        str(left.pop(name, own)) for name, own in zip(("type_k", "type_v"), run.cache_types, strict=True)
    )
    slots = take("parallel", -1)
    if slots > 0:
        run = replace(run, sequences=slots, unified=False)
    gpu_layers = take("n_gpu_layers", -1)
    return replace(
        run,
        context=take("context", 0) or run.context,
        n_ubatch=take("n_ubatch", run.n_ubatch),
        kv_type=keys,
        value_type=None if values == keys else values,
        unified=bool(take("kv_unified", run.unified)),
        swa_full=bool(take("swa_full", run.swa_full)),
        offload=Offload(
            None if gpu_layers < 0 else gpu_layers, take("n_cpu_moe", 0), bool(take("no_kv_offload", 0))
        ),
        other_flags=tuple(left.items()),
    )
