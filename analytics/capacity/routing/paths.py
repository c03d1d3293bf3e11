"""Routes between groups of hosts: the share of a pair's traffic on each arc, as rows of a sparse matrix.

One search from a hub serves every pair that starts or ends there, and a pair costs only the arcs on its own paths.
"""

from typing import NamedTuple

import numpy as np

from fabricscope.analytics.capacity.routing.folded import Graph
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Floats, Ints, Mask


class Routes(NamedTuple):
    """Row `r` puts `shares[i]` of its traffic on `arcs[i]`, for `i` from `starts[r]` to `ends[r]`. Empty: no path."""

    starts: Ints
    ends: Ints
    arcs: Ints
    shares: Floats


class _Trees(NamedTuple):
    """Searches from a hub: the first from all its gates, then one from each gate if senders keep their split."""

    hops: Ints
    first: Ints
    last: Ints
    inward: Ints
    """Node `n` gets closer to the hub by `inward[tree, first[tree, n] : last[tree, n]]`."""
    gate: Ints
    """The hub's gate at a node that is no hops away."""


def route(
    graph: Graph, routing: Routing, hubs: Ints, partners: Ints, outbound: Mask, at_hub: Graph | None = None
) -> Routes:
    """A row for each partner: from the hub where `outbound`, else to it. `at_hub` has the hub's own gates."""
    own, order = at_hub or graph, np.argsort(hubs, kind="stable")
    modes = (routing.by_capacity, routing.failover == "fabric")
    return Routes(*_route(graph, own.links, own.gbps, *modes, order, hubs, partners, outbound))


@compiled
def _route(
    graph: Graph,
    hub_links: Floats,
    hub_gbps: Floats,
    weighted: bool,
    detour: bool,
    order: Ints,
    hubs: Ints,
    partners: Ints,
    outbound: Mask,
) -> tuple[Ints, Ints, Ints, Floats]:
    n_nodes, n_arcs, gate_starts = len(graph.out_starts) - 1, len(graph.head), graph.gate_starts
    n_trees = 1
    for row in range(len(hubs)):
        if detour and outbound[row]:
            n_trees = max(n_trees, 1 + gate_starts[hubs[row] + 1] - gate_starts[hubs[row]])
    shape = (n_trees, n_nodes)
    trees = _Trees(
        np.empty(shape, np.int64),
        np.empty(shape, np.int64),
        np.empty(shape, np.int64),
        np.empty((n_trees, len(graph.out_arcs)), np.int64),
        np.empty(n_nodes, np.int64),
    )
    queue, seen, sums = np.empty(n_nodes + 1, np.int64), np.zeros(n_nodes, np.bool_), np.zeros((n_nodes + 2, 4))
    starts, ends = np.empty(len(hubs), np.int64), np.empty(len(hubs), np.int64)
    longest = n_trees * n_arcs
    arcs = np.empty(longest + 64 * len(hubs), np.int64)
    shares = np.empty(len(arcs), np.float64)
    hub, used = -1, 0
    for row in order:
        low, high = gate_starts[hubs[row]], gate_starts[hubs[row] + 1]
        if hubs[row] != hub:
            hub = hubs[row]
            for tree in range(min(n_trees, 1 + high - low)):
                _search(graph, hub_links, trees, tree, low + max(tree - 1, 0), low + tree if tree else high, queue)
        if used + longest > len(arcs):
            arcs, shares = np.concatenate((arcs, arcs)), np.concatenate((shares, shares))
        starts[row], out = used, outbound[row]
        by_gate, sent = detour and out, 0.0
        for tree in range(int(by_gate), 1 + (high - low) * int(by_gate)):
            end = _collect(graph, trees, tree, partners[row], detour and not out, out, queue, seen, arcs, used)
            gate = low + tree - 1
            amount = (hub_gbps[gate] if weighted else hub_links[gate]) if by_gate else 1.0
            _split(graph, hub_links, hub_gbps, weighted, detour, out, amount, sums, arcs, shares, used, end)
            sent += amount * (end > used)
            used = end
        ends[row] = used
        for at in range(starts[row], used * int(by_gate)):
            shares[at] /= sent
    return starts, ends, arcs[:used], shares[:used]


