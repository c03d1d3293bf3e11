"""The parts to repair: how often each failed, whether it is getting worse, what it cost, and what to do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fabricscope.analytics.review.losses import Ledger
from fabricscope.analytics.review.places import OF_A_RECEIVER, End, PartType, Place
from fabricscope.analytics.review.stretches import Span, Stretches
from fabricscope.analytics.review.transceivers import Transceiver
from fabricscope.analytics.review.wear import Count, Trend, trend_of
from fabricscope.analytics.sql.window import Window
from fabricscope.model.incident import SEVERITY_RANK, Incident, Record

_REPEATED = 3
_OPEN_QUESTIONS = ("hang", "straggler", "idle_link")
_FOR_A_REPEATER: dict[PartType, str] = {
    "link": "Replace its cable and the optics at both ends. If that has been done, move it to other ports.",
    "nic": "Check its firmware and its PCIe link, and have the NIC replaced.",
    "gpu": "Take it out of service, and have the GPU tested and replaced.",
    "host": "Take the server out of service, and test it under load before it runs jobs again.",
    "switch": "Check its power, cooling and software, and have it replaced if they are sound.",
}
_FOR_ONE: dict[PartType, str] = {
    "link": "Check its cable and the optics at both ends: clean and reseat them, and replace them if it goes on.",
    "nic": "Look in the host's kernel log, and check the NIC's firmware and PCIe link. Replace it if it fails again.",
    "gpu": "Run the vendor's diagnostics on it, and have it replaced if they fail or the fault returns.",
    "host": "Look in its kernel log and run its diagnostics before the next long job.",
    "switch": "Find out from its log why it went down.",
}
_WORST_FIRST: tuple[Trend | None, ...] = ("rising", "steady", None, "falling")


class Part(Record):
    name: str
    type: PartType
    device: str
    port: str | None
    gpu: int | None
    peer_device: str | None
    peer_port: str | None
    incidents: int
    episodes: int
    """Times that it failed in the period. One that goes on from before counts."""
    relapses: int
    """Those of them that began in the period, and were not its first in the store."""
    trend: Trend | None
    """The second half of the period against the first."""
    gpu_hours_lost: float | None
    unmeasured: int
    harm: float
    is_open: bool
    last_seen_ns: int
    kinds: tuple[str, ...]
    incident_ids: tuple[str, ...]
    """Newest first."""
    evidence: tuple[str, ...]
    counts: tuple[Count, ...]
    transceivers: tuple[Transceiver, ...]
    advice: str


def _by_harm(part: Part) -> tuple[float, float]:
    return -(part.gpu_hours_lost or 0), -part.harm


ORDERS: dict[str, Callable[[Part], tuple[Any, ...]]] = {
    "relapses": lambda part: (-part.relapses, _WORST_FIRST.index(part.trend), *_by_harm(part), part.name),
    "trend": lambda part: (_WORST_FIRST.index(part.trend), -part.relapses, *_by_harm(part), part.name),
    "harm": lambda part: (*_by_harm(part), -part.relapses, part.name),
}


def describe(
    place: Place,
    history: Sequence[Incident],
    span: Span,
    window: Window,
    ledger: Ledger,
    counts: Mapping[End, Sequence[Count]],
    transceivers: Mapping[End, Transceiver],
) -> Part:
    """`history` is all its incidents, oldest first, of which at least one showed in the span."""
    stretches = [Stretches(one) for one in history]
    shares = [(one, share) for one, times in zip(history, stretches, strict=True) if (share := times.share_in(span))]
    current = [one for one, _ in shares]
    middle_ns = window.start_ns + window.length_ns // 2
    earlier, later = (
        sum(one.begun_in(half) for one in stretches)
        for half in (Span(span.start_ns, middle_ns), Span(middle_ns, span.end_ns))
    )
    under_way = sum(
        one.start_ns < span.start_ns and one.share_in(Span(span.start_ns, span.start_ns + 1)) > 0 for one in stretches
    )
    relapses = earlier + later - (history[0].start_ns >= span.start_ns)
    counted = tuple(one for end in place.ends for one in counts.get(end, ()))
    trends = {trend_of(earlier, later, earlier + later), *(one.trend for one in counted)} - {None}
    loss, latest = ledger.of(current).total(span), max(current, key=lambda one: one.last_seen_ns)
    gravest = max(current, key=lambda one: (SEVERITY_RANK[one.severity], one.last_seen_ns))
    return Part(
        name=str(place),
        **place._asdict(),
        **dict(loss),
        episodes=earlier + later + under_way,
        relapses=relapses,
        trend=min(trends, key=_WORST_FIRST.index, default=None),
        harm=sum(one.harm * share for one, share in shares),
        is_open=any(one.state == "open" for one in current),
        last_seen_ns=latest.last_seen_ns,
        kinds=tuple(dict.fromkeys(one.kind for one in reversed(current))),
        incident_ids=tuple(one.id for one in reversed(current)),
        evidence=tuple(dict.fromkeys([gravest.summary, latest.summary])),
        counts=counted,
        transceivers=tuple(transceivers[end] for end in place.ends if end in transceivers),
        advice=_advice(place, current, relapses),
    )


def _advice(place: Place, incidents: Sequence[Incident], relapses: int) -> str:
    """For a repair. An incident's own is for the moment, and stands where its cause may be no hardware at all."""
    unclear = (*_OPEN_QUESTIONS, *(OF_A_RECEIVER if place.type == "link" else ()))  # no cable sends pause
    if all(one.layer == "unknown" or one.kind in unclear or one.key[:1] == ("sockets",) for one in incidents):
        return incidents[-1].action
    if relapses + 1 >= _REPEATED:
        return f"It keeps failing. {_FOR_A_REPEATER[place.type]}"
    return _FOR_ONE[place.type]
