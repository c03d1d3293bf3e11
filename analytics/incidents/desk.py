"""Working the incidents of a store: finding them, and saying what has been done."""

import getpass
import os
from collections.abc import Sequence
from typing import get_args

from fabricscope.analytics.detectors.registry import KINDS
from fabricscope.analytics.incidents.handling import HandledIncident, Status
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_log import diagnosed_through, record_closed, standing
from fabricscope.ingest.store.incident_notes import CLOSINGS, Action, Notes, add_note
from fabricscope.model.errors import InputError
from fabricscope.model.incident import SEVERITY_RANK, Incident, by_harm

STATES = ("open", *get_args(Status))
_SHORTEST_PREFIX = 4


def incidents(store: str | os.PathLike[str] | Store) -> "Incidents":
    """Opens a store to work its incidents. It may be in use by a running service."""
    return Incidents(store if isinstance(store, Store) else Store.open(store))


def author(by: str | None) -> str:
    """The name given, or else the login name."""
    try:
        return getpass.getuser() if by is None else by
    except (KeyError, OSError):
        raise InputError("this user has no login name: say who you are with --by") from None


class Incidents:
    """An id may be cut short, to four characters or more. `by` is the login name unless given."""

    def __init__(self, store: Store) -> None:
        self._store, self._notes = store, Notes(store)

    def list(
        self,
        *,
        state: str | None = None,
        severity: str | None = None,
        kind: str | None = None,
        job: str | None = None,
        device: str | None = None,
        since_ns: int | None = None,
        revision: int | None = None,
    ) -> Sequence[HandledIncident]:
        """Open ones first, and then the most harmful. `state` may also be a `status`; `severity` is the lowest."""
        for name, value, known in (
            ("state", state, STATES),
            ("severity", severity, SEVERITY_RANK),
            ("kind", kind, KINDS),
        ):
            if value is not None and value not in known:
                raise InputError(f"the {name} is one of {', '.join(known)}, not {value!r}")
        least = next((rank for name, rank in SEVERITY_RANK.items() if name == severity), 0)
        on_device = self._names_of(device) if device else set()
        found = self.handled(sorted(by_harm(self._store.incidents(revision)), key=lambda one: one.state != "open"))
        return [
            one
            for one in found
            if state in (None, one.state, one.status)
            and kind in (None, one.kind)
            and SEVERITY_RANK[one.severity] >= least
            and job in (None, one.root.job, *(hit.job for hit in one.jobs))
            and (device is None or _touches(one, on_device))
            and (since_ns is None or one.end_ns is None or one.end_ns >= since_ns)
        ]

    def handled(self, found: Sequence[Incident]) -> Sequence[HandledIncident]:
        """These incidents with their notes."""
        notes = self._notes.all()
        return [HandledIncident.of(one, notes.get(one.id, ())) for one in found]

    def show(self, incident_id: str) -> HandledIncident:
        return self.handled([self._find(incident_id)[0]])[0]

    def ack(self, incident_id: str, text: str = "", *, by: str | None = None) -> HandledIncident:
        """It alerts again only if it worsens."""
        return self._add(incident_id, "ack", text, by)

    def note(self, incident_id: str, text: str, *, by: str | None = None) -> HandledIncident:
        return self._add(incident_id, "note", text, by)

    def close(
        self, incident_id: str, text: str = "", *, by: str | None = None, false_alarm: bool = False
    ) -> HandledIncident:
        """Resolves it now. If the fault goes on showing, it reopens."""
        return self._add(incident_id, "false_alarm" if false_alarm else "close", text, by)

    def _add(self, incident_id: str, action: Action, text: str, by: str | None) -> HandledIncident:
        incident, is_followed = self._find(incident_id)
        # A service publishes an incident only every few seconds, and has seen more than it has said.
        seen_ns = diagnosed_through(self._store) if is_followed and incident.state == "open" else None
        add_note(self._store, incident, author(by), action, text, seen_ns or 0)
        if action in CLOSINGS:
            record_closed(self._store, incident.id)
        return self.show(incident.id)

    def _find(self, wanted: str) -> tuple[Incident, bool]:
        """The incident, and whether it is a service's."""
        entries = standing(self._store)
        found = [one for one in entries if one.incident.id == wanted]
        if not found and len(wanted) >= _SHORTEST_PREFIX:
            found = [one for one in entries if one.incident.id.startswith(wanted)]
        if len(found) > 1:
            raise InputError(f"{wanted!r} begins the ids of {len(found):,} incidents: give more of it")
        if not found:
            raise InputError(
                f"{self._store.location} has no incident {wanted!r}; `fabricscope incidents list` shows them"
            )
        return found[0].incident, found[0].analysis is None

    def _names_of(self, device: str) -> set[str]:
        """A server stands for its NICs too."""
        devices = self._store.topology().devices
        return {device, *devices.filter(node=device)["device"]}


def _touches(incident: Incident, devices: set[str]) -> bool:
    named = (
        incident.root.device,
        *(one.device for one in incident.victims),
        *(one.device for one in incident.evidence),
    )
    return not devices.isdisjoint(named)
