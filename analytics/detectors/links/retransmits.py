"""`degrading_link` by retransmits: a NIC keeps sending packets again, and no counter shows where they were lost."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.finding import (
    RESENDING,
    Detector,
    Finding,
    Snapshot,
    lasting,
    measured,
    on_link,
    port_query,
)
from fabricscope.model.incident import Root, Victim
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.text import plural
from fabricscope.model.topology import Ints
from fabricscope.model.units import SECOND

_PACKET_BITS = 8 * 4096
# More hosts than this have lost their packets somewhere else, unless one stands out by the factor.
_FEW_HOSTS, _STANDS_OUT = 3, 3


class Limits(Settings):
    above_per_s: float = Field(100, ge=100)
    """A NIC has to send more packets again than this, a second."""
    above_share: float = Field(1e-4, ge=0)
    """And more than this share of its traffic, counted in packets of 4 KiB."""
    for_at_least: Duration = 20 * SECOND
    """And for two samples. A change of route loses packets for a moment."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    fabric, wiring, resent = snapshot.fabric, snapshot.wiring, snapshot.fabric.signal("retransmits_per_s")
    ports = fabric.where(lambda of: of.signal("retransmits_per_s") > limits.above_per_s)
    if not len(ports):
        return
    packets = np.fmax(fabric.signal("tx_gbps")[ports], fabric.signal("rx_gbps")[ports]) * 1e9 / _PACKET_BITS
    ports = ports[~(resent[ports] <= limits.above_share * packets)]
    ports = ports[np.argsort(-resent[ports], kind="stable")]
    worst = ports[np.sort(np.unique(wiring.device[ports], return_index=True)[1])].tolist()
    if len(worst) > _FEW_HOSTS and resent[worst[0]] < _STANDS_OUT * resent[worst[1]]:
        yield _finding(snapshot, ports, limits, **_of_many(snapshot, ports, len(worst)))
        return
    for port in worst:
        # The peers of a sick NIC send some of their packets again too.
        if _STANDS_OUT * resent[port] > resent[worst[0]]:
            own = ports[wiring.device[ports] == wiring.device[port]]
            yield _finding(snapshot, own, limits, **_of_one(snapshot, own))


def _of_one(snapshot: Snapshot, ports: Ints) -> dict[str, Any]:
    wiring, port, rate = snapshot.wiring, int(ports[0]), snapshot.fabric.signal("retransmits_per_s")[ports[0]]
    too = f" So does {plural(len(ports) - 1, 'other port')} of that host." if len(ports) > 1 else ""
    return on_link(wiring, port, key=(*RESENDING, wiring.names[port][0])) | {
        "summary": f"{wiring.label(port)} loses packets and has them sent again, {rate:,.0f} times a second.{too}",
        "action": "Compare its PFC and DSCP settings with a sound host's, then look at its cable and its switch port. "
        "The loss may also lie further along its paths.",
    }


def _of_many(snapshot: Snapshot, ports: Ints, hosts: int) -> dict[str, Any]:
    names = [snapshot.wiring.names[port] for port in ports.tolist()]
    return {
        "root": Root(),
        "key": RESENDING,
        "victims": tuple(Victim(device=device, port=port) for device, port in names),
        "summary": f"{plural(hosts, 'host')} keep sending packets again, and no counter shows where they are lost.",
        "action": "Look for drops and damaged frames on the switches that they share, and check that PFC is on there.",
    }


def _finding(snapshot: Snapshot, ports: Ints, limits: Limits, /, **told: Any) -> Finding:
    fabric, wiring, port = snapshot.fabric, snapshot.wiring, int(ports[0])
    sample = fabric.sample(port, "retransmits_per_s")
    return Finding(
        kind="degrading_link",
        layer="unknown",
        severity="warn",
        sample=sample,
        evidence=measured(
            wiring,
            port,
            ("retransmissions", fabric.signal("retransmits_per_s")[port], "per s", 0),
            ("throughput out", fabric.signal("tx_gbps")[port], "Gb/s", fabric.normal("tx_gbps")[port]),
        ),
        query=port_query("port_rates", "tx_gbps, retransmits_per_s", [wiring.names[one] for one in ports[:20]]),
        weight=len(ports),
        remedy="inspect",
        **lasting(sample, limits.for_at_least),
        **told,
    )


DETECTOR = Detector("retransmits", Limits, ("ports.retransmits",), detect)
