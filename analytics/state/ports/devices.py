"""What each device's summaries say: when it reported, how often it does, what it reports, and its typical loads."""

import numpy as np
import polars as pl

from fabricscope.analytics.state.arrays import Reals, middle_of
from fabricscope.analytics.state.ports.by_id import ById
from fabricscope.ingest.counters.series import NEVER
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.wire.digest_tables import BIT_OF, FRESH_INTERVALS, LOADS, NORMAL_OVER_SAMPLES, SIDES
from fabricscope.model.topology import Ints, Mask

_COLUMNS = [f"{side}_{name}" for name in LOADS for side in SIDES]
_DEVICES_ASKED = 256
_UNKNOWN = np.float32(np.nan)


def without_jitter(interval_ns: float) -> int:
    return int(float(f"{interval_ns:.1e}"))


class Summaries:
    """Rows of `device_summaries` as arrays."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self.times, self.intervals, self.signals = (
            rows[name].to_numpy() for name in ("ts_ns", "interval_ns", "signals")
        )
        self.settled = rows["settled"].to_numpy()
        self.loads = {
            nth: (rows[name].to_numpy(), rows[f"{name}_ports"].to_numpy())
            for nth, name in enumerate(_COLUMNS)
            if rows[name].null_count() < rows.height
        }


class Devices(ById):
    sampled_ns: Ints
    """By its own clock; NEVER if it has not reported."""
    heard_ns: Ints
    """By the event clock, so that a device whose clock is behind does not look silent."""
    interval_ns: Ints
    """Of the signals that it reports most often; 0 until that is known."""
    paced_ns: Ints
    settled: Mask
    signals: Ints
    """All that it has reported, as in BIT_OF."""
    restated_ns: Ints
    """When it last repeated the state of its links."""

    def __init__(self) -> None:
        times = dict.fromkeys(("sampled_ns", "heard_ns", "paced_ns", "restated_ns"), np.int64(NEVER))
        super().__init__(**times, interval_ns=np.int64(0), settled=np.False_, signals=np.int64(0))
        self._loads: dict[int, _Load] = {}
        self.first_times = (AFTER_ALL, 0)
        """The earliest and the latest time at which a device began to report."""

    def grow(self, size: int) -> None:
        super().grow(size)
        for load in self._loads.values():
            load.grow(size)

    def move(self, new_ids: Ints, size: int) -> None:
        super().move(new_ids, size)
        for load in self._loads.values():
            load.move(new_ids, size)

    def add(self, rows: Summaries, part: slice, devices: Ints, now_ns: int) -> None:
        times, intervals, signals = rows.times[part], rows.intervals[part], rows.signals[part]
        if len(firsts := times[(self.sampled_ns[devices] == NEVER) & (times > 0)]):
            self.first_times = min(self.first_times[0], int(firsts[0])), max(self.first_times[1], int(firsts[0]))
        known, new = self.interval_ns[devices], times >= self.sampled_ns[devices]
        # A slower pace takes over only once the quicker one has stopped.
        paced = (intervals > 0) & ((2 * intervals <= 3 * known) | (times - self.paced_ns[devices] > 2 * known))
        paced = np.flatnonzero(paced & new)
        self.interval_ns[devices[paced]], self.paced_ns[devices[paced]] = AFTER_ALL, times[paced]
        np.minimum.at(self.interval_ns, devices[paced], intervals[paced])
        self.settled[devices[paced[rows.settled[part][paced]]]] = True
        self.sampled_ns[devices[new]], self.heard_ns[devices[new]] = times[new], np.maximum(times[new], now_ns)
        np.bitwise_or.at(self.signals, devices, signals)
        restated = new & (signals & BIT_OF["up"] != 0)
        self.restated_ns[devices[restated]] = times[restated]
        for nth, (total, count) in rows.loads.items():
            if len(at := np.flatnonzero((total[part] > 0) | (count[part] > 0))):
                load = self._loads.get(nth) or self._loads.setdefault(nth, _Load(len(self)))
                load.add(devices[at], times[at], intervals[at], total[part][at], count[part][at])

    def usual_interval_ns(self) -> int:
        """The median over some of the devices; 0 if none has had two samples."""
        intervals = self.interval_ns[:: 1 + len(self) // _DEVICES_ASKED]
        intervals = intervals if intervals.any() else self.interval_ns
        return int(middle_of(intervals[intervals > 0]))

    def reported(self, devices: Ints, now_ns: int, usual_ns: int) -> Ints:
        """The `signals` of each, unless it has fallen silent."""
        return self.signals[devices] * (
            now_ns - self.heard_ns[devices] <= FRESH_INTERVALS * self.every_ns(devices, usual_ns)
        )

    def every_ns(self, devices: Ints, usual_ns: int) -> Ints:
        return np.where(self.interval_ns[devices] > 0, self.interval_ns[devices], usual_ns)

    def load(self, name: str, devices: Ints, downward: Mask, normal: bool) -> Reals:
        """Of a typical port on that side, in Gb/s."""
        loads = (self._loads.get(_COLUMNS.index(f"{side}_{name}")) for side in SIDES)
        up, down = ((one.normal if normal else one.mean).take(devices) if one else _UNKNOWN for one in loads)
        return np.where(downward, down, up)


class _Load(ById):
    """A poll may come as several summaries, which add up."""

    since_ns: Ints
    total: Reals
    count: Reals
    mean: Reals
    normal: Reals
    learnt: Reals

    def __init__(self, size: int) -> None:
        zero = np.float32(0)
        super().__init__(since_ns=np.int64(NEVER), total=zero, count=zero, mean=_UNKNOWN, normal=_UNKNOWN, learnt=zero)
        self.grow(size)

    def add(self, devices: Ints, times: Ints, intervals: Ints, total: Reals, count: Reals) -> None:
        anew = 2 * (times - self.since_ns[devices]) > intervals
        ended = devices[anew & (self.count[devices] > 0)]
        learnt = self.learnt[ended] = np.minimum(self.learnt[ended] + 1, NORMAL_OVER_SAMPLES)
        normal = np.where(learnt > 1, self.normal[ended], 0)
        self.normal[ended] = normal + (self.mean[ended] - normal) / learnt
        begun = devices[anew]
        self.since_ns[begun], self.total[begun], self.count[begun] = times[anew], 0, 0
        np.add.at(self.total, devices, total)
        np.add.at(self.count, devices, count)
        count = self.count[devices]
        self.mean[devices] = self.total[devices] / np.where(count > 0, count, _UNKNOWN)
