"""A chart of whatever a query returned."""

import polars as pl

from fabricscope.analytics.sql.window import Window
from fabricscope.dashboards.charts import COLOURS, Figure, TimeAxis, axis, figure, text

MOST_LINES, MOST_BARS = 12, 60
_MOST_PARTS = 3
_NUMBERED = ("queue", "rank", "step")
_YEAR_2000_NS = 946_684_800 * 10**9


def _is_time(column: pl.Series) -> bool:
    if column.dtype in (pl.Datetime, pl.Date):
        return column.count() > 0
    return column.dtype == pl.Int64 and column.count() > 0 and bool((column.drop_nulls() > _YEAR_2000_NS).all())


def candidates(rows: pl.DataFrame) -> tuple[list[str], list[str], list[str]]:
    """Columns for the horizontal axis (times first), for the vertical one (measurements first), and to split by."""
    flat = [
        column
        for column in rows
        if column.dtype.is_numeric() or column.dtype in (pl.String, pl.Boolean) or _is_time(column)
    ]
    across = sorted(flat, key=lambda column: not _is_time(column))
    up = sorted(
        (one for one in flat if one.dtype.is_numeric() and not _is_time(one)), key=lambda one: not one.dtype.is_float()
    )
    labels = [one for one in flat if not one.dtype.is_float() and not _is_time(one)]
    return [one.name for one in across], [one.name for one in up], [one.name for one in labels]


def _label_parts(rows: pl.DataFrame, x: str, series: str | None) -> list[str]:
    """`x`, and the fewest further columns that give each row a name of its own, as a port does beside its device."""
    others = [one.name for one in rows if one.dtype == pl.String or one.name in _NUMBERED]
    parts = [x]
    given = [series] if series and series != x else []
    for name in (name for name in others if name not in (x, series)):
        if rows[[*parts, name, *given]].n_unique() > rows[[*parts, *given]].n_unique() and len(parts) < _MOST_PARTS:
            parts.append(name)
    return parts if rows[[*parts, *given]].n_unique() == rows.height else [x]


def draw(rows: pl.DataFrame, x: str, y: str, series: str | None) -> Figure:
    """Lines over a time, bars over names, and otherwise points. Every mark is one row: none are added up."""
    line = rows[series].cast(pl.String).fill_null("empty") if series else pl.lit(y)
    parts = _label_parts(rows, x, series) if rows[x].dtype in (pl.String, pl.Boolean) else []
    label = (
        pl.concat_str((rows[name].cast(pl.String).fill_null("empty") for name in parts), separator=":")
        if parts
        else rows[x]
    )
    points = rows.select(x=label, y=rows[y].cast(pl.Float64), line=line).drop_nulls("x")
    x_axis, look, note = axis(), {"type": "scatter", "mode": "markers"}, ""
    if _is_time(points["x"]):
        points = points.with_columns(pl.col("x") if points["x"].dtype == pl.Int64 else pl.col("x").dt.epoch("ns")).sort(
            "x"
        )
        time = TimeAxis(Window(points["x"][0], points["x"][-1]))
        # Joining several rows of one time would draw a scribble.
        look["mode"] = "markers" if points.select("x", "line").is_duplicated().any() else "lines+markers"
        points, x_axis = points.with_columns(x=pl.Series([time.place(ns) for ns in points["x"]])), time.layout()
    elif points["x"].dtype.is_numeric():
        points, x_axis = points.cast({"x": pl.Float64}), axis(title={"text": text(x)})
    else:
        names = points["x"].unique(maintain_order=True)
        note = f"the first {MOST_BARS} of {len(names):,} values" * (len(names) > MOST_BARS)
        points = points.filter(pl.col("x").is_in(names.head(MOST_BARS).implode()))
        points = points.with_columns(x=pl.Series([text(name) for name in points["x"]], dtype=pl.String))
        # Plotly would pile up the bars of one name, as if their values were to be added.
        look = look if points.select("x", "line").is_duplicated().any() else {"type": "bar"}
        x_axis = axis(type="category", title={"text": text(":".join(parts))})
    lines = points.partition_by("line")
    note = note or f"the first {MOST_LINES} of {len(lines):,} lines" * (len(lines) > MOST_LINES)
    traces = [
        look
        | {"name": text(one["line"][0]), "x": one["x"].to_list(), "y": one["y"].to_list()}
        | {"marker": {"color": COLOURS[number % len(COLOURS)]} | ({} if look["type"] == "bar" else {"size": 4})}
        for number, one in enumerate(lines[:MOST_LINES])
    ]
    title = text(y) + f", {note}" * bool(note)
    return figure(
        traces, 380, xaxis=x_axis, yaxis=axis(title={"text": title}), showlegend=len(traces) > 1, barmode="group"
    )
