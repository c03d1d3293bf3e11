"""What a fault can touch: which jobs and paths cross it, by placement and topology, and whether it is in use."""

from collections.abc import Set
from functools import cached_property

import numpy as np

from fabricscope.analytics.detectors.finding import Snapshot
from fabricscope.analytics.detectors.registry import FABRIC, OF_CABLES, OUTAGES, STOPPAGES, kind_of
from fabricscope.analytics.incidents.places import Places
from fabricscope.analytics.incidents.track import Track
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.jobs.steps import PACE_STEPS
from fabricscope.model.topology import Ints

# Crowding that begins within this many samples of a bottleneck, or of the end of a pause, belongs to it.
_TOGETHER_SAMPLES = 10
# A port whose normal load is below the first has no traffic to lose. Below the second, it has only protocols' chatter.
_IDLE, _UNUSED = 0.01, 1e-4
# Traffic that leaves a plane adds to another, and both ends of a flow move, so a lost link counts this many times.
_IMBALANCE_A_LOSS = 4


class Reach:
    """Answers for one snapshot."""

    def __init__(self, snapshot: Snapshot, places: Places, suffer_above: float) -> None:
        self._snapshot, self._wiring, self.suffer_above = snapshot, snapshot.wiring, suffer_above
        self.now_ns, self._places = snapshot.fabric.now_ns, places
        self._jobs: dict[Track, set[str]] = {}

    def job(self, name: str | None) -> Job | None:
        return self._snapshot.jobs.by_name.get(name) if name is not None else None

    def jobs(self, track: Track) -> set[str]:
        """Those whose traffic may cross the fault, its victims or its symptoms. One that cannot be placed may."""
        if track not in self._jobs:
            self._jobs[track] = self._find_jobs(track)
        return self._jobs[track]

    def untimed_jobs(self, track: Track) -> list[Job]:
        """The jobs that it can hurt unseen, since they are known only from their placement."""
        untimed = self._snapshot.jobs.untimed
        if not untimed or (track.kind not in FABRIC and not _hurts_its_host(track)):
            return []
        names = self.jobs(track) if self.carries_traffic(track) else self._places.jobs_on(self.unreachable(track))
        return [untimed[name] for name in sorted(names & untimed.keys())]

    def is_watched(self, track: Track) -> bool:
        """Whether harm from it would show in the timings of jobs."""
        return self._watches_jobs and not self.untimed_jobs(track)

    @cached_property
    def losing(self) -> dict[str, Job]:
        """The jobs that are stalled, or slower than their own work accounts for. Usually there are none."""
        jobs = self._snapshot.jobs.by_name.items()
        return {name: job for name, job in jobs if job.slowdown >= self.suffer_above or job.stalled(self.now_ns)}

    def slowed_by(self, track: Track) -> list[Job]:
        """The jobs that cross it and are losing time in their transfers."""
        near = [self.losing[name] for name in sorted(self.losing.keys() & self.jobs(track))] if self.losing else []
        return [job for job in near if (job.transfer_slowdown or 1) >= self.suffer_above and self.may_slow(track, job)]

    def may_slow(self, track: Track, job: Job) -> bool:
        """Whether the job is losing time in a way that this fault of the fabric can cause, and crosses it."""
        if track.kind not in FABRIC or job.name not in self.jobs(track) or not job.ran_at(track.start_ns):
            return False
        if track.latest.effects == ():
            return False
        if not job.stalled(self.now_ns):
            able = job.slow_transfers_in(PACE_STEPS) is not False
        elif job.waiting:
            able = not job.wait.absent or {job.hosts.get(rank) for rank in job.wait.absent} <= self.unreachable(track)
        else:  # it may simply have ended, or be saving a checkpoint
            able = track.latest.proof == "direct" and bool(track.victims) and track.kind != "slow_receiver"
        return able and self.carries_traffic(track)

    def is_recent(self, track: Track, job: Job) -> bool:
        """Whether it began or changed so lately that a slowdown of this job may only now be showing."""
        return self.now_ns <= track.explains_until(track.interval_ns, job.baseline_ns or 0)

    def carries_traffic(self, track: Track) -> bool:
        """Whether anything was using the part. If no counter can tell, it was."""
        track.in_use = track.in_use or self._is_in_use(track)
        return track.in_use

    def carries_less(self, track: Track) -> bool:
        """Whether its ports carry less than they used to."""
        ports = self._wiring.names.known_ids(track.latest.ports)
        load, normal = self._snapshot.fabric.utilization[ports], self._snapshot.fabric.normal("utilization")[ports]
        return bool(((load * self.suffer_above < normal) & (normal >= _IDLE)).any())

    def unreachable(self, track: Track) -> set[str]:
        """Devices that the fault has taken down or cut off."""
        if track.kind not in OUTAGES:
            return set()
        return {*track.devices, *(device for device, port in track.victims if port is None)}

    def is_cabled(self, track: Track) -> bool:
        """Whether the topology knows where it is."""
        return bool(track.whole) or bool(self._wiring.cabled[self._wiring.names.known_ids(track.ports)].any())

    def only_at_hosts(self, track: Track) -> set[str]:
        """Its hosts, if it is of their links alone."""
        ports, wiring = self._wiring.names.known_ids(track.ports), self._wiring
        if track.whole or not (wiring.on_host[ports] | wiring.faces_host[ports]).all():
            return set()
        return {wiring.devices[device] for device in wiring.device[ports[wiring.on_host[ports]]].tolist()}

    def shares_a_device(self, one: Track, other: Track) -> bool:
        return not one.port_devices.isdisjoint(other.port_devices)

    def shares_a_job(self, one: Track, other: Track) -> bool:
        """If no known job crosses one of them, its traffic may be anybody's."""
        ours, theirs = self.jobs(one), self.jobs(other)
        return not (ours and theirs and ours.isdisjoint(theirs))

    def lies_between(self, track: Track, hosts: Set[str]) -> bool:
        """Whether paths between these hosts may cross it."""
        if track.latest.standing:
            return not self.unreachable(track).isdisjoint(hosts)
        return self._places.on_paths(track, hosts, self._wiring, self.carries_traffic(track))

    def feeds(self, crowded: Track, bottleneck: Track) -> bool:
        """Whether traffic for the bottleneck could cross the crowded link, and the two began together."""
        if self.shares_a_device(crowded, bottleneck):
            return True
        near = _TOGETHER_SAMPLES * bottleneck.interval_ns + bottleneck.latest.least_clear_ns
        together = crowded.start_ns <= bottleneck.start_ns + near or bottleneck.last_ns <= crowded.start_ns + near
        if not together or (bottleneck.kind == crowded.kind == "ecmp_collision"):
            return False
        wiring, root = self._wiring, crowded.latest.root
        port = wiring.names.id(root.device, root.port)
        # Any uplink may lead there, but a link that goes down leads only to the switch below it.
        return port is not None and bool(
            wiring.peer_tier[port] >= wiring.port_tier[port] or bottleneck.kind == "overload"
        )

    def unbalances(self, outage: Track, imbalance: Track) -> bool:
        """Whether the outage is in a plane that carries too little, and has lost links enough to account for it."""
        wiring, finding = self._wiring, imbalance.latest
        names, plane_of = wiring.layout.planes
        own = np.concatenate([wiring.names.known_ids(outage.ports), wiring.names.known_ids(outage.whole)])
        lost = np.union1d(own, self._snapshot.fabric.down_ports)
        own, lost = own[wiring.cabled[own]], lost[wiring.cabled[lost]]
        odd, others = float(finding.evidence[0].value), float(finding.evidence[0].normal or 0)
        for plane in np.unique(plane_of[wiring.device[own]]).tolist():
            if plane < 0 or (names[plane] == finding.root.plane) != (odd < others):
                continue
            to_hosts = wiring.faces_host[lost[plane_of[wiring.device[lost]] == plane]]
            hosts = len(wiring.layout.plane_links[plane])
            share = max(
                to_hosts.sum() / max(1, hosts), (~to_hosts).sum() / max(1, wiring.layout.plane_ports[plane] - hosts)
            )
            if _IMBALANCE_A_LOSS * share >= 1 - min(odd, others) / max(odd, others):
                return True
        return False

    @cached_property
    def _watches_jobs(self) -> bool:
        return any(job.measured for job in self._snapshot.jobs.by_name.values())

    def _find_jobs(self, track: Track) -> set[str]:
        jobs = self._snapshot.jobs
        if track.latest.root.job is not None:
            return {track.latest.root.job} & jobs.by_name.keys()
        if not (jobs.by_name or jobs.untimed) or track.kind in ("rule", "telemetry_gap", "tail_latency"):
            return set()
        if track.kind not in FABRIC:
            return self._places.jobs_on(track.places)
        return self._places.touched_by(track, self._wiring)

    def _is_in_use(self, track: Track) -> bool:
        finding = track.latest
        if finding.standing:
            return False
        if finding.proof != "direct" or track.kind not in OUTAGES | OF_CABLES | STOPPAGES:
            return True
        ports: Ints = self._wiring.names.known_ids(finding.ports)
        fabric, usual = self._snapshot.fabric, self._snapshot.fabric.normal("utilization")
        if track.in_use is not None and not fabric.is_detailed(ports).any():
            return track.in_use
        load = np.fmax(usual[ports], fabric.utilization[ports])
        if np.isnan(load).all() or (load >= _UNUSED).any():
            return True
        if track.kind in STOPPAGES:
            return len(track.victims) > 1 or not (fabric.peak[ports] == 0).any() or bool((fabric.peak[ports] > 0).any())
        return bool(self._places.jobs_on(self.unreachable(track)))


def _hurts_its_host(track: Track) -> bool:
    return bool(kind_of(track.kind).explains) and track.latest.effects != ()