@compiled
def _search(graph: Graph, hub_links: Floats, trees: _Trees, tree: int, low: int, high: int, queue: Ints) -> None:
    hops, inward, head, links = trees.hops[tree], trees.inward[tree], graph.head, graph.links
    hops[:] = -1
    found = done = used = 0
    for gate in range(low, high):
        if hub_links[gate] > 0:
            node = head[2 * gate]
            hops[node], trees.gate[node], queue[found] = 0, gate, node
            found += 1
    while done < found:
        node = queue[done]
        done += 1
        trees.first[tree, node] = used
        for at in range(graph.out_starts[node], graph.out_starts[node + 1]):
            arc = graph.out_arcs[at]
            if links[arc >> 1] > 0:
                if hops[head[arc]] < 0:
                    hops[head[arc]], queue[found] = hops[node] + 1, head[arc]
                    found += 1
                elif hops[head[arc]] < hops[node]:
                    inward[used] = arc
                    used += 1
        trees.last[tree, node] = used


@compiled
def _collect(
    graph: Graph,
    trees: _Trees,
    tree: int,
    partner: int,
    every_gate: bool,
    outbound: bool,
    queue: Ints,
    seen: Mask,
    arcs: Ints,
    start: int,
) -> int:
    """Writes the arcs between a partner and the hub in the order of travel, and returns where they end."""
    head, hops, low, high = graph.head, trees.hops, graph.gate_starts[partner], graph.gate_starts[partner + 1]
    nearest, farthest = len(seen), -1
    for gate in range(low, high):
        away = hops[tree, head[2 * gate]]
        if graph.links[gate] > 0 and away >= 0:
            nearest, farthest = min(nearest, away), max(farthest, away)
    end, found, done = start, 0, 0
    for level in range(farthest if every_gate else min(nearest, farthest), -1, -1):
        for gate in range(low, high if level >= nearest else low):
            node = head[2 * gate]
            if graph.links[gate] > 0 and hops[tree, node] == level:
                arcs[end], queue[found] = 2 * gate, node
                end, found, seen[node] = end + 1, found + (not seen[node]), True
        level_end = found
        for position in range(done, level_end):
            node = queue[position]
            if level == 0:
                arcs[end] = 2 * trees.gate[node] + 1
                end += 1
            for at in range(trees.first[tree, node], trees.last[tree, node]):
                arc = trees.inward[tree, at]
                arcs[end] = arc
                end += 1
                if not seen[head[arc]]:
                    seen[head[arc]], queue[found] = True, head[arc]
                    found += 1
        done = level_end
    _finish(queue, found, seen, arcs, start, end if outbound else start)
    return end


@compiled
def _finish(queue: Ints, found: int, seen: Mask, arcs: Ints, start: int, end: int) -> None:
    """Clears the marks of a walk, and turns round the arcs from `start` to `end`."""
    for position in range(found):
        seen[queue[position]] = False
    for step in range((end - start + 1) // 2):
        arcs[start + step], arcs[end - 1 - step] = arcs[end - 1 - step] ^ 1, arcs[start + step] ^ 1


_BEHIND, _PLAIN, _BIASED, _FLOW = range(4)


@compiled
def _split(
    graph: Graph,
    hub_links: Floats,
    hub_gbps: Floats,
    weighted: bool,
    detour: bool,
    outbound: bool,
    amount: float,
    sums: Floats,
    arcs: Ints,
    shares: Floats,
    start: int,
    end: int,
) -> None:
    """Weighs the arcs from the receiver backwards, then sends `amount` down them."""
    sender = len(sums) - 2
    receiver, tails, heads = sender + 1, graph.tail, graph.head
    for at in range(end - 1, start - 1, -1):
        arc = arcs[at]
        tail, head, bundle = tails[arc], heads[arc], arc >> 1
        at_hub = tail == sender if outbound else head == receiver
        informed = head != receiver and not (detour and tail == sender)
        if weighted:
            weight = hub_gbps[bundle] if at_hub else graph.gbps[bundle]
            weight = graph.fan[arc] * (min(weight, sums[head, _BEHIND]) if informed else weight)
            # A leaf advertises all its hosts at once, so one host's link does not limit the weights above it.
            sums[tail, _BEHIND] += np.inf if head == receiver else weight
            sums[tail, _PLAIN] += weight
            if informed:
                weight *= graph.bias[arc] * sums[head, _BIASED] / sums[head, _PLAIN]
            elif head == receiver:
                weight *= graph.bias[arc]
        else:
            weight = graph.fan[arc] * (hub_links[bundle] if at_hub else graph.links[bundle])
        shares[at] = weight
        sums[tail, _BIASED] += weight
    sums[sender, _FLOW] = amount
    for at in range(start, end):
        tail = tails[arcs[at]]
        shares[at] *= sums[tail, _FLOW] / sums[tail, _BIASED]
        sums[heads[arcs[at]], _FLOW] += shares[at]
    for at in range(start, end):
        tail = tails[arcs[at]]
        sums[tail, _BEHIND] = sums[tail, _PLAIN] = sums[tail, _BIASED] = sums[tail, _FLOW] = 0.0
