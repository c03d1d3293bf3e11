"""Who waits for whom: follows pause against its direction, from the ports that start it to those that suffer.

A held egress waits on the device at the far end. A host forwards nothing, so there the trail ends. A switch pauses
because its own egress queues are backed up: each of those is held in turn, or is itself a root.
"""

from functools import cached_property

import numpy as np
from pydantic import Field

from fabricscope.analytics.state.ports.fabric import Fabric
from fabricscope.analytics.state.ports.pause_trees import NO_TREE, Branches, Tree, Trees, spread
from fabricscope.analytics.state.reuse import Reuse
from fabricscope.model.keys import distinct
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.topology import HOST, Floats, Ints, Mask
from fabricscope.model.units import MS, US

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
_SHARE_OF_DEEPEST, _MOSTLY = 0.25, 0.6
# A sample that is stamped half an interval late shows this much of its paused time. No traffic is none at any stamp.
_STAMPED_LATE = 2 / 3


class PauseGraph:
    """It follows only the ports that are paused, pausing or queueing."""

    def __init__(self, fabric: Fabric, settings: PauseSettings, reuse: Reuse) -> None:
        self._reuse = reuse
        self.fabric, self.wiring, self.settings = fabric, fabric.wiring, settings
        ports = fabric.in_pause
        touched = ports[fabric.paused[ports] >= settings.touched_above]
        self._touched = touched[~fabric.down[touched]]
        self._held = self._touched[fabric.paused[self._touched] >= settings.held_above]
        self._pausing = ports[fabric.pausing[ports] >= min(settings.touched_above, settings.held_above)]

    @cached_property
    def touched(self) -> Mask:
        return self.wiring.mask(self._touched)

    @cached_property
    def held(self) -> Mask:
        return self.wiring.mask(self._held)

    @cached_property
    def stopped(self) -> Mask:
        fabric, held = self.fabric, self._held
        sent, speed = fabric.lossless_gbps[held], fabric.speed_gbps[held]
        sending = sent > _NOTHING * np.where(speed >= 0, speed, 100)
        # A pause with no break in it lets nothing through, whatever an older byte count says.
        if (doubted := sending & (fabric.timed_pause[held] >= 1 - _NOTHING)).any():
            ports = held[doubted]
            counted_ns, every_ns = fabric.samples(ports, "gbps", "tx_gbps").T
            far = self.wiring.far_ends(ports)
            timed = fabric.samples(ports, "paused_fraction"), fabric.samples(far, "pausing_fraction")
            timed_ns, timed_every_ns = (
                np.maximum(timed[0][:, 0], timed[1][:, 0]),
                np.minimum(timed[0][:, 1], timed[1][:, 1]),
            )
            sending[doubted] = (timed_ns - counted_ns < np.minimum(every_ns, timed_every_ns) // 2) & (
                every_ns < 3 * timed_every_ns
            )
        least = self.settings.stopped_above * np.where(sent == 0, _STAMPED_LATE, 1)
        return self.wiring.mask(held[(fabric.paused[held] >= least) & ~sending])

    @cached_property
    def pausing_devices(self) -> Mask:
        return self.wiring.devices_with(
            self._pausing[self.fabric.pausing[self._pausing] >= self.settings.touched_above]
        )

    @cached_property
    def congested_ports(self) -> Ints:
        """Backed up by their own load, and not by a pause from further on."""
        if not len(ports := self._backed_up):
            return ports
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
        if len(stuck) > 1:
            stuck = stuck[self.stopped[stuck] & wiring.cabled[stuck] & ~wiring.on_host[stuck]]
            stuck = stuck[~(self.fabric.signal("depth_bytes")[stuck] == 0)]
        # A graph of devices is enough, and stays small where one of ports would not.
        near, far = wiring.device[stuck], wiring.peer_device[stuck]
        if len(stuck) <= 1 or not _has_cycle(near, far, len(wiring.devices)):
            return []
        # Imported only now, as it would add a fifth of a second to every start.
        from scipy.sparse import coo_array, csgraph

        graph = coo_array((np.ones(len(stuck)), (near, far)), shape=(len(wiring.devices),) * 2)
        _, part = csgraph.connected_components(graph, connection="strong")
        here, there = part[near], part[far]
        closed = np.setdiff1d(here[here == there], here[here != there])
        return [cycle for one in closed if self._is_a_deadlock(cycle := stuck[here == one])]

    def _is_a_deadlock(self, cycle: Ints) -> bool:
        """A ring is. Neighbours also pause each other between two storms, but then something else holds them too."""
        pairs = np.unique(np.sort([self.wiring.device[cycle], self.wiring.peer_device[cycle]], axis=0), axis=1)
        if pairs.shape[1] >= len(np.unique(pairs)):
            return True
        others = np.setdiff1d(self._touched, cycle)
        return not self.wiring.devices_with(cycle)[self.wiring.device[others]].any()

    def tree(self, port: int) -> Tree:
        """The ports that wait, directly or not, on this source, congested egress or first port of a deadlock."""
        return self._trees.of(port) if len(self._touched) else NO_TREE

    def holds_others(self, ports: Ints) -> Mask:
        """Whether each of these roots has a victim that is held."""
        if not len(self._held):
            return np.zeros(len(ports), np.bool_)
        branches = self._trees.branches
        return np.isin(ports, branches.root[self.held[branches.port]])

    @cached_property
    def untraced(self) -> Ints:
        """Held ports that no root accounts for."""
        if not len(self._held):
            return self._held
        accounted = self.congested.copy()
        accounted[self._trees.branches.port] = True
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
        caused = self._trees.pause_caused(ports) if len(self._touched) else 0
        return np.add(np.nansum(own, axis=0, dtype=np.float64), caused)

    @cached_property
    def _backed_up(self) -> Ints:
        """Switch ports with more to send than they can."""
        fabric, wiring = self.fabric, self.wiring
        deep_ns = self.settings.deep_queue
        ports = fabric.where(lambda of: (of.signal("ecn_marked_per_s") > 0) | (of.queue_delay_ns >= deep_ns))
        if len(ports):  # real fabrics always mark a little
            slight = ~(fabric.ecn_fraction[ports] > _NOTHING) & ~(fabric.queue_delay_ns[ports] >= deep_ns)
            ports = ports[~(slight & (fabric.usual_share[ports] > _MOSTLY) & (fabric.utilization[ports] < FULL))]
        if len(self._pausing):
            full = np.concatenate([self._touched, fabric.loaded])
            full = distinct(full[self.pausing_devices[wiring.device[full]] & ~wiring.on_host[full]])
            if len(full := full[~wiring.mask(ports)[full]]):
                # How deep a queue gets before PFC acts depends on the buffer, so compare within the switch.
                peak, deepest = fabric.peak[full], wiring.over_device(np.fmax, full, fabric.peak.__getitem__)
                queued = ((peak >= _SHARE_OF_DEEPEST * deepest) | self.stopped[full]) & (peak > 0)
                ports = np.sort(np.append(ports, full[queued | np.isnan(peak)]))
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
        ports = ports[~(np.fmax(fabric.signal("pausing_fraction")[ports], fabric.signal("pfc_tx_per_s")[ports]) == 0)]
        # Frames only bound the paused time, and switches pass bursts of them on: that alone blames no switch.
        peers = wiring.peer[ports]
        ports = ports[~wiring.cabled[ports] | self.stopped[peers] | ~np.isnan(fabric.timed_pause[peers])]
        # A switch is judged on its own samples alone, which may be older than its neighbours'.
        was_held = wiring.over_device(np.fmax, ports, fabric.signal("paused_fraction").__getitem__)
        # A switch that shows no queues of its own may well be waiting on something else.
        own_signs = fabric.signal("gbps"), fabric.peak, fabric.signal("xmit_wait_per_s")
        shown = wiring.over_device(np.fmax, ports, lambda own: np.fmax.reduce([sign[own] for sign in own_signs]))
        return ports[~(was_held >= self.settings.held_above) & ~np.isnan(shown)]

    @cached_property
    def _trees(self) -> Trees:
        """Each root's victims and their distance. Roots that stop traffic spread first, as they explain any pause."""
        wiring, sources = self.wiring, self.sources
        free = self.touched & ~self.congested
        cycles = [Branches.at(0, cycle, np.full(len(cycle), cycle[0])) for cycle in self.deadlocks]
        for cycle in self.deadlocks:
            free[cycle] = False
        holding = sources[wiring.cabled[sources]]
        holding = holding[free[holding ^ 1]]
        free[holding ^ 1] = False
        held, rest = Branches.at(1, holding ^ 1, holding), self._touched[free[self._touched]]
        roots = self.congested_ports
        roots = np.union1d(roots, self.crowded_ports) if len(self.crowded_ports) else roots
        hard = Branches.joined(*cycles, held.only(self.stopped[held.port]))
        soft = Branches.joined(Branches.at(0, roots, roots), held.only(~self.stopped[held.port]))
        found, loose, rest = [held], rest[~wiring.cabled[rest]], rest[wiring.cabled[rest]]
        for frontier in (hard, soft):
            reached, rest = spread(self.fabric, frontier, rest, self._passes_pause_on)
            found += reached
        if len(sources) == 1 and len(loose):
            # Without cables to follow, a lone source is still the only explanation.
            found.append(Branches.at(1, loose, np.full(len(loose), sources[0])))
        return Trees(Branches.joined(*found), wiring, self.fabric.paused, self._reuse)

    def _passes_pause_on(self, ports: Ints) -> Mask:
        """An empty queue pauses nobody. A depth that is polled slowly may be from before the port was stopped."""
        queued = (self.fabric.peak[ports] != 0) | self.crowded[ports]
        if (doubted := ~queued & self.stopped[ports]).any():
            intervals = self.fabric.samples(ports[doubted], "depth_bytes", "peak_bytes")[:, 1]
            queued[doubted] = intervals > 3 * self.fabric.interval_ns
        return queued


def _has_cycle(near: Ints, far: Ints, n_devices: int) -> bool:
    """Edges into a device that no edge leaves are peeled off, until none or only cycles are left."""
    while len(near):
        leaves = np.zeros(n_devices, np.bool_)
        leaves[near] = True
        if (onward := leaves[far]).all():
            return True
        near, far = near[onward], far[onward]
    return False
