"""Files and folders, opened as one stream of batches."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from fabricmodel.errors import InputError
from fabricmodel.schema import Batch, Table, concat
from fabricmodel.tables import REJECTS, TABLES
from ingest.cells import Spelling, unit_of_times
from ingest.readers.merge import BATCH_ROWS, TimeMerge
from ingest.readers.settings import ReaderSettings
from ingest.validate import conform


class Inputs:
    def __init__(self) -> None:
        self.static: Batch = {}
        self.notes: list[str] = []
        self.total_rows: int | None = 0
        self._merge = TimeMerge()
        self._rejects: list[Batch] = []

    def batches(self) -> Iterator[Batch]:
        if self._rejects:
            yield concat(self._rejects)
        yield from self._merge.batches()

    def _read(self, path: Path, table: Table) -> None:
        if path.suffix == ".parquet" and table.time:
            import pyarrow.parquet as pq

            meta = pq.read_metadata(path)
            index, offset, rows, first = meta.schema.names.index(table.time), 0, 0, 2**63
            for number in range(meta.num_row_groups):
                group = meta.row_group(number)
                stats = group.column(index).statistics
                rows, first = rows + group.num_rows, min(first, stats.min_raw if stats and stats.has_min_max else 0)
                if rows >= 0.8 * BATCH_ROWS or number == meta.num_row_groups - 1:
                    self._merge.defer(first, partial(_slice, path, table, offset, rows))
                    offset, rows, first = offset + rows, 0, 2**63
            self.total_rows = (self.total_rows or 0) + offset
            return
        if path.suffix == ".parquet":
            frame = pl.read_parquet(path)
        elif path.suffix == ".jsonl":
            frame = pl.read_ndjson(path, schema=dict.fromkeys(table.schema, pl.String))
        else:
            frame = pl.read_csv(path, infer_schema=False)
        unit = unit_of_times(frame[table.time]) if table.time in frame.columns and table.time else "ns"
        batch = conform(table, frame, str(path), 2, Spelling(unit))
        if REJECTS.name in batch:
            self._rejects.append({REJECTS.name: batch.pop(REJECTS.name)})
        if table.time:
            self.total_rows = (self.total_rows or 0) + frame.height
            self._merge.add(batch)
        else:
            self.static = concat([self.static, batch])


def _slice(path: Path, table: Table, offset: int, rows: int) -> Batch:
    return conform(table, pl.scan_parquet(path, glob=False).slice(offset, rows).collect(), str(path), offset + 1)


def open_inputs(paths: Sequence[Path], topology: Path | None = None, settings: ReaderSettings | None = None) -> Inputs:
    inputs = Inputs()
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            if table := TABLES.get(file.name.split(".")[0]):
                inputs._read(file, table)
    if topology:
        inputs.static |= read_table(topology, "links")
    return inputs


def read_table(path: Path, name: str, settings: ReaderSettings | None = None) -> Batch:
    if Path(path).is_dir():
        return open_inputs([path]).static
    inputs = Inputs()
    inputs._read(Path(path), TABLES[name])
    return inputs.static
