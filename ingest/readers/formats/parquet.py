"""Our tables in Parquet. Those with a time are read a few row groups at a time, when the merge reaches them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import polars as pl

from fabricscope.ingest.readers.formats import rows
from fabricscope.ingest.readers.merge import BATCH_ROWS
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.ingest.validation.cells import NS_PER, Spelling, times
from fabricscope.ingest.validation.rows import conform
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch, Table

Deferred = tuple[int, int, Callable[[], Batch]]
"""A time that no row is before, the number of rows, and how to read them."""

_DAMAGE = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, NotImplementedError)


def recognises(source: Source) -> bool:
    return source.head_bytes.startswith(b"PAR1")


def read(source: Source, reading: InputReading) -> list[Deferred]:
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(source.path)
        scan = pl.scan_parquet(source.path.absolute(), glob=False, hive_partitioning=False)
        titles = scan.collect_schema().names()
        table = rows.table_of(titles, reading.table)
        if table is None:
            if reading.table:
                raise rows.wrong_columns(reading.table, titles)
            return []
        reading.recognised("Parquet")
        columns = rows.our_columns(table, titles, reading)
        scan = scan.select(pl.col(titles[index]).alias(name) for name, index in columns.items())
        if table.time not in columns:
            frame = scan.collect()
            reading.add(table, frame, 1, reading.spelling(table, frame))
            return []
        first = scan.select(table.time).head(1000).collect()
        spelling = reading.spelling(table, first)
        leaves = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
        return [
            (
                _earliest(lows, first.dtypes[0], spelling),
                count,
                partial(_load, reading.report.source, table, scan, start, count, spelling),
            )
            for start, count, lows in _runs(metadata, leaves.index(titles[columns[table.time]]))
        ]
    except _DAMAGE as error:
        raise _damaged(error) from None


def _runs(metadata: Any, time_column: int) -> Iterator[tuple[int, int, list[Any]]]:
    """First row, rows, and the least time of each row group."""
    start, count, lows = 0, 0, []
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        statistics = group.column(time_column).statistics
        lows.append(statistics.min_raw if statistics and statistics.has_min_max else None)
        count += group.num_rows
        # A run of each of three tables fits in the merge without spilling.
        if count >= 0.4 * BATCH_ROWS or number == metadata.num_row_groups - 1:
            # A writer may put a whole file in one row group.
            step = count if count <= 3 * BATCH_ROWS else 2 * BATCH_ROWS
            yield from ((start + done, min(step, count - done), lows) for done in range(0, count, step or 1))
            start, count, lows = start + count, 0, []


def _earliest(lows: list[Any], dtype: pl.DataType, spelling: Spelling) -> int:
    """0 where the statistics do not tell, which makes the merge sort those rows."""
    if not all(type(low) is int and low >= 0 for low in lows):
        return 0
    if isinstance(dtype, pl.Datetime):
        # The file may count in a coarser unit than it is read in, and then this is merely too early.
        return min(min(lows) * NS_PER[dtype.time_unit], 2**62)
    return min(low or 0 for low in times(pl.Series(lows, dtype=pl.Int64), spelling))


def _load(source: str, table: Table, scan: pl.LazyFrame, start: int, count: int, spelling: Spelling) -> Batch:
    try:
        frame = scan.slice(start, count).collect()
    except _DAMAGE as error:
        raise InputError(f"{source}: {_damaged(error)}") from None
    return conform(table, frame, source, start + 1, spelling)


def _damaged(error: BaseException) -> InputError:
    cause = (str(error).splitlines() or [""])[0][:120]
    return InputError(f"the Parquet file is damaged or incomplete ({cause}); copy it again")
