"""What one receiver is owed. It follows the incident log, and keeps its place and its debts in the store."""

import time
from collections.abc import Sequence

from pydantic import BaseModel

from fabricscope.analytics.alerts.log import IncidentLog
from fabricscope.analytics.alerts.notice import ENDINGS, DeliveryError, Event, Notice, Receiver, Stage, place_labels
from fabricscope.analytics.alerts.settings import AlertSettings
from fabricscope.analytics.alerts.silences import Silence, Silences
from fabricscope.analytics.detectors.registry import precedence
from fabricscope.analytics.incidents.handling import acknowledgement
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_log import Entry
from fabricscope.ingest.store.incident_notes import Note, Notes
from fabricscope.model.incident import SEVERITY_RANK, Incident
from fabricscope.model.units import SECOND

# A service that never catches up must still page, so an incident is held back for no longer than this.
HOLD_S = 120.0


class _Track(BaseModel):
    """An incident that is open, or whose end has yet to be delivered."""

    revision: int
    held: bool = False
    """Last changed while catching up, so it may turn out to be over."""
    stages: list[Stage] = []
    """Empty until it calls for an alert."""
    stages_told: int = 0
    diagnosis_told: str = ""
    acknowledgement_told: bool = False
    stall_told: bool = False


class _State(BaseModel):
    revision: int
    tracks: dict[str, _Track] = {}


