"""A demand matrix from port counters and placement.

Counters say how much each host sent and each link carried, but not between whom. If rings in the order of the ranks
reproduce the counters between switches, they are the answer. Otherwise start from the guess that the hosts of a job
all talk to each other, and correct it until it does. Averages add up across jobs, so this is done on them; each job
is then raised to its rate while it communicates, which without timings is taken to be the line rate.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from fabricscope.analytics.capacity.fabric import FabricState, some_ports
from fabricscope.analytics.capacity.routing.folded import Folded
from fabricscope.analytics.capacity.routing.trunks import mix, numbered
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.analytics.capacity.workload.bounds import MEASURE, WAIT, Doubt
from fabricscope.analytics.capacity.workload.demand import MOST_CLUSTERS, Demand, Job
from fabricscope.analytics.capacity.workload.host_rates import IDLE, HostRates, host_rates
from fabricscope.analytics.capacity.workload.silent_jobs import SilentJobs
from fabricscope.analytics.capacity.workload.telemetry import Measured
from fabricscope.analytics.capacity.workload.traffic import Traffic
from fabricscope.model.errors import InputError
from fabricscope.model.topology import Floats, Ints, Mask

SATURATED = 0.95
HELD_BACK = 0.05
_BAND = 0.05
_MOST_ROUNDS = 400
# The share of the traffic between switches that rings may miss and still be believed, and that any estimate may.
_RINGS_MISS, _UNEXPLAINED = 0.05, 0.1


def estimate(
    fabric: FabricState, was_down: Mask, measured: Measured, routing: Routing
) -> tuple[Demand, Doubt | None, list[str]]:
    """The demand of the communication phase, as if all jobs were in it at once, and what to know about it.

    A link that `was_down` in that time, and carried nothing, is taken to have been down all the time.
    """
    worked = (~was_down | (measured.sent.mean > 0).reshape(-1, 2).any(axis=1)) & (fabric.gbps > 0)
    then = fabric if np.array_equal(worked, fabric.up) else replace(fabric, up=worked)
    (every, doubts, notes), folded = host_rates(then, measured), Folded.of(then)
    hosts, silent = every.only(every.busy), SilentJobs(folded, measured, every)
    doubts, notes = doubts + silent.doubts, notes + silent.notes
    for successor in _hypotheses(then, measured, hosts):
        guess = _Guess(folded, hosts, successor)
        traffic = Traffic(folded, guess.demand, routing.plain)
        gbps, unexplained = _fit(traffic, guess, measured)
        if unexplained is not None and unexplained <= _RINGS_MISS:
            break

    flows, size = traffic.flows, traffic.flows.cell_size
    src, dst = traffic.cell_cluster[flows.src], traffic.cell_cluster[flows.dst]
    mean = gbps / (size[flows.src] * (size[flows.dst] - (src == dst)))
    jobs = tuple(Job(name, measured.timings.shares.get(name)) for name in measured.running.jobs)
    room = guess.line_rate / np.maximum(guess.received * guess.counted[1], IDLE * guess.line_rate)
    most_received = room * np.bincount(dst, gbps, len(room))

    def capped(rate: Floats, floor: Floats) -> Floats:
        """Each flow's boost. Senders peak at different moments, as together they cannot outrun their receiver."""
        more = np.maximum(guess.boost(rate)[src] - floor, 0)
        taken, wanted = (np.bincount(dst, gbps * one, len(room)) for one in (floor, more))
        boost: Floats = floor + more * np.clip((most_received - taken) / np.maximum(wanted, 1e-30), 0, 1)[dst]
        return boost

    least_boost = capped(hosts.least, np.ones(len(gbps)))

    def raised_to(rate: Floats, with_silent: bool = True) -> Demand:
        boost = capped(rate, least_boost)
        matrix = sparse.csr_array((mean * boost, (src, dst)), shape=traffic.demand.rates.shape)
        return silent.beside(Demand(guess.demand.cluster, matrix, jobs=jobs, job=guess.job), with_silent)

    hidden = _hidden_demand(then, measured, float(guess.boost(hosts.least).min()) if len(hosts.least) else 1.0)
    notes += [f"Demand is hidden, so it may be higher than these figures: {why}." for why in hidden]
    demand, unbounded = raised_to(hosts.phase), None
    least = raised_to(hosts.least, with_silent=False) if doubts else demand
    if unexplained is None and folded.n_inner_arcs:
        unbounded = "no link between switches has a byte rate"
        notes.append("No link between switches has a byte rate, so the hosts of a job are taken to talk all to all.")
    elif unexplained and unexplained > _UNEXPLAINED:
        unbounded = f"the estimate misses {unexplained:.0%} of the traffic measured between switches"
        notes.append(f"T{unbounded[1:]}: check the placement, the cabling and --routing.")
    if unbounded:
        return demand, Doubt(unbounded, least, None), notes
    most = raised_to(np.maximum(hosts.line_rate, hosts.phase)) if hidden else demand
    remedy = WAIT if (reasons := doubts + hidden) == silent.doubts else MEASURE
    return demand, Doubt("; and ".join(reasons), least, most, remedy) if reasons else None, notes


