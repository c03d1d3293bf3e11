"""What each port and device says of itself, worked out again only where a sample is new or has just grown stale."""

from typing import Any

import numpy as np

from fabricscope.analytics.state.arrays import Reals, Records
from fabricscope.analytics.state.ports.polling import COUNT, LEVEL, PEAK, RATE, SETTLED_GAPS
from fabricscope.analytics.state.ports.prefetch import AHEAD, prefetch
from fabricscope.analytics.state.ports.signals import END
from fabricscope.ingest.counters.series import NEVER
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Ints, Mask

# A value stands for this many of its own intervals: enough for one lost sample and some jitter.
FRESH_INTERVALS = 2.5
_FRESH_HALVES = int(2 * FRESH_INTERVALS)

QUEUE_SIGNALS = {
    **dict.fromkeys(("gbps", "paused_fraction", "pausing_fraction", "pfc_rx_per_s", "pfc_tx_per_s"), RATE),
    "ecn_fraction": LEVEL,
    "ecn_marked_per_s": RATE,
    "drops": COUNT,
    "depth_bytes": LEVEL,
    "peak_bytes": PEAK,
}
REMEMBERED = ("depth_bytes", "peak_bytes")
_GBPS, _PAUSED, _PAUSING, _PFC_RX, _PFC_TX, _ECN, _MARKS, _DROPS, _DEPTH, _PEAK = range(10)
_PREVIOUS_DEPTH, _PREVIOUS_PEAK = 10, 11
PFC_SIGNALS = slice(_PAUSED, _PFC_TX + 1)
PORT_SIGNALS = {
    "up": LEVEL,
    "speed_gbps": LEVEL,
    "rx_gbps": RATE,
    "tx_gbps": RATE,
    "errors": COUNT,
    "uncorrected": COUNT,
    "transitions": COUNT,
    "xmit_wait_per_s": RATE,
}
_UP, _SPEED, _RX, _TX, _ERRORS, _UNCORRECTED, _TRANSITIONS, _WAIT = range(8)


def still_queues(values: Reals) -> Mask:
    """The rows that sent nothing, though nothing held them."""
    return (values[_GBPS] == 0) & ~(np.fmax(values[_PAUSED], values[_PFC_RX]) > 0)


def still_ports(values: Reals) -> Mask:
    return (np.fmax(values[_RX], values[_TX]) == 0) & ~(values[_WAIT] > 0) & (values[_UP] != 0)


def _unknown(times: tuple[str, ...], reals: tuple[str, ...]) -> Records:
    fields = [(name, np.int64) for name in times] + [(name, np.float32) for name in reals]
    return np.array([(0,) * len(times) + (np.nan,) * len(reals)], np.dtype(fields, align=True))


# Throughput is summed over a port's queues. Any other signal is the highest among those that are lossless.
NO_QUEUES = _unknown(
    ("paused_every_ns", "pausing_every_ns"),
    (*QUEUE_SIGNALS, "previous_depth", "lossless_gbps", "training_gbps", "other_gbps", "other_peak"),
)
# `last_up` and `speed_gbps` are states, which hold until they are reported to have changed.
NO_PORT = _unknown(("up_heard_ns", "transitions_heard_ns"), (*PORT_SIGNALS, "last_up"))


