"""Who waits for whom: follows pause against its direction, from the ports that start it to those that suffer.

A held egress waits on the device at the far end. A host forwards nothing, so there the trail ends. A switch pauses
because its own egress queues are backed up: each of those is held in turn, or is itself a root.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np
from pydantic import Field
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from analytics.diagnosis.fabric import Fabric
from fabricmodel.incident import Victim
from fabricmodel.settings import Duration, Settings
from fabricmodel.topology import HOST, Floats, Ints, Mask
from fabricmodel.units import MS, US

# A port that sends more of its line rate than this is full.
FULL = 0.85


class PauseSettings(Settings):
    touched_above: float = Field(0.01, gt=0, le=1)
    """A port paused for more of the time than this is a victim."""
    held_above: float = Field(0.1, gt=0, le=1)
    """A port paused for more of the time than this is waiting, and is no root of congestion."""
    stopped_above: float = Field(0.9, gt=0, le=1)
    """A port paused for more of the time than this, and sending next to nothing, is stopped."""
    deep_queue: Duration = 60 * US
    """A queue is deep once it takes this long to drain at line rate."""


# Below these shares of line rate and of the switch's deepest queue, a port counts as sending and holding nothing.
_NOTHING = 0.01
_SHARE_OF_DEEPEST = 0.25


class PauseGraph:
    def __init__(self, fabric: Fabric, settings: PauseSettings) -> None:
        self.fabric, self.wiring, self.settings = fabric, fabric.wiring, settings
        self.touched: Mask = (fabric.paused >= settings.touched_above) & ~fabric.down
        self.held: Mask = self.touched & (fabric.paused >= settings.held_above)

    @cached_property
    def stopped(self) -> Mask:
        sending = self.fabric.lossless_gbps > _NOTHING * np.nan_to_num(self.fabric.speed_gbps, nan=100)
        # A pause with no break in it lets nothing through, whatever an older byte count says.
        sending &= ~(self.fabric.timed_pause >= 1 - _NOTHING)
        return self.held & (self.fabric.paused >= self.settings.stopped_above) & ~sending

    @cached_property
    def queue_delay_ns(self) -> Floats:
        return self.fabric.peak * 8 / np.nan_to_num(self.fabric.speed_gbps, nan=400)

    @cached_property
    def pausing_devices(self) -> Mask:
        return self.wiring.any_on_device(self.fabric.pausing >= self.settings.touched_above)

    @cached_property
    def backed_up(self) -> Mask:
        """Switch ports with more to send than they can."""
        fabric, wiring = self.fabric, self.wiring
        backed_up = fabric.marking | (self.queue_delay_ns >= self.settings.deep_queue)
        pausing = self.pausing_devices[wiring.device]
        if pausing.any():
            # How deep a queue gets before PFC acts depends on the buffer, so compare within the switch.
            deepest = wiring.max_on_device(fabric.peak)[wiring.device]
            queued = (fabric.peak >= _SHARE_OF_DEEPEST * deepest) & (fabric.peak > 0)
            full = self.touched | (fabric.utilization >= 0.9)
            backed_up |= pausing & full & (queued | np.isnan(fabric.peak)) | (
                pausing & self.stopped & (fabric.peak > 0)
            )
        return backed_up & ~wiring.on_host & ~fabric.down

    @cached_property
    def congested(self) -> Mask:
        """Backed up by their own load, and not by a pause from further on."""
        return self.backed_up & (~self.touched | (~self.held & (self.fabric.utilization >= FULL)))

    @cached_property
    def sources(self) -> Ints:
        """Ports that hold their neighbour though nothing that they forward to is backed up."""
        fabric, wiring = self.fabric, self.wiring
        # A NIC has no other reason to pause, so even a little counts: a long sample dilutes a burst's worth.
        least = np.where(wiring.on_host, self.settings.touched_above, self.settings.held_above)
        pausing = (fabric.pausing >= least) & ~fabric.down
        if not pausing.any():
            return np.flatnonzero(pausing)
        # A switch is judged on its own samples alone, which may be older than its neighbours'.
        was_held = fabric.queue("paused_fraction") >= self.settings.held_above
        excused = wiring.any_on_device(self.backed_up | self.held | was_held | self.crowded)
        pausing &= wiring.on_host | ~(np.fmax(fabric.queue("pausing_fraction"), fabric.queue("pfc_tx_per_s")) == 0)
        # Frames only bound the paused time, and switches pass bursts of them on: that alone blames no switch.
        pausing &= wiring.on_host | ~wiring.cabled | (self.stopped | ~np.isnan(fabric.timed_pause))[wiring.peer]
        # A switch that shows no queues may well be waiting on something else.
        unseen = ~wiring.any_on_device(~np.isnan(fabric.gbps) | ~np.isnan(fabric.peak))
        return np.flatnonzero(pausing & (wiring.on_host | ~(excused | unseen)[wiring.device]))

    @cached_property
    def deadlocks(self) -> list[Ints]:
        """Cycles of stopped, non-empty queues that wait on nothing but each other."""
        stuck = np.flatnonzero(self.stopped & ~self.wiring.on_host & self.wiring.cabled & ~(self.fabric.depth == 0))
        if len(stuck) < 2:
            return []
        # A graph of devices is enough, and stays small where one of ports would not.
        wiring, size = self.wiring, len(self.wiring.devices)
        _, part = connected_components(
            coo_array((np.ones(len(stuck)), (wiring.device[stuck], wiring.peer_device[stuck])), shape=(size, size)),
            connection="strong",
        )
        here, there = part[wiring.device[stuck]], part[wiring.peer_device[stuck]]
        closed = np.setdiff1d(here[here == there], here[here != there])
        return [cycle for one in closed if len(cycle := stuck[here == one]) > 2]

    def victims(self, port: int) -> tuple[Victim, ...]:
        """The ports that wait, directly or not, on this source, congested egress or first port of a deadlock."""
        wiring, paused = self.wiring, self.fabric.paused
        return tuple(
            Victim(
                device=wiring.names[victim][0],
                port=wiring.names[victim][1],
                paused_fraction=round(float(paused[victim]), 4),
                hops=hops if wiring.cabled[victim] else None,
                paused_by=wiring.devices[wiring.peer_device[victim]] if wiring.cabled[victim] else None,
            )
            for victim, hops in self._trees.get(port, [])
        )

    @cached_property
    def untraced(self) -> Ints:
        """Held ports that no root accounts for."""
        accounted = self.congested.copy()
        accounted[[victim for tree in self._trees.values() for victim, _ in tree]] = True
        accounted[[port for cycle in self.deadlocks for port in cycle]] = True
        return np.flatnonzero(self.held & ~accounted)

    @cached_property
    def crowded(self) -> Mask:
        """Ports where another class does most to back up training traffic, at the port or in a shared buffer."""
        fabric, wiring = self.fabric, self.wiring
        if fabric.training.all():
            return np.zeros(len(wiring), np.bool_)
        trains = fabric.training_gbps > _NOTHING * fabric.speed_gbps
        shares_port = self.congested & trains & (fabric.other_gbps > fabric.training_gbps)
        deep = fabric.other_peak * 8 / fabric.speed_gbps >= self.settings.deep_queue
        unexplained = self.pausing_devices & ~wiring.any_on_device(self.backed_up | self.held)
        return np.asarray(shares_port | (deep & unexplained[wiring.device] & ~wiring.on_host))

    def pressure(self, port: int) -> float:
        """Ranks congested ports: load, marks, delay and the pause that each causes."""
        own = self.fabric.utilization[port], self.fabric.ecn_fraction[port], min(self.queue_delay_ns[port] / MS, 1)
        return float(np.nansum(own)) + sum(victim.paused_fraction or 0 for victim in self.victims(port))

    @cached_property
    def _trees(self) -> dict[int, list[tuple[int, int]]]:
        """Each root's victims and their distance. Roots that stop traffic spread first, as they explain any pause."""
        trees: dict[int, list[tuple[int, int]]] = defaultdict(list)
        if not self.touched.any():
            return trees
        wiring, free = self.wiring, self.touched & ~self.congested
        hard: list[tuple[int, int, int]] = []
        soft = [(int(port), int(port), 0) for port in np.flatnonzero(self.congested | self.crowded)]
        for cycle in self.deadlocks:
            free[cycle] = False
            hard += [(int(port), int(cycle[0]), 0) for port in cycle]
        for source in map(int, self.sources):
            if wiring.cabled[source] and free[held := int(wiring.peer[source])]:
                free[held] = False
                trees[source].append((held, 1))
                (hard if self.stopped[held] else soft).append((held, source, 1))
        for frontier in (hard, soft):
            self._spread(frontier, free, trees)
        if len(self.sources) == 1:
            # Without cables to follow, a lone source is still the only explanation.
            trees[int(self.sources[0])] += [(int(port), 1) for port in np.flatnonzero(free & ~wiring.cabled)]
        return trees

    def _is_empty(self, port: int) -> bool:
        """An empty queue pauses nobody. A depth that is polled slowly may be from before the port was stopped."""
        if self.fabric.peak[port] != 0 or self.crowded[port]:
            return False
        slow = self.fabric.sample(port, "depth_bytes", "peak_bytes").interval_ns > 3 * self.fabric.interval_ns
        return not (slow and self.stopped[port])

    def _spread(
        self, frontier: list[tuple[int, int, int]], free: Mask, trees: dict[int, list[tuple[int, int]]]
    ) -> None:
        wiring, depth = self.wiring, np.nan_to_num(np.fmax(self.fabric.peak, self.fabric.other_peak))
        while frontier:
            reached = []
            # At each switch, the deepest queue is the likeliest reason for its pauses.
            for blocked, root, hops in sorted(frontier, key=lambda entry: -depth[entry[0]]):
                if wiring.port_tier[blocked] == HOST or self._is_empty(blocked):
                    continue
                ingress = wiring.ports_of(wiring.device[blocked])
                feeding = wiring.peer[ingress[wiring.cabled[ingress] & (ingress != blocked)]]
                for port in map(int, feeding[free[feeding]]):
                    free[port] = False
                    trees[root].append((port, hops + 1))
                    reached.append((port, root, hops + 1))
            frontier = reached
