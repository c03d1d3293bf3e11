"""One Delta table: snapshots for readers, and commits that are fenced and retried."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
from deltalake import ColumnProperties, CommitProperties, DeltaTable, Transaction, WriterProperties, write_deltalake
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError

from fabricmodel.errors import FabricscopeError, UnavailableError
from fabricmodel.schema import INTEGER, TEXT, Table
from ingest.store.fragments import dataset_of, files_of, overlapping

COMMIT_ATTEMPTS = 20
ROW_GROUP_ROWS = 262_144
_CONFIGURATION = {
    "delta.checkpointInterval": "20",
    "delta.logRetentionDuration": "interval 1 hours",
    "delta.deletedFileRetentionDuration": "interval 2 hours",
}

Reader = Callable[[ds.Expression | None], pl.DataFrame]


class FencedError(FabricscopeError):
    """Another writer has claimed what this one was writing, so this one must start again from the store."""


@dataclass(frozen=True)
class Change:
    rows: pl.DataFrame
    replaces: str | None = None
    """A SQL condition: the rows that meet it make way for `rows`. Without one, `rows` are added."""


@dataclass(frozen=True)
class Marks:
    """Named integers that are committed atomically with the rows, as Delta application transactions."""

    claims: Mapping[str, int] = field(default_factory=dict)
    """Must still have these values, or the commit is refused."""
    progress: Mapping[str, int] = field(default_factory=dict)

    def without_progress(self) -> "Marks":
        return Marks(self.claims)


class _Handle:
    """A cached view of the log. Readers have their own, so that they never wait for a write."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.RLock()
        self._table: DeltaTable | None = None

    @contextmanager
    def newest(self) -> Iterator[DeltaTable | None]:
        with self._lock:
            try:
                yield self._refreshed()
            except (DeltaError, OSError, pa.ArrowInvalid) as error:
                if isinstance(error, CommitFailedError):
                    raise
                self._table = None
                raise UnavailableError(f"{self._path}: {str(error).splitlines()[0]}") from error

    def _refreshed(self) -> DeltaTable | None:
        if self._table is not None:
            try:
                self._table.update_incremental()
            except DeltaError:  # the log was cleaned up past this view
                self._table = None
        if self._table is None and (self._path / "_delta_log").is_dir():
            try:
                self._table = DeltaTable(self._path)
            except TableNotFoundError:  # its first commit is still on its way
                return None
        return self._table


