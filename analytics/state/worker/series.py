"""Every series of one table of ports, each as of its latest sample.

Signals come at different cadences, in rows that hold only some of them. Each such form of row is a series of its own.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from fabricscope.analytics.state.worker.roster import Roster
from fabricscope.analytics.state.worker.samples import AT, LAST_GAP, Judge, Samples
from fabricscope.ingest.counters.series import filled
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.wire.digest_tables import BIT_OF, LOADS, SEEN_PFC
from fabricscope.model.keys import ABSENT, NAME, KeyIndex, by_group, extended, repeats
from fabricscope.model.tables import TABLES
from fabricscope.model.topology import Floats, Ints, Mask

_PFC_COUNTERS = ("pfc_rx_frames", "pfc_tx_frames", "pfc_rx_pause_ns", "pfc_tx_pause_ns")
# Their values stay in the processor's cache. With fewer, threads would trade the interpreter lock too often.
_SAMPLES_A_BLOCK = 65_536
_LOAD_BITS = sum(BIT_OF[name] for name in LOADS)


@dataclass
class Taken:
    """The new samples of a batch. The next batch overwrites them."""

    series: Ints
    samples: Samples
    previous: Ints
    """Of each, the place of the sample before it in its series; ABSENT if that came in an earlier batch."""


class PortSeries:
    def __init__(self, table: str) -> None:
        self.table, self.judge, self._index = table, Judge(table), KeyIndex()
        self.keys = TABLES[table].series_keys
        self.latest = self.judge.unknown(0)
        """By series."""
        self._room = self.judge.unknown(0)
        self.port: Ints = np.empty(0, np.int64)
        self.queue, self.form = np.empty(0, np.int32), np.empty(0, np.int32)
        self.unsent: Mask = np.empty(0, np.bool_)
        """The correlator has not had its latest sample."""
        self.counts_port: Mask = np.empty(0, np.bool_)
        """Of a port's series that give a load, just one has this."""
        self._counted: Mask = np.empty(0, np.bool_)
        self._spans: Ints = np.empty((2, 0), np.int64)
        """By device: its first series, and the one after its last."""

    def ids(self, rows: pl.DataFrame, roster: Roster) -> Ints:
        form = self._forms(rows)
        keys = [rows[name] if name == "queue" else rows[name].cast(NAME) for name in self.keys]
        series, firsts = self._index.admit(pl.DataFrame([*keys, pl.Series("form", form)]))
        if len(firsts):
            new, size = rows[firsts], len(self._index)
            ports, queue = roster.admit(new), new["queue"].to_numpy() if "queue" in self.keys else ABSENT
            self._counted = extended(self._counted, int(ports.max()) + 1, False)
            counts = (form[firsts] & _LOAD_BITS != 0) & ~self._counted[ports]
            counts[np.flatnonzero(counts)[repeats(ports[counts])[0]]] = False
            self._counted[ports[counts]] = True
            self.port, self.queue = extended(self.port, size, ports), extended(self.queue, size, queue)
            self.form, self.unsent = extended(self.form, size, form[firsts]), extended(self.unsent, size, False)
            self.counts_port = extended(self.counts_port, size, counts)
            self._spans = extended(self._spans, roster.n_devices, [[AFTER_ALL], [0]])
            np.minimum.at(self._spans[0], roster.device[ports], series[firsts])
            np.maximum.at(self._spans[1], roster.device[ports], series[firsts] + 1)
            unknown = self.judge.unknown(1)
            clocks, values = self.latest
            self.latest = Samples(extended(clocks, size, unknown.clocks), extended(values, size, unknown.values))
        return series

    def around(self, devices: Ints) -> Ints:
        """Their series and any between those, in order. A device's ports report together, so few lie between."""
        starts, ends = self._spans[:, devices[devices < self._spans.shape[1]]]
        order = np.argsort(starts)
        ends = np.maximum.accumulate(ends[order])
        counts = (ends - np.maximum(starts[order], np.append(0, ends)[:-1])).clip(0)
        return np.arange(counts.sum()) + np.repeat(ends - np.cumsum(counts), counts)

    def take(self, rows: pl.DataFrame, series: Ints, line_gbps: Floats) -> Taken:
        """Rows that are no newer than their series are left out. `line_gbps` is by port."""
        order, previous, rounds = _in_rounds(series, rows["ts_ns"].to_numpy(), self.latest.clocks[AT])
        chosen = slice(None) if np.array_equal(order, np.arange(rows.height)) else order
        series, now = series[chosen], self._given(rows, chosen, len(order))
        line = line_gbps.take(self.port.take(series)).astype(np.float32)
        for first, end in pairwise(rounds):
            for start in range(first, end, _SAMPLES_A_BLOCK):
                block = slice(start, min(start + _SAMPLES_A_BLOCK, end))
                before = now.take(previous[block]) if first else self.latest.take(series[block])
                self.judge.advance(before, Samples(now.clocks[:, block], now.values[:, block]), line[block])
        return Taken(series, now, previous)

    def before(self, taken: Taken, name: str) -> Floats:
        """A value as of the sample before each."""
        row, again = self.judge.row[name], np.flatnonzero(taken.previous != ABSENT)
        values = self.latest.values[row].take(taken.series)
        values[again] = taken.samples.values[row, taken.previous[again]]
        return values.astype(np.float64)

    def keep(self, taken: Taken, sent: Mask) -> None:
        self.unsent[taken.series] = ~sent
        latest, new = self.latest, taken.samples
        for kept_row, new_row in zip([*latest.clocks, *latest.values], [*new.clocks, *new.values], strict=True):
            kept_row[taken.series] = new_row

    def _forms(self, rows: pl.DataFrame) -> Ints:
        """Which signals each row has. A counter that has come gives a signal, even where its rate is unknown."""
        form = np.zeros(rows.height, np.int64)
        for signal in (one for one in self.judge.signals if one.column):
            assert signal.column
            column = rows[signal.column.name if signal.column.name in rows.columns else signal.name]
            if not column.has_nulls():
                form |= BIT_OF[signal.name]
            elif column.null_count() < rows.height:
                form |= column.is_not_null().to_numpy() * BIT_OF[signal.name]
        return form

    def _given(self, rows: pl.DataFrame, order: Ints | slice, count: int) -> Samples:
        # Fresh memory of this size costs more than filling it does.
        self._room = Samples(extended(self._room.clocks, count, 0), extended(self._room.values, count, 0))
        now = Samples(self._room.clocks[:, :count], self._room.values[:, :count])
        now.clocks[AT] = rows["ts_ns"].to_numpy()[order]
        now.clocks[LAST_GAP] = filled(rows["interval_ns"], 0)[order] if "interval_ns" in rows.columns else 0
        for row, name in enumerate(self.judge.given[:-1]):
            now.values[row] = _numbers(rows[name])[order] if rows[name].null_count() < rows.height else np.nan
        paused = [filled(rows[name], 0) > 0 for name in _PFC_COUNTERS if name in rows.columns]
        now.values[self.judge.row[SEEN_PFC]] = np.any(paused, axis=0)[order] if paused else 0
        return now


