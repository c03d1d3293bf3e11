"""Keeps transfers that cannot meet a queue away from the clock: they take their unhindered time, and cost no ticks.

With many jobs the same transfers seldom meet twice, so there would be nothing to play back. A transfer is handed to the
clock only if it crosses a port that is faulty, that the jobs together could overfill, or that was lately paused.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.model.units import MS
from fabricscope.synth.engine import state
from fabricscope.synth.engine.clock import Clock
from fabricscope.synth.engine.contention import at_risk
from fabricscope.synth.engine.network import Network, spans, sum_by

PAUSED = 0.01  # of the time between two looks
SHORTEST_LOOK_NS = 10 * MS


class Convoy:
    """The transfers of one job, in phases that follow each other. Arrays are by transfer, from its first."""

    def __init__(self, phases: Sequence[range], linger_ns: float) -> None:
        self.phases, self.linger_ns = phases, linger_ns
        """It takes a paused port for troubled during this long, which must span its step."""
        self.transfers = range(phases[0].start, phases[-1].stop)
        count = len(self.transfers)
        self.length_ns: Floats = np.ones(count)
        self.troubled: Mask = np.zeros(count, np.bool_)
        self.avoided: Mask | None = None
        """The ports that `troubled` was worked out for."""
        self.ends_ns: Floats = np.zeros(count)
        self.owed: Floats = np.zeros(count)
        """How many times its bytes have yet to be counted."""
        self._queues: Ints = np.zeros(0, np.int64)
        self._bytes = csr_array((0, count))
        self._routeless = self.troubled

    def survey(self, network: Network) -> Floats:
        """Learns the present routes. Returns the most that any of its phases offers each port."""
        first, count = self.transfers.start, len(self.transfers)
        flows, cells, flow_of = _laid_out(network, np.arange(first, first + count))
        owner = flows["transfer"] - first
        self.length_ns = np.zeros(count)
        np.maximum.at(self.length_ns, owner, flows["size"] / flows["limit"])
        self._routeless = np.bincount(owner, flows["entry"] == state.NO_ROUTE, count) > 0
        self._queues, row = np.unique(cells["queue"], return_inverse=True)
        carried = cells["share"] * flows["size"][flow_of]
        self._bytes = csr_array((carried, (row, owner[flow_of])), shape=(len(self._queues), count))
        self.avoided, numbers = None, np.array(self.transfers)
        running = [(numbers >= phase.start) & (numbers < phase.stop) for phase in self.phases]
        most = np.max([self._bytes @ (some / self.length_ns) for some in running], axis=0)
        return sum_by(self._queues // network.classes, most, len(network.ports))

    def avoid(self, ports: Mask, classes: int) -> None:
        if self.avoided is None or (ports != self.avoided).any():
            self.troubled = self._routeless | (ports[self._queues // classes] @ self._bytes > 0)
            self.avoided = ports

    def count(self, now_ns: int, sent: Floats) -> None:
        """Adds what it has sent since the last count."""
        if not self.owed.any():
            return
        left = ((self.ends_ns - now_ns) / self.length_ns).clip(0, self.owed.clip(max=1))
        sent[self._queues] += self._bytes @ (self.owed - left)
        self.owed = left


class Coasting:
    def __init__(self, network: Network, clock: Clock, enabled: bool) -> None:
        self._network, self._clock, self._enabled = network, clock, enabled
        self._convoys: list[Convoy] = []
        self.others: set[int] = set()
        """The transfers outside any convoy that may yet run."""
        self._sent: Floats | None = None
        self._changes = -1
        self._risky: Mask = np.zeros(len(network.ports), np.bool_)
        self._paused_ns = np.full(len(network.ports), -np.inf)
        self._held, self._looked_ns, self._clock_ran = np.zeros(len(network.queues)), 0, False

    def add(self, convoy: Convoy) -> None:
        self._convoys.append(convoy)
        self.others.difference_update(convoy.transfers)
        self._sent = np.zeros(len(self._network.queues)) if self._sent is None else self._sent
        self._changes = -1

    def remove(self, convoy: Convoy) -> None:
        self.sent()
        self._convoys.remove(convoy)

    def sent(self) -> Floats | None:
        """The bytes that have coasted through each queue by now, if there has been a convoy."""
        for convoy in self._convoys:
            assert self._sent is not None
            convoy.count(self._clock.now_ns, self._sent)
        return self._sent

    def launch(self, convoy: Convoy, numbers: Ints, starts_ns: Floats) -> Floats:
        """When each of these transfers will end, or infinity for those that must be given to the clock."""
        if not self._enabled:
            return np.full(len(numbers), np.inf)
        if self._changes != self._clock.changes:
            self._survey()
        self._look()
        lately = self._paused_ns > self._clock.now_ns - convoy.linger_ns
        convoy.avoid(self._risky | lately, self._network.classes)
        at = numbers - convoy.transfers.start
        troubled, ends_ns = convoy.troubled[at], starts_ns + convoy.length_ns[at]
        self._clock_ran |= bool(troubled.any())
        convoy.owed[at] += ~troubled
        convoy.ends_ns[at] = np.where(troubled, 0, ends_ns)
        return np.where(troubled, np.inf, ends_ns)

    def _survey(self) -> None:
        network, self._changes = self._network, self._clock.changes
        self.sent()
        flows, cells, flow_of = _laid_out(network, np.array(sorted(self.others), np.int64))
        offered = sum_by(cells["port"], cells["share"] * flows["limit"][flow_of], len(network.ports))
        offered += sum(convoy.survey(network) for convoy in self._convoys)
        self._risky = at_risk(offered, network.ports, network.queues, network.model["ack_share"][0])
        self._risky[network.cells["port"][network.cells["to"] == state.EXPIRED]] = True

    def _look(self) -> None:
        """Notes the ports that the clock's transfers have had paused, since those hold up whatever else comes."""
        network, now_ns = self._network, self._clock.now_ns
        if now_ns - self._looked_ns < SHORTEST_LOOK_NS:
            return
        if self._clock_ran or self.others or network.active:
            held = network.counters[:, state.HELD_NS].copy()
            paused = np.flatnonzero(held - self._held > PAUSED * (now_ns - self._looked_ns))
            self._paused_ns[paused // network.classes], self._held = now_ns, held
        self._looked_ns, self._clock_ran = now_ns, bool(network.active)


def _laid_out(network: Network, transfers: Ints) -> tuple[state.Records, state.Records, Ints]:
    """Their flows, those flows' cells, and the place among the flows of each cell's own."""
    numbers = spans(network.transfers["first"][transfers], network.transfers["last"][transfers])
    cells = network.cells.take(network.cells_of(numbers))
    return network.flows.take(numbers), cells, np.searchsorted(numbers, network.nodes["flow"][cells["node"]])
