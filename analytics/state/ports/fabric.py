"""The fabric at one snapshot, as detectors see it. Index a measure by the ids of ports. NaN is unknown."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabricscope.analytics.state.arrays import Reals
from fabricscope.analytics.state.ports.latest import ROW
from fabricscope.analytics.state.ports.links import UNSAID
from fabricscope.analytics.state.ports.measures import Measures
from fabricscope.analytics.state.ports.signals import Sources
from fabricscope.ingest.counters.series import NEVER
from fabricscope.ingest.wire.digest_tables import LOADS, PORT_SIGNALS, PORT_TABLES
from fabricscope.model.keys import ABSENT, distinct, place_of
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import MINUTE, SECOND

_LOADED, _FEW_ENTRIES = 0.9, 2048
_NONE: Ints = np.empty(0, np.int64)
_NORMALS = {"paused": "paused_fraction"}
_BACKED_UP = [ROW[one.name] for one in PORT_SIGNALS if one.table == "queues" and one.over_time == "rate"]
_BACKED_UP = [row for row in _BACKED_UP if row not in (ROW[name] for name in LOADS)]


@dataclass(frozen=True)
class Sample:
    at_ns: int
    interval_ns: int


class Measure:
    def __init__(self, fabric: "Fabric", pick: Callable[[Measures], Any]) -> None:
        self._fabric, self._pick = fabric, pick

    def __getitem__(self, ports: Any) -> Any:
        return self._fabric.look_up(self._pick, ports) if np.size(ports) else np.empty(0, np.float32)


class _Measured:
    """A fabric keeps nothing that refers back to it, so that its arrays are freed as soon as its snapshot is over."""

    def __init__(self, name: str) -> None:
        self._pick = attrgetter(name)

    def __get__(self, fabric: "Fabric", _: type) -> Measure:
        return Measure(fabric, self._pick)


class Fabric:
    """It may have millions of ports, of which few are abnormal. So begin from its lists of ports, and scan nothing.

    Measures of queues cover a port's lossless queues, or only `queue` if that is given.
    """

    speed_gbps, reported_gbps = _Measured("speed_gbps"), _Measured("reported_gbps")
    """The first is nominal, or as the port reports it where the topology does not say."""
    gbps, utilization = _Measured("gbps"), _Measured("utilization")
    """What a port sends in all classes, by its own count or else by its peer's."""
    lossless_gbps, training_gbps, other_gbps = (
        _Measured("lossless_gbps"),
        _Measured("training_gbps"),
        _Measured("other_gbps"),
    )
    timed_pause = _Measured("timed_pause")
    """The share of time that an egress was held, as either end of its link measured it."""
    paused = _Measured("paused")
    """`timed_pause`, or where no end measures time, the most that the frames counted could have held it."""
    pausing = _Measured("pausing")
    """The share of time that a port held its neighbour."""
    peak, other_peak, previous_depth = _Measured("peak"), _Measured("other_peak"), _Measured("previous_depth")
    queue_delay_ns, ecn_fraction = _Measured("queue_delay_ns"), _Measured("ecn_fraction")
    usual_share = _Measured("usual_share")

    def __init__(self, sources: Sources, since_ns: int, signals: Set[str], queue: int | None = None) -> None:
        self._of, self._signals, self.queue = sources, signals, queue
        self.wiring, self.links, self.devices = sources.wiring, sources.links, sources.devices
        self.now_ns, self.since_ns = sources.now_ns, since_ns
        """The second is the time of the previous snapshot."""
        self.interval_ns = sources.usual_ns
        """The usual time between samples."""
        self.beat_ns = min(self.interval_ns, SECOND)
        """A sample, or a second of a longer one."""
        self.down, self.down_ports = self.links.down, self.links.down_ports
        latest = sources.latest
        self._entries = np.flatnonzero((latest.stands_until_ns >= self.now_ns) | latest.in_a_fault)
        self._elsewhere: dict[bytes, Measures] = {}

    @cached_property
    def _notable(self) -> Measures:
        """Worked out together. While the entries are few, that is cheaper for all of them than to pick."""
        latest, entries = self._of.latest, self._entries
        if len(entries) > _FEW_ENTRIES:
            entries = entries[(latest.notable_until_ns[entries] >= self.now_ns) | latest.in_a_fault[entries]]
        return self._measures(np.concatenate([self._of.port[entries], self.links.slow_ports]))

    @cached_property
    def _notable_ports(self) -> Ints:
        return self._notable.ports if len(self._entries) or len(self.links.slow_ports) else _NONE

    @cached_property
    def _notable_places(self) -> NDArray[np.int32]:
        return place_of(self._notable_ports, len(self.wiring))

    def _measures(self, ports: Ints) -> Measures:
        ports = distinct(self.wiring.with_peers(ports))
        own = self.wiring.mask(ports)[self._of.port[self._entries]]
        return Measures(self._of, ports, self._entries[own], self.queue)

    def look_up(self, pick: Callable[[Measures], Any], ports: Any) -> Any:
        known = self._notable_ports
        places = self._notable_places.take(ports)
        inside = known.take(places, mode="clip") == ports if len(known) else np.zeros(np.shape(ports), np.bool_)
        if inside.all():
            return pick(self._notable).take(places, axis=-1)
        ports = np.asarray(ports) % len(self.wiring)
        others = np.atleast_1d(ports)[~np.atleast_1d(inside)]
        if (key := others.tobytes()) not in self._elsewhere:
            self._elsewhere[key] = self._measures(others)
        found = pick(measures := self._elsewhere[key]).take(measures.ports.searchsorted(ports), axis=-1, mode="clip")
        if inside.any():
            found[..., inside] = pick(self._notable)[..., places[inside]]
        return found

    def where(self, test: Callable[[Measures], Mask]) -> Ints:
        """The ports that pass a test which only those that are abnormal or busy, or their far ends, can pass."""
        return self._notable_ports[test(self._notable)] if len(self._notable_ports) else _NONE

    def is_detailed(self, ports: Any) -> Any:
        """Whether its own samples were sent. Otherwise its load is that of a typical port of its device."""
        return self.look_up(attrgetter("has_entry"), ports)

    def version(self, port: int) -> int:
        """It changes whenever an end of the link has a new or newly stale sample."""
        known, places = self._notable_ports, self._notable_places
        ends = [at for end in self.wiring.ends(port) if 0 <= (at := places.item(end)) < len(known) and known[at] == end]
        return sum(map(self._notable.version.item, ends))

    def signal(self, name: str) -> Measure:
        """Any that is declared. Of queues, it is the highest among the lossless ones, or the sum of all for a load."""
        return Measure(self, methodcaller("signal", name))

    def trend(self, name: str, of: str) -> Measure:
        return Measure(self, methodcaller("trend", name, of))

    def normal(self, name: str) -> Measure:
        """The running mean, outside of faults, of a signal or of `utilization`, `peak` or `paused`."""
        derived = name in ("utilization", "peak")
        return Measure(
            self, attrgetter(f"normal_{name}") if derived else methodcaller("normal", _NORMALS.get(name, name))
        )

    def has(self, name: str) -> bool:
        """A signal exists once some port has reported it."""
        return any(f"{table}.{name}" in self._signals for table in PORT_TABLES)

    def queue_views(self) -> list["Fabric"]:
        """Each lossless priority is paused by itself. If several are backed up, each has a view; otherwise none has."""
        latest, entries = self._of.latest, self._entries
        entries = entries[self._of.lossless[entries] & (latest.queue[entries] != ABSENT)]
        if not len(entries) or np.ptp(latest.queue[entries]) == 0:
            return []
        backed_up = latest.queue[entries[(latest.values[np.ix_(_BACKED_UP, entries)] > 0).any(axis=0)]]
        # Pause may be counted under another number than the traffic that it holds.
        queues = np.intersect1d(backed_up, latest.queue[entries[~np.isnan(latest.values[ROW["gbps"], entries])]])
        return [Fabric(self._of, self.since_ns, self._signals, one) for one in queues.tolist() if len(queues) > 1]

    @cached_property
    def classes_differ(self) -> bool:
        """Some queue carries other traffic than training."""
        return bool((~self._of.training[self._entries] & (self._of.latest.queue[self._entries] != ABSENT)).any())

    @cached_property
    def in_pause(self) -> Ints:
        """Paused or pausing, however little."""
        return self.where(lambda of: (of.paused > 0) | (of.pausing > 0))

    @cached_property
    def loaded(self) -> Ints:
        return self.where(lambda of: of.utilization >= _LOADED)

    @cached_property
    def troubled(self) -> Ints:
        """The ports with drops, damaged frames or changes of state."""
        names = [
            name for name in ("drops", "ingress_dropped", "errors", "uncorrected", "transitions") if self.has(name)
        ]
        return self.where(lambda of: of.has_events(names))

    @cached_property
    def damaged_ports(self) -> Ints:
        """Those that have just received damaged frames, other than the ones cut short as a link goes down or up."""
        if not len(ports := self.troubled):
            return ports
        return ports[(self.damage(ports) > 0) & ~self.down[ports] & ~(self.signal("transitions")[ports] > 0)]

    def damage(self, ports: Ints) -> Reals:
        return np.fmax(self.signal("errors")[ports], self.signal("uncorrected")[ports])

    def has_told(self, ports: Ints) -> Mask:
        """Whether the state of each is known from its own end."""
        return (self.links.said[ports] != UNSAID) | self.links.is_said_up(ports, self.wiring, self.devices)

    def heard_ns(self, name: str, ports: Ints) -> Ints:
        return self.look_up(methodcaller("clock", name), ports)[2]

    def sample(self, port: int, *names: str) -> Sample:
        return Sample(*self.samples(np.array([port]), *names)[0].tolist())

    def samples(self, ports: Ints, *names: str) -> Ints:
        """For each port: the time and interval of the newest sample of the first signal that it, or its peer, has."""
        ends = ports, self.wiring.far_ends(ports)
        found = np.full((2, len(ports)), NEVER)
        for name in (*filter(self.has, names), ""):
            for end in ends:
                found = np.where(found[0] == NEVER, self._clock(name, end), found)
                if (found[0] != NEVER).all():
                    return found.T
        return np.where(found[0] == NEVER, [[self.now_ns], [self.interval_ns]], found).T

    def sampled_ns(self, port: int) -> int:
        """When either end of the link was last sampled. The sample after an abnormal one is always sent."""
        latest, ends = self._of.latest, self.wiring.ends(port)
        entries = np.flatnonzero((self._of.port == ends[0]) | (self._of.port == ends[-1]))
        if latest.is_abnormal(entries).any():
            return int(latest.newest_ns[entries].max())
        return int(self.devices.sampled_ns[self.wiring.device[ends]].max())

    @cached_property
    def all_heard(self) -> bool:
        """Whether the data has gone on for long enough for each device to have been polled."""
        enough_ns = 1.5 * self.interval_ns if self.devices.settled.any() else MINUTE
        return self.now_ns - self.devices.first_times[0] >= enough_ns

    @cached_property
    def heard(self) -> tuple[Ints, Ints]:
        """Of each device: when it last reported (-1 if never), and how often it does (0 if not known yet)."""
        return self.devices.heard_ns, self.devices.interval_ns * self.devices.settled

    def _clock(self, name: str, ports: Ints) -> Ints:
        if name in ROW:
            return self.look_up(methodcaller("clock", name), ports)[:2]
        devices = self.wiring.device[ports]
        at_ns, every_ns = self.devices.sampled_ns[devices], self.devices.every_ns(devices, self.interval_ns)
        if name:
            at_ns = np.where(self.has_told(ports), self.links.told_ns(ports, self.wiring, self.devices), NEVER)
        return np.stack(
            [np.where(self.now_ns - self.devices.heard_ns[devices] <= 5 * every_ns, at_ns, NEVER), every_ns]
        )
