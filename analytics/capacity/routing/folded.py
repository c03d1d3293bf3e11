"""The fabric with its interchangeable switches folded into nodes, and its hosts into groups."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fabricscope.analytics.capacity.fabric import FabricState
from fabricscope.analytics.capacity.routing.symmetry import Symmetry
from fabricscope.analytics.capacity.routing.trunks import Colours, Trunks, mix, numbered
from fabricscope.model.topology import Floats, Ints, group_members


class Graph(NamedTuple):
    """What the routing kernel reads. Bundle `i` has the arcs `2i` and `2i + 1`.

    Bundles between nodes come first. The rest are gates, each between a group and a node, with the even arc going up.
    """

    tail: Ints
    head: Ints
    """Of each arc. In place of a group stands `n_nodes` for the sender, and `n_nodes + 1` for the receiver."""
    fan: Floats
    """Of each arc: how many of its trunks leave one device at the tail."""
    links: Floats
    """Of each bundle: live links in one trunk."""
    gbps: Floats
    """Of each bundle: the capacity of one trunk."""
    bias: Floats
    """Of each arc: how much adaptive routing favours it."""
    out_starts: Ints
    out_arcs: Ints
    """Node `n` reaches other nodes by `out_arcs[out_starts[n] : out_starts[n + 1]]`."""
    gate_starts: Ints
    """Group `g` has the bundles from `gate_starts[g]` to `gate_starts[g + 1]`."""


@dataclass(frozen=True, eq=False)
class Folded:
    fabric: FabricState
    trunks: Trunks
    graph: Graph
    place: Ints
    """Of each device: its group if it is a host, else its node."""
    node_size: Ints
    bundle: Ints
    """Of each trunk."""
    arc: Ints
    """Of each trunk: the arc that runs from its `a` end to its `b` end."""
    width: Ints
    """Of each bundle: how many trunks it stands for, counting a gate as one."""
    slowest: Floats
    """Of each bundle: the slowest link in one trunk."""

    @classmethod
    def of(cls, fabric: FabricState, colours: Colours | None = None) -> "Folded":
        colours = Symmetry(fabric).colours if colours is None else colours
        trunks, is_host = fabric.trunks, fabric.topology.is_host
        place = np.empty(len(is_host), np.int64)
        place[is_host], groups = _in_order(colours[is_host])
        place[~is_host], nodes = _in_order(colours[~is_host])
        node_size, n_nodes = np.bincount(place[~is_host], minlength=len(nodes)), len(nodes)

        a, b = place[trunks.a], place[trunks.b]
        flipped = ~trunks.to_host & (b < a)
        low, high = np.where(flipped, b, a), np.where(flipped, a, b)
        number, first = numbered(mix(trunks.to_host, low, high, trunks.signature))
        order = np.lexsort((high[first], low[first], trunks.to_host[first]))
        bundle, first = np.argsort(order)[number], first[order]
        gate, low, high = trunks.to_host[first], low[first], high[first]
        n_inner = int((~gate).sum())
        width = np.where(gate, 1, np.bincount(bundle, minlength=len(first)))

        tail = np.column_stack([np.where(gate, n_nodes, low), high]).ravel()
        head = np.column_stack([high, np.where(gate, n_nodes + 1, low)]).ravel()
        fan = np.ones(len(tail))
        fan[: 2 * n_inner] = np.repeat(width[:n_inner], 2) / node_size[tail[: 2 * n_inner]]
        links, gbps = trunks.links[first].astype(np.float64), trunks.gbps[first]
        out_starts, out_arcs = group_members(tail[: 2 * n_inner], n_nodes)
        gate_starts = n_inner + group_members(low[gate], len(groups))[0]
        graph = Graph(tail, head, fan, links, gbps, np.ones(len(tail)), out_starts, out_arcs, gate_starts)
        return cls(fabric, trunks, graph, place, node_size, bundle, 2 * bundle + flipped, width, trunks.slowest[first])

    @property
    def n_groups(self) -> int:
        return len(self.graph.gate_starts) - 1

    @property
    def n_inner_arcs(self) -> int:
        """The arcs between switches are those numbered below this."""
        return len(self.graph.out_arcs)


def _in_order(colours: Colours) -> tuple[Ints, Ints]:
    """Numbered as they first occur, so that devices that are cabled together lie together in memory."""
    number, first = numbered(colours)
    return np.argsort(np.argsort(first))[number], first
