"""A batch sweep, its formula and its residuals, as one SVG picture for the report and the dashboard."""

import math
from collections.abc import Iterable, Iterator
from html import escape
from typing import NamedTuple

import numpy as np

from gpubench_ops.suites.vram_sweep.assessment import Assessment
from gpubench_ops.suites.vram_sweep.formula import Formula

# The dashboard's theme defines the variables. A file of its own has the second colour.
_TEXT, _MUTED, _PAPER = "var(--text, #182031)", "var(--muted, #5b667a)", "var(--card, white)"
_BLUE, _GREEN = "var(--accent, #0072b2)", "var(--good, #009e73)"
_ORANGE, _RED = "var(--warn, #e69f00)", "var(--bad, #d55e00)"
_LEFT, _RIGHT = 72, 548
# A recommendation far past the sweep would squeeze the points into a corner.
_MAX_REACH = 2


class _Axis(NamedTuple):
    low: float
    high: float
    start: int  # in pixels
    end: int

    @classmethod
    def around(cls, values: Iterable[float], start: int, end: int) -> "_Axis":
        low, high = min(listed := list(values)), max(listed)
        margin = max((high - low) / 14, 0.5)
        return cls(low - margin, high + margin, start, end)

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (value - self.low) / (self.high - self.low), 1)

    def ticks(self, most: int) -> range:
        """Returns round whole numbers."""
        rough = max((self.high - self.low) / most, 1)
        unit = int(10 ** math.floor(math.log10(rough)))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        return range(step * math.ceil(self.low / step), math.floor(self.high) + 1, step)


def _label(x: float, y: float, words: str, anchor: str = "middle", colour: str = _MUTED) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" style="fill:{colour}">{escape(words)}</text>'


def _line(path: str, colour: str, style: str = "stroke-dasharray:4") -> str:
    return f'<path d="{path}" style="fill:none;stroke:{colour};{style}"/>'


def _dot(x: float, y: float, words: str, colour: str = _TEXT, radius: int = 4) -> str:
    return f'<circle cx="{x}" cy="{y}" r="{radius}" style="fill:{colour}"><title>{escape(words)}</title></circle>'


def _panel(x: _Axis, y: _Axis, title: str, curve: list[tuple[float, float, float]]) -> Iterator[str]:
    """Yields a grid, and a curve with the band from it up to its bound."""
    yield _label(_LEFT, y.end - 8, title, "start", _TEXT)
    for tick in y.ticks((y.start - y.end) // 30 + 1):
        yield _line(f"M{_LEFT},{y.at(tick)}H{_RIGHT}", _MUTED, "opacity:.2")
        yield _label(_LEFT - 6, y.at(tick) + 4, f"{tick:,}", "end")
    line = " ".join(f"{x.at(batch)},{y.at(value)}" for batch, value, _ in curve)
    bound = " ".join(f"{x.at(batch)},{y.at(upper)}" for batch, _, upper in reversed(curve))
    yield f'<path d="M{line} {bound}Z" style="fill:{_BLUE};opacity:.15"/>'
    yield _line(f"M{line}", _BLUE, "stroke-width:1.5")


def plot_svg(assessment: Assessment, formula: Formula, memory: str) -> str:
    last = max(reading.batch_size for reading in assessment.readings)
    advised = {a.max_batch: a.budget_mib for a in assessment.recommendations if a.max_batch}
    advised = {batch: budget for batch, budget in advised.items() if batch <= _MAX_REACH * last}
    sizes = [*(point.batch_size for point in formula.points), last, *advised]
    batches = np.linspace(min(sizes), max(sizes), 60).tolist()
    curve = [(batch, formula.predict(batch), formula.upper(batch)) for batch in batches]
    margins = [(batch, 0.0, upper - predicted) for batch, predicted, upper in curve]
    residuals = [
        (point.batch_size, point.mib - formula.predict(point.batch_size)) for point in formula.fitted
    ]
    peaks = [*(point.mib for point in formula.points), *advised.values(), curve[0][1], curve[-1][2]]
    x = _Axis.around([*sizes, formula.out_of_memory_at or last], _LEFT, _RIGHT)
    top = _Axis.around(peaks, 260, 26)
    bottom = _Axis.around([0, *(one[-1] for one in (*margins, *residuals))], 378, 296)

    parts = [
        *_panel(x, top, f"Peak {memory}, MiB: the formula, shaded up to its 99% bound", curve),
        *_panel(x, bottom, "Residual, MiB", margins),
        *(_label(x.at(tick), 394, f"{tick:,}") for tick in x.ticks(7) if tick >= 0),
        _label((_LEFT + _RIGHT) / 2, 412, "Batch size", colour=_TEXT),
        *(_dot(x.at(batch), bottom.at(mib), f"batch {batch}: {mib:+,.1f} MiB") for batch, mib in residuals),
    ]
    for point in formula.points:
        place, words = (
            (x.at(point.batch_size), top.at(point.mib)),
            f"batch {point.batch_size}: {point.mib:,.0f} MiB",
        )
        parts.append(_dot(*place, words, _ORANGE if point.outlier else _TEXT))
        parts += [_label(place[0], place[1] - 8, "outlier", colour=_ORANGE)] * point.outlier
    for batch, budget in advised.items():
        words = f"batch {batch} within {budget:,.0f} MiB"
        parts.append(_line(f"M{_LEFT},{top.at(budget)}H{_RIGHT}", _GREEN))
        parts.append(_label(_LEFT + 4, top.at(budget) - 4, words, "start", _GREEN))
        parts.append(_dot(x.at(batch), top.at(formula.predict(batch)), words, _GREEN, 6))
    if formula.out_of_memory_at:
        at = x.at(formula.out_of_memory_at)
        parts.append(_line(f"M{at},{top.start}V{top.end}", _RED))
        parts.append(
            _label(at - 4, top.start - 4, f"out of memory at batch {formula.out_of_memory_at}", "end", _RED)
        )
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 560 420" role="img"'
        f' aria-label="Peak {escape(memory)} against batch size, with residuals"'
        f' style="font:12px sans-serif;background:{_PAPER}">{"".join(parts)}</svg>'
    )
