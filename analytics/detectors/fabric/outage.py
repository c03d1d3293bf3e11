"""`link_down`, `switch_down` and `plane_down`: links that are down, reported as the largest thing that has failed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.fabric.spreading import time_to_wait
from fabricscope.analytics.detectors.finding import (
    LINKS_DOWN,
    Detector,
    FaultKind,
    Finding,
    Query,
    Snapshot,
    measured,
    on_link,
    port_query,
)
from fabricscope.analytics.state.ports.devices import without_jitter
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.analytics.state.ports.links import DOWN
from fabricscope.model.incident import Evidence, Root, Victim
from fabricscope.model.settings import Settings
from fabricscope.model.text import plural
from fabricscope.model.topology import Ints
from fabricscope.model.units import MINUTE

# However few of its links can be seen, at least this share of them all must be seen to be down.
_SEEN_DOWN = 0.1
_TOGETHER_POLLS, _NEXT_POLL = 2.5, 1.75


class Limits(Settings):
    whole_above: float = Field(0.9, gt=0.5, le=1)
    """A switch or plane is down when at least this share of its links are."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    """Until every device has had its say, a switch with two dead links looks dead itself."""
    return (one for one in _outages(snapshot, limits) if snapshot.last or snapshot.fabric.all_heard or not one.standing)


def _outages(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    wiring, down = snapshot.wiring, snapshot.fabric.down_ports
    if not len(down):
        return
    # An unused port is down too; only one that is cabled, or that worked, has failed.
    left = failed = down[wiring.cabled[down] | snapshot.fabric.links.was_up[down]]
    names, plane_of = wiring.layout.planes
    planes, counts = np.unique(_plane(snapshot, failed), return_counts=True)
    for plane, lost in zip(planes.tolist(), counts.tolist(), strict=True):
        if len(names) < 2 or plane < 0 or lost < _SEEN_DOWN * wiring.layout.plane_ports[plane]:
            continue
        if _mostly_down(snapshot, devices := np.flatnonzero(plane_of == plane), lost, limits):
            ports = left[_plane(snapshot, left) == plane]
            switch = wiring.devices[devices[0]] if len(devices) == 1 else None
            yield _whole(snapshot, ports, Root(plane=names[plane], device=switch), devices)
            left = _without(snapshot, left, ports)
    waits = time_to_wait(snapshot, left)
    devices, counts = np.unique(wiring.device[failed[~wiring.on_host[failed]]], return_counts=True)
    suspect = (counts > 1) & (counts >= _SEEN_DOWN * wiring.names.count_on(devices))
    suspect &= np.isin(devices, wiring.device[left])
    for device, lost in zip(devices[suspect].tolist(), counts[suspect].tolist(), strict=True):
        ports = left[wiring.device[left] == device]
        if len(ports) > 1 and _mostly_down(snapshot, np.array([device]), lost, limits):
            found = _whole(snapshot, ports, Root(device=wiring.devices[device]), np.array([device]))
            yield replace(found, grace_ns=waits.planes.get(device, 0))
            left = _without(snapshot, left, ports)
    tier, peer_tier = wiring.port_tier[left], wiring.peer_tier[left]
    switch_end = (tier > peer_tier) | ((tier == peer_tier) & (left < wiring.peer[left]))
    ports = left[switch_end | ~wiring.cabled[left]]
    told_ns, every_ns = snapshot.fabric.samples(ports, "up").T
    states, flaps = _states(snapshot, ports, every_ns), set(_may_be_flaps(snapshot, ports, told_ns).tolist())
    for port, *more in _together(snapshot, ports):
        links = [snapshot.finding(_link, one, *states[one]) for one in (port, *more)]
        found = _host(snapshot, [port, *more], links) if more else links[0]
        wait = max(waits.of(wiring.device.item(end)) for end in wiring.ends(port))
        severity = "info" if not found.victims and port in flaps else found.severity
        sample = Sample(snapshot.fabric.now_ns, found.sample.interval_ns)
        yield replace(found, sample=sample, grace_ns=wait, severity=severity)


def _states(snapshot: Snapshot, ports: Ints, every_ns: Ints) -> dict[int, tuple[int, int]]:
    """Of each: how often its state is polled, and a number that follows what is down on its two devices."""
    wiring, down = snapshot.wiring, snapshot.fabric.down_ports
    devices, nth = np.unique(wiring.device[down], return_inverse=True)
    ends = devices.searchsorted(wiring.device[np.stack([ports, wiring.far_ends(ports)])])
    beside = np.bincount(nth, down + len(wiring))[ends].sum(axis=0)
    states = zip(_intervals(snapshot, every_ns), beside.astype(np.int64).tolist(), strict=True)
    return dict(zip(ports.tolist(), states, strict=True))


def _may_be_flaps(snapshot: Snapshot, ports: Ints, told_ns: Ints) -> Ints:
    """State is a spot reading. However long the poll, one of them cannot tell an outage from a flap."""
    fabric, changed = snapshot.fabric, snapshot.fabric.links.changed_ns
    if snapshot.last or fabric.interval_ns <= snapshot.beat_ns:
        return ports[:0]
    changed_ns = np.maximum(changed[ports], changed[snapshot.wiring.far_ends(ports)])
    recent = fabric.now_ns - changed_ns < _NEXT_POLL * fabric.interval_ns
    return ports[recent & (told_ns - changed_ns <= fabric.interval_ns // 2)]


def _together(snapshot: Snapshot, ports: Ints) -> Iterator[list[int]]:
    """Links of one host or server that failed at the same time are one fault. Any other stands alone."""
    wiring, changed_ns = snapshot.wiring, snapshot.fabric.links.changed_ns
    hosts, cabled = -1 - ports, wiring.faces_host[ports]
    hosts[cabled] = wiring.layout.servers[wiring.peer_device[ports[cabled]]]
    order = np.lexsort((changed_ns[ports], hosts))
    apart = (np.diff(hosts[order]) != 0) | (
        np.diff(changed_ns[ports[order]]) > _TOGETHER_POLLS * snapshot.fabric.interval_ns
    )
    for group in np.split(ports[order], np.flatnonzero(apart) + 1) if len(ports) else ():
        yield sorted(group.tolist())


def _plane(snapshot: Snapshot, ports: Ints) -> Ints:
    plane_of, devices = snapshot.wiring.layout.planes[1], snapshot.wiring.device[ports]
    planes, placed = np.full(len(ports), -1), devices < len(plane_of)
    planes[placed] = plane_of[devices[placed]]
    return planes


def _mostly_down(snapshot: Snapshot, devices: Ints, lost: int, limits: Limits) -> bool:
    """Of a dead switch's links, only those whose far end reports can be seen to be down."""
    fabric, wiring = snapshot.fabric, snapshot.wiring
    if lost <= 1 or lost < _SEEN_DOWN * wiring.names.count_on(devices).sum():
        return False
    # At first, the interval may only be that between two collectors.
    (last, every), usual_ns = fabric.heard, fabric.interval_ns if fabric.all_heard else MINUTE
    live = (last >= 0) & (fabric.now_ns - last < np.where(every > 0, every, usual_ns))
    ports = wiring.ports_on(devices)
    down = wiring.with_peers(ports[fabric.down[ports]])
    failed_ns = fabric.links.changed_ns[down].max(initial=0)
    live |= last > failed_ns + fabric.interval_ns // 2
    # A switch that has told of the last of them itself outlived them all.
    newest = wiring.with_peers(down[fabric.links.changed_ns[down] == failed_ns])
    live[np.intersect1d(devices, wiring.device[newest[fabric.links.said[newest] == DOWN]])] = True
    # A device that has told of one link would have told of another, even if it sends only changes.
    ends = wiring.with_peers(ports)
    live &= wiring.devices_with(ends[fabric.has_told(ends)])
    ports = ports[wiring.cabled[ports] & ~fabric.down[ports]]
    near, far = live[wiring.device[ports]], live[wiring.peer_device[ports]]
    return bool(lost >= limits.whole_above * (lost + (near | far).sum()))


