"""What the two ends of a link have counted in a period, and whether that is growing."""

from collections import defaultdict
from collections.abc import Collection
from itertools import product
from typing import Any, Literal

from fabricscope.analytics.review.places import End
from fabricscope.analytics.views.period import Period
from fabricscope.model.incident import Record

Trend = Literal["rising", "steady", "falling"]

_COUNTED = {
    "damaged frames": "errors",
    "uncorrectable codewords": "uncorrected",
    "corrected codewords": "corrected",
    "changes between up and down": "transitions",
    "retransmissions": "retransmits_per_s * interval_ns / 1e9",
}
_FACTOR, _FEWEST = 2, 3


class Count(Record):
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
        f"sum({value})::DOUBLE AS n{n}, n{n} / sum(if({value} IS NULL, 0, interval_ns)) AS rate{n}"
        for n, value in enumerate(_COUNTED.values())
    )
    wanted = "SELECT unnest($devices::VARCHAR[]) AS device, unnest($ports::VARCHAR[]) AS port"
    halves = period.query(
        f"""SELECT device, port, ts_ns > {middle_ns} AS later, {sums}
            FROM ports SEMI JOIN ({wanted}) USING (device, port) WHERE interval_ns > 0
            GROUP BY 1, 2, 3 ORDER BY later""",
        devices=[device for device, _ in sorted(ends)],
        ports=[port for _, port in sorted(ends)],
    )
    by_end, found = defaultdict[End, list[dict[str, Any]]](list), defaultdict[End, list[Count]](list)
    for half in halves.iter_rows(named=True):
        by_end[half["device"], half["port"]].append(half)
    for (device, port), (n, what) in product(ends, enumerate(_COUNTED)):
        known = [half for half in by_end[device, port] if half[f"n{n}"] is not None]
        if total := round(sum(half[f"n{n}"] for half in known)):
            trend = trend_of(known[0][f"rate{n}"], known[1][f"rate{n}"], total) if known[1:] else None
            found[device, port].append(Count(what=what, device=device, port=port, count=total, trend=trend))
    return found
