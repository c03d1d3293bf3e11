"""Which hosts each job gets."""

from itertools import zip_longest

import numpy as np

from fabricscope.model.errors import InputError
from fabricscope.model.islands import components
from fabricscope.model.topology import LEAF, SPINE, Ints, Topology
from fabricscope.synth.world import World


def domains_of(topology: Topology) -> list[Ints]:
    """Labels each host with its first leaf, and then with its pod: what it reaches without crossing a core."""
    starts, ports = topology.adjacency
    leaf = topology.peer_device[ports[starts[:-1].clip(max=len(ports) - 1)]]
    a, b = topology.port_device, topology.peer_device
    inside = np.maximum(topology.tier[a], topology.tier[b]) <= (SPINE if topology.tier.max() > SPINE else LEAF)
    return [leaf, components(topology.n_devices, a[inside], b[inside])]


def place(world: World, leaf: Ints) -> tuple[list[Ints], Ints]:
    """The hosts of each job in order of rank, and the hosts that are left over."""
    spec, hosts, rng = world.spec, world.hardware.hosts, world.rng("placement")
    packed = hosts[np.argsort(leaf[hosts], kind="stable")]
    racks = np.split(packed, np.flatnonzero(np.diff(leaf[packed])) + 1)
    runs = zip_longest(*(np.split(rack, range(spec.stripe, len(rack), spec.stripe)) for rack in racks))
    orders = {
        "packed": packed,
        "scattered": rng.permutation(hosts),
        "striped": np.concatenate([run for row in runs for run in row if run is not None]),
    }
    free, placed = np.ones(world.topology.n_devices, np.bool_), []
    for index, job in enumerate(spec.jobs):
        order = orders[job.placement or spec.placement]
        order, wanted = order[free[order]], job.ranks or max(2, int(job.share * len(hosts)))
        if wanted > len(order):
            raise InputError(f"jobs[{index}]: needs {wanted} hosts, but {len(order)} of {len(hosts)} are free")
        placed.append(order[:wanted])
        free[placed[-1]] = False
    return placed, hosts[free[hosts]]