def _without(snapshot: Snapshot, left: Ints, ports: Ints) -> Ints:
    return left[~np.isin(left, snapshot.wiring.with_peers(ports))]


def _intervals(snapshot: Snapshot, every_ns: Ints) -> list[int]:
    """State may be sent only when it changes, so it persists by the clock and not by its samples."""
    return [min(without_jitter(ns), snapshot.fabric.interval_ns) for ns in every_ns.tolist()]


def _cut_off(snapshot: Snapshot, ports: Ints) -> tuple[Victim, ...]:
    """The hosts on these links that have no other link up."""
    wiring = snapshot.wiring
    ends = ports[wiring.faces_host[ports]] ^ 1
    if not len(ends):
        return ()
    connected = wiring.over_device(np.logical_or, ends, lambda own: wiring.cabled[own] & ~snapshot.fabric.down[own])
    return tuple(Victim(device=wiring.devices[host]) for host in np.unique(wiring.device[ends[~connected]]))


def _never_worked(snapshot: Snapshot, ports: Ints) -> bool:
    return not snapshot.fabric.links.was_up[snapshot.wiring.with_peers(ports)].any()


def _query(snapshot: Snapshot, ports: list[int]) -> Query:
    names = [snapshot.wiring.names[end] for port in ports for end in snapshot.wiring.ends(port)]
    return port_query("ports", "up, speed_gbps, link_transitions", names)


