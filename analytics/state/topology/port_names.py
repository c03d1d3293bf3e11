"""Between the names of ports and their ids. A port is two small numbers, so millions of them need no strings."""

from collections.abc import Collection, Iterator, Set

import numpy as np
import polars as pl

from fabricscope.model.keys import ABSENT, KeyIndex, extended
from fabricscope.model.topology import Ints, Topology, group_members, members_of

PortName = tuple[str, str]
_NAMES = pl.Schema({"device": pl.String, "port": pl.String})


class PortSet(Set[PortName]):
    """Many ports, kept as sorted ids and named only if asked. A plane has a million."""

    def __init__(self, names: "PortNames", ids: Ints) -> None:
        self.names, self.ids = names, ids

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[PortName]:
        return map(self.names.__getitem__, self.ids)

    def __contains__(self, name: object) -> bool:
        port = self.names.id(*name) if isinstance(name, tuple) else None
        return port is not None and port in self.ids[self.ids.searchsorted(port) :][:1]

    def devices(self) -> list[str]:
        return [self.names.devices[owner] for owner in np.flatnonzero(np.bincount(self.names.device[self.ids]))]


class PortNames:
    """Ports and devices of the topology keep their ids. Others follow, by name among those that are new at once."""

    def __init__(self, topology: Topology) -> None:
        self.devices, self.device_ids = list(topology.names), dict(topology.device_ids)
        self.device, self._code, self._port_names = (
            topology.port_device,
            topology.port_code,
            topology.port_names.to_list(),
        )
        self._topology, self._adjacency, self._device_names = topology, topology.adjacency, topology.devices["device"]
        self._devices, self._loose = KeyIndex.of(topology.devices["device",]), KeyIndex()
        self._asked: dict[tuple[str | None, str | None], int] = {}

    def __getitem__(self, port: int) -> PortName:
        return self.devices[self.device[port]], self._port_names[self._code[port]]

    def of(self, ports: Ints) -> list[PortName]:
        pairs = zip(self.device[ports].tolist(), self._code[ports].tolist(), strict=True)
        return [(self.devices[device], self._port_names[code]) for device, code in pairs]

    def frame(self, ports: Ints) -> pl.DataFrame:
        devices, names = self._device_names, pl.Series(self._port_names, dtype=pl.String)
        return pl.DataFrame({"device": devices.gather(self.device[ports]), "port": names.gather(self._code[ports])})

    def id(self, device: str | None, port: str | None) -> int | None:
        found = int(self.ids([(device, port)])[0])
        return None if found == ABSENT else found

    def ids(self, names: Collection[tuple[str | None, str | None]]) -> Ints:
        """ABSENT for a port that is not known. Those of a set come in no particular order."""
        if isinstance(names, PortSet) and names.names is self:
            return names.ids
        # The same few are asked for at every snapshot.
        new = {name: self._topology.find_port(*name) for name in names if name not in self._asked}
        self._asked.update((name, port) for name, port in new.items() if port is not None)
        if loose := [name for name, port in new.items() if port is None]:
            self._asked.update(zip(loose, self.find(pl.DataFrame(loose, _NAMES, orient="row")).tolist(), strict=True))
        return np.array([self._asked[name] for name in names], np.int64)

    def known_ids(self, names: Collection[PortName]) -> Ints:
        ids = self.ids(names)
        return ids[ids != ABSENT]

    def find(self, names: pl.DataFrame) -> Ints:
        ids = self._topology.port_ids(names)
        if len(self._loose) and len(others := np.flatnonzero(ids == ABSENT)):
            loose = self._loose.find(names["device", "port"][others].cast(pl.String))
            ids[others] = np.where(loose == ABSENT, ABSENT, self._topology.n_ports + loose)
        return ids

    def admit(self, names: pl.DataFrame) -> Ints:
        """The ids of these ports, some of which may be new."""
        if ABSENT not in (ids := self.find(names)):
            return ids
        new = names["device", "port"].filter(ids == ABSENT).cast(pl.String).unique().sort(pl.all())
        size, codes = len(self.device) + new.height, len(self._port_names) + np.arange(new.height)
        self.device, self._code = (
            extended(self.device, size, self.admit_devices(new)),
            extended(self._code, size, codes),
        )
        self._port_names += new["port"].to_list()
        self._loose.admit(new)
        self._adjacency, self._asked = group_members(self.device, len(self.devices)), {}
        return self.find(names)

    def admit_devices(self, names: pl.DataFrame) -> Ints:
        devices = names["device",].cast(pl.String)
        if ABSENT not in (ids := self._devices.find(devices)):
            return ids
        new = devices.filter(ids == ABSENT).unique().sort("device")
        self.device_ids.update(zip(new["device"], self._devices.admit(new)[0].tolist(), strict=True))
        self.devices += new["device"].to_list()
        self._device_names = pl.concat([self._device_names, new["device"]], rechunk=True)
        starts, ports = self._adjacency
        self._adjacency = np.append(starts, np.full(new.height, starts[-1])), ports
        return self._devices.find(devices)

    def ports_of(self, device: int) -> Ints:
        starts, ports = self._adjacency
        return ports[starts[device] : starts[device + 1]]

    def ports_on(self, devices: Ints) -> Ints:
        """Device by device."""
        return members_of(self._adjacency, devices)

    def count_on(self, devices: Ints) -> Ints:
        return self._adjacency[0][devices + 1] - self._adjacency[0][devices]
