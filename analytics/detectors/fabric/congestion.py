"""`incast`, `ecmp_collision`, `overload` and `slow_link`: an egress that is backed up though nothing holds it.

Depth or marks alone are no fault. A port is a bottleneck only if it is full while the senders are not, or if it
queues traffic at a rate that it should carry with ease. A long sample averages bursts with idle time and can show
neither, so there a port that is newly congested is only a hint, until a job is seen to suffer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.fabric.wording import THROUGHPUT_SIGNALS, pause_caveats, pause_query, spread
from fabricscope.analytics.detectors.finding import (
    Detector,
    FaultKind,
    Finding,
    Measurement,
    Proof,
    Snapshot,
    measured,
    on_link,
    worth_following,
)
from fabricscope.analytics.state.arrays import Reals, middle_of
from fabricscope.analytics.state.ports.pause_graph import FULL
from fabricscope.analytics.state.ports.pause_trees import Tree
from fabricscope.model.incident import Kind
from fabricscope.model.settings import Settings
from fabricscope.model.text import plural
from fabricscope.model.topology import HOST, Floats, Ints, Mask
from fabricscope.model.units import MS, format_bytes

# DCQCN empties and refills a congested queue in swings of up to a few milliseconds.
_DCQCN_SWING_NS = 5 * MS
# No sender keeps a link fuller than this without a queue behind it.
_NEVER_IDLE = 0.98
# A queue that grows at this share of line rate is fed by more than one sender; acknowledgements alone are far less.
_SURGE = 0.25
_SETTLED_SAMPLES = 5


class Limits(Settings):
    busier_by: float = Field(1.35, gt=1)
    """A bottleneck is this much busier than the typical sender."""
    sibling_room_below: float = Field(0.7, gt=0, le=1)
    """A sibling link has room if it carries less than this share of the congested link's load."""
    widespread_above: float = Field(0.5, gt=0, le=1)
    """If more than this share of the busy ports are congested, congestion is how this fabric works."""
    chronic_above: float = Field(0.4, gt=0, le=1)
    """A port that is not full is left alone if more than this share of its marks and its queue is normal for it."""


@dataclass(frozen=True)
class _Verdict:
    kind: Kind
    because: str
    action: str
    evidence: tuple[Measurement, ...] = ()
    proof: Proof = "pattern"


# What a congested port comes to. The last two are hints.
_FINE, _SLOW_SPEED, _BOTTLENECK, _SLOW_SENDING, _BUSIER, _SLOW_BY_MARKS = range(6)


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    pauses = snapshot.pauses
    ports = pauses.congested_ports
    if not len(ports := ports[~pauses.crowded[ports]]):
        return
    context = _Context(snapshot, limits)
    cases = context.cases(ports)
    ports, cases = ports[cases != _FINE], cases[cases != _FINE]
    if len(ports):
        # A hint's load is mostly noise, and of the links on a flow's way the bottleneck has the deepest queue.
        depth = np.nan_to_num(snapshot.fabric.peak[ports])
        pressures = pauses.pressures(ports) + (cases >= _BUSIER) * depth / max(1, depth.max())
        followed = worth_following(pressures, hints=cases >= _BUSIER)
        columns = ports[followed].tolist(), cases[followed].tolist(), pressures[followed].tolist()
        for port, case, pressure in zip(*columns, strict=True):
            yield snapshot.finding(_finding, port, context.verdict(port, case), pressure, pauses.tree(port))


