"""Turns findings into incidents that open, change, resolve and come back, each under one id."""

from collections.abc import Iterable, Set
from dataclasses import replace
from itertools import chain

from fabricscope.analytics.detectors.finding import UNTRACED, Finding, Key, Snapshot
from fabricscope.analytics.detectors.registry import are_related
from fabricscope.analytics.incidents.advice import drain_advice
from fabricscope.analytics.incidents.causes import explains, order
from fabricscope.analytics.incidents.crawls import goes_on_from, is_a_new_fault, is_beside_the_point
from fabricscope.analytics.incidents.impact import Reach
from fabricscope.analytics.incidents.losses import Ledger
from fabricscope.analytics.incidents.opening import Chance, Round, has_waited, matters, pass_on_loss
from fabricscope.analytics.incidents.persistence import has_persisted, leader
from fabricscope.analytics.incidents.places import Places
from fabricscope.analytics.incidents.recovery import cover_outage, follow_recovery, still_unseen
from fabricscope.analytics.incidents.remedies import remedy_of
from fabricscope.analytics.incidents.reported import ResolvedFaults
from fabricscope.analytics.incidents.severity import gravest, severity_of
from fabricscope.analytics.incidents.track import Track, members_of
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.topology.wiring import PortName
from fabricscope.model.incident import Incident, JobImpact, Kind, Remedy
from fabricscope.model.units import MINUTE, SECOND

# Details such as cost and victims are published again this often, in event time.
_REPUBLISH_NS = 5 * SECOND
_REMEMBERED_SAMPLES = 30


