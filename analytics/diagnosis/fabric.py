"""The fabric at one moment, as one array a measure with an entry for each port. NaN is unknown."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from analytics.diagnosis.signals import FRESH_INTERVALS, Signals
from analytics.diagnosis.wiring import Wiring, highest
from fabricmodel.tables import PORTS, QUEUES
from fabricmodel.topology import Floats, Ints, Mask
from fabricmodel.units import SECOND

SAMPLE = "sample"
"""A signal that every row gives, whatever else it holds."""

SIGNALS = {
    QUEUES.name: (
        *("gbps", "paused_fraction", "pausing_fraction", "pfc_rx_per_s", "pfc_tx_per_s"),
        *("ecn_fraction", "ecn_marked_per_s", "drops", "depth_bytes", "peak_bytes"),
    ),
    PORTS.name: (
        *("up", "speed_gbps", "rx_gbps", "tx_gbps", "errors", "discards", "uncorrected", "transitions"),
        *("retransmits_per_s", "xmit_wait_per_s"),
    ),
}
_LONGEST_PAUSE_BITS = 65_535 * 512


@dataclass(frozen=True)
class Sample:
    at_ns: int
    interval_ns: int


@dataclass(frozen=True, eq=False)
class Fabric:
    """Measures of queues cover a port's lossless queues, but for `training` and `other`, which split them by class."""

    wiring: Wiring
    signals: dict[str, Signals]
    lossless: Mask
    training: Mask
    """Of each queue series, as is `lossless`."""
    now_ns: int
    since_ns: int
    """The previous moment that was looked at."""
    interval_ns: int
    """The usual time between samples."""

    @cached_property
    def speed_gbps(self) -> Floats:
        """Nominal, or as the port reports it where the topology does not say."""
        return _first(self.wiring.speed_gbps, self.reported_gbps)

    @cached_property
    def reported_gbps(self) -> Floats:
        reported = self.state("speed_gbps")
        reported = np.where(reported > 0, reported, np.nan)
        return np.fmin(reported, self.wiring.across(reported))

    @cached_property
    def gbps(self) -> Floats:
        """What a port sends in all classes, by its own count or else by its peer's."""
        own = _first(self.port("tx_gbps"), self._queue_sum("gbps", None))
        return _first(own, self.wiring.across(self.port("rx_gbps"))) if self.has("rx_gbps") else own

    @cached_property
    def lossless_gbps(self) -> Floats:
        # Queues are often polled more slowly than ports, and no class sends more than its port.
        return np.fmin(self._queue_sum("gbps", self.lossless), self.gbps)

    @cached_property
    def utilization(self) -> Floats:
        return self.gbps / self.speed_gbps

    @cached_property
    def timed_pause(self) -> Floats:
        """The share of time that an egress was held, as either end of its link measured it."""
        own, peers = self.queue("paused_fraction"), self.wiring.across(self.queue("pausing_fraction"))
        # Where the two ends' clocks differ, the peer's word can contradict what the port has just sent.
        agreed = np.fmax(own, np.where(peers + self.lossless_gbps / self.speed_gbps > 1.1, own, peers))
        if not (agreed > 0).any() and not (peers > 0).any():
            return agreed
        # An end that is polled far more often knows the present better.
        quicker = 3 * self.wiring.across(self._cadence("pausing_fraction")) < self._cadence("paused_fraction")
        return np.where(quicker & ~np.isnan(peers), peers, agreed)

    @cached_property
    def paused(self) -> Floats:
        """`timed_pause`, or where no end measures time, the most that the frames counted could have held it."""
        if not np.isnan(self.timed_pause).any():
            return self.timed_pause
        frames = np.fmax(self.queue("pfc_rx_per_s"), self.wiring.across(self.queue("pfc_tx_per_s")))
        idle = 1 - np.clip(np.nan_to_num(self.lossless_gbps / self.speed_gbps), 0, 1)
        estimate = np.minimum(self._held_by(frames), idle)
        # One frame can hold a port until it is released, so a full queue that sends nothing is held too.
        stuck = (self.lossless_gbps == 0) & (self.depth > 0) & (self.previous_depth > 0) & ~np.isnan(frames)
        waiting = np.where(self.port("xmit_wait_per_s") > 0, np.minimum(self._credit_wait, idle), self._credit_wait)
        return _first(_first(self.timed_pause, np.where(stuck & ~self.down, 1, estimate)), waiting)

    @cached_property
    def pausing(self) -> Floats:
        """The share of time that a port held its neighbour."""
        own = _first(self.queue("pausing_fraction"), self._held_by(self.queue("pfc_tx_per_s")))
        return _first(self.wiring.across(self.paused), own)

    @cached_property
    def depth(self) -> Floats:
        return self.queue("depth_bytes")

    @cached_property
    def previous_depth(self) -> Floats:
        signal = self.signals[QUEUES.name].get("depth_bytes")
        return self._unknown if signal is None else self._by_port(signal.previous, self.lossless)

    @cached_property
    def peak(self) -> Floats:
        return self._peak(self.lossless)

    @cached_property
    def other_peak(self) -> Floats:
        return self._peak(~self.training)

    @cached_property
    def other_gbps(self) -> Floats:
        return self._queue_sum("gbps", ~self.training)

    @cached_property
    def training_gbps(self) -> Floats:
        return self._queue_sum("gbps", self.training)

    @cached_property
    def marking(self) -> Mask:
        return np.asarray(self.queue("ecn_marked_per_s") > 0)

    @cached_property
    def ecn_fraction(self) -> Floats:
        marks = self.queue("ecn_marked_per_s")
        return np.where(marks > 0, self.queue("ecn_fraction"), marks)

    @cached_property
    def down(self) -> Mask:
        """Links that an end says are down, unless the other end has said otherwise since."""
        signal = self.signals[PORTS.name].get("up")
        if signal is None:
            return np.zeros(len(self.wiring), np.bool_)
        up, heard = self.state("up"), self._on_ports(signal.heard_ns.astype(np.float64))
        later = self.wiring.across(heard) - heard > FRESH_INTERVALS * self.interval_ns
        says = (up == 0) & ~(later & (self.wiring.across(up) == 1))
        return np.asarray(says | (self.wiring.cabled & says[self.wiring.peer]))

    def has(self, name: str) -> bool:
        return any(signals.get(name) is not None for signals in self.signals.values())

    def queue(self, name: str) -> Floats:
        """A signal's highest value among each port's lossless queues."""
        if name not in self._cache:
            self._cache[name] = self._by_port(self._fresh(QUEUES.name, name), self.lossless)
        return self._cache[name]

    def port(self, name: str) -> Floats:
        if name not in self._cache:
            self._cache[name] = self._on_ports(self._fresh(PORTS.name, name))
        return self._cache[name]

    def new(self, table: str, name: str) -> Floats:
        """Like `queue` and `port`, but only of samples since the previous moment, so that events count once."""
        signal = self.signals[table].get(name)
        values = None if signal is None else np.where(signal.heard_ns > self.since_ns, signal.value, np.nan)
        return self._by_port(values, self.lossless) if table == QUEUES.name else self._on_ports(values)

    def sample(self, port: int, *names: str) -> Sample:
        """The newest sample of the first of these signals that the port, or else its peer, has."""
        for name in (*names, SAMPLE):
            for end in self.wiring.ends(port):
                found = [
                    (int(signal.at_ns[one]), -int(signal.interval_ns[one] or self.interval_ns))
                    for table, signals in self.signals.items()
                    if (signal := signals.get(name))
                    for one in self.wiring.series_of(table, end)
                    if self.now_ns - signal.heard_ns[one] <= 5 * (signal.interval_ns[one] or self.interval_ns)
                ]
                if found:
                    at_ns, interval_ns = max(found)
                    return Sample(at_ns, -interval_ns)
        return Sample(self.now_ns, self.interval_ns)

    def sampled_ns(self, port: int) -> int:
        """When either end of the link was last sampled; -1 if never."""
        return max(
            int(signal.at_ns[self.wiring.series_of(table, end)].max(initial=-1))
            if (signal := signals.get(SAMPLE))
            else -1
            for table, signals in self.signals.items()
            for end in self.wiring.ends(port)
        )

    @cached_property
    def skew_ns(self) -> int:
        """How far apart the devices' clocks may be, going by when they began to report."""
        firsts = [s.first_ns[s.first_ns > 0] for signals in self.signals.values() if (s := signals.get(SAMPLE))]
        return min(int(np.ptp(np.concatenate(firsts))), SECOND) if sum(map(len, firsts)) else 0

    @cached_property
    def heard(self) -> tuple[Ints, Ints]:
        """Of each device: when it last reported (-1 if never), and how often it does (0 if not known yet)."""
        last, every = np.full(len(self.wiring.devices), -1), np.full(len(self.wiring.devices), np.iinfo(np.int64).max)
        for table, signals in self.signals.items():
            if signal := signals.get(SAMPLE):
                device = self.wiring.device[self.wiring.series_port[table]]
                np.maximum.at(last, device, signal.heard_ns)
                np.minimum.at(every, device[signal.interval_ns > 0], signal.interval_ns[signal.interval_ns > 0])
        return last, np.where(every == np.iinfo(np.int64).max, 0, every)

    @cached_property
    def _cache(self) -> dict[str, Floats]:
        return {}

    @cached_property
    def _unknown(self) -> Floats:
        return np.full(len(self.wiring), np.nan)

    @cached_property
    def _credit_wait(self) -> Floats:
        """InfiniBand has no pause. The length of a wait tick varies by chip; it is taken as the time of 8 bytes."""
        return self.port("xmit_wait_per_s") * 64 / (self.speed_gbps * 1e9)

    def _cadence(self, name: str) -> Floats:
        signal, rows = (self.signals[QUEUES.name].get(one) for one in (name, SAMPLE))
        if not (signal and rows):
            return self._unknown
        every = np.where(signal.interval_ns > 0, signal.interval_ns, rows.interval_ns)
        return self._by_port(np.where(every > 0, every, np.nan), self.lossless)

    def _held_by(self, frames_per_s: Floats) -> Floats:
        # Without a speed, assume a fast port, on which a frame holds least.
        return np.minimum(frames_per_s * _LONGEST_PAUSE_BITS / (np.nan_to_num(self.speed_gbps, nan=400) * 1e9), 1)

    def _peak(self, queues: Mask) -> Floats:
        """The deepest that a queue got. A watermark that is polled far more slowly says little about now."""
        depth, peak = self._fresh(QUEUES.name, "depth_bytes"), self._fresh(QUEUES.name, "peak_bytes")
        spot, mark = (self.signals[QUEUES.name].get(name) for name in ("depth_bytes", "peak_bytes"))
        if depth is None or peak is None or spot is None or mark is None:
            return self._by_port(peak if depth is None else depth, queues)
        prompt = (mark.interval_ns <= 2 * spot.interval_ns) & (mark.at_ns >= spot.at_ns - spot.interval_ns // 2)
        return self._by_port(np.fmax(depth, np.where(prompt | np.isnan(depth), peak, np.nan)), queues)

    def _fresh(self, table: str, name: str) -> Floats | None:
        signal, rows = (self.signals[table].get(one) for one in (name, SAMPLE))
        return signal.fresh(self.now_ns, rows.interval_ns, self.interval_ns) if signal and rows else None

    def state(self, name: str) -> Floats:
        """A port's state holds until it is reported to have changed."""
        signal = self.signals[PORTS.name].get(name)
        return self._on_ports(None if signal is None else signal.value)

    def _on_ports(self, values: Floats | None) -> Floats:
        if values is None:
            return self._unknown
        spread = self._unknown.copy()
        spread[self.wiring.series_port[PORTS.name]] = values
        return spread

    def _by_port(self, values: Floats | None, queues: Mask) -> Floats:
        if values is None or not queues.any():
            return self._unknown
        ports = self.wiring.series_port[QUEUES.name]
        return highest(ports, values if queues.all() else np.where(queues, values, np.nan), len(self.wiring))

    def _queue_sum(self, name: str, queues: Mask | None) -> Floats:
        values = self._fresh(QUEUES.name, name)
        if values is None:
            return self._unknown
        known = ~np.isnan(values) if queues is None else queues & ~np.isnan(values)
        ports = self.wiring.series_port[QUEUES.name][known]
        total = np.bincount(ports, values[known], len(self.wiring))
        return np.where(np.bincount(ports, minlength=len(self.wiring)) > 0, total, np.nan)


def _first(values: Floats, otherwise: Floats) -> Floats:
    return np.where(np.isnan(values), otherwise, values)
