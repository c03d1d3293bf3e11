"""Finds the flows that cannot meet a queue, so that ticks are spent only on the part of the fabric that can."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.synth.engine import state
from fabricscope.synth.engine.state import Records


def contended(flows: Records, cells: Records, flow_of: Ints, ports: Records, queues: Records, ack_share: float) -> Mask:
    """Of each flow: whether it shares ports, directly or through other flows, with one that may queue or lose bytes."""
    port = cells["port"]
    offered = np.bincount(port, cells["share"] * flows["limit"][flow_of], len(ports)).astype(np.float64)
    risky = at_risk(offered, ports, queues, ack_share)

    troubled = (flows["sent"] - flows["delivered"] > 0.5) | (flows["rate"] < flows["limit"])
    troubled[flow_of[risky[port] | (cells["to"] == state.EXPIRED)]] = True
    if not troubled.any():
        return troubled
    size = len(flows) + len(ports)
    crossings = coo_array((np.ones(len(port), np.bool_), (flow_of, len(flows) + port)), shape=(size, size))
    group = connected_components(crossings, directed=False)[1][: len(flows)]
    return np.isin(group, group[troubled])


def at_risk(offered: Floats, ports: Records, queues: Records, ack_share: float) -> Mask:
    """Of each port: whether it may queue or lose bytes under this load."""
    acknowledged = offered[np.arange(len(ports)) ^ 1] * ack_share
    drain = np.where(queues["to_host"], queues["nic_drain"], np.inf).reshape(len(ports), -1).min(axis=1)
    faulty = (queues["storming"] | queues["discarding"] | (queues["signal"] != 0)).reshape(len(ports), -1).any(axis=1)
    return np.asarray(faulty | (offered + acknowledged > np.minimum(ports["rate"], drain)) | (ports["corruption"] > 0))


def spread(entries: Ints, cells: Records, n_nodes: int, split: Floats, passing: Floats | float = 1.0) -> Floats:
    """Of each byte that enters its route: how much reaches each cell, if cells pass on the share `passing`."""
    front, total, onward = np.zeros(n_nodes), np.zeros(len(cells)), cells["to"] >= 0
    front[entries[entries != state.NO_ROUTE]] = 1
    node, to = np.ascontiguousarray(cells["node"]), cells["to"][onward]
    while front.any():
        arriving = front[node] * split
        total += arriving
        front = np.bincount(to, (arriving * passing)[onward], n_nodes).astype(np.float64)
    return total
