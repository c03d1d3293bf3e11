"""`slow_link`, where a port itself reports less speed than the topology gives its link."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.finding import (
    Detector,
    FaultKind,
    Finding,
    Snapshot,
    measured,
    on_link,
    port_query,
)
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.settings import Settings


class Limits(Settings):
    slow_below: float = Field(0.9, gt=0, le=1)
    """A link is slow below this share of its nominal speed."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    if not len(ports := fabric.links.slow_ports):
        return
    ports = np.unique(wiring.with_peers(ports))
    slow = (fabric.reported_gbps[ports] < limits.slow_below * wiring.speed_gbps[ports]) & ~fabric.down[ports]
    for port in ports[slow & (ports < wiring.peer[ports])].tolist():
        port = max(wiring.ends(port), key=lambda end: wiring.port_tier[end])
        ends = [wiring.names[end] for end in wiring.ends(port)]
        reported, nominal = fabric.reported_gbps[port], wiring.speed_gbps[port]
        yield Finding(
            kind="slow_link",
            layer="fabric",
            severity="warn",
            **on_link(wiring, port),
            sample=Sample(fabric.now_ns, fabric.interval_ns),
            summary=f"The link {' to '.join(map(':'.join, ends))} runs at {reported:g} Gb/s instead of {nominal:g}.",
            action="Check its lanes, optics and cable. It still gets a full share of traffic: drain it if jobs suffer.",
            evidence=measured(wiring, port, ("link speed", reported, "Gb/s", nominal)),
            query=port_query("ports", "up, speed_gbps", ends),
            level=float(nominal / reported),
            drain=ends[0],
        )


_KINDS = (FaultKind("slow_link", 110, ("fabric", "congestion", "cable"), remedy="drain_link"),)
DETECTOR = Detector("link_speed", Limits, ("ports.speed_gbps", "links.speed_gbps"), detect, _KINDS)
