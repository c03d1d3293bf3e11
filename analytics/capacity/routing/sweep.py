"""The outcome of one failure, by moving only the traffic that crossed what failed.

Under shortest-path routing a pair that did not use a link is not affected by its loss. So the routes of the whole
fabric are worked out once, as a sparse matrix, and a failure changes only the rows that have an entry in its columns.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fabricscope.analytics.capacity.routing.paths import Router, Routes, changes, is_attached
from fabricscope.analytics.capacity.workload.traffic import Flows, Tally, Traffic, add, add_pairs
from fabricscope.model.errors import InputError
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Floats, Ints, group_members

MOST_ROUTE_ENTRIES = 80_000_000
_PAIRS_AT_ONCE = 4096
# Pruning costs about as much as this many cells, for which it then saves most of the work.
_CELLS_TO_PRUNE_FOR = 2
_ROUNDING = 1e-9

# The columns of an outcome: the busiest slot between switches and at a host, and the traffic that lost its path.
INNER, INNER_SLOT, EDGE, EDGE_SLOT, LOST, SEVERED = range(6)
OWN_LINK = -2

Members = tuple[Ints, Ints]
"""As `group_members` gives them."""
_End = tuple[int, float]
"""Of a route: where its gates' slots lie, and the Gb/s of one host."""


class Left(NamedTuple):
    """For each failure, what remains of the trunks that it hits."""

    weight: Floats
    """For the router."""
    usable: Floats
    """The load that fills the busiest link; infinite if there is none."""


class _Baseline(NamedTuple):
    gbps: Floats
    usable: Floats
    inner_order: Ints
    edge_order: Ints
    """Slots, busiest first."""
    n_slots: int
    """After these come spare slots, for the remaining links of a host that lost one."""


class _Pairs(NamedTuple):
    src: Ints
    dst: Ints
    gbps: Floats
    routes: Routes


class Sweep:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic, graph, routes = traffic, traffic.folded.graph, _all_routes(traffic)
        self._pairs = _Pairs(traffic.pair_src, traffic.pair_dst, traffic.pair_gbps, routes)
        every, n_inner, self.route_entries = (
            np.arange(len(routes.starts) - 1),
            traffic.folded.n_inner_arcs,
            len(routes.arcs),
        )
        pattern = np.ones(len(routes.arcs), np.bool_), routes.arcs // 2, routes.starts
        users = sparse.csr_array(pattern, shape=(len(every), len(graph.links))).tocsc()
        self._users = users.indptr.astype(np.int64), users.indices.astype(np.int32, copy=False)

        spare = 2 * int(np.diff(graph.gate_starts).max(initial=0))
        base, tally = Tally.empty(traffic.n_slots + spare), Tally.empty(traffic.n_slots + spare)
        add_pairs(base, traffic.flows, routes, every)
        idleness = -base.gbps[: traffic.n_slots] / traffic.usable_gbps
        inner, edge = (np.argsort(part, kind="stable") for part in np.split(idleness, [n_inner]))
        usable = np.concatenate([traffic.usable_gbps, np.ones(spare)])
        baseline = _Baseline(base.gbps, usable, inner, edge + n_inner, traffic.n_slots)
        self._state = Router.of(graph, traffic.routing), self._pairs, traffic.flows, baseline, tally
        self.cell_starts = np.searchsorted(traffic.cell_group, np.arange(traffic.folded.n_groups + 1))

    def lose_bundles(self, bundles: Members, left: Left | None = None) -> Floats:
        """The outcome of each failure, which hits all trunks of its bundles. By default it leaves nothing of them."""
        count = len(bundles[0]) - 1
        outcomes = np.zeros((count, 6))
        _lose_bundles(
            *self._state, self._users, bundles, left or Left(np.zeros(count), np.full(count, np.inf)), outcomes
        )
        return outcomes

    def lose_host_links(self, groups: Ints, gates: Ints, left: Left) -> tuple[Ints, Floats]:
        """`starts, outcomes`: for each gate, and each cell of its group, one of the cell's hosts loses a link there."""
        traffic, flows = self._traffic, self._traffic.flows
        starts = np.concatenate([[0], np.cumsum(np.diff(self.cell_starts)[groups])])
        outcomes, n_cells, n_groups = np.zeros((starts[-1], 6)), len(flows.cell_size), traffic.folded.n_groups
        of_cells = group_members(flows.src, n_cells), group_members(flows.dst, n_cells)
        of_groups = group_members(traffic.pair_src, n_groups), group_members(traffic.pair_dst, n_groups)
        members = of_cells, of_groups, traffic.flow_pair, self.cell_starts
        _lose_host_links(*self._state, *members, groups, gates, left, outcomes)
        return starts, outcomes


