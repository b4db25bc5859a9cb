"""Reads what test-export-graph-ops writes, and counts how often each graph runs each operation.

Its file lists an operation only once. The counts come from the graphs that GGML_SCHED_DEBUG prints in its log.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from gpubench_ops.suites.ops.settings import GRAPHS, Graph

DEBUG_VARIABLES = {"GGML_SCHED_DEBUG": "2"}
_LOG_PREFIX = re.compile(r"\d+\.\d\d\.\d{3}\.\d{3} [A-Z] ")
_SIZE = r"\( *(\d+[KM])\) \["
_NODE = re.compile(rf"node # *\d+ \( *(\w+)\): +(.*?) {_SIZE}.*?\](?: use=\d+(?:,c=(\d))?)?:(.*)")
_GRAPH_END = re.compile(r"^(?:.* )?(pp|tg): \d+ unique ops", re.MULTILINE)
_GRAPH_START = "reserving a graph"
_OP_LETTERS, _NAME_LETTERS = 10, 20  # that the log keeps
_LOGITS = "result_output"


class GraphTensor(NamedTuple):
    type: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...] = ()

    @property
    def bytes(self) -> int | None:
        """As ggml_nbytes has it. None for a type that is newer than the gguf package."""
        from gguf.constants import GGML_QUANT_SIZES  # brings numpy, which planning does not need

        block, block_bytes = {int(kind): own for kind, own in GGML_QUANT_SIZES.items()}.get(self.type, (0, 0))
        if not (block and self.strides and all(self.sizes)):
            return math.prod(self.sizes) * block_bytes // block if block else None
        first = block_bytes + (self.sizes[0] - 1) * self.strides[0]
        rest = sum((size - 1) * stride for size, stride in zip(self.sizes[1:], self.strides[1:], strict=True))
        return (first if block == 1 else self.sizes[0] * self.strides[0] // block) + rest


class Exported(NamedTuple):
    """One line of the file."""

    line: str
    node: str
    tensors: tuple[GraphTensor, ...]  # its result, then its sources

    @classmethod
    def read(cls, line: str) -> "Exported":
        """Raises ValueError."""
        words = iter(line.split())

        def take(count: int) -> tuple[int, ...]:
            if len(found := tuple(map(int, islice(words, count)))) < count:
                raise ValueError(f"it ends early: {line!r}")
            return found

        result = GraphTensor(take(2)[1], take(4))
        take(*take(1))  # its parameters
        sources = [GraphTensor(take(1)[0], take(4), take(4)) for _ in range(*take(1))]
        return cls(line, " ".join(words), (result, *sources))

    @property
    def is_empty(self) -> bool:
        return not all(self.tensors[0].sizes)


def _shown(size: int | None) -> str | None:
    if size is None:
        return None
    return f"{size >> 20}M" if size >> 20 else f"{size >> 10}K"


def _stem(node: str) -> str:
    return re.sub(r"\d+", "", node[:_NAME_LETTERS]).strip()


def _graphs(log: str) -> Iterator[tuple[Graph, str]]:
    for end in _GRAPH_END.finditer(log):
        yield GRAPHS[end[1] == "tg"], log[log.rfind(_GRAPH_START, 0, end.start()) : end.start()]


def has_both_graphs(log: str) -> bool:
    return {graph for graph, _ in _graphs(log)} == set(GRAPHS)


def count_runs(exported: Sequence[tuple[str, Exported]], log: str) -> list[dict[Graph, float]]:
    """Returns how often each graph runs each of these operations, which are given with their ggml names.

    The log rounds sizes. Where neither they nor its name tell which operation a node is, those share it.
    """
    by_op: dict[tuple[str, int], list[tuple[int, list[str | None], str]]] = defaultdict(list)
    for index, (op, one) in enumerate(exported):
        sizes = [_shown(tensor.bytes) for tensor in one.tensors]
        by_op[op[:_OP_LETTERS], len(sizes)].append((index, sizes, _stem(one.node)))
    runs: list[dict[Graph, float]] = [defaultdict(float) for _ in exported]
    for graph, text in _graphs(_LOG_PREFIX.sub("", log)):
        for op, node, size, computed, sources in _NODE.findall(text):
            # The exporter asks for every prompt token's logits, and a real prompt for only its last one's.
            if computed == "0" or (graph, node) == ("prompt", _LOGITS):
                continue
            logged = [size, *re.findall(_SIZE, sources)]
            alike = [
                (index, stem)
                for index, sizes, stem in by_op[op, len(logged)]
                if all(ours in (theirs, None) for ours, theirs in zip(sizes, logged, strict=True))
            ]
            chosen = [index for index, stem in alike if stem == _stem(node)] or [index for index, _ in alike]
            for index in chosen:
                runs[index][graph] += 1 / len(chosen)
    # One that the log does not show is still measured, with no weight.
    return [
        dict(own or dict.fromkeys(() if one.node == _LOGITS else GRAPHS, 0))
        for own, (_, one) in zip(runs, exported, strict=True)
    ]
