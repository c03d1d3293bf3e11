"""Which hosts and switches are interchangeable, found by colour refinement.

Switches with hosts on them are always told apart, so nothing here depends on the demand being symmetric. The switches
above them share a colour while they have the same links to every colour. Such switches are equally far from every
host and carry equal traffic, so routing over the colours gives exactly the load of routing over the switches.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fabricscope.analytics.capacity.fabric import FabricState
from fabricscope.analytics.capacity.routing.trunks import Colours, mix, numbered, sum_by
from fabricscope.analytics.capacity.workload.demand import Demand
from fabricscope.model.islands import components
from fabricscope.model.topology import Ints, Mask, group_members


class _Arcs(NamedTuple):
    """Both directions of the trunks among some switches, which are numbered from 0."""

    near: Ints
    far: Ints
    signature: Colours

    def refine(self, colours: Colours) -> Colours:
        count = len(np.unique(colours))
        while len(self.near):
            colours = mix(colours, sum_by(self.near, mix(colours[self.far], self.signature), len(colours)))
            before, count = count, len(np.unique(colours))
            if count == before:
                break
        return colours

    def single_out(self, colours: Colours, switches: Ints) -> Colours:
        mark = np.zeros(len(colours), np.int64)
        mark[switches] = np.arange(1, len(switches) + 1)
        return self.refine(mix(colours, mark))

    def parts(self, n_switches: int) -> Iterator[tuple[Ints, Ints, "_Arcs"]]:
        """Each set of switches that these arcs join, with the places of its own arcs, and those numbered anew."""
        part = components(n_switches, self.near, self.far)
        starts, members = group_members(part[self.near], n_switches)
        for one in np.flatnonzero(np.diff(starts)):
            own = members[starts[one] : starts[one + 1]]
            switches, near = np.unique(self.near[own], return_inverse=True)
            yield switches, own, _Arcs(near, np.searchsorted(switches, self.far[own]), self.signature[own])


class Symmetry:
    """Colours of the devices of one fabric. Hosts share a colour if they have the same links to the same switches."""

    def __init__(self, fabric: FabricState, apart: Ints | None = None) -> None:
        """Switches with different values of `apart` never share a colour."""
        topology, n = fabric.topology, fabric.topology.n_devices
        self._trunks = trunks = fabric.trunks
        fixed, colours = np.zeros(n, np.bool_), np.zeros(n, np.uint64)
        fixed[trunks.b[trunks.to_host]] = True
        for near, far in ((trunks.a, trunks.b), (trunks.b, trunks.a)):
            colours += sum_by(near, mix(far, trunks.signature) * fixed[far], n)
        self._label = np.where(topology.is_host, -2, -1 if apart is None else apart)
        self._start = mix(colours, self._label, np.where(fixed, np.arange(n), -1))
        # Only links among the upper switches can tell more apart, and they are a small part of the fabric.
        upper = ~fixed & ~topology.is_host
        self._upper = np.flatnonzero(upper)
        self._inner = np.flatnonzero(upper[trunks.a] & upper[trunks.b])
        ends = (np.cumsum(upper) - 1)[np.stack([trunks.a[self._inner], trunks.b[self._inner]])]
        self._arcs = _Arcs(ends.ravel(), ends[::-1].ravel(), np.tile(trunks.signature[self._inner], 2))

    @cached_property
    def colours(self) -> Colours:
        """The fewest colours that keep routing exact."""
        return self._whole(self._arcs.refine(self._start[self._upper]))

    def single_failures(self, demand: Demand) -> tuple[Colours, Colours, Colours]:
        """`colours, device_class, trunk_class`. Failures of one class have the same effect.

        Each class has a member whose devices have colours of their own, so it can fail without folding again.
        """
        trunks, upper = self._trunks, self.colours[self._upper]
        own, facing = self._views(upper)
        device_class = self._twin_racks(demand)
        device_class[self._upper] = mix(upper, own)
        trunk_class = mix(mix(device_class[trunks.a]) + mix(device_class[trunks.b]), trunks.signature)
        trunk_class[self._inner] += mix(facing).reshape(2, -1).sum(axis=0, dtype=np.uint64)

        everyone, half = np.arange(len(upper)), len(self._inner)
        upper = self._represent(upper, device_class[self._upper], everyone, everyone)
        upper = self._represent(upper, trunk_class[self._inner], self._arcs.near[:half], self._arcs.far[:half])
        return self._whole(upper), device_class, trunk_class

    def _views(self, upper: Colours) -> tuple[Colours, Colours]:
        """How the others look from each upper switch, and each arc's far end from its near one.

        Equal colours do not prove equal failures: a ring of six looks like two of three until one is singled out.
        That changes only the switches joined to it, which in three tiers are a small part of all.
        """
        own, facing, shared = np.zeros(len(upper), np.uint64), np.zeros(len(self._arcs.near), np.uint64), ~_alone(upper)
        for switches, places, arcs in self._arcs.parts(len(upper)):
            for switch in np.flatnonzero(shared[switches]).tolist():
                refined, leaving = arcs.single_out(upper[switches], np.array([switch])), arcs.near == switch
                own[switches[switch]], facing[places[leaving]] = refined.sum(), refined[arcs.far[leaving]]
        return own, facing

    def _twin_racks(self, demand: Demand) -> Colours:
        """The first colours, but shared by racks that can trade places: hosts, leaves and demand, all together."""
        trunks, colours, n = self._trunks, self._start.copy(), len(self._start)
        if demand.kind is None:
            return colours
        host, leaf, signature = trunks.a[trunks.to_host], trunks.b[trunks.to_host], trunks.signature[trunks.to_host]
        cluster, (group, _) = demand.cluster[host], numbered(colours[host])
        whole = _constant(cluster, group) & _constant(group, cluster) & _constant(leaf, group) & (cluster >= 0)
        whole &= ~np.isin(group, group[~whole])
        ends = np.stack([trunks.a, trunks.b])[:, ~trunks.to_host]
        near, far = ends.ravel(), ends[::-1].ravel()
        uplinks = sum_by(near, mix(far, np.tile(trunks.signature[~trunks.to_host], 2)), n)
        gate = mix(uplinks[leaf], self._label[leaf], signature)
        rack = mix(sum_by(host, gate, n)[host], demand.kind[cluster], np.bincount(group)[group])
        colours[host[whole]], colours[leaf[whole]] = rack[whole], mix(rack, gate)[whole]
        return colours

    def _represent(self, colours: Colours, classes: Colours, a: Ints, b: Ints) -> Colours:
        """Singles out the ends of one member of each class. That may do for others near it, so a part takes turns."""
        part = components(len(colours), self._arcs.near, self._arcs.far)
        while True:
            alone = _alone(colours)
            ends_alone = alone[a].astype(np.int64) + alone[b]
            lacking = np.flatnonzero(~np.isin(classes, classes[ends_alone == 2]))
            if not len(lacking):
                return colours
            chosen = lacking[np.argsort(-ends_alone[lacking], kind="stable")]
            for one_for_each in (classes, part[a]):
                chosen = chosen[np.sort(numbered(one_for_each[chosen])[1])]
            colours = self._arcs.single_out(colours, np.concatenate([a[chosen], b[chosen]]))

    def _whole(self, upper: Colours) -> Colours:
        colours = self._start.copy()
        colours[self._upper] = upper
        return colours


def _constant(key: Ints, value: Ints) -> Mask:
    """Whether each row's value is that of all rows with its key."""
    number, first = numbered(key)
    return ~np.isin(number, number[value != value[first[number]]])


def _alone(colours: Colours) -> Mask:
    number, _ = numbered(colours)
    return np.bincount(number)[number] == 1
