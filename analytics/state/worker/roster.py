"""The ports and devices that have reported to this worker, and where each lies in the topology."""

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.model.keys import ABSENT, NAME, KeyIndex, extended
from fabricscope.model.topology import HOST, Floats, Ints, Topology

UPWARD, DOWNWARD, UNCABLED = range(3)


class Roster:
    """Arrays are by port, which is numbered as it first reports."""

    def __init__(self, topology: Topology) -> None:
        self._ports, self._devices = KeyIndex(), KeyIndex()
        self.names = pl.DataFrame(schema={"device": NAME, "port": NAME})
        self.device: Ints = np.empty(0, np.int64)
        self.up_since_ns: Ints = np.empty(0, np.int64)
        """When it was first seen up."""
        self.use(topology)

    def __len__(self) -> int:
        return len(self._ports)

    @property
    def n_devices(self) -> int:
        return len(self._devices)

    def use(self, topology: Topology) -> None:
        self.topology = topology
        self.line_gbps: Floats = np.empty(0)
        self.side = np.empty(0, np.int8)
        self.on_host, self.faces_host = np.empty(0, np.bool_), np.empty(0, np.bool_)
        self._place(self.names)

    def admit(self, rows: pl.DataFrame) -> Ints:
        names = rows["device", "port"].cast(NAME)
        ports, firsts = self._ports.admit(names)
        if len(firsts):
            new = names[firsts]
            self.names = self.names.vstack(new).rechunk()
            self.device = extended(self.device, len(self), self._devices.admit(new["device",])[0])
            self.up_since_ns = extended(self.up_since_ns, len(self), AFTER_ALL)
            self._place(new)
        return ports

    def _place(self, names: pl.DataFrame) -> None:
        topology, size = self.topology, len(self)
        ports = topology.port_ids(names) if names.height else np.empty(0, np.int64)
        cabled, near, far = ports != ABSENT, np.full(len(ports), ABSENT), np.full(len(ports), ABSENT)
        near[cabled], far[cabled] = (topology.tier[topology.port_device[ports[cabled] ^ end]] for end in (0, 1))
        self.line_gbps = extended(self.line_gbps, size, topology.speeds_of(ports))
        self.side = extended(self.side, size, np.where(cabled, np.where(far < near, DOWNWARD, UPWARD), UNCABLED))
        self.on_host = extended(self.on_host, size, near == HOST)
        self.faces_host = extended(self.faces_host, size, far == HOST)
