"""Between the names of ports and their ids. A port is two small numbers, so millions of them need no strings."""

from collections.abc import Collection, Iterator, Set
from itertools import repeat

import numpy as np
import polars as pl

from fabricscope.analytics.state.arrays import extended
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Ints, Topology, numbered_names

PortName = tuple[str, str]
NOWHERE = -1
_DEVICE_SHIFT = 32


class _Vocabulary:
    def __init__(self, ids: dict[str, int]) -> None:
        self.names, self.ids = list(ids), ids.copy()

    def find(self, names: pl.Series, learn: bool) -> Ints:
        distinct, codes = numbered_names(names)
        listed = distinct.to_list()
        found = np.fromiter(map(self.ids.get, listed, repeat(NOWHERE)), np.int64, len(listed))
        for name, at in sorted((listed[at], at) for at in np.flatnonzero(found == NOWHERE).tolist()) if learn else ():
            found[at] = self.ids[name] = len(self.names)
            self.names.append(name)
        return found[codes]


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
        owners = np.flatnonzero(np.bincount(self.names.device[self.ids]))
        return [self.names.devices.names[owner] for owner in owners.tolist()]


class PortNames:
    """Ports that are new at one snapshot are numbered by name, so that ids do not depend on the order of rows."""

    def __init__(self, topology: Topology) -> None:
        self.devices = _Vocabulary(topology.device_ids)
        self._ports = _Vocabulary({name: code for code, name in enumerate(topology.port_names.to_list())})
        self.device, self._code = topology.port_device, topology.port_code
        keys = self.device << _DEVICE_SHIFT | self._code
        # Grouped by device, they are nearly in order, which a stable sort makes use of.
        grouped = topology.adjacency[1]
        self._order = grouped[np.argsort(keys[grouped], kind="stable")]
        self._index(keys[self._order])

    def __getitem__(self, port: int) -> PortName:
        return self.devices.names[self.device[port]], self._ports.names[self._code[port]]

    def of(self, ports: Ints) -> list[PortName]:
        devices, names = self.devices.names, self._ports.names
        pairs = zip(self.device[ports].tolist(), self._code[ports].tolist(), strict=True)
        return [(devices[device], names[code]) for device, code in pairs]

    def id(self, device: str | None, port: str | None) -> int | None:
        owner, code = self.devices.ids.get(device or ""), self._ports.ids.get(port or "")
        if owner is None or code is None:
            return None
        at = self._keys.searchsorted(key := owner << _DEVICE_SHIFT | code)
        return int(self._order[at]) if self._keys[at] == key else None

    def ids(self, names: Collection[tuple[str, str | None]]) -> Ints:
        """NOWHERE for a port that is not known. Those of a set come in no particular order."""
        if isinstance(names, PortSet) and names.names is self:
            return names.ids
        devices, codes = self.devices.ids.get, self._ports.ids.get
        keys = [devices(device, NOWHERE) << _DEVICE_SHIFT | codes(port or "", NOWHERE) for device, port in names]
        return self._find(np.array(keys, np.int64))

    def known_ids(self, names: Collection[PortName]) -> Ints:
        if len(names) <= 2:  # those of one link, for which arrays would cost more than they save
            return np.array([port for name in names if (port := self.id(*name)) is not None], np.int64)
        ids = self.ids(names)
        return ids[ids != NOWHERE]

    def find(self, other: "PortNames") -> Ints:
        """The id here of each of the other's ports."""
        devices = self.devices.find(pl.Series(other.devices.names, dtype=pl.String), learn=False)
        codes = self._ports.find(pl.Series(other._ports.names, dtype=pl.String), learn=False)
        ids, order = np.empty(len(other.device), np.int64), other._order
        ids[order] = self._find(devices[other.device[order]] << _DEVICE_SHIFT | codes[other._code[order]])
        return ids

    def admit(self, ports: pl.DataFrame) -> Ints:
        keys = self.devices.find(ports["device"], learn=True) << _DEVICE_SHIFT | self._ports.find(ports["port"], True)
        ids = self._find(keys)
        if (unknown := ids == NOWHERE).any():
            new, nth = np.unique(keys[unknown], return_inverse=True)
            known, size, at = len(self.device), len(self.device) + len(new), self._keys.searchsorted(new)
            ids[unknown] = known + nth
            self.device = extended(self.device, size, new >> _DEVICE_SHIFT)
            self._code = extended(self._code, size, new % (1 << _DEVICE_SHIFT))
            self._order = np.insert(self._order, at, np.arange(known, size))
            self._index(np.insert(self._keys[:-1], at, new))
        return ids

    def ports_of(self, device: int) -> Ints:
        return np.sort(self._order[self._starts[device] : self._starts[device + 1]])

    def ports_on(self, devices: Ints) -> Ints:
        """Device by device, and in no particular order within each."""
        starts = self._starts[devices]
        counts = self._starts[devices + 1] - starts
        return self._order[np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)]

    def count_on(self, devices: Ints) -> Ints:
        return self._starts[devices + 1] - self._starts[devices]

    def _index(self, keys: Ints) -> None:
        self._keys = np.append(keys, np.iinfo(np.int64).max)
        self._starts = self._keys.searchsorted(np.arange(len(self.devices.names) + 1) << _DEVICE_SHIFT)

    def _find(self, keys: Ints) -> Ints:
        return _find(keys, self._keys, self._starts, self._order)


@compiled
def _find(wanted: Ints, keys: Ints, starts: Ints, order: Ints) -> Ints:
    """Searches only among the ports of each one's device."""
    ids = np.full(len(wanted), NOWHERE)
    for nth, key in enumerate(wanted):
        device = key >> _DEVICE_SHIFT
        if 0 <= device < len(starts) - 1:
            low, high = starts[device], starts[device + 1]
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
            if keys[low] == key:
                ids[nth] = order[low]
    return ids
