"""Joins a fault to the jobs that it can touch, through placement and the topology."""

from functools import cached_property

import numpy as np

from analytics.diagnosis.finding import Moment
from analytics.diagnosis.jobs import Job
from analytics.diagnosis.track import Track
from fabricmodel.topology import HOST, LEAF

# Crowding that begins within this many samples of a bottleneck, or of the end of a pause, belongs to it.
_TOGETHER_SAMPLES = 10


class Reach:
    """Answers for one moment."""

    def __init__(self, moment: Moment, suffer_above: float) -> None:
        self._moment, self._wiring, self._suffer_above = moment, moment.wiring, suffer_above
        self._jobs: dict[int, set[str]] = {}

    def jobs(self, track: Track) -> set[str]:
        """The jobs whose traffic may cross the fault or its victims. A job that cannot be placed may be any."""
        if id(track) not in self._jobs:
            self._jobs[id(track)] = self._find_jobs(track)
        return self._jobs[id(track)]

    def suffering(self, track: Track) -> set[str]:
        """Those of its jobs that are losing time."""
        known = self._moment.jobs.by_name
        return {
            name
            for name in self.jobs(track)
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
        if any(job.baseline_ns for job in known.values()):
            return any(known[name].transfer_slowdown >= self._suffer_above for name in self.suffering(track))
        ports = [self._wiring.port_ids[name] for name in track.latest.ports if name in self._wiring.port_ids]
        load, normal = self._moment.fabric.utilization[ports], self._moment.memory.normal("utilization")[ports]
        return bool((load * self._suffer_above < normal).any())

    def unreachable(self, track: Track) -> set[str]:
        """Devices that the fault has taken down or cut off."""
        return {*track.devices, *(device for device, port in track.victims if port is None)}

    def shares_a_device(self, one: Track, other: Track) -> bool:
        return bool({device for device, _ in one.ports} & {device for device, _ in other.ports})

    def feeds(self, crowded: Track, bottleneck: Track) -> bool:
        """Whether traffic for the bottleneck could cross the crowded link, and the two began together."""
        if self.shares_a_device(crowded, bottleneck):
            return True
        near = _TOGETHER_SAMPLES * bottleneck.interval_ns + bottleneck.latest.least_clear_ns
        together = crowded.start_ns <= bottleneck.start_ns + near or bottleneck.last_ns <= crowded.start_ns + near
        if not together or (bottleneck.kind == crowded.kind == "ecmp_collision"):
            return False
        wiring, root = self._wiring, crowded.latest.root
        port = wiring.port_ids.get((str(root.device), str(root.port)))
        # Any uplink may lead there, but a link that goes down leads only to the switch below it.
        return port is not None and bool(
            wiring.peer_tier[port] >= wiring.port_tier[port] or bottleneck.kind == "overload"
        )

    def _find_jobs(self, track: Track) -> set[str]:
        known = self._moment.jobs.by_name
        if track.latest.root.job is not None:
            return {track.latest.root.job} & known.keys()
        if track.kind in ("telemetry_gap", "rule"):
            return set()
        wiring, ids = self._wiring, self._wiring.device_ids
        hosts, leaves, beyond = set[int](), set[int](), not (track.ports or track.devices)
        for name in (*track.ports, *track.victims):
            port = wiring.port_ids.get((name[0], name[1] or ""))
            ends = [int(wiring.device[end]) for end in wiring.ends(port)] if port is not None else []
            ends = ends or ([ids[name[0]]] if name[0] in ids else [])
            tiers = wiring.tier[ends]
            hosts.update(np.array(ends)[tiers == HOST].tolist())
            if HOST not in tiers:
                leaves.update(np.array(ends)[tiers == LEAF].tolist())
                beyond |= LEAF not in tiers or len(ends) == 1
        leaves.update(ids[device] for device in track.devices if device in ids)
        hosts |= leaves
        return {
            job
            for job, (own, above) in self._places.items()
            if not own or own & hosts or above & leaves or (beyond and len(above) != 1)
        }

    @cached_property
    def _places(self) -> dict[str, tuple[set[int], set[int]]]:
        """Each job's hosts, and the switches that they are cabled to."""
        wiring, places = self._wiring, {}
        for name, job in self._moment.jobs.by_name.items():
            hosts = {device for host in set(job.hosts.values()) for device in wiring.nics_of(host)}
            uplinks = wiring.cabled & np.isin(wiring.device, list(hosts))
            places[name] = hosts, set(wiring.peer_device[uplinks].tolist())
        return places
