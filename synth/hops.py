"""Shortest paths over live links, where hosts do not forward."""

import numpy as np

from fabricscope.model.jit import compiled
from fabricscope.model.topology import Ints, Mask, Topology

UNREACHABLE = -1


def hops_to(topology: Topology, destination: int, up: Mask | None = None) -> Ints:
    """Links between each device and `destination`, using only the ports that are `up`."""
    starts, ports = topology.adjacency
    live = np.ones(topology.n_ports, np.bool_) if up is None else up
    return breadth_first(starts, ports, topology.peer_device, live, topology.is_host, destination)


@compiled
def breadth_first(starts: Ints, ports: Ints, peer_device: Ints, up: Mask, is_host: Mask, destination: int) -> Ints:
    hops = np.full(len(is_host), UNREACHABLE, np.int64)
    frontier = np.empty(len(is_host), np.int64)
    hops[destination], frontier[0], done, found = 0, destination, 0, 1
    while done < found:
        device = frontier[done]
        done += 1
        for port in ports[starts[device] : starts[device + 1]]:
            peer = peer_device[port]
            if up[port] and hops[peer] == UNREACHABLE:
                hops[peer] = hops[device] + 1
                if not is_host[peer]:
                    frontier[found] = peer
                    found += 1
    return hops
