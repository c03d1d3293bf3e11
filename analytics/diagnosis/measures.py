"""Each port's measures, from what both ends of its link say. They are kept, and renewed only where an end changed."""

from typing import Any, NamedTuple

import numpy as np

from analytics.diagnosis.arrays import Records, extended
from analytics.diagnosis.prefetch import AHEAD, prefetch
from fabricmodel.jit import compiled, inlined
from fabricmodel.topology import Ints, Mask

_LONGEST_PAUSE_BITS = 65_535 * 512
# Without a speed, assume a fast port: a frame holds it least, and its queue drains soonest.
_FAST_GBPS = np.float32(400)
_NAN = np.float32(np.nan)
LOADED = 0.9

_REALS = (
    *("nominal_gbps", "speed_gbps", "reported_gbps", "gbps", "lossless_gbps", "utilization", "timed_pause", "paused"),
    *("pausing", "peak", "ecn_fraction", "queue_delay_ns"),
)
# `flags` has a bit for each of `Flags`. `has_state` spares reading `ports` where no row of it has come, and `version`
# counts, round and round, how often the link was measured.
_MARKS = ("version", np.uint16), ("flags", np.uint8), ("has_state", np.bool_)
_MEASURES = np.dtype([*((name, np.float32) for name in _REALS), *_MARKS], align=True)
NO_MEASURES = np.array([(*(np.nan,) * len(_REALS), 0, 0, False)], _MEASURES)


class Flags(NamedTuple):
    """All that a moment scans, at a byte a port. The measures themselves are only looked up."""

    in_pause: Mask
    """Paused or pausing, however little."""
    queueing: Mask
    """Marking, or with a deep queue."""
    loaded: Mask
    down: Mask
    troubled: Mask
    said_up: Mask

    @classmethod
    def empty(cls) -> "Flags":
        return cls._make(np.empty(0, np.bool_) for _ in cls._fields)

    def extended(self, size: int) -> "Flags":
        return Flags(*(extended(one, size, False) for one in self))


@compiled
def measure_links(
    links: Ints,
    n_cabled: int,
    queues: Records,
    ports: Records,
    no_queues: Records,
    no_port: Records,
    outdated_ns: float,
    deep_ns: int,
    measures: Records,
    flags: Flags,
) -> None:
    """Link `i` has the ports `2i` and `2i + 1`. From `n_cabled` on, those are two ports without a peer."""
    in_pause, queueing, loaded, down, troubled, said_up = flags
    nobody, nothing = no_queues[0], no_port[0]
    for nth in range(len(links)):
        soon = 2 * links[min(nth + AHEAD, len(links) - 1)]
        prefetch(queues, soon)
        prefetch(queues, soon + 1)
        prefetch(measures, soon)
        prefetch(measures, soon + 1)
        soon = 2 * links[min(nth + AHEAD // 2, len(links) - 1)]
        if measures[np.uint64(soon)].has_state:
            prefetch(ports, soon)
            prefetch(ports, soon + 1)
        a, b = np.uint64(2 * links[nth]), np.uint64(min(2 * links[nth] + 1, len(queues) - 1))
        one, other = measures[a], measures[b]
        state, far = ports[a] if one.has_state else nothing, ports[b] if other.has_state else nothing
        if 2 * links[nth] < n_cabled:
            bits = (
                _measure(one, queues[a], state, queues[b], far, outdated_ns, deep_ns),
                _measure(other, queues[b], far, queues[a], state, outdated_ns, deep_ns),
            )
            held = other.paused, one.paused
        else:
            bits = (
                _measure(one, queues[a], state, nobody, nothing, outdated_ns, deep_ns),
                _measure(other, queues[b], far, nobody, nothing, outdated_ns, deep_ns),
            )
            held = _NAN, _NAN
        for end, port in enumerate((a, b)):
            own, pausing = measures[port], held[end]
            if np.isnan(pausing):
                pausing = _first(queues[port].pausing_fraction, _held_by(queues[port].pfc_tx_per_s, own.speed_gbps))
            own.pausing, now = pausing, bits[end] | (pausing > 0) | (own.paused > 0)
            own.version += 1
            if now != own.flags:
                own.flags, in_pause[port], queueing[port], loaded[port] = now, now & 1, now & 2, now & 4
                down[port], troubled[port], said_up[port] = now & 8, now & 16, now & 32


@inlined
def _measure(out: Any, own: Any, state: Any, peer: Any, peer_state: Any, outdated_ns: float, deep_ns: int) -> int:
    """Of one end, from the records of its queues and state and of its peer's. Returns its flags but the first."""
    reported = out.reported_gbps = np.fmin(_positive(state.speed_gbps), _positive(peer_state.speed_gbps))
    speed = out.speed_gbps = _first(out.nominal_gbps, reported)
    sent = out.gbps = _first(_first(state.tx_gbps, own.gbps), peer_state.rx_gbps)
    # Queues are often polled more slowly than ports, and no class sends more than its port.
    lossless = out.lossless_gbps = np.fmin(own.lossless_gbps, sent)
    out.utilization = sent / speed
    down = _says_down(state, peer_state, outdated_ns) or _says_down(peer_state, state, outdated_ns)
    held = out.timed_pause = _timed_pause(own, peer, lossless / speed)
    if np.isnan(held):
        held = _estimated_pause(own, peer, state.xmit_wait_per_s, lossless, speed, down)
    out.paused, out.peak, marking = held, own.peak_bytes, own.ecn_marked_per_s > 0
    out.queue_delay_ns = own.peak_bytes * np.float32(8) / _first(speed, _FAST_GBPS)
    out.ecn_fraction = own.ecn_fraction if marking else own.ecn_marked_per_s
    damaged = (own.drops > 0) | (state.errors > 0) | (state.uncorrected > 0) | (state.transitions > 0)
    queueing, troubled = marking | (out.queue_delay_ns >= deep_ns), damaged | (reported < out.nominal_gbps)
    return int(
        queueing << 1 | (out.utilization >= np.float32(LOADED)) << 2 | down << 3 | troubled << 4 | (state.up == 1) << 5
    )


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
def _first(value: float, otherwise: Any) -> Any:
    return otherwise if np.isnan(value) else value


@compiled
def _positive(value: float) -> Any:
    return value if value > 0 else _NAN
