"""A table's data files as maintenance sees them: one snapshot, followed through its own changes."""

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.transaction import AddAction

from fabricscope.ingest.store.delta.table import DeltaFolder
from fabricscope.model.units import MS

# In a table's state: rows before this time have been removed, so any that it has there came later.
EXPIRED = "expired_ns"

_NAMED_FINGERPRINT = re.compile(r"merged-([0-9a-f]{16})-")


@dataclass(frozen=True, slots=True)
class File:
    path: str
    size: int
    rows: int
    written_ns: int
    """When its newest rows reached the store, by the wall clock."""
    first_ns: int | None
    last_ns: int | None
    untimed: int
    """Rows without a time."""

    @property
    def fingerprint(self) -> int:
        named = _NAMED_FINGERPRINT.match(self.path)
        return int(named[1] if named else hashlib.sha256(self.path.encode()).hexdigest()[:16], 16)


class Draft(NamedTuple):
    file: File
    statistics: str


def fingerprint(files: Iterable[File]) -> int:
    """Changes whenever the rows do. It is a sum, which a merged file inherits by name, so compaction keeps it."""
    return sum(file.fingerprint for file in files) % 2**63


class TableFiles:
    """A change that is built on files that another writer replaced fails whole."""

    def __init__(self, folder: DeltaFolder, time_column: str | None = None) -> None:
        self.folder, self.snapshot, self._filesystem = folder, folder.listing(), folder.filesystem()
        self.time = time_column or folder.table.time
        first_ns, last_ns, untimed = (
            (pl.col(f"{kind}.{self.time}") if self.time else pl.lit(None)).alias(kind)
            for kind in ("min", "max", "null_count")
        )
        columns = ("path", "size_bytes", pl.col("num_records").fill_null(0), pl.col("modification_time") * MS)
        rows = self.snapshot.files.select(*columns, first_ns, last_ns, untimed.fill_null(0)).iter_rows()
        self.files = {row[0]: File(*row) for row in rows}

    def has_expired(self, time_ns: int) -> bool:
        """Whether, as of the snapshot, rows of that time may have been removed."""
        return time_ns < self.snapshot.state.get(EXPIRED, 0)

    def read(self, files: Iterable[File], schema: pl.Schema | None = None) -> Iterator[pl.DataFrame]:
        """A row group at a time. Text that `schema` wants as categories is looked up once a name, not once a row."""
        wanted = schema or self.folder.table.schema
        coded = [name for name, dtype in wanted.items() if dtype == pl.Categorical]
        for file in files:
            with self._filesystem.open_input_file(unquote(file.path)) as stream:
                parquet = pq.ParquetFile(stream, pre_buffer=True, read_dictionary=coded)
                present = [name for name in wanted if name in parquet.schema_arrow.names]
                for number in range(parquet.num_row_groups):
                    group = parquet.read_row_group(number, present, use_threads=False)
                    yield pl.DataFrame([_column(group, name, dtype) for name, dtype in wanted.items()])

    def write(self, rows: pl.DataFrame, inherits: int | None = None, written_ns: int | None = None) -> Draft:
        """A file that belongs to the table only once `swap` adds it."""
        name = None if inherits is None else f"merged-{inherits:016x}-{uuid.uuid4().hex}.parquet"
        added = self.folder.write_file(rows, name)
        known = json.loads(added.stats)
        first_ns, last_ns, untimed = (known[kind].get(self.time) for kind in ("minValues", "maxValues", "nullCount"))
        written_ns = written_ns or added.modification_time * MS
        return Draft(
            File(added.path, added.size, rows.height, written_ns, first_ns, last_ns, untimed or 0), added.stats
        )

    def swap(
        self,
        old: list[File],
        new: list[Draft],
        state: Mapping[str, int] | None = None,
        unless: Callable[[pl.DataFrame], bool] = lambda files: False,
    ) -> None:
        """As `DeltaFolder.swap`."""
        added = [AddAction(file.path, file.size, {}, file.written_ns // MS, True, stats) for file, stats in new]
        self.folder.swap([(file.path, file.size) for file in old], added, state, unless)
        for file in old:
            del self.files[file.path]
        self.files |= {draft.file.path: draft.file for draft in new}


def _column(rows: pa.Table, name: str, dtype: pl.DataType) -> pl.Series:
    if name not in rows.column_names:
        return pl.Series(name, dtype=dtype).clear(rows.num_rows)
    if dtype == pl.Categorical:
        coded = rows[name].combine_chunks()
        return pl.Series(name, coded.dictionary).cast(dtype).gather(pl.Series(coded.indices))
    return pl.Series(name, rows[name]).cast(dtype)
