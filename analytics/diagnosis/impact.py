"""Joins a fault to the jobs that it can touch, through placement and the topology."""

from functools import cached_property

import numpy as np

from analytics.diagnosis.finding import Moment
from analytics.diagnosis.jobs import Job
from analytics.diagnosis.places import Places
from analytics.diagnosis.track import Track

# Crowding that begins within this many samples of a bottleneck, or of the end of a pause, belongs to it.
_TOGETHER_SAMPLES = 10
# A port whose normal load is below this has no traffic to lose.
_IDLE = 0.01
# Traffic that leaves a plane adds to another, and both ends of a flow move, so a lost link counts this many times.
_IMBALANCE_A_LOSS = 4


class Reach:
    """Answers for one moment."""

    def __init__(self, moment: Moment, places: Places, suffer_above: float) -> None:
        self._moment, self._wiring, self._suffer_above = moment, moment.wiring, suffer_above
        self._places = places
        self._jobs: dict[int, set[str]] = {}

    @cached_property
    def watches_jobs(self) -> bool:
        return any(job.baseline_ns for job in self._moment.jobs.by_name.values())

    def jobs(self, track: Track) -> set[str]:
        """The jobs whose traffic may cross the fault or its victims. A job that cannot be placed may be any."""
        if id(track) not in self._jobs:
            self._jobs[id(track)] = self._find_jobs(track)
        return self._jobs[id(track)]

    def suffering(self, track: Track) -> set[str]:
        """Those of its jobs that are losing time."""
        known = self._moment.jobs.by_name
        # Usually no job is slow, and then it does not matter where the fault is.
        losing = self._losing if track.latest.lost_share is None else known.keys()
        return {
            name
            for name in (losing & self.jobs(track) if losing else ())
            if known[name].ran_at(track.start_ns) and self.lost_share(track, known[name])
        }

    def lost_share(self, track: Track, job: Job) -> float:
        if track.latest.lost_share is not None:
            return track.latest.lost_share
        if job.stalled(self._moment.fabric.now_ns):
            # A job that is silent and waits for nothing may simply have ended.
            return float(job.waiting or (track.latest.proof == "direct" and bool(track.victims)))
        slowdown = job.slowdown() or 1
        return 1 - 1 / slowdown if slowdown >= self._suffer_above else 0

    def is_harmful(self, track: Track) -> bool:
        """Whether a job's transfers suffer; without jobs to ask, whether the port carries less than it used to."""
        known = self._moment.jobs.by_name
        if self.watches_jobs:
            return any(known[name].transfer_slowdown >= self._suffer_above for name in self.suffering(track))
        ports = self._wiring.names.known_ids(track.latest.ports)
        load, normal = self._moment.fabric.utilization[ports], self._moment.memory.normal("utilization")[ports]
        return bool(((load * self._suffer_above < normal) & (normal >= _IDLE)).any())

    def unreachable(self, track: Track) -> set[str]:
        """Devices that the fault has taken down or cut off."""
        return {*track.devices, *(device for device, port in track.victims if port is None)}

    def shares_a_device(self, one: Track, other: Track) -> bool:
        return not one.port_devices.isdisjoint(other.port_devices)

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
        lost = np.union1d(own, self._moment.fabric.down_ports)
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

    def _find_jobs(self, track: Track) -> set[str]:
        known = self._moment.jobs.by_name
        if track.latest.root.job is not None:
            return {track.latest.root.job} & known.keys()
        if track.kind in ("telemetry_gap", "rule") or not known:
            return set()
        return self._places.touched_by(track, self._wiring)

    @cached_property
    def _losing(self) -> set[str]:
        now_ns, known = self._moment.fabric.now_ns, self._moment.jobs.by_name
        return {
            name for name, job in known.items() if job.stalled(now_ns) or (job.slowdown() or 1) >= self._suffer_above
        }
