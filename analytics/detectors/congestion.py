"""`incast`, `ecmp_collision`, `overload` and `slow_link`: an egress that is backed up though nothing holds it.

Depth or marks alone are no fault. A port is a bottleneck only if it is full while the senders are not, or if it
queues traffic at a rate that it should carry with ease. A long sample averages bursts with idle time and can show
neither, so there a port that is newly congested is only a hint, until a job is seen to suffer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import Field

from analytics.diagnosis.finding import Detector, Finding, Moment, Proof, measured, on_link
from analytics.diagnosis.pause_graph import FULL
from analytics.diagnosis.wording import THROUGHPUT_SIGNALS, pause_caveats, pause_query, plural, spread
from fabricmodel.incident import Evidence, Kind
from fabricmodel.settings import Settings
from fabricmodel.topology import Floats
from fabricmodel.units import MS, format_bytes

# DCQCN empties and refills a congested queue in swings of up to a few milliseconds.
_DCQCN_SWING_NS = 5 * MS
# No sender keeps a link fuller than this without a queue behind it.
_NEVER_IDLE = 0.98
# A queue that grows at this share of line rate is fed by more than one sender; acknowledgements alone are far less.
_SURGE = 0.25


class Limits(Settings):
    busier_by: float = Field(1.35, gt=1)
    """A bottleneck is this much busier than the typical sender."""
    sibling_room_below: float = Field(0.7, gt=0, le=1)
    """A sibling link has room if it carries less than this share of the congested link's load."""
    widespread_above: float = Field(0.5, gt=0, le=1)
    """If more than this share of the busy ports are congested, congestion is how this fabric works."""
    chronic_above: float = Field(0.4, gt=0, le=1)
    """A port that is not full, and is normally congested in more than this share of its samples, is left alone."""


@dataclass(frozen=True)
class _Verdict:
    kind: Kind
    because: str
    action: str
    evidence: tuple[Evidence, ...] = ()
    proof: Proof = "pattern"


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    congested = np.flatnonzero(moment.pauses.congested & ~moment.pauses.crowded)
    if len(congested):
        context = _Context(moment, limits)
        yield from (
            _finding(moment, port, verdict) for port in map(int, congested) if (verdict := context.verdict(port))
        )


