"""An Arrow dataset over a table's listed files.

`DeltaTable.to_pyarrow_dataset` spends 1.5 ms a file on the statistics of every column, before any is pruned.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import TYPE_CHECKING
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
import pyarrow.fs

from fabricscope.ingest.store.delta.data_files import arrow_schema
from fabricscope.model.schema import INTEGER, Table
from fabricscope.model.units import SECOND

if TYPE_CHECKING:
    import pyarrow.dataset as ds


def dataset_of(table: Table, files: pl.DataFrame, filesystem: pyarrow.fs.FileSystem, schema: pa.Schema) -> ds.Dataset:
    """`files` are rows of `Listing.files`. A filter on the table's time or order skips them unopened."""
    import pyarrow.dataset as ds  # only now, as it imports pandas

    if files.is_empty():
        return ds.dataset(schema.empty_table())
    ranges = [ds.scalar(True)] * files.height
    for name in dict.fromkeys(filter(None, (table.time, table.order or table.keys[0]))):
        if table.schema[name] != INTEGER or f"min.{name}" not in files.columns:
            continue
        column, stats = ds.field(name), files.select(f"min.{name}", f"max.{name}", f"null_count.{name}")
        for at, (low, high, nulls) in enumerate(stats.iter_rows()):
            # Arrow takes a range as a promise about every row, which an empty value would break.
            if nulls == 0 and low is not None and high is not None:
                ranges[at] &= (column >= pa.scalar(low, pa.int64())) & (column <= pa.scalar(high, pa.int64()))
    coded = [one.name for one in schema if pa.types.is_dictionary(one.type)]
    options = ds.ParquetFragmentScanOptions(pre_buffer=True)
    parquet = ds.ParquetFileFormat(dictionary_columns=coded, default_fragment_scan_options=options)
    fragments = [
        parquet.make_fragment(unquote(path), filesystem, known, file_size=size)
        for path, size, known in zip(files["path"], files["size_bytes"], ranges, strict=True)
    ]
    return ds.FileSystemDataset(fragments, schema, parquet, filesystem)


def overlapping(files: pl.DataFrame, column: str | None, low: int | None, high: int | None) -> pl.DataFrame:
    """The files that may hold a value of `column` from `low` to `high`. An end that is None is open."""
    if f"min.{column}" not in files.columns:
        return files
    near = [pl.col(f"max.{column}") >= low] if low is not None else []
    near += [pl.col(f"min.{column}") <= high] if high is not None else []
    return files.filter(one.fill_null(True) for one in near) if near else files


def times_wanted(table: Table, where: ds.Expression, first_ns: int, last_ns: int) -> tuple[int | None, int | None]:
    """A range that holds the time of every row that passes, found to a second between these two. None is an open end.

    A filter cannot be taken apart. But Arrow tells whether it would skip a file with given times, so we ask it that.
    """
    import pyarrow.dataset as ds

    time, schema, parquet = ds.field(table.time), arrow_schema(table), ds.ParquetFileFormat()

    def may_pass(given: ds.Expression) -> bool:
        probe = parquet.make_fragment(pa.py_buffer(b""), partition_expression=given)
        return any(True for _ in ds.FileSystemDataset([probe], schema, parquet).get_fragments(where))

    if may_pass(time.is_null()):
        return None, None
    steps = range(first_ns, last_ns + 1, SECOND)
    # Each end is a time that was tried and ruled out, so it holds whatever Arrow can or cannot prove of the others.
    before = bisect_left(steps, True, key=lambda ns: may_pass(time <= pa.scalar(ns, pa.int64())))
    low = steps[before - 1] if before else None
    if may_pass(time >= pa.scalar(last_ns, pa.int64())):
        return low, None
    after = bisect_left(steps, True, before, key=lambda ns: not may_pass(time >= pa.scalar(ns, pa.int64())))
    return low, steps[after] if after < len(steps) else last_ns
