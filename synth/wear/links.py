"""Dead and flapping links. They are cabled beside the scenario's own and never routed over, so they slow no job.

Each is modelled on a link of the fabric, whose switches, speed and kinds of counter it shares.
"""

import itertools
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import polars as pl

from fabricscope.model.schema import Batch
from fabricscope.model.tables import DEVICES, LINKS
from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.model.units import MS, SECOND
from fabricscope.synth.wear.part import WornPart
from fabricscope.synth.world import World

FLAP_NS = (300 * MS, 3 * SECOND)  # an optic takes about this long to train again
MOST_EARLIER_FLAPS = 200


@dataclass
class _Link:
    up: bool
    """While both of its devices are alive."""
    rng: np.random.Generator
    next_ns: float
    transitions: int
    flapped: bool = False
    shown_up: bool = False


class WornLinks:
    """Ports and devices are numbered on from the topology's, and the far end of port `p` is still `p ^ 1`."""

    def __init__(self, world: World) -> None:
        self._world, self._rng, wear, topology = world, world.rng("worn links"), world.spec.wear, world.topology
        self._names = list(topology.names)
        self._ends: list[tuple[str, str]] = []
        self._devices: list[int] = []
        self._models: list[int] = []
        self._links: list[_Link] = []
        self._model_hosts: list[int] = []
        self.parts: list[WornPart] = []
        self.switched_off: list[bool] = []
        """Of each spare host."""
        for flaps in [False] * wear.dead_hosts + [True] * wear.flapping_hosts:
            self._add_host(flaps)
        at_host = world.hardware.at_host
        uplinks = np.flatnonzero(~at_host[::2] & ~at_host[1::2])
        for flaps in [False] * wear.dead_uplinks + [True] * wear.flapping_uplinks if len(uplinks) else []:
            ends = self._cable(2 * int(self._rng.choice(uplinks)), up=False, flaps=flaps)
            self.parts.append(WornPart("flapping_uplink" if flaps else "dead_uplink", ports=ends))
        self.models: Ints = np.array(self._models, np.int64)
        """Of each added port, the one that it is modelled on."""
        self.port_device: Ints = np.array(self._devices, np.int64)
        self.ports = pl.DataFrame(self._ends, topology.ports.schema, orient="row")

    def _add_host(self, flaps: bool) -> None:
        """A dead host has lost all of its links. One link of a live one flaps."""
        model = int(self._rng.choice(self._world.hardware.hosts))
        self._names.append(name := _unused("host", len(self._world.hardware.hosts), self._names))
        self._model_hosts.append(model)
        self.switched_off.append(not flaps)
        ports = self._world.topology.ports_of(model).tolist()
        sick = self._rng.integers(len(ports))
        cabled = [self._cable(port, flaps, flaps and at == sick, len(self._names) - 1) for at, port in enumerate(ports)]
        broken = cabled[sick] if flaps else tuple(itertools.chain(*cabled))
        self.parts.append(WornPart("flapping_host" if flaps else "dead_host", name, broken))

    def _cable(self, model: int, up: bool, flaps: bool, host: int | None = None) -> tuple[tuple[str, str], ...]:
        """Another link like that of the port `model`, whose own end goes to `host` if one is given."""
        topology = self._world.topology
        near, far = topology.port_device[[model, model ^ 1]].tolist()
        for device, port in ((near if host is None else host, model), (far, model ^ 1)):
            name, own = self._names[device], topology.ports_of(device) if device < topology.n_devices else ()
            taken = {topology.port_name(one)[1] for one in own} | {one for owner, one in self._ends if owner == name}
            self._ends.append((name, _unused("p", len(taken) + 1, taken)))
            self._devices.append(device)
            self._models.append(port)
        rng = self._world.rng(f"worn link {len(self._links)}")
        first_ns = rng.uniform(0, self._world.spec.wear.flap_every) if flaps else np.inf
        earlier = 2 * int(rng.integers(1, MOST_EARLIER_FLAPS)) if flaps else int(not up)
        self._links.append(_Link(up, rng, first_ns, earlier, shown_up=up))
        return tuple(self._ends[-2:])

    def added_to(self, static: Batch) -> Batch:
        """The fabric's tables, with these links and hosts."""
        if not self._links:
            return static
        topology = self._world.topology
        ends = {
            f"{side}_{key}": self.ports[key].gather_every(2, offset)
            for offset, side in enumerate("ab")
            for key in ("device", "port")
        }
        links = topology.links[self.models[::2] // 2].with_columns(**ends)
        hosts = topology.devices[np.array(self._model_hosts, np.int64)].with_columns(
            device=pl.Series(self._names[topology.n_devices :], dtype=pl.String), node=pl.lit(None, pl.String)
        )
        added = {LINKS.name: links, DEVICES.name: hosts}
        return static | {name: pl.concat([static[name], rows]) for name, rows in added.items()}

    def states(self) -> dict[str, Floats]:
        """The `ports` columns of the added ports that are not simply zero, as they are now."""
        world, topology = self._world, self._world.topology
        alive: Mask = np.bincount(topology.port_device, world.up, len(self._names)) > 0
        alive[topology.n_devices :] = True
        ends = alive[self.port_device]
        for link, powered in zip(self._links, ends[::2] & ends[1::2], strict=True):
            _show(link, powered)
            while link.next_ns <= world.now_ns:
                link.up, link.flapped = not link.up, not link.flapped
                rest_ns = world.spec.wear.flap_every * link.rng.uniform(0.3, 1.7)
                link.next_ns += link.rng.uniform(*FLAP_NS) if link.flapped else rest_ns
                _show(link, powered)
        return {
            "up": np.repeat([float(link.shown_up) for link in self._links], 2),
            "link_transitions": np.repeat([float(link.transitions) for link in self._links], 2),
            "speed_gbps": topology.speed_gbps[self.models],
        }


def _show(link: _Link, powered: bool) -> None:
    up = bool(link.up and powered)
    link.transitions += up != link.shown_up
    link.shown_up = up


def _unused(prefix: str, first: int, taken: Container[str]) -> str:
    return next(name for number in itertools.count(first) if (name := f"{prefix}{number}") not in taken)
