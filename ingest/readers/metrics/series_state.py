"""What is remembered of each counter between samples, and the rules for a new value.

The state is columns of integers, so that the same functions run as Python on one value, and compiled on a whole poll.
"""

from array import array
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fabricscope.model.units import HOUR, MINUTE

# What `record` noticed.
OLD_STAMP, COLLISION = 1, 2
NO_SERIES = -1


class State(NamedTuple):
    """Each is an `array` of 64-bit integers, or a NumPy view of one."""

    # By series.
    ts_ns: Any
    value: Any
    known: Any
    """Whether it has a value."""
    filled_ns: Any
    heard_ns: Any
    """The device's clock when this value last came."""
    repeats: Any
    heard_by: Any
    rank: Any
    """Of the rule that feeds it."""
    # By device.
    clock_ns: Any
    swept_ns: Any
    disordered_until_ns: Any

    @classmethod
    def empty(cls) -> "State":
        return cls(*(array("q") for _ in cls._fields))

    def views(self) -> "State":
        """No series or device can be added while they are kept."""
        return State(*(np.frombuffer(column, np.int64) for column in self))

    def add_series(self, rank: int) -> int:
        """Only `rank` is as long as there are series. The others grow in blocks."""
        if (series := len(self.rank)) == len(self.value):
            for column in self[:_IN_BLOCKS]:
                column.frombytes(_BLOCK)
        self.rank.append(rank)
        return series

    def add_device(self) -> int:
        self.clock_ns.append(0)
        self.swept_ns.append(0)
        self.disordered_until_ns.append(-1)
        return len(self.clock_ns) - 1

    def clear(self, series: int) -> None:
        self.ts_ns[series] = self.known[series] = self.repeats[series] = 0


_IN_BLOCKS, _BLOCK = State._fields.index("rank"), bytes(8 * 1024)


class Routed(NamedTuple):
    """Samples whose series are known, as arrays."""

    # By sample.
    devices: Any
    times_ns: Any
    first_value: Any
    """With one more for the end."""
    together: Any
    """At a message's first sample, how many it has. They are taken all or none."""
    # By value.
    series: Any
    """`NO_SERIES` where there is nothing to record."""
    ranks: Any
    values: Any


def record(state: State, device: int, series: int, ts_ns: int, value: int, interval_ns: int) -> tuple[int, int]:
    """The time to store the value under, and what was noticed. `interval_ns` is `readers.unchanged_after`, or 0."""
    clock_ns, last_ns, noticed = state.clock_ns[device], state.ts_ns[series], 0
    if ts_ns > last_ns:
        if not state.known[series] and clock_ns - ts_ns > HOUR and not interval_ns:
            noticed = OLD_STAMP
        if ts_ns <= clock_ns or not state.known[series]:
            state.ts_ns[series], state.value[series], state.known[series] = ts_ns, value, 1
            state.repeats[series], state.heard_ns[series] = 0, clock_ns
    elif ts_ns < last_ns:
        if last_ns - ts_ns > interval_ns:
            state.disordered_until_ns[device] = clock_ns + 10 * MINUTE
    elif value != state.value[series]:
        state.value[series], noticed = value, COLLISION
    elif clock_ns > max(state.heard_ns[series], state.disordered_until_ns[device]):
        # Stamped with the time of its last change, yet sent with each poll: the value holds now. One repeat
        # could be Kafka's, and among reordered messages a repeat says nothing about now.
        state.repeats[series], state.heard_ns[series] = state.repeats[series] + 1, clock_ns
        if state.repeats[series] > 1:
            ts_ns = state.filled_ns[series] = clock_ns
    return ts_ns, noticed


def sweep_is_due(state: State, device: int, interval_ns: int) -> bool:
    """Whether it is time to fill in the counters that the device has left out."""
    clock_ns = state.clock_ns[device]
    overdue = interval_ns > 0 and clock_ns - interval_ns - state.swept_ns[device] >= 0.9 * interval_ns
    return bool(overdue and clock_ns > state.disordered_until_ns[device])


def _is_plain(state: State, routed: Routed, start: int, stop: int) -> bool:
    """No clock leaps, and no series gets its first value or a better source."""
    for sample in range(start, stop):
        if routed.times_ns[sample] - state.clock_ns[routed.devices[sample]] > HOUR:
            return False
    for at in range(routed.first_value[start], routed.first_value[stop]):
        series = routed.series[at]
        if series != NO_SERIES and (not state.known[series] or routed.ranks[at] < state.rank[series]):
            return False
    return True


def _record_samples(
    state: State, routed: Routed, start: int, stop: int, source: int, interval_ns: int, log: Any
) -> tuple[int, int, int, bool]:
    """Stops before a message that is not plain, or after a sample that makes a sweep due.

    Returns where it stopped, how many rows of series, time and value it put in `log`, what it noticed, and which stop.
    """
    logged = noticed = 0
    for sample in range(start, stop):
        if not _is_plain(state, routed, sample, sample + routed.together[sample]):
            return sample, logged, noticed, False
        device, ts_ns = routed.devices[sample], routed.times_ns[sample]
        state.clock_ns[device] = max(state.clock_ns[device], ts_ns)
        for at in range(routed.first_value[sample], routed.first_value[sample + 1]):
            series, value = routed.series[at], routed.values[at]
            if series != NO_SERIES and routed.ranks[at] == state.rank[series]:
                state.heard_by[series] = source
                at_ns, seen = record(state, device, series, ts_ns, value, interval_ns)
                log[logged, 0], log[logged, 1], log[logged, 2] = series, at_ns, value
                logged, noticed = logged + 1, noticed | seen
        if sweep_is_due(state, device, interval_ns):
            return sample + 1, logged, noticed, True
    return stop, logged, noticed, False


@cache
def compiled_recorder() -> Callable[[State, Routed, int, int, int, int, Any], tuple[int, int, int, bool]]:
    # Numba takes a moment to load, which readers of files need not wait for.
    from numba.extending import register_jitable

    from fabricscope.model.jit import compiled

    for helper in (record, sweep_is_due, _is_plain):
        register_jitable(helper)
    return compiled(_record_samples)
