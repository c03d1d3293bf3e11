"""Figures of a job's durations that have no time axis."""

import math
from collections.abc import Mapping

import polars as pl

from fabricscope.analytics.views.jobs import RankHeat
from fabricscope.dashboards import maps
from fabricscope.dashboards.charts import AMBER, BLUE, Figure, axis, figure, text, upright_line
from fabricscope.dashboards.spelling import spell


def distribution(histograms: Mapping[str, pl.DataFrame], marks: Mapping[str, float]) -> Figure:
    """Both axes are logarithmic, or the tail, which is the point, would not show."""
    traces, edges = [], []
    for (name, bins), colour in zip(histograms.items(), (BLUE, AMBER), strict=False):
        rows = [(math.log10(low), math.log10(high), share) for low, high, share in bins.rows()]
        edges += [edge for row in rows for edge in row[:2]]
        traces.append(
            {
                "type": "bar",
                "name": text(name),
                "x": [(low + high) / 2 for low, high, _ in rows],
                "width": [high - low for low, high, _ in rows],
                "y": [100 * share for *_, share in rows],
                "hovertext": [
                    text(f"{spell(a, 'ns')} to {spell(b, 'ns')}: {spell(share, 'fraction')}")
                    for a, b, share in bins.rows()
                ],
                "hoverinfo": "text",
                "marker": {"color": colour, "opacity": 0.65 if len(histograms) > 1 else 0.85, "line": {"width": 0}},
            }
        )
    low, high = min(edges, default=0) - 0.02, max(edges, default=1) + 0.02
    ticks = _round_ticks(low, high)
    least = math.floor(math.log10(min((share for trace in traces for share in trace["y"]), default=1)) - 0.3)
    shares = [10.0**power for power in range(least, 3)]
    at = {name: math.log10(max(value, 1)) for name, value in marks.items()}
    return figure(
        traces,
        230,
        barmode="overlay",
        showlegend=len(histograms) > 1,
        xaxis=axis(
            range=[low, high],
            tickvals=[math.log10(one) for one in ticks],
            ticktext=[spell(one, "ns") for one in ticks],
            tickangle=0,
        ),
        yaxis=axis(type="log", range=[least, 2.4], tickvals=shares, ticktext=[f"{share:g}%" for share in shares]),
        shapes=[upright_line(x, "dot") for x in at.values()],
        annotations=[
            {"x": x, "yref": "paper", "y": 1, "yanchor": "top", "text": name, "showarrow": False, "xanchor": side}
            for (name, x), side in zip(at.items(), ("right", "left"), strict=False)
        ],
    )


def _round_ticks(low: float, high: float) -> list[float]:
    """At most six round values between two powers of ten."""
    powers = range(math.floor(low), math.ceil(high))
    ticks: list[float] = []
    for steps in ((1,), (1, 3), (1, 2, 5), range(1, 10), [n / 10 for n in range(10, 100)]):
        ticks = [step * 10.0**power for power in powers for step in steps if low <= math.log10(step) + power <= high]
        if len(ticks) >= 3:
            break
    return ticks[:: math.ceil(len(ticks) / 6) or 1]


def _row_name(ranks: list[int]) -> str:
    """A communicator's ranks need not be neighbours, and a span would name others too."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"ranks {ranks[0]}-{ranks[-1]}"
    return "ranks " + ", ".join(map(str, ranks if len(ranks) <= 4 else [*ranks[:2], "...", ranks[-1]]))


def ranks_by_steps(heat: RankHeat, lateness: bool) -> Figure:
    cells = heat.cells.rename({"rank": "row", "step": "column"})
    rows = {first: _row_name(heat.rows[first]) for first in cells["row"].unique().sort()}
    columns = {step: f"step {step}" for step in cells["column"].unique().sort()}
    steps, scale = axis(type="category", nticks=8, tickangle=0), maps.TROUBLE if lateness else maps.AMOUNT
    return maps.heat_map(cells, rows, columns, steps, "ns", scale, from_zero=lateness)
