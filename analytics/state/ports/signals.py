"""The declared signals of ports, from their samples or else from their devices' summaries."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fabricscope.analytics.state.arrays import Reals
from fabricscope.analytics.state.ports.devices import Devices
from fabricscope.analytics.state.ports.latest import ROW, Latest
from fabricscope.analytics.state.ports.links import Links
from fabricscope.analytics.state.topology.wiring import Wiring
from fabricscope.ingest.counters.series import NEVER
from fabricscope.ingest.wire.digest_tables import BIT_OF, FRESH_INTERVALS, LOADS, PORT_SIGNALS
from fabricscope.model.keys import ABSENT, place_of
from fabricscope.model.topology import Ints, Mask

_SIGNALS = {one.name: one for one in PORT_SIGNALS}


@dataclass(frozen=True)
class Sources:
    """What measures are worked out from. The last three are by entry of `latest`."""

    wiring: Wiring
    devices: Devices
    links: Links
    latest: Latest
    now_ns: int
    usual_ns: int
    were_paused: Ints
    """At the previous snapshot."""
    port: Ints
    lossless: Mask
    training: Mask


class Signals:
    """Of some ports, sorted and with both ends of each link.

    A signal of queues is the highest among the lossless ones, or the sum over all for a load. Where a worker has sent
    no recent sample of a port, it is calm: no events, no pause, and the load of a typical port of its device.
    """

    def __init__(self, sources: Sources, ports: Ints, entries: Ints, queue: int | None = None) -> None:
        self.of, self.ports, self.entries, wiring = sources, ports, entries, sources.wiring
        self._place = place_of(ports, len(wiring)).take(sources.port[entries]).astype(np.int64)
        self._devices = wiring.device[ports]
        queues = sources.latest.queue[entries]
        self._lossless = (queues == ABSENT) | (sources.lossless[entries] if queue is None else queues == queue)
        self._cabled = wiring.cabled[ports]
        self._peer = np.where(self._cabled, np.arange(len(ports)) + 1 - 2 * (ports & 1), 0)
        self._known: dict[str, Reals] = {}
        self._values: dict[str, Reals] = {}
        self._clocks: dict[str, Ints] = {}

    def far(self, values: Reals) -> Reals:
        """At the other end of each link."""
        return np.where(self._cabled, values[self._peer], np.float32(np.nan))

    def signal(self, name: str) -> Reals:
        if name not in self._known:
            declared = _SIGNALS[name]
            values = self._fresh(name)
            own = self._sum(values) if declared.across_queues == "sum" else self._most(values, self._lossless)
            if declared.over_time in ("rate", "count") and (implied := np.isnan(own) & self._implied(name)).any():
                own = np.where(implied, self._typical(name) if name in LOADS else 0, own)
            self._known[name] = own
        return self._known[name]

    def has_events(self, names: list[str]) -> Mask:
        """Whether one of these signals is above zero, which only a port that was sent can be."""
        found = np.zeros(len(self.ports), np.bool_)
        for name in names:
            counted = self._lossless | (_SIGNALS[name].across_queues == "sum")
            found[self._place[(self._fresh(name) > 0) & counted]] = True
        return found

    def as_sent(self, name: str) -> Reals:
        """Unknown, and not calm, where no recent sample has it."""
        return self._most(self._fresh(name), self._lossless)

    def trend(self, name: str, of: str) -> Reals:
        """One of `TRENDS`, while the signal that it is worked out from is fresh."""
        return self._most(self.of.latest.values[ROW[name], self.entries] + 0 * self._fresh(of))

    def clock(self, name: str) -> Ints:
        """The time, the interval and the event time of each port's newest recent sample; NEVER where it has none."""
        if name not in self._clocks:
            latest, devices, row = self.of.latest, self.of.devices, ROW[name]
            times = [one[row].take(self.entries) for one in (latest.sampled_ns, latest.interval_ns, latest.heard_ns)]
            recent = np.flatnonzero(self.of.now_ns - times[2] <= 5 * times[1])
            found = self._clocks[name] = np.full((3, len(self.ports)), NEVER)
            np.maximum.at(found[0], self._place[recent], times[0][recent])
            newest = recent[times[0][recent] == found[0, self._place[recent]]]
            found[1, self._place[newest]], found[2, self._place[newest]] = times[1][newest], times[2][newest]
            implied = np.flatnonzero(self._implied(name) & (self.of.now_ns - found[2] > FRESH_INTERVALS * found[1]))
            own = self._devices[implied]
            found[:, implied] = devices.sampled_ns[own], devices.every_ns(own, self.of.usual_ns), devices.heard_ns[own]
        return self._clocks[name]

    def normal(self, name: str) -> Reals:
        """The running mean of a signal, or how many samples were `learnt`."""
        values = self.of.latest.values[ROW.get(f"{name}_normal", ROW["learnt"]), self.entries]
        if name not in LOADS:
            return self._most(values, self._lossless)
        return np.where(self.has_entry, self._sum(values), self._typical(name, normal=True))

    @cached_property
    def has_entry(self) -> Mask:
        return np.bincount(self._place, minlength=len(self.ports)) > 0

    @cached_property
    def is_notable(self) -> Mask:
        """Abnormal or busy at its latest sample, at either end."""
        own = (
            np.bincount(self._place, self.of.latest.notable_until_ns[self.entries] >= self.of.now_ns, len(self.ports))
            > 0
        )
        return np.asarray(own | (own[self._peer] & self._cabled))

    @cached_property
    def sampled_ns(self) -> Ints:
        """Of the newest sample that was sent."""
        found = np.full(len(self.ports), NEVER)
        np.maximum.at(found, self._place, self.of.latest.newest_ns.take(self.entries))
        return found

    @cached_property
    def version(self) -> Ints:
        """It changes whenever a port has a new or newly stale sample."""
        until_ns, found = self.of.latest.fresh_until_ns[:, self.entries], np.zeros(len(self.ports), np.int64)
        np.add.at(found, self._place, (until_ns * (until_ns >= self.of.now_ns)).sum(axis=0))
        return found

    @cached_property
    def _summed_up(self) -> Mask:
        devices = self.of.devices
        behind_ns = devices.sampled_ns[self._devices] - self.sampled_ns
        return np.asarray(2 * behind_ns > 3 * devices.every_ns(self._devices, self.of.usual_ns)) | ~self.has_entry

    @cached_property
    def _implied_signals(self) -> Ints:
        return self.of.devices.reported(self._devices, self.of.now_ns, self.of.usual_ns) * self._summed_up

    def _implied(self, name: str) -> Mask:
        return np.asarray(self._implied_signals & BIT_OF[name] != 0)

    def _typical(self, name: str, normal: bool = False) -> Reals:
        load = self.of.devices.load(name, self._devices, self._downward, normal)
        load[self._down] *= np.nan if normal else 0
        return np.where(self._cabled, load, np.float32(np.nan))

    @cached_property
    def _downward(self) -> Mask:
        return self.of.wiring.peer_tier[self.ports] < self.of.wiring.port_tier[self.ports]

    @cached_property
    def _down(self) -> Ints:
        return np.flatnonzero(self.of.links.down[self.ports])

    def _fresh(self, name: str) -> Reals:
        if name not in self._values:
            latest, row = self.of.latest, ROW[name]
            values = self._values[name] = latest.values[row].take(self.entries)
            values[latest.fresh_until_ns[row].take(self.entries) < self.of.now_ns] = np.nan
        return self._values[name]

    def _most(self, values: Reals, chosen: Mask | slice = slice(None)) -> Reals:
        found = np.full(len(self.ports), np.nan, np.float32)
        np.fmax.at(found, self._place[chosen], values[chosen])
        return found

    def _sum(self, values: Reals, chosen: Mask | bool = True) -> Reals:
        known = (values == values) & chosen
        places, size = self._place[known], len(self.ports)
        total = np.bincount(places, values[known], size)
        return np.where(np.bincount(places, minlength=size) > 0, total, np.nan).astype(np.float32)
