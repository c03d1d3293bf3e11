"""The incident log as alerts need it, and which parts of it were written while the service was catching up."""

import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import polars as pl
from pydantic import BaseModel

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import field
from fabricscope.ingest.store.incident_log import Entry, entries_of, last_revision
from fabricscope.model.derived_tables import INCIDENT_LOG

if TYPE_CHECKING:
    import pyarrow.dataset as ds

_PAGE = 500
_STATE = "alerts-catching-up"
_SPANS_KEPT = 1000


class _Spans(BaseModel):
    closed: list[tuple[int, int]] = []
    """Revisions after the first and up to the second."""
    open_after: int | None = None


class IncidentLog:
    """Threads may share it."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._recent: dict[int, Entry] = {}
        self._spans = store.load(_STATE, _Spans) or _Spans()

    def note(self, entries: Sequence[Entry]) -> None:
        """They have just been recorded, so an alert need not wait for them to be read back."""
        self._recent = dict([*self._recent.items(), *((entry.revision, entry) for entry in entries)][-_PAGE:])

    def head(self) -> int:
        """The newest revision, or 0."""
        return last_revision(self._store)

    def page(self, after: int, head: int) -> tuple[list[Entry], int]:
        """The next entries, and the revision that they reach."""
        through, recent = min(head, after + _PAGE), self._recent
        if all(revision in recent for revision in range(after + 1, through + 1)):
            return [recent[revision] for revision in range(after + 1, through + 1)], through
        return self._read((field("revision") > after) & (field("revision") <= through)), through

    def at(self, revisions: Collection[int]) -> list[Entry]:
        return self._read(field("revision").isin(list(revisions))) if revisions else []

    def open_at(self, head: int) -> dict[str, int]:
        """The latest revision of each incident that a service had open then."""
        rows = self._store.read(INCIDENT_LOG.name, field("revision") <= head, ["revision", "id", "state", "analysis"])
        latest = rows.sort("revision").unique("id", keep="last")
        return dict(latest.filter(pl.col("analysis").is_null(), state="open").select("id", "revision").rows())

    @property
    def catching_up(self) -> bool:
        return self._spans.open_after is not None

    def set_catching_up(self, catching_up: bool) -> None:
        """Kept in the store, since a receiver that is down may read these revisions only after a restart."""
        if catching_up == self.catching_up:
            return
        head, closed, after = self.head(), self._spans.closed, self._spans.open_after
        if after is not None and head > after:
            closed = [*closed, (after, head)][-_SPANS_KEPT:]
        self._spans = _Spans(closed=closed, open_after=head if catching_up else None)
        self._store.save(_STATE, self._spans)

    def is_history(self, revision: int) -> bool:
        spans = self._spans
        if spans.open_after is not None and revision > spans.open_after:
            return True
        return any(after < revision <= through for after, through in spans.closed)

    def _read(self, where: "ds.Expression") -> list[Entry]:
        with self._lock:
            rows = self._store.read(INCIDENT_LOG.name, where, ["revision", "recorded_ns", "document", "analysis"])
        return entries_of(rows)
