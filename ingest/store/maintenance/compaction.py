"""Rewrites files so that each lies within one period, and few are small."""

import math
from collections.abc import Iterator
from itertools import groupby

import polars as pl

from fabricscope.ingest.store.delta.data_files import ROW_GROUP_ROWS, in_batches
from fabricscope.ingest.store.maintenance.periods import Periods
from fabricscope.ingest.store.maintenance.table_files import File, TableFiles, rows_in
from fabricscope.model.units import MINUTE

FILE_ROWS, FILE_BYTES = 500_000, 16 * 2**20
SMALL_FILES_ALLOWED = 16
# The newest rows are merged only by the minute, so that a query of the last few reads nothing older.
RECENT_NS = 10 * MINUTE


def straddlers(table: TableFiles, periods: Periods) -> list[File]:
    return [file for file in table.files.values() if periods.straddles(file)]


def split(table: TableFiles, file: File, periods: Periods) -> None:
    """Replaces a file by one for each period that it has rows in."""
    assert table.time is not None
    with table.folder.drafts() as added:
        for batch in in_batches(table.read([file], table.filled_columns([file])), FILE_ROWS):
            rows = _in_order(batch, table.time)
            while rows.height:
                within = rows.height
                if (first_ns := rows[table.time][0]) is not None:
                    within = int((rows[table.time] < periods.around(first_ns).end_ns).sum())
                    within = within or rows[table.time].count()  # no period ends after the last of all times
                added.append(table.folder.write_file(rows.head(within)))
                rows = rows.slice(within)
        table.swap([file], added, written_ns=file.written_ns)


def worth_merging(table: TableFiles, periods: Periods, newest_ns: int) -> list[list[File]]:
    """Runs of small files that are neighbours in time. Those that spare the most files for their rows come first."""
    runs: list[list[File]] = []
    loose = (file for file in table.files.values() if not file.settled)
    small = (file for file in loose if file.rows < FILE_ROWS // 2 and file.size < FILE_BYTES // 2)
    recent_ns = newest_ns - RECENT_NS
    for span, files in periods.group(small).items():
        older = [file for file in files if file.first_ns is None or file.first_ns < recent_ns]
        # A period that is still growing would be rewritten every round for a file or two.
        if len(older) > (1 if span and span.end_ns <= recent_ns else SMALL_FILES_ALLOWED):
            runs += runs_of(older, FILE_ROWS, FILE_BYTES)
        for _, minute in groupby(files[len(older) :], lambda file: (file.first_ns or 0) // MINUTE):
            runs += runs_of(list(minute), FILE_ROWS, FILE_BYTES)
    return sorted((run for run in runs if len(run) > 1), key=lambda run: rows_in(run) / len(run))


def merge(table: TableFiles, files: list[File]) -> None:
    """The files come by time, so sorting a part at a time will do, and all the rows are in memory only once."""
    batches = in_batches(table.read(files, table.filled_columns(files)), ROW_GROUP_ROWS // 2)
    parts = [_in_order(part, table.time) for part in batches]
    table.rewrite(files, [pl.concat(parts)] if parts else [])


def runs_of(files: list[File], most_rows: int, most_bytes: float = math.inf) -> Iterator[list[File]]:
    run: list[File] = []
    rows = size = 0
    for file in files:
        if run and (rows + file.rows > most_rows or size + file.size > most_bytes):
            yield run
            run, rows, size = [], 0, 0
        run.append(file)
        rows, size = rows + file.rows, size + file.size
    yield run


def _in_order(rows: pl.DataFrame, time: str | None) -> pl.DataFrame:
    if time not in rows.columns or rows[time].is_sorted(nulls_last=True):
        return rows
    return rows.sort(time, nulls_last=True, maintain_order=True)
