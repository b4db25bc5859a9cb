"""A model's history and its speed by depth, laid out as small SVG charts that need no script."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import ClassVar, NamedTuple

from gpubench_ops.errors import InputError
from gpubench_ops.llama.logs.bench_row import bench_test_name, bench_test_sizes
from gpubench_ops.reports.markdown import number
from gpubench_ops.reports.matrix import CURRENT, Matrix, MatrixCell


class CurveLine(NamedTuple):
    name: str
    style: int  # the same for an environment in all of a model's charts of one kind
    points: Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Curve:
    title: str
    subtitle: str
    lines: Sequence[CurveLine]
    x_label: Callable[[int], str]

    WIDTH: ClassVar = 420
    HEIGHT: ClassVar = 220
    LEFT: ClassVar = 46

    @cached_property
    def _span(self) -> tuple[int, int]:
        xs = [x for line in self.lines for x, _ in line.points]
        return min(xs), max(xs)

    @cached_property
    def _levels(self) -> list[float]:
        """Round values that cover every point. They start at zero, so that noise looks like noise."""
        values = [0, *(y for line in self.lines for _, y in line.points)]
        rough = (max(values) - min(values)) / 4 or 1
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(min(values) / step)
        return [step * n for n in range(first, max(math.ceil(max(values) / step), first + 1) + 1)]

    def _x(self, x: int) -> float:
        low, high = self._span
        return round(
            self.LEFT
            + 10
            + (self.WIDTH - self.LEFT - 44) * ((x - low) / (high - low) if high > low else 0.5),
            1,
        )

    def _y(self, y: float) -> float:
        low, high = self._levels[0], self._levels[-1]
        return round(8 + (self.HEIGHT - 30) * (high - y) / (high - low), 1)

    @property
    def y_ticks(self) -> list[tuple[float, float]]:
        return [(self._y(level), level) for level in self._levels]

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        low, high = self._span
        return [(self._x(x), self.x_label(x)) for x in dict.fromkeys([low, (low + high) // 2, high])]

    def placed(self, line: CurveLine) -> list[tuple[float, float, str]]:
        return [(self._x(x), self._y(y), f"{self.x_label(x)}: {number(y)}") for x, y in line.points]


def _current(row: Mapping[int, MatrixCell]) -> dict[int, MatrixCell]:
    """A depth that was last run months earlier, on another build, would bend the curve."""
    newest = max((cell.latest.night for cell in row.values()), default=date.min)
    return {name: cell for name, cell in sorted(row.items()) if newest - cell.latest.night <= CURRENT}


def _styles(names: Iterable[str]) -> dict[str, int]:
    return {name: style for style, name in enumerate(dict.fromkeys(names))}


def history_curves(model: str, matrices: Sequence[Matrix]) -> Iterator[Curve]:
    styles = _styles(name for matrix in matrices for name in sorted(matrix.rows[model].cells))
    for matrix in matrices:
        lines = [
            CurveLine(name, styles[name], points)
            for name, cell in sorted(matrix.rows[model].cells.items())
            if (
                points := [
                    (n.night.toordinal(), n.value) for n in cell.history if n.valid and n.value is not None
                ]
            )
        ]
        if lines:
            subtitle = f"{matrix.contest.metric} on {matrix.contest.place}"
            yield Curve(matrix.contest.test, subtitle, lines, lambda day: str(date.fromordinal(day)))


def depth_curves(model: str, matrices: Sequence[Matrix]) -> Iterator[Curve]:
    """Yields a chart for each test that was run at several depths, with all its other settings alike."""
    found: dict[tuple[str, str], dict[str, dict[int, MatrixCell]]] = defaultdict(lambda: defaultdict(dict))
    for matrix in matrices:
        with suppress(InputError):  # it is no test of llama-bench's
            test = matrix.contest.series[0].test
            *sizes, depth = bench_test_sizes(test)
            title = bench_test_name(*sizes) + matrix.contest.test.removeprefix(test)
            for label, cell in sorted(matrix.rows[model].cells.items()):
                name = label.replace(f"+longctx{depth}", "")  # a history table's variant can repeat the depth
                if cell.value is not None:
                    found[title, f"{matrix.contest.metric} on {matrix.contest.place}"][name][depth] = cell
    styles = _styles(name for curves in found.values() for name in sorted(curves) if len(curves[name]) > 1)
    for (title, subtitle), curves in found.items():
        points = {
            name: [(depth, cell.value or 0) for depth, cell in _current(by).items()]
            for name, by in curves.items()
        }
        lines = [CurveLine(name, styles[name], own) for name, own in sorted(points.items()) if len(own) > 1]
        if lines:
            yield Curve(title, subtitle, lines, "{:,}".format)
