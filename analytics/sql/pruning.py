"""One version of a stored table for DuckDB to scan, at a cost that the files outside a scan's times do not add to."""

from typing import Any

import polars as pl
import pyarrow.dataset as ds

from fabricscope.ingest.store.delta.listing import Listing
from fabricscope.ingest.store.delta.table import DeltaFolder

_DATASETS_KEPT = 4


class PrunedDataset(ds.FileSystemDataset):  # type: ignore[misc]
    """DuckDB hands its filter to `scanner`, so the files are chosen only then, however the query was written."""

    def __init__(self, folder: DeltaFolder, listing: Listing) -> None:
        # Whatever reads it in another way fails on this file, where without one it would find an empty table.
        parquet, filesystem = ds.ParquetFileFormat(), folder.filesystem()
        super().__init__(
            [parquet.make_fragment("read-only-by-scanner", filesystem)], folder.schema, parquet, filesystem
        )
        self._folder, self.listing = folder, listing
        self._datasets: list[tuple[pl.Series, ds.Dataset]] = []
        self._newest: dict[str | None, int | None] = {}

    def scanner(self, columns: Any = None, filter: ds.Expression | None = None, **options: Any) -> ds.Scanner:
        files = self.listing.matching(filter)
        # A dataset remembers the footers of the files that it has opened.
        dataset = next((known for paths, known in self._datasets if paths.equals(files["path"])), None)
        if dataset is None:
            dataset = self._folder.dataset_of(files)
            self._datasets = [(files["path"], dataset), *self._datasets[: _DATASETS_KEPT - 1]]
        return dataset.scanner(columns=columns, filter=filter, **options)

    def newest(self, needs: str | None) -> int | None:
        """The last time of the rows that have a value in that column. Only files where some have none are opened."""
        if needs not in self._newest:
            self._newest[needs] = self._find_newest(needs) if self.listing.table.time else None
        return self._newest[needs]

    def _find_newest(self, needs: str | None) -> int | None:
        time, found = str(self.listing.table.time), list[int]()
        ends = [(last_ns, part) for part in self.listing.parts if (last_ns := part.range(time)[1]) is not None]
        for end_ns, part in sorted(ends, key=lambda end: -end[0]):
            if found and end_ns <= max(found):
                break
            for file in part.files.drop_nulls(f"max.{time}").sort(f"max.{time}", descending=True).iter_slices(1):
                last_ns = file[f"max.{time}"].item()
                if found and last_ns <= max(found):
                    break
                if needs and file[f"null_count.{needs}"].item() != 0:
                    with self._folder.explained():
                        rows = self._folder.dataset_of(file).to_table([time, needs])
                    last_ns = pl.DataFrame(rows).drop_nulls().select(pl.max(time)).item()
                found += [] if last_ns is None else [last_ns]
        return max(found, default=None)