def _hypotheses(fabric: FabricState, measured: Measured, hosts: HostRates) -> Iterator[Ints]:
    """Whom each host sends to: the next rank of its job, then the next on its rail, and lastly nobody special (-1)."""
    in_rings = measured.timings.shares.keys() - measured.timings.exchanging
    members = np.flatnonzero(measured.running.among(hosts.job, in_rings))
    rail = fabric.topology.devices["rail"].rank("dense").fill_null(0).to_numpy()[hosts.device[members]]
    for ring_key in [np.zeros_like(rail), rail][: bool(len(members)) + bool(rail.any())]:
        ring, _ = numbered(mix(hosts.team[members], ring_key))
        order = np.lexsort((measured.running.host_rank[hosts.device[members]], ring))
        following = np.arange(1, len(order) + 1)
        sizes = np.bincount(ring)
        following[np.cumsum(sizes) - 1] -= sizes
        successor = np.full(len(hosts.job), -1)
        successor[members[order]] = members[order[following]]
        yield successor
    yield np.full(len(hosts.job), -1)


class _Guess:
    """A host of a ring is a cluster of its own. The others cluster by job, switches and nearly equal rates."""

    def __init__(self, folded: Folded, hosts: HostRates, successor: Ints) -> None:
        cluster, first = _clusters(folded, hosts, successor)
        self.size, self.job, self.counted = np.bincount(cluster), hosts.job[first], hosts.counted[:, first]
        rates_of_hosts = (hosts.sent, hosts.received, hosts.line_rate)
        self.sent, self.received, self.line_rate = (np.bincount(cluster, rate) / self.size for rate in rates_of_hosts)
        self._cluster = cluster
        self.in_ring = successor[first] >= 0

        ring, n = np.flatnonzero(self.in_ring), len(first)
        rates = sparse.csr_array((self.sent[ring], (ring, cluster[successor[first[ring]]])), shape=(n, n))
        # Outside rings, each host sends to the others of its team in proportion to what they receive.
        rest = np.flatnonzero(~self.in_ring)
        team = hosts.team[first]
        member, shape = (team[rest], rest), (team.max(initial=0) + 1, n)
        team_total = np.bincount(team, self.size * self.received)[member[0]]
        senders = sparse.csr_array((self.sent[rest] / np.maximum(team_total, 1e-30), member), shape=shape)
        rates = rates + senders.T @ sparse.csr_array((self.received[rest], member), shape=shape)
        of_device = np.full(len(folded.place), -1)
        of_device[hosts.device] = cluster
        self.demand = Demand(of_device, rates.tocsr())

    def boost(self, rate: Floats) -> Floats:
        """For each cluster, the factor that takes its hosts from their mean to these rates."""
        raised: Floats = np.bincount(self._cluster, rate) / self.size
        return np.divide(raised, self.sent, out=np.ones(len(raised)), where=self.sent > 0)


def _clusters(folded: Folded, hosts: HostRates, successor: Ints) -> tuple[Ints, Ints]:
    """The bands of equal rate widen until the matrix is of a size to work with."""
    rates = np.log(np.maximum(np.stack([hosts.sent, hosts.received]) / hosts.line_rate, IDLE))
    for width in (_BAND, 4 * _BAND, 20 * _BAND, np.inf):
        bands = np.round(rates / width).astype(np.int64)
        cluster, first = numbered(mix(folded.place[hosts.device], hosts.team, successor, *hosts.counted, *bands))
        entries = (np.bincount(hosts.team[first[successor[first] < 0]]) ** 2).sum()
        if entries <= (MOST_CLUSTERS**2 if width == np.inf else 1_000_000):
            return cluster, first
    raise InputError(f"a job spans more than {MOST_CLUSTERS:,} racks, too many to estimate its traffic: give --demand")


