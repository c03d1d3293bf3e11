"""Each port's measures, from what both ends of its link say. They are kept, and renewed only where an end changed."""

from typing import Any, NamedTuple

import numpy as np

from fabricscope.analytics.state.arrays import Records, extended
from fabricscope.analytics.state.ports.prefetch import AHEAD, prefetch
from fabricscope.model.jit import compiled, inlined
from fabricscope.model.topology import Ints, Mask

_LONGEST_PAUSE_BITS = 65_535 * 512
# Without a speed, assume a fast port: a frame holds it least, and its queue drains soonest.
_FAST_GBPS = np.float32(400)
_NAN = np.float32(np.nan)
_LOADED = np.float32(0.9)
_IN_PAUSE, _QUEUEING, _IS_LOADED, _DOWN, _TROUBLED, _SAID_UP = (1 << bit for bit in range(6))

_REALS = (
    *("nominal_gbps", "speed_gbps", "reported_gbps", "gbps", "lossless_gbps", "utilization", "timed_pause", "paused"),
    *("pausing", "peak", "ecn_fraction", "queue_delay_ns"),
)
# `version` counts, round and round, how often the port was measured. `flags` has a bit for each of `Flags`. `calm` is
# `_calm` of its queues if neither end was disturbed, and else 0. `has_state` says that `ports` has a row of it.
_MARKS = ("version", np.uint8), ("flags", np.uint8), ("calm", np.uint8), ("has_state", np.bool_)
_MEASURES = np.dtype([*((name, np.float32) for name in _REALS), *_MARKS], align=True)
NO_MEASURES = np.array([(*(np.nan,) * len(_REALS), 0, 0, 0, False)], _MEASURES)


class Flags(NamedTuple):
    """All that a snapshot scans, at a byte a port. The measures themselves are only looked up."""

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
def measure_calm(
    read: Records, queues: Records, ports: Records, deep_ns: int, measures: Records, flags: Flags, changed: Mask
) -> None:
    """For ports whose queues were just `read`. On a link that stays free of pause and drops, as most do, only the
    port's own load can have changed. The other links are marked as `changed`, for `measure_links`."""
    queueing, loaded = flags.queueing, flags.loaded
    for nth in range(len(read)):
        prefetch(measures, read[min(nth + 2 * AHEAD, len(read) - 1)])
        soon = np.uint32(read[min(nth + AHEAD, len(read) - 1)])
        if measures[soon].has_state:
            prefetch(ports, soon)
        port = np.uint32(read[nth])
        out, own = measures[port], queues[port]
        if not out.calm or out.calm != _calm(own):
            changed[port >> 1] = True
            continue
        sent = _first(ports[port].tx_gbps, own.gbps) if out.has_state else own.gbps
        now = out.flags & ~(_QUEUEING | _IS_LOADED) | _measure_load(out, own, sent, deep_ns)
        out.version += 1
        if now != out.flags:
            out.flags, queueing[port], loaded[port] = now, now & _QUEUEING, now & _IS_LOADED
        if out.utilization > 1:
            changed[port >> 1] = True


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
        waits = (state.xmit_wait_per_s > 0) | (far.xmit_wait_per_s > 0)
        calm = _calm(queues[a]), _calm(queues[b])
        both_calm = not (waits | _disturbed(queues[a]) | _disturbed(queues[b]))
        for end, port in enumerate((a, b)):
            own, pausing = measures[port], held[end]
            if np.isnan(pausing):
                pausing = _first(queues[port].pausing_fraction, _held_by(queues[port].pfc_tx_per_s, own.speed_gbps))
            own.pausing, now = pausing, bits[end] | _IN_PAUSE * ((pausing > 0) | (own.paused > 0))
            own.version, own.calm = own.version + 1, calm[end] * (both_calm & ~(own.utilization > 1))
            if now != own.flags:
                own.flags, in_pause[port], queueing[port] = now, now & _IN_PAUSE, now & _QUEUEING
                loaded[port], down[port] = now & _IS_LOADED, now & _DOWN
                troubled[port], said_up[port] = now & _TROUBLED, now & _SAID_UP


