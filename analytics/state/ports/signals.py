"""The latest value of every signal of every series of one table, each at its own cadence."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from fabricscope.analytics.state.arrays import Reals, Records, as_bytes, extended, middle_of, room_for
from fabricscope.analytics.state.ports.polling import BLOCK_BITS, CLOCK, DUE, NOT_KEPT, UNSET, apply_rows
from fabricscope.ingest.counters.series import NEVER
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.model.jit import compiled
from fabricscope.model.topology import Ints, Mask

SAMPLE = "sample"
"""A signal that every row gives, whatever else it holds."""
END = -1
_SERIES_ASKED = 256


class Chains:
    """The series of each port or device: `first[owner]`, then `after[series]` until END. Adding some sorts nothing."""

    def __init__(self) -> None:
        self.owner, self.first, self.after, self.count = (np.empty(0, np.int32) for _ in range(4))

    def add(self, series: Ints, owners: Ints, n_series: int, n_owners: int) -> None:
        self.owner, self.after = extended(self.owner, n_series, END), extended(self.after, n_series, END)
        self.first, self.count = extended(self.first, n_owners, END), extended(self.count, n_owners, 0)
        _chain(series, owners, self.owner, self.first, self.after, self.count)


class Signals:
    """Signals that have always come in the same rows share a clock. The first clock is that of the rows themselves."""

    def __init__(self, shapes: Mapping[str, int], remembered: tuple[str, ...] = ()) -> None:
        self.names = names = tuple(shapes)
        self.values: Reals = np.empty((0, len(names) + len(remembered)), np.float32)
        """By series and signal. The last columns have the values of the `remembered` before their latest."""
        self.clocks: Records = np.empty((len(names) + 1, 0), CLOCK)
        """By clock and series, with room for more of both."""
        self.clock_of: Ints = np.zeros(len(names), np.int64)
        self.n_clocks = 1
        self.stands_until: Ints = np.empty(0, np.int64)
        """Of each series: when what was last worked out from it no longer holds. DUE once it has a new row."""
        self._blocks_stand_until: Ints = np.empty(0, np.int64)
        """No later than any of a block of series. A poll's series are numbered together, so most blocks are skipped."""
        self.by_port, self.by_device = Chains(), Chains()
        self.first_times = (AFTER_ALL, 0)
        """The earliest and the latest time at which a series began to report."""
        self._seen: Mask = np.zeros(len(names), np.bool_)
        self._shapes = np.array(list(shapes.values()))
        self._previous_of = np.full(len(names), NOT_KEPT)
        self._previous_of[[names.index(name) for name in remembered]] = len(names) + np.arange(len(remembered))
        self._new: list[Ints] = []

    def __len__(self) -> int:
        return len(self.values)

    def has(self, name: str) -> bool:
        """A signal exists once some series has reported it."""
        return len(self) > 0 if name == SAMPLE else name in self.names and bool(self._seen[self.names.index(name)])

    def grow(self, size: int, expected: int) -> None:
        """With room for the series `expected`, nothing is copied as they come."""
        if size > self.clocks.shape[1]:
            old, self.clocks = self.clocks, np.empty((len(self.clocks), room_for(size, expected)), CLOCK)
            as_bytes(self.clocks)[: self.n_clocks, : len(self)] = as_bytes(old)[: self.n_clocks, : len(self)]
        as_bytes(self.clocks)[: self.n_clocks, len(self) : size] = UNSET
        self.values = extended(self.values, size, np.nan, expected)
        self.stands_until = extended(self.stands_until, size, AFTER_ALL, expected)
        self._blocks_stand_until = extended(self._blocks_stand_until, (size >> BLOCK_BITS) + 1, AFTER_ALL)

    def expire(self, series: Ints) -> None:
        """What was worked out from these has to be worked out again."""
        self.stands_until[series] = self._blocks_stand_until[series >> BLOCK_BITS] = DUE

    def due(self, now_ns: int) -> Ints:
        return _due(self.stands_until, self._blocks_stand_until, now_ns)

    def apply(self, series: Ints, times: Ints, gaps: Ints, values: Reals, still: Mask, now_ns: int) -> None:
        """`values` is by signal and row. `gaps` has the time since a row's counters last came, or 0, and is used up."""
        self._part_clocks(values)
        state = self.values, self._shapes, self._previous_of, *self.timing, self._blocks_stand_until
        new = apply_rows(series, times, gaps, values, still, now_ns, *state)
        if len(new):
            self._new.append(series[new])
            firsts, (least, most) = times[new][times[new] > 0], self.first_times
            self.first_times = int(firsts.min(initial=least)), int(firsts.max(initial=most))

    @property
    def timing(self) -> tuple[Records, Ints, Ints]:
        return self.clocks[: self.n_clocks], self.clock_of, self.stands_until

    def usual_interval_ns(self) -> int:
        """The median over some of the series; 0 if none has had two samples."""
        intervals = self.clocks[0, : len(self) : 1 + len(self) // _SERIES_ASKED]["interval"]
        return int(middle_of(intervals[intervals > 0]))

    def take_new(self) -> Ints:
        """The series that have had their first row since this was last asked."""
        new, self._new = self._new, []
        return np.concatenate(new) if new else np.empty(0, np.int64)

    def newest(self, name: str, ports: Ints, now_ns: int, usual_ns: int, samples: Ints) -> None:
        """Raises each row of `samples`, a time and an interval, to the port's newest recent sample of this signal."""
        clock = self.clocks[0 if name == SAMPLE else self.clock_of[self.names.index(name)]]
        _newest(ports, self.by_port.first, self.by_port.after, clock, now_ns, usual_ns, samples)

    def newest_of(self, name: str, port: int, now_ns: int, usual_ns: int) -> tuple[int, int] | None:
        if not self.has(name):
            return None
        clock = self.clocks[0 if name == SAMPLE else self.clock_of[self.names.index(name)]]
        found = _newest_of(port, self.by_port.first, self.by_port.after, clock, now_ns, usual_ns, NEVER, NEVER)
        return None if found[0] == NEVER else found

    def last_sampled_ns(self, port: int) -> int:
        series, last = self.by_port.first[port], NEVER
        while series != END:
            series, last = self.by_port.after[series], max(last, int(self.clocks[0, series]["at"]))
        return last

    def _part_clocks(self, values: Reals) -> None:
        """Signals get a clock of their own when they come in other rows than those that share theirs."""
        together: dict[int, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
        known = np.packbits(values == values, axis=1)
        for signal, (clock, rows) in enumerate(zip(self.clock_of.tolist(), known, strict=True)):
            if clock or rows.any():
                together[clock][rows.tobytes()].append(signal)
        for clock, groups in together.items():
            for signals in list(groups.values())[1 if clock else 0 :]:
                clocks = as_bytes(self.clocks)[:, : len(self)]
                clocks[self.n_clocks] = clocks[clock] if clock else UNSET
                self.clock_of[signals], self._seen[signals] = self.n_clocks, True
                self.n_clocks += 1


@compiled
def _due(stands_until: Ints, blocks: Ints, now_ns: int) -> Ints:
    """A block that has a series due is looked through once more next time, when its new times are known."""
    chosen = np.flatnonzero(blocks < now_ns)
    due, count = np.empty((len(chosen) << BLOCK_BITS) + 1, np.int64), np.uint64(0)
    for block in chosen:
        own = stands_until[block << BLOCK_BITS : (block + 1) << BLOCK_BITS]
        soonest = AFTER_ALL
        for at in range(len(own)):
            soonest = min(soonest, own[at])
        blocks[block] = soonest
        for at in range(len(own) if soonest < now_ns else 0):
            due[count] = (block << BLOCK_BITS) + at
            count += np.uint64(own[at] < now_ns)
    return due[:count]


@compiled
def _chain(series: Ints, owners: Ints, owner: Records, first: Records, after: Records, count: Records) -> None:
    for at in range(len(series)):
        owner[series[at]], after[series[at]] = owners[at], first[owners[at]]
        first[owners[at]] = series[at]
        count[owners[at]] += 1


@compiled
def _newest(
    ports: Ints, first: Records, after: Records, clock: Records, now_ns: int, usual_ns: int, samples: Ints
) -> None:
    for at in range(len(ports)):
        if ports[at] >= 0:
            found = _newest_of(ports[at], first, after, clock, now_ns, usual_ns, samples[at, 0], samples[at, 1])
            samples[at, 0], samples[at, 1] = found


@compiled
def _newest_of(
    port: int, first: Records, after: Records, clock: Records, now_ns: int, usual_ns: int, at_ns: int, every_ns: int
) -> tuple[int, int]:
    series = first[port]
    while series != END:
        its = clock[series]
        interval = its.interval or usual_ns
        if (its.at > at_ns or (its.at == at_ns and interval < every_ns)) and now_ns - its.heard <= 5 * interval:
            at_ns, every_ns = its.at, interval
        series = after[series]
    return at_ns, every_ns
