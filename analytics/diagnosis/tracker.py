"""Turns findings into incidents that open, change and resolve, each under one id."""

from collections.abc import Iterable, Set

from analytics.diagnosis.advice import OTHERS_COUNTED, drain_advice
from analytics.diagnosis.finding import Finding, Key, Moment
from analytics.diagnosis.folding import explains, standing
from analytics.diagnosis.impact import Reach
from analytics.diagnosis.losses import count_losses
from analytics.diagnosis.places import Places
from analytics.diagnosis.recovery import clean_ns, cover_outage, still_unseen
from analytics.diagnosis.settings import DiagnosisSettings
from analytics.diagnosis.track import Track
from analytics.diagnosis.wiring import PortName
from fabricmodel.incident import PRECEDENCE, SEVERITY_RANK, Incident, Severity
from fabricmodel.units import MS, SECOND

# A kind that is more specific takes over once it has this share of the leading kind's samples.
_CONTENDER_SHARE = 0.5
# Details such as cost and victims are published again this often, in event time.
_REPUBLISH_NS = 5 * SECOND
# Senders that DCQCN has throttled take this long to find their rates again.
_RECOVERY_NS = 20 * MS
# A sample this long has averaged over a fault's ups and downs, and needs no other to confirm it.
# It is 10 s less some jitter, or half of all polls at that common period would fall short.
_PERSISTENT_NS = 9500 * MS
_PAGING_SLOWDOWN = 2


