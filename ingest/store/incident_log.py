"""Writes the incident log. A service appends to it; `analyze` also withdraws what more data has disproved."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import polars as pl

from fabricscope.ingest.store.delta.table import Change, Reader, WriterState, field
from fabricscope.ingest.store.incident_notes import Notes
from fabricscope.ingest.store.store import Store
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.incident import Incident

CORRELATOR = "correlator"
"""The claim of the service that diagnoses."""
_DIAGNOSED, _REVISION = "diagnosed_ns", "revision"
_CUT_OFF = "It was still open when the recording that showed it ended, so its real end is not known."


class Entry(NamedTuple):
    revision: int
    recorded_ns: int
    incident: Incident
    analysis: str | None = None
    """The run of `analyze` that wrote it. Such an incident is history: nobody is alerted, and no service follows it."""


def diagnosed_through(store: Store) -> int | None:
    """The event time up to which every change that a service has made to an incident is in the log."""
    return store.tables[INCIDENT_LOG.name].committed(_DIAGNOSED)


def is_served(store: Store) -> bool:
    """Whether a service has ever run on it."""
    return store.tables[INCIDENT_LOG.name].committed(CORRELATOR) is not None or bool(store.statuses())


def last_revision(store: Store) -> int:
    """The highest that has been given, or 0. It may since have been withdrawn."""
    listing = store.tables[INCIDENT_LOG.name].listing()
    return max((listing.bounds("revision") or (0, 0))[1], listing.state.get(_REVISION, 0))


def entries_of(rows: pl.DataFrame) -> list[Entry]:
    """Oldest first."""
    found = rows.sort("revision").select("revision", "recorded_ns", "document", "analysis").iter_rows()
    return [Entry(revision, at, Incident.model_validate_json(text), analysis) for revision, at, text, analysis in found]


def standing(store: Store) -> list[Entry]:
    """Each incident's latest entry."""
    log = store.tables[INCIDENT_LOG.name]
    return entries_of(log.newest("id", "revision", ["revision", "recorded_ns", "document", "analysis"]))


def record_incidents(
    store: Store, incidents: list[Incident], diagnosed_ns: int, state: WriterState | None = None
) -> list[Entry]:
    entries = list[Entry]()

    # Every commit carries the same entry, so two writers that chose the same revisions conflict and one starts again.
    def plan(_: Reader) -> Change | None:
        entries[:] = _numbered(store, ((one, None) for one in incidents))
        return Change(_rows(entries)) if entries else None

    state = state or WriterState()
    progress = {**state.progress, _DIAGNOSED: max(diagnosed_ns, 0)}
    store.tables[INCIDENT_LOG.name].commit(plan, WriterState(state.claims, progress))
    return entries


def revise_incidents(
    store: Store, analysis: str, revise: Callable[[list[Entry]], tuple[list[Incident], set[str]]]
) -> None:
    """In one commit. From what stands, `revise` gives the incidents to record and the ids of those to withdraw."""

    def plan(_: Reader) -> Change:
        known = standing(store)
        found, withdrawn = revise(known)
        before = {entry.incident.id: entry.incident for entry in known}
        entries = _numbered(
            store, ((one, analysis) for one in Notes(store).applied(found) if before.get(one.id) != one)
        )
        ids = pl.DataFrame({"id": sorted(withdrawn)}, {"id": pl.String})
        # Receivers keep their places by revision, so the entry sees to it that a withdrawn one is never given again.
        return Change(_rows(entries), supersedes=ids, progress={_REVISION: last_revision(store)})

    store.tables[INCIDENT_LOG.name].commit(plan)


def cut_off(incident: Incident) -> Incident:
    """As resolved when it was last seen, for an incident that nothing will follow any further."""
    if incident.state == "resolved":
        return incident
    return incident.ended().model_copy(update={"missing": (*incident.missing, _CUT_OFF)})


def cut_off_analysed(store: Store) -> None:
    """In a service's store, open means now. So what `analyze` left open there ends."""

    def plan(_: Reader) -> Change:
        left = [one for one in standing(store) if one.analysis and one.incident.state == "open"]
        return Change(_rows(_numbered(store, ((cut_off(one.incident), one.analysis) for one in left))))

    store.tables[INCIDENT_LOG.name].commit(plan)


def record_closed(store: Store, incident_id: str) -> None:
    """Resolves an incident that a note has just closed."""

    def plan(read: Reader) -> Change | None:
        for entry in entries_of(read(field("id") == incident_id).sort("revision").tail(1)):
            if (closed := Notes(store).applied([entry.incident])[0]) != entry.incident:
                return Change(_rows(_numbered(store, [(closed, entry.analysis)])))
        return None

    store.tables[INCIDENT_LOG.name].commit(plan)


def _numbered(store: Store, incidents: Iterable[tuple[Incident, str | None]]) -> list[Entry]:
    return [Entry(number, time.time_ns(), *one) for number, one in enumerate(incidents, last_revision(store) + 1)]


def _rows(entries: list[Entry]) -> pl.DataFrame:
    return pl.DataFrame([_row(*entry) for entry in entries], schema=INCIDENT_LOG.schema)


def _row(revision: int, recorded_ns: int, incident: Incident, analysis: str | None) -> dict[str, object]:
    return incident.model_dump(include=set(INCIDENT_LOG.schema) - {"victims"}) | {
        "revision": revision,
        "recorded_ns": recorded_ns,
        "root_device": incident.root.device,
        "root_port": incident.root.port,
        "root_ranks": list(incident.root.ranks),
        "victims": len(incident.victims),
        "gpu_hours_lost": incident.gpu_hours_lost,
        "document": incident.model_dump_json(),
        "analysis": analysis,
    }
