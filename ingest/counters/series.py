"""Dense integer ids for series, so that everything after one look-up works on arrays."""

from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fabricscope.ingest.counters.names import NAME
from fabricscope.model.jit import compiled
from fabricscope.model.schema import Table
from fabricscope.model.topology import Ints, Mask

SERIES = "series"
NEVER = -1
_MOST_CHUNKS = 8

Scalar = TypeVar("Scalar", bound=np.generic)
_Slots = NDArray[np.int32]


def grown(array: NDArray[Scalar], size: int, fill: float) -> NDArray[Scalar]:
    """`array` with `size` entries and no room to spare, so the caller chooses how often it is copied."""
    return array if len(array) >= size else np.concatenate([array, np.full(size - len(array), fill, array.dtype)])


def filled(column: pl.Series, unknown: int) -> Ints:
    """Not a copy, unless it has gaps or is in pieces."""
    return (column.fill_null(unknown) if column.has_nulls() else column).to_numpy()


def key_hashes(keys: pl.DataFrame) -> Ints:
    """They hold only within one process, and differ between a `NAME` and its text."""
    # Polars would hash a name's text, which takes four times as long as its code.
    plain = pl.DataFrame([one.to_physical() if one.dtype == NAME else one for one in keys])
    return plain.hash_rows().to_numpy().view(np.int64)


class SeriesIndex:
    """Numbers the series of one table in order of appearance, and knows how far each has come.

    A series is known by a 64-bit hash of its keys. Of 4 million, any two share one by a chance of 1 in 2 million.
    """

    def __init__(self, table: Table, coded: bool = False) -> None:
        """`coded` is quicker for rows whose names come as a `NAME`, and slower for text."""
        assert table.order is not None
        self.table, self._order = table, table.order
        self.keys = table.empty().select(table.series_keys)
        """A series' row number is its id."""
        # Polars starts its codes afresh once no column has them, so this one stays.
        self._codes = self.keys.cast({pl.String: NAME}) if coded else self.keys
        self._latest: Ints = np.empty(0, np.int64)
        self._hashes: Ints = np.empty(0, np.int64)
        self._slots: _Slots = np.empty(0, np.int32)

    def __len__(self) -> int:
        return self.keys.height

    def admit(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Mask]:
        """The rows, one a key and each series in order, with a `series` column; and which are newer than all it had."""
        frame = frame.rechunk()
        frame = frame.hstack([pl.Series(SERIES, self._ids(frame))])
        newer = self._advance(frame, all_or_none=True)
        if not newer.all():
            frame = self.table.merge_duplicates(frame.sort(self._order, maintain_order=True))
            newer = self._advance(frame, all_or_none=False)
        return frame, newer

    def keep(self, series: Mask) -> None:
        """Forgets the others. Those that are kept get new ids, in the same order."""
        self._hashes, self._latest = self._hashes[: len(self)][series], self._latest[: len(self)][series]
        self.keys, self._slots = self.keys.filter(series), np.empty(0, np.int32)

    def _advance(self, frame: pl.DataFrame, all_or_none: bool) -> Mask:
        return _advance(frame[SERIES].to_numpy(), frame[self._order].to_numpy(), self._latest, all_or_none)

    def _ids(self, frame: pl.DataFrame) -> Ints:
        keys, known = pl.DataFrame([frame[one.name].cast(one.dtype) for one in self._codes]), len(self)
        if 2 * (known + keys.height) > len(self._slots):
            self._make_room(known + keys.height)
        ids, firsts = _number(key_hashes(keys), self._slots, self._hashes, known)
        if len(firsts):
            self.keys = self.keys.vstack(keys[firsts].cast(self.keys.schema))
            self.keys = self.keys.rechunk() if self.keys.n_chunks() > _MOST_CHUNKS else self.keys
        return ids

    def _make_room(self, size: int) -> None:
        room, known = 1 << size.bit_length(), self._hashes[: len(self)]
        self._slots, self._hashes = np.full(2 * room, NEVER, np.int32), np.zeros(room, np.int64)
        self._latest = grown(self._latest, room, np.iinfo(np.int64).min)
        _number(known, self._slots, self._hashes, 0)


class SeriesNames:
    """Each series' names as a `NAME`, so that text is looked up once a series and not once a row."""

    def __init__(self, index: SeriesIndex) -> None:
        self._index, self._names = index, index.keys.select(pl.col(pl.String).cast(NAME))

    def coded(self, frame: pl.DataFrame) -> pl.DataFrame:
        """`frame` is as `SeriesIndex.admit` returned it."""
        if (new := self._index.keys[self._names.height :]).height:
            self._names = self._names.vstack(new[self._names.columns].cast(NAME)).rechunk()
        names = self._names[frame[SERIES].cast(pl.UInt32)]
        return pl.DataFrame([names.get_column(one.name, default=one) for one in frame])


@compiled
def _number(rows: Ints, slots: _Slots, hashes: Ints, known: int) -> tuple[Ints, Ints]:
    """Each row's id from an open-addressed table, and the first row of each new series."""
    ids, firsts, size, one = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64), known, 0
    for row in range(len(rows)):
        # Every poll lists its series in much the same order, and the next id costs no cache miss.
        one += row == 0 or rows[row] != rows[row - 1]
        if one >= size or hashes[one] != rows[row]:
            slot = rows[row] & (len(slots) - 1)
            while slots[slot] != NEVER and hashes[slots[slot]] != rows[row]:
                slot = (slot + 1) & (len(slots) - 1)
            if slots[slot] == NEVER:
                slots[slot], hashes[size], firsts[size - known] = size, rows[row], row
                size += 1
            one = slots[slot]
        ids[row] = one
    return ids, firsts[: size - known]


@compiled
def _advance(series: Ints, order: Ints, latest: Ints, all_or_none: bool) -> Mask:
    newer, before = np.zeros(len(series), np.bool_), np.empty(len(series), np.int64)
    for row in range(len(series)):
        before[row] = latest[series[row]]
        if order[row] > before[row]:
            newer[row], latest[series[row]] = True, order[row]
        elif all_or_none:
            for undone in range(row - 1, -1, -1):
                latest[series[undone]] = before[undone]
            break
    return newer
