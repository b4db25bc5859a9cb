"""Config CSVs: one model and input size per row."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import Row, read_table
from gpubench_ops.suites.conv.modes import config_name
from gpubench_ops.suites.conv.records import INT32_MAX, ConvConfig

CONFIG_FILES = {2: "model_configs_2d.csv", 3: "model_configs_3d.csv"}
MAX_CONFIGS = 20_000

_PRECISIONS: dict[str, Literal["fp32", "fp16", "bf16"]] = {
    "fp32": "fp32", "float32": "fp32",
    "fp16": "fp16", "float16": "fp16",
    "bf16": "bf16", "bfp16": "bf16", "bfloat16": "bf16",
}  # fmt: skip
_MODEL = re.compile(r"(.+\.py:|[^\W\d][\w.]*:)?[^\W\d][\w.]*")
_FORMULA = re.compile(r"'*[=+\-@]")


def read_configs(paths: Sequence[Path], start: Iterable[ConvConfig] = ()) -> list[ConvConfig]:
    """The configurations of `start`, then those in the files. A repeated row counts once."""
    configs = {config.name: config for config in start}
    for path in paths:
        table = read_table(
            path,
            required=("model", "batch_size", "height", "width"),
            optional=("config_name", "channels", "temporal_size", "precision"),
            aliases={
                "batch_size": ["batch"],
                "temporal_size": ["frames", "depth"],
                "channels": ["in_channels", "input_channels"],
                "precision": ["dtype"],
            },
            limit_mib=8,
        )
        if strange := [name for name in table.columns if _is_misspelt(name, table.columns)]:
            raise InputError.at(path, table.header.line, f"unknown column {strange[0]}; is it misspelt?")
        for row in table:
            config = _config(row)
            if configs.setdefault(config.name, config) != config:
                raise row.error(f"{config.name!r} already names another configuration")
            if len(configs) > MAX_CONFIGS:
                raise row.error(f"more than {MAX_CONFIGS:,} configurations; split them over two datasets")
    if not configs:
        raise InputError.at(", ".join(map(str, paths)), None, "no configuration under the header")
    return list(configs.values())


def render_configs(configs: Iterable[ConvConfig], ndim: int) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    sizes = ("temporal_size", "height", "width")[-ndim:]
    writer.writerow(["config_name", "model", "batch_size", "channels", *sizes, "precision"])
    for config in configs:
        if len(config.size) == ndim:
            names = (f"'{name}" if _FORMULA.match(name) else name for name in (config.name, config.model))
            writer.writerow([*names, config.batch, config.channels, *config.size, config.precision])
    return text.getvalue().encode()


def _is_misspelt(column: str, present: Sequence[str]) -> bool:
    """Tells whether a column is a near miss of a known one, which would silently give the default."""
    absent = [name for name in ("channels", "temporal_size", "precision") if name not in present]
    return bool(get_close_matches(column, absent, cutoff=0.75))


def _config(row: Row) -> ConvConfig:
    model = _text(row, "model")
    if not _MODEL.fullmatch(model):
        raise row.error(
            f"model {model[:60]!r} is not a torchvision name, module:callable or file.py:callable"
        )
    own = "." in model or ":" in model
    model = model if own else model.lower()
    precision = _PRECISIONS.get((row.text("precision") or "fp32").lower())
    if precision is None:
        raise row.error(f"precision {row.text('precision')!r} is not one of fp32, fp16 and bf16")
    frames = () if row.integer("temporal_size") is None else (_size(row, "temporal_size"),)
    size, batch = (*frames, _size(row, "height"), _size(row, "width")), _size(row, "batch_size")
    channels = 3 if row.integer("channels") is None else _size(row, "channels")
    default_name = config_name(model if channels == 3 else f"{model}_c{channels}", batch, size, precision)
    return ConvConfig(
        name=_text(row, "config_name") or default_name,
        model=model,
        batch=batch,
        channels=channels,
        size=size,
        precision=precision,
        folder=row.table.path.parent.absolute() if own else None,
    )


def _text(row: Row, column: str) -> str:
    """Returns a cell without the apostrophe that keeps a spreadsheet from running it."""
    text = row.text(column) or ""
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _size(row: Row, column: str) -> int:
    value = row.integer(column)
    if value is None:
        raise row.error(f"{column} is empty")
    if not 1 <= value <= INT32_MAX:
        raise row.error(f"{column} is {row.text(column)}; it must be from 1 to {INT32_MAX}")
    return value
