"""The state of a fabric and of the transfers on it, and the ways to change it between ticks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.synth.engine import state
from fabricscope.synth.engine.contention import contended, spread
from fabricscope.synth.engine.kernel import run_ticks
from fabricscope.synth.engine.state import Records

_TRANSIENT_QUEUE_FIELDS = ("depth", "nic_level", "signal", "pausing", "held")
_TRANSIENT_FLOW_FIELDS = ("sent", "delivered", "lost", "resend_in", "stage", "feedback", "notified", "cut_due")


class Route(NamedTuple):
    cells: tuple[tuple[int, int, int, float], ...]
    """Node, queue, next node and share of the node's traffic, in order of node. Node 0 is the sender."""
    adaptive: tuple[bool, ...]
    """Whether each node shifts its shares toward its shallower queues."""
    delay_ns: float
    hops: int
    """Links on the first path found, which is a shortest one unless the route is made to detour."""


class Network:
    def __init__(self, model: Records, ports: Records, queues: Records, pools: Records) -> None:
        self.model, self.ports, self.queues, self.pools = model, ports, queues, pools
        self.tick_ns = int(model["tick"][0])
        self.classes = int(model["classes"][0])
        self.counters: Floats = np.zeros((len(queues), state.N_COUNTERS))
        self.transfers: Records = np.zeros(0, state.TRANSFER)
        self.flows: Records = np.zeros(0, state.FLOW)
        self.nodes: Records = np.zeros(0, state.NODE)
        self.cells: Records = np.zeros(0, state.CELL)
        self.active: set[int] = set()
        self._working: tuple[Ints, Ints, Ints] | None = None
        self._plan: _Plan | None = None
        self._ticked_ports: Mask = np.zeros(len(ports), np.bool_)

    def add_transfers(self, counts: Sequence[int], windows: Sequence[float], flows: Records) -> None:
        """Transfers of `counts` flows each. They need routes before they start."""
        transfers = np.zeros(len(counts), state.TRANSFER)
        transfers["last"] = len(self.flows) + np.cumsum(counts)
        transfers["first"] = transfers["last"] - counts
        transfers["window"] = windows
        flows["transfer"] = len(self.transfers) + np.repeat(np.arange(len(counts)), counts)
        flows["entry"], flows["feedback_every"] = state.NO_ROUTE, 1
        self.transfers = _joined(self.transfers, transfers)
        self.flows = _joined(self.flows, flows)

    def remove_transfers(self, transfers: range) -> range:
        """They must have stopped. Their numbers stay taken. Returns their flows, whose places later ones move into."""
        first, last = self.transfers["first"][transfers.start], self.transfers["last"][transfers.stop - 1]
        self.flows = _joined(self.flows[:first], self.flows[last:])
        keep = (self.nodes["flow"] < first) | (self.nodes["flow"] >= last)
        for places in (self.transfers["first"], self.transfers["last"], self.nodes["flow"]):
            places -= (places - first).clip(0, last - first)
        self._arrange(self.nodes, self.cells, keep)
        return range(first, last)

    def set_routes(self, routes: Mapping[int, Route]) -> None:
        """Moves these flows. What they have in switches stays there, on its old route."""
        flows, nodes, cells = self.flows, self.nodes, self.cells
        moved = np.isin(nodes["flow"], list(routes))
        owner = nodes["flow"][cells["node"]]
        staged = moved[cells["node"]] & self.queues["at_host"][cells["queue"]]
        np.subtract.at(flows["sent"], owner[staged], cells["backlog"][staged])
        cells["backlog"][staged] = 0
        nodes["retired"] |= moved
        stock = nodes["incoming"] + np.bincount(cells["node"], cells["backlog"], len(nodes))
        draining = np.bincount(nodes["flow"], stock * nodes["retired"], len(flows)) > 0
        keep = ~nodes["retired"] | draining[nodes["flow"]]
        new_nodes, new_cells = self._lay_out(routes, len(nodes))
        self._arrange(_joined(nodes, new_nodes), _joined(cells, new_cells), np.r_[keep, np.ones(len(new_nodes), bool)])

    def _lay_out(self, routes: Mapping[int, Route], offset: int) -> tuple[Records, Records]:
        numbers = np.fromiter(routes, np.int64, len(routes))
        n_nodes = np.array([len(route.adaptive) for route in routes.values()], np.int64)
        n_cells = np.array([len(route.cells) for route in routes.values()], np.int64)
        nodes = np.zeros(n_nodes.sum(), state.NODE)
        nodes["flow"] = np.repeat(numbers, n_nodes)
        nodes["adaptive"] = [flag for route in routes.values() for flag in route.adaptive]
        table = np.array([cell for route in routes.values() for cell in route.cells]).reshape(-1, 4)
        base = np.repeat(offset + np.cumsum(n_nodes) - n_nodes, n_cells)
        cells = np.zeros(len(table), state.CELL)
        cells["node"], cells["queue"] = base + table[:, 0], table[:, 1]
        cells["port"] = cells["queue"] // self.classes
        cells["to"] = np.where(table[:, 2] < 0, table[:, 2], base + table[:, 2])
        cells["weight"] = cells["split"] = table[:, 3]
        routed, ends = n_cells > 0, np.cumsum(n_cells)
        self.flows["src_queue"][numbers[routed]] = cells["queue"][(ends - n_cells)[routed]]
        port, kind = np.divmod(cells["queue"][ends[routed] - 1], self.classes)
        self.flows["dst_queue"][numbers[routed]] = (port ^ 1) * self.classes + kind
        slots, every = state.register(np.array([route.delay_ns for route in routes.values()]), self.tick_ns)
        self.flows["feedback_slots"][numbers], self.flows["feedback_every"][numbers] = slots, every
        self.flows["feedback"][numbers] = 0
        return nodes, cells

    def _arrange(self, nodes: Records, cells: Records, keep: Mask) -> None:
        """Puts each flow's nodes together, current route first, and each node's cells."""
        order = np.flatnonzero(keep)
        order = order[np.lexsort((nodes["retired"][order], nodes["flow"][order]))]
        renumber = np.full(len(nodes), -1)
        renumber[order] = np.arange(len(order))
        cells = cells[keep[cells["node"]]]
        cells["node"] = renumber[cells["node"]]
        cells["to"] = np.where(cells["to"] < 0, cells["to"], renumber[cells["to"].clip(0)])
        self.nodes, self.cells = nodes[order], cells[np.argsort(cells["node"], kind="stable")]
        for owners, members, key in ((self.nodes, self.cells, "node"), (self.flows, self.nodes, "flow")):
            bounds = np.searchsorted(members[key], np.arange(len(owners) + 1))
            owners["first"], owners["last"] = bounds[:-1], bounds[1:]
        routed = np.bincount(self.nodes["flow"], ~self.nodes["retired"], len(self.flows)) > 0
        self.flows["entry"] = np.where(routed, self.flows["first"], state.NO_ROUTE)
        self.cells["share"] = spread(self.flows["entry"], self.cells, len(self.nodes), self.cells["weight"])
        self.touch()

    def start(self, transfer: int) -> None:
        record = self.transfers[transfer]
        flows = self.flows[record["first"] : record["last"]]
        for name in _TRANSIENT_FLOW_FIELDS:
            flows[name] = 0
        flows["rate"] = flows["target"] = flows["line"]
        record["progress"], record["ticked"], record["done"] = 0, False, False
        self.active.add(transfer)
        self.touch()

    def stop(self, transfer: int) -> None:
        """Ends a transfer that is done, and sweeps up the fractions of a byte that it leaves."""
        self.active.discard(transfer)
        self.touch()
        record = self.transfers[transfer]
        if record["ticked"]:
            nodes = self.nodes[self.flows["first"][record["first"]] : self.flows["last"][record["last"] - 1]]
            if len(nodes):
                cells = self.cells[nodes["first"][0] : nodes["last"][-1]]
                for name in ("backlog", "marked", "charged", "passed"):
                    cells[name] = 0
                nodes["incoming"] = nodes["incoming_marked"] = 0

    def touch(self) -> None:
        """Says that the set of flows or ports with work to do may have changed."""
        self._working = self._plan = None

    def working(self) -> tuple[Ints, Ints, Ints]:
        """The active transfers, their flows, and those flows' cells."""
        if self._working is None:
            active = np.array(sorted(self.active), np.int64)
            live = spans(self.transfers["first"][active], self.transfers["last"][active])
            self._working = active, live, self.cells_of(live)
            self._retire_idle_ports(self._working[2])
        return self._working

    def cells_of(self, flows: Ints) -> Ints:
        nodes = spans(self.flows["first"][flows], self.flows["last"][flows])
        return spans(self.nodes["first"][nodes], self.nodes["last"][nodes])

    def _ports_of(self, cells: Ints) -> Mask:
        """The ports with work to do. A storm pauses its link whether or not anything crosses it."""
        busy = np.zeros(len(self.ports), np.bool_)
        busy[np.flatnonzero(self.queues["storming"]) // self.classes] = True
        busy[self.cells["port"][cells]] = True
        return busy

    def _retire_idle_ports(self, cells: Ints) -> None:
        if not self._ticked_ports.any():
            return
        busy = self._ports_of(cells)
        idle = np.flatnonzero(self._ticked_ports & ~busy)
        self._ticked_ports &= busy
        for name in _TRANSIENT_QUEUE_FIELDS:
            self.queues[name].reshape(-1, self.classes)[idle] = 0

    def _planned(self, shortcut: bool) -> "_Plan":
        if self._plan is None:
            _, live, cell_ids = self.working()
            slow = np.ones(len(live), np.bool_)
            if shortcut:
                cells = self.cells.take(cell_ids)
                flow_of = np.searchsorted(live, self.nodes["flow"][cells["node"]])
                slow = contended(
                    self.flows.take(live), cells, flow_of, self.ports, self.queues, self.model["ack_share"][0]
                )
            express, busy = live[~slow], self._ports_of(self.cells_of(live[slow]))
            cells = self.cells.take(self.cells_of(express))
            flow_of = np.searchsorted(express, self.nodes["flow"][cells["node"]])
            self._plan = _Plan(
                live[slow], express, np.flatnonzero(busy), flow_of, cells["queue"].copy(), cells["share"].copy()
            )
            self._ticked_ports |= busy
            self.ports["sent"][~busy] = 0
            for name in _TRANSIENT_QUEUE_FIELDS:
                self.queues[name].reshape(-1, self.classes)[self._ticked_ports & ~busy] = 0
            self.pools["used"] = sum_by(
                self.queues["pool"], self.queues["depth"] * ~self.queues["at_host"], len(self.pools)
            )
        return self._plan

    def tick(self, ticks: int, shortcut: bool = False) -> int:
        """Runs this many ticks, or fewer if a transfer is done, and returns how many.

        With `shortcut`, flows that cannot meet a queue are delivered without being moved hop by hop.
        """
        active, plan = self.working()[0], self._planned(shortcut)
        self.transfers["ticked"][active] = True
        before = self.flows["posted"][plan.express]
        arrays = (self.transfers, self.flows, self.nodes, self.cells, self.ports, self.queues, self.pools)
        ticks = run_ticks(ticks, self.model, active, plan.live, plan.express, plan.busy, *arrays, self.counters)
        if len(plan.express):
            posted = self.flows["posted"][plan.express] - before
            sent = sum_by(plan.queue, posted[plan.flow_of] * plan.share, len(self.queues))
            self.counters[:, state.SENT] += sent
            # Their acknowledgements still take a little from the ports that face them.
            by_port = sent.reshape(-1, self.classes).sum(axis=1) / ticks
            by_port[plan.busy] = self.ports["sent"][plan.busy]
            self.ports["sent"] = by_port
        return ticks


class _Plan(NamedTuple):
    live: Ints
    express: Ints
    busy: Ints
    flow_of: Ints
    """Like `queue` and `share`, of each cell of the express flows."""
    queue: Ints
    share: Floats


def spans(first: Ints, last: Ints) -> Ints:
    """The ranges from each `first` up to its `last`, end to end."""
    lengths = last - first
    return np.repeat(last - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def sum_by(groups: Ints, values: Floats, n_groups: int) -> Floats:
    return np.bincount(groups, values, n_groups).astype(np.float64, copy=False)


def _joined(old: Records, new: Records) -> Records:
    """Unlike `np.concatenate`, keeps the records' padding, and with it the kernel's compiled signature."""
    both = np.zeros(len(old) + len(new), old.dtype)
    both[: len(old)], both[len(old) :] = old, new
    return both
