"""Each port's measures, from what both ends of its link say. They are kept, and renewed only where an end changed."""

from typing import NamedTuple

import numpy as np

from analytics.diagnosis.arrays import Reals, Records, extended
from analytics.diagnosis.prefetch import AHEAD, prefetch
from fabricmodel.jit import compiled
from fabricmodel.topology import Floats, Ints, Mask

_LONGEST_PAUSE_BITS = 65_535 * 512
# Without a speed, assume a fast port: a frame holds it least, and its queue drains soonest.
_FAST_GBPS = 400


class Measures(NamedTuple):
    """Those that every moment scans, each in an array of its own."""

    speed_gbps: Reals
    gbps: Reals
    utilization: Reals
    paused: Reals
    pausing: Reals
    peak: Reals
    ecn_fraction: Reals
    queue_delay_ns: Reals
    marking: Mask
    down: Mask
    troubled: Mask
    said_up: Mask

    @classmethod
    def empty(cls) -> "Measures":
        return cls._make(np.empty(0, bool if kind is Mask else np.float32) for kind in cls.__annotations__.values())

    def extended(self, size: int) -> "Measures":
        arrays: list[Records] = list(self)
        return Measures(*(extended(one, size, False if one.dtype == np.bool_ else np.nan) for one in arrays))


NO_DETAILS = np.full(1, np.nan, [(name, np.float32) for name in ("reported_gbps", "lossless_gbps", "timed_pause")])
"""The measures that are only looked up."""


@compiled
def measure_links(
    links: Ints,
    n_cabled: int,
    nominal: Floats,
    queues: Records,
    ports: Records,
    no_queues: Records,
    no_port: Records,
    outdated_ns: float,
    out: Measures,
    details: Records,
) -> None:
    """Link `i` has the ports `2i` and `2i + 1`. From `n_cabled` on, those are two ports without a peer."""
    speed_gbps, gbps, utilization, paused, pausing, peak, ecn_fraction, delay_ns, marking, down, troubled, said_up = out
    for nth, link in enumerate(links):
        soon = 2 * links[min(nth + AHEAD, len(links) - 1)]
        for end in (soon, soon + 1):
            prefetch(queues, end)
            prefetch(ports, end)
        prefetch(details, soon)
        prefetch(nominal, soon)
        for column in (speed_gbps, gbps, utilization, paused, pausing, peak, ecn_fraction, delay_ns):
            prefetch(column, soon)
        cabled, ends = 2 * link < n_cabled, range(2 * link, min(2 * link + 2, len(queues)))
        for port in ends:
            own, state, detail = queues[port], ports[port], details[port]
            peer, peer_state = (queues[port ^ 1], ports[port ^ 1]) if cabled else (no_queues[0], no_port[0])
            detail.reported_gbps = np.fmin(_positive(state.speed_gbps), _positive(peer_state.speed_gbps))
            speed = speed_gbps[port] = _first(nominal[port], detail.reported_gbps)
            sent = gbps[port] = _first(_first(state.tx_gbps, own.gbps), peer_state.rx_gbps)
            # Queues are often polled more slowly than ports, and no class sends more than its port.
            detail.lossless_gbps = np.fmin(own.lossless_gbps, sent)
            utilization[port] = sent / speed
            down[port] = _says_down(state, peer_state, outdated_ns) or _says_down(peer_state, state, outdated_ns)
            held = detail.timed_pause = _timed_pause(own, peer, detail.lossless_gbps / speed)
            if np.isnan(held):
                held = _estimated_pause(own, peer, state.xmit_wait_per_s, detail.lossless_gbps, speed, down[port])
            paused[port], peak[port] = held, own.peak_bytes
            delay_ns[port] = own.peak_bytes * 8 / _first(speed, _FAST_GBPS)
            marking[port], said_up[port] = own.ecn_marked_per_s > 0, state.up == 1
            ecn_fraction[port] = own.ecn_fraction if own.ecn_marked_per_s > 0 else own.ecn_marked_per_s
            damaged = own.drops > 0 or state.errors > 0 or state.uncorrected > 0 or state.transitions > 0
            troubled[port] = damaged or detail.reported_gbps < nominal[port]
        for port in ends:
            held = paused[port ^ 1] if cabled else np.nan
            if np.isnan(held):
                held = _first(queues[port].pausing_fraction, _held_by(queues[port].pfc_tx_per_s, speed_gbps[port]))
            pausing[port] = held


@compiled
def _says_down(end: np.record, peer: np.record, outdated_ns: float) -> bool:
    """Unless the other end has said otherwise since."""
    return end["last_up"] == 0 and not (peer["last_up"] == 1 and peer["up_heard_ns"] - end["up_heard_ns"] > outdated_ns)


@compiled
def _timed_pause(own: np.record, peer: np.record, load: float) -> float:
    ours, theirs = own["paused_fraction"], peer["pausing_fraction"]
    # An end that is polled far more often knows the present better.
    if not np.isnan(theirs) and 0 < 3 * peer["pausing_every_ns"] < own["paused_every_ns"]:
        return theirs
    # Where the two ends' clocks differ, the peer's word can contradict what the port has just sent.
    return ours if theirs + load > 1.1 else np.fmax(ours, theirs)


@compiled
def _estimated_pause(own: np.record, peer: np.record, waits: float, gbps: float, speed: float, down: bool) -> float:
    """The most that the frames counted could have held it."""
    frames, idle = np.fmax(own["pfc_rx_per_s"], peer["pfc_tx_per_s"]), 1 - min(max(_first(gbps / speed, 0), 0), 1)
    if np.isnan(frames):
        # InfiniBand has no pause. The length of a wait tick varies by chip; it is taken as the time of 8 bytes.
        return np.minimum(waits * 64 / (speed * 1e9), idle)
    # One frame can hold a port until it is released, so a full queue that sends nothing is held too.
    stuck = gbps == 0 and own["depth_bytes"] > 0 and own["previous_depth"] > 0 and not down
    return 1.0 if stuck else min(_held_by(frames, speed), idle)


@compiled
def _held_by(frames_per_s: float, speed: float) -> float:
    return np.minimum(frames_per_s * _LONGEST_PAUSE_BITS / (_first(speed, _FAST_GBPS) * 1e9), 1.0)


@compiled
def _first(value: float, otherwise: float) -> float:
    return otherwise if np.isnan(value) else value


@compiled
def _positive(value: float) -> float:
    return value if value > 0 else np.nan
