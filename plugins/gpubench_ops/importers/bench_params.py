"""Which of llama-bench's settings make a series of their own."""

from collections.abc import Sequence

from gpubench_ops.llama.logs.bench_row import BenchRow
from gpubench_ops.llama.settings import SETTINGS, is_default
from gpubench_ops.records import Scalar

_LAST_BUILD_SEEN_WITHOUT_AUTO = 9222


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
        return varied or (isinstance(value, int) and not is_default(name, value))
    setting = SETTINGS.get(name)
    return not setting.is_default(value) if setting and setting.defaults else varied
