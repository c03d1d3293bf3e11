"""Who waits for whom: follows pause against its direction, from the ports that start it to those that suffer.

A held egress waits on the device at the far end. A host forwards nothing, so there the trail ends. A switch pauses
because its own egress queues are backed up: each of those is held in turn, or is itself a root.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np
from pydantic import Field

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
    """It scans the fabric for the ports that are paused, pausing or queueing, and from there on follows only those."""

    def __init__(self, fabric: Fabric, settings: PauseSettings) -> None:
        self.fabric, self.wiring, self.settings = fabric, fabric.wiring, settings
        touched = np.flatnonzero(fabric.paused >= settings.touched_above)
        self._touched = touched[~fabric.down[touched]]
        self._held = self._touched[fabric.paused[self._touched] >= settings.held_above]
        self._pausing = np.flatnonzero(fabric.pausing >= min(settings.touched_above, settings.held_above))
        self.touched, self.held = self.wiring.mask(self._touched), self.wiring.mask(self._held)
        self._victims: dict[int, tuple[Victim, ...]] = {}

    @cached_property
    def stopped(self) -> Mask:
        fabric, held = self.fabric, self._held
        sending = fabric.lossless_gbps[held] > _NOTHING * np.where(
            fabric.speed_gbps[held] >= 0, fabric.speed_gbps[held], 100
        )
        # A pause with no break in it lets nothing through, whatever an older byte count says.
        sending &= ~(fabric.timed_pause[held] >= 1 - _NOTHING)
        return self.wiring.mask(held[(fabric.paused[held] >= self.settings.stopped_above) & ~sending])

    @cached_property
    def pausing_devices(self) -> Mask:
        return self.wiring.devices_with(
            self._pausing[self.fabric.pausing[self._pausing] >= self.settings.touched_above]
        )

    @cached_property
    def congested_ports(self) -> Ints:
        """Backed up by their own load, and not by a pause from further on."""
        ports = self._backed_up
        return ports[~self.touched[ports] | (~self.held[ports] & (self.fabric.utilization[ports] >= FULL))]

    @cached_property
    def congested(self) -> Mask:
        return self.wiring.mask(self.congested_ports)

    @cached_property
    def sources(self) -> Ints:
        """Ports that hold their neighbour though nothing that they forward to is backed up."""
        fabric, wiring, ports = self.fabric, self.wiring, self._pausing
        if not len(ports):
            return ports
        ports = ports[~fabric.down[ports]]
        on_host, share = wiring.on_host[ports], fabric.pausing[ports]
        # A NIC has no other reason to pause, so even a little counts: a long sample dilutes a burst's worth.
        nics = ports[on_host & (share >= self.settings.touched_above)]
        switches = self._unexcused(ports[~on_host & (share >= self.settings.held_above)])
        return np.sort(np.concatenate([nics, switches]))

    @cached_property
    def deadlocks(self) -> list[Ints]:
        """Cycles of stopped, non-empty queues that wait on nothing but each other."""
        wiring, stuck = self.wiring, self._held
        if len(stuck) > 2:
            stuck = stuck[self.stopped[stuck] & wiring.cabled[stuck] & ~wiring.on_host[stuck]]
            stuck = stuck[~(self.fabric.depth[stuck] == 0)]
        # A graph of devices is enough, and stays small where one of ports would not.
        near, far = wiring.device[stuck], wiring.peer_device[stuck]
        if len(stuck) <= 2 or not _has_cycle(near, far, len(wiring.devices)):
            return []
        # Imported only now, as it would add a fifth of a second to every start.
        from scipy.sparse import coo_array, csgraph

        graph = coo_array((np.ones(len(stuck)), (near, far)), shape=(len(wiring.devices),) * 2)
        _, part = csgraph.connected_components(graph, connection="strong")
        here, there = part[near], part[far]
        closed = np.setdiff1d(here[here == there], here[here != there])
        return [cycle for one in closed if len(cycle := stuck[here == one]) > 2]

    def victims(self, port: int) -> tuple[Victim, ...]:
        """The ports that wait, directly or not, on this source, congested egress or first port of a deadlock."""
        if port not in self._victims:
            self._victims[port] = self._describe(self._trees[port]) if port in self._trees else ()
        return self._victims[port]

    def holds_others(self, ports: Ints) -> Mask:
        """Whether each of these roots has a victim that is held."""
        roots = [root for root, tree in self._trees.items() if any(self.held[victim] for victim, _ in tree)]
        return self.wiring.mask(np.array(roots, np.int64))[ports]

    @cached_property
    def untraced(self) -> Ints:
        """Held ports that no root accounts for."""
        if not len(self._held):
            return self._held
        accounted = self.congested.copy()
        accounted[[victim for tree in self._trees.values() for victim, _ in tree]] = True
        accounted[[port for cycle in self.deadlocks for port in cycle]] = True
        return self._held[~accounted[self._held]]

    @cached_property
    def crowded_ports(self) -> Ints:
        """Ports where another class does most to back up training traffic, at the port or in a shared buffer."""
        fabric, wiring = self.fabric, self.wiring
        if not fabric.classes_differ:
            return np.empty(0, np.int64)
        ports = self.congested_ports
        ours = fabric.training_gbps[ports]
        sharing = ports[(ours > _NOTHING * fabric.speed_gbps[ports]) & (fabric.other_gbps[ports] > ours)]
        if not len(self._pausing):
            return sharing
        beside = wiring.ports_on(np.flatnonzero(self.pausing_devices & ~self._waiting_devices & (wiring.tier != HOST)))
        deep = fabric.other_peak[beside] * 8 / fabric.speed_gbps[beside] >= self.settings.deep_queue
        return np.sort(np.concatenate([sharing, beside[deep]]))

    @cached_property
    def crowded(self) -> Mask:
        return self.wiring.mask(self.crowded_ports)

    def pressures(self, ports: Ints) -> Floats:
        """Ranks congested ports: load, marks, delay and the pause that each causes."""
        fabric = self.fabric
        own = fabric.utilization[ports], fabric.ecn_fraction[ports], np.minimum(fabric.queue_delay_ns[ports] / MS, 1)
        caused = [self.pause_caused(port) for port in ports.tolist()] if self._trees else 0
        return np.add(np.nansum(own, axis=0, dtype=np.float64), caused)

    def pause_caused(self, port: int) -> float:
        return sum(victim.paused_fraction or 0 for victim in self.victims(port)) if port in self._trees else 0

    @cached_property
    def _backed_up(self) -> Ints:
        """Switch ports with more to send than they can."""
        fabric, wiring = self.fabric, self.wiring
        backed_up = fabric.marking | (fabric.queue_delay_ns >= self.settings.deep_queue)
        if len(self._pausing):
            full = np.flatnonzero(self.touched | (fabric.utilization >= 0.9))
            full = full[self.pausing_devices[wiring.device[full]] & ~wiring.on_host[full] & ~backed_up[full]]
            if len(full):
                # How deep a queue gets before PFC acts depends on the buffer, so compare within the switch.
                peak, deepest = fabric.peak[full], wiring.over_device(np.fmax, full, fabric.peak.take)
                queued = ((peak >= _SHARE_OF_DEEPEST * deepest) | self.stopped[full]) & (peak > 0)
                backed_up[full] = queued | np.isnan(peak)
        ports = np.flatnonzero(backed_up)
        return ports[~wiring.on_host[ports] & ~fabric.down[ports]]

    @cached_property
    def _waiting_devices(self) -> Mask:
        return self.wiring.devices_with(np.concatenate([self._backed_up, self._held]))

    def _unexcused(self, ports: Ints) -> Ints:
        """Those of these pausing switch ports for which nothing else on the switch accounts."""
        fabric, wiring = self.fabric, self.wiring
        if len(ports):
            ports = ports[~(self._waiting_devices | wiring.devices_with(self.crowded_ports))[wiring.device[ports]]]
        if not len(ports):
            return ports
        ports = ports[~(np.fmax(fabric.queue("pausing_fraction")[ports], fabric.queue("pfc_tx_per_s")[ports]) == 0)]
        # Frames only bound the paused time, and switches pass bursts of them on: that alone blames no switch.
        peers = wiring.peer[ports]
        ports = ports[~wiring.cabled[ports] | self.stopped[peers] | ~np.isnan(fabric.timed_pause[peers])]
        # A switch is judged on its own samples alone, which may be older than its neighbours'.
        was_held = wiring.over_device(np.fmax, ports, fabric.queue("paused_fraction").__getitem__)
        # A switch that shows no queues may well be waiting on something else.
        shown = wiring.over_device(np.fmax, ports, lambda own: np.fmax(fabric.gbps[own], fabric.peak[own]))
        return ports[~(was_held >= self.settings.held_above) & ~np.isnan(shown)]

    def _describe(self, tree: list[tuple[int, int]]) -> tuple[Victim, ...]:
        wiring, ports = self.wiring, np.array([victim for victim, _ in tree], np.int64)
        paused, beyond = self.fabric.paused[ports].tolist(), wiring.peer_device[ports].tolist()
        return tuple(
            Victim(
                device=device,
                port=port,
                paused_fraction=round(share, 4),
                hops=hops if far >= 0 else None,
                paused_by=wiring.devices[far] if far >= 0 else None,
            )
            for (device, port), (_, hops), share, far in zip(wiring.names.of(ports), tree, paused, beyond, strict=True)
        )

    @cached_property
    def _trees(self) -> dict[int, list[tuple[int, int]]]:
        """Each root's victims and their distance. Roots that stop traffic spread first, as they explain any pause."""
        trees: dict[int, list[tuple[int, int]]] = defaultdict(list)
        if not len(self._touched):
            return trees
        wiring = self.wiring
        free = self._touched[~self.congested[self._touched]]
        loose, free = free[~wiring.cabled[free]], free[wiring.cabled[free]]
        # By the device that pauses them, and in the order of its ports.
        waiting: dict[int, dict[int, None]] = defaultdict(dict)
        free = np.sort(free ^ 1) ^ 1
        for port, device in zip(free.tolist(), wiring.peer_device[free].tolist(), strict=True):
            waiting[device][port] = None
        roots = (
            np.union1d(self.congested_ports, self.crowded_ports) if len(self.crowded_ports) else self.congested_ports
        )
        hard: list[tuple[int, int, int]] = []
        soft = [(port, port, 0) for port in roots[wiring.devices_with(free ^ 1)[wiring.device[roots]]].tolist()]
        for cycle in self.deadlocks:
            for port in cycle.tolist():
                waiting[wiring.peer_device[port]].pop(port, None)
                hard.append((port, int(cycle[0]), 0))
        for source in self.sources.tolist():
            if wiring.cabled[source] and (held := source ^ 1) in waiting[wiring.device[source]]:
                del waiting[wiring.device[source]][held]
                trees[source].append((held, 1))
                (hard if self.stopped[held] else soft).append((held, source, 1))
        for frontier in (hard, soft):
            self._spread(frontier, waiting, trees)
        if len(self.sources) == 1:
            # Without cables to follow, a lone source is still the only explanation.
            trees[int(self.sources[0])] += [(port, 1) for port in loose.tolist()]
        return trees

    def _is_empty(self, port: int) -> bool:
        """An empty queue pauses nobody. A depth that is polled slowly may be from before the port was stopped."""
        if self.fabric.peak[port] != 0 or self.crowded[port]:
            return False
        slow = self.fabric.sample(port, "depth_bytes", "peak_bytes").interval_ns > 3 * self.fabric.interval_ns
        return not (slow and self.stopped[port])

    def _spread(
        self,
        frontier: list[tuple[int, int, int]],
        waiting: dict[int, dict[int, None]],
        trees: dict[int, list[tuple[int, int]]],
    ) -> None:
        fabric, wiring = self.fabric, self.wiring
        while frontier:
            reached, ports = [], np.array([port for port, _, _ in frontier])
            # At each switch, the deepest queue is the likeliest reason for its pauses.
            order = np.argsort(-np.fmax(np.fmax(fabric.peak[ports], fabric.other_peak[ports]), 0), kind="stable")
            order = order[~wiring.on_host[ports[order]]]
            for at, device in zip(order.tolist(), wiring.device[ports[order]].tolist(), strict=True):
                blocked, root, hops = frontier[at]
                if not waiting.get(device) or self._is_empty(blocked):
                    continue
                for port in [port for port in waiting[device] if port != blocked ^ 1]:
                    del waiting[device][port]
                    trees[root].append((port, hops + 1))
                    reached.append((port, root, hops + 1))
            frontier = reached


def _has_cycle(near: Ints, far: Ints, n_devices: int) -> bool:
    """Edges into a device that no edge leaves are peeled off, until none or only cycles are left."""
    while len(near):
        leaves = np.zeros(n_devices, np.bool_)
        leaves[near] = True
        if (onward := leaves[far]).all():
            return True
        near, far = near[onward], far[onward]
    return False
