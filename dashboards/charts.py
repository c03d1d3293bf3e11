"""Charts over time, as Plotly figures. Their colours work on light and dark, and for the colour-blind."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

import polars as pl

from fabricscope.analytics.sql.window import Window
from fabricscope.analytics.tails import HEALTHY_BELOW, WARNING_ABOVE
from fabricscope.analytics.views.health import status_of
from fabricscope.analytics.views.incidents import episodes_of
from fabricscope.dashboards.spelling import TIMES, spell
from fabricscope.model.incident import Incident
from fabricscope.model.units import MS, SECOND, US, format_time, parse_time

# Plotly uses pandas as soon as its import has begun, which another thread may do while a chart is made.
import_module("pandas")

Figure = dict[str, Any]

BLUE, VERMILLION, AMBER, GREEN, PURPLE, SKY, GREY = (
    "#2B8CCB",
    "#D55400",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#8A93A1",
)
COLOURS = (BLUE, AMBER, GREEN, PURPLE, VERMILLION, SKY)
GRID, CLEAR = "rgba(128,138,154,0.2)", "rgba(0,0,0,0)"
_SHADES = {"warning": "rgba(213,84,0,0.11)", "degraded": "rgba(230,159,0,0.13)"}
_STEPS: dict[str, Sequence[tuple[float, str]]] = {
    "ns": ((SECOND, " s"), (MS, " ms"), (US, " us"), (1, " ns")),
    "B": ((1e9, " GB"), (1e6, " MB"), (1e3, " kB"), (1, " B")),
    "fraction": ((0.01, "%"),),
    "x": ((1, TIMES),),
    "per s": ((1, "/s"),),
    "count": ((1, ""),),
    "state": ((1, ""),),
}
# An axis never ends lower than this, or noise would fill the chart like a fault.
LEAST_TOP = {"fraction": 0.1, "B": 100e3, "x": WARNING_ABOVE * 1.15}
_MOST_SHADES = 100
_TITLE_PIXELS = 38
_ACROSS: dict[str, Any] = {"type": "line", "xref": "paper", "x0": 0, "x1": 1}
_BANDS = ((HEALTHY_BELOW, AMBER, "degraded"), (WARNING_ABOVE, VERMILLION, "warning"))


def text(name: object) -> str:
    """Plotly reads tags and entities in any text."""
    return html.escape(str(name), quote=False)


def scale_for(top: float, unit: str) -> tuple[float, str]:
    """What to divide by, and the suffix that goes with it."""
    steps = _STEPS.get(unit, ((1, f" {unit}"),))
    return next((step for step in steps if top >= 2 * step[0]), steps[-1])


def figure(traces: list[dict[str, Any]], height: int, **layout: Any) -> Figure:
    legend = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom", "bgcolor": CLEAR}
    frame = {"height": height, "margin": {"l": 8, "r": 12, "t": 8, "b": 8}, "legend": legend, "showlegend": False}
    looks = {"paper_bgcolor": CLEAR, "plot_bgcolor": CLEAR, "dragmode": False, "hoverlabel": {"namelength": -1}}
    return {"data": traces, "layout": frame | looks | layout}


def axis(**settings: Any) -> dict[str, Any]:
    return {"gridcolor": GRID, "zerolinecolor": GRID, "automargin": True, "fixedrange": True} | settings


def upright_line(x: float, dash: str) -> dict[str, Any]:
    """A shape that marks one value of the horizontal axis."""
    line = {"width": 1, "dash": dash, "color": GREY}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def markers(x: Sequence[Any], y: Sequence[Any], marker: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {"type": "scatter", "mode": "markers", "x": x, "y": y, "marker": marker, **more}


@dataclass(frozen=True)
class TimeAxis:
    """Dates in a browser stop at milliseconds, so a short range is counted from its first second instead."""

    window: Window

    @property
    def origin_ns(self) -> int | None:
        return self.window.start_ns // SECOND * SECOND if self.window.length_ns < 2 * SECOND else None

    def place(self, ns: int) -> float | str:
        if self.origin_ns is not None:
            return (ns - self.origin_ns) / MS
        return datetime.fromtimestamp(ns / SECOND, UTC).strftime("%Y-%m-%d %H:%M:%S.%f")

    def time_at(self, place: float | str) -> int:
        return parse_time(str(place)) if self.origin_ns is None else self.origin_ns + round(float(place) * MS)

    def layout(self) -> dict[str, Any]:
        ends = [self.place(self.window.start_ns), self.place(max(self.window.end_ns, self.window.start_ns + 1))]
        if self.origin_ns is None:
            stops = [
                (None, 999, "%H:%M:%S.%L"),
                (999, 59_999, "%H:%M:%S"),
                (59_999, 21e6, "%H:%M"),
                (21e6, None, "%b %d %H:%M"),
            ]
            formats = [{"dtickrange": [low, high], "value": spelt} for low, high, spelt in stops]
            return axis(type="date", range=ends, tickformatstops=formats, hoverformat="%b %d %H:%M:%S UTC", tickangle=0)
        title = {"text": f"after {format_time(self.origin_ns)[11:]}", "font": {"size": 12}, "standoff": 4}
        return axis(type="linear", range=ends, ticksuffix=" ms", title=title, tickangle=0)


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    rows: pl.DataFrame
    """line, ts_ns and value."""
    colours: dict[str, str] = field(default_factory=dict)
    """Of the lines, in the order in which they are drawn."""
    absent: str = "Not reported"


def over_time(
    panels: Sequence[Panel], window: Window, incidents: Sequence[Incident], height: int, titled: bool = True
) -> Figure:
    """Panels above one another on one time axis, each `height` pixels high, with the incidents shaded."""
    time = TimeAxis(window)
    traces, shapes, labels = [], _shades(time, incidents), []
    layout: dict[str, Any] = {}
    for number, panel in enumerate(panels):
        y, top = f"y{number + 1 if number else ''}", 1 - number / len(panels)
        domain = [max(0, top - 1 / len(panels)), top - titled * _TITLE_PIXELS / height / len(panels)]
        divisor, y_axis = _value_axis(panel)
        layout |= {"xaxis": time.layout() | {"anchor": y}, y.replace("y", "yaxis"): y_axis | {"domain": domain}}
        traces += _lines(panel, time, divisor, y)
        if titled:
            labels.append(_label(f"<b>{text(panel.title)}</b>", "paper", domain[1]))
        if panel.rows.is_empty():
            labels.append(_label(text(panel.absent), "paper", sum(domain) / 2) | {"x": 0.5, "xanchor": "center"})
        elif panel.unit == "x":
            for level, colour, name in _BANDS:
                line = {"color": colour, "width": 1, "dash": "dash"}
                shapes.append(_ACROSS | {"yref": y, "y0": level, "y1": level, "line": line})
                at = math.log10(level) if y_axis.get("type") == "log" else level
                labels.append(_label(f"{level:g}{TIMES} {name}", y, at) | {"font": {"size": 11}, "yshift": -2})
    listed: set[str] = set()
    for trace in traces:
        trace["showlegend"] = trace["name"] not in listed
        listed.add(trace["name"])
    layout |= {"dragmode": "select", "selectdirection": "h", "hovermode": "x unified"}
    layout |= {"shapes": shapes, "annotations": labels, "showlegend": 1 < len(listed) <= 8}
    return figure(traces or [markers([], [], {})], height * len(panels) + 30, **layout)


def _value_axis(panel: Panel) -> tuple[float, dict[str, Any]]:
    """What to divide the values by, and their axis."""
    if panel.unit == "state":
        return 1, axis(range=[-0.1, 1.1], tickvals=[0, 1], ticktext=["up", "down"])
    highest = max(panel.rows.select(pl.max("value")).item() or 0, LEAST_TOP.get(panel.unit, 0)) or 1
    divisor, suffix = scale_for(highest, panel.unit)
    if panel.unit == "x" and highest > 2 * WARNING_ABOVE:  # or the two bands would be squeezed into the floor
        ticks = [10**power for power in range(9)]
        return 1, axis(type="log", range=[-0.1, math.log10(highest) + 0.15], tickvals=ticks, ticksuffix=suffix)
    span = [-0.02 * highest / divisor, 1.06 * highest / divisor]
    return divisor, axis(range=span, ticksuffix=suffix, nticks=5, visible=not panel.rows.is_empty())


def _label(words: str, y_axis: str, y: float) -> dict[str, Any]:
    place = {"xref": "paper", "x": 0, "xanchor": "left", "yref": y_axis, "y": y, "yanchor": "bottom"}
    return place | {"text": words, "showarrow": False}


def _lines(panel: Panel, time: TimeAxis, divisor: float, y: str) -> list[dict[str, Any]]:
    lines = {name: rows for (name,), rows in panel.rows.partition_by("line", as_dict=True).items()}
    others = sorted((name for name in lines if name not in panel.colours), key=str)
    colours = panel.colours | {name: COLOURS[number % len(COLOURS)] for number, name in enumerate(others)}
    traces = []
    for name in (name for name in colours if name in lines):
        points = _with_gaps(lines[name])
        known = [True, *(value is not None for _, value in points), True]
        beside_a_gap = (not all(known[at : at + 3]) for at in range(len(points)))
        sizes = [5 * (len(points) < 12 or alone) for alone in beside_a_gap]
        trace = {
            "type": "scatter",
            "mode": "lines+markers",
            "name": text(name or panel.title),
            "legendgroup": text(name),
            "x": [time.place(min(ns, time.window.end_ns)) for ns, _ in points],
            "y": [None if value is None else value / divisor for _, value in points],
            "text": [text(spell(value, panel.unit)) for _, value in points],
            "hovertemplate": "%{text}",
            "line": {"color": colours[name], "width": 1.3 if colours[name] == GREY else 2},
            "marker": {"size": sizes, "opacity": 1, "line": {"width": 0}},
            "yaxis": y,
            "cliponaxis": False,
        }
        traces.append(trace)
    return traces


def _with_gaps(rows: pl.DataFrame) -> list[tuple[int, float | None]]:
    """A line breaks where samples are missing, so that a gap never looks like steady traffic."""
    since = pl.col("ts_ns").diff()
    holes = rows.filter(since > 3.5 * since.median()).select(pl.col("ts_ns") - 1, value=pl.lit(None, pl.Float64))
    return pl.concat([rows.select("ts_ns", pl.col("value").cast(pl.Float64)), holes]).sort("ts_ns").rows()


def _shades(time: TimeAxis, incidents: Sequence[Incident]) -> list[dict[str, Any]]:
    window = time.window
    spans = [
        (
            max(one.start_ns, window.start_ns),
            min(one.end_ns or window.end_ns, window.end_ns),
            _SHADES[status_of(incident)],
        )
        for incident in incidents
        if incident.severity != "info"
        for one in episodes_of(incident)
    ]
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line": {"width": 0}}
    return [
        band | {"x0": time.place(start), "x1": time.place(end), "fillcolor": colour}
        for start, end, colour in spans
        if start < end
    ][:_MOST_SHADES]
