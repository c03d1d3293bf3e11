"""`link_down`, `switch_down` and `plane_down`: links that are down, reported as the largest thing that has failed."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from analytics.diagnosis.fabric import Sample
from analytics.diagnosis.finding import Detector, Finding, Moment, Query, measured, on_link, port_query
from analytics.diagnosis.wording import plural
from fabricmodel.incident import Evidence, Root, Victim
from fabricmodel.settings import Settings
from fabricmodel.topology import Ints, Mask

# However few of its links can be seen, at least this share of them all must be seen to be down.
_SEEN_DOWN = 0.1


class Limits(Settings):
    whole_above: float = Field(0.9, gt=0.5, le=1)
    """A switch or plane is down when at least this share of its links are."""


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    fabric, wiring = moment.fabric, moment.wiring
    # An unused port is down too; only one that is cabled, or that worked, has failed.
    left = fabric.down & (wiring.cabled | moment.memory.was_up)
    if not left.any():
        return
    # Of a dead switch's links, only those whose far end reports can be seen to be down.
    last, every = fabric.heard
    reporting = (fabric.now_ns - last < every)[wiring.device] & ~np.isnan(fabric.state("up"))
    known = left | (wiring.cabled & (reporting | reporting[wiring.peer]))
    names, plane = wiring.planes
    port_plane = plane[wiring.device]
    for one in _mostly_down(port_plane, left, known, limits.whole_above) if len(names) > 1 else ():
        ports = np.flatnonzero(left & (port_plane == one))
        yield _whole(moment, ports, Root(plane=names[one]), np.flatnonzero(plane == one))
        _clear(left, moment, ports)
    for device in _mostly_down(np.where(wiring.on_host, -1, wiring.device), fabric.down, known, limits.whole_above):
        ports = wiring.ports_of(device)
        if left[ports].sum() > 1:
            yield _whole(moment, ports[left[ports]], Root(device=wiring.devices[device]), np.array([device]))
            _clear(left, moment, ports)
    switch_end = (wiring.port_tier > wiring.peer_tier) | (
        (wiring.port_tier == wiring.peer_tier) & (np.arange(len(wiring)) < wiring.peer)
    )
    for port in np.flatnonzero(left & (switch_end | ~wiring.cabled)):
        yield _link(moment, int(port))


def _mostly_down(group: Ints, down: Mask, known: Mask, share: float) -> Ints:
    def count(ports: Mask) -> Ints:
        return np.bincount(group[ports & (group >= 0)], minlength=group.max() + 1)

    lost = count(down & known)
    return np.flatnonzero((lost > 1) & (lost >= share * count(known)) & (lost >= _SEEN_DOWN * count(group >= 0)))


def _clear(left: Mask, moment: Moment, ports: Ints) -> None:
    left[ports] = False
    left[moment.wiring.peer[ports[moment.wiring.cabled[ports]]]] = False


def _sample(moment: Moment, port: int) -> Sample:
    """State may be sent only when it changes, so it persists by the clock and not by its samples."""
    return Sample(moment.fabric.now_ns, min(moment.fabric.sample(port, "up").interval_ns, moment.fabric.interval_ns))


def _cut_off(moment: Moment, ports: Ints) -> tuple[Victim, ...]:
    """The hosts on these links that have no other link up."""
    wiring = moment.wiring
    hosts = np.unique(wiring.peer_device[ports[wiring.faces_host[ports]]])
    connected = wiring.any_on_device(wiring.cabled & ~moment.fabric.down)
    return tuple(Victim(device=wiring.devices[host]) for host in hosts[~connected[hosts]])


def _query(moment: Moment, ports: list[int]) -> Query:
    names = [moment.wiring.names[end] for port in ports[:10] for end in moment.wiring.ends(port)]
    return port_query("ports", "up, speed_gbps, link_transitions", names)


def _whole(moment: Moment, ports: Ints, root: Root, devices: Ints) -> Finding:
    wiring, victims = moment.wiring, _cut_off(moment, ports)
    every = np.flatnonzero(np.isin(wiring.device, devices))
    ends = frozenset(wiring.names[end] for port in every for end in wiring.ends(int(port)))
    links = len({frozenset(wiring.ends(int(port))) for port in ports})
    cut = f", which cuts off {plural(len(victims), 'host')}" if victims else ""
    return Finding(
        kind="plane_down" if root.plane else "switch_down",
        layer="fabric",
        severity="page",
        root=root,
        key=("plane", root.plane) if root.plane else ("device", str(root.device)),
        sample=_sample(moment, int(ports[0])),
        summary=f"{'Plane ' + root.plane if root.plane else root.device} is down with {plural(links, 'link')}{cut}.",
        action="Check what its switches share: power, control plane and the last change."
        if root.plane
        else f"Check the power and console of {root.device}. `fabricscope whatif` shows what else is at risk.",
        evidence=(Evidence(what="links down", value=links, unit="count", normal=0, device=root.device),),
        query=_query(moment, [int(port) for port in ports]),
        victims=victims,
        ports=ends,
        devices=frozenset(wiring.devices[device] for device in devices),
        weight=links + 2 * len(victims),
        samples_to_open=2,
    )


def _link(moment: Moment, port: int) -> Finding:
    fabric, wiring = moment.fabric, moment.wiring
    victims = _cut_off(moment, np.array([port]))
    ends = " to ".join(wiring.label(end) for end in wiring.ends(port))
    siblings = wiring.siblings(port) if wiring.cabled[port] and not wiring.faces_host[port] else np.empty(0, np.int64)
    up = int((~fabric.down[siblings]).sum())
    rest = f", which cuts off {victims[0].device}" if victims else f"; {up} of {len(siblings) + 1} like it are up"
    return Finding(
        kind="link_down",
        layer="fabric",
        severity="page" if victims else "warn",
        **on_link(wiring, port),
        sample=_sample(moment, port),
        summary=f"The link {ends} is down{rest if victims or len(siblings) else ''}.",
        action="Check its optics and cable. If this is planned work, add a silence.",
        evidence=measured(
            wiring, port, ("link up", 0, "count", 1), ("load", 0, "fraction", moment.memory.normal("utilization")[port])
        ),
        query=_query(moment, [port]),
        victims=victims,
        weight=1 + 2 * len(victims),
        samples_to_open=3,
    )


DETECTOR = Detector("outage", Limits, ("ports.up",), detect)