class DeltaFolder:
    def __init__(self, path: Path, table: Table) -> None:
        self.path, self.table = path, table
        self._reading, self._writing = _Handle(path), _Handle(path)
        # Plain string and list types: Arrow cannot compare the view and large types with file statistics.
        self._schema = pa.schema((f.name, _plain(f.type)) for f in _to_arrow(table.empty()).schema)

    def version(self) -> int | None:
        with self._reading.newest() as delta:
            return delta.version() if delta else None

    def identity(self) -> str:
        """The table's id, which differs if it is ever made anew. Creates the table if there is none."""
        with self._reading.newest() as delta:
            return str((delta or self._create()).metadata().id)

    def dataset(self, low_ns: int | None = None, high_ns: int | None = None) -> ds.Dataset:
        """With times, only the files that may hold rows between them. Their other rows are not filtered out."""
        return self.dataset_of(overlapping(self.files(), self.table.time, low_ns, high_ns))

    def dataset_of(self, files: pl.DataFrame) -> ds.Dataset:
        """Over some rows of `files()`."""
        return dataset_of(self.table, files, self.filesystem(), self._schema)

    def filesystem(self) -> pyarrow.fs.FileSystem:
        """Rooted at the table."""
        return pyarrow.fs.SubTreeFileSystem(str(self.path), pyarrow.fs.LocalFileSystem())

    def read(self, where: ds.Expression | None = None, columns: list[str] | None = None) -> pl.DataFrame:
        try:
            return pl.DataFrame(self.dataset().to_table(filter=where, columns=columns))
        except (OSError, pa.ArrowInvalid) as error:
            raise UnavailableError(f"{self.path}: {error}") from error

    def scan(self, where: ds.Expression | None = None, columns: list[str] | None = None) -> Iterator[pl.DataFrame]:
        """One snapshot in batches of bounded size. Files come in order of their lowest time; rows are not sorted."""
        with self._reading.newest() as delta:
            if delta is None:
                return
            dataset, files = self._dataset(delta), files_of(delta)
        if (lowest := f"min.{self.table.time}") in files.columns:
            files = files.sort(lowest, maintain_order=True)
        rank = {unquote(path): number for number, path in enumerate(files["path"])}
        held: list[pl.DataFrame] = []
        try:
            for file in sorted(dataset.get_fragments(where), key=lambda file: rank[file.path]):
                for group in file.split_by_row_group(where, self._schema):
                    held.append(pl.DataFrame(group.to_table(self._schema, columns, where)))
                    if sum(part.height for part in held) >= ROW_GROUP_ROWS:
                        yield pl.concat(held)
                        held = []
        except (OSError, pa.ArrowInvalid) as error:
            raise UnavailableError(f"{self.path}: {error}") from error
        if any(part.height for part in held):
            yield pl.concat(held)

    def files(self) -> pl.DataFrame:
        """Each data file's size, row count, and `min.<column>` and `max.<column>` where known."""
        with self._reading.newest() as delta:
            return files_of(delta)

    def bounds(self, column: str) -> tuple[int, int] | None:
        """The lowest and highest value of an integer column, from file statistics."""
        files = self.files()
        if f"min.{column}" not in files.columns:
            return None
        low, high = files.select(pl.min(f"min.{column}"), pl.max(f"max.{column}")).row(0)
        return None if low is None else (low, high)

    def mark(self, name: str) -> int | None:
        with self._reading.newest() as delta:
            return delta.transaction_version(name) if delta else None

    def claim(self, names: Iterable[str]) -> dict[str, int]:
        """Raises each named claim by one, which fences off whoever held it."""
        claims: dict[str, int] = {}

        def attempt(delta: DeltaTable) -> None:
            claims.update({name: (delta.transaction_version(name) or 0) + 1 for name in names})
            self._write(delta, None, claims)

        self._retry(attempt)
        return claims

    def append(self, rows: pl.DataFrame, marks: Marks | None = None) -> None:
        self.commit(lambda _: Change(rows), marks)

    def commit(self, plan: Callable[[Reader], Change | None], marks: Marks | None = None) -> None:
        """`plan` reads the very snapshot that its change is committed on, and runs again after a conflict."""
        claims, progress = (marks.claims, marks.progress) if marks else ({}, {})

        def attempt(delta: DeltaTable) -> None:
            # Delta only refuses a writer whose snapshot is stale, so a refreshed one has to look for itself.
            if any(delta.transaction_version(name) != value for name, value in claims.items()):
                raise FencedError(f"{self.path}: another worker has taken over")
            change = plan(lambda where: pl.DataFrame(self._dataset(delta).to_table(filter=where)))
            if change and change.rows.is_empty() and not change.replaces:
                change = None
            if change or progress:
                self._write(delta, change, {**claims, **progress})

        self._retry(attempt)

    def maintain(self, action: Callable[[DeltaTable], object]) -> None:
        """Runs a compaction or clean-up on a view of its own, so that writes carry on meanwhile."""
        with _Handle(self.path).newest() as delta:
            if delta:
                action(delta)

    def writer_properties(self) -> WriterProperties:
        # Counters defeat dictionaries, and page statistics cost more to write than they save.
        def column(dtype: pl.DataType) -> ColumnProperties:
            if dtype == INTEGER:
                return ColumnProperties(False, "CHUNK", encoding="DELTA_BINARY_PACKED")
            return ColumnProperties(dtype == TEXT, "CHUNK")

        return WriterProperties(
            compression="ZSTD",
            compression_level=1,
            max_row_group_size=ROW_GROUP_ROWS,
            column_properties={name: column(dtype) for name, dtype in self.table.schema.items()},
        )

    def _dataset(self, delta: DeltaTable | None) -> ds.Dataset:
        return self.dataset_of(files_of(delta))

    def _retry(self, attempt: Callable[[DeltaTable], None]) -> None:
        for number in range(COMMIT_ATTEMPTS):
            try:
                with self._writing.newest() as delta:
                    return attempt(delta or self._create())
            except CommitFailedError:
                time.sleep(random.uniform(0, 0.02 * (number + 1)))
        raise UnavailableError(f"{self.path}: other writers won the commit {COMMIT_ATTEMPTS} times running")

    def _create(self) -> DeltaTable:
        # With retries, the loser of a race would commit its own metadata as version 1 and change the table's id.
        with suppress(CommitFailedError):
            DeltaTable.create(
                self.path,
                self._schema,
                mode="ignore",
                name=self.table.name,
                configuration=_CONFIGURATION,
                commit_properties=CommitProperties(max_commit_retries=0),
            )
        return DeltaTable(self.path)

    def _write(self, delta: DeltaTable, change: Change | None, marks: Mapping[str, int]) -> None:
        properties = CommitProperties(app_transactions=[Transaction(*mark) for mark in marks.items()] or None)
        if change is None:
            delta.create_write_transaction([], "append", delta.schema(), commit_properties=properties)
            return
        grown = {field.name for field in delta.schema().fields} != set(self._schema.names)
        write_deltalake(  # type: ignore[call-overload]
            delta,
            _to_arrow(self.table.complete(change.rows)).cast(self._schema),
            mode="overwrite" if change.replaces else "append",
            predicate=change.replaces,
            schema_mode="merge" if grown else None,
            writer_properties=self.writer_properties(),
            commit_properties=properties,
        )


def _to_arrow(frame: pl.DataFrame) -> pa.Table:
    return frame.to_arrow(compat_level=pl.CompatLevel.oldest())


def _plain(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_large_list(dtype):
        return pa.list_(pa.field("element", dtype.value_type))
    return pa.string() if pa.types.is_large_string(dtype) else dtype
