"""Which queues each flow crosses, under each way of balancing load and of failing over."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fabricscope.model.topology import LEAF, Ints, Mask
from fabricscope.synth.engine.network import Route
from fabricscope.synth.engine.state import DELIVERED, EXPIRED
from fabricscope.synth.hardware import Hardware
from fabricscope.synth.hops import hops_to

SWITCHING_NS = 500
LOOP_HOPS = 16  # a packet in a routing loop expires after this many
DETOUR_WEIGHT = 0.01  # of a longer path against a shortest one, while both are empty
VALIANT_WAYPOINTS = 4
_DIRECT, _UNDECIDED = -1, -2

# A port, its share of the traffic, and the leg that it starts: a waypoint, _DIRECT, or below _UNDECIDED hops in a loop.
Choice = tuple[int, float, int]


class Flow(NamedTuple):
    src: int
    dst: int
    size: float
    """Payload bytes."""
    limit: float
    """The most that the application offers, in bytes a nanosecond."""
    traffic_class: int = 0
    path: tuple[int, ...] = ()
    """Devices from end to end, where the route is given."""


def _mix(*numbers: int) -> int:
    """A hash that is the same in every process, and whose low bits differ from switch to switch."""
    value = 0
    for number in numbers:
        value = (value ^ number) * 0x9E3779B97F4A7C15 % 2**64
        value = (value ^ (value >> 32)) * 0xBF58476D1CE4E5B9 % 2**64
        value ^= value >> 29
    return value


class Router:
    def __init__(self, hardware: Hardware, salt: int) -> None:
        self._topology, self._settings, self._salt = hardware.topology, hardware.spec.routing, salt
        self._classes = len(hardware.spec.classes)
        self._peer: list[int] = self._topology.peer_device.tolist()
        self._delay: list[float] = hardware.delay_ns.tolist()
        self.forced: dict[tuple[int, int], int] = {}
        """The port that a flow's hash has come to pick at a device."""
        self.loops: dict[int, dict[int, int]] = {}
        """For a destination, the wrong port that each device of a loop sends it to."""
        self.bond_weight = np.ones(self._topology.n_devices)
        """How much hosts favour the port that leads to each switch."""
        self.converge(np.ones(self._topology.n_ports, np.bool_))

    def converge(self, up: Mask) -> None:
        """Learns which ports are usable. Routes asked for from now on avoid the others."""
        self._up = up
        self._hops: dict[frozenset[int], Ints] = {}
        self._next: dict[tuple[int, frozenset[int]], list[int]] = {}
        self._live: dict[int, list[int]] = {}
        self._homes: dict[int, frozenset[int]] = {}
        self._pinned_load: dict[int, float] = {}

    def route(self, number: int, flow: Flow, single: bool = False) -> Route:
        """Empty if the destination cannot be reached. `single` asks for one path, as one packet would take."""
        places, arrival, depth = [(flow.src, _UNDECIDED)], [0.0], [1]
        numbered: dict[tuple[int, int], int] = {}
        cells, adaptive, delay, hops = [], [], 0.0, 0
        pinned = self._pin(number, flow) if self._settings.balance == "pinned" and not single else {}
        for node, (device, leg) in enumerate(places):
            choices = self._choices(number, flow, device, leg, pinned)
            if not choices:
                return Route((), (), 0.0, 0)
            if single:
                choices = [choices[_mix(self._salt, number, device) % len(choices)]]
            total = sum(weight for _, weight, _ in choices)
            mode = self._settings.bond if node == 0 else self._settings.balance
            adaptive.append(mode == "adaptive" and len(choices) > 1)
            for port, weight, onward in choices:
                place, reached = (self._peer[port], onward), arrival[node] + self._delay[port] + SWITCHING_NS
                if place[0] == flow.dst or onward < _UNDECIDED - LOOP_HOPS:
                    to, delay = DELIVERED if place[0] == flow.dst else EXPIRED, max(delay, reached)
                    hops = hops or depth[node]
                elif (to := numbered.setdefault(place, len(places))) == len(places):
                    places.append(place)
                    arrival.append(reached)
                    depth.append(depth[node] + 1)
                cells.append((node, port * self._classes + flow.traffic_class, to, weight / total))
        return Route(tuple(cells), tuple(adaptive), delay, hops)

    def _choices(self, number: int, flow: Flow, device: int, leg: int, pinned: dict[int, int]) -> list[Choice]:
        if device in self.loops.get(flow.dst, ()):
            return [(self.loops[flow.dst][device], 1.0, min(leg, _UNDECIDED) - 1)]
        if ports := self._along_path(flow, device):
            return [(ports[_mix(self._salt, number, device) % len(ports)], 1.0, _DIRECT)]
        if device == flow.src:
            return self._from_host(number, flow)
        balance = self._settings.balance
        if leg >= 0 and leg != device:
            return [(port, 1.0, leg) for port in self._toward(device, leg)]
        ports = self._toward(device, flow.dst)
        if (port := self.forced.get((number, device), pinned.get(device))) in ports:
            return [(port, 1.0, _DIRECT)]
        if ports and balance in ("hash", "pinned"):
            return [(ports[_mix(self._salt, number, device) % len(ports)], 1.0, _DIRECT)]
        direct = [(port, 1.0, _DIRECT) for port in ports]
        if leg != _UNDECIDED or balance == "spray" or device in self._home(flow.dst):
            return direct
        return (
            (self._valiant(number, flow, device) or direct)
            if balance == "valiant"
            else direct + self._detours(flow, device)
        )

    def _along_path(self, flow: Flow, device: int) -> list[int]:
        """The ports to the next device of a given path, for as long as all of the path is up."""
        if device not in flow.path or not all(map(self._between, flow.path, flow.path[1:])):
            return []
        return self._between(device, flow.path[flow.path.index(device) + 1])

    def _from_host(self, number: int, flow: Flow) -> list[Choice]:
        ports = self._toward(flow.src, flow.dst)
        if self._settings.failover == "fabric" and ports and self._peer[ports[0]] != flow.dst:
            hops = self._distance(flow.dst)
            ports = [port for port in self._ports(flow.src) if hops[self._peer[port]] > 0 and self._forwards(port)]
        weights = self.bond_weight[[self._peer[port] for port in ports]]
        if self._settings.bond == "hash" and ports:
            point = _mix(self._salt, number, flow.src) / 2**64 * weights.sum()
            return [(ports[int(np.searchsorted(weights.cumsum(), point))], 1.0, _UNDECIDED)]
        return [(port, weight, _UNDECIDED) for port, weight in zip(ports, weights.tolist(), strict=True)]

    def _detours(self, flow: Flow, device: int) -> list[Choice]:
        """Where leaves are meshed, a first hop sideways. From there the path is a shortest one again."""
        hops, tier = self._distance(flow.dst), self._topology.tier
        aside = [port for port in self._ports(device) if tier[self._peer[port]] == LEAF]
        return [(port, DETOUR_WEIGHT, _DIRECT) for port in aside if hops[self._peer[port]] == hops[device]]

    def _valiant(self, number: int, flow: Flow, device: int) -> list[Choice]:
        """Through a few of the highest switches, picked at random. In a Clos that is the way up in any case."""
        tier = self._topology.tier
        tops = np.flatnonzero((tier == tier.max()) & (self._distance(device) > 0) & (self._distance(flow.dst) > 0))
        choices = []
        for draw in range(VALIANT_WAYPOINTS if len(tops) else 0):
            waypoint = int(tops[_mix(self._salt, number, draw) % len(tops)])
            ports = self._toward(device, waypoint)
            choices += [(port, 1 / len(ports), waypoint) for port in ports]
        return choices

    def _pin(self, number: int, flow: Flow) -> dict[int, int]:
        """The least loaded of the shortest paths, as a controller that knows the flows would choose."""
        best: dict[int, tuple[float, int]] = {flow.dst: (0.0, -1)}

        def cost(device: int) -> float:
            if device not in best:
                ports = sorted(self._toward(device, flow.dst), key=lambda port: _mix(self._salt, number, port))
                costs = ((self._pinned_load.get(port, 0.0) + cost(self._peer[port]), port) for port in ports)
                best[device] = min(costs, key=lambda option: option[0], default=(np.inf, -1))
            return best[device][0]

        pins = {}
        for device in [self._peer[port] for port in self._toward(flow.src, flow.dst)]:
            while device != flow.dst and cost(device) < np.inf:
                port = pins[device] = best[device][1]
                self._pinned_load[port] = self._pinned_load.get(port, 0.0) + flow.limit
                device = self._peer[port]
        return pins

    def _toward(self, device: int, target: int) -> list[int]:
        """The ports of `device` that lie on shortest paths."""
        home = self._home(target)
        if device in home and self._topology.is_host[target]:
            return [port ^ 1 for port in self._between(target, device)]
        if (device, home) not in self._next:
            topology, ports = self._topology, self._topology.ports_of(device)
            peers = topology.peer_device[ports]
            hops = self._distance(target)[peers]
            usable = self._up[ports] & ~topology.is_host[peers] & (hops >= 0)
            self._next[device, home] = ports[usable & (hops == hops[usable].min(initial=2**14))].tolist()
        return self._next[device, home]

    def _home(self, target: int) -> frozenset[int]:
        """Hosts on the same switches are equally far from everything else, so they share one search."""
        if target not in self._homes:
            peers: Iterable[int] = (self._peer[port] for port in self._ports(target))
            self._homes[target] = frozenset(peers if self._topology.is_host[target] else [-1 - target])
        return self._homes[target]

    def _distance(self, target: int) -> Ints:
        home = self._home(target)
        if home not in self._hops:
            self._hops[home] = hops_to(self._topology, target, self._up).astype(np.int16)
        return self._hops[home]

    def _ports(self, device: int) -> list[int]:
        if device not in self._live:
            ports = self._topology.ports_of(device)
            self._live[device] = ports[self._up[ports]].tolist()
        return self._live[device]

    def _between(self, device: int, peer: int) -> list[int]:
        return [port for port in self._ports(device) if self._peer[port] == peer]

    def _forwards(self, port: int) -> bool:
        return not self._topology.is_host[self._peer[port]]
