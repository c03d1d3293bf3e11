"""Every port that is cabled or has reported, and how they relate. It works with part of a topology, or none."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fabricmodel.topology import HOST, UNKNOWN, Floats, Ints, Mask, Topology, group_members, tier_by_name

NO_PEER = -1
PortName = tuple[str, str]


class Wiring:
    """Ports and devices of the topology keep their ids; those known only from telemetry follow."""

    def __init__(self, topology: Topology, series_keys: Mapping[str, pl.DataFrame], once_cabled: pl.Series) -> None:
        self.topology = topology
        reported = [keys.select("device", "port") for keys in series_keys.values()]
        self.ports = pl.concat([topology.ports, *reported]).unique(maintain_order=True)
        devices = pl.concat([topology.devices.select("device"), self.ports.select("device")]).unique(
            maintain_order=True
        )
        self.devices: list[str] = devices["device"].to_list()
        self.device = _ids(self.ports, devices)
        """Of each port."""
        self.series_port = {table: _ids(keys, self.ports) for table, keys in series_keys.items()}
        guessed = devices.slice(topology.n_devices).with_columns(tier=tier_by_name())["tier"].to_numpy()
        self.tier: Ints = np.concatenate([topology.tier, guessed.astype(np.int64)])
        """Of each device."""
        loose = self.ports.height - topology.n_ports
        self.peer: Ints = np.concatenate([np.arange(topology.n_ports) ^ 1, np.full(loose, NO_PEER)])
        self.speed_gbps: Floats = np.concatenate([topology.speed_gbps, np.full(loose, np.nan)])
        self.cabled: Mask = self.peer != NO_PEER
        self.peer_device: Ints = np.where(self.cabled, self.device[self.peer], NO_PEER)
        self.port_tier: Ints = self.tier[self.device]
        self.peer_tier: Ints = np.where(self.cabled, self.port_tier[self.peer], UNKNOWN)
        self.on_host: Mask = self.port_tier == HOST
        self.faces_host: Mask = self.peer_tier == HOST
        self.retired: Mask = devices["device"].is_in(once_cabled.implode()).to_numpy() & ~self.any_on_device(
            self.cabled
        )
        """Devices whose links have all been taken out of the topology."""

    def __len__(self) -> int:
        return len(self.peer)

    @cached_property
    def names(self) -> list[PortName]:
        return list(self.ports.iter_rows())

    @cached_property
    def port_ids(self) -> dict[PortName, int]:
        return {name: port for port, name in enumerate(self.names)}

    @cached_property
    def device_ids(self) -> dict[str, int]:
        return {name: device for device, name in enumerate(self.devices)}

    def label(self, port: int) -> str:
        return ":".join(self.names[port])

    def ends(self, port: int) -> list[int]:
        """The port, and the far end of its link where known."""
        return [port, int(self.peer[port])] if self.cabled[port] else [port]

    def target_of(self, port: int) -> tuple[str, ...]:
        """Identifies what a port feeds: a host, whose links are crowded together, or else just its link."""
        if self.faces_host[port]:
            return "into", self.devices[self.peer_device[port]]
        return "link", *min(self.names[end] for end in self.ends(port))

    def ports_of(self, device: int) -> Ints:
        starts, ports = self._by_device
        return ports[starts[device] : starts[device + 1]]

    def series_of(self, table: str, port: int) -> Ints:
        starts, series = self._series_by_port[table]
        return series[starts[port] : starts[port + 1]]

    def across(self, values: Floats) -> Floats:
        """For each port, the value at the far end."""
        return np.where(self.cabled, values[self.peer], np.nan)

    def any_on_device(self, ports: Mask) -> Mask:
        """For each device, whether it has one of these ports."""
        return np.bincount(self.device[ports], minlength=len(self.devices)) > 0

    def max_on_device(self, values: Floats) -> Floats:
        return highest(self.device, values, len(self.devices))

    def siblings(self, port: int) -> Ints:
        """The other egress ports that could have carried its traffic: those leaving its switch, or those entering
        the switch below."""
        downward = self.peer_tier[port] < self.port_tier[port]
        end = int(self.peer[port]) if downward else port
        beside = self.ports_of(self.device[end])
        beside = beside[(self.peer_tier[beside] == self.peer_tier[end]) & (beside != end) & self.cabled[beside]]
        return self.peer[beside] if downward else beside

    @cached_property
    def usual_speed_gbps(self) -> Floats:
        """The median nominal speed of the links that do the same job, on the same switch."""
        ports = pl.DataFrame(
            {"device": self.device, "tier": self.peer_tier, "speed": self.speed_gbps}, nan_to_null=True
        )
        usual = ports.select(pl.col("speed").quantile(0.5, "higher").over("device", "tier"))["speed"].to_numpy()
        return np.fmax(usual, self.across(usual))

    @cached_property
    def planes(self) -> tuple[list[str], Ints]:
        """The planes' names, and the plane of each device (-1 for none). Unnamed planes are the islands of switches."""
        plane = np.full(len(self.devices), -1)
        switches = np.flatnonzero(~self.topology.is_host)
        given = self.topology.devices["plane"].gather(switches)
        names = given.drop_nulls().unique(maintain_order=True).to_list()
        if names:
            plane[switches] = given.replace_strict(names, list(range(len(names))), default=-1).to_numpy()
            return names, plane
        inner = self.cabled & ~self.on_host & ~self.faces_host
        ends = self.device[inner], self.peer_device[inner]
        _, island = connected_components(coo_array((np.ones(inner.sum()), ends), shape=(len(plane), len(plane))))
        _, first, plane[switches] = np.unique(island[switches], return_index=True, return_inverse=True)
        return [f"of {self.devices[switches[at]]}" for at in first], plane

    def nics_of(self, host: str) -> list[int]:
        """The devices that a job's host name stands for: itself, or the NICs of that node."""
        return [self.device_ids[host]] if host in self.device_ids else self._nodes.get(host, [])

    def site(self, device: str) -> str | None:
        known = self.topology.device_ids.get(device)
        return None if known is None else self.topology.devices["site"][known]

    @cached_property
    def _nodes(self) -> dict[str, list[int]]:
        return dict(
            self.topology.devices.with_row_index("id").drop_nulls("node").group_by("node").agg("id").iter_rows()
        )

    @cached_property
    def _by_device(self) -> tuple[Ints, Ints]:
        return group_members(self.device, len(self.devices))

    @cached_property
    def _series_by_port(self) -> dict[str, tuple[Ints, Ints]]:
        return {table: group_members(ports, len(self)) for table, ports in self.series_port.items()}


def highest(group: Ints, values: Floats, size: int) -> Floats:
    """The highest known value of each group; NaN if it has none."""
    most = np.full(size, np.nan)
    np.fmax.at(most, group, values)
    return most


def _ids(rows: pl.DataFrame, among: pl.DataFrame) -> Ints:
    found = rows.join(among.with_row_index("id"), on=among.columns, how="left", maintain_order="left")
    return found["id"].to_numpy().astype(np.int64)
