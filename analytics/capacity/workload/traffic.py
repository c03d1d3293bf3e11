"""Demand laid on a folded fabric.

A cell is the hosts of one cluster in one group, which are wholly interchangeable. Load is kept for each slot: one for
each arc between switches, then one for each arc of each cell's gates.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fabricscope.analytics.capacity.routing.folded import Folded, Graph
from fabricscope.analytics.capacity.routing.paths import Router, Routes
from fabricscope.analytics.capacity.routing.trunks import numbered
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.analytics.capacity.workload.demand import Demand
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Floats, Ints, Mask

_ARCS_AT_ONCE = 4_000_000


class Flows(NamedTuple):
    """Traffic between cells, sorted by the pair of groups that it runs between."""

    src: Ints
    dst: Ints
    gbps: Floats
    pair_starts: Ints
    cell_size: Ints
    cell_offset: Ints
    """A gate's arc plus this is the cell's slot for it."""
    inner_width: Ints
    """Trunks behind each arc between switches."""


class Tally(NamedTuple):
    """Gb/s added to one trunk of each slot, with a list of the slots touched so that clearing it is cheap."""

    gbps: Floats
    touched: Mask
    slots: Ints
    n_touched: Ints

    @classmethod
    def empty(cls, n_slots: int) -> "Tally":
        return cls(np.zeros(n_slots), np.zeros(n_slots, np.bool_), np.empty(n_slots, np.int64), np.zeros(1, np.int64))


class Traffic:
    def __init__(self, folded: Folded, demand: Demand, routing: Routing) -> None:
        self.folded, self.demand, self.routing = folded, demand, routing
        hosts = np.flatnonzero(folded.fabric.topology.is_host)
        n_clusters, n_inner, gate_starts = demand.rates.shape[0], folded.n_inner_arcs, folded.graph.gate_starts
        self.cell = np.full(len(folded.place), -1)
        self.cell[hosts], first = numbered(folded.place[hosts] * (n_clusters + 1) + demand.cluster[hosts] + 1)
        self.cell_group, self.cell_cluster = folded.place[hosts[first]], demand.cluster[hosts[first]]
        size = np.bincount(self.cell[hosts], minlength=len(first))

        slots = 2 * np.diff(gate_starts)[self.cell_group]
        offset = n_inner + np.cumsum(slots) - slots - 2 * gate_starts[self.cell_group]
        self.slot_cell = np.concatenate([np.full(n_inner, -1), np.repeat(np.arange(len(first)), slots)])
        self.slot_arc = np.arange(len(self.slot_cell))
        self.slot_arc[n_inner:] -= offset[self.slot_cell[n_inner:]]

        active = np.flatnonzero(self.cell_cluster >= 0)
        member = sparse.csr_array((np.ones(len(active)), (active, self.cell_cluster[active])), (len(first), n_clusters))
        rates = (member @ demand.rates @ member.T).tocoo()
        src, dst = rates.row.astype(np.int64), rates.col.astype(np.int64)
        gbps = rates.data * size[src] * (size[dst] - (src == dst))
        key = self.cell_group[dst] * folded.n_groups + self.cell_group[src]
        kept = np.flatnonzero(gbps > 0)
        kept = kept[np.argsort(key[kept], kind="stable")]
        pairs, starts = np.unique(key[kept], return_index=True)
        self.pair_dst, self.pair_src = np.divmod(pairs, max(folded.n_groups, 1))
        width = np.repeat(folded.width[: n_inner // 2], 2)
        self.flows = Flows(src[kept], dst[kept], gbps[kept], np.append(starts, len(kept)), size, offset, width)

    @property
    def n_slots(self) -> int:
        return len(self.slot_arc)

    @cached_property
    def flow_pair(self) -> Ints:
        return np.repeat(np.arange(len(self.pair_src)), np.diff(self.flows.pair_starts))

    @cached_property
    def pair_gbps(self) -> Floats:
        return np.bincount(self.flow_pair, self.flows.gbps, len(self.pair_src)).astype(np.float64)

    @cached_property
    def usable_gbps(self) -> Floats:
        """Of each slot: the load on one trunk that fills its busiest link."""
        graph = self.folded.graph
        return (graph.gbps if self.routing.by_capacity else graph.links * self.folded.slowest)[self.slot_arc // 2]

    @cached_property
    def trunk_slots(self) -> Ints:
        """Of each trunk: its slot from the `a` end. The slot the other way differs in the last bit."""
        trunks, slots = self.folded.trunks, self.folded.arc.copy()
        slots[trunks.to_host] += self.flows.cell_offset[self.cell[trunks.a[trunks.to_host]]]
        return slots

    def routes(self, graph: Graph | None = None) -> Iterator[tuple[Ints, Routes]]:
        """The pairs and their routes, a few at a time, since an uneven fabric's routes need not fit in memory."""
        router, done, step = Router.of(graph or self.folded.graph, self.routing), 0, 4096
        while done < len(self.pair_src):
            pairs = np.arange(done, min(done + step, len(self.pair_src)))
            rows = router.routes(self.pair_src[pairs], self.pair_dst[pairs])
            yield pairs, rows
            done, step = done + len(pairs), min(1 + _ARCS_AT_ONCE * len(pairs) // (len(rows.arcs) + 1), 4 * step)

    def carry(self, graph: Graph | None = None) -> tuple[Floats, Mask]:
        """Gb/s on one trunk of each slot, and which pairs have no path."""
        tally, lost = Tally.empty(self.n_slots), np.zeros(len(self.pair_src), np.bool_)
        for pairs, rows in self.routes(graph):
            add_pairs(tally, self.flows, rows, pairs)
            lost[pairs] = np.diff(rows.starts) == 0
        return tally.gbps, lost

    def by_arc(self, values: Floats) -> Floats:
        """The largest of the slots' values on each arc."""
        most = np.zeros(len(self.folded.graph.head))
        np.maximum.at(most, self.slot_arc, values)
        return most

    def by_port(self, values: Floats, fill: float = 0.0) -> Floats:
        """The slots' values at each port of the topology, with `fill` where the link is down."""
        topology, trunks = self.folded.fabric.topology, self.folded.trunks
        ports = 2 * trunks.link_ids
        slots = self.trunk_slots[trunks.of_link] ^ (topology.port_device[ports] != trunks.a[trunks.of_link])
        found = np.full(topology.n_ports, fill)
        found[ports], found[ports + 1] = values[slots], values[slots ^ 1]
        return found


@compiled
def add(tally: Tally, slot: int, gbps: float) -> None:
    tally.gbps[slot] += gbps
    if not tally.touched[slot]:
        tally.touched[slot], tally.slots[tally.n_touched[0]] = True, slot
        tally.n_touched[0] += 1


@compiled
def add_pairs(tally: Tally, flows: Flows, routes: Routes, pairs: Ints) -> None:
    """Adds the traffic of these pairs, each along its row: the total between switches, and a host's part at gates."""
    src, dst, gbps, pair_starts, size, offset, width = flows
    for row, pair in enumerate(pairs):
        first, last = pair_starts[pair], pair_starts[pair + 1]
        total = gbps[first:last].sum()
        for at in range(routes.starts[row], routes.starts[row + 1]):
            arc, share = routes.arcs[at], routes.shares[at]
            if arc < len(width):
                add(tally, arc, share * total / width[arc])
                continue
            for flow in range(first, last):
                cell = dst[flow] if arc & 1 else src[flow]
                add(tally, offset[cell] + arc, share * gbps[flow] / size[cell])
