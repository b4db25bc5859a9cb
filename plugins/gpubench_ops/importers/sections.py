"""What the Markdown section around a table says of it, for the tools whose tables name no model or build."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpubench_ops.llama.gguf.model_files import model_name
from gpubench_ops.llama.logs.bench_row import BenchRow

_HEADING = re.compile(r"(#{1,6}) +(.*)")
_LINK = re.compile(r"\[([^\[\]]*)\]\([^()]*\)")
# A GGUF file or repository, or a name with its count of parameters. "Results" and "After" are no models.
_MODEL = re.compile(r"[-.]gguf$|(?<![a-z\d.])(?:\d+x)?\d+(?:\.\d+)?b(?![a-z\d])", re.IGNORECASE)


class _Section(NamedTuple):
    title: str
    lines: range


def _sections(text: str) -> list[_Section]:
    """Returns them in the order that they end, so that each comes before those around it."""
    ended, fenced = [], False
    opened: list[tuple[int, str, int]] = []
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        fenced ^= line.lstrip().startswith("```")
        if not fenced and (heading := _HEADING.match(line)):
            while opened and opened[-1][0] >= len(heading[1]):
                _, title, start = opened.pop()
                ended.append(_Section(title, range(start, number)))
            opened.append((len(heading[1]), _LINK.sub(r"\1", heading[2][:300]).strip("#*`: "), number))
    return ended + [_Section(title, range(start, len(lines) + 1)) for _, title, start in reversed(opened)]


def with_their_sections(rows: Sequence[BenchRow], text: str) -> list[BenchRow]:
    """Gives a row that names no model its heading's, with the build and backend of llama-bench's rows there."""
    unnamed = {row.table for row in rows if row.table and not row.model_type}
    stated: dict[int, BenchRow] = {}
    for section in _sections(text) if unnamed else ():
        tables = {table for table in unnamed - stated.keys() if table in section.lines}
        if tables and _MODEL.search(section.title):
            name = model_name(section.title) if section.title.lower().endswith(".gguf") else section.title
            beside = [row for row in rows if row.line in section.lines and row.backends]
            builds = {(row.build_commit, row.backends) for row in beside}
            commit, backends = builds.pop() if len(builds) == 1 else (None, None)
            stated |= dict.fromkeys(
                tables, BenchRow("", 0, model_type=name, build_commit=commit, backends=backends)
            )
    return [
        replace(
            row,
            model_type=own.model_type,
            build_commit=row.build_commit or own.build_commit,
            backends=row.backends or own.backends,
        )
        if (own := stated.get(row.table))
        else row
        for row in rows
    ]
