"""What the fabric did over a stretch of ticks, as rates that can be carried forward without ticking."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fabricscope.model.topology import Floats, Ints
from fabricscope.synth.engine import state
from fabricscope.synth.engine.contention import spread
from fabricscope.synth.engine.network import Network, sum_by
from fabricscope.synth.engine.state import Records

_HOPELESS = 0.01  # a flow that delivers less than this share of what it sends is only retrying


class Mark:
    """The running totals at one moment, to measure from."""

    def __init__(self, network: Network, now_ns: int) -> None:
        active, live, cells = network.working()
        self.at_ns = now_ns
        self.counters = network.counters.copy()
        self.progress = network.transfers["progress"][active]
        self.flows = network.flows.take(live)
        self.cells = network.cells.take(cells)
        self.depth = network.queues["depth"].copy()
        self.peak = np.zeros(len(network.queues))


@dataclass(frozen=True)
class Stretch:
    pace: Floats
    """Of each active transfer: the share of it that is done each nanosecond."""
    goodput: Floats
    """Of each live flow."""
    counters: Floats
    depth: Floats
    peak: Floats
    control: Records

    @cached_property
    def is_still(self) -> bool:
        """Nothing was sent, held or queued."""
        return not (len(self.pace) or self.counters.any() or self.peak.any())


def measure(network: Network, mark: Mark, now_ns: int) -> Stretch:
    """Rates since `mark`. Bytes are pushed through the routes afresh, so that a stride conserves them exactly."""
    active, live, cell_ids = network.working()
    span = now_ns - mark.at_ns
    flows, cells = network.flows.take(live), network.cells.take(cell_ids)
    moved = {name: cells[name] - mark.cells[name] for name in cells.dtype.names or () if name.startswith("total_")}
    flow_of = np.searchsorted(live, network.nodes["flow"][cells["node"]])
    transfer_of = np.searchsorted(active, flows["transfer"])
    counters = (network.counters - mark.counters) / span

    done = network.transfers["done"][active]
    pace = (np.where(done, 1.0, network.transfers["progress"][active]) - mark.progress) / span
    # Delivery is in order, so bytes that cannot move hold up their transfer, whatever other paths carry.
    stuck = (cells["backlog"] > 1) & (moved["total_out"] == 0) & (counters[cells["queue"], state.HELD_NS] > 0.999)
    pace[transfer_of[flow_of[stuck]]] = 0

    sent, dropped, spoiled = _shares(network, live, cells, moved)
    survival = sum_by(flow_of, (sent - spoiled) * (cells["to"] == state.DELIVERED), len(live))
    hopeless = survival < _HOPELESS
    pace[transfer_of[hopeless]] = 0
    retrying = (flows["posted"] - mark.flows["posted"]) / span * hopeless
    posted = pace[transfer_of] * flows["size"] / survival.clip(_HOPELESS) + retrying

    # A draining queue can deliver faster than the link before it could keep up.
    port = cells["port"]
    load = sum_by(port, sent * posted[flow_of], len(network.ports))
    fits = np.ones(len(active))
    over = load[port] > network.ports["rate"][port] * (1 + 1e-9)
    np.minimum.at(fits, transfer_of[flow_of[over]], network.ports["rate"][port[over]] / load[port[over]])
    pace, posted = pace * fits, posted * fits[transfer_of]

    sent, dropped, spoiled = (
        sum_by(cells["queue"], share * posted[flow_of], len(counters)) for share in (sent, dropped, spoiled)
    )
    corrupted = _ratio(counters[:, state.CORRUPTED], counters[:, state.CORRUPTED] + counters[:, state.REFUSED], 0)
    counters[:, state.MARKED] = sent * _ratio(counters[:, state.MARKED], counters[:, state.SENT], 0)
    counters[:, state.SENT], counters[:, state.DROPPED] = sent, dropped
    counters[:, state.CORRUPTED], counters[:, state.REFUSED] = spoiled * corrupted, spoiled * (1 - corrupted)
    depth, goodput = network.queues["depth"].copy(), pace[transfer_of] * flows["size"]
    return Stretch(pace, goodput, counters, depth, mark.peak.copy(), flows[state.CONTROL_FIELDS])


def _shares(network: Network, live: Ints, cells: Records, moved: dict[str, Floats]) -> tuple[Floats, Floats, Floats]:
    """Of each byte that its flow posts: how much each cell sends, drops, and loses on the wire."""
    n_nodes = len(network.nodes)
    through = sum_by(cells["node"], moved["total_in"], n_nodes)[cells["node"]]
    split = _ratio(moved["total_in"], through, cells["weight"])
    drop = _ratio(moved["total_dropped"], moved["total_dropped"] + moved["total_out"], 0)
    spoil = _ratio(moved["total_spoiled"], moved["total_out"], 0).clip(0, 1)
    total = spread(network.flows["entry"][live], cells, n_nodes, split, (1 - drop) * (1 - spoil))
    return total * (1 - drop), total * drop, total * (1 - drop) * spoil


def _ratio(part: Floats, whole: Floats, otherwise: Floats | float) -> Floats:
    return np.where(whole > 0, part / np.where(whole > 0, whole, 1), otherwise)