def _all_routes(traffic: Traffic) -> Routes:
    parts, entries = [Routes(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0))], 0
    for _, rows in traffic.routes():
        parts.append(Routes(rows.starts[1:] + entries, rows.arcs.copy(), rows.shares.copy()))
        if (entries := entries + len(rows.arcs)) > MOST_ROUTE_ENTRIES:
            raise InputError(
                f"this fabric is too large and uneven to rank every failure: its routes have over "
                f"{MOST_ROUTE_ENTRIES:,} entries. Name failures with --fail, or give a sparser demand with --demand"
            )
    return Routes(*map(np.concatenate, zip(*parts, strict=True)))


@compiled
def _lose_bundles(
    router: Router,
    pairs: _Pairs,
    flows: Flows,
    base: _Baseline,
    tally: Tally,
    users: Members,
    bundles: Members,
    left: Left,
    outcomes: Floats,
) -> None:
    weights, hit, hit_by = router.weight.copy(), np.empty(len(pairs.src), np.int64), np.full(len(pairs.src), -1)
    for failure in range(len(outcomes)):
        failed, outcome, count = _of(bundles, failure), outcomes[failure], 0
        for bundle in failed:
            router.weight[2 * bundle] = router.weight[2 * bundle + 1] = left.weight[failure]
            for pair in _of(users, bundle):
                if hit_by[pair] != failure:
                    hit_by[pair], hit[count], count = failure, pair, count + 1
        if len(failed) > 1:
            hit[:count].sort()
        for first in range(0, count, _PAIRS_AT_ONCE):
            some = hit[first : min(count, first + _PAIRS_AT_ONCE)]
            moved, lost = changes(router, pairs.routes, some, pairs.src, pairs.dst)
            add_pairs(tally, flows, moved, some)
            for row, pair in enumerate(some):
                if lost[row]:
                    attached = is_attached(router, pairs.src[pair]) and is_attached(router, pairs.dst[pair])
                    outcome[LOST] += pairs.gbps[pair]
                    outcome[SEVERED] += pairs.gbps[pair] * attached
        # Only a link between switches leaves anything of its trunk, whose slots are then those of its arcs.
        thinned = range(2 * failed[0], 2 * failed[0] + 2 * (left.weight[failure] > 0))
        usable = base.usable[thinned.start]
        for slot in thinned:
            base.usable[slot] = left.usable[failure]
            add(tally, slot, 0.0)
        _settle(tally, base, outcome)
        for slot in thinned:
            base.usable[slot] = usable
        for bundle in failed:
            router.weight[2 * bundle] = router.weight[2 * bundle + 1] = weights[2 * bundle]