class Tracker:
    def __init__(self, settings: DiagnosisSettings) -> None:
        self._settings = settings
        self._tracks: dict[Key, Track] = {}
        self._snapshots: set[int] = set()
        """The first few beats, to know an input that has only a sample or two."""
        self._began_ns: int | None = None
        self._ended: list[Track] = []
        """Resolved lately. Queues drain and tails linger, and they still explain that."""
        self._past: dict[Key, Incident] = {}
        """Resolved incidents that may yet come back, oldest first."""
        self._places, self._ledger, self._resolved = Places(), Ledger(), ResolvedFaults()
        self._chance = Chance()

    @property
    def open(self) -> list[Incident]:
        return [track.incident for track in self._tracks.values() if track.incident]

    @property
    def abnormal_ports(self) -> list[Set[PortName]]:
        """Those whose present must not be learnt as normal."""
        tracks = (track for track in self._tracks.values() if track.incident or track.latest.proof != "hint")
        return [track.latest.ports for track in tracks if track.latest.ports and not track.quiet]

    def is_restored(self, key: Key, kind: Kind) -> bool:
        track = self._tracks.get(key)
        return track is not None and track.restored and track.kind == kind and not track.quiet

    def observe(self, snapshot: Snapshot, findings: Iterable[Finding]) -> list[Incident]:
        """The incidents that changed."""
        now_ns = snapshot.fabric.now_ns
        if len(self._snapshots) <= self._settings.samples_to_open:
            self._snapshots.add(-(-now_ns // snapshot.beat_ns))
        findings, changed = self._sift(findings, snapshot)
        seen = self._add(findings, now_ns)
        self._places.follow(snapshot)
        self._forget(now_ns)
        for track in [track for track in self._tracks.values() if track.restored]:
            cover_outage(track, snapshot)
        reach = Reach(snapshot, self._places, self._settings.jobs_suffer_above)
        this = Round(snapshot, reach, [*self._tracks.values(), *self._ended], self._chance)
        waiting = [track for track in self._tracks.values() if track.ready_ns is not None and not track.incident]
        for track in sorted({*seen, *waiting}, key=order):
            if not track.is_over and (track.incident or self._opens(track, this)):
                changed += [] if track.incident else self._open(track, this)
                this.active[track] = None
        this.active = {track: None for track in this.active if not track.is_over}
        self._ledger.settle(snapshot, reach, list(this.active))
        changed += [incident for track in this.active if (incident := self._publish(track, this))]
        changed += [incident for track in this.blamed if (incident := self._publish_blamed(track, now_ns))]
        return changed + self._resolve(snapshot, seen.union(this.active))

    def end_with(self, jobs: Set[str], now_ns: int) -> list[Incident]:
        """Resolves what the timings of these jobs have shown, since the clock has stopped with them."""
        tracks = [one for one in self._tracks.values() if one.latest.root.job in jobs] if jobs else []
        return [self._cut_short(track, now_ns) for track in tracks if track.incident and not track.latest.reported]

    def refresh(self, now_ns: int) -> list[Incident]:
        """The open incidents, with their details brought up to date."""
        for track in self._tracks.values():
            track.incident = track.incident and track.describe(now_ns)
        return self.open

    def resume(self, still_open: list[Incident], interval_ns: int) -> None:
        """After a look-back: only these incidents are open, and they keep their ids."""
        for track in self._tracks.values():
            track.incident = track.ready_ns = None
            track.jobs, track.episodes, track.relapses, track.quiet = {}, [], 0, False
        groups, self._past = self._groups(), {}
        for incident in still_open:
            found = (groups[name] for name in _named(incident.key, members_of(incident)) if name in groups)
            if incident.key not in self._tracks and (same := next(found, None)) and not same.incident:
                self._tracks[incident.key] = self._tracks.pop(same.key)
                same.latest = replace(same.latest, key=incident.key)
            if incident.key not in self._tracks:
                self._tracks[incident.key] = Track.stand_in(incident, interval_ns)
            self._tracks[incident.key].carry_on(incident)
        self._ledger.resume(self._tracks.values())

    def remember(self, resolved: list[Incident]) -> None:
        """After `resume`, so that a part that relapses keeps its incident across a restart."""
        for incident in sorted(resolved, key=lambda incident: incident.last_seen_ns):
            self._past.pop(incident.key, None)
            self._past[incident.key] = incident

    def _groups(self) -> dict[tuple[str, str], Track]:
        return {name: track for track in self._tracks.values() for name in _named(track.key, track.latest.members)}

    def _sift(self, findings: Iterable[Finding], snapshot: Snapshot) -> tuple[list[Finding], list[Incident]]:
        """The findings that count, and the incidents of jobs that make way for them."""
        kept, ended = [], []
        for finding in findings:
            job, track = snapshot.jobs.by_name.get(str(finding.root.job)), self._tracks.get(finding.key)
            if job and job.is_over and finding.key in self._past and not finding.reported:
                continue
            if job and track and is_beside_the_point(finding, track, job, self._ledger):
                continue
            if job and track and is_a_new_fault(finding, track, job, self._ledger):
                ended += [self._cut_short(track, snapshot.fabric.now_ns)] if track.incident else []
                self._tracks.pop(finding.key, None)
            kept.append(finding)
        return kept, ended

    def _add(self, findings: Iterable[Finding], now_ns: int) -> set[Track]:
        seen, groups = set(), self._groups()
        began_ns = self._began_ns = now_ns if self._began_ns is None else self._began_ns
        for finding in sorted(findings, key=lambda finding: finding.weight):
            same = next((groups[name] for name in _named(finding.key, finding.members) if name in groups), None)
            if same and same.key != finding.key:
                finding = replace(finding, key=same.key)
            at_ns, interval_ns = finding.sample.at_ns, finding.sample.interval_ns
            onset_ns = max(at_ns - interval_ns, min(began_ns, at_ns)) if finding.onset_ns is None else finding.onset_ns
            track = self._tracks.get(finding.key)
            other_kind = track is not None and finding.kind != track.kind
            if track and other_kind and finding.proof == "direct" != track.latest.proof and not track.incident:
                track = None  # what went before was never a fault, and must not date this one
            standing = finding.standing or 2 * (onset_ns - began_ns) < interval_ns
            track = self._tracks[finding.key] = track or Track(finding, max(0, onset_ns), standing)
            # The queue that drains after a storm is no reason to keep the storm open.
            if not other_kind or finding.proof == "direct" or track.latest.proof != "direct":
                if track.quiet:
                    track.relapse(onset_ns)
                track.add(finding, now_ns)
                track.latest = leader(track, self._settings)
                track.lapses_ns = now_ns + max(int(2.5 * track.interval_ns), track.latest.least_clear_ns)
                seen.add(track)
        return {track for track in seen if self._tracks[track.key] is track}

    def _forget(self, now_ns: int) -> None:
        self._ended = [
            one for one in self._ended if now_ns - one.seen_ns <= max(_REMEMBERED_SAMPLES * one.interval_ns, MINUTE)
        ]
        while (
            self._past
            and now_ns - (old := next(iter(self._past.values()))).last_seen_ns > self._settings.relapse_within
        ):
            del self._past[old.key]

    def _earlier(self, track: Track, reach: Reach) -> Incident | None:
        """The resolved incident of the same part, if this is a relapse."""
        past, root = self._past.get(track.key), track.latest.root
        if past is None or track.kind == "rule" or not are_related(past.kind, track.kind):
            return None
        if (job := reach.job(root.job)) and not goes_on_from(past, track, job, self._ledger):
            return None
        same = past.root == root or (root.job is None and track.key[0] != "gap")
        return past if same and 0 <= track.start_ns - past.last_seen_ns <= self._settings.relapse_within else None

    def _opens(self, track: Track, this: Round) -> bool:
        """Whether it has persisted and done harm enough, and no other fault explains it or is about to."""
        snapshot, now_ns, finding = this.snapshot, this.now_ns, track.latest
        # A sample or two is all there is to go on, and cannot show persistence.
        brief = snapshot.last and finding.proof == "direct" and len(self._snapshots) <= self._settings.samples_to_open
        persisted = brief or has_persisted(track, finding, self._settings)
        if not persisted or not matters(track, self._earlier(track, this.reach), this, self._ledger, self._settings):
            track.ready_ns = None
            return False
        cause = self._cause_of(track, this)
        if track.cause and track.cause is not cause and track in track.cause.reported:
            track.cause.acquit(track)
            this.blamed[track.cause] = None
        if cause:
            cause.explain(track, now_ns)
            pass_on_loss(track, cause, this.reach, self._ledger)
            if finding.reported:
                cause.severity, this.blamed[cause] = gravest(cause.severity, finding.severity), None
            track.votes.clear()
            track.ready_ns = None
            return False
        track.ready_ns = now_ns if track.ready_ns is None else track.ready_ns
        return has_waited(track, this, self._ledger, self._settings)

    def _cause_of(self, track: Track, this: Round) -> Track | None:
        def holds(cause: Track) -> bool:
            would_hide = track.latest.proof == "direct" and not track.latest.reported
            # A link that goes down loses packets, also while it may yet turn out a flap.
            would_hide &= not (cause.kind == "link_down" and (track.kind == "lossless_drop" or track.is_resending))
            alerted = cause.incident and not (cause.severity == "info" and would_hide)
            return bool(cause in this.active or alerted) and explains(cause, track, this.reach, self._ledger)

        if track.cause and holds(track.cause):
            return track.cause
        resolved = self._resolved.newest_first(this.now_ns) if track.latest.reported else ()
        past = (one for one in resolved if not (one.key in self._tracks and self._tracks[one.key].incident))
        # The hundreds of links of a switch that is going down all wait beside each other, and none is a cause yet.
        near = [one for one in this.neighbours.causes_of(track) if one.incident or one in this.active]
        return next(filter(holds, chain(sorted(near, key=order), past)), None)

    def _open(self, track: Track, this: Round) -> list[Incident]:
        """A cause that is found after its symptom takes over that incident, so nobody is alerted twice."""
        track.start_ns, closed = track.unexplained_ns, []
        if track.latest.proof == "hint":
            track.changed_ns, track.standing = max(track.changed_ns, this.now_ns - 5 * track.interval_ns), False
        # A cycle is traced only once all its ports have been sampled, and it began when the first of them stopped.
        untraced = self._tracks.get(UNTRACED) if track.kind == "pause_deadlock" else None
        if untraced and not untraced.incident and not track.victims.keys().isdisjoint(untraced.victims):
            track.start_ns = min(track.start_ns, untraced.start_ns)
        if earlier := self._earlier(track, this.reach):
            onset_ns, harm = track.start_ns, track.harm
            track.carry_on(self._past.pop(earlier.key))
            track.relapse(onset_ns)
            track.harm += harm
            track.reported |= {one.job: one for one in earlier.jobs if track.latest.reported}
        for symptom in this.neighbours.symptoms_of(track):
            if not symptom.is_over and not symptom.relapses and explains(track, symptom, this.reach, self._ledger):
                closed += self._take_over(track, symptom, this.now_ns)
        return closed

    def _take_over(self, cause: Track, symptom: Track, now_ns: int) -> list[Incident]:
        self._ledger.hand_over(symptom, cause)
        cause.explain(symptom, now_ns)
        cause.symptoms |= symptom.symptoms
        cause.explained_ns |= symptom.explained_ns
        for name, lost in symptom.jobs.items():
            hours = cause.jobs[name].gpu_hours_lost if name in cause.jobs else None
            cause.jobs[name] = (
                lost.model_copy(update={"gpu_hours_lost": (lost.gpu_hours_lost or 0) + hours}) if hours else lost
            )
        del self._tracks[symptom.key]
        closed = []
        if cause.incident is None:
            cause.incident, cause.severity = symptom.incident, symptom.severity
            cause.start_ns = min(cause.start_ns, symptom.start_ns)
        else:
            symptom.end_episode()
            ended = {"action": f"Part of incident {cause.incident.id}; follow that.", "remedy": Remedy(), "jobs": ()}
            closed = [symptom.describe(now_ns, resolved=True).model_copy(update=ended)]
        symptom.is_over, symptom.incident = True, None
        return closed

    def _publish(self, track: Track, this: Round) -> Incident | None:
        now_ns, before = this.now_ns, track.incident
        track.severity = gravest(track.severity, severity_of(track, this.reach, self._settings))
        now = track.kind, track.severity, track.key, track.relapses
        revised = before is None or (before.kind, before.severity, before.key, before.relapses) != now
        # The ranks' lines come within seconds, and nothing may follow them.
        reworded = before and track.latest.reported and not before.summary.startswith(track.latest.summary)
        if not (revised or (reworded and track.kind == "hang")) and now_ns - track.published_ns < _REPUBLISH_NS:
            return None
        measured = {name: job for name, job in track.jobs.items() if job.gpu_hours_lost is not None}
        unmeasured = {name: job for name, job in track.jobs.items() if not this.reach.job(name)}
        placed = {job.name: JobImpact(job=job.name, gpus=job.ranks) for job in this.reach.untimed_jobs(track)}
        track.jobs = unmeasured | placed | measured
        self._advise(track, this, revised)
        track.incident, track.published_ns = track.describe(now_ns), now_ns
        return track.incident

    def _publish_blamed(self, track: Track, now_ns: int) -> Incident | None:
        """It may have resolved, and then stays so."""
        before = track.incident
        if before is None:
            return None
        after = track.describe(now_ns, resolved=before.state == "resolved")
        if (after.jobs, after.symptoms, after.severity) == (before.jobs, before.symptoms, before.severity):
            return None
        track.incident = after
        if track.key in self._past and after.state == "resolved":
            self._past[track.key] = after
        return after

    def _advise(self, track: Track, this: Round, revised: bool) -> None:
        """A drained link's traffic moves to the other links of its two devices, so only their faults count."""
        drain = track.strongest[track.kind].drain
        beside = (other for device in track.port_devices for other in this.drains.get(device, ())) if drain else ()
        faulty = sorted({other.latest.drain for other in beside if other is not track and other.latest.drain})
        if revised or faulty != track.advised_beside:
            track.drain_advice, track.advised_beside = drain_advice(this.snapshot, drain, faulty), faulty
        track.remedy = remedy_of(track, this.snapshot)

    def _resolve(self, snapshot: Snapshot, seen: set[Track]) -> list[Incident]:
        now_ns, changed = snapshot.fabric.now_ns, []
        due = [(key, one) for key, one in self._tracks.items() if one.incident or now_ns > one.lapses_ns]
        for key, track in [item for item in due if item[1] not in seen]:
            if track.incident is None:
                if track.ready_ns is None:
                    self._chance.note(self._tracks.pop(key))
            elif still_unseen(track, snapshot):
                track.seen_ns = now_ns
            elif incident := follow_recovery(track, snapshot, self._settings):
                track.incident = incident
                changed.append(incident)
                if incident.state == "resolved":
                    self._retire(track, incident)
        return changed

    def _cut_short(self, track: Track, now_ns: int) -> Incident:
        track.end_episode()
        self._retire(track, incident := track.describe(now_ns, resolved=True))
        return incident

    def _retire(self, track: Track, resolved: Incident) -> None:
        track.is_over, track.incident, self._past[track.key] = True, resolved, resolved
        self._ended.append(self._tracks.pop(track.key))
        self._resolved.add(track)


def _named(key: Key, members: Iterable[str]) -> list[tuple[str, str]]:
    return [(key[0], member) for member in sorted(members)]
