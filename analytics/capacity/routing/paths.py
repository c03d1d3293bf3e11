"""Routes between groups of hosts: the share of a pair's traffic on each arc, as rows of a sparse matrix.

One search from a receiver serves all its senders. A failure only takes paths away, so a pair that keeps one of its
shortest paths needs no new search: it costs only the arcs of its own row, however large the fabric is.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabricscope.analytics.capacity.routing.folded import Graph
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Floats, Ints, Mask

Arcs = NDArray[np.int32]

# What a search notes of a node: its distance, the span of its arcs in `inward`, and at no distance the receiver's gate.
_HOPS, _FIRST, _LAST, _GATE, _SEEN = range(5)
# What a split sums at a node: the capacity behind it, its arcs' weights without and with bias, and its traffic.
_BEHIND, _PLAIN, _BIASED, _FLOW = range(4)
_ROUNDING = 1e-15


class Routes(NamedTuple):
    """Row `r` puts `shares[i]` of its traffic on `arcs[i]`, for `i` from `starts[r]` to `starts[r + 1]`."""

    starts: Ints
    arcs: Arcs
    """In the order of travel."""
    shares: Floats


class _Search(NamedTuple):
    """The room that searches work in."""

    nodes: Ints
    inward: Ints
    """The arcs that lead closer to the receiver."""
    reached: Ints
    """The nodes that the last search found, and then -1."""
    queue: Ints
    arcs: Arcs


class Router(NamedTuple):
    graph: Graph
    weight: Floats
    """Of each arc: the live links of one trunk or, if `weighted`, their capacity. A failure lowers it for a while."""
    weighted: bool
    detour: bool
    search: _Search
    sums: Floats
    shares: Floats

    @classmethod
    def of(cls, graph: Graph, routing: Routing) -> "Router":
        n_nodes, n_arcs, weighted = len(graph.out_starts) - 1, len(graph.head), routing.by_capacity
        nodes, reached, queue = np.full((n_nodes, 5), -1), np.full(n_nodes + 1, -1), np.empty(n_nodes, np.int64)
        search = _Search(nodes, np.empty(n_arcs, np.int64), reached, queue, np.empty(n_arcs, np.int32))
        weight, sums = np.repeat(graph.gbps if weighted else graph.links, 2), np.zeros((n_nodes + 2, 4))
        return cls(graph, weight, weighted, routing.failover == "fabric", search, sums, np.empty(n_arcs))

    def routes(self, src: Ints, dst: Ints) -> Routes:
        """A row for each pair, which is empty if it has no path. Pairs with one receiver should come together."""
        none = Routes(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0))
        return changes(self, none, np.arange(len(src)), src, dst)[0]


@compiled
def changes(router: Router, old: Routes, pairs: Ints, src: Ints, dst: Ints) -> tuple[Routes, Mask]:
    """What the router's present weights add to the `old` route of each of these pairs, and which lose their path."""
    starts, lost = np.zeros(len(pairs) + 1, np.int64), np.zeros(len(pairs), np.bool_)
    arcs, shares, searched, used = np.empty(1024, np.int32), np.empty(1024), -1, 0
    for row, pair in enumerate(pairs):
        low = high = found = 0
        if len(old.starts):
            low, high = old.starts[pair], old.starts[pair + 1]
        had_none = low == high and len(old.starts) > 0
        kept = low < high and _split(router, old.arcs[low:high])
        if not (kept or had_none) and is_attached(router, src[pair]):
            if dst[pair] != searched:
                searched = dst[pair]
                _search(router, searched)
            found = _collect(router, src[pair])
            _split(router, router.search.arcs[:found])
        while used + high - low + found > len(arcs):
            arcs, shares = np.concatenate((arcs, arcs)), np.concatenate((shares, shares))
        difference = kept * router.shares[: high - low] - old.shares[low:high]
        used = _append(arcs, shares, used, old.arcs[low:high], difference)
        used = _append(arcs, shares, used, router.search.arcs[:found], router.shares)
        starts[row + 1], lost[row] = used, not (kept or had_none or found)
    return Routes(starts, arcs[:used], shares[:used]), lost


@compiled
def _append(arcs: Arcs, shares: Floats, used: int, more_arcs: Arcs, more_shares: Floats) -> int:
    for at in range(len(more_arcs)):
        if abs(more_shares[at]) > _ROUNDING:
            arcs[used], shares[used] = more_arcs[at], more_shares[at]
            used += 1
    return used


@compiled
def is_attached(router: Router, group: int) -> bool:
    """Whether its hosts have a link to send on."""
    gates = router.graph.gate_starts
    return bool(router.weight[2 * gates[group] : 2 * gates[group + 1] : 2].sum() > 0)


