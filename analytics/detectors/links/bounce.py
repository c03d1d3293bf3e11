"""`link_flap` of one bounce: a link went down and came back between two polls, and only its counter shows it.

Quicker polls would have caught it down, and the verdict must not depend on them.
"""

from collections.abc import Iterator

import numpy as np

from fabricscope.analytics.detectors.finding import Detector, Finding, Snapshot, measured, on_link, port_query
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Root
from fabricscope.model.settings import Settings
from fabricscope.model.text import plural
from fabricscope.model.topology import Ints
from fabricscope.model.units import format_duration

_MANY_LINKS = 3
# The two ends, and a port's state and its counter, may be polled this many intervals apart.
_SAME_OUTAGE = 3


class _Restarts(dict[str, int]):
    """When each device last had many links bounce together."""


def detect(snapshot: Snapshot, _: Settings) -> Iterator[Finding]:
    fabric, wiring, links, restarts = snapshot.fabric, snapshot.wiring, snapshot.fabric.links, snapshot.state(_Restarts)
    if not len(ports := links.just_changed):
        return
    unseen = fabric.now_ns - links.down_ns[ports] > _SAME_OUTAGE * fabric.samples(ports, "transitions")[:, 1]
    ports = ports[unseen & (fabric.signal("transitions")[ports] >= 2) & (links.changes[ports] < 2.5)]
    # Either end may be the first to tell, and the root must stay where it is.
    ports = np.unique(
        [max(wiring.ends(port), key=lambda end: (wiring.port_tier[end], -end)) for port in ports.tolist()]
    )
    if not len(ports):
        return
    ends = np.stack([wiring.device[ports], np.where(wiring.cabled[ports], wiring.peer_device[ports], -1)])
    for device, count in zip(*np.unique(ends[ends >= 0], return_counts=True), strict=True):
        if count >= _MANY_LINKS and (own := (ends == device).any(axis=0)).sum() >= _MANY_LINKS:
            restarts[wiring.devices[device]], ends[:, own] = fabric.now_ns, -1
            yield _finding(snapshot, ports[own], wiring.devices[device])
    for at in np.flatnonzero(ends[0] >= 0).tolist():
        lately = (restarts.get(wiring.devices[end], 0) for end in ends[:, at].tolist() if end >= 0)
        if fabric.now_ns - max(lately) > _SAME_OUTAGE * fabric.interval_ns:
            yield _finding(snapshot, ports[at : at + 1], None)


def _finding(snapshot: Snapshot, ports: Ints, device: str | None) -> Finding:
    fabric, wiring, port = snapshot.fabric, snapshot.wiring, int(ports[0])
    names = [wiring.names[end] for one in ports.tolist() for end in wiring.ends(one)]
    interval_ns = fabric.sample(port, "transitions").interval_ns
    what = f"{plural(len(ports), 'link')} of {device}" if device else f"The link {' to '.join(map(':'.join, names))}"
    place = {"root": Root(device=device), "key": ("bounce", device), "ports": frozenset(names)} if device else {}
    return Finding(
        kind="link_flap",
        layer="fabric",
        severity="warn",
        **on_link(wiring, port, **place),
        sample=Sample(fabric.now_ns, interval_ns),
        summary=f"{what} went down and came back between two polls, {format_duration(interval_ns)} apart.",
        action=f"Check whether {device} restarted."
        if device
        else "Unless somebody worked on it, read its optics' levels and errors. If it happens again, replace them.",
        evidence=measured(wiring, port, ("changes of state in one sample", 2, "count", 0)),
        query=port_query("port_rates", "transitions, errors, uncorrected", names[:20]),
        weight=len(ports),
        remedy="inspect",
        is_a_change=True,
        samples_to_open=1,
    )


DETECTOR = Detector("bounce", Settings, ("ports.link_transitions",), detect)