class _Context:
    """What the rest of the fabric is doing, to judge ports against."""

    def __init__(self, snapshot: Snapshot, limits: Limits) -> None:
        self.snapshot, self.limits = snapshot, limits
        self.fabric, self.wiring, self.pauses = snapshot.fabric, snapshot.wiring, snapshot.pauses

    def cases(self, ports: Ints) -> Ints:
        """The first test that applies to a port decides. What the whole fabric does is asked only where it matters."""
        fabric, wiring, limits = self.fabric, self.wiring, self.limits
        cases, undecided = np.full(len(ports), _FINE), np.ones(len(ports), np.bool_)

        def decide(where: Mask, case: int, provided: Callable[[Ints], Mask] | None = None) -> None:
            at = np.flatnonzero(where & undecided)
            if len(at):
                at = at if provided is None else at[provided(at)]
                cases[at], undecided[at] = case, False

        load, ceiling = fabric.utilization[ports], fabric.links.top_load[ports]
        decide(self._speed(ports) < 0.75 * wiring.layout.usual_speed_gbps(ports), _SLOW_SPEED)
        decide(np.isnan(load), _BOTTLENECK, lambda at: self.pauses.pausing_devices[wiring.device[ports[at]]])
        undecided &= ~np.isnan(load)
        # Samples that resolve DCQCN's swings often catch the marks just after the senders have backed off.
        swings = fabric.interval_ns < _DCQCN_SWING_NS
        top = np.where(load >= 0.6 * ceiling, ceiling, load) if swings else load

        def busier(at: Ints) -> Mask:
            return top[at] >= limits.busier_by * self._sender_load

        decide(swings & (load >= 0.5), _BOTTLENECK, lambda at: self._surges(ports[at]))
        decide(top >= FULL, _BOTTLENECK, lambda at: busier(at) | self.pauses.holds_others(ports[at]))
        decide(top >= _NEVER_IDLE, _BOTTLENECK, lambda at: self._alone(ports[at]))
        undecided &= (top < FULL) & (load > 0)
        decide(ceiling < FULL, _SLOW_SENDING, lambda at: self._queue_outlasts_sample(ports[at]))
        decide(ceiling >= FULL, _FINE, None if swings else lambda at: self._queue_outlasts_sample(ports[at]))
        settled = fabric.normal("learnt")[ports] >= _SETTLED_SAMPLES
        newly = settled & (fabric.usual_share[ports] <= limits.chronic_above)
        decide(newly, _BUSIER, lambda at: self._above_normal(ports[at], busier(at)))
        decide(newly, _SLOW_BY_MARKS)
        return cases

    def verdict(self, port: int, case: int) -> _Verdict:
        if case == _SLOW_SPEED:
            (speed,), (usual,) = self._speed(np.array([port])), self.wiring.layout.usual_speed_gbps(np.array([port]))
            return self._slow(port, f"runs at {speed:g} Gb/s where the links like it run at {usual:g}")
        if case == _SLOW_SENDING:
            ceiling = self.fabric.links.top_load[port]
            return self._slow(port, f"sends only {ceiling:.0%} of its line rate with a full queue and no pause")
        if case == _SLOW_BY_MARKS:
            return self._slow(port, "queues traffic at a load that it used to carry with ease", "hint")
        return replace(self._bottleneck(port), proof="hint") if case == _BUSIER else self._bottleneck(port)

    @cached_property
    def _sender_load(self) -> float:
        wiring, load = self.wiring, self.fabric.utilization
        if typical := _typical(load[wiring.sample_of(HOST)]):
            return typical
        # Where hosts do not report, the ports toward them stand in: what is received was sent.
        ports = wiring.sample_of(peer_tier=HOST)
        return _typical(load[ports[~self.pauses.congested[ports]]])

    def _speed(self, ports: Ints) -> Reals:
        return np.fmin(self.fabric.speed_gbps[ports], self.fabric.reported_gbps[ports])

    def _surges(self, ports: Ints) -> Mask:
        return self.fabric.peak[ports] - self.fabric.previous_depth[ports] > _SURGE * self._could_send(ports)

    def _could_send(self, ports: Ints) -> Floats:
        """Bytes in one sample at line rate."""
        return self.fabric.speed_gbps[ports] / 8 * self.fabric.samples(ports, "gbps")[:, 1]

    def _above_normal(self, ports: Ints, busier: Mask) -> Mask:
        """Allows for how much of their normal load the senders offer: a job that is held up sends less everywhere."""
        if not busier.any():
            return busier
        normal = self.snapshot.fabric.normal("utilization")
        usual = _typical(normal[self.wiring.sample_of(HOST)])
        pace = min(1, self._sender_load / usual) if usual else 1
        return busier & (self.fabric.utilization[ports] > 1.1 * normal[ports] * pace)

    def _queue_outlasts_sample(self, ports: Ints) -> Mask:
        """Samples this short cannot hide a burst: a port with such a queue sends as fast as it is able."""
        fabric = self.fabric
        standing = np.fmin(fabric.signal("depth_bytes")[ports], fabric.previous_depth[ports])
        outlasts = standing > 0
        ports, standing = ports[outlasts], standing[outlasts]
        outlasts[outlasts] = standing > 0.25 * self._could_send(ports) * np.maximum(fabric.utilization[ports], 0.05)
        return outlasts

    def _alone(self, ports: Ints) -> Mask:
        """Whether few of the other busy ports between the same tiers are congested."""
        wiring, alone = self.wiring, np.zeros(len(ports), np.bool_)
        tier, peer_tier = wiring.port_tier[ports], wiring.peer_tier[ports]
        for near, far in set(zip(tier.tolist(), peer_tier.tolist(), strict=True)):
            loads = self.fabric.utilization[alike := wiring.sample_of(near, far)]
            busy = np.fmax(loads, 0) >= 0.5 * _typical(loads)
            others = max(0, int(np.count_nonzero(busy & self.pauses.congested[alike])) - 1)
            share = others / max(1, int(np.count_nonzero(busy)) - 1)
            alone[(tier == near) & (peer_tier == far)] = share <= self.limits.widespread_above
        return alone

    def _slow(self, port: int, because: str, proof: Proof = "pattern") -> _Verdict:
        ends = " and ".join(self.wiring.label(end) for end in self.wiring.ends(port))
        return _Verdict(
            "slow_link", because, f"Check the negotiated speed, lanes, optics and cable of {ends}.", (), proof
        )

    def _bottleneck(self, port: int) -> _Verdict:
        wiring, load = self.wiring, self.fabric.utilization
        if not wiring.cabled[port]:
            action = "Give a topology, to tell an incast from a hash collision or a slow link."
            return _Verdict("overload", "is backed up, though nothing pauses it", action)
        if wiring.faces_host[port]:
            target = wiring.devices[wiring.peer_device[port]]
            return _Verdict(
                "incast",
                f"is the bottleneck of several senders converging on {target}",
                f"No part has failed. Find what sends to {target} all at once, and pace or spread it.",
            )
        siblings = wiring.siblings(port)
        siblings = siblings[~self.fabric.down[siblings] & ~np.isnan(load[siblings])]
        spare = siblings[
            (load[siblings] < self.limits.sibling_room_below * load[port]) & ~self.pauses.congested[siblings]
        ]
        least = int(siblings[np.argmin(load[siblings])]) if len(siblings) else port
        exact = self.fabric.is_detailed(wiring.ends(least)).any()
        what = "load of the emptiest sibling" if exact else "typical load on the switch of the emptiest sibling"
        evidence = measured(wiring, least, (what, load[least], "fraction", np.nan))
        if len(spare):
            return _Verdict(
                "ecmp_collision",
                f"is the bottleneck while {len(spare)} of its {plural(len(siblings), 'sibling link')} have room",
                "Capacity is not short: flows hash onto one link. Change the hash seed, use more queue pairs, "
                "or turn on adaptive routing.",
                evidence,
            )
        return _Verdict(
            "overload",
            "is the bottleneck, and no sibling link has room",
            "Demand exceeds capacity here. Restore or add links, or place the traffic so that less of it crosses them.",
            evidence if len(siblings) else (),
        )


