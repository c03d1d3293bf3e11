"""A DuckDB connection whose tables are the newest versions of a store's."""

import os
import tempfile
import uuid
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import duckdb
import polars

from analytics.sql.catalog import VIEWS, mentioned
from ingest.store import Store

Parameters = Sequence[Any] | Mapping[str, Any] | None

_READS = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN)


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
        self._duckdb = open_duckdb()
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
        self._refresh(query)
        return self._duckdb.sql(query, params=params)

    def execute(self, query: str, parameters: Parameters = None) -> Self:
        """Runs a query, with values for its `?` or `$name`. Fetch the result from this connection."""
        self._refresh(query)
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

    def _refresh(self, query: str) -> None:
        self._duckdb.abort()  # rows that were never fetched would block the next query
        names = mentioned(query)
        # A user's view, macro or prepared statement reads tables that later queries will not name.
        if any(statement.type not in _READS for statement in self._duckdb.extract_statements(query)):
            self._in_definitions |= names
        views = [VIEWS[name] for name in names | self._in_definitions]
        datasets = {stored: self._store.dataset(stored) for stored in {view.stored for view in views}}
        for view in views:
            view.over(self._duckdb.from_arrow(datasets[view.stored])).create_view(view.table.name)
