"""Decides which nodes to drain and to put back. Where alerting errs towards a page, this errs towards doing nothing."""

import logging
import math
import time
from collections.abc import Sequence

from pydantic import BaseModel

from fabricscope.analytics.alerts.draining.schedulers import Node, Scheduler, find
from fabricscope.analytics.alerts.draining.settings import DrainSettings
from fabricscope.analytics.alerts.log import IncidentLog
from fabricscope.analytics.alerts.notice import DeliveryError
from fabricscope.analytics.alerts.silences import Silence, Silences
from fabricscope.analytics.incidents.handling import acknowledgement
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_log import Entry, standing
from fabricscope.ingest.store.incident_notes import Notes, add_note
from fabricscope.model.incident import SEVERITY_RANK, Incident, by_harm
from fabricscope.model.text import plural, printable
from fabricscope.model.topology import without_domain
from fabricscope.model.units import HOUR

logger = logging.getLogger(__name__)

AUTHOR = "fabricscope"
CHECK_EVERY_S = 60.0
"""How often the scheduler is asked whether someone else has put a node back."""
# Each is a commit, and a thousand must not keep the next drain waiting.
_NOTES_A_STEP = 20


class _Drain(BaseModel):
    incidents: list[str]
    """That which it was drained for, and those that have called for it since."""
    reason: str
    """What marks the drain as its own in the scheduler."""
    at_ns: int
    done: bool = False
    """It is stored before the scheduler is asked, so that a crash loses neither a node nor the count."""


class _Case(BaseModel):
    """What has been decided in one episode of an open incident."""

    relapses: int
    settled: bool = False
    """Nothing more is done, so whoever puts the node back has the last word."""
    said: str = ""


class _State(BaseModel):
    drains: dict[str, _Drain] = {}
    """By the scheduler's name for the node."""
    drained_ns: list[int] = []
    cases: dict[str, _Case] = {}