def _whole(snapshot: Snapshot, ports: Ints, root: Root, devices: Ints) -> Finding:
    wiring, victims = snapshot.wiring, _cut_off(snapshot, ports)
    ends = wiring.links_of(tuple(devices.tolist()))
    links = len(ports) - int(np.isin(ports[wiring.cabled[ports]] ^ 1, ports).sum()) // 2
    cut = f", which cuts off {plural(len(victims), 'host')}" if victims else ""
    return Finding(
        kind="plane_down" if root.plane else "switch_down",
        layer="fabric",
        severity="page",
        root=root,
        key=("plane", root.plane) if root.plane else ("device", str(root.device)),
        sample=Sample(snapshot.fabric.now_ns, *_intervals(snapshot, snapshot.fabric.samples(ports[:1], "up")[:, 1])),
        summary=f"{'Plane ' + root.plane if root.plane else root.device} is down with {plural(links, 'link')}{cut}.",
        action="Check what its switches share: power, control plane and the last change."
        if root.plane
        else f"Check the power and console of {root.device}. `fabricscope whatif` shows what else is at risk.",
        evidence=(Evidence(what=LINKS_DOWN, value=links, unit="count", normal=0, device=root.device),),
        query=_query(snapshot, ports[:10].tolist()),
        victims=victims,
        ports=ends,
        devices=frozenset(wiring.devices[device] for device in devices),
        weight=links + 2 * len(victims),
        samples_to_open=2,
        standing=_never_worked(snapshot, ports),
    )


def _link(snapshot: Snapshot, port: int, interval_ns: int, _beside: int) -> Finding:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    victims = _cut_off(snapshot, np.array([port]))
    ends = " to ".join(wiring.label(end) for end in wiring.ends(port))
    siblings = wiring.siblings(port) if wiring.cabled[port] and not wiring.faces_host[port] else np.empty(0, np.int64)
    up = int((~fabric.down[siblings]).sum())
    rest = f", which cuts off {victims[0].device}" if victims else f"; {up} of {len(siblings) + 1} like it are up"
    return Finding(
        kind="link_down",
        layer="fabric",
        severity="page" if victims else "warn",
        **on_link(wiring, port),
        sample=Sample(fabric.now_ns, interval_ns),
        summary=f"The link {ends} is down{rest if victims or len(siblings) else ''}.",
        action="Check its optics and cable. If this is planned work, add a silence.",
        evidence=measured(
            wiring,
            port,
            ("link up", 0, "count", 1),
            ("load", 0, "fraction", snapshot.fabric.normal("utilization")[port]),
        ),
        query=_query(snapshot, [port]),
        victims=victims,
        weight=1 + 2 * len(victims),
        samples_to_open=3,
        standing=_never_worked(snapshot, np.array([port])),
        members=frozenset([":".join(min(wiring.names[end] for end in wiring.ends(port)))]),
    )


def _host(snapshot: Snapshot, ports: list[int], links: list[Finding]) -> Finding:
    wiring = snapshot.wiring
    nics, first = sorted(set(wiring.peer_device[ports].tolist())), links[0]
    host = wiring.topology.devices["node"][nics[0]] if nics[1:] else wiring.devices[nics[0]]
    victims = tuple(dict.fromkeys(victim for link in links for victim in link.victims))
    cut_off = len(victims) >= len(wiring.layout.nodes.get(host, nics))
    return replace(
        first,
        layer="host",
        root=Root(device=host),
        summary=f"{len(links)} links of {host} are down{', which cuts it off' if cut_off else ''}.",
        action=f"Check that {host} has power and has booted, then its NICs. If this is planned work, add a silence.",
        evidence=(Evidence(what=LINKS_DOWN, value=len(links), unit="count", normal=0, device=host),),
        query=_query(snapshot, ports[:10]),
        ports=frozenset().union(*(link.ports for link in links)),
        severity="page" if victims else "warn",
        victims=victims,
        devices=frozenset([host] if cut_off and nics[1:] else []),
        weight=first.weight + len(links) - 1,
        standing=all(link.standing for link in links),
        members=frozenset().union(*(link.members for link in links)),
    )


_KINDS = (
    FaultKind("plane_down", 10, ("fabric", "outage")),
    FaultKind("switch_down", 20, ("fabric", "outage")),
    FaultKind("link_down", 40, ("fabric", "outage", "cable"), remedy="repair_link"),
)
DETECTOR = Detector("outage", Limits, ("ports.up",), detect, _KINDS)
