"""The running fabric, as workloads and faults see it: an agenda, transfers to start, and links to break."""

import heapq
import itertools
import math
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.synth.engine import state
from fabricscope.synth.engine.clock import Clock
from fabricscope.synth.engine.coasting import Coasting
from fabricscope.synth.engine.network import Route
from fabricscope.synth.hardware import Hardware
from fabricscope.synth.routes import Flow, Router

Action = Callable[[], None]
ENDLESS = 1e18  # the size of a flow that runs until it is wound down
FLUSH_NS = 1_000_000


class World:
    def __init__(self, hardware: Hardware, seed: int) -> None:
        self.hardware, self.topology, self.spec, self._seed = hardware, hardware.topology, hardware.spec, seed
        salt = int(self.rng("fabric").integers(2**62))
        self.network = hardware.network(salt)
        self.clock = Clock(self.network, self.rng("clock"), self.spec.engine.fast_forward)
        self.coasting = Coasting(self.network, self.clock, self.spec.engine.fast_forward)
        self.router = Router(hardware, salt)
        self.flows: list[Flow] = []
        self.routes: list[Route] = []
        self.serials: list[int] = []
        """Of each flow: the number that switches hash, which stays when others are retired."""
        self._next_serial = itertools.count()
        self.routing_version = 0
        n_ports = self.topology.n_ports
        self.transitions: Ints = np.zeros(n_ports, np.int64)
        self.reported_gbps: Floats = self.topology.speed_gbps.copy()
        self.true_rate: Floats = hardware.rate.copy()
        self.drained: Ints = np.zeros(n_ports, np.int64)
        self.bit_errors: Floats = np.zeros(n_ports)
        """The share of packets that each port has corrupted, summed over time in nanoseconds."""
        self.correcting: Floats = np.zeros(n_ports)
        """The share of its codewords that each port's FEC corrects, beyond what is healthy."""
        self.corrected: Floats = np.zeros(n_ports)
        """That share, summed over time in nanoseconds."""
        self.tripped: Mask = np.zeros(len(self.network.queues), np.bool_)
        """The queues that a watchdog is emptying."""
        self.storms: Ints = np.zeros(len(self.tripped), np.int64)
        """How often it has begun to."""
        self._flushing: Ints = np.zeros(len(self.tripped), np.int64)
        self._breaks: Ints = np.zeros(n_ports, np.int64)
        self._usable: Mask = np.ones(n_ports, np.bool_)
        self._pending: list[tuple[int, float]] = []
        self._delays: dict[int, float] = {}
        self._when_done: dict[int, Action] = {}
        self._agenda: list[tuple[int, int, Action]] = []
        self._order = itertools.count()

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream for each purpose, so that a change to one part of a scenario leaves the others' draws alone."""
        return np.random.default_rng([self._seed, zlib.crc32(purpose.encode())])

    @property
    def now_ns(self) -> int:
        return self.clock.now_ns

    @property
    def up(self) -> Mask:
        return self._breaks == 0

    def counters(self) -> Floats:
        """The engine's, with the bytes that have coasted."""
        if (coasted := self.coasting.sent()) is None:
            return self.network.counters
        counters = self.network.counters.copy()
        counters[:, state.SENT] += coasted
        return counters

    def at(self, when_ns: float, action: Action) -> None:
        heapq.heappush(self._agenda, (math.ceil(when_ns), next(self._order), action))

    def after(self, delay_ns: float, action: Action) -> None:
        self.at(self.now_ns + delay_ns, action)

    def run(self, until_ns: int) -> None:
        while True:
            while self._agenda and self._agenda[0][0] <= self.now_ns:
                heapq.heappop(self._agenda)[2]()
            if self.now_ns >= until_ns:
                return
            before = self.now_ns
            done = self.clock.run(min(until_ns, self._agenda[0][0]) if self._agenda else until_ns)
            self.bit_errors += self.network.ports["corruption"] * (self.now_ns - before)
            self.corrected += self.correcting * (self.now_ns - before)
            for transfer in done:
                self._when_done.pop(transfer)()

    def add_transfer(self, flows: Sequence[Flow], window: float = ENDLESS) -> int:
        """Declares flows that start together, none more than `window` bytes ahead of the slowest."""
        self.flows += flows
        self._pending.append((len(flows), window))
        self.serials += itertools.islice(self._next_serial, len(flows))
        self.coasting.others.add(number := len(self.network.transfers) + len(self._pending) - 1)
        return number

    def install(self) -> None:
        """Routes the transfers that have been declared since the last call."""
        if not self._pending:
            return
        first, transport = len(self.routes), self.spec.transport
        new = self.flows[first:]
        records = np.zeros(len(new), state.FLOW)
        payload = np.array([flow.size for flow in new])
        records["size"] = payload + np.ceil(payload / transport.mtu_bytes) * transport.header_bytes
        records["limit"] = [flow.limit for flow in new]
        records["line"] = self.hardware.host_rate[[flow.src for flow in new]]
        self.clock.forget()
        self.network.add_transfers(
            [count for count, _ in self._pending], [window for _, window in self._pending], records
        )
        self._pending.clear()
        self.routes += map(self.router.route, self.serials[first:], new)
        self.network.set_routes(dict(enumerate(self.routes[first:], first)))

    def start(self, transfer: int, when_done: Action, repeats: bool = True) -> None:
        self.install()
        self._when_done[transfer] = when_done
        self.clock.start(transfer, repeats)

    def wind_down(self, transfer: int) -> None:
        """Ends endless flows for good: they send no more, and what is in the fabric is still delivered."""
        flows = self.network.flows[self.flows_of(transfer).start : self.flows_of(transfer).stop]
        flows["size"] = flows["sent"].clip(1)
        self.network.transfers["window"][transfer], self.network.transfers["progress"][transfer] = ENDLESS, 0
        self.coasting.others.discard(transfer)
        self.clock.forget()

    def retire(self, transfers: range) -> None:
        """Drops these transfers for good, with whatever they have in the fabric."""
        self.install()
        for transfer in sorted(self.network.active.intersection(transfers)):
            self.clock.stop(transfer)
        for transfer in transfers:
            self._when_done.pop(transfer, None)
            self._delays.pop(transfer, None)
        self.clock.forget()
        gone = self.network.remove_transfers(transfers)
        for column in (self.flows, self.routes, self.serials):
            del column[gone.start : gone.stop]

    def flush(self, queues: Ints) -> None:
        """Empties these queues, as an operator would."""

        def set_to(change: int) -> None:
            self._flushing[queues] += change
            self.apply()

        set_to(1)
        self.after(FLUSH_NS, lambda: set_to(-1))

    def flows_of(self, transfer: int) -> range:
        self.install()
        record = self.network.transfers[transfer]
        return range(record["first"], record["last"])

    def mean_delay_ns(self, transfer: int) -> float:
        if transfer not in self._delays:
            self._delays[transfer] = float(np.mean([self.routes[flow].delay_ns for flow in self.flows_of(transfer)]))
        return self._delays[transfer]

    def queues_of(self, ports: Ints | int) -> Ints:
        classes = self.network.classes
        return (np.atleast_1d(ports)[:, None] * classes + np.arange(classes)).ravel()

    def break_links(self, ports: Ints, broken: bool = True) -> None:
        """Takes links down or brings them back. Routing follows after its convergence delay."""
        was_up = self.up
        self._breaks[np.union1d(ports, ports ^ 1)] += 1 if broken else -1
        self.transitions += was_up != self.up
        self.apply()
        self.after(self.spec.routing.convergence, self.converge)

    def apply(self) -> None:
        """Tells the engine the state of the links. Switches drop what is still routed to a dead one."""
        down = np.repeat(~self.up, self.network.classes)
        self.network.ports["rate"] = self.true_rate * self.up
        self.network.queues["discarding"] = (
            (down & ~self.network.queues["at_host"]) | self.tripped | (self._flushing > 0)
        )
        self.clock.forget()

    def converge(self) -> None:
        self._usable = self.up & (self.drained == 0)
        self.reroute()

    def reroute(self) -> None:
        self.install()
        self.router.converge(self._usable)
        self.routing_version += 1
        self._delays.clear()
        old, self.routes = self.routes, list(map(self.router.route, self.serials, self.flows))
        self.clock.forget()
        self.network.set_routes({number: route for number, route in enumerate(self.routes) if route != old[number]})

    def load(self, transfers: Sequence[int]) -> Floats:
        """What each port would be offered if these transfers all ran, unhindered."""
        load = np.zeros(self.topology.n_ports)
        for number in itertools.chain.from_iterable(map(self.flows_of, transfers)):
            reaching = {0: self.flows[number].limit}
            for node, queue, to, share in self.routes[number].cells:
                load[queue // self.network.classes] += reaching.get(node, 0.0) * share
                reaching[to] = reaching.get(to, 0.0) + reaching.get(node, 0.0) * share
        return load
