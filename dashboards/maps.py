"""Figures of place: the topology, the pause tree on it, and heat maps."""

import math
from collections.abc import Sequence
from typing import Any

import polars as pl

from fabricscope.analytics.views.fabric_map import FabricMap
from fabricscope.analytics.views.incidents import PauseTree
from fabricscope.dashboards.charts import (
    CLEAR,
    GREY,
    LEAST_TOP,
    VERMILLION,
    Figure,
    axis,
    figure,
    markers,
    scale_for,
    text,
)
from fabricscope.dashboards.spelling import spell
from fabricscope.model.text import plural

_QUIET = "rgba(128,138,154,0.2)"
TROUBLE = [[0, _QUIET], [0.02, "rgba(230,159,0,0.25)"], [0.45, "rgba(230,140,0,0.75)"], [1, "rgba(213,70,0,1)"]]
AMOUNT = [[0, _QUIET], [1, "rgba(20,125,200,1)"]]
_ROW_PIXELS = 105
_MOST_EDGES = 700


def _colouring(top: float | None, unit: str, scale: list[list[Any]], low: float = 0) -> tuple[float, dict[str, Any]]:
    """What to divide values by, and the colour axis for them."""
    highest = max(top or 0, LEAST_TOP.get(unit, 0)) or 1
    highest = max(highest, 1) if unit == "fraction" and highest > 0.5 else highest
    divisor, suffix = scale_for(highest, unit)
    bar = {"ticksuffix": suffix, "thickness": 10, "outlinewidth": 0, "nticks": 4, "xpad": 6}
    return divisor, {"colorscale": scale, "cmin": low / divisor, "cmax": highest / divisor, "colorbar": bar}


def node_name(members: Sequence[str]) -> str:
    return members[0] if len(members) == 1 else f"{members[0]} +{len(members) - 1}"


