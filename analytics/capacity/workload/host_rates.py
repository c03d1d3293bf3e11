"""What each host sends and receives, on average and while its job communicates."""

from dataclasses import dataclass, fields, replace

import numpy as np

from fabricscope.analytics.capacity.fabric import FabricState, some_ports
from fabricscope.analytics.capacity.routing.trunks import mix, numbered
from fabricscope.analytics.capacity.workload.telemetry import Measured
from fabricscope.analytics.capacity.workload.transfer_shares import Counted, transfer_shares
from fabricscope.model.errors import InputError
from fabricscope.model.islands import components
from fabricscope.model.text import listed
from fabricscope.model.topology import Floats, Ints, Mask

IDLE = 1e-3
_BRIEFEST = 1e-9


@dataclass(frozen=True, eq=False)
class HostRates:
    """Of some hosts. Rates are in Gb/s."""

    device: Ints
    job: Ints
    team: Ints
    """Shared by the hosts of one job that cables join. Only they can have sent to each other."""
    line_rate: Floats
    sent: Floats
    received: Floats
    counted: Mask
    """Two rows: whether `sent` and `received` were measured, and not filled in."""
    phase: Floats
    """Sent while the job communicates. Where nothing says how long that takes, it is the line rate."""
    least: Floats
    """The least that `phase` can be."""
    busy: Mask
    timed: Mask
    """Its job has transfers in the time that its counters cover."""

    def only(self, chosen: Mask) -> "HostRates":
        some = HostRates(*(getattr(self, one.name)[..., chosen] for one in fields(self)))
        return replace(some, team=numbered(some.team)[0])


def host_rates(fabric: FabricState, measured: Measured) -> tuple[HostRates, list[str], list[str]]:
    """Of every host that has a live link. With the reasons why the rates are in doubt, and notes."""
    topology = fabric.topology
    ports = np.flatnonzero(np.repeat(fabric.routable, 2) & topology.is_host[topology.port_device])
    device, owner = np.unique(topology.port_device[ports], return_inverse=True)

    def total(values: Floats) -> Floats:
        return np.bincount(owner, values, len(device)).astype(np.float64)

    line_rate, job = total(fabric.gbps[ports // 2]), measured.running.host_job[device]
    mean, busy = (
        np.stack([total(rate[ports]), total(rate[ports ^ 1])]) for rate in (measured.sent.mean, measured.sent.busy)
    )
    counted = ~np.isnan(mean)
    blind = ~(counted[0] | counted[1])
    if blind.all():
        raise InputError(
            "no link to a host has a byte rate in that time: choose a longer time, or give --demand or --load"
        )
    # Collectives send about as much as they receive, which stands in for a direction that nobody counts.
    (sent, received), (burst, _) = (np.where(counted, rate, rate[::-1]) for rate in (mean, busy))
    for rate in (sent, received, burst):
        rate[blind] = _typical(rate, job, blind)
    sampled = Counted(*_covered(measured, ports, owner), sent, sent / np.maximum(burst, 1e-30))
    at_least, at_most = transfer_shares(measured.timings, measured.running.jobs, job, sampled)
    timed = measured.running.among(job, measured.timings.shares)
    least, phase = (
        np.maximum(np.minimum(np.maximum(sent / np.maximum(share, _BRIEFEST), burst), line_rate), sent)
        for share in (at_most, at_least)
    )
    phase = np.where(at_least > 0, phase, np.maximum(line_rate, sent))
    island = components(topology.n_devices, topology.port_device[::2], topology.port_device[1::2])
    team, _ = numbered(mix(job, island[device]))
    active = np.maximum(sent, received) > IDLE * line_rate * np.where(at_least > 0, at_least, 1)
    hosts = HostRates(device, job, team, line_rate, sent, received, counted, phase, least, active, at_least > 0)
    return hosts, *_caveats(
        fabric, measured, ports[blind[owner]], job[active], job[active & timed & (at_least < at_most)]
    )


def _covered(measured: Measured, ports: Ints, owner: Ints) -> tuple[Floats, Floats]:
    """The time that each host's samples cover."""
    own = np.where(np.isnan(measured.sent.mean[ports]), ports ^ 1, ports)
    since_ns, until_ns = np.full((2, owner.max() + 1), np.nan)
    np.fmin.at(since_ns, owner, measured.sent.since_ns[own])
    np.fmax.at(until_ns, owner, measured.sent.until_ns[own])
    return since_ns, until_ns


def _typical(values: Floats, job: Ints, blind: Mask) -> Floats:
    """For each blind host: the mean of the others in its job, else of all others."""
    known = np.bincount(job + 1, ~blind)
    means = np.bincount(job + 1, np.where(blind, 0.0, values)) / np.maximum(known, 1)
    return np.where(known > 0, means, values[~blind].mean())[job[blind] + 1]


def _caveats(
    fabric: FabricState, measured: Measured, blind_ports: Ints, job: Ints, partly_timed: Ints
) -> tuple[list[str], list[str]]:
    notes, doubts = [], []
    if len(blind_ports):
        notes.append(
            f"No byte rate for {some_ports(fabric.topology, blind_ports)}: "
            "such a host is taken to be as busy as the others of its job."
        )
    if unplaced := int((job < 0).sum()):
        notes.append(f"Busy hosts that are in no job's placement ({unplaced:,}) are taken as one job.")
    jobs = measured.running.jobs
    untimed = [jobs[at] for at in np.unique(job[job >= 0]) if jobs[at] not in measured.timings.shares]
    if untimed or unplaced:
        whose = listed(untimed, 4) if untimed else "hosts outside any known job"
        doubts.append(f"there are no collective timings for {whose}")
        notes.append(
            f"There are no collective timings for {whose}, and averages hide the communication phase. So those hosts "
            "are taken to send at line rate while they communicate, and the figures are an upper bound."
        )
    if len(partly_timed):
        whose = listed(jobs[at] for at in np.unique(partly_timed))
        doubts.append(f"the timings of {whose} cover only a part of the time")
        notes.append(
            f"The timings of {whose} cover only a part of the time. All the traffic is laid to the transfers that they "
            "show, so the figures are an upper bound. A longer time may settle it."
        )
    return doubts, notes
