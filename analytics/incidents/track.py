"""One fault as it is followed through time, before and after it becomes an incident."""

import hashlib
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from itertools import chain, compress, pairwise, repeat
from operator import is_not
from typing import Any

from fabricscope.analytics.capacity.drain import DrainVerdict
from fabricscope.analytics.detectors.finding import LINKS_DOWN, RESENDING, Finding, Key, Measurement, Query
from fabricscope.analytics.detectors.registry import FABRIC, OUTAGES, STOPPAGES, kind_of
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.analytics.state.topology.port_names import PortName, PortSet
from fabricscope.model.incident import Episode, Incident, JobImpact, Kind, Remedy, Severity, Victim
from fabricscope.model.text import plural
from fabricscope.model.units import SECOND

HEAD_START_SAMPLES = 3
"""A symptom may be noticed this many samples earlier than its cause."""
# It may begin this many samples later, and a job takes this many steps more to show it.
_ONSET_SAMPLES, _ONSET_STEPS = 10, 6
_WORSENED_BY = 1.5
_MOST_SYMPTOMS, _MOST_EPISODES = 20, 50
_CONTEXT_SAMPLES = 5


@dataclass(eq=False)
class Track:
    latest: Finding
    """The newest finding of the kind that leads."""
    start_ns: int
    """Of the present episode."""
    standing: bool = False
    """It has been as it is since the data began, so its true onset is unknown."""
    changed_ns: int = field(init=False)
    """When it began, came back, showed a new face or grew much worse."""
    unexplained_ns: int = field(init=False)
    """Its onset, or the last time that another fault explained it."""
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
    levels: dict[Kind, float] = field(default_factory=dict)
    """How bad each kind was when it last changed."""
    ports: set[PortName] = field(default_factory=set)
    whole: Set[PortName] = frozenset()
    """Further ports: those of a whole switch or plane."""
    port_devices: set[str] = field(default_factory=set)
    """The devices of all those ports."""
    devices: set[str] = field(default_factory=set)
    places: set[str] = field(default_factory=set)
    """Every device and job that it names."""
    victims: dict[tuple[str, str | None], Victim] = field(default_factory=dict)
    in_use: bool | None = None
    """Traffic is known to have depended on the part, or nothing can tell. None until that is asked."""
    jobs: dict[str, JobImpact] = field(default_factory=dict)
    reported: "dict[Track | str, JobImpact]" = field(default_factory=dict)
    """What logs say that jobs have lost to it: by the symptom or, for earlier episodes, by the job."""
    symptoms: dict[Key, str] = field(default_factory=dict)
    ranks: dict[str, Any] = field(default_factory=dict)
    """Of a host's fault: the `job` and `ranks` there that it has stopped or slowed."""
    symptom_ports: set[PortName] = field(default_factory=set)
    explained_ns: dict[tuple[Key, Kind], int] = field(default_factory=dict)
    """When it last explained each symptom."""
    cause: "Track | None" = None
    """What last explained it."""
    severity: Severity = "info"
    own_severity: Severity = "info"
    """Before a log's report was laid to it."""
    harm: float = 0.0
    drain_advice: DrainVerdict | None = None
    advised_beside: list[PortName] = field(default_factory=list)
    """The other faulty links that the advice allowed for."""
    remedy: Remedy = field(default_factory=Remedy)
    ready_ns: int | None = None
    """When it had persisted long enough, with nothing to explain it."""
    incident: Incident | None = None
    """As last published."""
    published_ns: int = 0
    episodes: list[Episode] = field(default_factory=list)
    """Those that have ended."""
    relapses: int = 0
    lull_ns: int = 0
    """The longest time after which it has come back."""
    quiet: bool = False
    """Its latest episode has ended."""
    is_over: bool = False
    restored: bool = False
    """Known only from the incident log, since no finding has shown it after a restart."""
    unheard_links: int = 0
    """How many links it had down before a restart, until their state has been heard again."""

    def __post_init__(self) -> None:
        self.changed_ns = self.unexplained_ns = self.start_ns

    @property
    def kind(self) -> Kind:
        return self.latest.kind

    @property
    def key(self) -> Key:
        return self.latest.key

    @property
    def is_resending(self) -> bool:
        """It is of hosts that send packets again."""
        return self.key[:1] == RESENDING

    @property
    def family(self) -> tuple[Key, Kind]:
        """What it is as a symptom. A fault that loses packets makes now one host send them again, and now another."""
        return RESENDING if self.is_resending else self.key, self.kind

    @property
    def interval_ns(self) -> int:
        return self.latest.sample.interval_ns

    def add(self, finding: Finding, now_ns: int) -> None:
        """A value that still stands from an earlier snapshot is not counted again."""
        sample, kind, self.restored = finding.sample, finding.kind, False
        self.seen_ns, self.last_ns = now_ns, max(self.last_ns, sample.at_ns)
        if finding is self.newest.get(kind):
            return
        if kind not in self.counted_ns or sample.at_ns - self.counted_ns[kind] >= sample.interval_ns // 2:
            self.votes[kind] += 1
            self.counted_ns[kind] = sample.at_ns
            self.harm += finding.weight * sample.interval_ns / SECOND
        self._follow_level(finding)
        self.take_loss(self, finding)
        if kind not in self.strongest or finding.weight >= 0.98 * self.strongest[kind].weight:
            self.strongest[kind] = finding
        self.cover(finding.ports)
        known, self.newest[kind] = self.newest[kind].victims if kind in self.newest else (), finding
        self.devices |= finding.devices
        self.places.update(finding.devices, filter(None, [finding.root.job, finding.root.device]))
        # Likewise the victims of a large tree that have not changed.
        for victim in compress(finding.victims, map(is_not, finding.victims, chain(known, repeat(None)))):
            before = self.victims.get((victim.device, victim.port))
            if before is None or (victim.paused_fraction or 0) > (before.paused_fraction or 0):
                self.victims[victim.device, victim.port] = victim
                self.places.add(victim.device)

    def _follow_level(self, finding: Finding) -> None:
        level, before = finding.weight if finding.level is None else finding.level, self.levels.get(finding.kind)
        if before is None or level > _WORSENED_BY * before or finding.is_a_change:
            self.levels[finding.kind], onset_ns = level, finding.sample.at_ns - finding.sample.interval_ns
            # The first samples of a fault only fill in its picture.
            if self.newest and onset_ns - self.start_ns > HEAD_START_SAMPLES * finding.sample.interval_ns:
                self.changed_ns, self.standing = max(self.changed_ns, onset_ns), False

    def take_loss(self, symptom: "Track", finding: Finding) -> None:
        if finding.reported:
            self.reported[symptom] = finding.reported.cost

    def acquit(self, symptom: "Track") -> None:
        """Later lines of a log have shown that it is not the cause of this."""
        del self.reported[symptom]
        self.symptoms.pop(symptom.key, None)
        if not self.reported:
            self.severity, self.ranks = self.own_severity, {}

    def impacts(self) -> list[JobImpact]:
        """A job's timings and its log may measure the same loss, so the larger stands."""
        impacts, hours = dict(self.jobs), dict[str, float]()
        for one in self.reported.values():
            hours[one.job] = hours.get(one.job, 0) + (one.gpu_hours_lost or 0)
            if one.job not in impacts or hours[one.job] > (impacts[one.job].gpu_hours_lost or 0):
                impacts[one.job] = one.model_copy(update={"gpu_hours_lost": hours[one.job] or None})
        return sorted(impacts.values(), key=lambda job: (-(job.gpu_hours_lost or 0), job.job))

    def cover(self, ports: Set[PortName]) -> None:
        if not isinstance(ports, PortSet):
            self.ports.update(ports)
            devices = [device for device, _ in ports]
        else:
            devices, self.whole = [] if ports is self.whole else ports.devices(), ports
        self.port_devices.update(devices)
        self.places.update(devices)

    def covers(self, port: PortName) -> bool:
        return port in self.ports or port in self.whole

    def is_present(self, now_ns: int) -> bool:
        return now_ns - self.seen_ns <= self.interval_ns

    def explains_until(self, interval_ns: int, step_ns: float = 0) -> float:
        """What begins later than this is no effect of its last change. Of a standing one, only what was there too."""
        if self.standing:
            return self.changed_ns + max((HEAD_START_SAMPLES + 1) * interval_ns, SECOND)
        return self.changed_ns + _delay_ns(interval_ns, step_ns)

    def shortly_before(self, symptom: "Track", step_ns: float = 0) -> bool:
        """Whether the symptom began soon after it did or changed, or has gone on as its symptom since."""
        interval_ns, since_ns = max(self.interval_ns, symptom.interval_ns), symptom.unexplained_ns
        early_ns = self.start_ns - HEAD_START_SAMPLES * interval_ns
        # One that comes and goes takes long to show.
        slack_ns = 0 if self.standing else symptom.latest.least_clear_ns
        delay_ns = _delay_ns(interval_ns, step_ns)
        if (since_ns < early_ns and not self.standing) or since_ns > self.seen_ns + delay_ns:
            return False
        explained_ns = self.explained_ns.get(symptom.family)
        if explained_ns is not None and since_ns <= explained_ns + delay_ns + slack_ns:
            return True
        return since_ns <= self.explains_until(interval_ns, step_ns) + slack_ns

    def ended_with(self, symptom: "Track") -> bool:
        """Its end is a change too: stuck queues are flushed, and traffic takes a while to move back."""
        slack_ns = HEAD_START_SAMPLES * max(self.interval_ns, symptom.interval_ns)
        has_ended = symptom.last_ns > self.last_ns or self.quiet
        return (
            has_ended
            and abs(symptom.start_ns - self.last_ns) <= slack_ns
            and symptom.last_ns - self.last_ns <= 4 * slack_ns
        )

    def explain(self, symptom: "Track", now_ns: int) -> None:
        self.explained_ns[symptom.family] = symptom.unexplained_ns = now_ns
        self.own_severity = self.own_severity if self.reported.keys() - {self} else self.severity
        self.take_loss(symptom, symptom.latest)
        symptom.cause, root = self, symptom.latest.root
        if root.ranks and symptom.kind in kind_of(self.kind).explains and self.kind not in FABRIC:
            self.ranks = {"job": root.job, "ranks": root.ranks}
        # A weak sign is folded in for its timing alone, and says nothing of where the fault reaches.
        if symptom.latest.proof != "hint" and symptom.kind not in OUTAGES:
            self.symptom_ports |= symptom.ports
        if not root.is_known and self.kind in STOPPAGES and symptom.kind != "telemetry_gap":
            self.victims |= {name: one for name, one in symptom.victims.items() if name not in self.victims}
        elif len(self.symptoms) < _MOST_SYMPTOMS:
            place = f" at {root}" if root.device or root.plane else f" of {root}" if root.job else ""
            place = f" of {root.job}" if root.job and not root.ranks and symptom.latest.reported else place
            self.symptoms[symptom.key] = f"{symptom.kind}{place}"

    def end_episode(self) -> None:
        if not self.quiet:
            self.episodes.append(Episode(start_ns=self.start_ns, end_ns=max(self.counted_ns[self.kind], self.start_ns)))
            del self.episodes[1 : 1 - _MOST_EPISODES]
            self.quiet = True

    def relapse(self, onset_ns: int) -> None:
        """Begins another episode."""
        ended_ns = self.episodes[-1].end_ns or onset_ns
        self.start_ns = self.changed_ns = self.unexplained_ns = max(onset_ns, ended_ns)
        self.lull_ns, self.relapses = max(self.lull_ns, self.start_ns - ended_ns), self.relapses + 1
        self.quiet = self.standing = False

    def describe(self, now_ns: int, resolved: bool = False) -> Incident:
        finding, before, jobs = self.strongest[self.kind], self.incident, self.impacts()
        name, margin = "\0".join((*self.key, str(self.start_ns))), _CONTEXT_SAMPLES * self.interval_ns
        episodes = (*self.episodes, *([] if self.quiet else [Episode(start_ns=self.start_ns)]))
        again = f" It has come back {plural(self.relapses, 'time')}{', and is quiet for now' * self.quiet}."
        return Incident(
            id=before.id if before else hashlib.sha256(name.encode()).hexdigest()[:12],
            key=self.key,
            kind=finding.kind,
            severity=self.severity,
            layer=finding.layer,
            state="resolved" if resolved else "open",
            root=finding.root.model_copy(update=self.ranks) if self.ranks else finding.root,
            start_ns=episodes[0].start_ns,
            end_ns=episodes[-1].end_ns if resolved else None,
            detected_ns=before.detected_ns if before else now_ns,
            last_seen_ns=self.last_ns,
            updated_ns=now_ns,
            summary=finding.summary + (again if self.relapses and not self.restored else ""),
            action=self._action(finding),
            remedy=self.remedy,
            episodes=episodes,
            relapses=self.relapses,
            victims=tuple(sorted(self.victims.values(), key=lambda one: (one.hops or 0, one.device, one.port or ""))),
            evidence=tuple(one.as_evidence() if isinstance(one, Measurement) else one for one in finding.evidence),
            jobs=tuple(jobs),
            symptoms=tuple(dict.fromkeys(self.symptoms.values())),
            missing=finding.missing,
            sql=finding.query.over(self.start_ns - margin, self.last_ns + margin) if finding.query else "",
            harm=round(self.harm + 3600 * sum(job.gpu_hours_lost or 0 for job in jobs), 9),
        )

    def _action(self, finding: Finding) -> str:
        if self.drain_advice is None:
            return finding.action
        if self.drain_advice.safe is False:
            return f"{self.drain_advice.sentence} Weigh that before the usual remedy: {finding.action}"
        return f"{finding.action} {self.drain_advice.sentence}".strip()

    def carry_on(self, incident: Incident) -> None:
        """Takes up an incident: one that was open when the service last stopped, or one that has come back."""
        episodes = incident.episodes or (Episode(start_ns=incident.start_ns, end_ns=incident.end_ns),)
        self.incident, self.severity, self.relapses = incident, incident.severity, incident.relapses
        self.remedy = incident.remedy
        self.start_ns, self.quiet = episodes[-1].start_ns, episodes[-1].end_ns is not None
        self.episodes = [episode for episode in episodes if episode.end_ns is not None]
        lulls = [later.start_ns - (one.end_ns or 0) for one, later in pairwise(episodes[1:])]
        self.lull_ns = max(lulls or [episodes[-1].start_ns - (episodes[0].end_ns or self.start_ns)])
        self.jobs = {job.job: job for job in incident.jobs}
        self.harm = max(0, incident.harm - 3600 * (incident.gpu_hours_lost or 0))
        self.victims |= {(victim.device, victim.port): victim for victim in incident.victims}
        self.places.update(victim.device for victim in incident.victims)
        self.symptoms = {(text,): text for text in incident.symptoms}
        if incident.state == "open" and incident.kind in ("link_down", "switch_down", "plane_down") and not self.quiet:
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
            members=members_of(incident),
        )
        track = cls(finding, incident.start_ns)
        track.add(finding, incident.last_seen_ns)
        track.restored = True
        return track


def members_of(incident: Incident) -> frozenset[str]:
    """As `Finding.members`."""
    if incident.kind == "pause_deadlock":
        return frozenset([str(incident.root)])
    if incident.kind == "link_down":
        return frozenset([":".join(incident.key[1:])])
    silent = [incident.root.device, *(one.device for one in incident.victims)]
    return frozenset(filter(None, silent)) if incident.kind == "telemetry_gap" else frozenset()


def _delay_ns(interval_ns: int, step_ns: float) -> float:
    """How long after a change its effects may first show."""
    return max(_ONSET_SAMPLES * interval_ns, SECOND) + _ONSET_STEPS * step_ns
