"""One fault as it is followed through time, before and after it becomes an incident."""

import hashlib
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import is_not

from analytics.diagnosis.fabric import Sample
from analytics.diagnosis.finding import LINKS_DOWN, Finding, Key, Query, Reading
from analytics.diagnosis.port_names import PortName, PortSet
from fabricmodel.incident import Incident, JobImpact, Kind, Severity, Victim
from fabricmodel.units import SECOND

_MOST_SYMPTOMS = 20
_CONTEXT_SAMPLES = 5


@dataclass(eq=False)
class Track:
    latest: Finding
    """The newest finding of the kind that leads."""
    start_ns: int
    last_ns: int = 0
    """When its newest finding was sampled."""
    seen_ns: int = 0
    """The same by the event clock."""
    lapses_ns: int = 0
    """An unconfirmed fault has to come back by then to count as the same one."""
    votes: Counter[Kind] = field(default_factory=Counter)
    """Samples that have shown each kind."""
    counted_ns: dict[Kind, int] = field(default_factory=dict)
    strongest: dict[Kind, Finding] = field(default_factory=dict)
    newest: dict[Kind, Finding] = field(default_factory=dict)
    ports: set[PortName] = field(default_factory=set)
    whole: Set[PortName] = frozenset()
    """Further ports: those of a whole switch or plane."""
    port_devices: set[str] = field(default_factory=set)
    """The devices of all those ports."""
    devices: set[str] = field(default_factory=set)
    victims: dict[tuple[str, str | None], Victim] = field(default_factory=dict)
    jobs: dict[str, JobImpact] = field(default_factory=dict)
    charged_ns: dict[str, int] = field(default_factory=dict)
    """Up to when each job's loss has been counted."""
    symptoms: dict[Key, str] = field(default_factory=dict)
    severity: Severity = "info"
    harm: float = 0.0
    drain_advice: str = ""
    ready_ns: int | None = None
    """When it had persisted long enough, with nothing to explain it."""
    incident: Incident | None = None
    """As last published."""
    published_ns: int = 0
    hearsay: bool = False
    """Known only from the incident log, since no finding has shown it after a restart."""
    unheard_links: int = 0
    """How many links it had down before a restart, until their state has been heard again."""

    @property
    def kind(self) -> Kind:
        return self.latest.kind

    @property
    def key(self) -> Key:
        return self.latest.key

    @property
    def interval_ns(self) -> int:
        return self.latest.sample.interval_ns

    def add(self, finding: Finding, now_ns: int) -> None:
        """A value that still stands from an earlier moment is not counted again."""
        sample, kind, self.hearsay = finding.sample, finding.kind, False
        self.seen_ns, self.last_ns = now_ns, max(self.last_ns, sample.at_ns)
        if finding is self.newest.get(kind):
            return
        if kind not in self.counted_ns or sample.at_ns - self.counted_ns[kind] >= sample.interval_ns // 2:
            self.votes[kind] += 1
            self.counted_ns[kind] = sample.at_ns
            self.harm += finding.weight * sample.interval_ns / SECOND
        if kind not in self.strongest or finding.weight >= 0.98 * self.strongest[kind].weight:
            self.strongest[kind] = finding
        self.cover(finding.ports)
        known, self.newest[kind] = self.newest[kind].victims if kind in self.newest else (), finding
        self.devices |= finding.devices
        # Likewise the victims of a large tree that have not changed.
        for victim in compress(finding.victims, map(is_not, finding.victims, chain(known, repeat(None)))):
            before = self.victims.get((victim.device, victim.port))
            if before is None or (victim.paused_fraction or 0) > (before.paused_fraction or 0):
                self.victims[victim.device, victim.port] = victim

    def cover(self, ports: Set[PortName]) -> None:
        if not isinstance(ports, PortSet):
            self.ports.update(ports)
            self.port_devices.update(device for device, _ in ports)
        elif ports is not self.whole:
            self.whole = ports
            self.port_devices.update(ports.devices())

    def covers(self, port: PortName) -> bool:
        return port in self.ports or port in self.whole

    def note(self, symptom: "Track") -> None:
        if len(self.symptoms) < _MOST_SYMPTOMS:
            root = symptom.latest.root
            place = f" at {root}" if root.device or root.plane else f" of {root}" if root.job else ""
            self.symptoms[symptom.key] = f"{symptom.kind}{place}"

    def describe(self, now_ns: int, resolved: bool = False) -> Incident:
        finding, before = self.strongest[self.kind], self.incident
        name = "\0".join((*self.key, str(self.start_ns)))
        margin = _CONTEXT_SAMPLES * self.interval_ns
        return Incident(
            id=before.id if before else hashlib.sha256(name.encode()).hexdigest()[:12],
            key=self.key,
            kind=finding.kind,
            severity=self.severity,
            layer=finding.layer,
            state="resolved" if resolved else "open",
            root=finding.root,
            start_ns=self.start_ns,
            end_ns=max(self.counted_ns[self.kind], self.start_ns) if resolved else None,
            detected_ns=before.detected_ns if before else now_ns,
            last_seen_ns=self.last_ns,
            updated_ns=now_ns,
            summary=finding.summary,
            action=self._action(finding),
            victims=tuple(sorted(self.victims.values(), key=lambda one: (one.hops or 0, one.device, one.port or ""))),
            evidence=tuple(one.as_evidence() if isinstance(one, Reading) else one for one in finding.evidence),
            jobs=tuple(sorted(self.jobs.values(), key=lambda job: (-(job.gpu_hours_lost or 0), job.job))),
            symptoms=tuple(dict.fromkeys(self.symptoms.values())),
            missing=finding.missing,
            sql=finding.query.over(self.start_ns - margin, self.last_ns + margin) if finding.query else "",
            harm=round(self.harm + 3600 * sum(job.gpu_hours_lost or 0 for job in self.jobs.values()), 9),
        )

    def _action(self, finding: Finding) -> str:
        if " is not safe" in self.drain_advice:
            return f"{self.drain_advice} Weigh that before the usual remedy: {finding.action}"
        return f"{finding.action} {self.drain_advice}".strip()

    def resume(self, incident: Incident) -> None:
        """Carries on an incident that was open when the service last stopped."""
        self.incident, self.start_ns, self.severity = incident, incident.start_ns, incident.severity
        self.jobs = {job.job: job for job in incident.jobs}
        self.harm = max(0, incident.harm - 3600 * (incident.gpu_hours_lost or 0))
        self.victims |= {(victim.device, victim.port): victim for victim in incident.victims}
        self.symptoms = {(text,): text for text in incident.symptoms}
        if incident.kind in ("link_down", "switch_down", "plane_down"):
            self.unheard_links = int(next((one.value for one in incident.evidence if one.what == LINKS_DOWN), 1))

    @classmethod
    def stand_in(cls, incident: Incident, interval_ns: int) -> "Track":
        """For an open incident that the look-back does not show any more."""
        told = incident.model_dump(include={"kind", "layer", "severity", "summary", "action", "missing"})
        sample = Sample(incident.last_seen_ns, interval_ns)
        finding = Finding(
            **told,
            root=incident.root,
            key=incident.key,
            sample=sample,
            evidence=incident.evidence,
            query=Query(incident.sql),
        )
        track = cls(finding, incident.start_ns)
        track.add(finding, incident.last_seen_ns)
        track.hearsay = True
        return track
