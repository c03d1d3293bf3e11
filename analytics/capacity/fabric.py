"""A topology as it stands: how fast each link runs, which links are up, and where ranks run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.routing.trunks import Trunks
from fabricscope.analytics.capacity.workload.placed import Placed
from fabricscope.model.errors import InputError
from fabricscope.model.islands import components
from fabricscope.model.topology import Floats, Ints, Mask, Topology, natural_key


@dataclass(frozen=True, eq=False)
class FabricState:
    topology: Topology
    gbps: Floats
    """Speed of each link."""
    up: Mask
    """Of each link."""
    placed: Placed | None = None
    unplaced: Mask | None = None
    """By port: those of hosts that are in use while no placement says whether a rank depends on them."""

    @classmethod
    def of(cls, topology: Topology, gbps: Floats | None = None, down: Mask | None = None) -> "FabricState":
        """`gbps` and `down` are by link. By default every link is up at its nominal speed."""
        if not topology.n_ports:
            raise InputError("the topology has no links: give a links table with --topology")
        speed = topology.speed_gbps[::2] if gbps is None else gbps
        up = np.ones(len(speed), np.bool_) if down is None else ~down
        unknown = np.flatnonzero(up & ~(np.isfinite(speed) & (speed > 0)))
        if len(unknown):
            raise InputError(
                f"{len(unknown)} of {len(speed)} links have no speed, {port_label(topology, 2 * unknown[0])} among "
                "them: load cannot be worked out without it, so fill in speed_gbps in the links table"
            )
        return cls(topology, speed, up)

    @cached_property
    def routable(self) -> Mask:
        """The live links that can carry traffic through the fabric: not loops, nor cables between two hosts."""
        a, b = self.topology.port_device[::2], self.topology.port_device[1::2]
        return self.up & (a != b) & ~(self.topology.is_host[a] & self.topology.is_host[b])

    @cached_property
    def trunks(self) -> Trunks:
        return Trunks.of(self.topology, self.gbps, self.routable)

    def running(self, ranks: pl.DataFrame) -> "FabricState":
        """With these rows of `placement` on it."""
        placed = Placed.of(self.topology, ranks) if ranks.height else None
        return replace(self, placed=placed if placed and placed.jobs else None)

    def without(self, names: Iterable[str] = (), planes: Iterable[str] = ()) -> "FabricState":
        """After the failure of these devices, `device:port` links and planes."""
        ports = [np.zeros(0, np.int64), *(ports_named(self.topology, name) for name in names)]
        if wanted := list(planes):
            labels, plane_of = planes_of(self.topology)
            for plane in wanted:
                if plane not in labels:
                    known = f"it has {', '.join(labels)}" if labels else "name them in the plane column of devices"
                    raise InputError(f"the topology has no plane {plane!r}; {known}")
                ports.append(np.flatnonzero(plane_of[self.topology.port_device] == labels.index(plane)))
        return self.without_ports(np.concatenate(ports))

    def without_ports(self, ports: Ints) -> "FabricState":
        up = self.up.copy()
        up[ports // 2] = False
        return replace(self, up=up)


def port_label(topology: Topology, port: int) -> str:
    return ":".join(topology.port_name(port))


def some_ports(topology: Topology, ports: Ints, most: int = 4) -> str:
    """The first few by name, and a count of the rest."""
    rest = f" and {len(ports) - most:,} more" if len(ports) > most else ""
    return ", ".join(port_label(topology, port) for port in ports[:most]) + rest


def ports_named(topology: Topology, name: str) -> Ints:
    """The ports that `DEVICE` or `DEVICE:PORT` stands for. Either part may itself hold colons."""
    if name in topology.device_ids:
        return topology.ports_of(topology.device_ids[name])
    splits = [(name[:at], name[at + 1 :]) for at, letter in enumerate(name) if letter == ":"]
    splits = [(device, port) for device, port in splits if device in topology.device_ids]
    found, problem = [], None
    for device, port in splits:
        try:
            found.append(topology.port_id(device, port))
        except InputError as error:
            problem = error
    if len(found) > 1:
        raise InputError(f"{name!r} could mean ports of more than one device: name the far end of the link instead")
    if found:
        return np.array(found)
    if problem:
        raise problem
    return topology.ports_of(topology.device_id(name))  # Raises, with the names that there are.


def planes_of(topology: Topology) -> tuple[list[str], Ints]:
    """The names of the planes, and each device's index among them; -1 for hosts and switches in none.

    Where `devices` names no plane, switches that only hosts connect are separate planes, numbered from 0.
    """
    named = topology.devices["plane"].set(pl.Series(topology.is_host), None)
    labels = sorted(named.drop_nulls().unique(), key=natural_key)
    if labels:
        index = named.replace_strict(labels, list(range(len(labels))), default=-1, return_dtype=pl.Int64)
        return labels, index.fill_null(-1).to_numpy()
    near, far = topology.port_device, topology.peer_device
    inner = ~topology.is_host[near] & ~topology.is_host[far]
    part = components(topology.n_devices, near[inner], far[inner])
    attached = topology.is_host[near] & ~topology.is_host[far]
    hosts, parts = np.divmod(np.unique(near[attached] * topology.n_devices + part[far[attached]]), topology.n_devices)
    shared = np.unique(parts[np.bincount(hosts, minlength=topology.n_devices)[hosts] > 1])
    plane_of = np.where(np.isin(part, shared), np.searchsorted(shared, part), -1)
    return [str(number) for number in range(len(shared))], plane_of
