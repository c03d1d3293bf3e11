"""Which switches can reach each other, in one pass over the links. Link `i` has the ports `2i` and `2i + 1`."""

import numpy as np

from fabricscope.model.jit import compiled
from fabricscope.model.topology import Ints, Mask


@compiled
def islands(port_device: Ints, is_host: Mask, down: Mask) -> Ints:
    """For each device, the first device of its island. A host forwards nothing, so it is an island by itself."""
    first = np.arange(len(is_host))
    for port in range(0, len(port_device), 2):
        a, b = port_device[port], port_device[port + 1]
        if first[a] == first[b] or is_host[a] or is_host[b] or down[port] or down[port + 1]:
            continue
        while first[a] != a:
            first[a] = first[first[a]]
            a = first[a]
        while first[b] != b:
            first[b] = first[first[b]]
            b = first[b]
        first[max(a, b)] = min(a, b)
    for device in range(len(first)):
        first[device] = first[first[device]]
    return first


@compiled
def hosts_only_in(
    lost: Ints, kept: Mask, island: Ints, starts: Ints, ports: Ints, peer_device: Ints, is_host: Mask, down: Mask
) -> int:
    """How many hosts have a live link to one of the `lost` switches, and none into an island that is `kept`."""
    found, count = np.zeros(len(island), np.bool_), 0
    for switch in lost:
        for at in range(starts[switch], starts[switch + 1]):
            host = peer_device[ports[at]]
            if not is_host[host] or found[host] or down[ports[at]] or down[ports[at] ^ 1]:
                continue
            found[host], count = True, count + 1
            for own in range(starts[host], starts[host + 1]):
                if kept[island[peer_device[ports[own]]]] and not (down[ports[own]] or down[ports[own] ^ 1]):
                    count -= 1
                    break
    return count


@compiled
def hosts_joined(island: Ints, starts: Ints, ports: Ints, peer_device: Ints, is_host: Mask, down: Mask) -> Ints:
    """For each island, how many hosts have a live link into it. `starts` and `ports` are the topology's adjacency."""
    count, last_counted = np.zeros(len(island), np.int64), np.full(len(island), -1)
    for host in range(len(island)):
        for at in range(starts[host], starts[host + 1] if is_host[host] else 0):
            port = ports[at]
            into = island[peer_device[port]]
            if last_counted[into] != host and not (down[port] or down[port ^ 1]):
                count[into], last_counted[into] = count[into] + 1, host
    return count
