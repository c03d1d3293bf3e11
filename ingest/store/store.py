"""A store's layout, its format version, and the reads and small writes that every part shares."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

import polars as pl
from pydantic import BaseModel, ValidationError

from fabricscope.ingest.store.backends import locate
from fabricscope.ingest.store.backends.location import Folder, Location
from fabricscope.ingest.store.delta.checkpoints import Checkpoints
from fabricscope.ingest.store.delta.table import Change, DeltaFolder, Reader, WriterState
from fabricscope.model.derived_tables import INCIDENT_LOG, STORED
from fabricscope.model.errors import FabricscopeError, InputError, UnavailableError
from fabricscope.model.incident import Incident
from fabricscope.model.settings import Model
from fabricscope.model.status import ServiceStatus
from fabricscope.model.tables import DEVICES, LINKS
from fabricscope.model.topology import Topology

if TYPE_CHECKING:
    import pyarrow.dataset as ds

FORMAT_VERSION = 1
MANIFEST = "store.json"
_STATUS = "status-"


class Store:
    """Any number of processes may read while others write. A table appears with its first rows."""

    def __init__(self, place: Location) -> None:
        self._place = place
        self.location = place.uri
        """Names the store in messages, and opens it again."""
        self.checkpoints = Checkpoints(place)
        self.tables = {name: DeltaFolder(place, table, self.checkpoints) for name, table in STORED.items()}

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> Store:
        """A folder, or s3://BUCKET/PREFIX."""
        place = locate(location)
        manifest = place.read(MANIFEST)
        if manifest is None:
            raise InputError(f"{location}: no store here. `fabricscope analyze PATH --store DIR` or `run` makes one")
        return cls._checked(place, manifest)

    @classmethod
    def create(cls, location: str | os.PathLike[str]) -> Store:
        """Opens the store for writing, making it first if there is none."""
        place = locate(location)
        place.check_writable()
        manifest = place.read(MANIFEST)
        if manifest is None:
            if capture := next((name for name in place.names() if name.partition(".")[0] in STORED), None):
                raise InputError(f"{location}: holds a capture ({capture}); a store needs a folder of its own")
            manifest = json.dumps({"format_version": FORMAT_VERSION}).encode()
            place.write(MANIFEST, manifest)
        store = cls._checked(place, manifest)
        for folder in store.tables.values():
            with suppress(UnavailableError):  # whoever uses that table will be told
                folder.upgrade()
        return store

    @classmethod
    def _checked(cls, place: Location, manifest: bytes) -> Store:
        try:
            version = int(json.loads(manifest)["format_version"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{place.uri}/{MANIFEST}: damaged, as it gives no format_version") from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{place.uri}: the store has format {version} and this release reads up to {FORMAT_VERSION}: "
                "upgrade fabricscope"
            )
        return cls(place)

    @property
    def path(self) -> Path:
        """The folder of a store on this machine."""
        if not isinstance(self._place, Folder):
            raise InputError(f"{self.location}: not a folder on this machine")
        return self._place.path

    def explain(self, error: Exception) -> FabricscopeError:
        """For another library's failure to read the store's files. The message holds no secret."""
        return self._place.explain("", error)

    def read(self, name: str, where: ds.Expression | None = None, columns: list[str] | None = None) -> pl.DataFrame:
        return self.tables[name].read(where, columns)

    def version(self, name: str) -> int | None:
        return self.tables[name].version()

    def time_range(self, name: str) -> tuple[int, int] | None:
        """The first and last event time in a table."""
        column = STORED[name].time
        return self.tables[name].bounds(column) if column else None

    def topology(self, at_ns: int | None = None) -> Topology:
        return Topology.build(self.read(LINKS.name), self.read(DEVICES.name), at_ns)

    def upsert(self, name: str, frame: pl.DataFrame, state: WriterState | None = None) -> None:
        """Merges rows into a small table by key, column by column."""
        table = STORED[name]

        def plan(read: Reader) -> Change | None:
            before = read(None)
            after = table.merge_duplicates(pl.concat([before, table.complete(frame)]))
            return None if after.equals(before) else Change(after, replaces_all=True)

        self.tables[name].commit(plan, state)

    def incidents(self, revision: int | None = None) -> list[Incident]:
        """Every incident as it now stands, or as it stood at that revision of the log."""
        newest = self.tables[INCIDENT_LOG.name].newest("id", "revision", ["revision", "document"], revision)
        return [Incident.model_validate_json(document) for document in newest["document"]]

    def save(self, name: str, state: BaseModel) -> None:
        """Replaces a small state document, atomically."""
        self._place.write(_state_file(name), state.model_dump_json().encode())

    def load(self, name: str, model: type[Model]) -> Model | None:
        file = _state_file(name)
        content = self._place.read(file)
        try:
            return None if content is None else model.model_validate_json(content)
        except ValidationError:
            raise InputError(f"{self.location}/{file}: damaged; delete it to start that state afresh") from None

    def load_all(self, prefix: str, model: type[Model]) -> list[Model]:
        files = [file for file in self._place.names("state") if file.startswith(prefix) and file.endswith(".json")]
        return [state for file in files if (state := self.load(unquote(file.removesuffix(".json")), model))]

    def save_status(self, status: ServiceStatus) -> None:
        self.save(_STATUS + status.worker_id, status)

    def forget_status(self, worker_id: str) -> None:
        """Makes the store a recording, of which nobody expects new data."""
        self._place.delete(_state_file(_STATUS + worker_id))

    def statuses(self) -> list[ServiceStatus]:
        """What each service that has written here last said of itself."""
        return self.load_all(_STATUS, ServiceStatus)


def _state_file(name: str) -> str:
    return f"state/{quote(name, safe='')}.json"
