"""A demand matrix from port counters and placement.

Counters say how much each host sent and each link carried, but not between whom. So start from the guess that the
hosts of a job all talk to each other, and correct it until routing it reproduces the counters. Averages add up across
jobs, so the fit is made on them; each job is then raised to its rate while it communicates.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from analytics.capacity.balancing import as_matrix
from analytics.capacity.demand import Demand, Job
from analytics.capacity.fabric import Fabric, some_ports
from analytics.capacity.folded import Folded
from analytics.capacity.paths import Routing
from analytics.capacity.telemetry import Measured
from analytics.capacity.traffic import Traffic
from analytics.capacity.trunks import mix, numbered
from fabricmodel.errors import InputError
from fabricmodel.topology import Floats, Ints, Mask

SATURATED = 0.95
HELD_BACK = 0.05
_BAND = 0.05
_IDLE = 1e-3
_MOST_ROUNDS = 400
_UNEXPLAINED = 0.1


def estimate(fabric: Fabric, measured: Measured, routing: Routing) -> tuple[Demand, list[str]]:
    """The demand of the communication phase, as if all jobs were in it at once, and what to know about it."""
    then = replace(fabric, up=~measured.always_down & (fabric.gbps > 0))
    hosts = _Hosts(then, measured)
    traffic = Traffic(hosts.folded, hosts.guess(), routing.plain)
    gbps, unexplained = _fit(traffic, hosts, measured)

    flows, size = traffic.flows, traffic.flows.cell_size
    src, dst = traffic.cell_cluster[flows.src], traffic.cell_cluster[flows.dst]
    rates = gbps * hosts.boost[src] / (size[flows.src] * (size[flows.dst] - (src == dst)))
    matrix = sparse.csr_array((rates, (src, dst)), shape=traffic.demand.rates.shape)
    jobs = tuple(Job(name, measured.shares.get(name)) for name in measured.jobs)

    notes = hosts.notes + _hidden_demand(then, measured, hosts)
    if unexplained is None and traffic.folded.n_inner_arcs:
        notes.append("No link between switches has a byte rate, so the hosts of a job are taken to talk all to all.")
    elif unexplained and unexplained > _UNEXPLAINED:
        notes.append(
            f"The estimate misses {unexplained:.0%} of the traffic measured between switches: "
            "check the placement, the cabling and --routing."
        )
    return Demand(hosts.cluster, matrix, jobs=jobs, job=hosts.job), notes


class _Hosts:
    """The busy hosts, in clusters of one job on the same switches with nearly the same rates."""

    def __init__(self, fabric: Fabric, measured: Measured) -> None:
        topology = fabric.topology
        self.folded = Folded.of(fabric)
        self.notes: list[str] = []
        ports = np.flatnonzero(np.repeat(fabric.routable, 2) & topology.is_host[topology.port_device])
        ids, owner = np.unique(topology.port_device[ports], return_inverse=True)

        def total(values: Floats) -> Floats:
            return np.bincount(owner, values, len(ids)).astype(np.float64)

        line_rate = total(fabric.gbps[ports // 2])
        sent, received = total(measured.mean_gbps[ports]), total(measured.mean_gbps[ports ^ 1])
        busy = np.where(np.isnan(sent), total(measured.busy_gbps[ports ^ 1]), total(measured.busy_gbps[ports]))
        job = measured.host_job[ids]
        blind = np.isnan(sent) & np.isnan(received)
        if blind.all():
            raise InputError(
                "no link to a host has a byte rate in that time: choose a longer time, or give --demand or --load"
            )
        # Collectives send about as much as they receive, which stands in for a direction that nobody counts.
        out, back = np.where(np.isnan(sent), received, sent), np.where(np.isnan(received), sent, received)
        for values in (out, back, busy):
            values[blind] = _typical(values, job, blind)
        share = np.array([*(measured.shares.get(name, 1.0) for name in measured.jobs), 1.0])[job]
        phase = np.maximum(np.minimum(np.maximum(out / share, busy), line_rate), out)

        active = np.maximum(out, back) > _IDLE * line_rate
        bands = (np.round(np.log(np.maximum(rate / line_rate, _IDLE)) / _BAND) for rate in (out, back))
        keys = mix(
            self.folded.place[ids], job, np.isnan(sent), np.isnan(received), *(b.astype(np.int64) for b in bands)
        )
        number, first = numbered(keys[active])
        self.cluster = np.full(topology.n_devices, -1)
        self.cluster[ids[active]] = number
        self.size, self.job = np.bincount(number), job[active][first]
        self.sent, self.received, self.out, self.back, phase = (
            np.bincount(number, values[active]) / self.size for values in (sent, received, out, back, phase)
        )
        self.boost = np.divide(phase, self.out, out=np.ones(len(phase)), where=self.out > 0)
        self._explain(fabric, measured, ports[blind[owner]], int((job[active] < 0).sum()))

    def guess(self) -> Demand:
        """Each host sends to the others of its job in proportion to what they receive."""
        member = (self.job + 1, np.arange(len(self.job)))
        shape = (self.job.max(initial=0) + 2, len(self.job))
        job_total = np.bincount(self.job + 1, self.size * self.back)[self.job + 1]
        senders = sparse.csr_array((self.out / np.maximum(job_total, 1e-30), member), shape=shape)
        return Demand(self.cluster, (senders.T @ sparse.csr_array((self.back, member), shape=shape)).tocsr())

    def _explain(self, fabric: Fabric, measured: Measured, blind_ports: Ints, unplaced: int) -> None:
        if len(blind_ports):
            self.notes.append(
                f"No byte rate for {some_ports(fabric.topology, blind_ports)}: "
                "such a host is taken to be as busy as the others of its job."
            )
        if unplaced:
            self.notes.append(f"{unplaced:,} busy hosts are in no job's placement, and are taken as one job.")
        untimed = [name for at, name in enumerate(measured.jobs) if name not in measured.shares and at in self.job]
        if untimed or unplaced:
            whose = f" for {', '.join(untimed[:4])}" + ", ..." * (len(untimed) > 4) if untimed else " for them"
            self.notes.append(
                f"There are no collective timings{whose}, so the communication phase is read from the busy samples. "
                "If a sample is longer than the phase, the true demand is higher."
            )


def _typical(values: Floats, job: Ints, blind: Mask) -> Floats:
    """For each blind host: the mean of the others in its job, else of all others."""
    known = np.bincount(job + 1, ~blind)
    means = np.bincount(job + 1, np.where(blind, 0.0, values)) / np.maximum(known, 1)
    return np.where(known > 0, means, values[~blind].mean())[job[blind] + 1]


def _fit(traffic: Traffic, hosts: _Hosts, measured: Measured) -> tuple[Floats, float | None]:
    """Gb/s of each flow, by expectation-maximisation, and the share of measured fabric traffic that it leaves out."""
    folded, flows, pair = traffic.folded, traffic.flows, traffic.flow_pair
    carried = _carried(traffic, measured)
    known = np.flatnonzero(~np.isnan(carried))
    if not len(flows.gbps):
        return flows.gbps, (float(carried[known].sum() > 1.0) if len(known) else None)
    on_links = sparse.vstack([as_matrix(rows, len(folded.graph.head))[:, known] for _, rows in traffic.routes()], "csr")
    src, dst = traffic.cell_cluster[flows.src], traffic.cell_cluster[flows.dst]
    wanted = (carried[known], hosts.out * hosts.size, hosts.back * hosts.size)
    # A host's rate that was only guessed guides the fit where nothing else does, and yields to any measurement.
    trust = (np.ones(len(known)), *(np.where(np.isnan(rate), 0.1, 1.0) for rate in (hosts.sent, hosts.received)))

    def forward(gbps: Floats) -> tuple[Floats, ...]:
        ends = (np.bincount(end, gbps, len(hosts.size)).astype(np.float64) for end in (src, dst))
        return (np.bincount(pair, gbps) @ on_links, *ends)

    def backward(links: Floats, senders: Floats, receivers: Floats) -> Floats:
        return (on_links @ links)[pair] + senders[src] + receivers[dst]

    gbps, weight, model = flows.gbps.copy(), backward(*trust), forward(flows.gbps)
    for _ in range(_MOST_ROUNDS):
        ratios = (t * w / np.maximum(m, 1e-30) for t, w, m in zip(trust, wanted, model, strict=True))
        gbps *= backward(*ratios) / weight
        before, model = model, forward(gbps)
        if all(np.allclose(now, then, rtol=2e-5, atol=1e-3) for now, then in zip(model, before, strict=True)):
            break
    total = max(wanted[0].sum(), 0.01 * gbps.sum(), 1e-30)
    return gbps, float(np.abs(model[0] - wanted[0]).sum() / total) if len(known) else None


def _carried(traffic: Traffic, measured: Measured) -> Floats:
    """Mean Gb/s on each arc between switches. Its links are interchangeable, so those that report speak for all."""
    folded, n_arcs = traffic.folded, traffic.folded.n_inner_arcs
    arc = traffic.by_port(np.where(traffic.slot_cell < 0, traffic.slot_arc, -1).astype(np.float64), -1).astype(np.int64)
    heard = (arc >= 0) & ~np.isnan(measured.mean_gbps)
    count = np.bincount(arc[heard], minlength=n_arcs)
    total = np.bincount(arc[heard], measured.mean_gbps[heard], n_arcs)
    links = np.repeat(folded.graph.links * folded.width, 2)[:n_arcs]
    return np.where(count > 0, total * links / np.maximum(count, 1), np.nan)


def _hidden_demand(fabric: Fabric, measured: Measured, hosts: _Hosts) -> list[str]:
    """Counters show what a link carried, not what was offered to it."""
    topology = fabric.topology
    between = ~topology.is_host[topology.port_device] & ~topology.is_host[topology.peer_device]
    # The least boost of any job, so that a link is not called full on the strength of traffic that it may not carry.
    phase = np.fmax(measured.busy_gbps, measured.mean_gbps * (hosts.boost.min() if len(hosts.boost) else 1.0))
    full = np.flatnonzero(between & (phase >= SATURATED * np.repeat(fabric.gbps, 2)))
    held = np.flatnonzero(measured.paused >= HELD_BACK)
    return [
        f"Demand is hidden, so these figures are a lower bound: {some_ports(topology, ports)} {what}."
        for ports, what in (
            (full, "ran full while jobs communicated"),
            (held, f"spent over {HELD_BACK:.0%} of the time paused"),
        )
        if len(ports)
    ]