class Outbox:
    """Delivers at least once: after a crash, the last notices may be sent again."""

    def __init__(
        self, name: str, receiver: Receiver, settings: AlertSettings, store: Store, log: IncidentLog, silences: Silences
    ) -> None:
        self._receiver, self._store, self._log, self._silences = receiver, store, log, silences
        self._key, self._labels = f"alerts-receiver-{name}", settings.labels
        self._notebook, own = Notes(store), settings.receivers[name]
        self._least = SEVERITY_RANK[own.min_severity]
        self._beats = own.type == "alertmanager" if own.heartbeat is None else own.heartbeat
        self._tells_stalls = own.type == "slack"
        self._interval_s = settings.repeat_interval / SECOND
        head = log.head()
        state = store.load(self._key, _State)
        self._dirty = state is None
        if state is None or state.revision > head:
            # A new receiver hears of what is open, and of no history.
            tracks = {key: _Track(revision=at, held=log.catching_up) for key, at in log.open_at(head).items()}
            state = _State(revision=head, tracks=tracks)
        entries = log.at([track.revision for track in state.tracks.values()])
        self._incidents = {entry.incident.id: entry.incident for entry in entries}
        state.tracks = {key: track for key, track in state.tracks.items() if key in self._incidents}
        self._state = state
        self._held_since: dict[str, float] = {}
        self._next_update: dict[str, float] = {}
        self._next_try: dict[str, float] = {}
        self._next_repeat = 0.0
        self.backlog = self.delivered = 0
        self._save()

    def step(self, alive: bool) -> None:
        """Delivers what is owed, and raises at the first failure."""
        # Asked before the log is read, so that nothing is released whose end was written just before catching up ended.
        catching_up = self._log.catching_up
        silences, head = self._silences.last_known(), self._log.head()
        self._notes = self._notebook.last_known()
        while self._state.revision < head:
            entries, through = self._log.page(self._state.revision, head)
            for entry in (one for one in entries if one.analysis is None):
                self._observe(entry, silences)
            self._state.revision, self._dirty = through, True
        owed = [notice for key in list(self._state.tracks) if (notice := self._owed(key, catching_up, silences))]
        self.backlog = len(owed)
        # Labels are stored before they are sent, or a crash could leave an alert that nothing ever resolves.
        self._save()
        try:
            refusal = self._deliver(sorted(owed, key=_urgency))
        finally:
            self._save()
        if time.monotonic() >= self._next_repeat:
            self._repeat(alive, {notice.incident.id for notice in owed})
            self._next_repeat = time.monotonic() + self._interval_s
        if refusal:
            raise refusal

    def close(self) -> None:
        """There is nothing to release."""

    def _observe(self, entry: Entry, silences: Sequence[Silence]) -> None:
        incident, history = entry.incident, self._log.is_history(entry.revision)
        track = self._state.tracks.setdefault(incident.id, _Track(revision=entry.revision))
        track.revision, track.held = entry.revision, history
        self._incidents[incident.id] = incident
        handled = self._acknowledgement(incident) or self._closing(incident)
        if not (history or handled or self._silences.covering(incident, entry.recorded_ns, silences)):
            self._escalate(track, incident, entry.recorded_ns)
        if incident.state == "resolved" and not track.stages:
            self._forget(incident.id)

    def _escalate(self, track: _Track, incident: Incident, at_ns: int) -> None:
        """A higher severity or a graver kind is a further alert, so that it is heard and routed anew."""
        if track.acknowledgement_told and incident.state == "open":  # it has worsened, and alerts afresh
            track.stages, track.stages_told, track.acknowledgement_told = [], 0, False
        last, rank = track.stages[-1] if track.stages else None, SEVERITY_RANK[incident.severity]
        needed = SEVERITY_RANK[last.severity] if last else self._least
        graver = last is None or precedence(incident.kind) < precedence(last.labels["kind"])
        if rank > needed or (rank == needed and graver):
            own = {
                "incident": incident.id,
                "severity": incident.severity,
                "kind": incident.kind,
                "layer": incident.layer,
            }
            labels = {**place_labels(incident), **self._labels, "alertname": "FabricIncident", **own}
            track.stages.append(Stage(labels=labels, severity=incident.severity, since_ns=at_ns))
            self._dirty = True

    def _owed(self, key: str, catching_up: bool, silences: Sequence[Silence]) -> Notice | None:
        track, incident, now = self._state.tracks[key], self._incidents[key], time.monotonic()
        if incident.state == "resolved":
            return self._notice("resolved", key, note=self._closing(incident))
        if not catching_up:
            track.held = False
            self._held_since.pop(key, None)
        silence, note = self._silences.covering(incident, among=silences), self._acknowledgement(incident)
        if (note and track.acknowledgement_told) or self._closing(incident):  # a closed one's end is about to be logged
            return None
        if silence or note:
            if track.stages_told:
                return self._notice("silenced" if silence else "acknowledged", key, silence, note)
            self._dirty |= bool(track.stages)
            track.stages = []
            return None
        if not track.held or now - self._held_since.setdefault(key, now) >= HOLD_S:
            self._escalate(track, incident, time.time_ns())
        if track.stages_told < len(track.stages):
            return self._notice("updated" if track.stages_told else "firing", key)
        if self._tells_stalls and track.stages and not track.stall_told and _stalls_a_job(incident):
            return self._notice("updated", key)
        # A diagnosis that wavers must not flood a channel.
        if track.stages and track.diagnosis_told != _diagnosis(incident) and now >= self._next_update.get(key, 0):
            return self._notice("updated", key)
        return None

    def _acknowledgement(self, incident: Incident) -> Note | None:
        return acknowledgement(incident, self._notes.get(incident.id, ()))

    def _closing(self, incident: Incident) -> Note | None:
        return next((note for note in reversed(self._notes.get(incident.id, ())) if note.keeps_closed(incident)), None)

    def _notice(self, event: Event, key: str, silence: Silence | None = None, note: Note | None = None) -> Notice:
        track = self._state.tracks[key]
        return Notice(
            event, track.revision, self._incidents[key], tuple(track.stages), track.stages_told, silence, note
        )

    def _deliver(self, owed: list[Notice]) -> DeliveryError | None:
        """A notice whose content is refused stays owed, and holds up no other."""
        refusal, saved = None, time.monotonic()
        for batch in self._batches([one for one in owed if saved >= self._next_try.get(one.incident.id, 0)]):
            try:
                self._receiver.deliver(batch)
            except DeliveryError as error:
                if not error.content_refused:
                    raise
                refusal = error
                self._next_try.update({notice.incident.id: time.monotonic() + self._interval_s for notice in batch})
                continue
            for notice in batch:
                self._settle(notice)
            if time.monotonic() - saved > 1:
                self._save()
                saved = time.monotonic()
        return refusal

    def _settle(self, notice: Notice) -> None:
        key = notice.incident.id
        track = self._state.tracks[key]
        if notice.event == "resolved":
            self._forget(key)
        elif notice.event == "silenced":
            track.stages, track.stages_told, track.acknowledgement_told = [], 0, False
        elif notice.event == "acknowledged":
            track.acknowledgement_told = True
        else:
            track.stages_told, track.diagnosis_told = len(notice.stages), _diagnosis(notice.incident)
            track.stall_told |= _stalls_a_job(notice.incident)
            if notice.event == "updated":
                self._next_update[key] = time.monotonic() + self._interval_s
        self.backlog, self.delivered, self._dirty = self.backlog - 1, self.delivered + 1, True

    def _repeat(self, alive: bool, just_sent: set[str]) -> None:
        if self._receiver.forgets:
            told = (key for key, one in self._state.tracks.items() if one.stages_told and not one.acknowledgement_told)
            firing = [key for key in told if key not in just_sent]
            for batch in self._batches([self._notice("firing", key) for key in firing]):
                self._receiver.deliver(batch)
        if self._beats and alive:
            self._receiver.heartbeat()

    def _batches(self, notices: list[Notice]) -> list[list[Notice]]:
        size = self._receiver.batch
        return [notices[start : start + size] for start in range(0, len(notices), size)]

    def _forget(self, key: str) -> None:
        for known in (self._state.tracks, self._incidents, self._held_since, self._next_update, self._next_try):
            known.pop(key, None)

    def _save(self) -> None:
        if self._dirty:
            # A full disk must not stop a page. The price is that a restart may then repeat it.
            try:
                self._store.save(self._key, self._state)
            except OSError:
                return
            self._dirty = False


def _diagnosis(incident: Incident) -> str:
    return f"{incident.kind} at {incident.root}"


def _stalls_a_job(incident: Incident) -> bool:
    return any(job.is_stalled for job in incident.jobs)


def _urgency(notice: Notice) -> tuple[bool, int, int]:
    """After an outage, what is burning now comes before what is over."""
    return notice.event in ENDINGS, -SEVERITY_RANK[notice.incident.severity], notice.revision
