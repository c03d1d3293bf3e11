"""`class_interference`: another traffic class fills a port or a buffer that training traffic needs."""

from collections.abc import Iterator

import numpy as np

from fabricscope.analytics.detectors.fabric.wording import pause_caveats, pause_query, spread
from fabricscope.analytics.detectors.finding import (
    Detector,
    FaultKind,
    Finding,
    Snapshot,
    measured,
    on_link,
    worth_following,
)
from fabricscope.analytics.state.ports.pause_graph import FULL
from fabricscope.model.settings import Settings
from fabricscope.model.units import format_bytes


def detect(snapshot: Snapshot, _: Settings) -> Iterator[Finding]:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    ports = snapshot.pauses.crowded_ports
    if not len(ports):
        return
    pressures = snapshot.pauses.pressures(ports)
    followed = worth_following(pressures, hints=~(fabric.utilization[ports] >= FULL))
    for port, pressure in zip(ports[followed].tolist(), pressures[followed].tolist(), strict=True):
        victims, switch = snapshot.pauses.tree(port).victims, wiring.names[port][0]
        others, ours = fabric.other_gbps[port], fabric.training_gbps[port]
        yield Finding(
            kind="class_interference",
            layer="fabric",
            severity="warn",
            **on_link(wiring, port, key=wiring.target_of(port)),
            sample=fabric.sample(port, "depth_bytes", "peak_bytes"),
            summary=f"Another traffic class holds {format_bytes(fabric.other_peak[port])} of buffer at "
            f"{wiring.label(port)}, and training traffic backs up beside it{spread(victims)}.",
            action=f"Throttle the other traffic, or give it its own buffer pool and less weight on {switch}.",
            evidence=measured(
                wiring,
                port,
                ("queue of the other classes", fabric.other_peak[port], "B", np.nan),
                ("throughput of the other classes", others, "Gb/s", np.nan),
                ("throughput of the training class", ours, "Gb/s", np.nan),
                ("load", fabric.utilization[port], "fraction", snapshot.fabric.normal("utilization")[port]),
            ),
            query=pause_query(wiring, [port]),
            victims=victims,
            missing=pause_caveats(snapshot, port),
            weight=pressure,
            proof="pattern" if fabric.utilization[port] >= FULL else "hint",
        )


_KINDS = (FaultKind("class_interference", 120, ("fabric", "congestion"), remedy="reconfigure"),)
DETECTOR = Detector(
    "class_interference",
    Settings,
    ("queues.tx_bytes", "queues.depth_bytes|queues.peak_bytes"),
    detect,
    _KINDS,
    follows_pause=True,
)
