"""Appends to the incident log, together with how far the data has been diagnosed."""

import time
from typing import NamedTuple

import polars as pl

from fabricmodel.derived_tables import INCIDENT_LOG
from fabricmodel.incident import Incident
from ingest.store.delta import Change, Marks, Reader
from ingest.store.store import Store

_DIAGNOSED = "diagnosed_ns"


class Entry(NamedTuple):
    revision: int
    recorded_ns: int
    incident: Incident


def diagnosed_through(store: Store) -> int | None:
    """The event time up to which every change to an incident is in the log."""
    return store.tables[INCIDENT_LOG.name].mark(_DIAGNOSED)


def record_incidents(
    store: Store, incidents: list[Incident], diagnosed_ns: int, marks: Marks | None = None
) -> list[Entry]:
    log, entries = store.tables[INCIDENT_LOG.name], list[Entry]()

    # Every commit carries the same mark, so two writers that chose the same revisions conflict and one starts again.
    def plan(_: Reader) -> Change | None:
        if not incidents:
            return None
        first = (log.bounds("revision") or (0, 0))[1] + 1
        entries[:] = (Entry(revision, time.time_ns(), one) for revision, one in enumerate(incidents, first))
        return Change(pl.DataFrame([_row(*entry) for entry in entries], schema=INCIDENT_LOG.schema))

    marks = marks or Marks()
    log.commit(plan, Marks(marks.claims, {**marks.progress, _DIAGNOSED: max(diagnosed_ns, 0)}))
    return entries


def _row(revision: int, recorded_ns: int, incident: Incident) -> dict[str, object]:
    return incident.model_dump(include=set(INCIDENT_LOG.schema) - {"victims"}) | {
        "revision": revision,
        "recorded_ns": recorded_ns,
        "root_device": incident.root.device,
        "root_port": incident.root.port,
        "root_ranks": list(incident.root.ranks),
        "victims": len(incident.victims),
        "gpu_hours_lost": incident.gpu_hours_lost,
        "document": incident.model_dump_json(),
    }
