"""A cached view of one Delta table's log."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError

from fabricmodel.errors import UnavailableError
from ingest.store.fragments import files_of
from ingest.store.location import Folder, Location

# Beyond this many new commits it is quicker to ask Delta for each mark again.
_COMMITS_FOLLOWED = 50


class LogView:
    """Readers and writers have one each, so that a reader never waits for a write."""

    def __init__(self, location: Location, name: str) -> None:
        self._location, self._name, self._lock = location, name, threading.RLock()
        self._table: DeltaTable | None = None
        self._files: tuple[int, pl.DataFrame] | None = None
        self._marks: dict[str, int | None] = {}
        self._marks_version = 0

    @contextmanager
    def newest(self) -> Iterator[DeltaTable | None]:
        """None while there is no table."""
        with self._lock:
            try:
                with self._location.explained(self._name):
                    yield self._refreshed()
            except UnavailableError:
                self._forget()
                raise

    def files(self, delta: DeltaTable | None) -> pl.DataFrame:
        if delta is None:
            return pl.DataFrame()
        if self._files is None or self._files[0] != delta.version():
            self._files = delta.version(), files_of(delta)
        return self._files[1]

    def mark(self, delta: DeltaTable, name: str) -> int | None:
        """Delta reads the log anew for every mark that it is asked for, so known marks follow the new commits."""
        if not 0 <= delta.version() - self._marks_version <= _COMMITS_FOLLOWED:
            self._marks.clear()
        for version in range(self._marks_version + 1, delta.version() + 1) if self._marks else ():
            actions = self.actions(version)
            if actions is None:
                self._marks.clear()
                break
            self._marks.update({one["txn"]["appId"]: one["txn"]["version"] for one in actions if "txn" in one})
        self._marks_version = delta.version()
        if name not in self._marks:
            self._marks[name] = delta.transaction_version(name)
        return self._marks[name]

    def actions(self, version: int) -> list[dict[str, Any]] | None:
        """What one commit did; None if the log does not have it, yet or any more."""
        name = f"{self._name}/_delta_log/{version:020}.json"
        content = self._location.read(name)
        try:
            return None if content is None else [json.loads(line) for line in content.splitlines() if line]
        except ValueError:
            raise UnavailableError(f"{self._location.uri}/{name}: damaged") from None

    def _refreshed(self) -> DeltaTable | None:
        if self._table is not None:
            try:
                self._table.update_incremental()
            except DeltaError:  # the log was cleaned up past this view
                self._forget()
        # Delta would make the folder, and a reader may have no right to.
        absent = isinstance(self._location, Folder) and not (self._location.path / self._name / "_delta_log").is_dir()
        if self._table is None and not absent:
            try:
                uri = f"{self._location.uri}/{self._name}"
                self._table = DeltaTable(uri, storage_options=self._location.delta_options)
            except TableNotFoundError:
                return None
        return self._table

    def _forget(self) -> None:
        self._table = self._files = None
        self._marks.clear()