def _numbers(column: pl.Series) -> Floats:
    return (column.cast(pl.Float32) if column.dtype == pl.Boolean else column).to_numpy()


def _in_rounds(series: Ints, times: Ints, latest_ns: Ints) -> tuple[Ints, Ints, list[int]]:
    """Orders the rows as each series' first, then each one's second, and so on, so that a round is worked at once.

    Returns the rows, the place in that order of the one before each, and where each round begins and ends.
    """
    rows = np.flatnonzero(times > latest_ns.take(series))
    later, earlier = repeats(series.take(rows))
    if (times[rows[later]] <= times[rows[earlier]]).any():
        rows = rows[np.lexsort((times[rows], series[rows]))]
        rows = rows[(np.diff(series[rows], prepend=ABSENT) != 0) | (np.diff(times[rows], prepend=0) != 0)]
        later, earlier = repeats(series[rows])
    nth, first = np.arange(len(later)), np.ones(len(rows), np.bool_)
    turns, by_turn = by_group(nth - np.maximum.accumulate(nth * (earlier != np.roll(later, 1))))
    first[later] = False
    order, firsts = np.append(np.flatnonzero(first), later[by_turn]), len(rows) - len(later)
    place, previous = np.empty_like(order), np.full(len(rows), ABSENT)
    place[order] = np.arange(len(rows))
    previous[firsts:] = place[earlier[by_turn]]
    return rows.take(order), previous, np.cumsum([0, firsts, *np.bincount(turns)]).tolist()
