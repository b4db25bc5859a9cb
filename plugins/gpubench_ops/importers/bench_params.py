"""Which of llama-bench's settings make a series of their own."""

from collections.abc import Sequence

from gpubench_ops.llama.logs.bench_row import BenchRow
from gpubench_ops.records import Scalar

_LAST_BUILD_SEEN_WITHOUT_AUTO = 9222
# Any other value measures something else than the live suite does.
_USUAL: dict[str, tuple[Scalar, ...]] = {
    "n_batch": (2048,),
    "type_k": ("f16",),
    "type_v": ("f16",),
    "n_cpu_moe": (0,),
    "split_mode": ("layer",),
    "main_gpu": (0,),
    "no_kv_offload": (0,),
    "embeddings": (0,),
    "no_op_offload": (0,),
    "no_host": (0,),
    "devices": ("auto",),
    "tensor_split": ("0.00", "0,00", "0", "0.0"),
    "tensor_buft_overrides": ("none",),
}


def varied_settings(rows: Sequence[BenchRow]) -> set[str]:
    """The settings that a run swept."""
    names = {name for row in rows for name in row.params}
    return {name for name in names if len({row.params[name] for row in rows if name in row.params}) > 1}


def series_params(row: BenchRow, varied: set[str]) -> dict[str, Scalar]:
    # Markdown leaves out a column whose value is the default, and flash attention's default has changed.
    old = row.build_number is not None and 1 < row.build_number <= _LAST_BUILD_SEEN_WITHOUT_AUTO
    params: dict[str, Scalar] = {"n_ubatch": 512, "flash_attn": 0 if old else "default"}
    for name, value in row.params.items():
        if name in params or _sets_apart(name, value, name in varied):
            params[name] = value
    return params


def _sets_apart(name: str, value: Scalar, varied: bool) -> bool:
    if name == "n_gpu_layers":
        return varied or (isinstance(value, int) and 0 <= value < 99)
    if name not in _USUAL:
        return varied
    return (value.lower() if isinstance(value, str) else value) not in _USUAL[name]