class _Context:
    """What the rest of the fabric is doing, to judge one port against."""

    def __init__(self, moment: Moment, limits: Limits) -> None:
        self.moment, self.limits, self.load = moment, limits, np.nan_to_num(moment.fabric.utilization)
        self.fabric, self.wiring, self.pauses = moment.fabric, moment.wiring, moment.pauses
        # Where hosts do not report, the ports toward them stand in: what is received was sent.
        hosts = self.wiring.on_host if self.load[self.wiring.on_host].any() else self.wiring.faces_host
        self.sender_load = _typical(np.where(hosts & ~self.pauses.congested, self.load, 0))
        self._congested_share: dict[tuple[int, int], float] = {}

    def verdict(self, port: int) -> _Verdict | None:
        fabric, load = self.fabric, self.load[port]
        speed, usual = np.fmin(fabric.speed_gbps[port], fabric.reported_gbps[port]), self.wiring.usual_speed_gbps[port]
        if speed < 0.75 * usual:
            return self._slow(port, f"runs at {speed:g} Gb/s where the links like it run at {usual:g}")
        if np.isnan(fabric.utilization[port]):
            return self._bottleneck(port) if self.pauses.pausing_devices[self.wiring.device[port]] else None
        ceiling, swings = self.moment.memory.ceiling[port], fabric.interval_ns < _DCQCN_SWING_NS
        # Samples that resolve DCQCN's swings often catch the marks just after the senders have backed off.
        top = ceiling if swings and load >= 0.6 * ceiling else load
        busier = top >= self.limits.busier_by * self.sender_load
        if swings and load >= 0.5 and self._surges(port):
            return self._bottleneck(port)
        if top >= FULL:
            alone = top >= _NEVER_IDLE and self._share_congested(port) <= self.limits.widespread_above
            return self._bottleneck(port) if busier or alone or self._holds_senders(port) else None
        if self._queue_outlasts_sample(port):
            because = f"sends only {ceiling:.0%} of its line rate with a full queue and no pause"
            return self._slow(port, because) if ceiling < FULL else None
        if (swings and ceiling >= FULL) or not self._newly_congested(port):
            return None
        if busier and load > 1.1 * self.moment.memory.normal("utilization")[port] * self._pace():
            return replace(self._bottleneck(port), proof="hint")
        return replace(self._slow(port, "queues traffic at a load that it used to carry with ease"), proof="hint")

    def _surges(self, port: int) -> bool:
        return bool(self.fabric.peak[port] - self.fabric.previous_depth[port] > _SURGE * self._could_send(port))

    def _could_send(self, port: int) -> float:
        """Bytes in one sample at line rate."""
        return float(self.fabric.speed_gbps[port]) / 8 * self.fabric.sample(port, "gbps").interval_ns

    def _holds_senders(self, port: int) -> bool:
        return any(
            (victim.paused_fraction or 0) >= self.pauses.settings.held_above for victim in self.pauses.victims(port)
        )

    def _newly_congested(self, port: int) -> bool:
        memory = self.moment.memory
        return bool(
            self.load[port] > 0
            and memory.settled[port]
            and memory.normal("congested")[port] <= self.limits.chronic_above
        )

    def _pace(self) -> float:
        """How much of their normal load the senders offer: a job that is held up sends less everywhere."""
        normal = _typical(np.where(self.wiring.on_host, np.nan_to_num(self.moment.memory.normal("utilization")), 0))
        return min(1, self.sender_load / normal) if normal else 1

    def _queue_outlasts_sample(self, port: int) -> bool:
        """Samples this short cannot hide a burst: a port with such a queue sends as fast as it is able."""
        fabric = self.fabric
        standing = np.fmin(fabric.depth[port], fabric.previous_depth[port])
        return bool(standing > 0.25 * self._could_send(port) * max(self.load[port], 0.05) and self.load[port] > 0)

    def _share_congested(self, port: int) -> float:
        """Of the other busy ports between the same tiers."""
        tiers = int(self.wiring.port_tier[port]), int(self.wiring.peer_tier[port])
        if tiers not in self._congested_share:
            alike = (self.wiring.port_tier == tiers[0]) & (self.wiring.peer_tier == tiers[1])
            busy = alike & (self.load >= 0.5 * _typical(np.where(alike, self.load, 0)))
            others = max(0, int((busy & self.pauses.congested).sum()) - 1)
            self._congested_share[tiers] = others / max(1, int(busy.sum()) - 1)
        return self._congested_share[tiers]

    def _slow(self, port: int, because: str) -> _Verdict:
        ends = " and ".join(self.wiring.label(end) for end in self.wiring.ends(port))
        return _Verdict("slow_link", because, f"Check the negotiated speed, lanes, optics and cable of {ends}.")

    def _bottleneck(self, port: int) -> _Verdict:
        wiring, load = self.wiring, self.load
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
        siblings = siblings[~self.fabric.down[siblings] & ~np.isnan(self.fabric.utilization[siblings])]
        spare = siblings[
            (load[siblings] < self.limits.sibling_room_below * load[port]) & ~self.pauses.congested[siblings]
        ]
        least = int(siblings[np.argmin(load[siblings])]) if len(siblings) else port
        evidence = measured(wiring, least, ("load of the emptiest sibling", load[least], "fraction", np.nan))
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
    if verdict.kind == "incast":
        where |= {"key": wiring.target_of(port)}
    if verdict.kind == "overload" and wiring.cabled[port]:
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
        weight=moment.pauses.pressure(port),
        least_clear_ns=_DCQCN_SWING_NS,
        proof=verdict.proof,
        drain=wiring.names[port] if verdict.kind == "slow_link" and wiring.cabled[port] else None,
    )


DETECTOR = Detector(
    "congestion", Limits, (THROUGHPUT_SIGNALS, "queues.ecn_marked_packets|queues.peak_bytes|queues.depth_bytes"), detect
)
