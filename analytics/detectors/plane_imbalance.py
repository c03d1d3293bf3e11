"""`plane_imbalance`: hosts with working links into several planes load them unevenly."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from analytics.diagnosis.finding import Detector, Finding, Moment, port_query
from analytics.diagnosis.wording import THROUGHPUT_SIGNALS
from fabricmodel.incident import Evidence, Root
from fabricmodel.settings import Settings


class Limits(Settings):
    apart_by: float = Field(1.6, gt=1)
    """Planes are uneven when the busiest carries this many times the load of the emptiest."""
    load_above: float = Field(0.05, gt=0, le=1)
    """With less load than this on every plane, their balance does not matter."""


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    fabric, wiring = moment.fabric, moment.wiring
    names, plane_of = wiring.planes
    if len(names) < 2:
        return
    plane = np.where(wiring.cabled, plane_of[wiring.peer_device], -1)
    links = wiring.on_host & (plane >= 0)
    size = len(wiring.devices)
    # Only a host that has a choice of planes, and can be seen on all of them, says anything about balance.
    impaired = wiring.any_on_device(links & (fabric.down | np.isnan(fabric.utilization)))
    reached = np.bincount(np.unique(wiring.device[links] * len(names) + plane[links]) // len(names), minlength=size)
    links &= ((reached > 1) & ~impaired)[wiring.device]
    counts = np.bincount(plane[links], minlength=len(names))
    used = np.flatnonzero(counts)
    if len(used) < 2:
        return
    load = np.bincount(plane[links], fabric.utilization[links], len(names))[used] / counts[used]
    if load.max() < max(limits.load_above, limits.apart_by * load.min()):
        return
    # Of many planes the odd one out is at fault; of two, the overloaded one is where traffic suffers.
    middle = float(np.median(load))
    odd = int(np.argmin(load) if middle - load.min() > 1.01 * (load.max() - middle) else np.argmax(load))
    others = float(np.delete(load, odd).mean())
    ports = np.flatnonzero(links & (plane == used[odd]))
    shown = np.flatnonzero(links & (wiring.device == wiring.device[ports[0]]))
    yield Finding(
        kind="plane_imbalance",
        layer="fabric",
        severity="warn",
        root=Root(plane=names[used[odd]]),
        key=("plane_balance",),
        sample=fabric.sample(int(ports[0]), "tx_gbps", "gbps"),
        summary=f"Hosts load plane {names[used[odd]]} at {load[odd]:.0%} and the others at {others:.0%}.",
        action="Check the hosts' bond hashing or plane weights; spray, or use more queue pairs.",
        evidence=(Evidence(what="load of the plane's host links", value=load[odd], unit="fraction", normal=others),),
        query=port_query(
            *(("port_rates", "tx_gbps") if fabric.has("tx_gbps") else ("queue_rates", "queue, gbps")),
            (wiring.names[port] for port in shown),
        ),
        devices=frozenset(wiring.devices[device] for device in np.flatnonzero(plane_of == used[np.argmax(load)])),
        weight=len(ports) * abs(load[odd] - others),
    )


DETECTOR = Detector("plane_imbalance", Limits, (THROUGHPUT_SIGNALS, "links.a_device"), detect)
