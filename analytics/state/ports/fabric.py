"""The fabric at one snapshot, as one array a measure with an entry for each port. NaN is unknown."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fabricscope.analytics.state.arrays import Reals, Records, extended
from fabricscope.analytics.state.ports.measures import NO_MEASURES, Flags, measure_calm, measure_links
from fabricscope.analytics.state.ports.readings import (
    FRESH_INTERVALS,
    NO_PORT,
    NO_QUEUES,
    PORT_SIGNALS,
    QUEUE_SIGNALS,
    read_devices,
    read_ports,
    read_queues,
)
from fabricscope.analytics.state.ports.signals import SAMPLE, Signals
from fabricscope.analytics.state.topology.wiring import Wiring
from fabricscope.ingest.counters.series import NEVER
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.model.tables import PORTS, QUEUES
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import MINUTE, SECOND

SIGNALS = {QUEUES.name: QUEUE_SIGNALS, PORTS.name: PORT_SIGNALS}
_SERIES_A_BLOCK = 8192  # whose readings stay in the processor's cache


@dataclass(frozen=True)
class Sample:
    at_ns: int
    interval_ns: int


class Gauges:
    """What is kept from one snapshot to the next, so that each costs in proportion to what has changed."""

    def __init__(self, wiring: Wiring, signals: dict[str, Signals], deep_ns: int) -> None:
        self.wiring, self.signals, self._deep_ns = wiring, signals, deep_ns
        self.queues, self.ports, self.measures = (one[:0].copy() for one in (NO_QUEUES, NO_PORT, NO_MEASURES))
        self.flags = Flags.empty()
        self.heard = np.empty(0, np.int64), np.empty(0, np.int64)
        self._by_table = np.empty((0, len(signals), 2), np.int64)
        """What each table alone says of `heard`."""
        self._interval_ns = 0

    def renew(self, now_ns: int, interval_ns: int, lossless: Mask, training: Mask) -> None:
        wiring, known = self.wiring, len(self.queues)
        if known < len(wiring) or not known:
            self._grow()
        changed = np.zeros((len(wiring) + 1) // 2, np.bool_)
        for nth, (table, signals) in enumerate(self.signals.items()):
            ports, devices = signals.by_port, signals.by_device
            if interval_ns != self._interval_ns:
                signals.expire(np.flatnonzero(ports.owner >= 0))
            if not len(due := signals.due(now_ns)):
                continue
            state = signals.values, *signals.timing, now_ns, interval_ns
            if table == QUEUES.name:
                for start in range(0, len(due), _SERIES_A_BLOCK):
                    block = due[start : start + _SERIES_A_BLOCK]
                    read = read_queues(
                        block, ports.owner, ports.first, ports.after, *state, lossless, training, self.queues
                    )
                    measure_calm(read, self.queues, self.ports, self._deep_ns, self.measures, self.flags, changed)
            else:
                read_ports(due, ports.owner, *state, self.ports, self.measures, changed)
            heard = nth, self._by_table, *self.heard
            read_devices(due, devices.owner, devices.first, devices.after, devices.count, signals.clocks[0], *heard)
        self._interval_ns = interval_ns
        if len(links := np.flatnonzero(changed)):
            ends = wiring.topology.n_ports, self.queues, self.ports, NO_QUEUES, NO_PORT
            measure_links(links, *ends, FRESH_INTERVALS * interval_ns, self._deep_ns, self.measures, self.flags)

    def _grow(self) -> None:
        known, size, devices = len(self.queues), len(self.wiring), len(self.wiring.devices)
        self.queues, self.ports = extended(self.queues, size, NO_QUEUES), extended(self.ports, size, NO_PORT)
        self.measures, self.flags = extended(self.measures, size, NO_MEASURES), self.flags.extended(size)
        self.measures["nominal_gbps"][known:] = self.measures["speed_gbps"][known:] = self.wiring.speed_gbps[known:]
        self.heard = extended(self.heard[0], devices, NEVER), extended(self.heard[1], devices, 0)
        self._by_table = extended(self._by_table, devices, (NEVER, AFTER_ALL))


class Fabric:
    """Measures of queues cover a port's lossless queues, but for `training` and `other`, which split them by class.

    The arrays are renewed in place, so they hold only until the next snapshot. A fabric may have millions of ports, of
    which few are abnormal: scan only the flags, and look the measures up at the ports found. They are fields of
    records, so index them: `take` would first copy one whole.
    """

    def __init__(self, gauges: Gauges, classes_differ: bool, now_ns: int, since_ns: int, interval_ns: int) -> None:
        self._gauges, self.wiring, self.now_ns = gauges, gauges.wiring, now_ns
        self.since_ns = since_ns
        """The previous snapshot that was looked at."""
        self.interval_ns = interval_ns
        """The usual time between samples."""
        self.beat_ns = min(interval_ns, SECOND)
        """A sample, or a second of a longer one."""
        self.classes_differ = classes_differ
        """Some queue carries other traffic than training."""

        self.flags, self.measures = gauges.flags, gauges.measures
        self.down = self.flags.down
        """Links that an end says are down, unless the other end has said otherwise since."""

        measure: Callable[[str], Reals] = self.measures.__getitem__
        self.speed_gbps, self.reported_gbps = measure("speed_gbps"), measure("reported_gbps")
        """The first is nominal, or as the port reports it where the topology does not say."""
        self.gbps, self.utilization = measure("gbps"), measure("utilization")
        """What a port sends in all classes, by its own count or else by its peer's."""
        self.timed_pause = measure("timed_pause")
        """The share of time that an egress was held, as either end of its link measured it."""
        self.paused = measure("paused")
        """`timed_pause`, or where no end measures time, the most that the frames counted could have held it."""
        self.pausing = measure("pausing")
        """The share of time that a port held its neighbour."""
        self.peak, self.queue_delay_ns = measure("peak"), measure("queue_delay_ns")
        self.ecn_fraction, self.lossless_gbps = measure("ecn_fraction"), measure("lossless_gbps")
        self.version = self.measures["version"]
        """It changes whenever a port has a new or newly stale sample."""
        self.depth, self.previous_depth = self.queue("depth_bytes"), self.queue("previous_depth")
        self.training_gbps, self.other_gbps = self.queue("training_gbps"), self.queue("other_gbps")
        self.other_peak = self.queue("other_peak")

    @cached_property
    def troubled(self) -> Ints:
        """The ports with drops, damaged frames or changes of state, or that report less than their nominal speed."""
        return np.flatnonzero(self.flags.troubled)

    @cached_property
    def damaged_ports(self) -> Ints:
        """Those that have just received damaged frames, other than the ones cut short as a link goes down or up."""
        ports = self.troubled
        return ports[(self.damage(ports) > 0) & ~self.down[ports] & ~(self.port("transitions")[ports] > 0)]

    def damage(self, ports: Ints) -> Reals:
        return np.fmax(self.port("errors")[ports], self.port("uncorrected")[ports])

    @cached_property
    def down_ports(self) -> Ints:
        return np.flatnonzero(self.down)

    def has(self, name: str) -> bool:
        return any(signals.has(name) for signals in self._gauges.signals.values())

    def queue(self, name: str) -> Reals:
        """A signal's highest value among each port's lossless queues."""
        return self._gauges.queues[name]

    def port(self, name: str) -> Records:
        return self._gauges.ports[name]

    def sample(self, port: int, *names: str) -> Sample:
        """`samples` for one port, without the cost of arrays."""
        tables, now_ns = self._gauges.signals.values(), self.now_ns
        for name in (*names, SAMPLE):
            for end in self.wiring.ends(port):
                found = [one for signals in tables if (one := signals.newest_of(name, end, now_ns, self.interval_ns))]
                if found:
                    return Sample(*max(found, key=lambda one: (one[0], -one[1])))
        return Sample(now_ns, self.interval_ns)

    def samples(self, ports: Ints, *names: str) -> Ints:
        """For each port: the time and interval of the newest sample of the first signal that it, or its peer, has."""
        found, ends = np.full((len(ports), 2), NEVER), (ports.copy(), self.wiring.peer[ports])
        for name in (*names, SAMPLE):
            tables = [signals for signals in self._gauges.signals.values() if signals.has(name)]
            for end in ends if tables else ():
                for signals in tables:
                    signals.newest(name, end, self.now_ns, self.interval_ns, found)
                if (done := found[:, 0] != NEVER).all():
                    return found
                ends[0][done] = ends[1][done] = -1
        found[found[:, 0] == NEVER] = self.now_ns, self.interval_ns
        return found

    def sampled_ns(self, port: int) -> int:
        """When either end of the link was last sampled; -1 if never."""
        return max(one.last_sampled_ns(end) for one in self._gauges.signals.values() for end in self.wiring.ends(port))

    @cached_property
    def all_heard(self) -> bool:
        """Whether the data has gone on for long enough for each device to have been polled."""
        tables = self._gauges.signals.values()
        polled = any(signals.usual_interval_ns() for signals in tables)
        began_ns = min(signals.first_times[0] for signals in tables)
        return self.now_ns - began_ns >= (1.5 * self.interval_ns if polled else MINUTE)

    @cached_property
    def skew_ns(self) -> int:
        """How far apart the devices' clocks may be, going by when they began to report."""
        earliest, latest = zip(*(signals.first_times for signals in self._gauges.signals.values()), strict=True)
        return max(0, min(max(latest) - min(earliest), SECOND))

    @property
    def heard(self) -> tuple[Ints, Ints]:
        """Of each device: when it last reported (-1 if never), and how often it does (0 if not known yet)."""
        return self._gauges.heard
