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

    def scanner(self, columns: Any = None, filter: ds.Expression | None = None, **options: Any) -> ds.Scanner:
        files = self.listing.matching(filter)
        # A dataset remembers the footers of the files that it has opened.
        dataset = next((known for paths, known in self._datasets if paths.equals(files["path"])), None)
        if dataset is None:
            dataset = self._folder.dataset_of(files)
            self._datasets = [(files["path"], dataset), *self._datasets[: _DATASETS_KEPT - 1]]
        return dataset.scanner(columns=columns, filter=filter, **options)