@compiled
def read_queues(
    due: Ints,
    port_of: Records,
    first: Records,
    after: Records,
    values: Reals,
    clocks: Records,
    clock_of: Ints,
    stands_until: Ints,
    now_ns: int,
    usual_ns: int,
    lossless: Mask,
    training: Mask,
    readings: Records,
) -> Records:
    """Reads the ports of the series that are `due`, and returns them."""
    read, count = np.empty(len(due), np.int32), 0
    nan: Any = np.float32(np.nan)
    signals_of, fresh = np.zeros(len(clocks), np.int64), np.empty(len(clock_of), np.float32)
    for signal in range(len(clock_of)):
        signals_of[clock_of[signal]] |= 1 << signal
    # Unsigned indices spare the test for one that counts from the end.
    spot, mark = np.uint64(clock_of[_DEPTH]), np.uint64(clock_of[_PEAK])
    of_paused, of_pausing = np.uint64(clock_of[_PAUSED]), np.uint64(clock_of[_PAUSING])
    for nth in range(len(due)):
        one, soon = np.uint64(due[nth]), port_of[np.uint64(due[min(nth + AHEAD, len(due) - 1)])]
        prefetch(readings, soon)
        prefetch(first, soon)
        if stands_until[one] >= now_ns:
            continue  # another queue of its port came first
        total = safe = trained = other = nan
        paused = pausing = pfc_rx = pfc_tx = ecn = marks = drops = depth = previous = peak = other_peak = nan
        owner = np.uint32(port_of[one])
        paused_ns, pausing_ns, port, link = 0, 0, readings[owner], first[owner]
        read[count], count = owner, count + 1
        while link != END:
            series = np.uint32(link)
            link, rows_ns, soonest, live = after[series], clocks[0, series].interval, AFTER_ALL, 0
            for clock in range(len(signals_of)):
                until = _fresh_until(clocks[np.uint64(clock), series], rows_ns or usual_ns)
                live |= signals_of[np.uint64(clock)] if now_ns <= until else 0
                soonest = min(soonest, until if now_ns <= until else AFTER_ALL)
            for signal in range(_PREVIOUS_DEPTH):
                fresh[signal] = values[series, signal] if live >> signal & 1 else nan
            stands_until[series], gbps = soonest, fresh[_GBPS]
            # Some watermarks are never cleared. One that has not moved is old news, unless the queue shows it too.
            moved = abs(fresh[_PEAK] - values[series, _PREVIOUS_PEAK]) > 0
            if not (moved | (fresh[_MARKS] > 0) | (fresh[_PAUSED] > 0) | (fresh[_PFC_RX] > 0) | (fresh[_PEAK] == 0)):
                fresh[_PEAK] = nan
            deepest = _peak(fresh[_DEPTH], fresh[_PEAK], clocks[spot, series], clocks[mark, series])
            total = _plus(total, gbps)
            if training[series]:
                trained = _plus(trained, gbps)
            else:
                other, other_peak = _plus(other, gbps), _most(other_peak, deepest)
            if lossless[series]:
                safe, peak, drops = _plus(safe, gbps), _most(peak, deepest), _most(drops, fresh[_DROPS])
                paused, pausing = _most(paused, fresh[_PAUSED]), _most(pausing, fresh[_PAUSING])
                pfc_rx, pfc_tx = _most(pfc_rx, fresh[_PFC_RX]), _most(pfc_tx, fresh[_PFC_TX])
                ecn, marks = _most(ecn, fresh[_ECN]), _most(marks, fresh[_MARKS])
                depth, previous = _most(depth, fresh[_DEPTH]), _most(previous, values[series, _PREVIOUS_DEPTH])
                paused_ns = max(paused_ns, clocks[of_paused, series].interval or rows_ns)
                pausing_ns = max(pausing_ns, clocks[of_pausing, series].interval or rows_ns)
        port.gbps, port.lossless_gbps, port.training_gbps, port.other_gbps = total, safe, trained, other
        port.paused_fraction, port.pausing_fraction = paused, pausing
        port.paused_every_ns, port.pausing_every_ns = paused_ns, pausing_ns
        port.pfc_rx_per_s, port.pfc_tx_per_s, port.ecn_fraction, port.ecn_marked_per_s = pfc_rx, pfc_tx, ecn, marks
        port.drops, port.depth_bytes, port.previous_depth = drops, depth, previous
        port.peak_bytes, port.other_peak = peak, other_peak
    return read[:count]


