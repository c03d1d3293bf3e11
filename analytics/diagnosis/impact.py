"""Joins a fault to the jobs that it can touch, through placement and the topology."""

from dataclasses import dataclass
from functools import cached_property
from weakref import ref

import numpy as np

from analytics.diagnosis.finding import Moment
from analytics.diagnosis.jobs import Job
from analytics.diagnosis.track import Track
from analytics.diagnosis.wiring import NO_PEER, Wiring
from fabricmodel.topology import HOST, LEAF, UNKNOWN, Ints

# Crowding that begins within this many samples of a bottleneck, or of the end of a pause, belongs to it.
_TOGETHER_SAMPLES = 10
# A port whose normal load is below this has no traffic to lose.
_IDLE = 0.01


@dataclass(frozen=True)
class _Place:
    hosts: dict[int, str]
    """As the job had them."""
    own: set[int]
    above: set[int]
    """The switches that its hosts are cabled to."""


class Places:
    """Where each job runs. It is kept from moment to moment, until the job moves or the wiring changes."""

    def __init__(self) -> None:
        self._wiring: tuple[ref[Wiring], int] | None = None
        self._places: dict[str, _Place] = {}

    def of(self, moment: Moment) -> dict[str, _Place]:
        wiring, before = moment.wiring, self._places
        if self._wiring != (now := (ref(wiring), len(wiring.devices))):
            self._wiring, before = now, {}
        self._places = {
            name: before[name] if name in before and before[name].hosts is job.hosts else _place(wiring, job)
            for name, job in moment.jobs.by_name.items()
        }
        return self._places


def _place(wiring: Wiring, job: Job) -> _Place:
    own = wiring.nics_of(set(job.hosts.values()))
    ports = wiring.ports_on(own)
    above = wiring.devices_with(ports[wiring.cabled[ports]] ^ 1)
    return _Place(job.hosts, set(own.tolist()), set(np.flatnonzero(above).tolist()))


class Reach:
    """Answers for one moment."""

    def __init__(self, moment: Moment, places: Places, suffer_above: float) -> None:
        self._moment, self._wiring, self._suffer_above = moment, moment.wiring, suffer_above
        self._known_places = places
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

    def _find_jobs(self, track: Track) -> set[str]:
        known = self._moment.jobs.by_name
        if track.latest.root.job is not None:
            return {track.latest.root.job} & known.keys()
        if track.kind in ("telemetry_gap", "rule") or not known:
            return set()
        wiring, ids, latest = self._wiring, self._wiring.device_ids, track.latest.ports
        names = [*track.victims, *(track.ports - latest if len(track.ports) > len(latest) else ())]
        ports = wiring.names.ids(names)
        # A name that is no port's stands for its device.
        bare = [ids.get(names[at][0], NO_PEER) for at in np.flatnonzero(ports < 0)]
        ports = np.concatenate([ports[ports >= 0], wiring.names.known_ids(latest)])
        ends = np.full((2, len(ports) + len(bare)), NO_PEER)
        ends[0], ends[1, : len(ports)] = np.append(wiring.device[ports], bare), wiring.peer_device[ports]
        tiers = np.where(ends == NO_PEER, UNKNOWN, wiring.tier[ends] if len(wiring.tier) else UNKNOWN)
        inner, at_leaf = ~(tiers == HOST).any(axis=0), tiers == LEAF
        beyond = not (track.ports or track.devices) or (inner & (~at_leaf.any(axis=0) | (ends[1] == NO_PEER))).any()
        leaves = {*_distinct(ends[at_leaf & inner]), *(ids[device] for device in track.devices if device in ids)}
        hosts = {*_distinct(ends[tiers == HOST]), *leaves}
        return {
            job
            for job, place in self._places.items()
            if not place.own
            or (beyond and len(place.above) != 1)
            or not (place.own.isdisjoint(hosts) and place.above.isdisjoint(leaves))
        }

    @cached_property
    def _places(self) -> dict[str, _Place]:
        return self._known_places.of(self._moment)

    @cached_property
    def _losing(self) -> set[str]:
        now_ns, known = self._moment.fabric.now_ns, self._moment.jobs.by_name
        return {
            name for name, job in known.items() if job.stalled(now_ns) or (job.slowdown() or 1) >= self._suffer_above
        }


def _distinct(devices: Ints) -> list[int]:
    return np.flatnonzero(np.bincount(devices)).tolist()
