"""One Delta table, with the changes that writers make to it."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import unquote

import polars as pl
from deltalake import DeltaTable, Schema
from deltalake.exceptions import CommitFailedError
from deltalake.transaction import AddAction

from fabricscope.ingest.store.backends.location import Location
from fabricscope.ingest.store.delta.checkpoints import Checkpoints
from fabricscope.ingest.store.delta.commits import Committer, FencedError, InDoubtError, WriterState
from fabricscope.ingest.store.delta.data_files import (
    ROW_GROUP_ROWS,
    read_parquet,
    write_parquet,
)
from fabricscope.ingest.store.delta.listing import Action, Listing, declared_columns
from fabricscope.ingest.store.delta.properties import PROTOCOL, initial_properties, upgraded
from fabricscope.ingest.store.delta.reading import ReadableFolder, among, field
from fabricscope.model.errors import FabricscopeError, UnavailableError
from fabricscope.model.schema import Table
from fabricscope.model.units import MINUTE, MS

if TYPE_CHECKING:  # it imports pandas, which takes longer than all else that a writer needs
    import pyarrow.dataset as ds

__all__ = ["ROW_GROUP_ROWS", "Change", "DeltaFolder", "FencedError", "Reader", "WriterState", "among", "field"]

# Changes that were planned on the same snapshot all set this entry, so that only the first of them is committed.
_PLANNED = {"planned": 0}

_NARROW_NS = 10 * MINUTE

Reader = Callable[["ds.Expression | None"], pl.DataFrame]


@dataclass(frozen=True)
class Change:
    """Adds `rows`. At most one of `replaces_all` and `supersedes` says what makes way for them."""

    rows: pl.DataFrame
    replaces_all: bool = False
    supersedes: pl.DataFrame | None = None
    """The keys of stored rows. Only their files are rewritten, so other writers' appends do not get in the way."""
    progress: Mapping[str, int] | None = None
    """Entries that depend on what the plan read."""

    @property
    def is_empty(self) -> bool:
        return not (self.rows.height or self.replaces_all or (self.supersedes is not None and self.supersedes.height))


