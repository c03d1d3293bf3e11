"""Keeps a store that is written every few seconds quick to read, and within its retention."""

from contextlib import suppress

import polars as pl
from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError

from ingest.store.delta import DeltaFolder
from ingest.store.store import Store

SMALL_FILES_ALLOWED = 40
# Small enough that a filter on time still prunes, and that the newest file is cheap to rewrite.
FILE_BYTES = 32 * 2**20
# A query that began before a compaction still reads the files that it replaced.
REPLACED_FILES_KEPT_HOURS = 1


def tidy(store: Store, retention_ns: int | None = None) -> None:
    """Safe beside writers and readers. Retention counts back from each table's own newest row."""
    for folder in store.tables.values():
        # A writer that got there first is no fault: the next round does the work.
        with suppress(CommitFailedError):
            if retention_ns is not None:
                _expire(folder, retention_ns)
            _compact(folder)
            folder.maintain(_vacuum)


def _expire(folder: DeltaFolder, retention_ns: int) -> None:
    column = folder.table.time
    first, last = (folder.bounds(column) if column else None) or (0, 0)
    # Some slack, or every round would rewrite the oldest file for a few rows.
    if last - first > 1.05 * retention_ns:
        condition = f"{column} < {last - retention_ns}"
        folder.maintain(lambda delta: delta.delete(condition, writer_properties=folder.writer_properties()))


def _compact(folder: DeltaFolder) -> None:
    files = folder.files()
    if files.height and files.filter(pl.col("size_bytes") < FILE_BYTES // 2).height > SMALL_FILES_ALLOWED:
        properties = folder.writer_properties()
        folder.maintain(
            lambda delta: delta.optimize.compact(
                target_size=FILE_BYTES, max_concurrent_tasks=1, writer_properties=properties
            )
        )


def _vacuum(delta: DeltaTable) -> None:
    delta.vacuum(REPLACED_FILES_KEPT_HOURS, dry_run=False, enforce_retention_duration=False)
