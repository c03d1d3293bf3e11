"""The latest value of every signal of every series of one table, each at its own cadence."""

from collections import defaultdict

import numpy as np

from analytics.diagnosis.arrays import Reals, Records, as_bytes, extended, room_for
from fabricmodel.jit import compiled
from fabricmodel.topology import Ints, Mask
from ingest.event_time import AFTER_ALL
from ingest.series import NEVER

SAMPLE = "sample"
"""A signal that every row gives, whatever else it holds."""
DUE = -(2**63)
END = -1
_BLOCK_BITS = 7

# `at` goes by the device's clock, and `heard` by the event clock, so that a device whose clock is behind does not look
# silent. `interval` is 0 until two samples have been seen.
_CLOCK = np.dtype([(name, np.int64) for name in ("at", "heard", "interval", "last_gap")])
_UNSET = as_bytes(np.array((NEVER, NEVER, 0, 0), _CLOCK))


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

    def __init__(self, names: tuple[str, ...], remembered: str | None = None) -> None:
        self.names = names
        self.values: Reals = np.empty((0, len(names) + 1), np.float32)
        """By series and signal. The last column has the value of `remembered` before its latest."""
        self.clocks: Records = np.empty((len(names) + 1, 0), _CLOCK)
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
        self._remembered = names.index(remembered) if remembered else END
        self._new: list[Ints] = []

    def __len__(self) -> int:
        return len(self.values)

    def has(self, name: str) -> bool:
        """A signal exists once some series has reported it."""
        return len(self) > 0 if name == SAMPLE else name in self.names and bool(self._seen[self.names.index(name)])

    def grow(self, size: int, expected: int) -> None:
        """With room for the series `expected`, nothing is copied as they come."""
        if size > self.clocks.shape[1]:
            old, self.clocks = self.clocks, np.empty((len(self.clocks), room_for(size, expected)), _CLOCK)
            as_bytes(self.clocks)[: self.n_clocks, : len(self)] = as_bytes(old)[: self.n_clocks, : len(self)]
        as_bytes(self.clocks)[: self.n_clocks, len(self) : size] = _UNSET
        self.values = extended(self.values, size, np.nan, expected)
        self.stands_until = extended(self.stands_until, size, AFTER_ALL, expected)
        self._blocks_stand_until = extended(self._blocks_stand_until, (size >> _BLOCK_BITS) + 1, AFTER_ALL)

    def expire(self, series: Ints) -> None:
        """What was worked out from these has to be worked out again."""
        self.stands_until[series] = self._blocks_stand_until[series >> _BLOCK_BITS] = DUE

    def due(self, now_ns: int) -> Ints:
        return _due(self.stands_until, self._blocks_stand_until, now_ns)

    def apply(self, series: Ints, times: Ints, gaps: Ints, values: Reals, now_ns: int) -> None:
        """`values` is by signal and row. `gaps` has the time since a row's counters last came, or 0, and is used up."""
        self._part_clocks(values)
        new = _apply(
            series, times, gaps, values, now_ns, self.values, self._remembered, *self.timing, self._blocks_stand_until
        )
        if len(new):
            self._new.append(series[new])
            firsts, (least, most) = times[new][times[new] > 0], self.first_times
            self.first_times = int(firsts.min(initial=least)), int(firsts.max(initial=most))

    @property
    def timing(self) -> tuple[Records, Ints, Ints]:
        return self.clocks[: self.n_clocks], self.clock_of, self.stands_until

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
                clocks[self.n_clocks] = clocks[clock] if clock else _UNSET
                self.clock_of[signals], self._seen[signals] = self.n_clocks, True
                self.n_clocks += 1


@compiled
def _apply(
    series: Ints,
    times: Ints,
    gaps: Ints,
    new_values: Reals,
    now_ns: int,
    values: Reals,
    remembered: int,
    clocks: Records,
    clock_of: Ints,
    stands_until: Ints,
    blocks: Ints,
) -> Ints:
    """Returns the rows that are the first of their series."""
    firsts, count, taken = np.empty(len(series), np.int64), 0, np.empty(len(series), np.uint32)
    # Unsigned indices spare the test for one that counts from the end.
    for clock in range(1, len(clocks)):
        n_taken = -1
        for signal in range(len(clock_of)):
            if clock_of[signal] != clock:
                continue
            if n_taken < 0:
                n_taken = _take(series, times, gaps, new_values[signal], now_ns, clocks[clock], stands_until, taken)
            for row in taken[:n_taken]:
                one = np.uint64(series[row])
                if signal == remembered:
                    values[one, len(clock_of)] = values[one, signal]
                values[one, signal] = new_values[signal, row]
    # One poll may come as several rows a moment apart, so the rows' cadence is that of what they hold.
    for row in range(len(series)):
        one = np.uint64(series[row])
        blocks[one >> np.uint64(_BLOCK_BITS)] = DUE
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
        if not np.isnan(values[row]) and times[row] > clock[one].at:
            gap = 0 if clock[one].at == NEVER else times[row] - clock[one].at
            _tick(clock[one], times[row], gap, now_ns)
            gaps[row] = gap if gaps[row] == 0 or 0 < gap < gaps[row] else gaps[row]
            stands_until[one], taken[count] = DUE, row
            count += 1
    return count


@compiled
def _tick(clock: np.record, at_ns: int, gap: int, now_ns: int) -> None:
    if gap > 0:
        # An outage is no new cadence, and neither is one early poll; the same gap twice is.
        known = clock["interval"]
        repeated = abs(gap - clock["last_gap"]) < gap // 4
        clock["interval"] = gap if known == 0 or repeated else max(min(gap, known + known // 2), known // 2)
        clock["last_gap"] = gap
    clock["at"], clock["heard"] = at_ns, max(at_ns, now_ns)


@compiled
def _due(stands_until: Ints, blocks: Ints, now_ns: int) -> Ints:
    """A block that has a series due is looked through once more next time, when its new times are known."""
    chosen = np.flatnonzero(blocks < now_ns)
    due, count = np.empty((len(chosen) << _BLOCK_BITS) + 1, np.int64), np.uint64(0)
    for block in chosen:
        own = stands_until[block << _BLOCK_BITS : (block + 1) << _BLOCK_BITS]
        soonest = AFTER_ALL
        for at in range(len(own)):
            soonest = min(soonest, own[at])
        blocks[block] = soonest
        for at in range(len(own) if soonest < now_ns else 0):
            due[count] = (block << _BLOCK_BITS) + at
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
