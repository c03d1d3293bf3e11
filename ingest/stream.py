"""One timed table on its way from validated rows to the store: order, rates, then a commit."""

import numpy as np
import polars as pl

from fabricmodel.derived_tables import RATES_OF, STORED
from fabricmodel.schema import Table
from fabricmodel.topology import Topology
from fabricmodel.units import MINUTE
from ingest.rates import Rates
from ingest.series import SeriesIndex
from ingest.store import Store
from ingest.store.delta import Marks
from ingest.store.late_rows import merge_late_rows

# How many of its own intervals away a late sample's neighbours are looked for.
_REACH_INTERVALS = 5


class TableStream:
    """Rows that extend their series are appended. Any other is merged into what is stored, which is slower."""

    def __init__(self, table: Table, topology: Topology, store: Store | None) -> None:
        assert table.order is not None
        self.table, self._order = table, table.order
        self.index = SeriesIndex(table)
        self.late_rows = self.resets = 0
        self._topology, self._folder = topology, store.tables[table.name] if store else None
        self._rates = Rates(self.index, topology) if table.name in RATES_OF else None
        self._appended: list[pl.DataFrame] = []
        self._merged: list[pl.DataFrame] = []
        self._interval_ns = 0
        # The index knows nothing of rows from before this start, so anything among them may be a repeat.
        stored = self._folder.bounds(self._order) if self._folder else None
        self._stored_through = stored[1] if stored else None

    @property
    def unwritten_rows(self) -> int:
        return sum(frame.height for frame in (*self._appended, *self._merged))

    def use(self, topology: Topology) -> None:
        self._topology = topology
        if self._rates:
            self._rates.use(topology)

    def recall(self, stored: pl.DataFrame) -> pl.DataFrame:
        """Like `take`, for rows that the store already has."""
        frame, _ = self.index.admit(stored.select(self.table.schema.names()))
        return self._with_rates(frame)

    def take(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows in order and one a key, with their series ids and rates. They are kept for the next write."""
        frame, newer = self.index.admit(rows)
        frame = self._with_rates(frame)
        self.late_rows += int(len(newer) - newer.sum())
        self.resets += int(frame["reset"].sum()) if self._rates else 0
        if self._folder:
            if self._stored_through is not None:
                newer &= frame[self._order].to_numpy() > self._stored_through
            self._keep(STORED[self.table.name].complete(frame), newer)
        return frame

    def write(self, marks: Marks | None = None) -> None:
        """Progress is committed with the last of the rows, so it never claims more than the table has."""
        if self._folder is None:
            return
        marks = marks or Marks()
        if self._appended:
            self._folder.append(pl.concat(self._appended), marks.without_progress() if self._merged else marks)
        written, self._appended = bool(self._appended) and not self._merged, []
        if self._merged:
            reach_ns = _REACH_INTERVALS * (self._interval_ns or MINUTE)
            late = pl.concat(self._merged)
            merge_late_rows(self._folder, self.table, late, self._topology, reach_ns, marks.without_progress())
            self._merged = []
        if marks.progress and not written:
            self._folder.commit(lambda _: None, marks)

    def _with_rates(self, frame: pl.DataFrame) -> pl.DataFrame:
        if self._rates is None:
            return frame
        frame = self._rates.add_to(frame)
        usual = frame["interval_ns"].gather_every(1 + frame.height // 1000).quantile(0.95)
        self._interval_ns = max(self._interval_ns, int(usual or 0))
        return frame

    def _keep(self, frame: pl.DataFrame, append: np.ndarray) -> None:
        if append.all():
            self._appended.append(frame)
            return
        if append.any():
            self._appended.append(frame.filter(append))
        self._merged.append(frame.filter(~append))
