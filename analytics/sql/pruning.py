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
        options, filesystem = ds.ParquetFragmentScanOptions(pre_buffer=True), folder.filesystem()
        parquet = ds.ParquetFileFormat(dictionary_columns=names, default_fragment_scan_options=options)
        # Whatever reads it in another way fails on this file, where without one it would find an empty table.
        super().__init__([parquet.make_fragment("read-only-by-scanner", filesystem)], schema, parquet, filesystem)
        self._folder, self.listing = folder, listing
        self._datasets: list[tuple[pl.Series, ds.Dataset]] = []

    def scanner(self, columns: Any = None, filter: ds.Expression | None = None, **options: Any) -> ds.Scanner:
        files = self.listing.matching(filter)
        # A dataset remembers the footers of the files that it has opened.
        dataset = next((known for paths, known in self._datasets if paths.equals(files["path"])), None)
        if dataset is None:
            dataset = self._folder.dataset_of(files)
            self._datasets = [(files["path"], dataset), *self._datasets[: _DATASETS_KEPT - 1]]
        with ThreadPoolExecutor(pa.io_thread_count()) as footers:
            near = dataset.get_fragments(filter) if files.height else []
            parts = [one for one in footers.map(partial(self._wanted_part, filter), near) if one]
        coded = ds.FileSystemDataset(parts, self.schema, self.format, self.filesystem)
        return coded.scanner(columns=columns, filter=filter, **options)

    def _wanted_part(self, where: ds.Expression | None, file: ds.ParquetFileFragment) -> ds.ParquetFileFragment | None:
        """A settled file has the range of devices in each row group, which Arrow holds only against plain text."""
        in_series_order = where is not None and file.path.startswith(SETTLED)
        groups = [one.id for one in file.subset(where, self._folder.schema).row_groups] if in_series_order else None
        if groups == []:
            return None
        return self.format.make_fragment(file.path, self.filesystem, file.partition_expression, groups)
