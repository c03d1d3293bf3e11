"""A table's Parquet files, and the statistics that the Delta log keeps of them.

Writing them is the largest cost of storing a row. Choosing each column's encoding from its values takes
half the time of Delta's own writer, and Arrow encodes without the interpreter's lock.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fabricscope.ingest.counters.names import dictionaries_of, names_of
from fabricscope.ingest.store.delta import encodings
from fabricscope.model.keys import NAME
from fabricscope.model.schema import INTEGER, TEXT, Table

_BATCH_ROWS = 1024
ROW_GROUP_ROWS = 262_144
_SMALLEST_CHUNK_ROWS = 2_000


def write_parquet(table: Table, rows: pl.DataFrame, sink: pa.NativeFile, settled: bool) -> str:
    """Returns the file's statistics as Delta's JSON. Columns with no value are left out, and read as empty."""
    columns = [_as_stored(one, table.schema.get(one.name, one.dtype)) for one in rows if one.null_count() < len(one)]
    arrays = [_to_arrow(column) for column in columns]
    # A column that is declared to have no gaps needs no levels that say where they are.
    schema = pa.schema(
        pa.field(column.name, array.type, column.has_nulls()) for column, array in zip(columns, arrays, strict=True)
    )
    # Every other column of samples has about the same range in every row group.
    bounded = [table.time, table.series_keys[0]] if settled else [table.time]
    arrow = pa.Table.from_arrays(arrays, schema=schema)
    options = encodings.tight(arrow) if settled else encodings.quick(arrow)
    pq.write_table(
        arrow, sink, ROW_GROUP_ROWS, write_statistics=bounded if table.shape == "samples" else True, **options
    )
    return _statistics(table, columns, rows.height)


def read_parquet(
    source: pa.NativeFile, wanted: Mapping[str, pl.DataType], keep: pl.Series | None = None
) -> pl.DataFrame:
    """`keep` says of each row whether it is wanted. The others are never all in memory."""
    file = pq.ParquetFile(source, pre_buffer=True)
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
    return rows.with_columns(absent).select(pl.col(name).cast(dtype) for name, dtype in wanted.items())


def read_row_groups(source: pa.NativeFile, schema: pl.Schema) -> Iterator[pl.DataFrame]:
    """On the caller's thread. Text that is wanted as a `NAME` is looked up once a name, not once a row."""
    footer = pq.read_metadata(source)
    present = [name for name in footer.schema.to_arrow_schema().names if name in schema]
    coded = [name for name in present if schema[name] == NAME]
    parquet = pq.ParquetFile(source, metadata=footer, pre_buffer=True, read_dictionary=coded)
    for number in range(parquet.num_row_groups):
        group = parquet.read_row_group(number, present, use_threads=False)
        yield pl.DataFrame([_column(group, name, dtype) for name, dtype in schema.items()])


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


def _column(rows: pa.Table, name: str, dtype: pl.DataType) -> pl.Series:
    if name not in rows.column_names:
        return pl.Series(name, dtype=dtype).clear(rows.num_rows)
    if dtype == NAME:
        return names_of(rows[name].combine_chunks()).alias(name)
    return pl.Series(name, rows[name]).cast(dtype)