class DeltaFolder(ReadableFolder):
    def __init__(self, location: Location, table: Table, checkpoints: Checkpoints) -> None:
        super().__init__(location, table)
        self._writing = Committer(location, table.name, self._log, checkpoints, self._definition)

    @cached_property
    def _delta_schema(self) -> Action:
        return json.loads(Schema.from_arrow(self.schema).to_json())

    def identity(self) -> str:
        """The table's id, which differs if it is ever made anew. Creates the table if there is none."""
        return str(self._writing.created().metadata["id"])

    def upgrade(self) -> None:
        """Gives a table from an older release the columns and properties that it lacks."""
        if (listing := self.listing()).version >= 0 and upgraded(listing, self._delta_schema):
            self._writing.run(self._upgrade, {})

    def claim(self, names: Iterable[str]) -> dict[str, int]:
        """Raises each named claim by one, which fences off whoever held it."""
        claims = dict.fromkeys(names, 0)

        def attempt(base: Listing) -> None:
            claims.update({name: base.state.get(name, 0) + 1 for name in claims})
            self._writing.commit(base, [], claims)

        self._writing.run(attempt, {})
        return claims

    def append(self, rows: pl.DataFrame, state: WriterState | None = None) -> None:
        """Columns of the table that `rows` lacks are unknown. Text may come as a `NAME`, which is quicker."""
        if rows.is_empty():
            return self.commit(lambda _: None, state)
        state = state or WriterState()
        with self.drafts() as added:

            def attempt(base: Listing) -> None:
                self._grow(base)
                if not added:
                    added.append(self.write_file(self._own(rows)))
                self._writing.commit(base, _swap([], added), {**state.claims, **state.progress})

            return self._writing.run(attempt, state.claims)

    def commit(self, plan: Callable[[Reader], Change | None], state: WriterState | None = None) -> None:
        """`plan` reads a snapshot, and runs again if another planned change is committed first.

        The exception is a change that supersedes rows under a claim: nobody else writes its series.
        """
        state = state or WriterState()
        stated = {**state.claims, **state.progress}

        def attempt(base: Listing) -> None:
            change = plan(lambda where: self._read(base.matching(where), where))
            if change and not change.is_empty:
                owned = state.claims and change.supersedes is not None
                self._apply(base, change, {**stated, **(change.progress or {}), **({} if owned else _PLANNED)})
            elif state.progress:
                self._writing.commit(base, [], stated)

        self._writing.run(attempt, state.claims)

    def swap(
        self,
        gone: Sequence[tuple[str, int]],
        added: Sequence[AddAction],
        state: Mapping[str, int] | None,
        unless: Callable[[pl.DataFrame], bool],
    ) -> None:
        """Replaces files, given by path and size, in one commit that raises `state` to at least these values.

        Raises `CommitFailedError` if another writer took one of them, or if `unless` holds for the newest files.
        Without `state` the rows are taken to be the same, only in other files.
        """
        stale = False

        def attempt(base: Listing) -> None:
            nonlocal stale
            stale = base.files["path"].is_in([path for path, _ in gone]).sum() < len(gone) or unless(base.files)
            if not stale:
                raised = {name: max(value, base.state.get(name, value)) for name, value in (state or {}).items()}
                self._writing.commit(base, _swap(gone, added, state is not None), raised)

        self._writing.run(attempt, {})
        if stale:
            raise CommitFailedError("another writer has changed these files")

    def maintain(self, action: Callable[[DeltaTable], object]) -> None:
        """Runs a clean-up by `deltalake`, if there is a table. Writes carry on meanwhile."""
        if (listing := self.listing()).version >= 0:
            self._writing.check_features(listing)
            with self.explained():
                action(DeltaTable(self.uri, storage_options=self.location.delta_options))

    def write_file(self, rows: pl.DataFrame, name: str | None = None, settled: bool = False) -> AddAction:
        """A data file, which is part of the table only once a commit adds it. `rows` may not be empty."""
        name = name or f"part-{uuid.uuid4().hex}.parquet"
        try:
            with self.explained(), self.filesystem().open_output_stream(name) as sink:
                statistics, size = write_parquet(self.table, rows, sink, settled), sink.tell()
            self.location.sync(self.table.name, [name])
        except BaseException:
            self._discard([name])
            raise
        return AddAction(name, size, {}, time.time_ns() // MS, True, statistics)

    def _own(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows[[name for name in self.table.schema if name in rows.columns]]

    def _apply(self, base: Listing, change: Change, state: Mapping[str, int]) -> None:
        self._grow(base)
        with self.drafts() as added:
            gone = base.files.select("path", "size_bytes").rows() if change.replaces_all else []
            for path, size, rest in self._without(base, change.supersedes):
                gone.append((path, size))
                added += map(self.write_file, rest)
            added += [self.write_file(self._own(change.rows))] if change.rows.height else []
            return self._writing.commit(base, _swap(gone, added), state)

    def _without(self, base: Listing, keys: pl.DataFrame | None) -> Iterator[tuple[str, int, list[pl.DataFrame]]]:
        """The path and size of each file that has one of these keys, and its other rows."""
        if keys is None or keys.is_empty():
            return
        order = self.table.order or self.table.time
        order = order if order in keys.columns and not keys[order].has_nulls() else None
        low, high = keys.select(low=pl.min(order), high=pl.max(order)).row(0) if order else (None, None)
        # A settled file knows the range of its devices, so most are passed over unread.
        is_samples, device = self.table.shape == "samples", self.table.partition_key
        ours = among(keys[device]) if is_samples and device in keys.columns else None
        for file in base.near(low, high, order).iter_slices(1):
            if self._read(file, ours, keys.columns).join(keys, keys.columns, "semi", nulls_equal=True).height:
                path, size = file.select("path", "size_bytes").row(0)
                with self.filesystem().open_input_file(unquote(path)) as source:
                    rows = read_parquet(source, base.schema)
                rest = rows.join(keys, keys.columns, "anti", nulls_equal=True, maintain_order="left")
                yield path, size, _by_halves(rest) if is_samples else [rest] * bool(rest.height)

    def _upgrade(self, base: Listing) -> None:
        if metadata := upgraded(base, self._delta_schema):
            self._writing.commit(base, [{"metaData": metadata}], {})

    def _grow(self, base: Listing) -> None:
        """Before rows are added. Further columns make a new snapshot to start from."""
        if self.table.schema.keys() - declared_columns(base.metadata["schemaString"]).keys():
            self._upgrade(base)
            raise CommitFailedError("the table has new columns")

    def _definition(self) -> list[Action]:
        metadata = {
            "id": str(uuid.uuid4()),
            "name": self.table.name,
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps(self._delta_schema),
            "partitionColumns": [],
            "createdTime": time.time_ns() // MS,
            "configuration": initial_properties(self.table),
        }
        return [{"protocol": PROTOCOL}, {"metaData": metadata}]

    @contextmanager
    def drafts(self) -> Iterator[list[AddAction]]:
        """Deletes the files of a commit that certainly failed, which gives a full disk its space back."""
        added: list[AddAction] = []
        try:
            yield added
        except (FabricscopeError, CommitFailedError) as error:
            if not isinstance(error, InDoubtError):
                self._discard([action.path for action in added])
            raise

    def _discard(self, names: list[str]) -> None:
        with suppress(UnavailableError):
            for name in names:
                self.location.delete(f"{self.table.name}/{name}")


def _by_halves(samples: pl.DataFrame) -> list[pl.DataFrame]:
    """Changes that work their way through a settled hour would otherwise each rewrite all of it."""
    time = pl.col("ts_ns")
    is_wide = (pl.len() > ROW_GROUP_ROWS) & (time.max() - time.min() > _NARROW_NS)
    return samples.with_columns(half=is_wide & (time > time.mean())).partition_by("half", include_key=False)


def _swap(gone: Sequence[tuple[str, int]], added: Sequence[AddAction], new_rows: bool = True) -> list[Action]:
    """The log's actions for removing files, given by path and size, and adding others."""
    common: Action = {"partitionValues": {}, "dataChange": new_rows}
    removal = common | {"deletionTimestamp": time.time_ns() // MS, "extendedFileMetadata": True}
    new = ({"path": f.path, "size": f.size, "modificationTime": f.modification_time, "stats": f.stats} for f in added)
    return [
        *({"remove": {"path": path, "size": size, **removal}} for path, size in gone),
        *({"add": file | common} for file in new),
    ]