@inlined
def _measure(out: Any, own: Any, state: Any, peer: Any, peer_state: Any, outdated_ns: float, deep_ns: int) -> int:
    """Of one end, from the records of its queues and state and of its peer's. Returns its flags but the first."""
    reported = out.reported_gbps = np.fmin(_positive(state.speed_gbps), _positive(peer_state.speed_gbps))
    speed = out.speed_gbps = _first(out.nominal_gbps, reported)
    load = _measure_load(out, own, _first(_first(state.tx_gbps, own.gbps), peer_state.rx_gbps), deep_ns)
    down = _says_down(state, peer_state, outdated_ns) or _says_down(peer_state, state, outdated_ns)
    was_held = out.paused > 0
    out.paused = out.timed_pause = _timed_pause(own, peer, out.lossless_gbps / speed)
    if np.isnan(out.paused):
        out.paused = _estimated_pause(own, peer, state.xmit_wait_per_s, out.lossless_gbps, speed, was_held and not down)
    damaged = (own.drops > 0) | (state.errors > 0) | (state.uncorrected > 0) | (state.transitions > 0)
    return int(load | _DOWN * down | _TROUBLED * (damaged | (reported < out.nominal_gbps)) | _SAID_UP * (state.up == 1))


@inlined
def _measure_load(out: Any, own: Any, sent: float, deep_ns: int) -> int:
    # Queues are often polled more slowly than ports, and no class sends more than its port.
    out.gbps, out.lossless_gbps, out.utilization = sent, np.fmin(own.lossless_gbps, sent), sent / out.speed_gbps
    out.peak, marking = own.peak_bytes, own.ecn_marked_per_s > 0
    out.queue_delay_ns = own.peak_bytes * np.float32(8) / _first(out.speed_gbps, _FAST_GBPS)
    out.ecn_fraction = own.ecn_fraction if marking else own.ecn_marked_per_s
    return int(_QUEUEING * (marking | (out.queue_delay_ns >= deep_ns)) | _IS_LOADED * (out.utilization >= _LOADED))


@inlined
def _calm(own: Any) -> int:
    """0 unless the queues show neither pause nor drops, and cannot be stuck. Then, which signs of pause they report."""
    paused, pausing, received, sent = own.paused_fraction, own.pausing_fraction, own.pfc_rx_per_s, own.pfc_tx_per_s
    moving = (own.lossless_gbps >= 0) & ((paused == 0) | ~(own.depth_bytes > 0))
    signs = 16 | (paused == 0) << 3 | (pausing == 0) << 2 | (received == 0) << 1 | (sent == 0)
    return int(signs * (moving & ~_disturbed(own)))


@inlined
def _disturbed(own: Any) -> bool:
    pause = (own.paused_fraction > 0) | (own.pausing_fraction > 0) | (own.pfc_rx_per_s > 0) | (own.pfc_tx_per_s > 0)
    return bool(pause | (own.drops > 0))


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
def _estimated_pause(own: np.record, peer: np.record, waits: float, gbps: float, speed: float, was_held: bool) -> float:
    """The most that the frames counted could have held it."""
    frames, idle = np.fmax(own["pfc_rx_per_s"], peer["pfc_tx_per_s"]), 1 - min(max(_first(gbps / speed, 0), 0), 1)
    if np.isnan(frames):
        # InfiniBand has no pause. The length of a wait tick varies by chip; it is taken as the time of 8 bytes.
        return np.minimum(waits * 64 / (speed * 1e9), idle)
    # One frame can hold a port until it is released, so a full queue that has sent nothing since is held too.
    stuck = gbps == 0 and own["depth_bytes"] > 0 and own["previous_depth"] > 0 and was_held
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
