"""How far off each clock was at each of its stamps, in a form that is small enough to keep beside the rows."""

from collections import defaultdict

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.times import AFTER_ALL, AHEAD, at_true_times, clock_names, moved_by
from fabricscope.ingest.store.analyses import WrongClock
from fabricscope.model.schema import Table
from fabricscope.model.topology import Ints

_SPANS = {"device": pl.String, "first": pl.Int64, "last": pl.Int64, "ahead": pl.Int64}
_REPEATED = {"device": pl.String, "at": pl.Int64, "repeated": pl.Int64}


class ClockLog:
    def __init__(self) -> None:
        self._of: dict[tuple[str, str], list[WrongClock]] = defaultdict(list)
        self._latest: dict[tuple[str, str], int] = {}
        self._began_ns = AFTER_ALL

    @property
    def clocks(self) -> list[WrongClock]:
        return [one for own in self._of.values() for one in own]

    def note(self, table: Table, rows: pl.DataFrame) -> None:
        """Rows come in the order of their true times."""
        if self._began_ns == AFTER_ALL:
            self._began_ns = at_true_times(table, rows).select(pl.min(str(table.time))).item() or AFTER_ALL
        if AHEAD not in rows.columns:
            return
        marked = rows.select(AHEAD, device=clock_names(table, rows), at=str(table.time)).drop_nulls().unique()
        marked = marked.sort("device", pl.col("at") - pl.col(AHEAD))
        runs = marked.group_by("device", AHEAD, run=pl.col(AHEAD).rle_id(), maintain_order=True).agg("at")
        for (device, ahead_ns), listed in zip(runs["device", AHEAD].iter_rows(), runs["at"], strict=True):
            key, stamps = (table.name, device), listed.to_numpy()
            if ahead_ns < 0 and not self._latest.get(key):
                # It may now repeat the stamps of its time as a right clock, whose rows had no mark.
                self._was_right_until(key, int(stamps[0]) - ahead_ns)
            self._add(key, ahead_ns, stamps)
            self._latest[key] = ahead_ns

    def _was_right_until(self, key: tuple[str, str], until_ns: int) -> None:
        since_ns = max([self._began_ns, *(one.span[1] + 1 for one in self._of[key] if one.span[0] < until_ns)])
        if since_ns < until_ns:
            self._add(key, 0, np.array([since_ns, until_ns - 1]))

    def _add(self, key: tuple[str, str], ahead_ns: int, stamps: Ints) -> None:
        own = self._of[key]
        places, new = np.searchsorted([one.span[0] for one in own], stamps, "right"), []
        for place in np.unique(places):
            part, below = stamps[places == place], own[place - 1] if place else None
            if below and below.ahead_ns == ahead_ns:
                below.span = below.span[0], max(below.span[1], int(part[-1]))
                continue
            if below:
                below.repeated |= dict.fromkeys(part[part <= below.span[1]].tolist(), ahead_ns)
                part = part[part > below.span[1]]
            if len(part):
                span = int(part[0]), int(part[-1])
                new.append(WrongClock(table=key[0], device=key[1], ahead_ns=ahead_ns, span=span))
        self._of[key] = sorted(own + new, key=lambda one: one.span)


def with_offsets(table: Table, rows: pl.DataFrame, clocks: list[WrongClock]) -> pl.DataFrame:
    """Adds to `AHEAD` for the rows that lie in the spans of these clocks."""
    if not clocks:
        return rows
    spans = pl.DataFrame([(one.device, *one.span, one.ahead_ns) for one in clocks], _SPANS, orient="row").sort("first")
    seen = at_true_times(table, rows).select(device=clock_names(table, rows), at=str(table.time)).with_row_index()
    found = seen.sort("at").join_asof(spans, left_on="at", right_on="first", by="device", check_sortedness=False)
    found = found.sort("index").with_columns(pl.when(pl.col("at") <= pl.col("last")).then("ahead"))
    ahead = found["ahead"]
    if repeated := {(one.device, at, ns) for one in clocks for at, ns in one.repeated.items()}:
        stamps = pl.DataFrame(list(repeated), _REPEATED, orient="row").unique(["device", "at"])
        again = found.join(stamps, on=["device", "at"], how="left", maintain_order="left")["repeated"]
        # Of two rows with one key, that with the higher counts is from after the step.
        counts = pl.sum_horizontal(pl.int_range(pl.len()) / pl.len(), *table.names("counter"))
        is_last = counts.rank("ordinal").over(table.keys) == pl.len().over(table.keys)
        ahead = rows.select(pl.coalesce(pl.when(is_last).then(again), ahead)).to_series()
    return moved_by(rows, pl.lit(ahead))
