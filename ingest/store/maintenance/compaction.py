"""Rewrites files so that each lies within one period, and few are small."""

from collections.abc import Iterator
from itertools import groupby

import polars as pl

from fabricscope.ingest.store.delta.data_files import ROW_GROUP_ROWS, in_batches
from fabricscope.ingest.store.maintenance.periods import Periods
from fabricscope.ingest.store.maintenance.table_files import File, TableFiles, fingerprint
from fabricscope.model.keys import NAME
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
    drafts = []
    for batch in in_batches(table.read([file]), FILE_ROWS):
        rows = batch.sort(table.time, nulls_last=True, maintain_order=True)
        while rows.height:
            first_ns, last_ns = rows[table.time][0], rows[table.time][-1]
            within = rows.height
            if first_ns is not None and (last_ns is None or periods.around(first_ns) != periods.around(last_ns)):
                within = max(1, int((rows[table.time] < periods.around(first_ns).end_ns).sum()))
            drafts.append(table.write(rows.head(within), written_ns=file.written_ns))
            rows = rows.slice(within)
    table.swap([file], drafts)


def worth_merging(table: TableFiles, periods: Periods, newest_ns: int) -> list[list[File]]:
    """Runs of small files that are neighbours in time. Those that spare the most files for their rows come first."""
    runs: list[list[File]] = []
    small = (file for file in table.files.values() if file.rows < FILE_ROWS // 2 and file.size < FILE_BYTES // 2)
    recent_ns = newest_ns - RECENT_NS
    for span, files in periods.group(small).items():
        older = [file for file in files if file.first_ns is None or file.first_ns < recent_ns]
        # A period that is still growing would be rewritten every round for a file or two.
        if len(older) > (1 if span and span.end_ns <= recent_ns else SMALL_FILES_ALLOWED):
            runs += _runs(older)
        for _, minute in groupby(files[len(older) :], lambda file: (file.first_ns or 0) // MINUTE):
            runs += _runs(list(minute))
    return sorted((run for run in runs if len(run) > 1), key=lambda run: sum(file.rows for file in run) / len(run))


def merge(table: TableFiles, files: list[File]) -> None:
    """The files come by time, so sorting a part at a time will do, and all the rows are in memory only once."""
    schema = table.folder.table.schema
    coded = pl.Schema({name: NAME if name in ("device", "port") else dtype for name, dtype in schema.items()})
    parts = [_in_order(part, table.time) for part in in_batches(table.read(files, coded), ROW_GROUP_ROWS // 2)]
    rows = pl.concat(parts or [table.folder.table.empty()], how="diagonal")
    table.swap(files, [table.write(rows, fingerprint(files), max(file.written_ns for file in files))])


def _in_order(rows: pl.DataFrame, time: str | None) -> pl.DataFrame:
    """Columns without a value are not stored, so they are left out."""
    rows = rows[[column.name for column in rows if column.null_count() < rows.height]]
    return rows.sort(time, maintain_order=True) if time in rows.columns and not rows[time].is_sorted() else rows


def _runs(files: list[File]) -> Iterator[list[File]]:
    run: list[File] = []
    rows = size = 0
    for file in files:
        if rows + file.rows > FILE_ROWS or size + file.size > FILE_BYTES:
            yield run
            run, rows, size = [], 0, 0
        run.append(file)
        rows, size = rows + file.rows, size + file.size
    yield run
