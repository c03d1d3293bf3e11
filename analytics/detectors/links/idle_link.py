"""`idle_link`: a link that is up, and has stopped carrying traffic while the uplinks beside it go on.

Real fabrics have links that never carried any, drained switches, and links that a job leaves behind. None is a fault.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fabricscope.analytics.detectors.finding import (
    Detector,
    FaultKind,
    Finding,
    Snapshot,
    measured,
    on_link,
    port_query,
)
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.topology.wiring import PortName
from fabricscope.ingest.wire.digest_tables import ALONE
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.topology import LEAF, Ints
from fabricscope.model.units import SECOND, format_duration

_LEAST_SAMPLES, _HELD, _DRAINED = 3, 0.5, 0.01


class Limits(Settings):
    after: Duration = 30 * SECOND
    """How long a link has to be idle, and for three samples at least."""


@dataclass
class _Spell:
    since_ns: int
    sampled_ns: int = 0
    alone: int = 0
    """Samples at its start in which the link was plainly the odd one out."""
    is_fault: bool | None = None


class _Spells(dict[PortName, _Spell]):
    pass


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    fabric, wiring, spells = snapshot.fabric, snapshot.wiring, snapshot.state(_Spells)
    ports = fabric.where(lambda of: of.trend("stranded", "tx_gbps") > 0)
    ports = ports[~fabric.down[ports] & ~(np.fmax(fabric.paused[ports], fabric.pausing[ports]) > _HELD)]
    for port in ports.tolist():
        sample, idle_ns = fabric.sample(port, "tx_gbps"), int(fabric.trend("idle_s", "tx_gbps")[port] * SECOND)
        since_ns, spell = sample.at_ns - idle_ns, spells.get(wiring.names[port])
        if spell is None or since_ns - spell.since_ns > max(limits.after, idle_ns // 10):
            spell = spells[wiring.names[port]] = _Spell(since_ns)
        wait_ns = max(limits.after, _LEAST_SAMPLES * sample.interval_ns - sample.interval_ns // 2)
        if sample.at_ns > spell.sampled_ns and idle_ns <= wait_ns + sample.interval_ns:
            spell.alone += fabric.trend("stranded", "tx_gbps")[port] == ALONE
        spell.sampled_ns = sample.at_ns
        if spell.is_fault is None and idle_ns >= wait_ns:
            by_design = _is_drained(snapshot, port, ports) or _follows_a_job(snapshot, port, since_ns - wait_ns)
            spell.is_fault = spell.alone > 1 and not by_design
        # How the spell began can no longer be seen after a restart.
        if spell.is_fault or snapshot.restored(on_link(wiring, port)["key"], "idle_link"):
            spell.is_fault = True
            yield _finding(snapshot, port, spell, limits)


def _is_drained(snapshot: Snapshot, port: int, stranded: Ints) -> bool:
    """Whether routing has been moved off the whole switch at the far end."""
    fabric, wiring, far = snapshot.fabric, snapshot.wiring, snapshot.wiring.peer_device[port]
    sides = fabric.devices.load("tx_gbps", np.array([far, far]), np.array([True, False]), normal=False)
    if np.isnan(sides).all():
        return len(set(wiring.device[stranded[wiring.peer_device[stranded] == far]].tolist())) > 1
    return bool(np.nanmax(sides) < _DRAINED * fabric.trend("carried_gbps", "tx_gbps")[port])


def _follows_a_job(snapshot: Snapshot, port: int, since_ns: int) -> bool:
    """Whether a job beneath the link has begun, ended or stalled since then, and so moved its flows."""
    wiring, now_ns = snapshot.wiring, snapshot.fabric.now_ns

    def has_changed(job: Job) -> bool:
        began_ns = job.steps.baseline.since_ns if job.steps.baseline else job.last_ns
        stopped = (job.last_ns >= since_ns and not job.ran_at(now_ns)) or (job.stalled(now_ns) and job.waiting)
        return stopped or began_ns >= since_ns

    placed = snapshot.jobs.placement
    moved = placed.filter(
        placed["start_ns"].is_between(since_ns, now_ns) | placed["end_ns"].is_between(since_ns, now_ns)
    )
    jobs = [job for job in snapshot.jobs.by_name.values() if has_changed(job)]
    if not (jobs or moved.height):
        return False
    nics = wiring.nics_of({*moved["host"].drop_nulls(), *(host for job in jobs for host in job.hosts.values())})
    near = np.r_[nics, wiring.peer_device[wiring.ports_on(nics)]]
    return not len(nics) or wiring.port_tier[port] > LEAF or wiring.device[port] in near


def _finding(snapshot: Snapshot, port: int, spell: _Spell, limits: Limits) -> Finding:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    ends, carried = [wiring.names[end] for end in wiring.ends(port)], fabric.trend("carried_gbps", "tx_gbps")[port]
    if wiring.on_host[port]:
        action = f"Check that the jobs on {ends[0][0]} still use this NIC, and that it has its address and GID."
    else:
        action = "Unless it was drained on purpose, check its BGP and BFD sessions and its place in the ECMP group."
    return Finding(
        kind="idle_link",
        layer="host" if wiring.on_host[port] else "fabric",
        severity="warn",
        **on_link(wiring, port),
        sample=fabric.sample(port, "tx_gbps"),
        summary=f"The link {' to '.join(map(':'.join, ends))} is up, and has carried nothing for "
        f"{format_duration(spell.sampled_ns - spell.since_ns)} while the links beside it do.",
        action=action,
        evidence=measured(wiring, port, ("throughput", fabric.signal("tx_gbps")[port], "Gb/s", carried)),
        query=port_query(
            "port_rates", "rx_gbps, tx_gbps", [wiring.names[one] for one in _with_siblings(snapshot, port)]
        ),
        samples_to_open=1,
        onset_ns=spell.since_ns,
        least_clear_ns=limits.after,
    )


def _with_siblings(snapshot: Snapshot, port: int) -> list[int]:
    return [port, *snapshot.wiring.siblings(port)[:15].tolist()]


_KINDS = (FaultKind("idle_link", 95, ("fabric", "cable")),)
DETECTOR = Detector("idle_link", Limits, ("ports.tx_bytes",), detect, _KINDS)
