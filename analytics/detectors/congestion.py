"""`incast`, `ecmp_collision`, `overload` and `slow_link`: an egress that is backed up though nothing holds it.

Depth or marks alone are no fault. A port is a bottleneck only if it is full while the senders are not, or if it
queues traffic at a rate that it should carry with ease.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from analytics.diagnosis.finding import Detector, Finding, Moment, measured, on_link
from analytics.diagnosis.wording import THROUGHPUT_SIGNALS, pause_caveats, pause_query, plural, spread
from fabricmodel.incident import Evidence, Kind
from fabricmodel.settings import Settings
from fabricmodel.topology import Floats
from fabricmodel.units import MS, format_bytes

# DCQCN empties and refills a congested queue in swings of up to a few milliseconds.
_DCQCN_SWING_NS = 3 * MS


class Limits(Settings):
    full_above: float = Field(0.85, gt=0, le=1)
    """A port that sends more of its line rate than this is full."""
    busier_by: float = Field(1.35, gt=1)
    """Samples too long to show a full port show a bottleneck as this much busier than the ports like it."""
    sibling_room_below: float = Field(0.7, gt=0, le=1)
    """A sibling link has room if it carries less than this share of the congested link's load."""
    widespread_above: float = Field(0.5, gt=0, le=1)
    """If more than this share of the busy ports are congested, congestion is how this fabric works."""


@dataclass(frozen=True)
class _Verdict:
    kind: Kind
    because: str
    action: str
    evidence: tuple[Evidence, ...] = ()


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    congested = np.flatnonzero(moment.pauses.congested)
    if not len(congested):
        return
    load = np.nan_to_num(moment.fabric.utilization)
    context = _Context(moment, limits, load)
    for port in map(int, congested):
        if verdict := context.verdict(port):
            yield _finding(moment, port, verdict)


