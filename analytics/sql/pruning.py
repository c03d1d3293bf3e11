"""One version of a stored table for DuckDB to scan, at a cost that the files outside a scan's times do not add to."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from fabricscope.ingest.store.delta.listing import Listing
from fabricscope.ingest.store.delta.table import DeltaFolder
from fabricscope.ingest.store.maintenance.table_files import SETTLED

_DATASETS_KEPT = 4
_CODED = pa.dictionary(pa.int32(), pa.string())


class PrunedDataset(ds.FileSystemDataset):  # type: ignore[misc]
    """DuckDB hands its filter to `scanner`, so the files are chosen only then, however the query was written.

    The names of series stay the dictionaries that they are in the files. To spell them out is half a query's work.
    """

    def __init__(self, folder: DeltaFolder, listing: Listing) -> None:
        keys = folder.table.series_keys if folder.table.shape == "samples" else []
        names = [one.name for one in folder.schema if one.name in keys and one.type == pa.string()]
        schema = pa.schema(one.with_type(_CODED) if one.name in names else one for one in folder.schema)
        parquet, filesystem = ds.ParquetFileFormat(), folder.filesystem()
        # Whatever reads it in another way fails on this file, where without one it would find an empty table.
        super().__init__([parquet.make_fragment("read-only-by-scanner", filesystem)], schema, parquet, filesystem)
        self._folder, self.listing = folder, listing
        self._datasets: list[tuple[pl.Series, ds.Dataset]] = []

    def scanner(self, columns: Any = None, filter: ds.Expression | None = None, **options: Any) -> ds.Scanner:
        files = self.listing.matching(filter)
        # A dataset remembers the footers of the files that it has opened.
        dataset = next((known for paths, known in self._datasets if paths.equals(files["path"])), None)
        if dataset is None:
            dataset = self._folder.dataset_of(files, self.schema)
            self._datasets = [(files["path"], dataset), *self._datasets[: _DATASETS_KEPT - 1]]
        if filter is not None and files["path"].str.starts_with(SETTLED).any():
            with ThreadPoolExecutor(pa.io_thread_count()) as footers:
                parts = footers.map(partial(self._wanted_part, filter), dataset.get_fragments(filter))
            dataset = ds.FileSystemDataset([one for one in parts if one], self.schema, dataset.format, self.filesystem)
        return dataset.scanner(columns=columns, filter=filter, **options)

    def _wanted_part(self, where: ds.Expression, file: ds.ParquetFileFragment) -> ds.ParquetFileFragment | None:
        """A settled file has the range of devices in each row group, which Arrow holds only against plain text."""
        if not file.path.startswith(SETTLED):
            return file
        plain = self.format.make_fragment(file.path, self.filesystem).subset(where, self._folder.schema)
        return file.subset(row_group_ids=[one.id for one in plain.row_groups]) if plain.num_row_groups else None