def _typical(loads: Reals) -> float:
    """The median of the ports that carry real traffic, as idle ones would drag it to nothing."""
    return middle_of(loads[loads > 0.1 * np.fmax.reduce(loads, initial=0)])


def _finding(snapshot: Snapshot, port: int, verdict: _Verdict, pressure: float, tree: Tree) -> Finding:
    fabric, wiring, normal = snapshot.fabric, snapshot.wiring, snapshot.fabric.normal
    victims, peak, paused = tree.victims, fabric.peak[port], tree.pause_caused
    queued = "" if np.isnan(peak) else f", with {format_bytes(peak)} queued"
    where: dict[str, Any] = on_link(wiring, port)
    if verdict.kind == "incast":
        where |= {"key": wiring.target_of(port)}
    if verdict.kind == "overload" and wiring.cabled[port]:
        # The links of one group are short of capacity together.
        group = np.append(wiring.siblings(port), port)
        where |= {"key": ("group", *min(wiring.names.of(group)))}
        where |= {"ports": frozenset(wiring.names.of(wiring.with_peers(group)))}
    delay_ns = fabric.queue_delay_ns[port]
    return Finding(
        kind=verdict.kind,
        layer="fabric",
        severity="page" if paused >= 1 else "warn",
        **where,
        sample=fabric.sample(port, "ecn_marked_per_s", "depth_bytes"),
        summary=f"{wiring.label(port)} {verdict.because}{queued}{spread(victims)}.",
        action=verdict.action,
        evidence=measured(
            wiring,
            port,
            ("load", fabric.utilization[port], "fraction", normal("utilization")[port]),
            ("queue", peak, "B", normal("peak")[port]),
            ("queueing delay", delay_ns, "ns", delay_ns * normal("peak")[port] / peak if peak > 0 else np.nan),
            ("packets marked", fabric.ecn_fraction[port], "fraction", normal("ecn_fraction")[port]),
        )
        + verdict.evidence,
        query=pause_query(wiring, [port, *map(int, wiring.siblings(port)[:8] if verdict.evidence else ())]),
        victims=victims,
        missing=pause_caveats(snapshot, port),
        weight=pressure,
        least_clear_ns=_DCQCN_SWING_NS,
        proof=verdict.proof,
        drain=wiring.names[port] if verdict.kind == "slow_link" and wiring.cabled[port] else None,
    )


_KINDS = (
    FaultKind("incast", 130, ("fabric", "congestion")),
    FaultKind("overload", 140, ("fabric", "congestion")),
    FaultKind("ecmp_collision", 150, ("fabric", "congestion")),
)
DETECTOR = Detector(
    "congestion",
    Limits,
    (THROUGHPUT_SIGNALS, "queues.ecn_marked_packets|queues.peak_bytes|queues.depth_bytes"),
    detect,
    _KINDS,
    follows_pause=True,
)
