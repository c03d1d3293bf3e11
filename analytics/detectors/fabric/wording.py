"""Phrases, caveats and queries that several detectors share."""

from collections.abc import Iterable
from math import isnan
from operator import attrgetter

import numpy as np

from fabricscope.analytics.detectors.finding import Query, Snapshot, port_query
from fabricscope.analytics.state.ports.fabric import Fabric, Sample
from fabricscope.analytics.state.topology.wiring import Wiring
from fabricscope.model.incident import Victim
from fabricscope.model.text import plural

PAUSE_SIGNALS = (
    "queues.pfc_rx_pause_ns|queues.pfc_tx_pause_ns|queues.pfc_rx_frames|queues.pfc_tx_frames|ports.xmit_wait"
)
THROUGHPUT_SIGNALS = "queues.tx_bytes|ports.tx_bytes"


def spread(victims: tuple[Victim, ...]) -> str:
    """A clause on how far pause has spread, or nothing."""
    hops = max(filter(None, map(attrgetter("hops"), victims)), default=0)
    far = f", up to {plural(hops, 'hop')} away" if hops else ""
    return f"; pause holds {plural(len(victims), 'port')}{far}" if len(victims) > 1 else ""


def pause_sample(fabric: Fabric, port: int) -> Sample:
    return fabric.sample(port, "pausing_fraction", "paused_fraction", "pfc_tx_per_s", "pfc_rx_per_s", "xmit_wait_per_s")


def pause_query(wiring: Wiring, ports: Iterable[int]) -> Query:
    columns = "queue, gbps, utilization, paused_fraction, pausing_fraction, ecn_fraction, pfc_rx_per_s, pfc_tx_per_s"
    return port_query("queue_rates", columns, (wiring.names[port] for port in ports))


def pause_caveats(snapshot: Snapshot, port: int) -> tuple[str, ...]:
    """What a diagnosis that follows pause from this port had to do without."""
    fabric, wiring = snapshot.fabric, snapshot.wiring
    ends, missing = wiring.ends(port), []
    if not wiring.cabled[port]:
        missing.append(f"No topology covers {wiring.label(port)}, so the root could not be traced over links.")
    if all(isnan(fabric.timed_pause[end]) for end in ends) and isnan(fabric.signal("pausing_fraction")[port]):
        counted = "credit waits" if fabric.signal("xmit_wait_per_s")[ends].sum() > 0 else "pause frames"
        known = not np.isnan(fabric.paused[ends]).all() or not np.isnan(fabric.pausing[port])
        missing.append(
            f"No pause durations: paused time is estimated from {counted}." if known else "No pause counters."
        )
    last_heard, _ = fabric.heard
    missing += [f"{wiring.names[end][0]} sends no telemetry." for end in ends if last_heard[wiring.device[end]] < 0]
    return tuple(missing)
