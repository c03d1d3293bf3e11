"""Rewrites each hour of samples in series order, in which they take a fraction of the space.

A filter on a device then reads little of the hour, but a filter on time reads all of it. So the newest rows are left.
"""

import shutil
from collections.abc import Callable, Iterator
from itertools import groupby

import polars as pl

from fabricscope.ingest.store.delta.data_files import ROW_GROUP_ROWS, in_batches
from fabricscope.ingest.store.maintenance.compaction import FILE_ROWS, runs_of
from fabricscope.ingest.store.maintenance.series_order import Piles
from fabricscope.ingest.store.maintenance.table_files import File, TableFiles, rows_in
from fabricscope.model.errors import UnavailableError
from fabricscope.model.units import HOUR, MINUTE

# No more than this is sorted together, which bounds the time and the scratch space that it takes.
MOST_ROWS = 400_000_000
# The last rows of a recording get files of their own, for queries that count back from its end.
LAST_NS = 15 * MINUTE
# An hour is sorted again once it has gained one part in this many.
_GROWTH = 8
# The free space that a sort needs, as a multiple of its files. Filling the disk would stop the writers.
_ROOM = 3


def worth_settling(files: list[File], before_ns: float) -> Iterator[list[File]]:
    """Of one period's files, oldest first, those to sort together. Only hours that had ended by then are taken."""
    for hour, group in groupby(files, lambda file: (file.first_ns or 0) // HOUR):
        together = list(group)
        loose = [file for file in together if not file.settled]
        if not loose or (hour + 1) * HOUR > before_ns:
            continue
        if rows_in(together) <= min(max(FILE_ROWS, _GROWTH * rows_in(loose)), MOST_ROWS):
            yield together
        elif rows_in(loose) >= FILE_ROWS // 2:
            yield from runs_of(loose, MOST_ROWS)


def settle(table: TableFiles, files: list[File], newest_ns: int, check: Callable[[], None]) -> None:
    """In one commit. `check` is called between batches, and may raise."""
    if shutil.disk_usage(scratch := table.scratch).free < (needed := _ROOM * sum(file.size for file in files)):
        raise UnavailableError(f"{scratch}: needs {needed / 1e9:.1f} GB free to sort an hour of {table.folder.uri}")
    schema, time = table.filled_columns(files), pl.col("ts_ns")
    cut_ns = newest_ns - LAST_NS if rows_in(files) > ROW_GROUP_ROWS else 0
    before = [file for file in files if (file.first_ns or 0) < cut_ns]
    after = [file for file in files if (file.last_ns or 0) >= cut_ns]

    def read(some: list[File], wanted: pl.Expr, columns: pl.Schema) -> Iterator[pl.DataFrame]:
        for file in some:
            is_cut = (file.first_ns or 0) < cut_ns <= (file.last_ns or 0)
            for rows in table.read([file], columns):
                check()
                yield rows.filter(wanted) if is_cut else rows

    def in_order() -> Iterator[pl.DataFrame]:
        counted = pl.Schema({name: schema[name] for name in table.folder.table.keys[:2]})
        for some, wanted in ((before, time < cut_ns), (after, time >= cut_ns)):
            piles = Piles(table.folder.table, read(some, wanted, counted))
            yield from piles.sorted(in_batches(read(some, wanted, schema), ROW_GROUP_ROWS // 2), scratch)

    table.rewrite(files, in_order(), settled=True, check=check)
