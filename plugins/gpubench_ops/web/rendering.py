"""Turns templates into HTML, in which users' names stay text."""

import math
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from pydantic_core import to_json

from gpubench_ops.alerts import wording
from gpubench_ops.records.change import worst_first
from gpubench_ops.records.commits import short
from gpubench_ops.reports.comparison import rests_on
from gpubench_ops.reports.contributed import value_in_words
from gpubench_ops.reports.markdown import counted, number

STATIC = Path(__file__).parent / "static"
_UNKNOWN = "\N{EN DASH}"


def _number(value: float | None) -> str:
    if value is None:
        return _UNKNOWN
    return f"{value:,.0f}" if math.isfinite(value) and value == round(value) else number(value)


def _percent(change_pct: float | None) -> str:
    if change_pct is None:
        return _UNKNOWN
    return f"{change_pct:+,.1f}%".replace("-", "\N{MINUS SIGN}")


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return _UNKNOWN
    if seconds < 90:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _moment(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def _spark(values: Sequence[float]) -> list[tuple[float, float]]:
    """Points in a box of 100 by 24. It spans at least a tenth of the level, so that noise looks like noise."""
    middle = (max(values) + min(values)) / 2
    span = max(max(values) - min(values), abs(middle) / 10) or 1
    steps = max(len(values) - 1, 1)
    return [
        (round(100 * index / steps, 1), round(12 - 24 * (value - middle) / span, 1))
        for index, value in enumerate(values)
    ]


def _labelled(rows: Markup, headings: Sequence[str]) -> Markup:
    """Gives each cell that is not blank its heading, for a screen too narrow for columns.

    Users' text is escaped by now, so every tag is a template's own.
    """

    def row(found: re.Match[str]) -> str:
        names = (escape(heading.lstrip(">")) for heading in headings)

        def cell(one: re.Match[str]) -> str:
            name = next(names, "")
            is_blank = not re.sub(r'</?(?:div|span|code)(?: class="[^"]*")?>|\s', "", one[2])
            return one[0] if is_blank else f'<td data-name="{name}"{one[1]}>{one[2]}</td>'

        return re.sub(r"<td([^>]*)>(.*?)</td>", cell, found[0], flags=re.DOTALL)

    return Markup(re.sub(r"<tr.*?</tr>", row, str(rows), flags=re.DOTALL))


_templates = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "number": _number,
    "percent": _percent,
    "duration": _duration,
    "moment": _moment,
    "counted": counted,
    "spark": _spark,
    "labelled": _labelled,
    "short": short,
    "rests_on": rests_on,
    "value_in_words": value_in_words,
    "worst_first": worst_first,
    "words": lambda name: str(name).replace("_", " "),
    "json": lambda value: to_json(value, inf_nan_mode="null").decode(),
}
_templates.globals["wording"] = wording


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)


def stylesheet() -> str:
    return (STATIC / "dashboard.css").read_text()
