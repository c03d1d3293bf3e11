"""What to do about a fault, as fields that a program can act on."""

from fabricscope.analytics.detectors.finding import Finding, Snapshot
from fabricscope.analytics.detectors.registry import OF_CABLES, kind_of
from fabricscope.analytics.incidents.track import Track
from fabricscope.analytics.state.topology.wiring import Wiring
from fabricscope.model.incident import Port, Remedy, RemedyAction
from fabricscope.model.topology import without_domain

_ON_A_HOST = ("host", "compute", "application")


def remedy_of(track: Track, snapshot: Snapshot) -> Remedy:
    """After its `drain_advice` has been worked out."""
    finding, wiring, advice = track.strongest[track.kind], snapshot.wiring, track.drain_advice
    root, action = finding.root, _action(finding)
    ends = [(root.device, root.port)] if root.device and root.port else []
    port = wiring.names.id(*ends[0]) if ends else None
    hosts = [root.device] if root.device and finding.layer in _ON_A_HOST else []
    if port is not None:
        ends = [wiring.names[end] for end in wiring.ends(port)]
        # The host at the far end of a sick cable shares the fault. At the far end of anything else it is a victim.
        sick = wiring.ends(port) if finding.kind in OF_CABLES else [port]
        hosts = hosts or [wiring.names[end][0] for end in sick if wiring.on_host[end]]
    nodes = tuple(dict.fromkeys(_node(wiring, host) for host in hosts))
    safe, jobs = advice.safe if advice and action == "drain_link" else None, list[str]()
    if action == "drain_node":
        jobs, all_placed = _jobs_on(snapshot, nodes[0])
        # Traffic on its link that no known job accounts for is an unknown job's.
        safe = False if jobs else True if all_placed and not (ends and track.in_use is not False) else None
    return Remedy(
        action=action,
        nodes=nodes,
        ports=tuple(Port(device=device, port=name) for device, name in ends),
        safe=safe,
        jobs=tuple(jobs),
        direct=finding.proof == "direct",
    )


def _action(finding: Finding) -> RemedyAction:
    """No part is ordered out of service unless the evidence has led to it."""
    action = finding.remedy or kind_of(finding.kind).remedy
    if action == "drain_node" and finding.root.device and finding.layer in _ON_A_HOST:
        return action
    if action in ("drain_node", "drain_link"):
        # A sick cable is at the port that shows it, whether or not a topology has its far end.
        return "drain_link" if finding.drain or (finding.kind in OF_CABLES and finding.root.port) else "inspect"
    return "inspect" if action == "repair_link" and not finding.root.port else action


def _node(wiring: Wiring, device: str) -> str:
    """The server that a NIC is in."""
    known = wiring.device_ids.get(device, wiring.topology.n_devices)
    return (wiring.topology.devices["node"][known] if known < wiring.topology.n_devices else None) or device


def _jobs_on(snapshot: Snapshot, node: str) -> tuple[list[str], bool]:
    """The running jobs that have a rank there, and whether the hosts of every job are known."""
    wiring, known, now_ns = snapshot.wiring, snapshot.jobs, snapshot.fabric.now_ns
    names = {without_domain(name) for name in (node, *(wiring.devices[nic] for nic in wiring.nics_of({node}).tolist()))}
    running = [job for job in (known.untimed | known.by_name).values() if job.ended_ns is None or job.ended_ns > now_ns]
    there = [job.name for job in running if job.is_on(names)]
    return sorted(there), not known.placement.is_empty() and all(job.hosts for job in running)
