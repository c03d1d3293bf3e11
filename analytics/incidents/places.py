"""Which jobs run at or beneath each device, and so which a fault can touch."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

import numpy as np

from fabricscope.analytics.detectors.finding import Snapshot
from fabricscope.analytics.incidents.track import Track
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.topology.wiring import NO_PEER, Wiring
from fabricscope.model.topology import HOST, LEAF, UNKNOWN, Ints

_MANY = 10_000


@dataclass(frozen=True)
class _Place:
    hosts: dict[int, str]
    """As the job had them."""
    own: set[int]
    above: set[int]
    """The switches that its hosts are cabled to, or else that the scheduler puts them under."""
    cabled: bool


@dataclass(frozen=True)
class _Extent:
    size: int
    """Of the fault's ports, symptoms, victims and devices, which only grow."""
    hosts: set[int]
    leaves: set[int]
    beyond: bool
    """It reaches above the leaves, or cannot be placed."""


class Places:
    """It is kept from snapshot to snapshot, until a job moves, a fault spreads or the wiring changes."""

    def __init__(self) -> None:
        self._wiring: tuple[ref[Wiring], int] | None = None
        self._devices, self._ids = 0, dict[str, int]()
        self._forget()

    def follow(self, snapshot: Snapshot) -> None:
        wiring, jobs = snapshot.wiring, snapshot.jobs.untimed | snapshot.jobs.by_name
        self._ids = wiring.device_ids
        if self._wiring != (now := (ref(wiring), len(wiring))):
            if self._wiring is None or self._wiring[0] != now[0] or self._devices != len(wiring.devices):
                self._forget()
            self._wiring, self._devices = now, len(wiring.devices)
            self._extents.clear()
        for name in [name for name, at in self._places.items() if name not in jobs or at.hosts is not jobs[name].hosts]:
            self._remove(name)
        for name in jobs.keys() - self._places.keys():
            self._add(name, _place(wiring, jobs[name].hosts, len(jobs[name].nodes) == 1), jobs[name])

    def touched_by(self, track: Track, wiring: Wiring) -> set[str]:
        """A job that cannot be placed may be anywhere."""
        extent = self._extent(track, wiring)
        at_hosts = (self._at[host] for host in extent.hosts & self._at.keys())
        beneath = (self._beneath[leaf] for leaf in extent.leaves & self._beneath.keys())
        return self._unplaced.union(self._spanning if extent.beyond else (), *at_hosts, *beneath)

    def jobs_on(self, hosts: Set[str]) -> set[str]:
        return {job for host in hosts for job in self._at.get(self._ids.get(host, NO_PEER), ())}

    def on_paths(self, track: Track, hosts: Set[str], wiring: Wiring, routed_over: bool) -> bool:
        """Whether the fault is at one of these hosts or, if traffic is routed over it, between them."""
        extent, place = self._extent(track, wiring), _place(wiring, dict(enumerate(hosts)))
        between = not place.own or extent.beyond or not extent.leaves.isdisjoint(place.above)
        return not extent.hosts.isdisjoint(place.own) or (routed_over and between)

    def _extent(self, track: Track, wiring: Wiring) -> _Extent:
        size = sum(map(len, (track.ports, track.whole, track.symptom_ports, track.victims, track.devices)))
        if (extent := self._extents.get(track)) is None or extent.size != size:
            extent = self._extents[track] = _extent(track, wiring, size)
        return extent

    def _forget(self) -> None:
        self._places: dict[str, _Place] = {}
        self._at: dict[int, tuple[str, ...]] = defaultdict(tuple)
        self._beneath: dict[int, tuple[str, ...]] = defaultdict(tuple)
        self._unplaced, self._spanning = set[str](), set[str]()
        self._extents: WeakKeyDictionary[Track, _Extent] = WeakKeyDictionary()

    def _add(self, name: str, place: _Place, job: Job) -> None:
        self._places[name] = place
        for jobs, devices in ((self._at, place.own), (self._beneath, place.above)):
            for device in devices:
                jobs[device] += (name,)
        # Within one server, it uses no link.
        alone = len(set(job.hosts.values())) == 1 and len(job.hosts) >= job.ranks > 1
        if len(job.nodes) == 1 or (alone and not place.own):
            return
        if not place.own:
            self._unplaced.add(name)
        if len(place.above) != 1 or not place.cabled:
            self._spanning.add(name)

    def _remove(self, name: str) -> None:
        place = self._places.pop(name)
        for jobs, devices in ((self._at, place.own), (self._beneath, place.above)):
            for device in devices:
                jobs[device] = tuple(other for other in jobs[device] if other != name)
        self._unplaced.discard(name)
        self._spanning.discard(name)


def _place(wiring: Wiring, hosts: dict[int, str], within_a_node: bool = False) -> _Place:
    own = wiring.nics_of(set(hosts.values()))
    cabled_to = set(wiring.peer_device[wiring.ports_on(own)].tolist()) - {NO_PEER}
    above = cabled_to or {leaf for host in own.tolist() for leaf in wiring.layout.parents.get(host, ())}
    return _Place(hosts, set(own.tolist()), set() if within_a_node else above, bool(cabled_to))


def _extent(track: Track, wiring: Wiring, size: int) -> _Extent:
    ids, names = wiring.device_ids, [*track.victims, *track.ports, *track.symptom_ports]
    ports = wiring.names.ids(names)
    # A name that is no port's stands for its device.
    bare = [ids.get(names[at][0], NO_PEER) for at in np.flatnonzero(ports < 0)]
    ports = np.concatenate([ports[ports >= 0], wiring.names.known_ids(track.whole)])
    ends = np.full((2, len(ports) + len(bare)), NO_PEER)
    ends[0], ends[1, : len(ports)] = np.append(wiring.device[ports], bare), wiring.peer_device[ports]
    tiers = np.where(ends == NO_PEER, UNKNOWN, wiring.tier[ends] if len(wiring.tier) else UNKNOWN)
    inner, at_leaf = ~(tiers == HOST).any(axis=0), tiers == LEAF
    # Who is beneath a leaf's uncabled port is unknown, unless the scheduler has told who is beneath the leaf.
    loose = (ends[1] == NO_PEER) & ~np.isin(ends[0], wiring.layout.listed_leaves)
    # A link between two leaves also carries the traffic of others.
    beyond = not (track.ports or track.whole or track.devices) or (inner & ((at_leaf.sum(axis=0) != 1) | loose)).any()
    leaves = {*_distinct(ends[at_leaf & inner]), *(ids[device] for device in track.devices if device in ids)}
    return _Extent(size, {*_distinct(ends[tiers == HOST]), *leaves}, leaves, bool(beyond))


def _distinct(devices: Ints) -> list[int]:
    """Counting is quicker than a set for a plane's worth, and far slower for a few."""
    found: list[int] = (np.flatnonzero(np.bincount(devices)) if len(devices) > _MANY else devices).tolist()
    return found
