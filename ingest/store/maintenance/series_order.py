"""Sorts samples by series in bounded memory. They are dealt by device into piles on disk, and each is sorted alone."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl

from fabricscope.ingest.counters.series import filled
from fabricscope.model.keys import NAME, KeyIndex, by_group
from fabricscope.model.schema import FLOAT, INTEGER, Table
from fabricscope.model.topology import Ints

PILE_ROWS = 1_000_000


class Piles:
    """Each has a range of devices, in the order of their names. Names come as a `NAME`."""

    def __init__(self, table: Table, counted: Iterable[pl.DataFrame]) -> None:
        """`counted` has the device of every row that is to be sorted."""
        self._table, self._device = table, table.series_keys[0]
        counts = np.zeros(1, np.int64)
        for rows in counted:
            more = np.bincount(self._codes(rows), minlength=len(counts))
            counts = more + np.pad(counts, (0, len(more) - len(counts)))
        codes = np.flatnonzero(counts)
        codes = codes[pl.Series(codes, dtype=pl.UInt32).cat.to(NAME).cast(pl.String).arg_sort()]
        self._place = np.zeros_like(counts)
        self._place[codes] = counts[codes].cumsum() - counts[codes]
        self._size = int(counts.sum()) // (int(counts.sum()) // PILE_ROWS + 1) + 1
        self._overflows = counts > self._size

    def sorted(self, batches: Iterable[pl.DataFrame], scratch: Path) -> Iterator[pl.DataFrame]:
        """A frame for each pile. The batches come by time, and have the same columns."""
        piles, schema = defaultdict[int, list[tuple[int, int]]](list), pl.Schema()
        with tempfile.TemporaryFile(dir=scratch) as file:
            for rows in batches:
                schema = rows.schema
                for pile, piece in self._dealt(rows):
                    packed = piece.write_ipc_stream(None, compression="lz4").getbuffer()
                    piles[pile].append((file.tell(), file.write(packed)))
            for _, places in sorted(piles.items()):
                yield self._in_order([_read_back(file, *place) for place in places], schema)

    def _codes(self, rows: pl.DataFrame) -> Ints:
        return filled(rows[self._device].to_physical(), 0).astype(np.int64)

    def _dealt(self, rows: pl.DataFrame) -> Iterator[tuple[int, pl.DataFrame]]:
        """Columns of zeros, as most errors and pauses are, are left out."""
        codes = self._codes(rows)
        piles, order = by_group((self._place // self._size)[codes])
        # A device with too many rows for one pile goes on into the next.
        self._place += self._overflows * np.bincount(codes, minlength=len(self._place))
        picks = pl.Series(order, dtype=pl.UInt32)
        dealt = pl.DataFrame([one.to_physical().rechunk()[picks] for one in rows if not _is_zero(one)])
        starts = np.flatnonzero(np.diff(piles, prepend=-1))
        for start, end in pairwise([*starts, len(piles)]):
            yield int(piles[start]), dealt[int(start) : int(end)]

    def _in_order(self, pieces: list[dict[str, pl.Series]], schema: pl.Schema) -> pl.DataFrame:
        """Each column is taken out of the pieces in turn, so that the pile is in memory only once."""
        lengths, present = [len(piece[self._device]) for piece in pieces], set[str]().union(*pieces)
        zeros: dict[pl.DataType, pl.Series] = {
            dtype: pl.zeros(sum(lengths), dtype, eager=True) for dtype in (INTEGER, FLOAT)
        }

        def joined(name: str) -> pl.Series:
            each = zip(pieces, lengths, strict=True)
            column = pl.concat([one.pop(name) if name in one else zeros[schema[name]][:n] for one, n in each]).rechunk()
            return column.cat.to(NAME) if schema[name] == NAME else column

        counters = [name for name in self._table.names("counter") if name in present]
        known = {name: joined(name) for name in (*self._table.keys, *counters[:1])}
        picks = pl.Series(_series_order(self._table, pl.DataFrame(known)), dtype=pl.UInt32)
        ordered = {name: (known.pop(name) if name in known else joined(name))[picks] for name in present}
        return pl.DataFrame({name: ordered[name] if name in present else zeros[one] for name, one in schema.items()})


def _is_zero(column: pl.Series) -> bool:
    """By its bits, which tell -0.0 apart."""
    return column.dtype in (INTEGER, FLOAT) and not (column.has_nulls() or column.to_numpy().view(np.int64).any())


def _read_back(file: IO[bytes], offset: int, size: int) -> dict[str, pl.Series]:
    file.seek(offset)
    return pl.read_ipc_stream(file.read(size)).to_dict()


def _series_order(table: Table, rows: pl.DataFrame) -> Ints:
    """A device's series go by the size of their first counter, since a counter that falls spoils a block of 256."""
    series, firsts = KeyIndex().admit(rows[table.series_keys])
    device, counter = table.series_keys[0], [name for name in table.names("counter") if name in rows.columns][:1]
    heads = pl.DataFrame([rows[name][firsts] for name in (device, *counter)])
    ranked = heads.select(pl.arg_sort_by(pl.col(device).cast(pl.String), *counter)).to_series().arg_sort()
    ranks, order = by_group(ranked.to_numpy()[series])
    times = rows["ts_ns"].to_numpy()[order]
    # Late rows, and files that overlap in time, leave a series out of order.
    return order[np.lexsort((times, ranks))] if ((times[1:] < times[:-1]) & (ranks[1:] == ranks[:-1])).any() else order