class _Context:
    """What the rest of the fabric is doing, to judge one port against."""

    def __init__(self, moment: Moment, limits: Limits, load: Floats) -> None:
        self.moment, self.limits, self.load = moment, limits, load
        self.fabric, self.wiring = moment.fabric, moment.wiring
        self.congested = moment.pauses.congested
        sent = np.where(self.wiring.on_host, load, 0)
        self.sender_load = _typical(sent)
        self._alike: dict[tuple[int, int], tuple[float, float]] = {}

    def verdict(self, port: int) -> _Verdict | None:
        wiring, fabric, limits = self.wiring, self.fabric, self.limits
        speed, usual = np.fmin(fabric.speed_gbps[port], fabric.reported_gbps[port]), wiring.usual_speed_gbps[port]
        if speed < 0.75 * usual:
            return self._slow(port, f"runs at {speed:g} Gb/s where the links like it run at {usual:g}")
        if np.isnan(fabric.utilization[port]):
            held = self.moment.pauses.victims(port) or self.moment.pauses.pausing_devices[wiring.device[port]]
            return self._bottleneck(port) if held else None
        typical, share_congested = self._ports_like(port)
        ceiling = self.moment.memory.ceiling[port]
        pausing = bool(self.moment.pauses.victims(port))
        stands_out = share_congested <= limits.widespread_above
        if ceiling >= limits.full_above:
            full = self.load[port] >= limits.full_above
            outruns_senders = self.load[port] >= min(0.98, limits.busier_by * self.sender_load)
            return (
                self._bottleneck(port)
                if full
                and (pausing or outruns_senders)
                and (stands_out or pausing or self.load[port] >= limits.busier_by * self.sender_load)
                else None
            )
        if self._queue_outlasts_sample(port):
            return self._slow(port, f"sends only {ceiling:.0%} of its line rate with a full queue and no pause")
        if self.load[port] >= limits.busier_by * (self.sender_load or typical):
            return self._bottleneck(port)
        if stands_out and self.load[port] > 0:
            return self._slow(port, "queues traffic at a load that the links like it carry with ease")
        return None

    def _queue_outlasts_sample(self, port: int) -> bool:
        """Samples this short cannot hide a burst: a port with such a queue sends as fast as it is able."""
        fabric = self.fabric
        sent_bytes = fabric.gbps[port] / 8 * fabric.sample(port, "gbps").interval_ns
        return bool(np.fmin(fabric.depth[port], fabric.previous_depth[port]) > 0.25 * sent_bytes > 0)

    def _ports_like(self, port: int) -> tuple[float, float]:
        """The typical load of the busy ports between the same tiers, and the share of them that are congested."""
        tiers = int(self.wiring.port_tier[port]), int(self.wiring.peer_tier[port])
        if tiers not in self._alike:
            alike = (self.wiring.port_tier == tiers[0]) & (self.wiring.peer_tier == tiers[1])
            typical = _typical(np.where(alike, self.load, 0))
            busy = alike & (self.load >= 0.5 * typical)
            others = max(0, int((busy & self.congested).sum()) - 1)
            self._alike[tiers] = typical, others / max(1, int(busy.sum()) - 1)
        return self._alike[tiers]

    def _slow(self, port: int, because: str) -> _Verdict:
        ends = " and ".join(self.wiring.label(end) for end in self.wiring.ends(port))
        return _Verdict("slow_link", because, f"Check the negotiated speed, lanes, optics and cable of {ends}.")

    def _bottleneck(self, port: int) -> _Verdict:
        wiring, load = self.wiring, self.load
        if wiring.faces_host[port] or not wiring.cabled[port]:
            target = wiring.devices[wiring.peer_device[port]] if wiring.cabled[port] else "its receiver"
            return _Verdict(
                "incast",
                f"is the bottleneck of several senders converging on {target}",
                f"No part has failed. Find what sends to {target} all at once, and pace or spread it.",
            )
        siblings = wiring.siblings(port)
        siblings = siblings[~self.fabric.down[siblings] & ~np.isnan(self.fabric.utilization[siblings])]
        spare = siblings[(load[siblings] < self.limits.sibling_room_below * load[port]) & ~self.congested[siblings]]
        least = int(siblings[np.argmin(load[siblings])]) if len(siblings) else port
        evidence = measured(wiring, least, ("load of the emptiest sibling", load[least], "fraction", load[port]))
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


def _typical(load: Floats) -> float:
    """The median of the ports that carry real traffic, as idle ones would drag it to nothing."""
    active = load[load > 0.1 * load.max()]
    return float(np.median(active)) if len(active) else 0.0


def _finding(moment: Moment, port: int, verdict: _Verdict) -> Finding:
    fabric, wiring, normal = moment.fabric, moment.wiring, moment.memory.normal
    victims = moment.pauses.victims(port)
    peak, paused = fabric.peak[port], sum(victim.paused_fraction or 0 for victim in victims)
    queued = "" if np.isnan(peak) else f", with {format_bytes(peak)} queued"
    where: dict[str, Any] = on_link(wiring, port)
    if verdict.kind == "overload":
        # The links of one group are short of capacity together.
        group = [port, *map(int, wiring.siblings(port))]
        where |= {"key": ("group", *min(wiring.names[one] for one in group))}
        where |= {"ports": frozenset(wiring.names[end] for one in group for end in wiring.ends(one))}
    delay_ns = moment.pauses.queue_delay_ns[port]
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
        missing=pause_caveats(moment, port),
        weight=1 + np.nan_to_num(fabric.ecn_fraction[port]) + min(1, np.nan_to_num(delay_ns) / MS) + paused,
        least_clear_ns=_DCQCN_SWING_NS,
        judge_by_jobs=True,
        drain=wiring.names[port] if verdict.kind == "slow_link" and wiring.cabled[port] else None,
    )


DETECTOR = Detector(
    "congestion", Limits, (THROUGHPUT_SIGNALS, "queues.ecn_marked_packets|queues.peak_bytes|queues.depth_bytes"), detect
)
