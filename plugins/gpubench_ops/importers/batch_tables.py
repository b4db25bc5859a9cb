"""The results of llama-batched-bench and of ik_llama.cpp's llama-sweep-bench, as rows like llama-bench's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpubench_ops.llama.logs.bench_output import markdown_cells
from gpubench_ops.llama.logs.bench_row import BenchRow, row_from_fields

_COLUMNS = {"s_pp t/s": "speed_pp", "s_tg t/s": "speed_tg", "b": "pl"}
_SETTING = re.compile(r'\b(\w+)(?: = |": *)(-?[\d.]+)')
# The size of the cache changes no speed, and the rest are a row's own.
_NO_SETTINGS = re.compile(r"n_kv(?:_max)?|pp|tg|pl|t(?:_pp|_tg)?|speed(?:_pp|_tg)?")


def batch_rows(text: str) -> Iterator[BenchRow]:
    names: list[str] = []
    settings: dict[str, str] = {}
    upcoming: dict[str, str] = {}
    header = 0
    for number, line in enumerate(text.lower().split("\n"), 1):
        cells = markdown_cells(line)
        if "n_kv_max" in line:
            upcoming = dict(_SETTING.findall(line))
            if "speed_pp" in upcoming and line.rstrip().endswith("}"):
                yield from _rows(upcoming, upcoming, number, 0)
        elif "s_pp t/s" in cells:
            names, header = [_COLUMNS.get(cell, cell) for cell in cells], number
            settings, upcoming = upcoming, {}
        elif names and len(cells) == len(names):
            yield from _rows(dict(zip(names, cells, strict=True)), settings, number, header)


def _rows(
    cells: Mapping[str, str], stated: Mapping[str, str], number: int, header: int
) -> Iterator[BenchRow]:
    prompt, generated, cached = (cells.get(name, "") for name in ("pp", "tg", "n_kv"))
    if not all(size.isdecimal() and len(size) < 10 for size in (prompt, generated, cached)):
        return
    settings = {name: value for name, value in stated.items() if not _NO_SETTINGS.fullmatch(name)}
    is_batched = "pl" in cells
    # A sweep's N_KV is what the cache held before. A batch's is what all its sequences come to.
    depths = (0, prompt) if is_batched else (cached, cached)
    sizes = ((prompt, 0, "speed_pp"), (0, generated, "speed_tg"))
    for (n_prompt, n_gen, speed), depth in zip(sizes, depths, strict=True):
        own = {"n_prompt": n_prompt, "n_gen": n_gen, "n_depth": depth, "avg_ts": cells.get(speed)}
        if row := row_from_fields({**settings, **own, "parallel": cells.get("pl")}, number):
            yield replace(
                row, table=header, tool="llama-batched-bench" if is_batched else "llama-sweep-bench"
            )
