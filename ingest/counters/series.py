"""The series of one table: their ids, and how far each has come."""

import numpy as np
import polars as pl

from fabricscope.model.keys import NAME, KeyIndex, extended, repeats
from fabricscope.model.schema import Table
from fabricscope.model.topology import Ints, Mask

SERIES = "series"
NEVER = -1
_MOST_CHUNKS = 8


def filled(column: pl.Series, unknown: int) -> Ints:
    """Not a copy, unless it has gaps or is in pieces."""
    return (column.fill_null(unknown) if column.has_nulls() else column).to_numpy()


class SeriesIndex:
    def __init__(self, table: Table, coded: bool = False) -> None:
        """If it is `coded`, rows come back with their names as a `NAME`, which is then looked up only once a series."""
        assert table.order is not None
        self.table, self._order, self._coded = table, table.order, coded
        self._schema = table.empty().select(table.series_keys).schema
        self.keys = self._schema.to_frame().cast({pl.String: NAME if coded else pl.String})
        """A series' row number is its id."""
        self._index = KeyIndex()
        self._latest: Ints = np.empty(0, np.int64)

    def __len__(self) -> int:
        return self.keys.height

    def admit(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Mask]:
        """The rows, one a key and each series in order, with a `series` column; and which are newer than all it had."""
        frame = frame.hstack([pl.Series(SERIES, self._ids(frame))])
        series, order = frame[SERIES].to_numpy(), frame[self._order].to_numpy()
        later, earlier = repeats(series)
        if (order[later] <= order[earlier]).any():
            frame = self.table.merge_duplicates(frame.sort(self._order, maintain_order=True))
            series, order = frame[SERIES].to_numpy(), frame[self._order].to_numpy()
        latest = self._latest[series]
        self._latest[series] = np.maximum(order, latest)
        if self._coded:
            keys = self.keys[frame[SERIES].cast(pl.UInt32)]
            frame = pl.DataFrame([keys.get_column(one.name, default=one) for one in frame])
        return frame, order > latest

    def keep(self, series: Mask) -> None:
        """Forgets the others. Those that are kept get new ids, in the same order."""
        self._index.keep(series)
        self.keys, self._latest = self.keys.filter(series), self._latest[series]

    def _ids(self, frame: pl.DataFrame) -> Ints:
        keys = pl.DataFrame([frame[name].cast(dtype) for name, dtype in self._schema.items()])
        ids, firsts = self._index.admit(keys)
        if len(firsts):
            self.keys = self.keys.vstack(keys[firsts].cast(self.keys.schema))
            self.keys = self.keys.rechunk() if self.keys.n_chunks() > _MOST_CHUNKS else self.keys
            self._latest = extended(self._latest, len(self), np.iinfo(np.int64).min)
        return ids
