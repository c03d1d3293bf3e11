"""A store's layout, its format version, and the reads and small writes that every part shares."""

import json
import os
import re
import tempfile
from pathlib import Path
from urllib.parse import quote, unquote

import polars as pl
import pyarrow.dataset as ds
from pydantic import BaseModel, ValidationError

from fabricmodel.derived_tables import INCIDENT_LOG, STORED
from fabricmodel.errors import InputError
from fabricmodel.incident import Incident
from fabricmodel.settings import Model
from fabricmodel.status import ServiceStatus
from fabricmodel.tables import DEVICES, LINKS
from fabricmodel.topology import Topology
from ingest.store.delta import Change, DeltaFolder, Marks, Reader

FORMAT_VERSION = 1
MANIFEST = "store.json"
_STATUS = "status-"
_NOT_FOR_DELTA = re.compile(r"[][^|\\]|%[0-9A-Fa-f]{2}")


class Store:
    """Any number of processes may read while others write. A table appears with its first rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.location = str(path)
        """Names the store in messages, and opens it again."""
        self.tables = {name: DeltaFolder(path / name, table) for name, table in STORED.items()}

    @classmethod
    def open(cls, path: str | Path) -> "Store":
        folder = _folder(path)
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{path}: no store here. `fabricscope analyze PATH --store DIR` or `run` makes one")
        try:
            version = int(json.loads((folder / MANIFEST).read_bytes())["format_version"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{folder / MANIFEST}: damaged, as it gives no format_version") from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path}: the store has format {version} and this release reads up to {FORMAT_VERSION}: "
                "upgrade fabricscope"
            )
        return cls(folder)

    @classmethod
    def create(cls, path: str | Path) -> "Store":
        """Opens the store at `path`, making it first if there is none."""
        folder = _folder(path)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{path}: a store is a folder, and this is a file")
        if folder.exists() and not os.access(folder, os.W_OK):
            raise InputError(f"{path}: the folder is not writable")
        if not (folder / MANIFEST).exists():
            if capture := next((file for name in STORED for file in folder.glob(f"{name}.*")), None):
                raise InputError(f"{path}: holds a capture ({capture.name}); a store needs a folder of its own")
            _write_atomically(folder / MANIFEST, json.dumps({"format_version": FORMAT_VERSION}))
        return cls.open(folder)

    def dataset(self, name: str) -> ds.Dataset:
        return self.tables[name].dataset()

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

    def upsert(self, name: str, frame: pl.DataFrame, marks: Marks | None = None) -> None:
        """Merges rows into a small table by key, column by column."""
        table = STORED[name]

        def plan(read: Reader) -> Change | None:
            before = read(None)
            after = table.merge_duplicates(pl.concat([before, table.complete(frame)]))
            return None if after.equals(before) else Change(after, replaces="true")

        self.tables[name].commit(plan, marks)

    def incident_log(self, after: int = 0) -> list[tuple[int, Incident]]:
        """The changes after that revision, oldest first."""
        rows = self.read(INCIDENT_LOG.name, ds.field("revision") > after, ["revision", "document"]).sort("revision")
        return [(revision, Incident.model_validate_json(document)) for revision, document in rows.iter_rows()]

    def incidents(self) -> list[Incident]:
        """Every incident as it now stands."""
        log = self.read(INCIDENT_LOG.name, columns=["revision", "id", "document"]).sort("revision")
        newest = log.unique("id", keep="last", maintain_order=True)
        return [Incident.model_validate_json(document) for document in newest["document"]]

    def save(self, name: str, state: BaseModel) -> None:
        """Replaces a small state document, atomically."""
        _write_atomically(self._state_file(name), state.model_dump_json())

    def load(self, name: str, model: type[Model]) -> Model | None:
        file = self._state_file(name)
        try:
            return model.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise InputError(f"{file}: damaged; delete it to start that state afresh") from None

    def save_status(self, status: ServiceStatus) -> None:
        self.save(_STATUS + status.worker_id, status)

    def forget_status(self, worker_id: str) -> None:
        """Makes the store a recording, of which nobody expects new data."""
        self._state_file(_STATUS + worker_id).unlink(missing_ok=True)

    def statuses(self) -> list[ServiceStatus]:
        """What each service that has written here last said of itself."""
        names = [unquote(file.stem) for file in sorted((self.path / "state").glob(f"{_STATUS}*.json"))]
        return [status for name in names if (status := self.load(name, ServiceStatus))]

    def _state_file(self, name: str) -> Path:
        return self.path / "state" / f"{quote(name, safe='')}.json"


def _folder(path: str | Path) -> Path:
    if "://" in str(path):
        raise InputError(f"{path}: a store must be a folder on this machine")
    folder = Path(path).expanduser().resolve()
    if unusable := _NOT_FOR_DELTA.search(str(folder)):
        raise InputError(f"{folder}: Delta Lake cannot use a path with {unusable[0]!r} in it; choose another folder")
    return folder


def _write_atomically(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=file.parent, prefix=".", suffix=".tmp")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(descriptor)
        draft.chmod(0o644)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
