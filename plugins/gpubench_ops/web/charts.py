"""Figures for Plotly. A colour is the name of a CSS variable, which the page resolves for its theme."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from gpubench_ops.records.commits import short
from gpubench_ops.records.history import Night
from gpubench_ops.records.result import Telemetry
from gpubench_ops.reports.markdown import number
from gpubench_ops.reports.timeline import Moment
from gpubench_ops.warehouse.tables.results import Series

Figure = dict[str, Any]

OVERLAY_COLOURS = 6
_MOST_LABELS = 10
_FEW_NIGHTS = 6
_SENSORS = {"vram_mib": "VRAM, MiB", "clock_mhz": "Clock, MHz", "power_w": "Power, W", "temperature_c": "°C"}


def _text(*lines: str) -> str:
    """Escapes a label, since Plotly reads some HTML in them, links included."""
    return "<br>".join(escape(line, quote=False) for line in lines)


def _trace(name: str, points: Iterable[tuple[Any, Any]], colour: str, **more: Any) -> Figure:
    listed = list(points)
    axes = {"x": [x for x, _ in listed], "y": [y for _, y in listed]}
    return {"name": _text(name), **axes, "mode": "lines", "line": {"color": colour, "width": 2}, **more}


def _dots(name: str, points: Iterable[tuple[Any, Any]], colour: str, symbol: str, **more: Any) -> Figure:
    return _trace(
        name, points, colour, mode="markers", marker={"color": colour, "symbol": symbol, "size": 9}, **more
    )


def _band(
    name: str, edges: Sequence[tuple[Any, float, float]], shape: str = "linear", **more: Any
) -> list[Figure]:
    quiet = {"line": {"width": 0, "shape": shape}, "hoverinfo": "skip", **more}
    return [
        _trace("", ((x, low) for x, low, _ in edges), "", **quiet | {"showlegend": False}),
        _trace(name, ((x, high) for x, _, high in edges), "", fill="tonexty", fillcolor="--band", **quiet),
    ]


def _rule(axis: str, at: Any, colour: str, label: str = "", dash: str = "dash") -> Figure:
    other = "y" if axis == "x" else "x"
    ends = {f"{axis}0": at, f"{axis}1": at, f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    where = {"textposition": "end", "xanchor": "right", "yanchor": "bottom"}
    words = {"text": _text(label), "font": {"color": colour, "size": 11}, **where}
    return {"type": "line", **ends, "line": {"color": colour, "width": 1, "dash": dash}, "label": words}


def _clickable(nights: Sequence[Night], notes: Iterable[Sequence[str]]) -> Figure:
    return {
        "customdata": [night.result_id for night in nights],
        "text": [_text(str(night.night), *note) for night, note in zip(nights, notes, strict=True)],
        "hoverinfo": "text",
    }


def _history_line(series: Series, name: str, nights: Sequence[Night], colour: str, width: float) -> Figure:
    valid = [night for night in nights if night.valid]
    notes = ([name, f"{number(n.value or 0)} {series.unit}", *n.marks] for n in valid)
    style = {"line": {"color": colour, "width": width}, "marker": {"size": 7 if len(valid) < 60 else 4}}
    points = ((night.night, night.value) for night in valid)
    return _trace(name, points, colour, mode="lines+markers", **style, **_clickable(valid, notes))


def _changes(moment: Moment) -> list[str]:
    return [f"{name}: {short(old)[:60]} → {short(new)[:60]}" for name, (old, new) in moment.changed.items()]


def _event_strip(moments: Sequence[Moment]) -> list[Figure]:
    """A lane under the chart for each kind of thing that happened."""
    lanes = [
        ("new build", "--muted", "line-ns-open", [m for m in moments if "build" in m.changed]),
        ("new driver", "--warn", "triangle-up", [m for m in moments if "driver" in m.changed]),
        (
            "other change",
            "--muted",
            "diamond",
            [m for m in moments if m.changed.keys() - {"build", "driver"}],
        ),
        ("quarantined", "--warn", "circle-open", [m for m in moments if m.night.quarantine]),
        ("failed", "--bad", "x", [m for m in moments if m.night.failed]),
    ]
    traces = []
    for name, colour, symbol, own in (lane for lane in lanes if lane[3]):
        notes = ([*_changes(m), (m.night.quarantine or m.night.reason or "")[:100]] for m in own)
        click = _clickable([m.night for m in own], notes)
        traces.append(
            _dots(name, ((m.date, name) for m in own), colour, symbol, yaxis="y2", showlegend=False, **click)
        )
    return traces


def history_chart(
    series: Series, moments: Sequence[Moment], others: Mapping[Series, Sequence[Night]]
) -> Figure:
    def name(one: Series) -> str:
        return one.host if any(other.host != series.host for other in others) else one.environment_label

    edges = [(m.date, m.band[1], m.band[2]) for m in moments if m.band]
    data = _band("noise band", edges, "hv") if len(edges) > 2 else []
    data += [
        _history_line(other, name(other), nights, f"--line-{index % OVERLAY_COLOURS}", 1.2)
        for index, (other, nights) in enumerate(others.items())
    ]
    data.append(_history_line(series, name(series), [m.night for m in moments], "--accent", 2.5))
    drivers = [m for m in moments if "driver" in m.changed][-_MOST_LABELS:]
    shapes = [_rule("x", m.date, "--warn", f"driver {m.changed['driver'][1][:24]}", "dot") for m in drivers]
    steps = []
    for moment in moments:
        if moment.step_pct is not None:
            colour = "--good" if (moment.step_pct > 0) == (series.better == "higher") else "--bad"
            shapes.append(_rule("x", moment.date, colour))
            label = {"text": f"{moment.step_pct:+.1f}%", "font": {"color": colour}, "showarrow": False}
            steps.append({"x": moment.date, "yref": "paper", "y": 1, "yanchor": "bottom", **label})
    strip = _event_strip(moments)
    height = 0.06 * len(strip)
    layout: Figure = {
        "xaxis": {"type": "date", "anchor": "y2" if strip else "y"},
        "yaxis": {"title": {"text": _text(series.unit)}, "domain": [height + 0.03 * bool(strip), 1]},
        "yaxis2": {"domain": [0, height or 0.01], "type": "category", "fixedrange": True, "dtick": 1},
        "shapes": shapes,
        "annotations": steps,
    }
    dates = {night.night for nights in others.values() for night in nights} | {m.date for m in moments}
    if len(dates) < _FEW_NIGHTS:  # left alone, the axes would show hours, and magnify the noise
        layout["xaxis"] |= {"tickformat": "%Y-%m-%d", "tickvals": sorted(dates)}
        layout["yaxis"]["rangemode"] = "tozero"
    return {"data": data + strip, "layout": layout}


def trace_chart(telemetry: Telemetry) -> Figure | None:
    """A panel for each sensor that gave readings."""
    trace, titles = (
        telemetry.trace,
        _SENSORS | ({"power_w": "Whole chip, W"} if telemetry.power_includes_cpu else {}),
    )
    readings = {
        name: [(p.at_s, getattr(p, name)) for p in trace if getattr(p, name) is not None] for name in _SENSORS
    }
    if not (sensors := [name for name in _SENSORS if readings[name]]):
        return None
    data = []
    layout: Figure = {"showlegend": False, "hovermode": "x"}
    for index, name in enumerate(sensors):
        axis, top = str(index + 1) if index else "", 1 - index / len(sensors)
        colour = f"--line-{index - 1}" if index else "--accent"
        data.append(_trace(titles[name], readings[name], colour, yaxis=f"y{axis}"))
        domain = [top - 0.86 / len(sensors), top]
        layout[f"yaxis{axis}"] = {"title": {"text": titles[name]}, "domain": domain, "rangemode": "tozero"}
        layout["xaxis"] = {"title": {"text": "seconds"}, "anchor": f"y{axis}"}
    return {"data": data, "layout": layout}
