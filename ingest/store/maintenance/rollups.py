"""Keeps a table's rolled-up rows in step with its samples.

No period is ever taken to be complete. Its rolled-up rows carry a fingerprint of the files that they were worked out
from, and are replaced whenever that no longer matches, so late rows and lagging workers need no watermark.
"""

from collections.abc import Callable

import polars as pl

from fabricscope.ingest.store.delta.data_files import ROW_GROUP_ROWS
from fabricscope.ingest.store.maintenance.periods import Span
from fabricscope.ingest.store.maintenance.table_files import File, TableFiles, fingerprint
from fabricscope.ingest.store.maintenance.totals import Totals
from fabricscope.model.derived_tables import Rollup

_REVISION = "rolled"


class Rolled:
    """List it before the samples, so that it is never replaced from samples older than those that it came from."""

    def __init__(self, rollup: Rollup, table: TableFiles) -> None:
        self._rollup, self.table = rollup, table
        self.files: dict[Span, list[File]] = {}
        self._sources: dict[Span, int] = {}
        listed = table.snapshot.files.select("path", "min.start_ns", "min.end_ns", "min.source")
        for path, start_ns, end_ns, source in listed.iter_rows():
            self.files.setdefault(Span(start_ns, end_ns), []).append(table.files[path])
            self._sources[Span(start_ns, end_ns)] = source

    def reflects(self, span: Span, files: list[File]) -> bool:
        return self._sources.get(span) == fingerprint(files)

    def roll_up(self, span: Span, samples: TableFiles, files: list[File], check: Callable[[], None]) -> None:
        """Replaces the period's rows in one commit. `check` is called between batches, and may raise."""
        totals, before, source = Totals(self._rollup), self.files.get(span, []), fingerprint(files)
        if samples.has_expired(span.start_ns):
            totals.start_from(self.table.read(before, self._rollup.stored.schema))
        for batch in samples.read(files, totals.columns):
            check()
            totals.add(batch)

        def overtaken(listing: pl.DataFrame) -> bool:
            inside = (pl.col("min.start_ns") < span.end_ns) & (pl.col("min.end_ns") > span.start_ns)
            return listing.filter(inside).height != len(before)

        with self.table.folder.drafts() as added:
            added += map(self.table.folder.write_file, totals.rows(ROW_GROUP_ROWS, source=source, **span._asdict()))
            self.files[span] = self.table.swap(before, added, {_REVISION: self.table.snapshot.version}, overtaken)
        self._sources[span] = source
