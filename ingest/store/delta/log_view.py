"""A table as `deltalake` sees it, for the work that is left to that library."""

from collections.abc import Iterator
from contextlib import contextmanager

from deltalake import DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError

from fabricscope.ingest.store.backends.location import Folder, Location
from fabricscope.model.errors import UnavailableError


class LogView:
    """For one thread at a time."""

    def __init__(self, location: Location, name: str) -> None:
        self._location, self._name = location, name
        self._table: DeltaTable | None = None

    @contextmanager
    def newest(self) -> Iterator[DeltaTable | None]:
        """None while there is no table."""
        try:
            with self._location.explained(self._name):
                yield self._refreshed()
        except UnavailableError:
            self._table = None
            raise

    def _refreshed(self) -> DeltaTable | None:
        if self._table is not None:
            try:
                self._table.update_incremental()
            except DeltaError:  # the log was cleaned up past this view
                self._table = None
        # Delta would make the folder, and a reader may have no right to.
        absent = isinstance(self._location, Folder) and not (self._location.path / self._name / "_delta_log").is_dir()
        if self._table is None and not absent:
            try:
                uri = f"{self._location.uri}/{self._name}"
                self._table = DeltaTable(uri, storage_options=self._location.delta_options)
            except TableNotFoundError:
                return None
        return self._table
