"""`pause_storm` by the PFC watchdog: a switch has shut a queue that its neighbour would not release."""

from collections.abc import Iterator

import numpy as np

from fabricscope.analytics.detectors.finding import Detector, Finding, Snapshot, measured, on_link, port_query
from fabricscope.model.incident import Victim
from fabricscope.model.settings import Settings


def detect(snapshot: Snapshot, _: Settings) -> Iterator[Finding]:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    ports = fabric.where(lambda of: (of.signal("stormed") > 0) | (of.signal("storms") > 0))
    if not len(ports):
        return
    cabled = wiring.cabled[ports]
    # A switch that is held itself only passes the pause on. If all are, they hold each other.
    passed_on = cabled & np.isin(wiring.peer_device[ports], wiring.device[ports])
    # Where pause is counted, following it finds the root and the victims.
    traced = cabled & (fabric.paused[ports] >= snapshot.pauses.settings.held_above)
    if passed_on.all():
        passed_on[0] = traced.any()
    for port in ports[~passed_on & ~traced].tolist():
        yield _finding(snapshot, port)


def _finding(snapshot: Snapshot, port: int) -> Finding:
    fabric, wiring, cabled = snapshot.fabric, snapshot.wiring, snapshot.wiring.cabled[port]
    root, held, is_shut = (
        int(wiring.peer[port]) if cabled else port,
        wiring.label(port),
        fabric.signal("stormed")[port] > 0,
    )
    if not cabled:
        action = f"Find what is cabled to {held}: that sends the pauses, and {held} is its victim."
    elif wiring.on_host[root]:
        action = f"Isolate {wiring.label(root)} by shutting down {held}, then reset its NIC."
    else:
        action = f"Look at the queues of {wiring.names[root][0]}, which may only be passing a pause on."
    sender = wiring.label(root) if cabled else "its neighbour"
    return Finding(
        kind="pause_storm",
        layer="unknown" if not cabled else "host" if wiring.on_host[root] else "fabric",
        severity="page" if is_shut else "warn",
        **on_link(wiring, root),
        sample=fabric.sample(port, "storm_drops", "storms", "stormed"),
        summary=f"The PFC watchdog {'has shut' if is_shut else 'had to shut'} a queue of {held}, "
        f"which {sender} paused without a break.",
        action=action,
        evidence=measured(
            wiring,
            port,
            ("queues shut by the watchdog", fabric.signal("stormed")[port], "count", 0),
            ("storms detected in one sample", fabric.signal("storms")[port], "count", 0),
            ("packets that the watchdog dropped in one sample", fabric.signal("storm_drops")[port], "count", 0),
        ),
        query=port_query("priorities", "queue, stormed, watchdog_storms, watchdog_drops", [wiring.names[port]]),
        victims=(Victim(device=wiring.names[port][0], port=wiring.names[port][1]),) if cabled else (),
        weight=0.5,
        samples_to_open=1,
    )


DETECTOR = Detector("watchdog", Settings, ("priorities.stormed|priorities.watchdog_storms",), detect)
