"""Every port that is cabled or has reported, and how they relate. It works with part of a topology, or none."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fabricscope.analytics.capacity.drain import Drains
from fabricscope.analytics.state.arrays import drawn_from
from fabricscope.analytics.state.topology.layout import Layout
from fabricscope.analytics.state.topology.port_names import PortName, PortNames, PortSet
from fabricscope.model.keys import extended
from fabricscope.model.topology import HOST, UNKNOWN, Floats, Ints, Mask, Topology, tier_by_name, without_domain

__all__ = ["NO_PEER", "PortName", "Wiring"]

NO_PEER = -1
_REMEMBERED_OUTAGES = 1024
_LARGE, _SAMPLED_PORTS = 100_000, 2048
Tiers = NDArray[np.int8]


class Wiring:
    """Ports and devices of the topology keep their ids; those known only from telemetry follow, and are added."""

    def __init__(self, topology: Topology, once_cabled: pl.Series) -> None:
        self.topology, self.layout, self.names = topology, Layout(topology), PortNames(topology)
        self.drains = Drains(topology)
        self.devices, self.device_ids = self.names.devices, self.names.device_ids
        self.tier: Tiers = topology.tier.astype(np.int8)
        """Of each device."""
        self.peer: Ints = np.arange(topology.n_ports) ^ 1
        self.speed_gbps: Floats = topology.speed_gbps
        self.cabled: Mask = np.ones(topology.n_ports, np.bool_)
        self.peer_device: Ints = topology.peer_device
        self.port_tier, self.peer_tier = self.tier[self.device], self.tier[self.peer_device]
        self.on_host: Mask = self.port_tier == HOST
        self.faces_host: Mask = self.peer_tier == HOST
        self._once_cabled = once_cabled.implode()
        linked = np.bincount(self.device, minlength=len(self.devices)) > 0
        self.retired: Mask = topology.devices["device"].is_in(self._once_cabled).to_numpy() & ~linked
        """Devices whose links have all been taken out of the topology."""
        self._full_names: dict[str, list[str]] = {}
        self._spelled = 0
        """How many devices have been looked at for `_full_names`."""
        self._links: dict[tuple[int, ...], PortSet] = {}
        self._samples: dict[tuple[int | None, int | None], Ints] = {}

    def __len__(self) -> int:
        return len(self.peer)

    @property
    def device(self) -> Ints:
        """Of each port."""
        return self.names.device

    def prepare(self) -> None:
        """Works out now what would otherwise hold up the first alert of a large fabric."""
        if len(self) > _LARGE:
            self.layout.prepare()
            self.sample_of(HOST)
            import_module("scipy.sparse.csgraph")

    def admit(self, ports: pl.DataFrame) -> Ints:
        """The ids of these ports, some of which may be new."""
        ids = self.names.admit(ports)
        if (size := len(self.device)) > len(self):
            self._follow_devices()
            tier = self.tier[self.device[len(self) :]]
            self.peer, self.peer_device = (extended(one, size, NO_PEER) for one in (self.peer, self.peer_device))
            self.cabled, self.faces_host = (extended(one, size, False) for one in (self.cabled, self.faces_host))
            self.speed_gbps = extended(self.speed_gbps, size, np.nan)
            self.port_tier, self.peer_tier = (
                extended(self.port_tier, size, tier),
                extended(self.peer_tier, size, UNKNOWN),
            )
            self.on_host = extended(self.on_host, size, tier == HOST)
            self._samples.clear()
            self._links.clear()
        return ids

    def admit_devices(self, devices: pl.DataFrame) -> Ints:
        ids = self.names.admit_devices(devices)
        self._follow_devices()
        return ids

    def _follow_devices(self) -> None:
        if len(self.tier) < len(self.devices):
            new = pl.DataFrame({"device": self.devices[len(self.tier) :]})
            self.tier = np.concatenate([self.tier, new.with_columns(tier=tier_by_name())["tier"]]).astype(np.int8)
            self.retired = np.concatenate([self.retired, new["device"].is_in(self._once_cabled).to_numpy()])

    def label(self, port: int) -> str:
        return ":".join(self.names[port])

    def ends(self, port: int) -> list[int]:
        """The port, and the far end of its link where known."""
        return [port, port ^ 1] if port < self.topology.n_ports else [port]

    def far_ends(self, ports: Ints) -> Ints:
        """A port that is in no link stands for itself."""
        return np.where(self.cabled[ports], ports ^ 1, ports)

    def with_peers(self, ports: Ints) -> Ints:
        return np.concatenate([ports, ports[self.cabled[ports]] ^ 1])

    def target_of(self, port: int) -> tuple[str, ...]:
        """Identifies what a port feeds: a host, whose links are crowded together, or else just its link."""
        if self.faces_host[port]:
            return "into", self.devices[self.peer_device[port]]
        return "link", *min(self.names[end] for end in self.ends(port))

    def ports_of(self, device: int) -> Ints:
        return self.names.ports_of(device)

    def ports_on(self, devices: Ints) -> Ints:
        """The ports of all these devices."""
        return self.names.ports_on(devices)

    def links_of(self, devices: tuple[int, ...]) -> PortSet:
        """Both ends of all their links. A plane has a million, and is asked about at every snapshot of its outage."""
        if devices not in self._links:
            if len(self._links) >= _REMEMBERED_OUTAGES:
                self._links.clear()
            ports = self.mask(self.with_peers(self.ports_on(np.array(devices, np.int64))))
            self._links[devices] = PortSet(self.names, np.flatnonzero(ports))
        return self._links[devices]

    def over_device(self, reduce: np.ufunc, ports: Ints, values: Callable[[Ints], Any]) -> NDArray[Any]:
        """For each of these ports, `values` reduced over all the ports of its device."""
        devices, nth = np.unique(self.device[ports], return_inverse=True)
        counts = self.names.count_on(devices)
        return reduce.reduceat(values(self.ports_on(devices)), np.cumsum(counts) - counts)[nth]

    def devices_with(self, ports: Ints) -> Mask:
        """For each device, whether it has one of these ports."""
        found = np.zeros(len(self.devices), np.bool_)
        found[self.device[ports]] = True
        return found

    def mask(self, ports: Ints) -> Mask:
        chosen = np.zeros(len(self), np.bool_)
        chosen[ports] = True
        return chosen

    def sample_of(self, tier: int | None = None, peer_tier: int | None = None) -> Ints:
        """The ports between these tiers or, if they are many, a few thousand that stand for them all."""
        if (tier, peer_tier) not in self._samples:
            chosen = (self.port_tier == tier) if tier is not None else np.ones(len(self), np.bool_)
            chosen &= (self.peer_tier == peer_tier) if peer_tier is not None else True
            self._samples[tier, peer_tier] = drawn_from(np.flatnonzero(chosen), _SAMPLED_PORTS)
        return self._samples[tier, peer_tier]

    def siblings(self, port: int) -> Ints:
        """The other egress ports that could have carried its traffic: those leaving its switch, or those entering
        the switch below."""
        downward = self.peer_tier[port] < self.port_tier[port]
        end = int(self.peer[port]) if downward else port
        beside = self.ports_of(self.device[end])
        beside = beside[(self.peer_tier[beside] == self.peer_tier[end]) & (beside != end) & self.cabled[beside]]
        return self.peer[beside] if downward else beside

    def nics_of(self, hosts: Iterable[str]) -> Ints:
        """The devices that a job's host names stand for: each itself, with or without its domain, and its NICs."""
        for device in self.devices[self._spelled :]:
            if "." in device:
                self._full_names.setdefault(without_domain(device), []).append(device)
        self._spelled, ids, nodes, found = len(self.devices), self.device_ids, self.layout.nodes, list[int]()
        for host in hosts:
            for name in dict.fromkeys((host, without_domain(host), *self._full_names.get(host, ()))):
                found += [*([ids[name]] if name in ids else ()), *nodes.get(name, ())]
        return np.array(list(dict.fromkeys(found)), int)

    def site(self, device: str) -> str | None:
        known = self.device_ids.get(device, self.topology.n_devices)
        return self.topology.devices["site"][known] if known < self.topology.n_devices else None
