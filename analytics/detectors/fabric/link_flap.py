"""`link_flap`: a link that keeps going down and coming back, whether or not a sample catches it down."""

from collections.abc import Iterator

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
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.units import SECOND


class Limits(Settings):
    changes_above: float = Field(2.5, gt=0)
    """A link flaps after more changes of state than this, each fading by half in 20 minutes. An outage is two."""
    steady_for: Duration = 15 * SECOND
    """How long a link must hold its state for the flapping to be over."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    fabric, wiring, links = snapshot.fabric, snapshot.wiring, snapshot.fabric.links
    ports = links.just_changed
    flapping = dict.fromkeys(ports[links.changes[ports] > limits.changes_above].tolist())
    for port in flapping:
        peer = int(wiring.peer[port])
        if peer in flapping and (wiring.port_tier[peer], port) > (wiring.port_tier[port], peer):
            continue
        # Either end may be the first to tell of a change, and the root must stay where it is.
        root = max(wiring.ends(port), key=lambda end: (wiring.port_tier[end], -end))
        ends = [wiring.names[end] for end in wiring.ends(root)]
        yield Finding(
            kind="link_flap",
            layer="fabric",
            severity="warn",
            **on_link(wiring, root),
            sample=Sample(fabric.now_ns, fabric.sample(port, "transitions", "up").interval_ns),
            summary=f"The link {' to '.join(map(':'.join, ends))} keeps going down and up.",
            action="Shut the link down, so that traffic stops moving back onto it; then replace its optics or cable.",
            evidence=measured(wiring, port, ("recent changes of state", round(links.changes[port]), "count", 0)),
            query=port_query("port_rates", "transitions, errors, uncorrected", ends),
            weight=2,
            is_a_change=True,
            samples_to_open=1,
            least_clear_ns=limits.steady_for,
            drain=ends[0] if wiring.cabled[port] else None,
        )


_KINDS = (FaultKind("link_flap", 30, ("fabric", "outage", "cable"), remedy="drain_link"),)
DETECTOR = Detector("link_flap", Limits, ("ports.link_transitions|ports.up",), detect, _KINDS)
