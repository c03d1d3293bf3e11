"""Turns series of samples into rows of a port's counters, with array operations only."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from fabricscope.ingest.readers.prometheus.catalog import UNUSED, Catalog, Places
from fabricscope.ingest.readers.prometheus.exporters import Exporters
from fabricscope.ingest.readers.prometheus.facts import Facts, is_fact
from fabricscope.ingest.readers.prometheus.matrix import Matrix
from fabricscope.ingest.readers.prometheus.replicas import Replicas
from fabricscope.ingest.readers.prometheus.values import NO_VALUE, Values
from fabricscope.ingest.readers.reading import InputReading, Session
from fabricscope.ingest.readers.schedulers.pods import POD_METRICS, Pods
from fabricscope.model.keys import by_group, extended
from fabricscope.model.schema import FLOAT, Column, Table
from fabricscope.model.topology import Ints, Mask


class Assembler:
    """One for each run, as it remembers the series. Use `assembler_of`."""

    def __init__(self, session: Session) -> None:
        self.exporters, self._facts = Exporters(session.settings.paths), Facts(session.settings.aliases)
        self.expects_replicas = False
        """Any series may turn out to have one, on a server that has not answered yet."""
        self.forget_series()

    def forget_series(self) -> None:
        self.catalog = Catalog(self.exporters, self._facts)
        self._values, self._replicas, self._places = Values(self.catalog), Replicas(), self.catalog.places
        self._best_rank = np.empty(0, np.int64)
        """By cell."""
        self._facts.revised = False

    def wants(self, metric: str) -> bool:
        return metric in POD_METRICS or is_fact(metric) or self.exporters.wants(metric) is not None

    def add(self, matrices: Sequence[Matrix], reading: InputReading) -> None:
        """They cover one stretch of time. Replicas, and the counters of one sum, must be among them together."""
        self._meet(matrices, reading)
        parts = [part for matrix in matrices for part in self._valued(matrix, reading)]
        if not parts:
            return
        series, ts_ns, values = self._once(*map(np.concatenate, zip(*parts, strict=True)))
        tables = [each.target.table for each in self.catalog.renderings]
        for name, table in {table.name: table for table in tables}.items():
            of_table = np.array([*(each.name == name for each in tables), False])[self._places.rendering]
            if len(own := np.flatnonzero(of_table[series])):
                reading.add(table, self._rows(table, series[own], ts_ns[own], values[own]), 1)

    def _meet(self, matrices: Sequence[Matrix], reading: InputReading) -> None:
        if not (new := self.catalog.unknown(matrices)):
            return
        self._facts.learn(list(new.values()), reading)
        if self._facts.revised:
            self.forget_series()
            new = self.catalog.unknown(matrices)
        try:
            self.catalog.add(new, reading)
        finally:
            self._places = self.catalog.places
            self._best_rank = extended(self._best_rank, len(self.catalog), np.iinfo(np.int64).max)
        reading.report.programs |= self.catalog.programs

    def _valued(self, matrix: Matrix, reading: InputReading) -> Iterator[tuple[Ints, Ints, Ints]]:
        """The series, time and value of each sample that has a place and a value."""
        ids, rendering = self.catalog.ids(matrix), self._places.rendering
        if self.catalog.pods:
            self._follow_pods(matrix, ids, reading)
        for offset, used in enumerate((rendering[ids] != UNUSED, np.isin(ids, list(self.catalog.with_twins)))):
            if used.any() and len((own := matrix.where(used[matrix.series])).series):
                series = ids[own.series] + offset
                values = self._values.of(series, rendering[series], own.values, reading)
                yield _where(values != NO_VALUE, series, own.ts_ns, values)

    def _follow_pods(self, matrix: Matrix, ids: Ints, reading: InputReading) -> None:
        pods = reading.session.collector(Pods)
        for series, first, last in zip(*(each.tolist() for each in matrix.spans()), strict=True):
            if labels := self.catalog.pods.get(int(ids[series])):
                with reading.rejecting(labels):
                    pods.see(reading, labels, int(matrix.ts_ns[first]), int(matrix.ts_ns[last]), matrix.values[last])

    def _once(self, series: Ints, ts_ns: Ints, values: Ints) -> tuple[Ints, Ints, Ints]:
        """Without the counters for which a better rule has values, and without replicas."""
        places, present = self._places, _distinct(series)
        np.minimum.at(self._best_rank, places.cell[present], places.rank[present])
        used = (places.feed != UNUSED) & (places.rank == self._best_rank[places.cell])
        kept = used[series]
        # A sample that came twice would also count twice in a sum.
        shared = used & ((_counts(places.cell, used) > 1) | self.expects_replicas)
        if shared.any() and len(at := np.flatnonzero(shared[series])):
            kept[at] = self._replicas.chosen(places.feed[series[at]], series[at], ts_ns[at], self.catalog.preference())
        return _where(kept, series, ts_ns, values)

    def _rows(self, table: Table, series: Ints, ts_ns: Ints, values: Ints) -> pl.DataFrame:
        places, keys, present = self._places, self.catalog.keys(table), _distinct(series)
        row, row_keys, row_times = _numbered_rows(places.key[series], ts_ns)
        names = [each.target.column.name for each in self.catalog.renderings]
        numbers = np.array([table.schema.names().index(name) if name in table.schema else 0 for name in names])
        column = numbers[places.rendering]
        cells = np.full((len(table.columns), len(row_keys)), NO_VALUE)
        place = column[series] * len(row_keys) + row
        cells.ravel()[place] = values
        parts = _feeds_of_cells(places, present)
        if parts.max() > 1:
            at = np.flatnonzero(parts[series] > 1)
            counts = np.array([each.role == "counter" for each in table.columns])[column[series[at]]]
            _combine(cells.ravel(), place[at], values[at], parts[series[at]], counts)
        filled = [_series(table.columns[number], cells[number]) for number in np.unique(column[present])]
        return keys[row_keys].with_columns(pl.Series("ts_ns", row_times), *filled)


def assembler_of(session: Session) -> Assembler:
    return session.shared(Assembler)


def _where(kept: Mask, series: Ints, ts_ns: Ints, values: Ints) -> tuple[Ints, Ints, Ints]:
    return (series, ts_ns, values) if kept.all() else (series[kept], ts_ns[kept], values[kept])


def _numbered_rows(key: Ints, ts_ns: Ints) -> tuple[Ints, Ints, Ints]:
    """Each sample's row, and each row's key and time. Rows are in time order."""
    times = np.unique(ts_ns)
    # By key and then time, a series is one sorted run. Asking for the index makes NumPy merge such runs.
    rows, _, row = np.unique(key * len(times) + times.searchsorted(ts_ns), return_index=True, return_inverse=True)
    time, order = by_group(rows % len(times))
    place = np.empty(len(rows), np.int64)
    place[order] = np.arange(len(rows))
    return place[row], rows[order] // len(times), times[time]


def _distinct(series: Ints) -> Ints:
    return np.flatnonzero(np.bincount(series))


def _counts(group: Ints, used: Mask) -> Ints:
    """By series, how many of those in use share its group."""
    return np.bincount(group[used], minlength=len(group))[group]


def _feeds_of_cells(places: Places, present: Ints) -> Ints:
    """By series, how many counters go into its cell."""
    one_a_feed = present[np.unique(places.feed[present], return_index=True)[1]]
    return np.bincount(places.cell[one_a_feed], minlength=len(places.cell))[places.cell]


def _combine(cells: Ints, place: Ints, values: Ints, parts: Ints, counts: Mask) -> None:
    """Counters are summed, and a sum that lacks a part is unknown. Of anything else, the largest stands."""
    frame = pl.DataFrame({"place": place, "value": values, "parts": parts, "counts": counts})
    total = pl.when(pl.len() == pl.first("parts")).then(pl.sum("value")).otherwise(NO_VALUE)
    found = frame.group_by("place").agg(value=pl.when(pl.first("counts")).then(total).otherwise(pl.max("value")))
    cells[found["place"].to_numpy()] = found["value"].to_numpy()


def _series(column: Column, cells: Ints) -> pl.Series:
    values = pa.array(cells.view(np.float64) if column.dtype == FLOAT else cells, mask=cells < 0)
    return pl.Series(column.name, values).cast(column.dtype)