@compiled
def _search(router: Router, receiver: int) -> None:
    """Breadth first. It touches only the receiver's island."""
    graph, weight, nodes, reached = router.graph, router.weight, router.search.nodes, router.search.reached
    for node in reached:
        if node < 0:
            break
        nodes[node, _HOPS] = -1
    found = done = used = 0
    for gate in range(graph.gate_starts[receiver], graph.gate_starts[receiver + 1]):
        if weight[2 * gate + 1] > 0:
            node = graph.head[2 * gate]
            nodes[node, _HOPS], nodes[node, _GATE], reached[found] = 0, gate, node
            found += 1
    while done < found:
        node = reached[done]
        done += 1
        nodes[node, _FIRST] = used
        for at in range(graph.out_starts[node], graph.out_starts[node + 1]):
            arc = graph.out_arcs[at]
            far = graph.head[arc]
            if weight[arc] > 0 and nodes[far, _HOPS] < 0:
                nodes[far, _HOPS], reached[found] = nodes[node, _HOPS] + 1, far
                found += 1
            elif weight[arc] > 0 and nodes[far, _HOPS] < nodes[node, _HOPS]:
                router.search.inward[used] = arc
                used += 1
        nodes[node, _LAST] = used
    reached[found] = -1


@compiled
def _collect(router: Router, sender: int) -> int:
    """Writes the arcs from a sender to the receiver of the last search, and returns how many there are."""
    head, search = router.graph.head, router.search
    nodes, inward, queue, arcs = search.nodes, search.inward, search.queue, search.arcs
    low, high = router.graph.gate_starts[sender], router.graph.gate_starts[sender + 1]
    nearest, farthest = len(nodes), -1
    for gate in range(low, high):
        away = nodes[head[2 * gate], _HOPS]
        if router.weight[2 * gate] > 0 and away >= 0:
            nearest, farthest = min(nearest, away), max(farthest, away)
    end = found = done = 0
    for level in range(farthest if router.detour else min(nearest, farthest), -1, -1):
        for gate in range(low, high if level >= nearest else low):
            node = head[2 * gate]
            if router.weight[2 * gate] > 0 and nodes[node, _HOPS] == level:
                arcs[end], end = 2 * gate, end + 1
                if nodes[node, _SEEN] < 0:
                    nodes[node, _SEEN], queue[found], found = 1, node, found + 1
        level_end = found
        for position in range(done, level_end):
            node = queue[position]
            if level == 0:
                arcs[end], end = 2 * nodes[node, _GATE] + 1, end + 1
            for at in range(nodes[node, _FIRST], nodes[node, _LAST]):
                arc = inward[at]
                arcs[end], end = arc, end + 1
                if nodes[head[arc], _SEEN] < 0:
                    nodes[head[arc], _SEEN], queue[found], found = 1, head[arc], found + 1
        done = level_end
    for position in range(found):
        nodes[queue[position], _SEEN] = -1
    return end


@compiled
def _split(router: Router, arcs: Arcs) -> bool:
    """Weighs the arcs from the receiver backwards, then sends the traffic down them, into the router's `shares`.

    Returns False if they no longer hold the shortest paths: no way is left, or a sender's link needs a detour.
    """
    tails, heads, fan, bias, weights = (
        router.graph.tail,
        router.graph.head,
        router.graph.fan,
        router.graph.bias,
        router.weight,
    )
    sums, shares, sender, holds = router.sums, router.shares, len(router.sums) - 2, True
    for at in range(len(arcs) - 1, -1, -1):
        arc = arcs[at]
        tail, head, weight = tails[arc], heads[arc], weights[arc]
        last, blind = head > sender, router.detour and tail == sender
        if weight == 0 or not (last or sums[head, _BIASED]):
            holds, shares[at] = holds and not (blind and weight > 0), 0.0
            continue
        informed = router.weighted and not (last or blind)
        weight = fan[arc] * (min(weight, sums[head, _BEHIND]) if informed else weight)
        # A leaf advertises all its hosts at once, so one host's link does not limit the weights above it.
        sums[tail, _BEHIND] += np.inf if last else weight
        sums[tail, _PLAIN] += weight
        if informed:
            weight *= bias[arc] * sums[head, _BIASED] / sums[head, _PLAIN]
        elif last:
            weight *= bias[arc]
        shares[at] = weight
        sums[tail, _BIASED] += weight
    holds, sums[sender, _FLOW] = holds and sums[sender, _BIASED] > 0, 1.0
    for at in range(len(arcs)):
        if shares[at]:
            tail = tails[arcs[at]]
            shares[at] *= sums[tail, _FLOW] / sums[tail, _BIASED]
            sums[heads[arcs[at]], _FLOW] += shares[at]
    for at in range(len(arcs)):
        tail = tails[arcs[at]]
        sums[tail, _BEHIND] = sums[tail, _PLAIN] = sums[tail, _BIASED] = sums[tail, _FLOW] = 0.0
    return holds
