"""`lossless_drop`: any packet of a lossless priority dropped, in or out. Port discards count ACLs too."""

from collections.abc import Iterator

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
from fabricscope.model.settings import Settings
from fabricscope.model.text import plural


def detect(snapshot: Snapshot, _: Settings) -> Iterator[Finding]:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    if not len(ports := fabric.troubled):
        return
    inward = fabric.signal("ingress_dropped")
    counts = np.fmax(fabric.signal("drops")[ports], inward[ports])
    ports, counts = ports[counts > 0], counts[counts > 0]
    for device in sorted(set(wiring.device[ports].tolist())):
        dropping, own = ports[wiring.device[ports] == device], counts[wiring.device[ports] == device]
        port, count = int(dropping[np.argmax(own)]), own.max()
        on_the_way_in = inward[port] == count
        if fabric.pausing[port] > 0:
            cause = "while it was pausing its neighbour, so its headroom is too small for the cable"
            action = f"Raise the headroom of {wiring.label(port)}; `fabricscope audit` gives the size that it needs."
        elif on_the_way_in:
            cause = "of a lossless priority as they came in"
            action = f"Check that PFC is on for this priority at {wiring.label(port)}, and that it has enough headroom."
        else:
            cause = "from a lossless queue"
            action = "Check the PFC watchdog's counters, the headroom, and that PFC is on for this class at every hop."
        names = [wiring.names[end] for one in dropping for end in wiring.ends(int(one))]
        others = f", as did {plural(len(dropping) - 1, 'other port')} of that device" if len(dropping) > 1 else ""
        sample = fabric.sample(port, "ingress_dropped" if on_the_way_in else "drops")
        yield Finding(
            kind="lossless_drop",
            layer="host" if wiring.on_host[port] else "fabric",
            severity="warn",
            **on_link(wiring, port, key=("drops", wiring.devices[device]), ports=frozenset(names)),
            sample=sample,
            summary=f"{wiring.label(port)} dropped {plural(int(count), 'packet')} {cause}{others}.",
            action=action,
            evidence=measured(
                wiring,
                port,
                ("packets dropped in one sample", count, "count", 0),
                ("time spent pausing", fabric.pausing[port], "fraction", np.nan),
                ("queue", fabric.peak[port], "B", snapshot.fabric.normal("peak")[port]),
            ),
            query=port_query("priority_rates", "queue, ingress_dropped", names[:20])
            if on_the_way_in
            else port_query("queue_rates", "queue, drops, paused_fraction, pausing_fraction", names[:20]),
            weight=2 * len(dropping),
            samples_to_open=1,
            grace_ns=2 * sample.interval_ns,
        )


_KINDS = (FaultKind("lossless_drop", 100, ("fabric",), remedy="reconfigure"),)
DETECTOR = Detector("lossless_drop", Settings, ("queues.dropped_packets|priorities.ingress_drops",), detect, _KINDS)
