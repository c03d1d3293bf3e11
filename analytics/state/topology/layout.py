"""What follows from a topology alone, worked out once."""

from functools import cached_property

import numpy as np

from fabricscope.analytics.state.arrays import Reals, drawn_from
from fabricscope.model.islands import islands
from fabricscope.model.topology import CORE, Ints, Topology

_TIERS = CORE + 1
_SAMPLED_HOSTS = 256


class Layout:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology

    def prepare(self) -> None:
        for name, member in vars(Layout).items():
            if isinstance(member, cached_property):
                getattr(self, name)

    @cached_property
    def nodes(self) -> dict[str, list[int]]:
        """The NICs of each server."""
        devices = self._topology.devices.with_row_index("id")
        return dict(devices.drop_nulls("node").group_by("node").agg("id").iter_rows())

    @cached_property
    def servers(self) -> Ints:
        """Of each device: the first NIC of its server, or itself."""
        first = np.arange(self._topology.n_devices)
        for nics in self.nodes.values():
            first[nics] = nics[0]
        return first

    @cached_property
    def parents(self) -> dict[int, list[int]]:
        """The leaves above each host in the scheduler's topology."""
        topology = self._topology
        listed = topology.devices.with_row_index("id").filter(role="host").drop_nulls("parent")
        return {
            host: [leaf for leaf in map(topology.device_ids.get, names.split(",")) if leaf is not None]
            for host, names in listed.select("id", "parent").iter_rows()
        }

    @cached_property
    def listed_leaves(self) -> Ints:
        return np.array(sorted(set[int]().union(*self.parents.values())), np.int64)

    def usual_speed_gbps(self, ports: Ints) -> Reals:
        """The median nominal speed of the links that do the same job, on the switch at either end."""
        return self._usual_speed_gbps.take(ports >> 1, mode="clip")

    @cached_property
    def planes(self) -> tuple[list[str], Ints]:
        """The planes' names, and the plane of each device (-1 for none). Unnamed planes are the islands of switches."""
        topology = self._topology
        plane, switches = np.full(topology.n_devices, -1), np.flatnonzero(~topology.is_host)
        given = topology.devices["plane"].gather(switches)
        names = given.drop_nulls().unique(maintain_order=True).to_list()
        if names:
            plane[switches] = given.replace_strict(names, list(range(len(names))), default=-1).to_numpy()
            return names, plane
        island = islands(topology.port_device, topology.is_host, np.zeros(topology.n_ports, np.bool_))
        first, plane[switches] = np.unique(island[switches], return_inverse=True)
        return [f"of {name}" for name in topology.devices["device"].gather(first)], plane

    @cached_property
    def plane_ports(self) -> Ints:
        """How many the switches of each plane have."""
        (names, plane_of), starts = self.planes, self._topology.adjacency[0]
        return np.bincount(plane_of + 1, np.diff(starts), len(names) + 1)[1:].astype(np.int64)

    @cached_property
    def plane_links(self) -> list[Ints]:
        """For each plane, the ports into it of the hosts that have a choice of planes."""
        topology, (names, plane_of) = self._topology, self.planes
        ports = np.flatnonzero(topology.is_host[topology.port_device] & (plane_of >= 0)[topology.peer_device])
        host, plane = topology.port_device[ports], plane_of[topology.peer_device[ports]]
        some_plane = np.zeros(topology.n_devices, np.int64)
        some_plane[host] = plane
        choosing = np.bincount(host[plane != some_plane[host]], minlength=topology.n_devices)[host] > 0
        ports, plane = ports[choosing], plane[choosing]
        ends = np.cumsum(np.bincount(plane, minlength=len(names)))
        return np.split(ports[np.argsort(plane, kind="stable")], ends[:-1])

    @cached_property
    def sampled_plane_links(self) -> list[Ints]:
        """Those of `plane_links` that belong to a few of the hosts, which stand for them all."""
        hosts = [self._topology.port_device[ports] for ports in self.plane_links]
        chosen = np.zeros(self._topology.n_devices, np.bool_)
        for own in hosts:
            chosen[own] = True
        drawn = drawn_from(np.flatnonzero(chosen), _SAMPLED_HOSTS)
        chosen[:], chosen[drawn] = False, True
        return [ports[chosen[own]] for ports, own in zip(self.plane_links, hosts, strict=True)]

    @cached_property
    def _usual_speed_gbps(self) -> Reals:
        """Of each link, and then one that is unknown, for the ports in none."""
        topology = self._topology
        speed, size = topology.speed_gbps.astype(np.float32), topology.n_devices * _TIERS
        if not len(speed) or speed.min() == speed.max():
            return np.append(speed[::2], np.float32(np.nan))
        # Links do the same job if they lead from one device to one tier.
        jobs = topology.port_device * _TIERS + topology.tier[topology.peer_device]
        job, speed = jobs[speed >= 0], speed[speed >= 0]
        # The bits of positive floats sort as the floats do, so one sort of integers orders by job and then by speed.
        ordered, counts = np.sort(job << 32 | speed.view(np.uint32)), np.bincount(job, minlength=size)
        middle, usual = np.cumsum(counts) - counts + counts // 2, np.full(size, np.nan, np.float32)
        usual[counts > 0] = ordered[middle[counts > 0]].astype(np.uint32).view(np.float32)
        return np.append(np.fmax(usual[jobs[::2]], usual[jobs[1::2]]), np.float32(np.nan))
