"""Takes rows into each series' latest values, allowing for polls that are doubled, late, cached or missed."""

import numpy as np

from fabricscope.analytics.state.arrays import Reals, Records, as_bytes
from fabricscope.ingest.counters.series import NEVER
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import MS

# How a signal's rows combine: a mean over time, a number of events, a state, or the highest value.
RATE, COUNT, LEVEL, PEAK = range(4)
DUE = -(2**63)
NOT_KEPT = -1
BLOCK_BITS = 7
SETTLED_GAPS = 3
"""A cadence is known after this many gaps. The first may only be that between two collectors."""

# `at` goes by the device's clock, and `heard` by the event clock, so that a device whose clock is behind does not look
# silent. `interval` is 0 until two samples have been seen. `held` has a bit for each signal that awaits a second zero.
_TIMES = [(name, np.int64) for name in ("at", "heard", "interval")]
CLOCK = np.dtype([*_TIMES, ("last_gap", np.float32), ("gaps", np.uint16), ("held", np.uint16)])
UNSET = as_bytes(np.array((NEVER, NEVER, 0, 0, 0, 0), CLOCK))

# `early` is the row's weight in the latest value if it came well before its time, and else 0. `share` is its gap's
# part of the last two. `unseen` says that the row before it has not been looked at yet.
_TAKEN = np.dtype([("row", np.uint32), ("early", np.float32), ("share", np.float32), ("unseen", np.bool_)], align=True)
_EARLY_BELOW = 0.75
# Devices that cache their counters refresh them about once a second, or more slowly.
_CACHED_FROM_NS = 250 * MS


@compiled
def apply_rows(
    series: Ints,
    times: Ints,
    gaps: Ints,
    new_values: Reals,
    still: Mask,
    now_ns: int,
    values: Reals,
    shapes: Ints,
    previous_of: Ints,
    clocks: Records,
    clock_of: Ints,
    stands_until: Ints,
    blocks: Ints,
) -> Ints:
    """`still` marks the rows that sent nothing though nothing held them. Returns the first row of each new series."""
    firsts, count, taken = np.empty(len(series), np.int64), 0, np.empty(len(series), _TAKEN)
    # Unsigned indices spare the test for one that counts from the end.
    for clock in range(1, len(clocks)):
        n_taken = -1
        for signal in range(len(clock_of)):
            if clock_of[signal] != clock:
                continue
            if n_taken < 0:
                n_taken = _take(series, times, gaps, new_values[signal], now_ns, clocks[clock], stands_until, taken)
            if shapes[signal] == RATE:
                _take_rates(taken[:n_taken], series, new_values[signal], still, values, signal, clocks[clock])
            else:
                how = shapes[signal], previous_of[signal]
                _take_others(taken[:n_taken], series, new_values[signal], values, signal, *how)
    # One poll may come as several rows a moment apart, so the rows' cadence is that of what they hold.
    for row in range(len(series)):
        one = np.uint64(series[row])
        blocks[one >> np.uint64(BLOCK_BITS)] = DUE
        if times[row] > clocks[0, one].at:
            if clocks[0, one].at == NEVER:
                firsts[count], count, gaps[row] = row, count + 1, 0
            _tick(clocks[0, one], times[row], gaps[row], now_ns)
            stands_until[one] = DUE
    return firsts[:count]


@compiled
def _take(
    series: Ints,
    times: Ints,
    gaps: Ints,
    values: Reals,
    now_ns: int,
    clock: Records,
    stands_until: Ints,
    taken: Records,
) -> int:
    """Lists the rows that have a value newer than their series' last."""
    count = 0
    for row in range(len(series)):
        one = np.uint64(series[row])
        its = clock[one]
        if not np.isnan(values[row]) and times[row] > its.at:
            gap, out = 0 if its.at == NEVER else times[row] - its.at, taken[count]
            out.row, out.unseen, out.share = row, its.heard >= now_ns, gap / max(gap + its.last_gap, 1)
            out.early = gap / its.interval if gap < _EARLY_BELOW * its.interval else 0
            _tick(its, times[row], gap, now_ns)
            gaps[row] = gap if gaps[row] == 0 or 0 < gap < gaps[row] else gaps[row]
            stands_until[one] = DUE
            count += 1
    return count


@compiled
def _take_rates(
    taken: Records, series: Ints, rates: Reals, still: Mask, values: Reals, signal: int, clock: Records
) -> None:
    """A rate over a short gap is mostly noise, so it counts only for its part of an interval.

    A cached reading shows as no traffic, and the next as twice the usual. So a sudden zero has to come a second time
    to be believed, and otherwise the two samples count as one.
    """
    bit = np.uint16(1 << signal)
    for entry in taken:
        one, rate = np.uint64(series[entry.row]), rates[entry.row]
        before, its = values[one, signal], clock[one]
        if its.held & bit:
            if rate > 0 or not entry.early:
                its.held, values[one, signal] = its.held ^ bit, rate * entry.share
        elif entry.early and before == before:
            values[one, signal] = before + (rate - before) * entry.early
        elif still[entry.row] and rate == 0 and before > 0 and its.interval >= _CACHED_FROM_NS:
            its.held |= bit
        else:
            values[one, signal] = rate


@compiled
def _take_others(
    taken: Records, series: Ints, new: Reals, values: Reals, signal: int, shape: int, previous: int
) -> None:
    for entry in taken:
        one, value = np.uint64(series[entry.row]), new[entry.row]
        before = values[one, signal]
        if previous != NOT_KEPT and not entry.early:
            values[one, previous] = before
        if shape == COUNT and entry.unseen:
            value += before
        elif shape == PEAK and entry.early:
            value = np.fmax(value, before)
        values[one, signal] = value


@compiled
def _tick(clock: np.record, at_ns: int, gap: int, now_ns: int) -> None:
    """The interval is a mean of the gaps by their length, so that extra polls between the regular ones count little."""
    if gap > 0:
        known = clock["interval"]
        if gap <= known:
            clock["interval"] = known - int((known - gap) * (gap / known) / 2)
        elif clock["gaps"] < SETTLED_GAPS or abs(gap - clock["last_gap"]) < gap // 8:
            clock["interval"] = gap
        else:  # an outage is no new cadence, but the same gap twice is
            clock["interval"] = known + min(gap - known, known // 2) // 2
        clock["last_gap"], clock["gaps"] = gap, min(clock["gaps"] + 1, SETTLED_GAPS)
    clock["at"], clock["heard"] = at_ns, max(at_ns, now_ns)