@compiled
def read_ports(
    due: Ints,
    port_of: Records,
    values: Reals,
    clocks: Records,
    clock_of: Ints,
    stands_until: Ints,
    now_ns: int,
    usual_ns: int,
    readings: Records,
    measures: Records,
    changed: Mask,
) -> None:
    fresh = np.empty(values.shape[1], np.float32)
    for nth, series in enumerate(due):
        soon = port_of[due[min(nth + AHEAD, len(due) - 1)]]
        prefetch(readings, soon)
        prefetch(measures, soon)
        measures[port_of[series]].has_state = changed[port_of[series] >> 1] = True
        rows_ns, soonest, port = clocks[0, series].interval, AFTER_ALL, readings[port_of[series]]
        for signal in range(len(clock_of)):
            until = _fresh_until(clocks[clock_of[signal], series], rows_ns or usual_ns)
            fresh[signal] = values[series, signal] if now_ns <= until else np.nan
            soonest = min(soonest, until) if now_ns <= until else soonest
        stands_until[series] = soonest
        port.last_up, port.speed_gbps = values[series, _UP], values[series, _SPEED]
        port.up, port.rx_gbps, port.tx_gbps = fresh[_UP], fresh[_RX], fresh[_TX]
        port.errors, port.uncorrected = fresh[_ERRORS], fresh[_UNCORRECTED]
        port.transitions, port.xmit_wait_per_s = fresh[_TRANSITIONS], fresh[_WAIT]
        port.up_heard_ns = clocks[clock_of[_UP], series].heard
        port.transitions_heard_ns = clocks[clock_of[_TRANSITIONS], series].heard


@compiled
def read_devices(
    due: Ints,
    device_of: Records,
    first: Records,
    after: Records,
    count: Records,
    rows: Records,
    table: int,
    by_table: Ints,
    last: Ints,
    every: Ints,
) -> None:
    """When the devices of these series last reported, and how often they do."""
    done, nth = np.zeros(len(last), np.bool_), 0
    while nth < len(due):
        soon = device_of[due[min(nth + 4 * AHEAD, len(due) - 1)]]
        prefetch(count, soon)
        prefetch(last, soon)
        prefetch(every, soon)
        prefetch(by_table, soon * by_table.shape[1] * 2)
        device, start, heard, interval = np.uint32(device_of[due[nth]]), nth, NEVER, AFTER_ALL
        while nth < len(due) and device_of[np.uint64(due[nth])] == device:
            its, nth = rows[np.uint64(due[nth])], nth + 1
            heard, interval = max(heard, its.heard), min(interval, _cadence(its))
        if done[device]:
            continue
        # Usually a device is polled whole, and that run was all of its series.
        link = END if nth - start == count[device] else first[device]
        while link != END:
            its, link = rows[np.uint32(link)], after[np.uint32(link)]
            heard, interval = max(heard, its.heard), min(interval, _cadence(its))
        done[device], by_table[device, table, 0], by_table[device, table, 1] = True, heard, interval
        for other in range(by_table.shape[1]):
            heard, interval = max(heard, by_table[device, other, 0]), min(interval, by_table[device, other, 1])
        last[device], every[device] = heard, 0 if interval == AFTER_ALL else interval


@compiled
def _cadence(clock: np.record) -> int:
    return clock["interval"] if clock["gaps"] >= SETTLED_GAPS else AFTER_ALL


@compiled
def _fresh_until(clock: np.record, otherwise_ns: int) -> int:
    """Until a signal has an interval of its own, that of its series' rows stands in, and then the usual one."""
    return clock["heard"] + (_FRESH_HALVES * (clock["interval"] or otherwise_ns) >> 1)


@compiled
def _peak(depth: float, peak: float, spot: np.record, mark: np.record) -> float:
    """The deepest that a queue got. A watermark that is polled far more slowly says little about now."""
    prompt = mark["interval"] <= 2 * spot["interval"] and mark["at"] >= spot["at"] - spot["interval"] // 2
    return _most(depth, peak) if prompt or np.isnan(depth) else depth


@compiled
def _most(one: float, other: float) -> float:
    return other if (other > one) | np.isnan(one) else one


@compiled
def _plus(total: float, value: float) -> float:
    return _most(total, value) if np.isnan(total + value) else total + value