class Drainer:
    """It looks at what is open now, and owes nothing for what happened while it was down."""

    def __init__(
        self, scheduler: Scheduler, settings: DrainSettings, store: Store, log: IncidentLog, silences: Silences
    ) -> None:
        self._scheduler, self._settings, self._store = scheduler, settings, store
        self._log, self._silences, self._notes = log, silences, Notes(store)
        self._key = f"alerts-drains-{settings.scheduler}" + "-dry-run" * (not settings.act)
        self._state = store.load(self._key, _State) or _State()
        self._saved, self._revision, self._checked_s = self._state.model_copy(deep=True), log.head(), -math.inf
        self._latest = {entry.incident.id: entry for entry in standing(store) if entry.analysis is None}
        self.backlog = self.delivered = 0

    def step(self, alive: bool) -> None:
        """Silences or notes that cannot be read raise, and so stop it. One node's failure holds up no other."""
        catching_up = self._log.catching_up
        self._follow()
        if catching_up or not alive:
            return
        wanted = by_harm([entry.incident for entry in self._latest.values() if self._calls_for_a_drain(entry)])
        self._silenced, self._noted = self._silences.all(), self._notes.all()
        self._notes_left, failures = _NOTES_A_STEP, []
        checking = time.monotonic() - self._checked_s >= CHECK_EVERY_S
        for name, drain in list(self._state.drains.items()):
            try:
                self._look_after(name, drain, wanted, checking)
            except DeliveryError as error:
                failures.append(error)
        self._checked_s = time.monotonic() if checking else self._checked_s
        for incident in (one for one in wanted if not self._case(one).settled and self._notes_left > 0):
            try:
                self._consider(incident)
            except DeliveryError as error:
                failures.append(error)
                self._say(incident, f"Could not drain {incident.remedy.nodes[0]}, and will try again: {error}")
        self.backlog = len(failures)
        self._save()
        if failures:
            raise failures[0]

    def close(self) -> None:
        """What it has drained stays so."""

    def _follow(self) -> None:
        """Keeps the incidents that are open, or for which a node is drained."""
        head, state = self._log.head(), self._state
        while self._revision < head:
            entries, self._revision = self._log.page(self._revision, head)
            self._latest |= {entry.incident.id: entry for entry in entries if entry.analysis is None}
        held = {key for drain in state.drains.values() for key in drain.incidents}
        self._latest = {key: one for key, one in self._latest.items() if one.incident.state == "open" or key in held}
        state.cases = {key: case for key, case in state.cases.items() if key in self._latest}

    def _calls_for_a_drain(self, entry: Entry) -> bool:
        incident, settings = entry.incident, self._settings
        remedy, is_quiet = incident.remedy, bool(incident.episodes and incident.episodes[-1].end_ns is not None)
        return (
            incident.state == "open"
            and not is_quiet
            and incident.kind in settings.kinds
            and (remedy.action, remedy.direct, len(remedy.nodes)) == ("drain_node", True, 1)
            and SEVERITY_RANK[incident.severity] >= SEVERITY_RANK[settings.min_severity]
            and not self._log.is_history(entry.revision)
            and abs(time.time_ns() - incident.last_seen_ns) <= settings.max_age
        )

    def _case(self, incident: Incident) -> _Case:
        case = self._state.cases.get(incident.id)
        if case is None or case.relapses != incident.relapses:
            case = self._state.cases[incident.id] = _Case(relapses=incident.relapses, said=case.said if case else "")
        return case

    def _consider(self, incident: Incident) -> None:
        name, state = incident.remedy.nodes[0], self._state
        if objection := self._objection(incident):
            return self._say(incident, f"Did not drain {name}: {objection}.")
        if (node := find(self._scheduler, name)) is None:
            return self._settle(incident, f"Did not drain {name}: {self._settings.scheduler} has no such node.")
        drain = state.drains.get(node.name)
        is_ours = drain is not None and (node.reason == drain.reason or not self._settings.act)
        if node.reason is not None and not is_ours:
            by = f"someone else has taken it out of service ({node.reason or 'no reason given'})"
            return self._settle(incident, f"Did not drain {node.name}: {by}.")
        if drain and drain.done and not is_ours:
            # Someone has put it back. Once that is on record, this counts as a new drain.
            self._checked_s = -math.inf
            return None
        if drain and incident.id not in drain.incidents:
            drain.incidents.append(incident.id)
        if drain and drain.done:
            is_drained = "is already drained" if self._settings.act else "would already be drained"
            return self._settle(incident, f"{node.name} {is_drained}, for incident {drain.incidents[0]}.")
        return self._drain(incident, node, drain)

    def _objection(self, incident: Incident) -> str | None:
        settings, state, notes = self._settings, self._state, self._noted.get(incident.id, ())
        if silence := self._silence(incident):
            return f"silence {silence.id} covers it"
        if note := acknowledgement(incident, notes) or next((n for n in notes if n.keeps_closed(incident)), None):
            return f"{note.author} has the incident in hand"
        if settings.only_if_safe and not incident.remedy.safe:
            return "a job may be running there, and only_if_safe is set"
        if any(name in state.drains for name in _spellings(incident)):
            return None  # It has been counted.
        state.drained_ns = [at_ns for at_ns in state.drained_ns if time.time_ns() - at_ns < HOUR]
        if len(state.drained_ns) >= settings.max_per_hour:
            return f"the limit of {plural(settings.max_per_hour, 'node')} an hour has been reached"
        if len(state.drains) >= settings.max_drained:
            return f"the limit of {plural(settings.max_drained, 'drained node')} has been reached"
        return None

    def _silence(self, incident: Incident) -> Silence | None:
        """One that names the node as the scheduler does counts too."""
        names = (incident.root.device, *(_spellings(incident) if incident.remedy.nodes else ()))
        roots = (incident.root.model_copy(update={"device": name}) for name in dict.fromkeys(names))
        found = (
            self._silences.covering(incident.model_copy(update={"root": root}), among=self._silenced) for root in roots
        )
        return next(filter(None, found), None)

    def _drain(self, incident: Incident, node: Node, drain: _Drain | None) -> None:
        if drain is None:
            drain = _Drain(incidents=[incident.id], reason=f"{AUTHOR}:incident:{incident.id}", at_ns=time.time_ns())
            self._state.drains[node.name] = drain
            self._state.drained_ns.append(drain.at_ns)
        self._save()
        if self._settings.act and node.reason is None:
            self._scheduler.drain(node, drain.reason)
        self._record_drain(incident, node.name, drain)

    def _record_drain(self, incident: Incident, name: str, drain: _Drain) -> None:
        done = f"Drained {name} in {self._settings.scheduler}. Running jobs go on, and no new one starts there."
        self._settle(incident, done if self._settings.act else f"Would drain {name}, but alerts.drain.act is off.")
        drain.done, self.delivered = True, self.delivered + 1
        self._save()

    def _look_after(self, name: str, drain: _Drain, wanted: Sequence[Incident], checking: bool) -> None:
        """Puts it back when that is due, or lets go of it if someone else has had a hand in it."""
        entries, acts = [self._latest[key] for key in drain.incidents if key in self._latest], self._settings.act
        needed = any(name in _spellings(one) for one in wanted)
        reasons = [self._why_resume(entry, drain) for entry in entries]
        why = reasons[0] if reasons and all(reasons) and not needed else None
        if not (why or (checking and (drain.done or not needed))):
            return
        if not acts:
            text = f"Would put {name} back in service, as {why}." if why else ""
            if not why and (needed or time.time_ns() - drain.at_ns < HOUR):
                return  # Later it is forgotten, since nobody is going to put that node back.
        elif (node := self._scheduler.node(name)) is None or node.reason != drain.reason:
            text = f"{name} has been put back, or taken over, by someone else. It is left as it is." * drain.done
        elif why:
            self._scheduler.resume(node)
            text, self.delivered = f"Put {name} back in service, as {why}.", self.delivered + 1
        else:
            if entries and not drain.done:  # The scheduler's answer was lost.
                self._record_drain(entries[0].incident, name, drain)
            return
        for entry in entries if text else ():
            self._say(entry.incident, text)
            # If the fault reopens an incident that was closed, its node is drained again.
            self._case(entry.incident).settled &= not why
        del self._state.drains[name]
        self._save()

    def _why_resume(self, entry: Entry, drain: _Drain) -> str | None:
        """A drained node runs nothing, so its fault may only seem to be over."""
        incident, after_ns = entry.incident, self._settings.resume_after
        if incident.state == "open" or self._silence(incident):
            return None
        for note in reversed(self._noted.get(incident.id, ())):
            if note.ts_ns > drain.at_ns and note.keeps_closed(incident):
                return f"{note.author} closed the incident"
        is_due = after_ns is not None and time.time_ns() - entry.recorded_ns >= after_ns
        return "the incident has stayed resolved" if is_due else None

    def _settle(self, incident: Incident, text: str) -> None:
        self._say(incident, text)
        self._case(incident).settled = True

    def _say(self, incident: Incident, text: str) -> None:
        """Once, and not at every step."""
        if (case := self._case(incident)).said != text:
            add_note(self._store, incident, AUTHOR, "note", printable(text)[:1000])
            logger.warning("incident %s: %s", incident.id, printable(text))
            case.said, self._notes_left = text, self._notes_left - 1

    def _save(self) -> None:
        if self._state != self._saved:
            self._store.save(self._key, self._state)
            self._saved = self._state.model_copy(deep=True)


def _spellings(incident: Incident) -> tuple[str, str]:
    """The names that its node may have in the scheduler."""
    return incident.remedy.nodes[0], without_domain(incident.remedy.nodes[0])
