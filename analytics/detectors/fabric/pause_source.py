"""`pause_storm` and `slow_receiver`: a port that pauses its neighbour for no reason that lies beyond it.

In a storm it takes in nothing. A slow receiver takes part of what it is sent.
"""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.fabric.wording import (
    PAUSE_SIGNALS,
    pause_caveats,
    pause_query,
    pause_sample,
    spread,
)
from fabricscope.analytics.detectors.finding import (
    UNTRACED,
    Detector,
    FaultKind,
    Finding,
    Snapshot,
    measured,
    on_link,
    plain,
    worth_following,
)
from fabricscope.analytics.state.ports.pause_trees import Tree
from fabricscope.model.incident import Root, Victim
from fabricscope.model.settings import Settings
from fabricscope.model.text import plural

_NEARLY_A_STORM = 0.8


class Limits(Settings):
    page_above: float = Field(0.5, gt=0, le=1)
    """A slow receiver that pauses for more of the time than this pages, even with no job known to suffer."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    pauses = snapshot.pauses
    if len(sources := pauses.sources):
        shares = snapshot.fabric.pausing[sources]
        for source in sources[worth_following(shares, hints=shares < pauses.settings.held_above)].tolist():
            yield snapshot.finding(_source, source, pauses.tree(source), limits.page_above)
    if len(pauses.untraced):
        yield from _untraced(snapshot)


def _source(snapshot: Snapshot, port: int, tree: Tree, page_above: float) -> Finding:
    fabric, wiring, pauses = snapshot.fabric, snapshot.wiring, snapshot.pauses
    peer, name, share = int(wiring.peer[port]), wiring.label(port), plain(fabric.pausing[port])
    cabled, on_host = bool(wiring.cabled[port]), bool(wiring.on_host[port])
    taken = fabric.lossless_gbps[peer] if cabled else np.nan
    taken = fabric.signal("rx_gbps")[port] if np.isnan(taken) else taken
    # Unless the intake is known, only a pause with no break in it shows that nothing gets through.
    storm = share >= 0.99 if np.isnan(taken) else pauses.stopped[peer] if cabled else share >= 0.9 and taken < 1
    taken = np.minimum(taken, (1 - share) * fabric.speed_gbps[port]) if storm and fabric.speed_gbps[port] > 0 else taken
    victims = tree.victims
    held = wiring.label(peer) if cabled else "the port that faces it"
    missing = pause_caveats(snapshot, port)
    beside = wiring.ports_of(wiring.device[port])
    beside = beside[~fabric.down[beside]]
    unseen = not on_host and np.isnan(np.fmax(fabric.signal("gbps")[beside], fabric.signal("tx_gbps")[beside])).any()
    if unseen:
        missing += (f"{wiring.names[port][0]} does not report all its queues, so the cause may lie beyond it.",)
    if np.isnan(taken):
        missing += (f"No byte counters show what {name} takes in.",)
    if storm:
        intake = "" if np.isnan(taken) else " and takes in nothing"
        summary = f"{name} pauses {held} {share:.0%} of the time{intake}{spread(victims)}."
        action = f"Isolate {name} by shutting down {held}, then reset {'its NIC' if on_host else 'it'}."
        if unseen or not (cabled or on_host):
            action = f"Look at the other queues of {wiring.names[port][0]}: {name} may only be passing a pause on."
    else:
        intake = "" if np.isnan(taken) else f" and takes in only {taken:.0f} Gb/s"
        summary = f"{name} pauses {held} {share:.0%} of the time{intake}{spread(victims)}."
        checks = "PCIe link, memory bandwidth and NIC firmware" if on_host else "ingress buffer and PFC settings"
        action = f"Check the {checks} of {wiring.names[port][0]}; drain it if jobs suffer."
    normal = snapshot.fabric.normal
    evidence = measured(
        wiring, port, ("time spent pausing", share, "fraction", normal("paused")[peer] if cabled else 0)
    )
    if cabled:
        evidence += measured(
            wiring,
            peer,
            ("throughput toward the root", taken, "Gb/s", normal("utilization")[peer] * fabric.speed_gbps[peer]),
            ("queue toward the root", fabric.peak[peer], "B", normal("peak")[peer]),
        )
    return Finding(
        kind="pause_storm" if storm else "slow_receiver",
        layer="host" if on_host else "fabric" if cabled else "unknown",
        severity="page" if storm or share > page_above else "warn",
        **on_link(wiring, port),
        sample=(sample := pause_sample(fabric, port)),
        summary=summary,
        action=action,
        evidence=evidence,
        query=pause_query(wiring, wiring.ends(port)),
        victims=victims,
        missing=missing,
        weight=share + tree.pause_caused,
        proof="direct" if share >= pauses.settings.held_above else "hint",
        least_samples=3 if not storm else 1 if on_host else 2,
        # The first samples of a storm also cover some of the time before it.
        grace_ns=0 if storm or share < _NEARLY_A_STORM else sample.interval_ns * 3 // 2,
        drain=wiring.names[port] if storm and cabled and not unseen else None,
    )


def _untraced(snapshot: Snapshot) -> Iterator[Finding]:
    """Ports that are held by something that cannot be seen."""
    fabric, wiring = snapshot.fabric, snapshot.wiring
    held = [int(port) for port in snapshot.pauses.untraced]
    stopped = [port for port in held if snapshot.pauses.stopped[port]]
    worst = max(stopped or held, key=lambda port: (np.nan_to_num(fabric.peak[port]), fabric.paused[port]))
    beyond = wiring.devices[wiring.peer_device[worst]] if wiring.cabled[worst] else None
    if beyond and not stopped and fabric.heard[0][wiring.peer_device[worst]] >= 0:
        return  # the switch that paused it reports, and its queue drained between two samples
    victims = tuple(
        Victim(device=wiring.names[port][0], port=wiring.names[port][1], paused_fraction=plain(fabric.paused[port]))
        for port in held
    )
    yield Finding(
        kind="pause_storm" if stopped else "overload",
        layer="unknown",
        severity="page" if stopped else "warn",
        root=Root(),
        key=UNTRACED,
        sample=pause_sample(fabric, worst),
        summary=f"Pause {'stops' if stopped else 'holds'} {plural(len(stopped or held), 'port')}, "
        "and the root could not be traced.",
        action=f"Look at the queues of {beyond}, which pauses {wiring.label(worst)}."
        if beyond
        else f"Find what is cabled to {wiring.label(worst)}; a topology would name it.",
        evidence=measured(wiring, worst, ("time paused", fabric.paused[worst], "fraction", 0)),
        query=pause_query(wiring, held[:20]),
        victims=victims,
        missing=pause_caveats(snapshot, worst),
        weight=float(fabric.paused[held].sum(dtype=np.float64)),
        proof="direct" if stopped else "pattern",
    )


_KINDS = (
    FaultKind("pause_storm", 60, ("fabric", "stoppage"), remedy="drain_node"),
    FaultKind("slow_receiver", 70, ("fabric", "stoppage"), remedy="drain_node"),
)
DETECTOR = Detector("pause_source", Limits, (PAUSE_SIGNALS,), detect, _KINDS, follows_pause=True)
