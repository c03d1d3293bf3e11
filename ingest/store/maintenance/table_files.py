"""A table's data files as maintenance sees them: one snapshot, followed through its own changes."""

import hashlib
import json
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl
import pyarrow.parquet as pq
from deltalake.exceptions import CommitFailedError
from deltalake.transaction import AddAction

from fabricscope.ingest.store.backends.location import Folder
from fabricscope.ingest.store.delta.table import DeltaFolder
from fabricscope.model.errors import UnavailableError
from fabricscope.model.keys import NAME
from fabricscope.model.units import HOUR, MS

# In a table's state: rows before this time have been removed, so any that it has there came later.
EXPIRED = "expired_ns"
# A query that began before a compaction still reads the files that it replaced.
UNUSED_FILES_KEPT_HOURS = 1
SETTLED = "settled-"
"""How the name of a file in series order begins."""

_NAMED_FINGERPRINT = re.compile(r"(?:merged|settled)-([0-9a-f]{16})-")
_NAMES = ("device", "port", "src", "dst")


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
    def settled(self) -> bool:
        """Its rows are in series order."""
        return self.path.startswith(SETTLED)

    @property
    def fingerprint(self) -> int:
        named = _NAMED_FINGERPRINT.match(self.path)
        return int(named[1] if named else hashlib.sha256(self.path.encode()).hexdigest()[:16], 16)


def fingerprint(files: Iterable[File]) -> int:
    """Changes whenever the rows do. It is a sum, which a rewritten file inherits by name, so compaction keeps it."""
    return sum(file.fingerprint for file in files) % 2**63


def rows_in(files: Iterable[File]) -> int:
    return sum(file.rows for file in files)


class TableFiles:
    """A change that is built on files that another writer replaced fails whole."""

    def __init__(self, folder: DeltaFolder, time_column: str | None = None) -> None:
        self.folder, self.snapshot, self._filesystem = folder, folder.listing(), folder.filesystem()
        self.time = time_column or folder.table.time
        self.scratch = folder.location.path if isinstance(folder.location, Folder) else Path(tempfile.gettempdir())
        """Where a sort may spill. In a container, the temporary folder can be memory."""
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

    def filled_columns(self, files: Iterable[File]) -> pl.Schema:
        """Those that any of the files has, even if only another installation knows them. Names are a `NAME`."""
        present = set[str]()
        for file in files:
            with self._filesystem.open_input_file(unquote(file.path)) as stream:
                present.update(pq.read_schema(stream).names)
        known = self.snapshot.schema.items()
        return pl.Schema({name: NAME if name in _NAMES else dtype for name, dtype in known if name in present})

    def read(self, files: Iterable[File], schema: pl.Schema) -> Iterator[pl.DataFrame]:
        return self.folder.row_groups((file.path for file in files), schema)

    def rewrite(
        self, old: list[File], frames: Iterable[pl.DataFrame], settled: bool = False, check: Callable[[], object] = list
    ) -> None:
        """Replaces files of one period by a file for each frame. Together those have the same rows."""
        inherited, written_ns = fingerprint(old), max(file.written_ns for file in old)
        with self.folder.drafts() as added:
            for rows in frames:
                name = f"{SETTLED if settled else 'merged-'}{0 if added else inherited:016x}-{uuid.uuid4().hex}"
                added.append(self.folder.write_file(rows, f"{name}.parquet", settled))
                del rows  # before the next are made
                check()
            self.swap(old, added, written_ns=written_ns)

    def swap(
        self,
        old: list[File],
        added: list[AddAction],
        state: Mapping[str, int] | None = None,
        unless: Callable[[pl.DataFrame], bool] = lambda files: False,
        written_ns: int | None = None,
    ) -> list[File]:
        """As `DeltaFolder.swap`. Without `state`, the rows must be as many as before."""
        if added and time.time_ns() - added[0].modification_time * MS > 0.9 * UNUSED_FILES_KEPT_HOURS * HOUR:
            raise CommitFailedError("a clean-up may have taken these files for those of a killed writer")
        added = [replace(one, modification_time=written_ns // MS) if written_ns else one for one in added]
        new = [self._described(one) for one in added]
        if state is None and all(file.rows for file in old) and rows_in(new) != rows_in(old):
            raise UnavailableError(f"{self.folder.uri}: {old[0].path} and its like lack rows that the log lists")
        self.folder.swap([(file.path, file.size) for file in old], added, state, unless)
        for file in old:
            del self.files[file.path]
        self.files |= {file.path: file for file in new}
        return new

    def _described(self, added: AddAction) -> File:
        known = json.loads(added.stats)
        first_ns, last_ns, untimed = (known[kind].get(self.time) for kind in ("minValues", "maxValues", "nullCount"))
        rows, written_ns = known["numRecords"], added.modification_time * MS
        return File(added.path, added.size, rows, written_ns, first_ns, last_ns, untimed or 0)