class Tracker:
    def __init__(self, settings: DiagnosisSettings) -> None:
        self._settings = settings
        self._tracks: dict[Key, Track] = {}
        self._moments: set[int] = set()
        """The first few beats, to know an input that is only a snapshot."""
        self._ended: list[Track] = []
        """Resolved lately. Queues drain and tails linger, and they still explain that."""
        self._places = Places()

    @property
    def open(self) -> list[Incident]:
        return [track.incident for track in self._tracks.values() if track.incident]

    @property
    def abnormal_ports(self) -> list[Set[PortName]]:
        """Those whose present must not be learnt as normal."""
        tracks = (track for track in self._tracks.values() if track.incident or track.latest.proof != "hint")
        return [track.latest.ports for track in tracks if track.latest.ports]

    def observe(self, moment: Moment, findings: Iterable[Finding]) -> list[Incident]:
        """The incidents that changed."""
        now_ns = moment.fabric.now_ns
        if len(self._moments) <= self._settings.samples_to_open:
            self._moments.add(-(-now_ns // moment.beat_ns))
        seen = self._add(findings, now_ns)
        self._places.follow(moment)
        if not self._tracks:
            return []
        for track in [track for track in self._tracks.values() if track.hearsay]:
            cover_outage(track, moment)
        reach = Reach(moment, self._places, self._settings.jobs_suffer_above)
        self._ended = [one for one in self._ended if now_ns - one.seen_ns <= max(2 * self._clear_ns(one), _RECOVERY_NS)]
        changed: list[Incident] = []
        active: list[Track] = []
        waiting = [track for track in self._tracks.values() if track.ready_ns is not None and not track.incident]
        for track in sorted({*seen, *waiting}, key=standing):
            if track.key in self._tracks and (track.incident or self._opens(track, moment, reach, active)):
                changed += [] if track.incident else self._absorb(track, reach, now_ns)
                active.append(track)
        active = [track for track in active if track.key in self._tracks]
        count_losses(moment, reach, active)
        changed += [incident for track in active if (incident := self._publish(track, moment, active))]
        return changed + self._resolve(moment, set(active) | seen)

    def refresh(self, now_ns: int) -> list[Incident]:
        """The open incidents, with their details brought up to date."""
        for track in self._tracks.values():
            track.incident = track.incident and track.describe(now_ns)
        return self.open

    def resume(self, still_open: list[Incident], interval_ns: int) -> None:
        """After a look-back: only these incidents are open, and they keep their ids."""
        for track in self._tracks.values():
            track.incident = track.ready_ns = None
        for incident in still_open:
            if incident.key not in self._tracks:
                self._tracks[incident.key] = Track.stand_in(incident, interval_ns)
            self._tracks[incident.key].resume(incident)

    def _add(self, findings: Iterable[Finding], now_ns: int) -> set[Track]:
        seen = set()
        for finding in sorted(findings, key=lambda finding: finding.weight):
            onset_ns = (
                finding.sample.at_ns - finding.sample.interval_ns if finding.onset_ns is None else finding.onset_ns
            )
            track = self._tracks.get(finding.key)
            other_kind = track is not None and finding.kind != track.kind
            if track and other_kind and finding.proof == "direct" != track.latest.proof and not track.incident:
                track = None  # what went before was never a fault, and must not date this one
            track = self._tracks[finding.key] = track or Track(finding, max(0, onset_ns))
            # The queue that drains after a storm is no reason to keep the storm open.
            if not other_kind or finding.proof == "direct" or track.latest.proof != "direct":
                track.add(finding, now_ns)
                track.latest = self._leader(track)
                track.lapses_ns = now_ns + max(int(2.5 * track.interval_ns), track.latest.least_clear_ns)
                seen.add(track)
        return {track for track in seen if self._tracks[track.key] is track}

    def _leader(self, track: Track) -> Finding:
        """One sample at the edge of a fault can look like another kind, so the kinds seen lately take a vote."""
        if len(track.newest) == 1 and not track.incident:
            return next(iter(track.newest.values()))
        kinds = [one for one in track.newest.values() if track.last_ns - one.sample.at_ns <= self._clear_ns(track)]
        persistent = [finding for finding in kinds if self._persisted(track, finding)]
        if not persistent:
            if track.incident:
                return track.latest
            return max(kinds, key=lambda finding: (track.votes[finding.kind], -PRECEDENCE.index(finding.kind)))
        most = max(track.votes[finding.kind] for finding in persistent)
        # A detector that sets its own persistence has done its own counting, and a hint has to win outright.
        share = {"direct": _CONTENDER_SHARE, "pattern": _CONTENDER_SHARE, "hint": 1}
        contenders = [
            one for one in persistent if one.samples_to_open or track.votes[one.kind] >= share[one.proof] * most
        ]
        return min(contenders, key=lambda finding: (finding.proof == "hint", PRECEDENCE.index(finding.kind)))

    def _persisted(self, track: Track, finding: Finding) -> bool:
        needed = finding.samples_to_open or self._settings.samples_to_open
        votes = track.votes[finding.kind]
        long_enough = finding.kind != "rule" and votes * finding.sample.interval_ns >= _PERSISTENT_NS
        return votes >= needed or long_enough

    def _clear_ns(self, track: Track) -> int:
        samples = 2 if track.kind == "rule" else self._settings.samples_to_resolve
        return max(samples * track.interval_ns - track.interval_ns // 2, track.latest.least_clear_ns)

    def _opens(self, track: Track, moment: Moment, reach: Reach, active: list[Track]) -> bool:
        """Whether it has persisted and done harm enough, and no other fault explains it or is about to."""
        now_ns, finding = moment.fabric.now_ns, track.latest
        # A snapshot or two is all there is to go on, and cannot show persistence.
        snapshot = moment.last and finding.proof == "direct" and len(self._moments) <= self._settings.samples_to_open
        if not (snapshot or self._persisted(track, finding)) or (
            finding.proof == "hint" and not reach.is_harmful(track)
        ):
            track.ready_ns = None
            return False
        others = [other for other in (*self._tracks.values(), *self._ended) if other is not track]
        opened = set(active)
        for cause in [other for other in others if other.incident or other in opened]:
            established = cause in opened or (
                cause.incident and (cause.severity != "info" or finding.proof != "direct")
            )
            if established and explains(cause, track, reach):
                cause.note(track)
                track.votes.clear()
                track.ready_ns = None
                return False
        track.ready_ns = now_ns if track.ready_ns is None else track.ready_ns
        # A cause that has shown itself gets the time that it needs to persist, if that is only seconds.
        samples = self._settings.samples_to_open + 1
        coming = any(
            not one.incident
            and now_ns - one.seen_ns <= one.interval_ns
            and now_ns - one.start_ns < samples * min(one.interval_ns, SECOND)
            and explains(one, track, reach)
            for one in others
        )
        return moment.last or (now_ns - track.ready_ns >= finding.grace_samples * moment.beat_ns and not coming)

    def _absorb(self, cause: Track, reach: Reach, now_ns: int) -> list[Incident]:
        """A cause that is found after its symptom takes over that incident, so nobody is alerted twice."""
        closed = []
        for track in [one for one in self._tracks.values() if one.incident and explains(cause, one, reach)]:
            cause.note(track)
            if cause.incident is None:
                cause.incident, cause.severity = track.incident, track.severity
                cause.start_ns, cause.jobs, cause.charged_ns = (
                    min(cause.start_ns, track.start_ns),
                    track.jobs,
                    track.charged_ns,
                )
                cause.symptoms |= track.symptoms
            else:
                told = track.describe(now_ns, resolved=True)
                action = f"Part of incident {cause.incident.id}; follow that."
                closed.append(told.model_copy(update={"action": action, "jobs": ()}))
            del self._tracks[track.key]
        return closed

    def _severity(self, track: Track, moment: Moment) -> Severity:
        finding = track.latest
        if track.kind in ("straggler", "tail_latency"):
            crippled = any((job.slowdown or _PAGING_SLOWDOWN) >= _PAGING_SLOWDOWN for job in track.jobs.values())
            return "page" if crippled and finding.severity != "info" else finding.severity
        if track.jobs:
            return "page"
        watched = any(job.baseline_ns for job in moment.jobs.by_name.values())
        if finding.proof != "direct" and watched and track.votes.total() < self._settings.harmless_samples:
            return "info"
        return "warn" if finding.proof == "hint" else finding.severity

    def _publish(self, track: Track, moment: Moment, active: list[Track]) -> Incident | None:
        now_ns, before = moment.fabric.now_ns, track.incident
        track.severity = max(track.severity, self._severity(track, moment), key=SEVERITY_RANK.__getitem__)
        revised = before is None or (before.kind, before.severity, before.key) != (
            track.kind,
            track.severity,
            track.key,
        )
        if not revised and now_ns - track.published_ns < _REPUBLISH_NS:
            return None
        faulty = [other.latest.drain for other in active if other is not track and other.latest.drain]
        if revised or faulty or track.drain_advice.endswith(OTHERS_COUNTED):
            track.drain_advice = drain_advice(moment, track.strongest[track.kind].drain, faulty)
        track.incident, track.published_ns = track.describe(now_ns), now_ns
        return track.incident

    def _resolve(self, moment: Moment, seen: set[Track]) -> list[Incident]:
        now_ns, resolved = moment.fabric.now_ns, []
        due = [(key, one) for key, one in self._tracks.items() if one.incident or now_ns > one.lapses_ns]
        for key, track in [item for item in due if item[1] not in seen]:
            if track.incident is None:
                if track.ready_ns is None:
                    del self._tracks[key]
                continue
            if still_unseen(track, moment):
                track.seen_ns = now_ns
                continue
            # Silence from the root is no recovery.
            recovered = clean_ns(track, moment) >= self._clear_ns(track)
            if recovered or now_ns - track.seen_ns >= self._settings.give_up_after:
                track.incident = track.describe(now_ns, resolved=True)
                if not recovered:
                    missing = (*track.incident.missing, "The root stopped reporting, so no recovery was seen.")
                    track.incident = track.incident.model_copy(update={"missing": missing})
                resolved.append(track.incident)
                self._ended.append(self._tracks.pop(key))
        return resolved