def topology(
    fabric: FabricMap,
    unit: str,
    scale: list[list[Any]],
    roots: Sequence[int] = (),
    arrows: Sequence[tuple[int, int]] = (),
    blank: str = "not reported",
    letters: int = 100,
) -> Figure:
    """A row for each tier. A hollow node has no value; `roots` are ringed."""
    nodes = _placed(fabric)
    at: list[tuple[float, float]] = nodes.select("x", "y").rows()
    divisor, colours = _colouring(nodes.select(pl.max("value")).item(), unit, scale)
    edges = fabric.edges.gather_every(fabric.edges.height // _MOST_EDGES + 1).rows()
    faint = {"color": f"rgba(128,138,154,{0.35 if len(edges) < 150 else 0.12})", "width": 1}
    traces = [_segments([(at[a], at[b]) for a, b in edges], faint), *_arrows([(at[a], at[b]) for a, b in arrows])]
    traces += [
        _nodes(rows, unit, divisor, known, blank) for (known,), rows in nodes.group_by(pl.col("value").is_not_null())
    ]
    ring = {"size": 28, "symbol": "circle-open-dot", "color": VERMILLION, "line": {"width": 3}}
    xs, ys = [at[root][0] for root in roots], [at[root][1] for root in roots]
    traces.append(markers(xs, ys, ring, cliponaxis=False, hoverinfo="skip"))
    tiers = nodes.group_by("y", maintain_order=True).agg(pl.first("role"), n=pl.col("members").list.len().sum())
    names = [plural(n, role).replace("leafs", "leaves") for _, role, n in tiers.rows()]
    return figure(
        traces,
        _ROW_PIXELS * tiers.height + 20,
        xaxis=axis(visible=False, range=[-0.015, 1.015]),
        yaxis=axis(tickvals=tiers["y"].to_list(), ticktext=names, showgrid=False, range=[0.5, tiers.height + 0.5]),
        coloraxis=colours,
        annotations=_labels(nodes, roots, letters) + _plane_names(nodes),
        hovermode="closest",
    )


def _placed(fabric: FabricMap) -> pl.DataFrame:
    return fabric.nodes.with_columns(y=pl.col("tier").rank("dense"), crowd=pl.len().over("tier"))


def pause_tree(tree: PauseTree, compact: bool = False) -> Figure:
    roots = [] if tree.root is None else [tree.root]
    drawn = topology(
        tree.fabric, "fraction", TROUBLE, roots, tree.arrows, "no time held is known", 55 if compact else 75
    )
    if tree.root is not None and tree.far_end is not None:
        at = _placed(tree.fabric).select("x", "y").rows()
        drawn["data"].insert(1, _segments([(at[tree.root], at[tree.far_end])], {"color": VERMILLION, "width": 3}))
    if compact:
        drawn["layout"]["height"] = int(0.72 * drawn["layout"]["height"])
        drawn["layout"]["yaxis"]["visible"] = False
    drawn["layout"]["coloraxis"] |= {"showscale": not compact and tree.fabric.nodes["value"].count() > 0}
    return drawn


Point = tuple[float, float]


def _segments(pairs: Sequence[tuple[Point, Point]], line: dict[str, Any]) -> dict[str, Any]:
    xs, ys = ([value for a, b in pairs for value in (a[part], b[part], None)] for part in (0, 1))
    return {"type": "scatter", "mode": "lines", "x": xs, "y": ys, "line": line, "hoverinfo": "skip"}


def _arrows(pairs: Sequence[tuple[Point, Point]]) -> list[dict[str, Any]]:
    """The head sits part of the way along, clear of the node and of an arrow coming the other way."""
    few = len(pairs) < 60
    halves = [(a, (a[0] + 0.7 * (b[0] - a[0]), a[1] + 0.7 * (b[1] - a[1]))) for a, b in pairs]
    head = {
        "symbol": "arrow",
        "angleref": "previous",
        "size": [0, 12 if few else 7, 0] * len(pairs),
        "color": VERMILLION,
    }
    heads = _segments(halves, {}) | {"mode": "markers", "marker": head | {"opacity": 1, "line": {"width": 0}}}
    return [_segments(pairs, {"color": f"rgba(213,84,0,{0.8 if few else 0.35})", "width": 1.6 if few else 1}), heads]


def _nodes(rows: pl.DataFrame, unit: str, divisor: float, known: bool, blank: str) -> dict[str, Any]:
    hovers = [
        f"<b>{text(members[0])}</b>"
        + (f" to <b>{text(members[-1])}</b>, worst of {len(members):,}" if len(members) > 1 else "")
        + (f"<br>plane {text(plane)}" if plane else "")
        + f"<br>{text(spell(value, unit)) if known else blank}"
        for members, plane, value in rows.select("members", "plane", "value").rows()
    ]
    fill = {"color": (rows["value"] / divisor).to_list(), "coloraxis": "coloraxis"} if known else {"color": CLEAR}
    marker = fill | {
        "size": [min(18, max(11, 360 // crowd)) for crowd in rows["crowd"]],
        "symbol": ["circle" if role == "host" else "square" for role in rows["role"]],
        "opacity": 1,
        "line": {"color": "rgba(128,138,154,0.9)", "width": 1},
    }
    pointed_at = {"customdata": [[node] for node in rows["node"]], "hovertext": hovers, "hoverinfo": "text"}
    return markers(rows["x"].to_list(), rows["y"].to_list(), marker, cliponaxis=False, **pointed_at)


def _plane_names(nodes: pl.DataFrame) -> list[dict[str, Any]]:
    top = nodes.filter(pl.col("y") == pl.max("y")).drop_nulls("plane")
    planes = top.group_by("plane", maintain_order=True).agg(pl.mean("x"), pl.first("y")).rows()
    above = {"yshift": 40, "showarrow": False, "font": {"size": 11}}
    return [
        above | {"x": x, "y": y, "text": f"<b>plane {text(name)}</b>"} for name, x, y in planes if 1 < len(planes) <= 8
    ]


def _labels(nodes: pl.DataFrame, roots: Sequence[int], letters: int) -> list[dict[str, Any]]:
    """As many names as fit in a row of so many letters: roots first, then the highest values."""
    placed: list[tuple[float, float, float]] = []
    labels = []
    ranked = nodes.sort(pl.col("node").is_in(roots), "value", descending=True, nulls_last=True, maintain_order=True)
    top = nodes["y"].max()
    for node, x, y, members, crowd in ranked.select("node", "x", "y", "members", "crowd").rows():
        name, root = node_name(members), node in roots
        name = name if len(name) <= 28 else f"{name[:12]}…{name[-14:]}"
        half = (len(name) + 1.5) / letters / 2
        label = {"x": x, "y": y, "text": f"<b>{text(name)}</b>" if root else text(name), "showarrow": False}
        label["font"] = {"size": 13 if root else 11}
        # Above and below a middle tier are its links, so a name goes beside its node if there is room.
        if 1 < y < top and 2 * half + 0.03 < 1 / crowd:
            side = -1 if 1.7 * half < x < 0.5 else 1
            labels.append(label | {"xanchor": "left" if side > 0 else "right", "xshift": side * (17 if root else 10)})
            continue
        x = min(max(x, half - 0.015), 1.015 - half)
        if all(y != row or abs(x - middle) >= half + other for middle, row, other in placed):
            placed.append((x, y, half))
            labels.append(label | {"x": x, "yshift": (26 if root else 19) * (1 if y == top else -1)})
    return labels


def heat_map(
    cells: pl.DataFrame,
    rows: dict[Any, str],
    columns: dict[int, Any],
    x_axis: dict[str, Any],
    unit: str,
    scale: list[list[Any]],
    *,
    from_zero: bool = True,
    clickable: bool = False,
) -> Figure:
    """`cells` has row, column and value; `rows` and `columns` give labels and places. A missing cell is blank."""
    low, top = cells.select(low=pl.min("value"), top=pl.max("value")).row(0)
    divisor, colours = _colouring(top, unit, scale, 0 if from_zero or low == top else low)
    known = {(row, column): value for row, column, value in cells.select("row", "column", "value").drop_nulls().rows()}
    grid = [[known.get((row, column)) for column in columns] for row in rows]
    labels = [text(label) for label in rows.values()]
    trace: dict[str, Any] = {
        "type": "heatmap",
        "x": list(columns.values()),
        "y": list(range(len(rows))),
        "z": [[None if value is None else value / divisor for value in line] for line in grid],
        "text": [
            [f"{label}: {text(spell(value, unit))}" for value in line] for label, line in zip(labels, grid, strict=True)
        ],
        "hovertemplate": "%{text}<br>%{x}<extra></extra>",
        "hoverongaps": False,
        "coloraxis": "coloraxis",
        "ygap": 1 if len(rows) <= 32 else 0,
    }
    traces = [trace | {"hoverinfo": "skip", "hovertemplate": None}, _targets(trace)] if clickable else [trace]
    every = math.ceil(len(rows) / 32)
    y_axis = axis(
        range=[len(rows) - 0.5, -0.5],
        tickvals=list(range(0, len(rows), every)),
        ticktext=labels[::every],
        showgrid=False,
        zeroline=False,
    )
    height = min(max(22 * len(rows), 90), 520) + 50
    return figure(
        traces, height, xaxis=x_axis | {"showgrid": False, "zeroline": False}, yaxis=y_axis, coloraxis=colours
    )


def _targets(heat: dict[str, Any]) -> dict[str, Any]:
    """The cells of a heat map cannot be selected, so each gets an invisible point that can."""
    return markers(
        heat["x"] * len(heat["y"]),
        [row for row in heat["y"] for _ in heat["x"]],
        {"color": CLEAR, "size": 22},
        text=[words for row in heat["text"] for words in row],
        hovertemplate=heat["hovertemplate"],
        hoverlabel={"bordercolor": GREY},
    )
