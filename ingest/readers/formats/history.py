"""A store's history as input: its telemetry as it was received, without the rates and incidents made from it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from fabricscope.ingest.readers.merge import Load, TimeMerge
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.model.errors import UnavailableError
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import TABLES

if TYPE_CHECKING:
    from fabricscope.ingest.store.delta.table import DeltaFolder

# A `Path` keeps only one of the two slashes.
_URL = re.compile(r"s3:/+")

Prepare = Callable[[pl.DataFrame], pl.DataFrame]


def location_of(path: Path) -> str | None:
    """Where the store is, if `path` names one."""
    if url := _URL.match(str(path)):
        return f"s3://{str(path)[url.end() :]}"
    return str(path) if path.is_dir() and (path / "store.json").is_file() else None


def read(
    location: str,
    reading: InputReading,
    merge: TimeMerge | None,
    period: tuple[int | None, int | None],
    prepare: Prepare,
) -> dict[str, int]:
    """Emits the untimed tables, and leaves the others to `merge`. Returns at most how many rows each will have.

    The files are those of this moment, so a running service does not disturb it. None is opened before its turn.
    """
    from fabricscope.ingest.store import Store
    from fabricscope.ingest.store.delta.fragments import overlapping

    store, counts = Store.open(location), dict[str, int]()
    reading.recognised("store")
    for name, table in TABLES.items():
        folder = store.tables[name]
        if table.time is None:
            reading.add(table, folder.read(), 1)
        elif merge is not None:
            files = overlapping(folder.files(), table.time, *period)
            defer_files(folder, files, table, merge, prepare)
            counts |= {name: int(files["num_records"].sum())} if files.height else {}
    return counts


def defer_files(
    folder: "DeltaFolder", files: pl.DataFrame, table: Table, merge: TimeMerge, prepare: Prepare, early_ns: int = 0
) -> None:
    """Leaves the columns of `table` to `merge`. `prepare` may move rows back in time by up to `early_ns`."""

    def row_groups(file: pl.DataFrame) -> Iterator[tuple[int, Load]]:
        with _reading(folder):
            for group in next(folder.dataset_of(file).get_fragments()).row_groups:
                lowest = group.statistics.get(table.time, {}).get("min")
                yield (lowest or 0) - early_ns, partial(_load, folder, file, group.id, table, prepare)

    for file in files.iter_slices(1):
        merge.defer_parts((file[f"min.{table.time}"].item() or 0) - early_ns, partial(row_groups, file))


def _load(folder: "DeltaFolder", file: pl.DataFrame, row_group: int, table: Table, prepare: Prepare) -> Batch:
    dataset = folder.dataset_of(file)
    with _reading(folder):
        group = next(dataset.get_fragments()).subset(row_group_ids=[row_group])
        rows = prepare(pl.DataFrame(group.to_table(dataset.schema, list(table.schema))))
    return {table.name: rows} if rows.height else {}


@contextmanager
def _reading(folder: "DeltaFolder") -> Iterator[None]:
    try:
        with folder.explained():
            yield
    except UnavailableError as error:
        raise UnavailableError(
            f"{error}. If the service has compacted or expired it meanwhile, try again with a shorter --from and --to"
        ) from None