@compiled
def _lose_host_links(
    router: Router,
    pairs: _Pairs,
    flows: Flows,
    base: _Baseline,
    tally: Tally,
    of_cells: tuple[Members, Members],
    of_groups: tuple[Members, Members],
    flow_pair: Ints,
    cell_starts: Ints,
    groups: Ints,
    gates: Ints,
    left: Left,
    outcomes: Floats,
) -> None:
    """The host's own links are in the spare slots. Of each twosome, the first is of what it sends."""
    size, offset, width, gate_starts = flows.cell_size, flows.cell_offset, flows.inner_width, router.graph.gate_starts
    row_of, done = np.empty((2, len(pairs.src)), np.int64), 0
    for failure, group in enumerate(groups):
        gate, low, high = gates[failure], 2 * gate_starts[group], 2 * gate_starts[group + 1]
        moves = []
        for side in range(2):
            some, weight = _of(of_groups[side], group), router.weight[2 * gate + side]
            for row, pair in enumerate(some):
                row_of[side, pair] = row
            router.weight[2 * gate + side] = left.weight[failure]
            moves.append(changes(router, pairs.routes, some, pairs.src, pairs.dst))
            router.weight[2 * gate + side] = weight
        own, cells = base.n_slots - low, np.arange(cell_starts[group], cell_starts[group + 1])
        if len(cells) > _CELLS_TO_PRUNE_FOR:
            most = [
                _most_gbps(flows, of_cells[side], cells, flow_pair, row_of[side], moves[side][0]) for side in (0, 1)
            ]
            kept = _contenders(tally, base, width, [moved for moved, _ in moves], most)
            moves = [(kept[side], moves[side][1]) for side in (0, 1)]
        for cell in cells:
            for arc in range(low, high):
                slot = offset[cell] + arc
                base.usable[own + arc] = left.usable[failure] if arc >> 1 == gate else base.usable[slot]
                add(tally, own + arc, base.gbps[slot])
                if size[cell] == 1:  # No other host is left in the cell's slots.
                    add(tally, slot, -base.gbps[slot])
            for side, (moved, lost) in enumerate(moves):
                for flow in _of(of_cells[side], cell):
                    row, other = row_of[side, flow_pair[flow]], flows.src[flow] if side else flows.dst[flow]
                    gbps = flows.gbps[flow] / size[cell]
                    here, there = (own, gbps), (offset[other], gbps / (size[other] - (other == cell)))
                    _add_row(tally, width, moved, row, gbps, there if side else here, here if side else there)
                    outcomes[done, LOST] += gbps * lost[row]
            outcomes[done, SEVERED] = outcomes[done, LOST] * (high - low > 2 or left.weight[failure] > 0)
            _settle(tally, base, outcomes[done])
            done += 1


@compiled
def _most_gbps(flows: Flows, of_cells: Members, cells: Ints, flow_pair: Ints, row_of: Ints, routes: Routes) -> Floats:
    """For each row, the most that one host of these cells has on it."""
    most, own = np.zeros(len(routes.starts) - 1), np.zeros(len(routes.starts) - 1)
    for cell in cells:
        for flow in _of(of_cells, cell):
            own[row_of[flow_pair[flow]]] += flows.gbps[flow] / flows.cell_size[cell]
        for flow in _of(of_cells, cell):
            row = row_of[flow_pair[flow]]
            most[row], own[row] = max(most[row], own[row]), 0.0
    return most


@compiled
def _contenders(tally: Tally, base: _Baseline, width: Ints, moves: list[Routes], most: list[Floats]) -> list[Routes]:
    """The moves without the arcs between switches that cannot be the busiest, whichever host moves its traffic."""
    floor, kept = np.zeros(6), []
    _add_extreme(tally, width, moves, most, -1)
    _settle(tally, base, floor)
    _add_extreme(tally, width, moves, most, 1)
    for starts, arcs, shares in moves:
        ceiling = (base.gbps[arcs] + tally.gbps[arcs]) / base.usable[arcs]
        keep = np.flatnonzero((arcs >= len(width)) | (ceiling >= floor[INNER] - _ROUNDING))
        kept.append(Routes(np.searchsorted(keep, starts), arcs[keep], shares[keep]))
    _settle(tally, base, floor)
    return kept


@compiled
def _add_extreme(tally: Tally, width: Ints, moves: list[Routes], most: list[Floats], sign: int) -> None:
    """Adds only the changes of that sign between switches, at the most that they can be."""
    for side, (starts, arcs, shares) in enumerate(moves):
        for row, gbps in enumerate(most[side]):
            for at in range(starts[row], starts[row + 1]):
                if arcs[at] < len(width) and sign * shares[at] > 0:
                    add(tally, arcs[at], shares[at] * gbps / width[arcs[at]])


@compiled
def _add_row(tally: Tally, width: Ints, routes: Routes, row: int, total: float, up: _End, down: _End) -> None:
    starts, arcs, shares = routes
    for at in range(starts[row], starts[row + 1]):
        arc = arcs[at]
        offset, gbps = (0, total / width[arc]) if arc < len(width) else down if arc & 1 else up
        add(tally, offset + arc, shares[at] * gbps)


@compiled
def _of(groups: Members, group: int) -> Ints:
    return groups[1][groups[0][group] : groups[0][group + 1]]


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
