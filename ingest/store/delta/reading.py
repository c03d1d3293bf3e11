"""One Delta table as its readers see it. Each read is of the newest version."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
import pyarrow.fs

from fabricscope.ingest.store.backends.location import Location
from fabricscope.ingest.store.delta.data_files import (
    ROW_GROUP_ROWS,
    arrow_schema,
    in_batches,
    read_parquet,
    read_row_groups,
)
from fabricscope.ingest.store.delta.fragments import dataset_of
from fabricscope.ingest.store.delta.listing import Listing
from fabricscope.ingest.store.delta.log import Log
from fabricscope.model.schema import Table

if TYPE_CHECKING:  # it imports pandas, which takes longer than all else that a writer needs
    import pyarrow.dataset as ds


def field(name: str) -> ds.Expression:
    """A column, to build a filter from."""
    import pyarrow.dataset

    return pyarrow.dataset.field(name)


def among(texts: pl.Series) -> ds.Expression:
    return field(texts.name).isin(pa.array(texts.unique().to_list(), pa.string()))


class ReadableFolder:
    def __init__(self, location: Location, table: Table) -> None:
        self.location, self.table, self.uri = location, table, f"{location.uri}/{table.name}"
        self._log = Log(location, table)

    @cached_property
    def schema(self) -> pa.Schema:
        return arrow_schema(self.table)

    def filesystem(self) -> pyarrow.fs.FileSystem:
        """Rooted at the table."""
        return self.location.filesystem(self.table.name)

    def explained(self) -> AbstractContextManager[None]:
        """For work on a dataset or the filesystem: a failure of the storage becomes a message without secrets."""
        return self.location.explained(self.table.name)

    def listing(self) -> Listing:
        """The newest version. It is the same object until there is another."""
        return self._log.newest()

    def version(self) -> int | None:
        version = self.listing().version
        return None if version < 0 else version

    def files(self) -> pl.DataFrame:
        """Each data file's size, row count, `null_count.<column>`, and `min.` and `max.<column>` where known."""
        return self.listing().files

    def bounds(self, column: str) -> tuple[int, int] | None:
        """The lowest and highest value of an integer column, from file statistics."""
        return self.listing().bounds(column)

    def committed(self, name: str) -> int | None:
        """One entry of the `WriterState` that has been committed."""
        return self.listing().state.get(name)

    def dataset(self, low_ns: int | None = None, high_ns: int | None = None) -> ds.Dataset:
        """With times, only the files that may hold rows between them. Their other rows are not filtered out."""
        return self.dataset_of(self.listing().near(low_ns, high_ns))

    def dataset_of(self, files: pl.DataFrame, schema: pa.Schema | None = None) -> ds.Dataset:
        """Over some rows of `files()`. A `schema` may ask for text as dictionaries."""
        return dataset_of(self.table, files, self.filesystem(), schema or self.schema)

    def read(self, where: ds.Expression | None = None, columns: list[str] | None = None) -> pl.DataFrame:
        return self._read(self.listing().matching(where), where, columns)

    def newest(self, by: str, order: str, columns: list[str], at_most: int | None = None) -> pl.DataFrame:
        """Of the rows that share `by`, the one with the highest `order`, which is unique. They come in that order."""
        with self.explained():
            keys = {path: self._read_file(path, [by, order]) for path in self.files()["path"]}
            parts = [self.table.empty().select(columns)]
            if keys:
                known = pl.concat(keys.values()).filter(at_most is None or pl.col(order) <= at_most)
                wanted = known.group_by(by).max()[order].implode()
                masks = ((path, rows[order].is_in(wanted)) for path, rows in keys.items())
                parts += [self._read_file(path, columns, keep) for path, keep in masks if keep.any()]
        return pl.concat(parts).sort(order)

    def scan(self, where: ds.Expression | None = None, columns: list[str] | None = None) -> Iterator[pl.DataFrame]:
        """One snapshot in batches of bounded size. Files come in order of their lowest time; rows are not sorted."""
        files = self.listing().matching(where)
        if files.is_empty():
            return
        if (lowest := f"min.{self.table.time}") in files.columns:
            files = files.sort(lowest, maintain_order=True)
        with self.explained():
            fragments = self.dataset_of(files).get_fragments(where)
            groups = (group for file in fragments for group in file.split_by_row_group(where, self.schema))
            frames = (pl.DataFrame(group.to_table(self.schema, columns, where)) for group in groups)
            yield from in_batches(frames, ROW_GROUP_ROWS)

    def row_groups(self, paths: Iterable[str], schema: pl.Schema) -> Iterator[pl.DataFrame]:
        """All the rows of these files."""
        filesystem = self.filesystem()
        for path in paths:
            with filesystem.open_input_file(unquote(path)) as source:
                yield from read_row_groups(source, schema)

    def _read(self, files: pl.DataFrame, where: ds.Expression | None, columns: list[str] | None = None) -> pl.DataFrame:
        if files.is_empty():
            return self.table.empty().select(columns or pl.all())
        with self.explained():
            if where is None and not self.table.time and files.height <= 8:  # topology, without importing pandas
                return pl.concat(self._read_file(path, columns) for path in files["path"])
            return pl.DataFrame(self.dataset_of(files).to_table(filter=where, columns=columns))

    def _read_file(self, path: str, columns: list[str] | None = None, keep: pl.Series | None = None) -> pl.DataFrame:
        with self.filesystem().open_input_file(unquote(path)) as source:
            return read_parquet(source, {name: self.table.schema[name] for name in columns or self.table.schema}, keep)
