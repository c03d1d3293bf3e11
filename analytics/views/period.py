"""A store's telemetry within one window: what every page and report asks its questions of."""

import glob
import threading
from collections import OrderedDict
from collections.abc import Hashable
from functools import cache, cached_property
from typing import Any
from urllib.parse import unquote

import duckdb
import polars as pl

from fabricscope.analytics.sql.catalog import mentioned, type_name
from fabricscope.analytics.sql.connection import open_duckdb
from fabricscope.analytics.sql.window import TIMED, Window
from fabricscope.analytics.views.rolled import Rolled
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.backends.location import Folder
from fabricscope.model.derived_tables import ROLLUPS, STORED, TAILS
from fabricscope.model.text import sql_literal
from fabricscope.model.topology import Topology

_IN_WINDOW = (*TIMED, TAILS, *(rollup.stored for rollup in ROLLUPS.values()))
_REMEMBERED_BYTES = 200_000_000
_REMEMBERED_ANSWERS = 256


class Period:
    """One consistent view: each table's files are listed once. Only our own SQL runs here, never a user's.

    DuckDB reads a folder's Parquet files itself, which takes a half to a quarter of the time of scanning an Arrow
    dataset. It cannot reach S3 without an extension from the network.
    """

    def __init__(self, store: Store, window: Window, rolled_up: bool = False) -> None:
        """With `rolled_up`, `queues` and `ports` may have a roll-up's row in place of its samples, and no counters."""
        self.store, self.window, self._rolled_up = store, window, rolled_up
        self._listed: dict[str, pl.DataFrame] = {}

    @property
    def rollup_ns(self) -> int:
        """The time that one row stands for where roll-ups are used; 0 if none is."""
        return max((rolled.period_ns for rolled in self._rolled.values()), default=0)

    @cached_property
    def _rolled(self) -> dict[str, Rolled]:
        found = (Rolled(self.store, name, self.window, self._files(name)) for name in ROLLUPS if self._rolled_up)
        return {rolled.rollup.of.name: rolled for rolled in found if rolled.period_ns}

    def query(self, sql: str, **parameters: Any) -> pl.DataFrame:
        """The tables with a time column hold only the window's rows, with their rates beside their counters."""
        sources = {table.name: self._sources(table.name) for table in _IN_WINDOW if table.name in mentioned(sql)}
        # Data files never change, so the same question of the same files has the same answer.
        key = (
            sql,
            repr(parameters),
            self.window,
            *(self._paths(*one) for own in sources.values() for one in own.items()),
        )
        if (answer := _ANSWERS.get(key)) is None:
            try:
                with _database().cursor() as cursor:
                    for name in sources:
                        cursor.execute(f"CREATE TEMP VIEW {name} AS {self._view(cursor, name)}")
                    answer = cursor.sql(sql, params=parameters or None).pl()
            except (duckdb.IOException, duckdb.OutOfMemoryException, duckdb.InvalidInputException) as error:
                raise self.store.explain(error) from None
            _ANSWERS.put(key, answer)
        return answer

    def has(self, table: str, column: str) -> bool:
        """Whether the files around the window hold any value of it. This reads only their statistics."""
        rolled = self._rolled.get(table)
        if rolled and (source := rolled.source_of(column)) and _has_values(rolled.files, source[0]):
            return True
        return _has_values(self._files(table), column)

    @cached_property
    def sample_ns(self) -> int:
        """The usual time between a switch's samples; 1 if there are none."""
        if self.rollup_ns:
            return self.rollup_ns
        for table in ("queues", "ports"):
            some = f"SELECT interval_ns FROM {table} WHERE interval_ns > 0 LIMIT 20000"
            if self.has(table, "interval_ns") and (
                usual := self.query(f"SELECT median(interval_ns) FROM ({some})").item()
            ):
                return int(usual)
        return 1

    def bucket_ns(self, points: int) -> int:
        # A poll that runs a little late should not double the width.
        return self.window.bucket_ns(points, max(1, int(self.sample_ns * 0.95)))

    @cached_property
    def topology(self) -> Topology:
        return self.store.topology(self.window.end_ns or None)

    def _files(self, table: str) -> pl.DataFrame:
        if table not in self._listed:
            # Even "everything" ends where it was measured, so that a stream does not run off its charts.
            self._listed[table] = self.store.tables[table].listing().between(self.window.start_ns, self.window.end_ns)
        return self._listed[table]

    def _sources(self, table: str) -> dict[str, pl.DataFrame]:
        """The files that make up its rows, by the table that they are of."""
        rolled = self._rolled.get(table)
        return {table: rolled.samples, rolled.rollup.name: rolled.files} if rolled else {table: self._files(table)}

    def _view(self, cursor: duckdb.DuckDBPyConnection, table: str) -> str:
        own, *rolled_up = (self._rows(cursor, name, files) for name, files in self._sources(table).items())
        own = f"FROM ({own}) WHERE {self.window.on(str(STORED[table].time))}"
        return self._rolled[table].beside(own, rolled_up[0], self.window) if rolled_up else own

    def _paths(self, table: str, files: pl.DataFrame) -> tuple[str, ...]:
        names = [] if files.is_empty() else sorted(files["path"])
        return tuple(f"{self.store.tables[table].uri}/{unquote(name)}" for name in names)

    def _rows(self, cursor: duckdb.DuckDBPyConnection, name: str, files: pl.DataFrame) -> str:
        """Files from an older release lack the columns added since."""
        table, folder, paths = STORED[name], self.store.tables[name], self._paths(name, files)
        if paths and not isinstance(folder.location, Folder):
            cursor.register(f"{name}_files", folder.dataset_of(files))
            return f"FROM {name}_files"
        listed = ", ".join(sql_literal(glob.escape(path)) for path in paths)
        source = f"read_parquet([{listed}], union_by_name = true, hive_partitioning = false)"
        present = cursor.sql(f"FROM {source}").columns if paths else []
        columns = ", ".join(
            f'"{one.name}"' if one.name in present else f'NULL::{type_name(one)} AS "{one.name}"'
            for one in table.columns
        )
        return f"SELECT {columns} " + (f"FROM {source}" if paths else "LIMIT 0")


def _has_values(files: pl.DataFrame, column: str) -> bool:
    nulls = f"null_count.{column}"
    return nulls in files.columns and bool((files[nulls] < files["num_records"]).any())


@cache
def _database() -> duckdb.DuckDBPyConnection:
    return open_duckdb()


class _Answers:
    """The most recently used answers, within a bound on their size."""

    def __init__(self) -> None:
        self._frames: OrderedDict[Hashable, pl.DataFrame] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> pl.DataFrame | None:
        with self._lock:
            if key in self._frames:
                self._frames.move_to_end(key)
            return self._frames.get(key)

    def put(self, key: Hashable, frame: pl.DataFrame) -> None:
        with self._lock:
            self._frames[key] = frame
            size = sum(one.estimated_size() for one in self._frames.values())
            while size > _REMEMBERED_BYTES or len(self._frames) > _REMEMBERED_ANSWERS:
                size -= self._frames.popitem(last=False)[1].estimated_size()

    def clear(self) -> None:
        with self._lock:
            self._frames.clear()


_ANSWERS = _Answers()
forget_answers = _ANSWERS.clear
