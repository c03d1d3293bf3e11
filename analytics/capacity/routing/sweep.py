"""The outcome of one failure, by moving only the traffic that crossed what failed.

Under shortest-path routing a pair that did not use a link is not affected by its loss. So the routes of the whole
fabric are worked out once, as a sparse matrix, and a failure re-routes only the rows that have an entry in its columns.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fabricscope.analytics.capacity.routing.folded import Graph
from fabricscope.analytics.capacity.routing.paths import Routes, route
from fabricscope.analytics.capacity.workload.traffic import Flows, Tally, Traffic, add_pairs, add_row
from fabricscope.model.errors import InputError
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Floats, Ints, group_members

MOST_ROUTE_ENTRIES = 80_000_000

# The columns of an outcome: the busiest slot between switches and at a host, and the traffic that lost its path.
INNER, INNER_SLOT, EDGE, EDGE_SLOT, LOST, SEVERED = range(6)
OWN_LINK = -2


class _Baseline(NamedTuple):
    gbps: Floats
    usable: Floats
    inner_order: Ints
    edge_order: Ints
    """Slots, busiest first."""
    n_slots: int
    """After these come spare slots, for the remaining links of a host that lost one."""


class Sweep:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic, graph, flows = traffic, traffic.folded.graph, traffic.flows
        self._routes = _all_routes(traffic)
        n_pairs, n_inner = len(traffic.pair_src), traffic.folded.n_inner_arcs
        pattern = (np.ones(len(self._routes.arcs), np.bool_), self._routes.arcs // 2)
        starts = np.append(self._routes.starts, len(self._routes.arcs))
        self._users = sparse.csr_array((*pattern, starts), shape=(n_pairs, len(graph.links))).tocsc()

        spare = 2 * int(np.diff(graph.gate_starts).max(initial=0))
        base, self._tally = Tally.empty(traffic.n_slots + spare), Tally.empty(traffic.n_slots + spare)
        add_pairs(base, flows, self._routes, np.arange(n_pairs), np.arange(n_pairs), 1.0)
        busiest = np.argsort(-base.gbps[: traffic.n_slots] / traffic.usable_gbps, kind="stable")
        usable = np.concatenate([traffic.usable_gbps, np.ones(spare)])
        orders = busiest[busiest < n_inner], busiest[busiest >= n_inner]
        self._base = _Baseline(base.gbps, usable, *orders, traffic.n_slots)

        self._sent = group_members(flows.src, len(flows.cell_size))
        self._received = group_members(flows.dst, len(flows.cell_size))
        self._from = group_members(traffic.pair_src, traffic.folded.n_groups)
        self._to = group_members(traffic.pair_dst, traffic.folded.n_groups)
        self._row_of = np.zeros((2, n_pairs), np.int64)
        self.cell_starts = np.searchsorted(traffic.cell_group, np.arange(traffic.folded.n_groups + 1))

    @property
    def route_entries(self) -> int:
        return len(self._routes.arcs)

    def lose_bundles(self, bundles: Ints) -> Floats:
        """The outcome when every trunk of these bundles fails, as it does with a switch or a plane."""
        graph = self._traffic.folded.graph
        links = graph.links.copy()
        links[bundles] = 0
        return self._reroute(graph._replace(links=links), bundles)

    def lose_link(self, bundle: int, speeds: Floats) -> Floats:
        """The outcome when a trunk between switches is left with links of these speeds."""
        graph, usable = self._thinned(bundle, speeds)
        before = self._base.usable[2 * bundle]
        self._base.usable[2 * bundle : 2 * bundle + 2] = usable
        outcome = self._reroute(graph, np.array([bundle]))
        self._base.usable[2 * bundle : 2 * bundle + 2] = before
        return outcome

    def lose_host_link(self, group: int, gate: int, speeds: Floats) -> Floats:
        """For each cell of a group: the outcome when one of its hosts is left with these links in that gate."""
        traffic, graph = self._traffic, self._traffic.folded.graph
        thinned, usable = self._thinned(gate, speeds)
        outgoing, incoming = (members[starts[group] : starts[group + 1]] for starts, members in (self._from, self._to))
        partners = np.concatenate([traffic.pair_dst[outgoing], traffic.pair_src[incoming]])
        rows = np.arange(len(partners))
        self._row_of[0, outgoing], self._row_of[1, incoming] = np.split(rows, [len(outgoing)])
        routes = route(graph, traffic.routing, np.full(len(rows), group), partners, rows < len(outgoing), thinned)

        low, high = graph.gate_starts[group : group + 2]
        first, last = self.cell_starts[group : group + 2]
        own = traffic.usable_gbps[traffic.flows.cell_offset[first] + np.arange(2 * low, 2 * high)]
        own[2 * (gate - low) : 2 * (gate - low) + 2] = usable
        self._base.usable[traffic.n_slots : traffic.n_slots + len(own)] = own
        outcomes = np.zeros((last - first, 6))
        moves = (*self._sent, *self._received, traffic.flow_pair, self._row_of, self._routes, routes)
        _move_hosts(self._tally, self._base, traffic.flows, *moves, first, 2 * low, 2 * high, outcomes)
        outcomes[:, SEVERED] = outcomes[:, LOST] * thinned.links[low:high].any()
        return outcomes

    def _thinned(self, bundle: int, speeds: Floats) -> tuple[Graph, float]:
        graph = self._traffic.folded.graph
        links, gbps = graph.links.copy(), graph.gbps.copy()
        links[bundle], gbps[bundle] = len(speeds), speeds.sum()
        usable = speeds.sum() if self._traffic.routing.by_capacity else len(speeds) * speeds.min(initial=1e30)
        return graph._replace(links=links, gbps=gbps), usable or np.inf

    def _reroute(self, graph: Graph, bundles: Ints) -> Floats:
        traffic, users = self._traffic, self._users
        affected = np.zeros(len(traffic.pair_src), np.bool_)
        for bundle in bundles:
            affected[users.indices[users.indptr[bundle] : users.indptr[bundle + 1]]] = True
        pairs = np.flatnonzero(affected)
        src, dst = traffic.pair_src[pairs], traffic.pair_dst[pairs]
        # Searching from the end that more of these pairs share usually leaves a single search.
        involved = np.bincount(np.concatenate([src, dst]))
        outbound = involved[src] > 2 * involved[dst]
        routes = route(graph, traffic.routing, np.where(outbound, src, dst), np.where(outbound, dst, src), outbound)
        add_pairs(self._tally, traffic.flows, self._routes, pairs, pairs, -1.0)
        add_pairs(self._tally, traffic.flows, routes, np.arange(len(pairs)), pairs, 1.0)
        outcome = np.zeros(6)
        _settle(self._tally, self._base, outcome)
        lost = routes.starts == routes.ends
        if lost.any():
            live = np.concatenate([[0], np.cumsum(graph.links)])
            attached = np.diff(live[graph.gate_starts]) > 0
            outcome[LOST] = traffic.pair_gbps[pairs[lost]].sum()
            outcome[SEVERED] = traffic.pair_gbps[pairs[lost & attached[src] & attached[dst]]].sum()
        return outcome


def _all_routes(traffic: Traffic) -> Routes:
    lengths, arcs, shares, entries = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], [np.zeros(0)], 0
    for _, rows in traffic.routes():
        entries += len(rows.arcs)
        if entries > MOST_ROUTE_ENTRIES:
            raise InputError(
                f"this fabric is too large and uneven to rank every failure: its routes have over "
                f"{MOST_ROUTE_ENTRIES:,} entries. Name failures with --fail, or give a sparser demand with --demand"
            )
        lengths.append(rows.ends - rows.starts)
        arcs.append(rows.arcs.copy())
        shares.append(rows.shares.copy())
    ends = np.cumsum(np.concatenate(lengths))
    return Routes(ends - np.concatenate(lengths), ends, np.concatenate(arcs), np.concatenate(shares))


@compiled
def _settle(tally: Tally, base: _Baseline, outcome: Floats) -> None:
    """Finds the busiest slots once the tally is added to the baseline, and clears the tally."""
    outcome[INNER_SLOT] = outcome[EDGE_SLOT] = -1
    for column, order in ((INNER, base.inner_order), (EDGE, base.edge_order)):
        for slot in order:
            if not tally.touched[slot]:
                outcome[column], outcome[column + 1] = base.gbps[slot] / base.usable[slot], slot
                break
    for at in range(tally.n_touched[0]):
        slot = tally.slots[at]
        column = INNER if slot < len(base.inner_order) else EDGE
        utilization = (base.gbps[slot] + tally.gbps[slot]) / base.usable[slot]
        if utilization > outcome[column]:
            outcome[column], outcome[column + 1] = utilization, slot if slot < base.n_slots else OWN_LINK
        tally.gbps[slot], tally.touched[slot] = 0.0, False
    tally.n_touched[0] = 0


@compiled
def _move_hosts(
    tally: Tally,
    base: _Baseline,
    flows: Flows,
    sent_starts: Ints,
    sent: Ints,
    received_starts: Ints,
    received: Ints,
    flow_pair: Ints,
    row_of: Ints,
    old: Routes,
    new: Routes,
    first_cell: int,
    low_arc: int,
    high_arc: int,
    outcomes: Floats,
) -> None:
    """Moves one host of each cell from the old routes to the new, with its own links in the spare slots."""
    size, offset, width, own = flows.cell_size, flows.cell_offset, flows.inner_width, base.n_slots - low_arc
    for number in range(len(outcomes)):
        cell = first_cell + number
        for side, (starts, members) in enumerate(((sent_starts, sent), (received_starts, received))):
            for flow in members[starts[cell] : starts[cell + 1]]:
                pair, other = flow_pair[flow], flows.src[flow] if side else flows.dst[flow]
                row, gbps = row_of[side, pair], flows.gbps[flow] / size[cell]
                each = gbps / (size[other] - (other == cell))
                if side:
                    add_row(tally, width, old, pair, -gbps, offset[other], -each, own, 0.0)
                    add_row(tally, width, new, row, gbps, offset[other], each, own, gbps)
                else:
                    add_row(tally, width, old, pair, -gbps, own, 0.0, offset[other], -each)
                    add_row(tally, width, new, row, gbps, own, gbps, offset[other], each)
                if new.starts[row] == new.ends[row] and old.starts[pair] < old.ends[pair]:
                    outcomes[number, LOST] += gbps
        if size[cell] == 1:  # No other host is left in the cell's own slots.
            for slot in range(offset[cell] + low_arc, offset[cell] + high_arc):
                tally.gbps[slot], tally.touched[slot], tally.slots[tally.n_touched[0]] = -base.gbps[slot], True, slot
                tally.n_touched[0] += 1
        _settle(tally, base, outcomes[number])
