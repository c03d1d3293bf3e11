"""A table's Parquet files, and the statistics that the Delta log keeps of them.

Writing them is the largest cost of storing a row. Choosing each column's encoding from its values takes
half the time of Delta's own writer, and Arrow encodes without the interpreter's lock.
"""

import json
import math
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import compress

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fabricscope.ingest.counters.names import dictionaries_of
from fabricscope.model.keys import NAME
from fabricscope.model.schema import INTEGER, TEXT, Table

_BATCH_ROWS = 1024
ROW_GROUP_ROWS = 262_144
_PAGE_ROWS = 65_536
_SMALLEST_CHUNK_ROWS = 2_000
_SAMPLE_ROWS = 1_009


def write_parquet(table: Table, rows: pl.DataFrame, sink: pa.NativeFile) -> str:
    """Returns the file's statistics as Delta's JSON. Columns with no value are left out, and read as empty."""
    columns = [
        _as_stored(rows[name], dtype)
        for name, dtype in table.schema.items()
        if name in rows.columns and rows[name].null_count() < rows.height
    ]
    arrays = [_to_arrow(column) for column in columns]
    # A column that is declared to have no gaps needs no levels that say where they are.
    schema = pa.schema(
        pa.field(column.name, array.type, column.has_nulls()) for column, array in zip(columns, arrays, strict=True)
    )
    texts = [column.name for column in columns if table.schema[column.name] == TEXT]
    # Where rows come by time, every row group holds every device, so a range of names or totals would exclude nothing.
    unbounded = [*texts, *table.names("counter")] if table.shape == "samples" else []
    pq.write_table(
        pa.Table.from_arrays(arrays, schema=schema),
        sink,
        row_group_size=ROW_GROUP_ROWS,
        write_batch_size=_PAGE_ROWS,
        max_rows_per_page=_PAGE_ROWS,
        compression="zstd",
        compression_level=1,
        use_dictionary=texts,
        column_encoding=dict.fromkeys(compress(schema.names, map(_suits_differences, arrays)), "DELTA_BINARY_PACKED"),
        write_statistics=[name for name in schema.names if name not in unbounded],
        store_schema=False,
    )
    return _statistics(table, columns, rows.height)


def read_parquet(
    table: Table, source: pa.NativeFile, columns: list[str] | None = None, keep: pl.Series | None = None
) -> pl.DataFrame:
    """`keep` says of each row whether it is wanted. The others are never all in memory."""
    file, wanted = pq.ParquetFile(source, pre_buffer=True), columns or table.schema.names()
    present = [name for name in wanted if name in file.schema_arrow.names]
    if keep is None:
        rows = pl.DataFrame(file.read(present)) if present else pl.DataFrame(height=file.metadata.num_rows)
    else:
        kept, done = [], 0
        for batch in file.iter_batches(_BATCH_ROWS, columns=present, use_threads=False):
            kept.append(batch.filter(keep.slice(done, len(batch)).to_arrow()))
            done += len(batch)
        rows = pl.DataFrame(pa.Table.from_batches(kept))
    absent = [pl.lit(None).alias(name) for name in wanted if name not in present]
    return rows.with_columns(absent).select(pl.col(name).cast(table.schema[name]) for name in wanted)


def in_batches(frames: Iterable[pl.DataFrame], least_rows: int) -> Iterator[pl.DataFrame]:
    held: list[pl.DataFrame] = []
    for frame in frames:
        held.append(frame)
        if sum(map(len, held)) >= least_rows:
            yield pl.concat(held)
            held = []
    if any(map(len, held)):
        yield pl.concat(held)


@cache
def arrow_schema(table: Table) -> pa.Schema:
    """With plain string and list types: Arrow cannot compare the view and large types with file statistics."""

    def plain(dtype: pa.DataType) -> pa.DataType:
        if pa.types.is_large_list(dtype):
            return pa.list_(pa.field("element", dtype.value_type))
        return pa.string() if pa.types.is_large_string(dtype) else dtype

    schema = table.empty().to_arrow(compat_level=pl.CompatLevel.oldest()).schema
    return pa.schema((field.name, plain(field.type)) for field in schema)


def _as_stored(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    column = column if column.dtype == NAME else column.cast(dtype)
    return column.rechunk() if len(column) < _SMALLEST_CHUNK_ROWS * column.n_chunks() else column


def _to_arrow(column: pl.Series) -> pa.ChunkedArray:
    """Without a copy, but for a `NAME`: each row group gets a dictionary of its own names."""
    if column.dtype == NAME:
        bounds = [*range(0, len(column), ROW_GROUP_ROWS), len(column)]
        return pa.chunked_array(dictionaries_of(column, bounds, np.int32))
    level = pl.CompatLevel.newest() if column.dtype == TEXT else pl.CompatLevel.oldest()
    return column.to_frame().to_arrow(compat_level=level).column(0)


def _suits_differences(column: pa.ChunkedArray) -> bool:
    """Counters and gauges do. Zeros, and runs such as a device's time, compress faster as they are."""
    if column.type != pa.int64() or len(chunk := max(column.chunks, key=len)) < 2:
        return False
    # Whatever stands in the gaps will do for a guess.
    values = np.frombuffer(chunk.buffers()[1], np.int64, len(chunk), 8 * chunk.offset)
    sample, before = (part[:: 1 + len(chunk) // _SAMPLE_ROWS] for part in (values[1:], values[:-1]))
    if sample.min() == sample.max():
        return bool(sample[0])  # zstd is slow on one small number repeated
    return bool(4 * np.count_nonzero(sample != before) >= len(sample))


def _statistics(table: Table, columns: list[pl.Series], height: int) -> str:
    nulls = dict.fromkeys(table.schema, height) | {column.name: column.null_count() for column in columns}
    lowest, highest = {}, {}
    # Every commit and query parses these for every file, and of samples only the times are ever used.
    for column in (one for one in columns if one.name in (table.time, "interval_ns") or table.shape != "samples"):
        # Python's integers keep every digit of a time in nanoseconds. JSON has no NaN and no infinity.
        if column.dtype == INTEGER or (column.dtype.is_float() and math.isfinite(column.sum())):
            lowest[column.name], highest[column.name] = column.min(), column.max()
    statistics = {"numRecords": height, "minValues": lowest, "maxValues": highest, "nullCount": nulls}
    return json.dumps(statistics, separators=(",", ":"))
