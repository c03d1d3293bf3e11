"""A DuckDB connection whose tables are the newest versions of a store's."""

import os
import re
import tempfile
import uuid
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import duckdb
import polars
from duckdb.func import ARROW
from duckdb.sqltypes import BIGINT, BOOLEAN, VARCHAR

from fabricscope.analytics.lossless import configured_lossless, recorded_lossless_queues
from fabricscope.analytics.sql.catalog import VIEWS, mentioned
from fabricscope.analytics.sql.window import extent
from fabricscope.ingest.store import Store
from fabricscope.model.tables import SWITCH_SETTINGS

if TYPE_CHECKING:
    from fabricscope.analytics.sql.pruning import PrunedDataset

Parameters = Sequence[Any] | Mapping[str, Any] | None

_READS = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN)
_AGO, _LOSSLESS = "ago_ns", "configured_lossless"


def connect(store: str | os.PathLike[str] | Store) -> "Connection":
    """Opens a store for SQL. It may be in use by a running service."""
    return Connection(store if isinstance(store, Store) else Store.open(store))


def open_duckdb() -> duckdb.DuckDBPyConnection:
    """An empty database in memory that fetches nothing from the network."""
    # It would spill into the working directory, which may be the store. It makes and removes this folder itself.
    spill = Path(tempfile.gettempdir()) / f"fabricscope-sql-{uuid.uuid4().hex}"
    off = ("autoinstall_known_extensions", "autoload_known_extensions", "enable_external_file_cache")
    return duckdb.connect(config={"temp_directory": str(spill), **dict.fromkeys(off, False)})


class Connection:
    """Each query sees what had been committed when it was made. SQL can open no file, so it cannot harm the store.

    As with DuckDB's own connections, use one in each thread.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._in_definitions: set[str] = set()
        self._opened: dict[str, PrunedDataset] = {}
        self._duckdb = open_duckdb()
        self._has_lossless = False
        adjustable = ["threads", "memory_limit", "max_execution_time", "max_temp_directory_size", "TimeZone"]
        settings = {
            "TimeZone": "UTC",
            "allow_persistent_secrets": False,
            "enable_progress_bar": False,
            "allowed_configs": adjustable,
        }
        for name, value in {**settings, "enable_external_access": False, "lock_configuration": True}.items():
            self._duckdb.execute(f"SET {name} = {value!r}")

    def sql(self, query: str, params: Parameters = None) -> duckdb.DuckDBPyRelation:
        """A DuckDB relation: call `.pl()`, `.arrow()`, `.df()`, `.fetchall()` or `.show()` on it."""
        self._prepare(query)
        return self._duckdb.sql(query, params=params)

    def execute(self, query: str, parameters: Parameters = None) -> Self:
        """Runs a query, with values for its `?` or `$name`. Fetch the result from this connection."""
        self._prepare(query)
        self._duckdb.execute(query, parameters)
        return self

    def register(self, name: str, frame: Any) -> Self:
        """Makes a polars, pandas or Arrow frame of your own a table, on this connection only."""
        self._duckdb.abort()
        self._duckdb.register(name, frame)
        return self

    def fetchone(self) -> tuple[Any, ...] | None:
        return self._duckdb.fetchone()

    def fetchmany(self, size: int = 1) -> list[tuple[Any, ...]]:
        return self._duckdb.fetchmany(size)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return self._duckdb.fetchall()

    def pl(self) -> polars.DataFrame:
        """The result as a polars frame."""
        return polars.DataFrame(self.to_arrow_table())

    def arrow(self) -> Any:
        """The result as a stream of Arrow batches, as DuckDB gives it."""
        return self.to_arrow_table().to_reader()

    def to_arrow_table(self) -> Any:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that `sql` would spare a copy
            return self._duckdb.to_arrow_table()

    def df(self) -> Any:
        """The result as a pandas frame."""
        return self._duckdb.df()

    @property
    def description(self) -> Any:
        """Names and types of the result's columns, as in the DB-API."""
        return self._duckdb.description

    def interrupt(self) -> None:
        """Stops the running query, from another thread."""
        self._duckdb.interrupt()

    def close(self) -> None:
        self._duckdb.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, query: str) -> None:
        """Opens the newest version of what the query reads."""
        self._duckdb.abort()  # rows that were never fetched would block the next query
        names = mentioned(query) | set(re.findall(rf"\b(?:{_AGO}|{_LOSSLESS})\b", query.lower()))
        # A user's view, macro or prepared statement reads tables that later queries will not name.
        if any(statement.type not in _READS for statement in self._duckdb.extract_statements(query)):
            self._in_definitions |= names
        names |= self._in_definitions
        if _AGO in names:
            newest_ns = extent(self._store).end_ns
            self._duckdb.execute(f"CREATE OR REPLACE MACRO {_AGO}(span) AS {newest_ns} - epoch_ns(span::INTERVAL)")
        if _LOSSLESS in names:
            self._define_lossless()
        views = [VIEWS[name] for name in names - {_AGO, _LOSSLESS}]
        for stored in {view.stored for view in views}:
            self._open(stored)
        for view in views:
            view.over(self._duckdb.from_arrow(self._opened[view.stored])).create_view(view.table.name)

    def _define_lossless(self) -> None:
        """The detectors' own rule as a function, so that no query has to restate it."""
        settings, usual = self._store.read(SWITCH_SETTINGS.name), recorded_lossless_queues(self._store)

        def lossless(device: Any, port: Any, queue: Any) -> Any:
            queues = polars.DataFrame({"device": device, "port": port, "queue": queue})
            return polars.Series(configured_lossless(queues, settings, usual)).to_arrow()

        if self._has_lossless:
            self._duckdb.remove_function(_LOSSLESS)
        self._duckdb.create_function(_LOSSLESS, lossless, [VARCHAR, VARCHAR, BIGINT], BOOLEAN, type=ARROW)
        self._has_lossless = True

    def _open(self, stored: str) -> None:
        from fabricscope.analytics.sql.pruning import PrunedDataset  # only now, as it imports pandas

        folder = self._store.tables[stored]
        listing = folder.listing()
        if stored not in self._opened or self._opened[stored].listing is not listing:
            self._opened[stored] = PrunedDataset(folder, listing)
