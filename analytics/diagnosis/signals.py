"""The latest value of every signal of every series, each at its own cadence."""

from collections.abc import Mapping

import numpy as np

from fabricmodel.jit import compiled
from fabricmodel.topology import Floats, Ints
from ingest.series import NEVER, grown

# A value stands for this many of its own intervals: enough for one lost sample and some jitter.
FRESH_INTERVALS = 2.5


class Signal:
    def __init__(self) -> None:
        self.value: Floats = np.empty(0)
        self.previous: Floats = np.empty(0)
        self.at_ns: Ints = np.empty(0, np.int64)
        """When it was sampled, by the device's clock."""
        self.heard_ns: Ints = np.empty(0, np.int64)
        """The same by the event clock, so that a device whose clock is behind does not look silent."""
        self.interval_ns: Ints = np.empty(0, np.int64)
        """0 until two samples have been seen."""
        self.first_ns: Ints = np.empty(0, np.int64)
        self.last_gap_ns: Ints = np.empty(0, np.int64)

    def grow(self, size: int) -> None:
        self.value, self.previous = grown(self.value, size, np.nan), grown(self.previous, size, np.nan)
        self.at_ns, self.heard_ns = grown(self.at_ns, size, NEVER), grown(self.heard_ns, size, NEVER)
        self.interval_ns, self.first_ns = grown(self.interval_ns, size, 0), grown(self.first_ns, size, 0)
        self.last_gap_ns = grown(self.last_gap_ns, size, 0)

    def fresh(self, now_ns: int, rows_ns: Ints, usual_ns: int) -> Floats:
        """The values, with NaN for those too old to stand for the present.

        Until a signal has an interval of its own, that of its series' rows stands in, and then the usual one.
        """
        return _fresh(self.value, self.heard_ns, self.interval_ns, now_ns, rows_ns, usual_ns)


class Signals:
    """Those of one table. A signal exists once some series has reported it."""

    def __init__(self) -> None:
        self._signals: dict[str, Signal] = {}

    def get(self, name: str) -> Signal | None:
        return self._signals.get(name)

    def grow(self, size: int) -> None:
        for signal in self._signals.values():
            signal.grow(size)

    def apply(self, size: int, series: Ints, times: Ints, columns: Mapping[str, Floats], now_ns: int) -> None:
        for name, values in columns.items():
            if name not in self._signals:
                if np.isnan(values).all():
                    continue
                self._signals[name] = Signal()
            signal = self._signals[name]
            signal.grow(size)
            state = signal.value, signal.previous, signal.at_ns, signal.heard_ns, signal.interval_ns, signal.first_ns
            _apply(series, times, values, now_ns, *state, signal.last_gap_ns)


@compiled
def _apply(
    series: Ints,
    times: Ints,
    values: Floats,
    now_ns: int,
    value: Floats,
    previous: Floats,
    at: Ints,
    heard: Ints,
    interval: Ints,
    first: Ints,
    last_gap: Ints,
) -> None:
    for row in range(len(series)):
        one = series[row]
        if np.isnan(values[row]) or times[row] <= at[one]:
            continue
        if at[one] != NEVER:
            # An outage is no new cadence, and neither is one early poll; the same gap twice is.
            gap, known = times[row] - at[one], interval[one]
            repeated = abs(gap - last_gap[one]) < gap // 4
            interval[one] = gap if known == 0 or repeated else max(min(gap, known + known // 2), known // 2)
            last_gap[one] = gap
        else:
            first[one] = times[row]
        previous[one], value[one] = value[one], values[row]
        at[one], heard[one] = times[row], max(times[row], now_ns)


@compiled
def _fresh(value: Floats, heard: Ints, interval: Ints, now_ns: int, rows: Ints, usual_ns: int) -> Floats:
    fresh = np.empty_like(value)
    for one in range(len(value)):
        lasts = FRESH_INTERVALS * (interval[one] or rows[one] or usual_ns)
        fresh[one] = value[one] if now_ns - heard[one] <= lasts else np.nan
    return fresh
