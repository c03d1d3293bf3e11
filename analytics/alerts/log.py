"""The incident log as alerts need it, and which parts of it were written while the service was catching up."""

import threading
from collections.abc import Collection
from typing import NamedTuple

import pyarrow.dataset as ds
from pydantic import BaseModel

from fabricmodel.derived_tables import INCIDENT_LOG
from fabricmodel.incident import Incident
from ingest.store import Store

_PAGE = 500
_STATE = "alerts-catching-up"
_SPANS_KEPT = 1000


class Entry(NamedTuple):
    revision: int
    recorded_ns: int
    incident: Incident


class _Spans(BaseModel):
    closed: list[tuple[int, int]] = []
    """Revisions after the first and up to the second."""
    open_after: int | None = None


class IncidentLog:
    """Threads may share it."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._head: tuple[int | None, int] = (None, 0)
        self._spans = store.load(_STATE, _Spans) or _Spans()

    def head(self) -> int:
        """The newest revision, or 0."""
        with self._lock:
            if (version := self._store.version(INCIDENT_LOG.name)) != self._head[0]:
                newer = self._store.read(INCIDENT_LOG.name, ds.field("revision") > self._head[1], ["revision"])
                self._head = version, max(newer["revision"], default=self._head[1])
            return self._head[1]

    def page(self, after: int, head: int) -> tuple[list[Entry], int]:
        """The next entries, and the revision that they reach."""
        through = min(head, after + _PAGE)
        return self._read((ds.field("revision") > after) & (ds.field("revision") <= through)), through

    def at(self, revisions: Collection[int]) -> list[Entry]:
        return self._read(ds.field("revision").isin(list(revisions))) if revisions else []

    def open_at(self, head: int) -> dict[str, int]:
        """The latest revision of each incident that was open then."""
        rows = self._store.read(INCIDENT_LOG.name, ds.field("revision") <= head, ["revision", "id", "state"])
        return dict(
            rows.sort("revision").unique("id", keep="last").filter(state="open").select("id", "revision").rows()
        )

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

    def _read(self, where: ds.Expression) -> list[Entry]:
        with self._lock:
            rows = self._store.read(INCIDENT_LOG.name, where, ["revision", "recorded_ns", "document"]).sort("revision")
        return [Entry(revision, at, Incident.model_validate_json(text)) for revision, at, text in rows.iter_rows()]
