"""Turns findings into incidents that open, change and resolve, each under one id."""

from collections.abc import Iterable

import numpy as np

from analytics.capacity import drain_verdict
from analytics.diagnosis.finding import Finding, Key, Moment
from analytics.diagnosis.folding import PRECEDENCE, explains
from analytics.diagnosis.impact import Reach
from analytics.diagnosis.jobs import Job
from analytics.diagnosis.settings import DiagnosisSettings
from analytics.diagnosis.track import Track
from fabricmodel.incident import SEVERITY_RANK, Incident, JobImpact, Severity
from fabricmodel.units import HOUR, MS, SECOND

# A kind that is more specific takes over once it has this share of the leading kind's samples.
_CONTENDER_SHARE = 0.5
# Details such as cost and victims are published again this often, in event time.
_REPUBLISH_NS = 5 * SECOND
# Senders that DCQCN has throttled take this long to find their rates again.
_RECOVERY_NS = 20 * MS


class Tracker:
    def __init__(self, settings: DiagnosisSettings) -> None:
        self._settings = settings
        self._tracks: dict[Key, Track] = {}
        self._ended: list[Track] = []
        """Resolved lately. Queues drain and tails linger, and they still explain that."""

    @property
    def open(self) -> list[Incident]:
        return [track.incident for track in self._tracks.values() if track.incident]

    def observe(self, moment: Moment, findings: Iterable[Finding]) -> list[Incident]:
        """The incidents that changed."""
        now_ns = moment.fabric.now_ns
        seen = self._add(findings, now_ns)
        if not self._tracks:
            return []
        reach = Reach(moment)
        self._ended = [
            track for track in self._ended if now_ns - track.seen_ns <= max(2 * self._clear_ns(track), _RECOVERY_NS)
        ]
        ordered = sorted(seen, key=lambda track: (PRECEDENCE.index(track.kind), -track.harm, track.key))
        changed: list[Incident] = []
        standing: list[Track] = []
        for track in ordered:
            if self._stands(track, moment, reach, standing):
                standing.append(track)
                changed += self._absorb(track, reach, now_ns) if track.incident is None else []
        self._count_losses(moment, reach, standing)
        for track in standing:
            changed += self._publish(track, moment, reach)
        return changed + self._resolve(moment, seen)

    def refresh(self, now_ns: int) -> list[Incident]:
        """The open incidents, with their details brought up to date."""
        for track in self._tracks.values():
            track.incident = track.incident and track.describe(now_ns)
        return self.open

    def resume(self, still_open: list[Incident], interval_ns: int) -> None:
        """After a look-back: only these incidents are open, and they keep their ids."""
        for track in self._tracks.values():
            track.incident = None
        for incident in still_open:
            if incident.key not in self._tracks:
                self._tracks[incident.key] = Track.stand_in(incident, interval_ns)
            self._tracks[incident.key].resume(incident)

    def _add(self, findings: Iterable[Finding], now_ns: int) -> list[Track]:
        by_key: dict[Key, list[Finding]] = {}
        for finding in findings:
            by_key.setdefault(finding.key, []).append(finding)
        for key, found in by_key.items():
            found.sort(key=lambda finding: finding.weight)
            if key not in self._tracks:
                sample, onset_ns = found[-1].sample, found[-1].onset_ns
                self._tracks[key] = Track(
                    found[-1], sample.at_ns - sample.interval_ns if onset_ns is None else onset_ns
                )
            track = self._tracks[key]
            for finding in found:
                track.add(finding, now_ns)
            newest = {**track.strongest, track.kind: track.latest, **{finding.kind: finding for finding in found}}
            track.latest = self._leader(track, list(newest.values()))
        return [self._tracks[key] for key in by_key]

    def _leader(self, track: Track, kinds: list[Finding]) -> Finding:
        """One sample at the edge of a fault can look like another kind, so the kind goes by vote."""
        persistent = [finding for finding in kinds if self._persisted(track, finding)]
        if not persistent:
            return max(kinds, key=lambda finding: (track.votes[finding.kind], -PRECEDENCE.index(finding.kind)))
        most = max(track.votes[finding.kind] for finding in persistent)
        # A detector that needs fewer samples has done its own counting.
        contenders = [
            one for one in persistent if one.samples_to_open or track.votes[one.kind] >= _CONTENDER_SHARE * most
        ]
        return min(contenders, key=lambda finding: PRECEDENCE.index(finding.kind))

    def _persisted(self, track: Track, finding: Finding) -> bool:
        return track.votes[finding.kind] >= (finding.samples_to_open or self._settings.samples_to_open)

    def _clear_ns(self, track: Track) -> int:
        samples = 2 if track.kind == "rule" else self._settings.samples_to_resolve
        return max(samples * track.interval_ns - track.interval_ns // 2, track.latest.least_clear_ns)

    def _stands(self, track: Track, moment: Moment, reach: Reach, standing: list[Track]) -> bool:
        """Whether it is an incident: it has persisted, and no other fault explains it or is about to."""
        if track.incident:
            return True
        if not self._persisted(track, track.latest):
            return False
        causes = [
            other
            for other in (*self._tracks.values(), *self._ended)
            if other is not track and explains(other, track, reach)
        ]
        for cause in causes:
            if cause.incident or cause in standing:
                cause.note(track)
                track.votes.clear()
                track.ready_ns = None
                return False
        track.ready_ns = moment.fabric.now_ns if track.ready_ns is None else track.ready_ns
        waited = moment.fabric.now_ns - track.ready_ns
        samples = self._settings.samples_to_open
        coming = (
            moment.fabric.now_ns - one.seen_ns < one.interval_ns and waited < samples * one.interval_ns
            for one in causes
        )
        return moment.last or not any(coming)

    def _absorb(self, cause: Track, reach: Reach, now_ns: int) -> list[Incident]:
        """A cause that is found after its symptom takes over that incident, so nobody is alerted twice."""
        closed = []
        for track in [one for one in self._tracks.values() if one.incident and explains(cause, one, reach)]:
            cause.note(track)
            if cause.incident is None:
                cause.incident, cause.severity = track.incident, track.severity
                cause.start_ns, cause.jobs = min(cause.start_ns, track.start_ns), track.jobs
                cause.symptoms |= track.symptoms
            else:
                told = track.describe(now_ns, resolved=True)
                action = f"Part of incident {cause.incident.id}; follow that."
                closed.append(told.model_copy(update={"action": action, "jobs": ()}))
            del self._tracks[track.key]
        return closed

    def _count_losses(self, moment: Moment, reach: Reach, standing: list[Track]) -> None:
        """Faults that touch one job share its loss, so that the GPU-hours of all incidents add up."""
        now_ns = moment.fabric.now_ns
        for name, job in moment.jobs.by_name.items():
            tracks = [track for track in standing if name in reach.jobs(track) and job.ran_at(track.start_ns)]
            for track in tracks:
                lost = self._lost_share(track, job, now_ns)
                if not lost:
                    continue
                before = track.jobs.get(name)
                since_ns = track.charged_ns.get(name, track.start_ns if before is None else moment.fabric.since_ns)
                hours = job.ranks * lost * max(0, now_ns - since_ns) / HOUR / len(tracks)
                track.charged_ns[name] = now_ns
                worst = [1 / (1 - lost) if lost < 1 else None, *([before.slowdown] if before else [])]
                track.jobs[name] = JobImpact(
                    job=name,
                    gpus=job.ranks,
                    slowdown=None if None in worst else round(max(one or 0 for one in worst), 3),
                    gpu_hours_lost=hours + ((before.gpu_hours_lost or 0) if before else 0),
                )

    def _lost_share(self, track: Track, job: Job, now_ns: int) -> float | None:
        """The share of the job's time that is being lost."""
        if track.latest.lost_share is not None:
            return track.latest.lost_share
        if job.stalled(now_ns):
            return 1.0 if job.waiting or track.victims else None
        slowdown = job.slowdown()
        return 1 - 1 / slowdown if slowdown and slowdown >= self._settings.jobs_suffer_above else None

    def _severity(self, track: Track, moment: Moment, reach: Reach) -> Severity:
        finding = track.latest
        if track.jobs and track.kind not in ("straggler", "tail_latency"):
            return "page"
        if any(job.slowdown is None or job.slowdown >= 2 for job in track.jobs.values()):
            return "page" if finding.severity != "info" else "warn"
        if finding.judge_by_jobs and track.votes.total() < self._settings.harmless_samples:
            watched = [job for job in moment.jobs.by_name.values() if job.baseline_ns]
            return "info" if watched else finding.severity
        return finding.severity

    def _publish(self, track: Track, moment: Moment, reach: Reach) -> list[Incident]:
        now_ns, before = moment.fabric.now_ns, track.incident
        track.severity = max(track.severity, self._severity(track, moment, reach), key=SEVERITY_RANK.__getitem__)
        finding = track.strongest[track.kind]
        revised = before is None or (before.kind, before.severity, before.key) != (
            track.kind,
            track.severity,
            track.key,
        )
        if not revised and now_ns - track.published_ns < _REPUBLISH_NS:
            return []
        if revised:
            track.drain_advice = _drain_advice(moment, finding)
        track.incident, track.published_ns = track.describe(now_ns), now_ns
        return [track.incident]

    def _resolve(self, moment: Moment, seen: list[Track]) -> list[Incident]:
        now_ns, resolved = moment.fabric.now_ns, []
        for key, track in [item for item in self._tracks.items() if item[1] not in seen]:
            # An unconfirmed fault has to come back soon to count as the same one.
            clear_ns = self._clear_ns(track)
            if track.incident is None:
                if now_ns - track.seen_ns > max(2.5 * track.interval_ns, track.latest.least_clear_ns):
                    del self._tracks[key]
                continue
            # Silence from the root is no recovery.
            unheard = now_ns - track.seen_ns >= self._settings.give_up_after
            if unheard or _clean_ns(track, moment) >= clear_ns:
                track.incident = track.describe(now_ns, resolved=True)
                if unheard and _clean_ns(track, moment) < clear_ns:
                    missing = (*track.incident.missing, "The root stopped reporting, so no recovery was seen.")
                    track.incident = track.incident.model_copy(update={"missing": missing})
                resolved.append(track.incident)
                self._ended.append(self._tracks.pop(key))
        return resolved


def _clean_ns(track: Track, moment: Moment) -> int:
    """For how long the root has reported without showing the fault."""
    root, now_ns = track.latest.root, moment.fabric.now_ns
    port = moment.wiring.port_ids.get((str(root.device), str(root.port)))
    job = moment.jobs.by_name.get(str(root.job))
    if track.kind == "rule" or (job and job.ended_ns is not None and job.ended_ns <= now_ns):
        return now_ns - track.seen_ns
    if job:
        return job.last_ns - track.last_ns
    if port is None or moment.fabric.down[port] or moment.wiring.retired[moment.wiring.device[port]]:
        return now_ns - track.seen_ns
    return moment.fabric.sampled_ns(port) - track.last_ns


def _drain_advice(moment: Moment, finding: Finding) -> str:
    if finding.drain is None:
        return ""
    fabric, cabled = moment.fabric, moment.wiring.topology.n_ports
    gbps = np.fmax(moment.memory.normal("utilization") * fabric.speed_gbps, fabric.gbps)
    return drain_verdict(moment.wiring.topology, gbps[:cabled], fabric.down[:cabled], *finding.drain)
