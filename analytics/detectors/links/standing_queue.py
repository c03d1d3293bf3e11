"""`slow_link`, where a port has a queue far more often than its load allows. It needs no baseline.

A port with a queue sends as fast as it is able. So a sound one is found with a queue in no more of its polls than the
share of its line rate that it sends, however bursty its traffic is.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import Field

from fabricscope.analytics.detectors.fabric.wording import THROUGHPUT_SIGNALS, pause_query
from fabricscope.analytics.detectors.finding import Detector, Finding, Snapshot, measured, on_link
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.analytics.state.topology.wiring import PortName
from fabricscope.model.settings import Settings

_LEAST_POLLS, _KEPT_POLLS, _CLEAR_POLLS = 20, 500, 40
# Some switches count a few cells in an idle queue.
_QUEUE_BYTES = 32_000
# In standard deviations, so that chance picks hardly one of a million busy ports.
_UNLIKELY = 5
# Polls that keep step with a job's bursts find a queue at many ports at once.
_MOST_AT_A_DEVICE = 2


class Limits(Settings):
    slow_below: float = Field(0.6, gt=0, lt=1)
    """A port is slow if it sends less than this share of its line rate while it has a queue."""


@dataclass
class _Tally:
    sampled_ns: int
    interval_ns: int
    polls: float = 0
    queued: float = 0
    """Those of them that found a queue."""
    loads: float = 0
    """The sum over those."""

    def add(self, sample: Sample, load: float) -> None:
        if self.polls and 2 * (sample.at_ns - self.sampled_ns) < sample.interval_ns:
            return
        kept = min(1, _KEPT_POLLS / max(1, self.polls))
        self.polls = kept * self.polls + max(1, round((sample.at_ns - self.sampled_ns) / sample.interval_ns))
        self.queued, self.loads = kept * self.queued + 1, kept * self.loads + load
        self.sampled_ns, self.interval_ns = sample.at_ns, sample.interval_ns

    def has_lapsed(self, now_ns: int) -> bool:
        return now_ns - self.sampled_ns > _CLEAR_POLLS * self.interval_ns

    @property
    def load(self) -> float:
        return self.loads / self.queued

    @property
    def pace(self) -> float:
        """The share of its line rate that it sends while it has a queue, or 1 if too little is known."""
        expected = self.polls * self.load
        by_chance = expected + _UNLIKELY * math.sqrt(max(1, expected * (1 - self.load)))
        return expected / self.queued if self.polls >= _LEAST_POLLS and self.queued > by_chance else 1


class _Tallies(dict[PortName, _Tally]):
    pass


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    fabric, wiring, tallies = snapshot.fabric, snapshot.wiring, snapshot.state(_Tallies)
    for name in [name for name, one in tallies.items() if one.has_lapsed(fabric.now_ns)]:
        del tallies[name]
    if not len(ports := fabric.where(lambda of: of.signal("depth_bytes") > _QUEUE_BYTES)):
        return
    load = fabric.utilization[ports]
    # Without marks, a depth that never moves is a watermark or a cached reading.
    moved = fabric.signal("depth_bytes")[ports] != fabric.previous_depth[ports]
    ports = ports[(moved | (fabric.ecn_fraction[ports] > 0)) & (fabric.paused[ports] == 0) & (load > 0)]
    slow = []
    for port, (at_ns, interval_ns) in zip(ports.tolist(), fabric.samples(ports, "depth_bytes").tolist(), strict=True):
        tally = tallies.setdefault(wiring.names[port], _Tally(at_ns, interval_ns))
        tally.add(Sample(at_ns, interval_ns), float(fabric.utilization[port]))
        slow += [(port, tally)] * (tally.pace < limits.slow_below)
    at_device = Counter(wiring.device[port] for port, _ in slow)
    for port, tally in slow:
        if at_device[wiring.device[port]] <= _MOST_AT_A_DEVICE:
            yield _finding(snapshot, port, tally)


def _finding(snapshot: Snapshot, port: int, tally: _Tally) -> Finding:
    wiring, share = snapshot.wiring, tally.queued / tally.polls
    ends = " and ".join(wiring.label(end) for end in wiring.ends(port))
    return Finding(
        kind="slow_link",
        layer="fabric",
        severity="warn",
        **on_link(wiring, port),
        sample=Sample(tally.sampled_ns, tally.interval_ns),
        summary=f"{wiring.label(port)} sends only about {tally.pace:.0%} of its line rate while it has a queue.",
        action=f"Check the negotiated speed, lanes, optics and cable of {ends}, and whether a shaper is set there.",
        evidence=measured(
            wiring,
            port,
            ("polls that found a queue", share, "fraction", tally.load),
            ("load", tally.load, "fraction", math.nan),
        ),
        query=pause_query(wiring, [port]),
        least_clear_ns=int(min(_CLEAR_POLLS, 5 / share) * tally.interval_ns),
        onset_ns=tally.sampled_ns - int(tally.polls * tally.interval_ns),
        proof="pattern",
        drain=wiring.names[port] if wiring.cabled[port] else None,
    )


DETECTOR = Detector("standing_queue", Limits, (THROUGHPUT_SIGNALS, "queues.depth_bytes"), detect)
