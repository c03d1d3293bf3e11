"""Finds where a clock stepped, several times and either way, among the sorted rows of its device.

Sorting mixes the rows from before and after a step back, but counters only rise, and so put them in their true order.
There a step is a jump in the stamps. So is an outage: only steps add up to how far the ends are from the others'.
"""

from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.majority import least_wrong_ns
from fabricscope.ingest.event_time.times import AHEAD, event_time
from fabricscope.model.schema import Table
from fabricscope.model.topology import Ints

# In each direction. More jumps back are those of a counter that wraps.
_MOST_STEPS = 8
_LEAST_SAMPLES = 4
_AT, _STAMP, _LAP = "at", "stamp", "lap"


class Suspect(NamedTuple):
    """A device with a hole in its rows, or whose rows cover more or less time than the others'."""

    table: str
    group: str
    device: str
    rows: int
    first_ns: int
    last_ns: int
    """The ends of the others' rows."""
    shift_ns: int
    """How far ahead those are themselves."""


def with_steps(table: Table, rows: pl.DataFrame, suspect: Suspect) -> pl.DataFrame | None:
    """All of the suspect's rows, with `AHEAD`. None unless steps explain them."""
    rows, series = rows.with_columns(event_time(table).alias(_AT)).drop_nulls(_AT), table.series_keys
    rising = [name for name in table.names("counter") if rows[name].count()] or [str(table.order)]
    counter = max(rising, key=lambda name: rows[name].n_unique())
    # The series whose counter moves most often speaks for the device.
    moves = pl.col(counter).n_unique().over(series)
    witness = rows.sort(series).filter(pl.struct(series).rle_id() == pl.struct(series).rle_id().max_by(moves))
    # By time alone, for counters that were reset.
    for order in ([counter, _AT], [_AT]):
        samples = witness.drop_nulls(counter).sort(order)
        stamps, gains = samples[_AT].to_numpy(), np.diff(samples[counter].to_numpy()) * (counter != table.time)
        if len(stamps) >= _LEAST_SAMPLES and (found := _offsets(stamps, gains, suspect)) is not None:
            seen = pl.DataFrame({_STAMP: stamps, AHEAD: found + suspect.shift_ns})
            return _like_witness(table, rows.sort(order), seen, _least_ns(stamps))
    return None


def _least_ns(stamps: Ints) -> int:
    # The median would be too short where two collectors poll a moment apart.
    return least_wrong_ns(int(np.quantile(np.diff(stamps), 0.75)))


def _offsets(stamps: Ints, gains: Ints, others: Suspect) -> Ints | None:
    """How far ahead each stamp is. They are in their true order, and a counter `gains` that much between them."""
    least_ns, jumps = _least_ns(stamps), np.diff(stamps) - int(np.median(np.diff(stamps)))
    # Over an outage the counter gains what it does in many polls, unless it stood still too.
    brief = gains <= 1.5 * gains[jumps <= least_ns].max()
    backs, holes = np.flatnonzero(jumps < -least_ns), np.flatnonzero((jumps > least_ns) & brief)
    # A hole at the very end may be what made it end late, as when a rank stalls.
    holes = holes[(holes >= _LEAST_SAMPLES - 2) & (holes <= len(stamps) - _LEAST_SAMPLES)]
    holes = holes[np.argsort(-jumps[holes])[:_MOST_STEPS]]
    start, end = (int(ns) * (abs(ns) > least_ns) for ns in (stamps[0] - others.first_ns, stamps[-1] - others.last_ns))
    # It may also have begun late or stopped early, with a clock that was right then.
    ends, laps = [(0, end), (start, 0), (start, end), (0, 0)], np.split(stamps, backs + 1)
    if len(backs) > _MOST_STEPS or (len(backs) and min(map(len, laps)) < _LEAST_SAMPLES):
        return None
    if any(later.max() <= earlier.min() + least_ns for earlier, later in pairwise(laps)):
        # Counters that were reset look just so, but for where the device's rows begin and end.
        ends = [(start, end)] * (not start or not end)
    tried = ([*backs, *some] for count in range(len(holes) + 1) for some in combinations(holes, count))
    for steps in filter(None, tried):
        for before, after in ends:
            if 6 * abs(jumps[steps].sum() - (after - before)) <= 5 * least_ns:
                gained = np.zeros(len(stamps), np.int64)
                gained[np.array(steps) + 1] = jumps[steps]
                offsets = gained.cumsum() + (before if after or not before else -gained.sum())
                return offsets * (abs(offsets) > least_ns)
    return None


def _like_witness(table: Table, rows: pl.DataFrame, seen: pl.DataFrame, least_ns: int) -> pl.DataFrame:
    """Gives each row the offset of the nearest stamp in its lap. A lap ends where the clock steps back."""
    time, series = pl.col(_AT), table.series_keys
    seen = seen.with_columns((pl.col(_STAMP).diff() < -least_ns // 2).fill_null(False).cum_sum().alias(_LAP))
    rows = rows.with_columns((time.diff() < -least_ns // 2).fill_null(False).cum_sum().over(series).alias(_LAP))
    # An idle port shows no laps of its own, and goes with the nearest poll. Of two with one stamp, it has one of each.
    polls = seen.group_by(_STAMP).agg(first=pl.min(_LAP), last=pl.max(_LAP)).sort(_STAMP)
    rows = rows.sort(time, maintain_order=True).join_asof(polls, left_on=time, right_on=_STAMP, strategy="nearest")
    of_poll = pl.when(pl.struct(table.keys).is_first_distinct()).then("first").otherwise("last")
    lap = pl.when(pl.max(_LAP).over(series) == seen[_LAP].max()).then(_LAP).otherwise(of_poll)
    rows = rows.select(*table.schema, _AT, lap)
    return rows.join_asof(
        seen.sort(_STAMP), left_on=time, right_on=_STAMP, by=_LAP, strategy="nearest", check_sortedness=False
    ).drop(_AT, _LAP, _STAMP)
