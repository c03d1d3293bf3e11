"""What the two ends of a link have counted in a period, and whether that is growing."""

from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel, ConfigDict

from fabricscope.analytics.review.places import End
from fabricscope.analytics.views.period import Period
from fabricscope.model.text import sql_literal

Trend = Literal["rising", "steady", "falling"]

_COUNTED = {
    "damaged frames": "errors",
    "uncorrectable codewords": "uncorrected",
    "corrected codewords": "corrected",
    "changes between up and down": "transitions",
    "retransmissions": "retransmits_per_s * interval_ns / 1e9",
}
_FACTOR, _FEWEST = 2, 3


class Count(BaseModel):
    model_config = ConfigDict(frozen=True)

    what: str
    device: str
    port: str
    count: int
    trend: Trend | None


def trend_of(earlier: float, later: float, total: float) -> Trend | None:
    """From the rates in two halves of a period. A few events show none."""
    if total < _FEWEST:
        return None
    return "rising" if later > _FACTOR * earlier else "falling" if earlier > _FACTOR * later else "steady"


def counts(period: Period, ends: Collection[End]) -> dict[End, list[Count]]:
    """Those above zero. Each half is judged by the time that its samples cover, so a gap is no recovery."""
    middle_ns = period.window.start_ns + period.window.length_ns // 2
    sums = ", ".join(
        f"sum({value})::DOUBLE AS n{n}, n{n} / sum(interval_ns) FILTER ({value} IS NOT NULL) AS rate{n}"
        for n, value in enumerate(_COUNTED.values())
    )
    devices, ports = (", ".join(map(sql_literal, sorted({end[n] for end in ends}))) or "NULL" for n in (0, 1))
    among = f"device IN ({devices}) AND port IN ({ports})"
    halves = period.query(
        f"""SELECT device, port, ts_ns > {middle_ns} AS later, {sums}
            FROM ports WHERE {among} AND interval_ns > 0 GROUP BY 1, 2, 3"""
    )
    found = defaultdict[End, list[Count]](list)
    for (device, port), rows in halves.sort("later").group_by("device", "port"):
        for n, what in enumerate(_COUNTED):
            total, rates = round(rows[f"n{n}"].sum()), rows[f"rate{n}"].drop_nulls()
            if total:
                trend = trend_of(rates[0], rates[1], total) if len(rates) == 2 else None
                found[device, port].append(Count(what=what, device=device, port=port, count=total, trend=trend))
    return found
