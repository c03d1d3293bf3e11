"""Sorts samples by series in bounded memory. They are dealt by device into piles on disk, and each is sorted alone."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from fabricscope.ingest.counters.series import filled
from fabricscope.model.keys import NAME, KeyIndex, by_group
from fabricscope.model.schema import Table
from fabricscope.model.topology import Ints

PILE_ROWS = 1_000_000
_PACKED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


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
        """A frame for each pile. The batches come by time, and their text is all in keys."""
        pieces, names = defaultdict[int, list[int]](list), list[str]()
        with tempfile.TemporaryFile(dir=scratch) as file:
            writer = None
            for rows in batches:
                names = [column.name for column in rows if column.dtype == NAME]
                for pile, piece in self._dealt(rows):
                    writer = writer or pa.ipc.new_file(file, piece.schema, options=_PACKED)
                    pieces[pile].append(writer.stats.num_record_batches)
                    writer.write_batch(piece)
            if writer is None:
                return
            writer.close()
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            for _, numbers in sorted(pieces.items()):
                yield self._in_order(
                    pa.Table.from_batches(map(reader.get_batch, numbers)).columns, reader.schema, names
                )

    def _codes(self, rows: pl.DataFrame) -> Ints:
        return filled(rows[self._device].to_physical(), 0).astype(np.int64)

    def _dealt(self, rows: pl.DataFrame) -> Iterator[tuple[int, pa.RecordBatch]]:
        codes = self._codes(rows)
        piles, order = by_group((self._place // self._size)[codes])
        # A device with too many rows for one pile goes on into the next.
        self._place += self._overflows * np.bincount(codes, minlength=len(self._place))
        picks = pl.Series(order, dtype=pl.UInt32)
        (dealt,) = pl.DataFrame([_picked(one.to_physical(), picks) for one in rows]).to_arrow().to_batches()
        starts = np.flatnonzero(np.diff(piles, prepend=-1))
        for start, end in zip(starts, [*starts[1:], len(piles)], strict=True):
            yield int(piles[start]), dealt[start:end]

    def _in_order(self, arrays: list[pa.ChunkedArray], schema: pa.Schema, names: list[str]) -> pl.DataFrame:
        """Takes the arrays over, and frees each in turn, so that the pile is in memory only once."""
        columns = {name: pl.Series(name, arrays.pop(0)) for name in schema.names}
        columns |= {name: columns[name].cat.to(NAME) for name in names}
        picks = pl.Series(_series_order(self._table, pl.DataFrame(columns)), dtype=pl.UInt32)
        return pl.DataFrame([_picked(columns.pop(name), picks) for name in schema.names])


def _picked(column: pl.Series, rows: pl.Series) -> pl.Series:
    return column.rechunk()[rows]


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
