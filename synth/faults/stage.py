"""What a fault can act on, and how the seed chooses a culprit where the fault will have an effect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fabricscope.model.errors import InputError
from fabricscope.model.tables import ROLES
from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.synth.gpus import Gpus
from fabricscope.synth.spec import Fault
from fabricscope.synth.telemetry import Collector
from fabricscope.synth.workload.training import Training
from fabricscope.synth.world import Action, World

Option = TypeVar("Option")


@dataclass(frozen=True)
class TrueFault:
    """What really happened. What does not apply is empty: a fault of a whole device has no port."""

    kind: str
    device: str | None = None
    port: str | None = None
    peer_device: str | None = None
    peer_port: str | None = None
    job: str | None = None
    ranks: tuple[int, ...] = ()
    plane: str | None = None
    start_ns: int = 0
    end_ns: int | None = None
    cycle: tuple[tuple[str, str], ...] = ()
    """Of a deadlock: the device and port of each held queue, any of which is its root."""
    hosts: tuple[str, ...] = ()
    """Of a whole server, which is then the `device`: its NICs."""


class Effect(NamedTuple):
    """A planned fault. Nothing changes before `begin`."""

    begin: Action
    end: Action
    where: dict[str, Any]
    """Fields of the `TrueFault`."""


@dataclass
class Stage:
    world: World
    collector: Collector
    gpus: Gpus
    jobs: list[Training]
    find_spare: Callable[[], Ints]
    leaf: Ints
    """Of each host."""
    rng: np.random.Generator
    taken: list[int] = field(default_factory=list)
    """Devices at either end of a fault that is still on, which a second one avoids."""

    @property
    def spare(self) -> Ints:
        """Hosts that run no job."""
        return self.find_spare()

    def pick(self, options: Sequence[Option] | Ints, lacking: str) -> Any:
        if not len(options):
            raise InputError(f"it needs {lacking}, and this scenario has none")
        return options[int(self.rng.integers(len(options)))]

    def strength(self, fault: Fault, mildest: float, worst: float) -> float:
        return mildest + (worst - mildest) * (self.rng.random() if fault.strength is None else fault.strength)

    def jobs_of(self, fault: Fault) -> list[Training]:
        return [job for job in self.jobs if fault.job == job.name or (fault.job is None and job.running)]

    def load(self, fault: Fault) -> Floats:
        """The most that one phase of one job, or else all other traffic, offers each port."""
        world = self.world
        phases = [phase for job in self.jobs_of(fault) for phase in job.phases]
        return np.max([world.load(some) for some in phases or [list(range(len(world.network.transfers)))]], axis=0)

    def free(self) -> Mask:
        """Ports that are up, with no fault at either end."""
        topology = self.world.topology
        return self.world.up & ~np.isin(topology.port_device, self.taken) & ~np.isin(topology.peer_device, self.taken)

    def port(self, fault: Fault, suitable: Mask, lacking: str) -> int:
        """The port that the fault names, or one of the suitable ones."""
        topology = self.world.topology
        if fault.device is not None and fault.port is not None:
            return topology.port_id(fault.device, fault.port)
        suitable = suitable & self.free()
        if fault.device is not None:
            suitable &= topology.port_device == topology.device_id(fault.device)
        if fault.tier is not None:
            suitable &= np.minimum(*topology.tier[[topology.port_device, topology.peer_device]]) == ROLES.index(
                fault.tier
            )
        return int(self.pick(np.flatnonzero(suitable), lacking))

    def switch(self, fault: Fault, suitable: Mask, lacking: str) -> int:
        """The device that the fault names, or a switch that has a suitable port."""
        topology = self.world.topology
        if fault.device is not None:
            return topology.device_id(fault.device)
        devices = np.setdiff1d(topology.port_device[suitable & ~self.world.hardware.at_host], self.taken)
        if fault.tier is not None:
            devices = devices[topology.tier[devices] == ROLES.index(fault.tier)]
        return int(self.pick(devices, lacking))

    def plane(self, fault: Fault) -> tuple[str, Mask]:
        """A plane, and which devices are its switches."""
        topology = self.world.topology
        labels = topology.devices["plane"]
        planes = labels.filter(~topology.is_host).drop_nulls().unique(maintain_order=True).to_list()
        if fault.plane not in (None, *planes):
            raise InputError(f"there is no plane {fault.plane!r}; the topology has {', '.join(planes) or 'none'}")
        plane = fault.plane or self.pick(planes if len(planes) > 1 else [], "a fabric of several planes")
        return plane, labels.eq_missing(plane).to_numpy() & ~topology.is_host

    def at_port(self, port: int) -> dict[str, Any]:
        (device, name), (peer, peer_name) = map(self.world.topology.port_name, (port, port ^ 1))
        return {"device": device, "port": name, "peer_device": peer, "peer_port": peer_name}

    def at_device(self, device: int) -> dict[str, Any]:
        return {"device": self.world.topology.names[device]}

    def at_host_link(self, host: int) -> dict[str, Any]:
        """The switch port that faces a host; or the host itself, if it has several."""
        ports = self.world.topology.ports_of(host)
        return self.at_port(ports[0] ^ 1) if len(ports) == 1 else self.at_device(host)
