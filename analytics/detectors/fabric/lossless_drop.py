"""`lossless_drop`: any packet of a lossless priority dropped, in or out.

A port's own discards include those of ACLs, so they count only where it pauses, no counter of the priority says
otherwise, and NICs retransmit.
"""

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
from fabricscope.model.topology import Ints
from fabricscope.model.units import SECOND

_QUERIES = {
    "ingress_dropped": ("priority_rates", "queue, ingress_dropped"),
    "drops": ("queue_rates", "queue, drops, paused_fraction, pausing_fraction"),
    "discarded_in": ("port_rates", "discarded_in"),
}
_MANY_A_SECOND = 100


def detect(snapshot: Snapshot, _: Settings) -> Iterator[Finding]:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    discarding = _discarding(snapshot)
    if not len(ports := np.union1d(fabric.troubled, discarding)):
        return
    counts = np.fmax(fabric.signal("drops")[ports], fabric.signal("ingress_dropped")[ports])
    counts = np.where(np.isin(ports, discarding), np.fmax(counts, fabric.signal("discarded_in")[ports]), counts)
    ports, counts = ports[counts > 0], counts[counts > 0]
    for device in sorted(set(wiring.device[ports].tolist())):
        dropping, own = ports[wiring.device[ports] == device], counts[wiring.device[ports] == device]
        port, count = int(dropping[np.argmax(own)]), own.max()
        signal = next(name for name in _QUERIES if fabric.signal(name)[port] == count)
        if fabric.pausing[port] > 0:
            cause = "while it was pausing its neighbour, so its headroom is too small for the cable"
            action = f"Raise the headroom of {wiring.label(port)}; `fabricscope audit` gives the size that it needs."
        elif signal == "ingress_dropped":
            cause = "of a lossless priority as they came in"
            action = f"Check that PFC is on for this priority at {wiring.label(port)}, and that it has enough headroom."
        else:
            cause = "from a lossless queue"
            action = "Check the PFC watchdog's counters, the headroom, and that PFC is on for this class at every hop."
        names = [wiring.names[end] for one in dropping for end in wiring.ends(int(one))]
        others = f", as did {plural(len(dropping) - 1, 'other port')} of that device" if len(dropping) > 1 else ""
        sample = fabric.sample(port, signal)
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
            query=port_query(*_QUERIES[signal], names[:20]),
            weight=2 * len(dropping),
            samples_to_open=1,
            grace_ns=2 * sample.interval_ns,
        )


def _discarding(snapshot: Snapshot) -> Ints:
    fabric = snapshot.fabric
    ports = fabric.where(lambda of: of.signal("retransmits_per_s") > _MANY_A_SECOND)
    if not len(ports):
        return ports
    ports = fabric.where(
        lambda of: (of.signal("discarded_in") > 0) & (of.pausing > 0) & np.isnan(of.as_sent("ingress_dropped"))
    )
    seconds = fabric.samples(ports, "discarded_in")[:, 1] / SECOND
    return ports[fabric.signal("discarded_in")[ports] > _MANY_A_SECOND * seconds]


_KINDS = (FaultKind("lossless_drop", 100, ("fabric",), remedy="reconfigure"),)
DETECTOR = Detector("lossless_drop", Settings, ("queues.dropped_packets|priorities.ingress_drops",), detect, _KINDS)
