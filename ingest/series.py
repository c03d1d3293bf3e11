"""Dense integer ids for series, so that everything after one join works on arrays."""

from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fabricmodel.jit import compiled
from fabricmodel.schema import Table
from fabricmodel.topology import Ints, Mask

SERIES = "series"
NEVER = -1

Scalar = TypeVar("Scalar", bound=np.generic)


def grown(array: NDArray[Scalar], size: int, fill: float) -> NDArray[Scalar]:
    """`array` with room for `size` entries."""
    return array if len(array) >= size else np.concatenate([array, np.full(size - len(array), fill, array.dtype)])


class SeriesIndex:
    """Numbers the series of one table in order of appearance, and knows how far each has come."""

    def __init__(self, table: Table) -> None:
        assert table.order is not None
        self.table, self._order = table, table.order
        self.keys = table.empty().select(table.series_keys)
        """A series' row number is its id."""
        self._latest: Ints = np.empty(0, np.int64)

    def __len__(self) -> int:
        return self.keys.height

    def admit(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Mask]:
        """The rows in order, one a key and with a `series` column; and which are newer than all their series had."""
        if not frame[self._order].is_sorted():
            frame = frame.sort(self._order, maintain_order=True)
        frame = frame.with_columns(self._ids(frame))
        latest, newer = self._newer(frame)
        if not newer.all():
            frame = self.table.merge_duplicates(frame)
            latest, newer = self._newer(frame)
        self._latest = latest
        return frame, newer

    def _newer(self, frame: pl.DataFrame) -> tuple[Ints, Mask]:
        latest = grown(self._latest, len(self), np.iinfo(np.int64).min).copy()
        return latest, _advance(frame[SERIES].to_numpy(), frame[self._order].to_numpy(), latest)

    def _ids(self, frame: pl.DataFrame) -> pl.Series:
        keys = frame.select(self.keys.columns)
        ids = self._look_up(keys)
        if ids.has_nulls():
            self.keys = pl.concat([self.keys, keys.filter(ids.is_null()).unique(maintain_order=True)], rechunk=True)
            ids = self._look_up(keys)
        return ids

    def _look_up(self, keys: pl.DataFrame) -> pl.Series:
        numbered = self.keys.with_columns(pl.int_range(pl.len(), dtype=pl.Int64).alias(SERIES))
        return keys.join(numbered, on=keys.columns, how="left", nulls_equal=True, maintain_order="left")[SERIES]


@compiled
def _advance(series: Ints, order: Ints, latest: Ints) -> Mask:
    newer = np.empty(len(series), np.bool_)
    for row in range(len(series)):
        newer[row] = order[row] > latest[series[row]]
        if newer[row]:
            latest[series[row]] = order[row]
    return newer
