"""Cumulative counters to rates, as their signals declare them.

Each counter is differenced against its own previous value and time, since signals come at different cadences and
in separate rows. A first sample, a reset and an impossible leap all give no rate: unknown, never zero or a spike.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from fabricscope.ingest.counters.series import NEVER, SERIES, SeriesIndex, filled
from fabricscope.model.derived_tables import RATES_OF
from fabricscope.model.keys import extended, repeats
from fabricscope.model.signals import LINE_GBPS
from fabricscope.model.tables import SIGNALS
from fabricscope.model.topology import Floats, Ints, Mask, Topology

# A counter is read a little before or after its timestamp, so a full port can show more than line rate.
PLAUSIBLE_OVER_LINE_RATE = 1.5
# No mistake in a link's stated speed explains a leap this far; the whole sample is garbage.
GARBAGE_OVER_LINE_RATE = 20.0
FASTEST_PORT_GBPS = 12_800.0
# Some collectors print large counters with 14 significant digits, so a fall in the last one is rounding.
_PRINTED_PRECISION = 10**13


@dataclass
class _Group:
    """Counters that have always come in the same rows, and so share their times. Arrays are by series."""

    at_ns: Ints
    values: dict[str, Ints]


class Rates:
    """Remembers the last value of every counter of every series in `index`."""

    def __init__(self, index: SeriesIndex, topology: Topology) -> None:
        self._index, self._schema = index, RATES_OF[index.table.name].schema
        self._signals = SIGNALS[index.table.name]
        self._scales = {one.column.name: one.scale for one in self._signals if one.column and one.is_counter}
        self._groups: list[_Group] = []
        self.use(topology)

    def use(self, topology: Topology) -> None:
        self._topology = topology
        self._speed_gbps: Floats = np.empty(0)

    def add_to(self, frame: pl.DataFrame) -> pl.DataFrame:
        """`frame`, as `SeriesIndex.admit` returned it, with the columns of its rates table."""
        series, times = frame[SERIES].to_numpy(), frame["ts_ns"].to_numpy()
        interval, reset = np.full(frame.height, np.nan), np.zeros(frame.height, np.bool_)
        found: dict[str, Floats] = {}
        for group, known in self._groups_in(frame):
            newer = known & (times > group.at_ns[series])
            rows = slice(None) if newer.all() else np.flatnonzero(newer)
            own, again = series[rows], repeats(series[rows])
            before_ns = _previous(group.at_ns, own, times[rows], again)
            elapsed, firsts = (times[rows] - before_ns).astype(np.float64), np.flatnonzero(before_ns == NEVER)
            elapsed[firsts] = np.nan
            # A row's interval is that of the first counter which it has.
            interval[rows] = np.where(np.isnan(interval[rows]), elapsed, interval[rows])
            for name, last in group.values.items():
                counts = filled(frame[name], NEVER)[rows]
                rate, fell = _increase(_previous(last, own, counts, again), counts, firsts)
                if self._scales[name]:
                    rate *= self._scales[name]
                    rate /= elapsed
                found[name] = rate if isinstance(rows, slice) else _spread(rate, rows, frame.height)
                reset[fell if isinstance(rows, slice) else rows[fell]] = True
        speed_gbps = self._series_speeds()[series]
        _forget_implausible(found, reset, speed_gbps)
        return frame.hstack(self._columns(found | {LINE_GBPS: speed_gbps, "interval_ns": interval}, reset))

    def _columns(self, found: dict[str, Floats], reset: Mask) -> list[pl.Series]:
        given = {name: pl.Series(name, values, nan_to_null=True) for name, values in found.items()}
        unknown = pl.Series([None], dtype=pl.Float64).new_from_index(0, len(reset))
        counters = pl.DataFrame({name: given.get(name, unknown) for name in (LINE_GBPS, "interval_ns", *self._scales)})
        formulas = {one.rate.name: one.formula for one in self._signals if one.rate and one.formula is not None}
        own = {one.rate.name: counters[one.column.name] for one in self._signals if one.rate and one.column}
        rates = own | counters.select("interval_ns", **formulas).to_dict() | {"reset": pl.Series(reset)}
        return [
            rates[name].cast(dtype, strict=False).alias(name) for name, dtype in self._schema.items() if name in rates
        ]

    def _groups_in(self, frame: pl.DataFrame) -> Iterator[tuple[_Group, Mask]]:
        """With the rows that have each. A group is split when its counters first come in different rows."""
        present = [name for name in self._scales if frame[name].null_count() < frame.height]
        every = np.ones(frame.height, np.bool_)
        known = {name: frame[name].is_not_null().to_numpy() if frame[name].has_nulls() else every for name in present}
        if new := [name for name in present if not any(name in group.values for group in self._groups)]:
            self._groups.append(_Group(np.empty(0, np.int64), {name: np.empty(0, np.int64) for name in new}))
        groups = []
        for group in self._groups:
            alike: dict[bytes, dict[str, Ints]] = defaultdict(dict)
            for name, values in group.values.items():
                rows = np.packbits(known[name]).tobytes() if name in known else b""
                alike[rows][name] = extended(values, len(self._index), NEVER)
            at_ns = extended(group.at_ns, len(self._index), NEVER)
            groups += [_Group(at_ns.copy() if nth else at_ns, values) for nth, values in enumerate(alike.values())]
        self._groups = sorted(groups, key=lambda group: list(self._scales).index(next(iter(group.values))))
        return ((group, known[name]) for group in self._groups if (name := next(iter(group.values))) in known)

    def _series_speeds(self) -> Floats:
        new = self._index.keys.slice(len(self._speed_gbps))
        if new.height:
            ports = self._topology.port_ids(new) if "port" in new.columns else np.full(new.height, NEVER)
            self._speed_gbps = extended(self._speed_gbps, len(self._index), self._topology.speeds_of(ports))
        return self._speed_gbps


def slow_interval(frame: pl.DataFrame, quantile: float) -> int:
    """That quantile of the rows' intervals, from a sample of them; 0 if none is known."""
    intervals = np.sort(filled(frame["interval_ns"], 0)[:: 1 + frame.height // 1000])
    intervals = intervals[intervals.searchsorted(0, "right") :]
    return int(intervals[round(quantile * (len(intervals) - 1))]) if len(intervals) else 0


def _spread(values: Floats, rows: Ints, size: int) -> Floats:
    spread = np.full(size, np.nan)
    spread[rows] = values
    return spread


def _previous(last: Ints, series: Ints, values: Ints, again: tuple[Ints, Ints]) -> Ints:
    """The value before each of these in its series. `last` is brought up to date."""
    before, (later, earlier) = last.take(series), again
    before[later], last[series] = values[earlier], values
    return before


def _increase(before: Ints, counts: Ints, firsts: Ints) -> tuple[Floats, Ints]:
    """And the rows in which the counter fell. The `firsts` have none before them."""
    increase = np.subtract(counts, before, out=np.empty(len(counts)))
    increase[firsts] = np.nan
    rows = np.flatnonzero(increase < 0)
    fell = -increase[rows] > before[rows] // _PRINTED_PRECISION
    increase[rows] = np.where(fell, np.nan, 0)
    return increase, rows[fell]


def _forget_implausible(found: dict[str, Floats], reset: Mask, speed_gbps: Floats) -> None:
    """When one counter fell, the others may have been cleared too, so none of that sample is trusted."""
    void, line_gbps = reset.copy(), np.where(np.isnan(speed_gbps), FASTEST_PORT_GBPS, speed_gbps)
    for gbps in (found[name] for name in found.keys() & {"tx_bytes", "rx_bytes"}):
        leaps = np.flatnonzero(gbps > PLAUSIBLE_OVER_LINE_RATE * line_gbps)
        void[leaps] |= gbps[leaps] > GARBAGE_OVER_LINE_RATE * line_gbps[leaps]
        gbps[leaps], reset[leaps] = np.nan, True
    if len(rows := np.flatnonzero(void)):
        for rate in found.values():
            rate[rows] = np.nan
