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
    names, plane_of = wiring.layout.planes
    if len(names) < 2:
        return
    links = wiring.layout.plane_links
    loads = [fabric.utilization.take(ports) for ports in links]
    # Only a host that has a choice of planes, and can be seen on all of them, says anything about balance.
    unseen = [ports[np.isnan(load) | fabric.down.take(ports)] for ports, load in zip(links, loads, strict=True)]
    sound, hosts = ~wiring.devices_with(np.concatenate(unseen)), wiring.layout.plane_hosts
    if not sound.all():
        loads = [load[sound.take(own)] for load, own in zip(loads, hosts, strict=True)]
    used = [plane for plane, load in enumerate(loads) if len(load)]
    if len(used) < 2:
        return
    load = np.array([loads[plane].sum(dtype=np.float64) / len(loads[plane]) for plane in used])
    if load.max() < max(limits.load_above, limits.apart_by * load.min()):
        return
    # Of many planes the odd one out is at fault; of two, the overloaded one is where traffic suffers.
    middle = float(np.median(load))
    odd = int(np.argmin(load) if middle - load.min() > 1.01 * (load.max() - middle) else np.argmax(load))
    others = float(np.delete(load, odd).mean())
    ports = links[used[odd]][sound[hosts[used[odd]]]]
    shown = wiring.ports_of(wiring.device[ports[0]])
    shown = shown[wiring.cabled[shown]]
    shown = shown[plane_of[wiring.peer_device[shown]] >= 0]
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
        weight=len(ports) * abs(float(load[odd]) - others),
    )


DETECTOR = Detector("plane_imbalance", Limits, (THROUGHPUT_SIGNALS, "links.a_device"), detect)
