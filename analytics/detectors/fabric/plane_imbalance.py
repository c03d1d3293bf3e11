"""`plane_imbalance`: hosts with working links into several planes load them unevenly."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.fabric.wording import THROUGHPUT_SIGNALS
from fabricscope.analytics.detectors.finding import Detector, FaultKind, Finding, Snapshot, port_query
from fabricscope.model.incident import Evidence, Root
from fabricscope.model.settings import Settings
from fabricscope.model.topology import Floats, Ints


class Limits(Settings):
    apart_by: float = Field(1.6, gt=1)
    """Planes are uneven when the busiest carries this many times the load of the emptiest."""
    load_above: float = Field(0.05, gt=0, le=1)
    """With less load than this on every plane, their balance does not matter."""


def detect(snapshot: Snapshot, limits: Limits) -> list[Finding]:
    """It rests on all hosts, which are polled in turn, so twice a poll is enough."""
    if len(snapshot.wiring.layout.planes[0]) < 2:
        return []
    half_poll = 2 * snapshot.fabric.now_ns // snapshot.fabric.interval_ns
    return snapshot.reuse.kept((detect, half_poll, snapshot.last), lambda: list(_imbalance(snapshot, limits)))


def _imbalance(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    names, plane_of = wiring.layout.planes
    links, load = _loads(snapshot, wiring.layout.sampled_plane_links)
    if len(used := list(links)) < 2:
        return
    if load.max() < max(limits.load_above, limits.apart_by * load.min()):
        return
    # Of many planes the odd one out is at fault; of two, the overloaded one is where traffic suffers.
    middle = float(np.median(load))
    odd = int(np.argmin(load) if middle - load.min() > 1.01 * (load.max() - middle) else np.argmax(load))
    others = float(np.delete(load, odd).mean())
    ports = links[used[odd]]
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
        weight=len(wiring.layout.plane_links[used[odd]]) * abs(float(load[odd]) - others),
    )


def _loads(snapshot: Snapshot, by_plane: list[Ints]) -> tuple[dict[int, Ints], Floats]:
    """The links that count in each plane that has any, and their mean load."""
    fabric, wiring = snapshot.fabric, snapshot.wiring
    loads = np.split(fabric.utilization[np.concatenate(by_plane)], np.cumsum(list(map(len, by_plane)))[:-1])
    # Only a host that has a choice of planes, and can be seen on all of them, says anything about balance.
    unseen = [ports[np.isnan(load) | fabric.down[ports]] for ports, load in zip(by_plane, loads, strict=True)]
    unsound = wiring.devices_with(np.concatenate(unseen))
    counts = {plane: own for plane, ports in enumerate(by_plane) if (own := ~unsound[wiring.device[ports]]).any()}
    means = [loads[plane][own].mean(dtype=np.float64) for plane, own in counts.items()]
    return {plane: by_plane[plane][own] for plane, own in counts.items()}, np.array(means)


_KINDS = (FaultKind("plane_imbalance", 90, ("fabric",), remedy="reconfigure"),)
DETECTOR = Detector("plane_imbalance", Limits, (THROUGHPUT_SIGNALS, "links.a_device"), detect, _KINDS)
