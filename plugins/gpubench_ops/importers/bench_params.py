"""Which of llama-bench's settings make a series of their own."""

from collections.abc import Sequence

from gpubench_ops.importers.statuses import OUTCOME_COLUMNS
from gpubench_ops.llama.logs.bench_row import BenchRow
from gpubench_ops.llama.settings import SETTINGS, is_default
from gpubench_ops.records import Scalar

_LAST_BUILD_SEEN_WITHOUT_AUTO = 9222
_IN_THE_FINGERPRINT = ("n_threads", "n_threads_batch")  # their default is the machine's
_AS_WE_RUN_IT = (("use_mmap", 0), ("load_mode", "none"), ("is_pp_shared", 0), ("is_tg_separate", 0))
# On by default in some builds.
_HOW_IT_LOADS = ("use_mmap", "use_direct_io", "load_mode", "lazy_mode", "repack")


def varied_settings(rows: Sequence[BenchRow]) -> set[str]:
    """The settings that a run swept."""
    names = {name for row in rows for name in row.params}
    return {name for name in names if len({row.params[name] for row in rows if name in row.params}) > 1}


def series_params(row: BenchRow, varied: set[str]) -> dict[str, Scalar]:
    # Markdown leaves out a column whose value is the default, and flash attention's default has changed.
    old = row.build_number is not None and 1 < row.build_number <= _LAST_BUILD_SEEN_WITHOUT_AUTO
    params: dict[str, Scalar] = {"n_ubatch": 512, "flash_attn": 0 if old else "default"}
    params = params if row.tool == "llama-bench" else {}
    for name, value in row.params.items():
        if name in OUTCOME_COLUMNS:
            continue
        if name in params or _sets_apart(name, value, name in varied, in_a_table=bool(row.table)):
            params[name] = value
    return params


def _sets_apart(name: str, value: Scalar, varied: bool, *, in_a_table: bool) -> bool:
    if name == "n_gpu_layers":
        return varied or (isinstance(value, int) and not is_default(name, value))
    setting = SETTINGS.get(name)
    if setting and setting.defaults:
        return not setting.is_default(value)
    if varied or name in _IN_THE_FINGERPRINT:
        return varied
    # A table has a column only for what was set. JSON has them all, most of them switched off.
    if in_a_table:
        return (name, value) not in _AS_WE_RUN_IT
    return name not in _HOW_IT_LOADS and value not in (0, -1, "none", "auto", "disabled")
