"""Every single failure of a fabric, sorted into cases of equal effect, with one of each worked out."""

from dataclasses import dataclass

import numpy as np

from fabricscope.analytics.capacity.fabric import FabricState, planes_of, port_label
from fabricscope.analytics.capacity.routing.folded import Folded
from fabricscope.analytics.capacity.routing.sweep import Left, Sweep
from fabricscope.analytics.capacity.routing.symmetry import Symmetry
from fabricscope.analytics.capacity.routing.trunks import Colours, mix, numbered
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

    def name(self, failure: int) -> str:
        topology, kind, element = self.traffic.folded.fabric.topology, self.kind[failure], self.element[failure]
        if kind == PLANE:
            return f"plane {self.planes[element]}"
        return topology.names[element] if kind == SWITCH else port_label(topology, element)

    def after(self, failure: int) -> FabricState:
        fabric, kind, element = self.traffic.folded.fabric, self.kind[failure], self.element[failure]
        if kind == PLANE:
            return fabric.without(planes=[self.planes[element]])
        return fabric.without_ports(fabric.topology.ports_of(element) if kind == SWITCH else np.array([element]))


_Part = tuple[Ints, Ints, Ints, Floats]
"""The `element`, `case`, `example` and `outcomes` of one kind of failure."""


def single_failures(fabric: FabricState, demand: Demand, routing: Routing) -> Cases:
    """For routing that ignores load: an equal or weighted split."""
    planes, plane_of = planes_of(fabric.topology)
    colours, device_class, trunk_class = Symmetry(fabric, plane_of).single_failures(demand)
    folded = Folded.of(fabric, colours)
    traffic = Traffic(folded, demand, routing)
    sweep = Sweep(traffic)
    links = _Links(traffic, trunk_class)
    parts = [
        links.between_switches(sweep),
        links.to_hosts(sweep),
        _switches(sweep, folded, device_class),
        _planes(sweep, folded, plane_of),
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
    """The live links."""

    def __init__(self, traffic: Traffic, trunk_class: Colours) -> None:
        self._traffic, fabric = traffic, traffic.folded.fabric
        self._trunk, ids, topology = fabric.trunks.of_link, fabric.trunks.link_ids, fabric.topology
        self._speed, tiers = fabric.gbps[ids], topology.tier[topology.port_device].reshape(-1, 2)
        self._port = 2 * ids + (tiers[:, 1] < tiers[:, 0])[ids]
        self._class, self._to_host = mix(trunk_class[self._trunk], self._speed), fabric.trunks.to_host[self._trunk]

    def between_switches(self, sweep: Sweep) -> _Part:
        folded, links = self._traffic.folded, np.flatnonzero(~self._to_host)
        bundle = folded.bundle[self._trunk[links]]
        case, example = _cases(self._class[links], folded.width[bundle])
        outcomes = sweep.lose_bundles((np.arange(len(example) + 1), bundle[example]), self._left(links[example]))
        return self._port[links], case, example, outcomes

    def to_hosts(self, sweep: Sweep) -> _Part:
        folded, links = self._traffic.folded, np.flatnonzero(self._to_host)
        host, gate = folded.trunks.a[self._trunk[links]], folded.bundle[self._trunk[links]]
        kind, first = numbered(self._class[links])
        starts, outcomes = sweep.lose_host_links(folded.place[host[first]], gate[first], self._left(links[first]))
        case = starts[kind] + self._traffic.cell[host] - sweep.cell_starts[folded.place[host]]
        return self._port[links], case, numbered(case)[1], outcomes

    def _left(self, links: Ints) -> Left:
        """Of the trunk of each of these links, without it."""
        trunks, trunk, speed = self._traffic.folded.trunks, self._trunk[links], self._speed[links]
        others: Floats = trunks.links[trunk].astype(np.float64) - 1
        if self._traffic.routing.by_capacity:
            gbps = np.where(others > 0, trunks.gbps[trunk] - speed, 0.0)
            return Left(gbps, np.where(others > 0, gbps, np.inf))
        faster, next_slowest = self._speed > trunks.slowest[self._trunk], np.full(len(trunks.a), np.inf)
        np.minimum.at(next_slowest, self._trunk[faster], self._speed[faster])
        only_slowest = (speed == trunks.slowest[trunk]) & (np.bincount(self._trunk, faster)[trunk] == others)
        return Left(others, np.maximum(others, 1) * np.where(only_slowest, next_slowest[trunk], trunks.slowest[trunk]))


def _switches(sweep: Sweep, folded: Folded, device_class: Colours) -> _Part:
    trunks, n_nodes = folded.trunks, len(folded.node_size)
    switches = np.flatnonzero(np.bincount(np.concatenate([trunks.a[~trunks.to_host], trunks.b])))
    case, example = _cases(device_class[switches], folded.node_size[folded.place[switches]])
    case_of_node = np.full(n_nodes + 1, -1)
    case_of_node[folded.place[switches[example]]] = np.arange(len(example))
    return switches, case, example, _without_arcs(sweep, case_of_node[folded.graph.tail], len(example))


def _planes(sweep: Sweep, folded: Folded, plane_of: Ints) -> _Part:
    switches, plane_of_node = ~folded.fabric.topology.is_host, np.full(len(folded.node_size) + 1, -1)
    plane_of_node[folded.place[switches]] = plane_of[switches]
    of_arc = plane_of_node[folded.graph.tail]
    planes = np.unique(of_arc[of_arc >= 0]) if plane_of.max() > 0 else of_arc[:0]
    outcomes = _without_arcs(sweep, np.where(np.isin(of_arc, planes), planes.searchsorted(of_arc), -1), len(planes))
    return planes, np.arange(len(planes)), np.arange(len(planes)), outcomes


def _without_arcs(sweep: Sweep, case_of_arc: Ints, n_cases: int) -> Floats:
    """The outcome of each case, which takes the bundles of its arcs."""
    arcs = np.flatnonzero(case_of_arc >= 0)
    starts, members = group_members(case_of_arc[arcs], n_cases)
    return sweep.lose_bundles((starts, arcs[members] // 2))


def _cases(keys: Colours, folded_size: Ints) -> tuple[Ints, Ints]:
    """`case, example`, where each example is a member that the folded fabric keeps on its own."""
    case, _ = numbered(keys)
    alone = np.flatnonzero(folded_size == 1)
    return case, alone[numbered(case[alone])[1]]
