"""The fabric at one moment, as one array a measure with an entry for each port. NaN is unknown."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from analytics.diagnosis.arrays import Reals, Records, extended
from analytics.diagnosis.measures import NO_DETAILS, Measures, measure_links
from analytics.diagnosis.readings import (
    FRESH_INTERVALS,
    NO_PORT,
    NO_QUEUES,
    PORT_SIGNALS,
    QUEUE_SIGNALS,
    read_devices,
    read_ports,
    read_queues,
)
from analytics.diagnosis.signals import DUE, SAMPLE, Signals
from analytics.diagnosis.wiring import Wiring
from fabricmodel.tables import PORTS, QUEUES
from fabricmodel.topology import Ints, Mask
from fabricmodel.units import SECOND
from ingest.event_time import AFTER_ALL
from ingest.series import NEVER

SIGNALS = {QUEUES.name: QUEUE_SIGNALS, PORTS.name: PORT_SIGNALS}


@dataclass(frozen=True)
class Sample:
    at_ns: int
    interval_ns: int


class Gauges:
    """What is kept from one moment to the next, so that each costs in proportion to what has changed."""

    def __init__(self, wiring: Wiring, signals: dict[str, Signals]) -> None:
        self.wiring, self.signals = wiring, signals
        self.queues, self.ports, self.details = (one[:0].copy() for one in (NO_QUEUES, NO_PORT, NO_DETAILS))
        self.measures = Measures.empty()
        self.last_ns = {table: np.empty(0, np.int64) for table in signals}
        self.every_ns = {table: np.empty(0, np.int64) for table in signals}
        self._interval_ns = 0

    def renew(self, now_ns: int, interval_ns: int, lossless: Mask, training: Mask) -> None:
        wiring, known = self.wiring, len(self.queues)
        if known < len(wiring) or not known:
            self._grow()
        changed = np.zeros((len(wiring) + 1) // 2, np.bool_)
        changed[known // 2 :] = True
        for table, signals in self.signals.items():
            ports, devices = signals.by_port, signals.by_device
            if interval_ns != self._interval_ns:
                signals.stands_until[np.flatnonzero(ports.owner >= 0)] = DUE
            if not len(due := np.flatnonzero(signals.stands_until < now_ns)):
                continue
            state = signals.values, *signals.timing, now_ns, interval_ns
            if table == QUEUES.name:
                read_queues(due, ports.owner, ports.first, ports.after, *state, lossless, training, self.queues)
            else:
                read_ports(due, ports.owner, *state, self.ports)
            heard = self.last_ns[table], self.every_ns[table]
            read_devices(due, devices.owner, devices.first, devices.after, signals.clocks[0], *heard)
            changed[ports.owner.take(due) >> 1] = True
        self._interval_ns = interval_ns
        if len(links := np.flatnonzero(changed)):
            ends = wiring.topology.n_ports, wiring.speed_gbps, self.queues, self.ports, NO_QUEUES, NO_PORT
            measure_links(links, *ends, FRESH_INTERVALS * interval_ns, self.measures, self.details)

    def _grow(self) -> None:
        size, devices = len(self.wiring), len(self.wiring.devices)
        self.queues, self.ports = extended(self.queues, size, NO_QUEUES), extended(self.ports, size, NO_PORT)
        self.details, self.measures = extended(self.details, size, NO_DETAILS), self.measures.extended(size)
        self.last_ns = {table: extended(one, devices, NEVER) for table, one in self.last_ns.items()}
        self.every_ns = {table: extended(one, devices, AFTER_ALL) for table, one in self.every_ns.items()}


class Fabric:
    """Measures of queues cover a port's lossless queues, but for `training` and `other`, which split them by class.

    The arrays are renewed in place, so they hold only until the next moment. A fabric may have millions of ports, of
    which few are abnormal: scan only the first group of measures below, and look the others up at the ports found.
    """

    def __init__(self, gauges: Gauges, classes_differ: bool, now_ns: int, since_ns: int, interval_ns: int) -> None:
        self._gauges, self.wiring, self.now_ns = gauges, gauges.wiring, now_ns
        self.since_ns = since_ns
        """The previous moment that was looked at."""
        self.interval_ns = interval_ns
        """The usual time between samples."""
        self.beat_ns = min(interval_ns, SECOND)
        """A sample, or a second of a longer one."""
        self.classes_differ = classes_differ
        """Some queue carries other traffic than training."""

        measures = gauges.measures
        self.speed_gbps = measures.speed_gbps
        """Nominal, or as the port reports it where the topology does not say."""
        self.gbps, self.utilization = measures.gbps, measures.utilization
        """What a port sends in all classes, by its own count or else by its peer's."""
        self.paused = measures.paused
        """`timed_pause`, or where no end measures time, the most that the frames counted could have held it."""
        self.pausing = measures.pausing
        """The share of time that a port held its neighbour."""
        self.peak, self.queue_delay_ns = measures.peak, measures.queue_delay_ns
        self.marking, self.ecn_fraction = measures.marking, measures.ecn_fraction
        self.down = measures.down
        """Links that an end says are down, unless the other end has said otherwise since."""
        self.said_up = measures.said_up

        self.timed_pause: Reals = gauges.details["timed_pause"]
        """The share of time that an egress was held, as either end of its link measured it."""
        self.reported_gbps: Reals = gauges.details["reported_gbps"]
        self.lossless_gbps: Reals = gauges.details["lossless_gbps"]
        self.depth, self.previous_depth = self.queue("depth_bytes"), self.queue("previous_depth")
        self.training_gbps, self.other_gbps = self.queue("training_gbps"), self.queue("other_gbps")
        self.other_peak = self.queue("other_peak")

    @cached_property
    def troubled(self) -> Ints:
        """The ports with drops, damaged frames or changes of state, or that report less than their nominal speed."""
        return np.flatnonzero(self._gauges.measures.troubled)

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
        return Sample(*self.samples(np.array([port]), *names)[0].tolist())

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
    def skew_ns(self) -> int:
        """How far apart the devices' clocks may be, going by when they began to report."""
        earliest, latest = zip(*(signals.first_times for signals in self._gauges.signals.values()), strict=True)
        return max(0, min(max(latest) - min(earliest), SECOND))

    @cached_property
    def heard(self) -> tuple[Ints, Ints]:
        """Of each device: when it last reported (-1 if never), and how often it does (0 if not known yet)."""
        every = np.minimum(*self._gauges.every_ns.values())
        return np.maximum(*self._gauges.last_ns.values()), np.where(every == AFTER_ALL, 0, every)
