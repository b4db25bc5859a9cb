"""Decides which of a log's tables are repeats of one another. They are, only if nothing tells them apart."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpubench_ops.host.secrets import hide_in_command
from gpubench_ops.llama.logs.bench_row import BenchRow

# 99 in 100 of the published re-runs of one build differ by less than 19%.
_SAME_WITHIN = 0.25
_PROGRAM = re.compile(r"\bllama-(?:batched-|sweep-)?bench(?:\.exe)? +(?=-)")
_VARIABLE = re.compile(r"(?<!\S)[A-Z][A-Z0-9_]*=\S*")
_MODEL = re.compile(r"""(?:^| )(?:-m|--model) +(?:"([^"]+)"|'([^']+)'|(\S+))""")
_CHOOSES_TESTS = re.compile(
    r" -(?:[pndr]|pg|gp|o|oe|npp|ntg|npl|-n-prompt|-n-gen|-n-depth|-repetitions) +\S+| *[|>].*"
)
_LONGEST_LINE = 2000


def _commands(text: str, tables: Sequence[int]) -> dict[int, tuple[str | None, list[str]]]:
    """Returns the model and the other words of the command line before each table, or else the heading above it."""
    lines, found = text.split("\n"), {}
    for after, table in zip([0, *tables], tables, strict=False):
        between = "\n".join(lines[after : table - 1]).replace("\\\n", " ").split("\n")
        typed = (_PROGRAM.split(line[:_LONGEST_LINE], 1) for line in reversed(between))
        if command := next((parts for parts in typed if len(parts) == 2), None):
            flags, folder = _CHOOSES_TESTS.sub("", f" {command[1]}"), command[0].rpartition(" ")[2]
            model = _MODEL.search(flags)
            words = [
                *_VARIABLE.findall(command[0]),
                folder,
                *re.split(r" +(?=--?[A-Za-z])", _MODEL.sub("", flags)),
            ]
            words = list(filter(None, map(str.strip, words)))
            found[table] = model and next(filter(None, model.groups())), hide_in_command(words)
        elif headings := [line for line in between if line.startswith("##")]:
            found[table] = None, [headings[-1].strip("# ")]
    return found


def _point(row: BenchRow) -> tuple[object, ...]:
    """All that a row states about itself."""
    return (
        row.model_file,
        row.model_type,
        row.model_size,
        row.build_commit,
        row.backends,
        row.test,
        str(row.params),
    )


def told_apart(rows: Sequence[BenchRow], text: str) -> tuple[list[BenchRow], list[str]]:
    """Gives the rows of tables that look alike, but are not, another model or a parameter. Also returns warnings."""
    rows = _by_size(rows)
    tables = sorted({row.table for row in rows if row.table})
    commands = _commands(text, tables)
    models = {model for model, _ in commands.values()}
    named = {table: model for table, (model, _) in commands.items() if model}
    # llama-bench's own tables name their model. The others' do not.
    rows = [
        replace(row, model_file=named[row.table])
        if row.table in named and (len(models) > 1 or not row.model_size)
        else row
        for row in rows
    ]
    alike: dict[object, dict[int, float]] = defaultdict(dict)
    for row in (row for row in rows if row.table):
        alike[_point(row)][row.table] = row.mean
    marks: dict[int, dict[str, str | int]] = defaultdict(dict)
    for means in alike.values():
        typed = {table: commands[table][1] for table in means if table in commands}
        for table, words in typed.items() if len(set(map(tuple, typed.values()))) > 1 else ():
            if own := [word for word in words if not all(word in others for others in typed.values())]:
                marks[table]["command"] = " ".join(own)[:200]
    apart = _by_values(list(alike.values()), marks)
    for table, first in apart.items():
        marks[table]["table"] = tables.index(first) + 1
    warnings = [
        f"the table on line {table} differs too much from an earlier one to be its repeat, so it has series of its"
        " own; to name what differs, put it in another file and use --variant"
        for table in sorted(set(apart.values()))
    ]
    return [replace(row, params=row.params | marks[row.table]) for row in rows], warnings


def _by_size(rows: Sequence[BenchRow]) -> list[BenchRow]:
    sizes = defaultdict(set)
    for row in rows:
        sizes[row.model_type].add(row.model_size)
    return [
        replace(row, model_type=f"{row.model_type} ({row.model_size})")
        if row.model_size and not row.model_file and len(sizes[row.model_type] - {None}) > 1
        else row
        for row in rows
    ]


def _by_values(points: Sequence[dict[int, float]], marks: dict[int, dict[str, str | int]]) -> dict[int, int]:
    """Returns, for each table that is no repeat of the first of its kind, the first table that it does repeat."""
    of_table: dict[int, list[dict[int, float]]] = defaultdict(list)
    for means in points:
        for table in means:
            of_table[table].append(means)
    firsts: list[int] = []
    apart = {}
    for table, own in sorted(of_table.items()):
        rivals = [one for one in firsts if marks[one] == marks[table] and any(one in means for means in own)]
        agreeing = (
            one
            for one in rivals
            if all(math.isclose(m[one], m[table], rel_tol=_SAME_WITHIN) for m in own if one in m)
        )
        first = next(agreeing, table)
        firsts += [table] * (first == table)
        if rivals and first != rivals[0]:
            apart[table] = first
    return apart
