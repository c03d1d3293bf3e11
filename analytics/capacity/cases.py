"""Every single failure of a fabric, sorted into cases of equal effect, with one of each worked out."""

from dataclasses import dataclass

import numpy as np

from fabricscope.analytics.capacity.fabric import FabricState, planes_of
from fabricscope.analytics.capacity.routing.folded import Folded
from fabricscope.analytics.capacity.routing.sweep import Sweep
from fabricscope.analytics.capacity.routing.symmetry import Symmetry
from fabricscope.analytics.capacity.routing.trunks import Colours, Trunks, mix, numbered
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.analytics.capacity.workload.demand import Demand
from fabricscope.analytics.capacity.workload.traffic import Traffic
from fabricscope.model.topology import Floats, Ints, group_members

KINDS = ("link", "host_link", "switch", "plane")
LINK, HOST_LINK, SWITCH, PLANE = range(4)


@dataclass(frozen=True, eq=False)
class Cases:
    traffic: Traffic
    route_entries: int
    planes: list[str]
    kind: Ints
    element: Ints
    """Of each failure: a port at the link's lower end, a device, or an index in `planes`."""
    case: Ints
    """Of each failure."""
    example: Ints
    """Of each case: the failure that was worked out."""
    outcomes: Floats
    """Of each case, in the columns that `sweep` names."""

    def after(self, failure: int) -> FabricState:
        fabric, kind, element = self.traffic.folded.fabric, self.kind[failure], self.element[failure]
        if kind == PLANE:
            return fabric.without(planes=[self.planes[element]])
        return fabric.without_ports(fabric.topology.ports_of(element) if kind == SWITCH else np.array([element]))


_Part = tuple[Ints, Ints, Ints, Floats]
"""The `element`, `case`, `example` and `outcomes` of one kind of failure."""


def single_failures(fabric: FabricState, demand: Demand, routing: Routing) -> Cases:
    """For routing that ignores load: an equal or weighted split."""
    trunks, (planes, plane_of) = Trunks.of(fabric), planes_of(fabric.topology)
    colours, device_class, trunk_class = Symmetry(fabric, trunks, plane_of).single_failures(demand)
    folded = Folded.of(fabric, trunks, colours)
    traffic = Traffic(folded, demand, routing)
    sweep = Sweep(traffic)
    links = _Links(folded)
    parts = [
        links.between_switches(sweep, trunk_class),
        links.to_hosts(sweep, traffic.cell, trunk_class),
        _switches(sweep, folded, device_class),
        _planes(sweep, folded, plane_of, len(planes) if len(planes) > 1 else 0),
    ]
    elements, cases, examples, outcomes = zip(*parts, strict=True)
    n_failures, n_cases = ([len(part) for part in column] for column in (elements, examples))
    return Cases(
        traffic,
        sweep.route_entries,
        planes,
        np.repeat(np.arange(len(KINDS)), n_failures),
        np.concatenate(elements),
        np.concatenate([case + sum(n_cases[:kind]) for kind, case in enumerate(cases)]),
        np.concatenate([example + sum(n_failures[:kind]) for kind, example in enumerate(examples)]),
        np.concatenate(outcomes),
    )


class _Links:
    """The live links, in the order of their trunks."""

    def __init__(self, folded: Folded) -> None:
        trunks, topology = folded.trunks, folded.fabric.topology
        self._folded = folded
        self._starts, order = group_members(trunks.of_link, len(trunks.a))
        self._trunk, ids = trunks.of_link[order], trunks.link_ids[order]
        self._speed = folded.fabric.gbps[ids]
        self._port = 2 * ids + (
            topology.tier[topology.peer_device[2 * ids]] < topology.tier[topology.port_device[2 * ids]]
        )

    def between_switches(self, sweep: Sweep, trunk_class: Colours) -> _Part:
        folded = self._folded
        links = np.flatnonzero(~folded.trunks.to_host[self._trunk])
        trunk = self._trunk[links]
        case, example = _cases(
            mix(trunk_class[trunk], self._speed[links].view(np.uint64)), folded.width[folded.bundle[trunk]]
        )
        outcomes = [sweep.lose_link(folded.bundle[self._trunk[link]], self._others(link)) for link in links[example]]
        return self._port[links], case, example, np.reshape(outcomes, (-1, 6))

    def to_hosts(self, sweep: Sweep, cell: Ints, trunk_class: Colours) -> _Part:
        folded = self._folded
        links = np.flatnonzero(folded.trunks.to_host[self._trunk])
        host, gate = folded.trunks.a[self._trunk[links]], folded.bundle[self._trunk[links]]
        kind, first = numbered(mix(trunk_class[self._trunk[links]], self._speed[links].view(np.uint64)))
        blocks = [sweep.lose_host_link(folded.place[host[at]], gate[at], self._others(links[at])) for at in first]
        block_starts = np.cumsum([0, *map(len, blocks)])
        case = block_starts[kind] + cell[host] - sweep.cell_starts[folded.place[host]]
        return self._port[links], case, numbered(case)[1], np.concatenate([np.zeros((0, 6)), *blocks])

    def _others(self, link: int) -> Floats:
        """The speeds of the links that run beside this one."""
        start, end = self._starts[self._trunk[link] : self._trunk[link] + 2]
        return np.concatenate([self._speed[start:link], self._speed[link + 1 : end]])


def _switches(sweep: Sweep, folded: Folded, device_class: Colours) -> _Part:
    trunks, tails = folded.trunks, folded.graph.tail
    switches = np.union1d(trunks.a[~trunks.to_host], trunks.b)
    case, example = _cases(device_class[switches], folded.node_size[folded.place[switches]])
    starts, arcs = group_members(tails, len(folded.node_size) + 1)
    nodes = folded.place[switches[example]]
    outcomes = [sweep.lose_bundles(arcs[starts[node] : starts[node + 1]] // 2) for node in nodes]
    return switches, case, example, np.reshape(outcomes, (-1, 6))


def _planes(sweep: Sweep, folded: Folded, plane_of: Ints, n_planes: int) -> _Part:
    trunks = folded.trunks
    touched = [(plane_of[trunks.a] == plane) | (plane_of[trunks.b] == plane) for plane in range(n_planes)]
    planes = np.flatnonzero([mask.any() for mask in touched])
    outcomes = [sweep.lose_bundles(np.unique(folded.bundle[touched[plane]])) for plane in planes]
    return planes, np.arange(len(planes)), np.arange(len(planes)), np.reshape(outcomes, (-1, 6))


def _cases(keys: Colours, folded_size: Ints) -> tuple[Ints, Ints]:
    """`case, example`, where each example is a member that the folded fabric keeps on its own."""
    case, _ = numbered(keys)
    alone = np.flatnonzero(folded_size == 1)
    return case, alone[numbered(case[alone])[1]]
