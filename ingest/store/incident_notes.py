"""What people and programs have said of incidents, and which incidents that keeps closed."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

import polars as pl
from pydantic import BaseModel, ConfigDict

from fabricscope.ingest.store.store import Store
from fabricscope.model.derived_tables import INCIDENT_NOTES
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.incident import Incident, Kind, Severity
from fabricscope.model.units import MINUTE

Action = Literal["ack", "note", "close", "false_alarm"]
CLOSINGS = ("close", "false_alarm")
LONGEST_AUTHOR, LONGEST_TEXT = 200, 10_000
_LONGEST_GRACE_NS = 2 * MINUTE


class Note(BaseModel):
    """A row of `incident_notes`."""

    model_config = ConfigDict(frozen=True)

    incident: str
    ts_ns: int
    author: str
    action: Action
    text: str = ""
    severity: Severity
    kind: Kind
    seen_ns: int

    def keeps_closed(self, incident: Incident) -> bool:
        """A sample tells of the time before it, so a fault must show again for as long as it took to confirm."""
        grace_ns = min(max(incident.detected_ns - incident.start_ns, 0), _LONGEST_GRACE_NS)
        is_back = any(episode.start_ns > self.seen_ns for episode in incident.episodes)
        return self.action in CLOSINGS and not is_back and incident.last_seen_ns <= self.seen_ns + grace_ns


def add_note(store: Store, incident: Incident, author: str, action: Action, text: str = "", seen_ns: int = 0) -> Note:
    """`seen_ns` is the event time up to which the author can have known of the fault, if later than it was seen."""
    author, text = author.strip(), text.strip()
    if not 0 < len(author) <= LONGEST_AUTHOR:
        raise InputError(f"say who you are, in at most {LONGEST_AUTHOR} characters")
    if len(text) > LONGEST_TEXT:
        raise InputError(f"a note holds at most {LONGEST_TEXT:,} characters, and this has {len(text):,}")
    if action == "note" and not text:
        raise InputError("a note needs some text")
    if any("\ud800" <= char <= "\udfff" for char in author + text):
        raise InputError("a note and its author must be UTF-8 text")
    note = Note(
        incident=incident.id,
        ts_ns=time.time_ns(),
        author=author,
        action=action,
        text=text,
        severity=incident.severity,
        kind=incident.kind,
        seen_ns=max(seen_ns, incident.last_seen_ns),
    )
    _write(store, [note])
    return note


def copy_notes(store: Store, successors: Mapping[str, str]) -> None:
    """To the ids that incidents have in a later analysis. Repeating it adds nothing."""
    notes = Notes(store).all() if successors else {}
    _write(
        store,
        [one.model_copy(update={"incident": new}) for old, new in successors.items() for one in notes.get(old, ())],
    )


def _write(store: Store, notes: list[Note]) -> None:
    if notes:
        store.upsert(INCIDENT_NOTES.name, pl.DataFrame([one.model_dump() for one in notes], INCIDENT_NOTES.schema))


class Notes:
    """The notes of a store. Keep one: it reads again only after a change. Threads may share it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: tuple[int | None, dict[str, list[Note]]] = None, {}

    def all(self) -> Mapping[str, Sequence[Note]]:
        """By incident, oldest first."""
        if (version := self._store.version(INCIDENT_NOTES.name)) != self._known[0]:
            found: dict[str, list[Note]] = {}
            for row in self._store.read(INCIDENT_NOTES.name).sort("ts_ns").iter_rows(named=True):
                found.setdefault(row["incident"], []).append(Note(**row))
            self._known = version, found
        return self._known[1]

    def last_known(self) -> Mapping[str, Sequence[Note]]:
        """For diagnosis and alerting, which a table that cannot be read must not stop."""
        with suppress(UnavailableError):
            self.all()
        return self._known[1]

    def applied(self, incidents: list[Incident]) -> list[Incident]:
        """Those that someone has closed are resolved, unless their fault has shown since."""
        notes = self.last_known() if incidents else {}
        return [
            one.ended() if any(note.keeps_closed(one) for note in notes.get(one.id, ())) else one for one in incidents
        ]