def _fit(traffic: Traffic, guess: _Guess, measured: Measured) -> tuple[Floats, float | None]:
    """Gb/s of each flow, by expectation-maximisation, and the share of measured fabric traffic that it leaves out."""
    folded, flows, pair = traffic.folded, traffic.flows, traffic.flow_pair
    carried = _carried(traffic, measured)
    known = np.flatnonzero(~np.isnan(carried))
    if not len(flows.gbps):
        return flows.gbps, (float(carried[known].sum() > 1.0) if len(known) else None)
    parts = (
        sparse.csr_array((rows.shares, rows.arcs, rows.starts), (len(pairs), len(folded.graph.head)))[:, known]
        for pairs, rows in traffic.routes()
    )
    on_links = sparse.vstack(list(parts), "csr")
    src, dst = traffic.cell_cluster[flows.src], traffic.cell_cluster[flows.dst]
    wanted = (carried[known], guess.sent * guess.size, guess.received * guess.size)
    # A host's rate that was only guessed guides the fit where nothing else does, and yields to any measurement.
    trust = (np.ones(len(known)), *np.where(guess.counted, 1.0, 0.1))

    def forward(gbps: Floats) -> tuple[Floats, ...]:
        ends = (np.bincount(end, gbps, len(guess.size)).astype(np.float64) for end in (src, dst))
        return (np.bincount(pair, gbps) @ on_links, *ends)

    def backward(links: Floats, senders: Floats, receivers: Floats) -> Floats:
        return (on_links @ links)[pair] + senders[src] + receivers[dst]

    gbps, weight, model = flows.gbps.copy(), backward(*trust), forward(flows.gbps)
    for _ in range(_MOST_ROUNDS):
        ratios = (t * w / np.maximum(m, 1e-30) for t, w, m in zip(trust, wanted, model, strict=True))
        gbps *= np.where(guess.in_ring[src], 1.0, backward(*ratios) / weight)
        before, model = model, forward(gbps)
        if all(np.allclose(now, then, rtol=2e-5, atol=1e-3) for now, then in zip(model, before, strict=True)):
            break
    total = max(wanted[0].sum(), 0.01 * gbps.sum(), 1e-30)
    return gbps, float(np.abs(model[0] - wanted[0]).sum() / total) if len(known) else None


def _carried(traffic: Traffic, measured: Measured) -> Floats:
    """Mean Gb/s on each arc between switches. Its links are interchangeable, so those that report speak for all."""
    folded, n_arcs = traffic.folded, traffic.folded.n_inner_arcs
    arc = traffic.by_port(np.where(traffic.slot_cell < 0, traffic.slot_arc, -1).astype(np.float64), -1).astype(np.int64)
    heard = (arc >= 0) & ~np.isnan(measured.sent.mean)
    count = np.bincount(arc[heard], minlength=n_arcs)
    total = np.bincount(arc[heard], measured.sent.mean[heard], n_arcs)
    links = np.repeat(folded.graph.links * folded.width, 2)[:n_arcs]
    return np.where(count > 0, total * links / np.maximum(count, 1), np.nan)


def _hidden_demand(fabric: FabricState, measured: Measured, least_boost: float) -> list[str]:
    """Counters show what a link carried, not what was offered to it."""
    topology = fabric.topology
    between = ~topology.is_host[topology.port_device] & ~topology.is_host[topology.peer_device]
    # The least boost of any job, so that a link is not called full on the strength of traffic that it may not carry.
    phase = np.fmax(measured.sent.busy, measured.sent.mean * least_boost)
    full = np.flatnonzero(between & (phase >= SATURATED * np.repeat(fabric.gbps, 2)))
    held = np.flatnonzero(measured.paused >= HELD_BACK)
    return [
        f"{some_ports(topology, ports)} {what}"
        for ports, what in (
            (full, "ran full while jobs communicated"),
            (held, f"spent over {HELD_BACK:.0%} of the time paused"),
        )
        if len(ports)
    ]
