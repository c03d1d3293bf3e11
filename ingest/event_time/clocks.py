"""Finds the devices whose clocks are ahead, from the order of one source's rows, and marks by how much.

Only rows of one source are compared, so it does not matter how sources are shared out or which is read first. A row
is only ever moved back in time, and `ts_ns` is left as it came.
"""

import time
from statistics import median_low

import numpy as np
import polars as pl

from fabricscope.ingest.counters.series import key_hashes
from fabricscope.ingest.event_time.clock_offsets import LastHeard, Offset, Offsets
from fabricscope.ingest.event_time.clock_trial import LEAST_LEAD_NS, Trial, WallClock
from fabricscope.ingest.event_time.times import AHEAD, BEFORE_ALL
from fabricscope.model.jit import compiled
from fabricscope.model.schema import Table
from fabricscope.model.topology import Ints
from fabricscope.model.units import HOUR, MINUTE, SECOND

# More devices than this, or than a third, that leap together are taken to be right.
_MOST_SUSPECTS = 64
# After a step back, the stored rates are no use until the device has passed its wrong times, and one poll more.
_SETTLING_NS = 5 * MINUTE
_GIVE_UP_AFTER_NS = 90 * SECOND
_UNMARKED = -1


class Clocks:
    """Of one table in one source. The rows of a device in doubt are held, until its next poll as a rule."""

    def __init__(self, table: Table, offsets: Offsets | None = None, position: int = 0, live: bool = True) -> None:
        self._device, self._position, self._wall = str(table.partition_key), position, WallClock(live)
        self.offsets = offsets or Offsets()
        self._began_ns, self._front_ns, self._heard = BEFORE_ALL, BEFORE_ALL, LastHeard()
        self._trials: dict[str, Trial] = {}
        self._last_ns: dict[str, int] = {}
        """Of the devices with an offset or on trial, by their own clocks."""
        self._ids: dict[str, int] = {}
        self._held, self._came_ns = table.empty(), 0
        self._marks: Ints = np.empty(0, np.int64)

    @classmethod
    def of(cls, table: Table, offsets: Offsets | None = None, position: int = 0, live: bool = True) -> "Clocks | None":
        """Collectives have none: ranks report in no order, and a host's offset would be taken for a straggler's lag."""
        return cls(table, offsets, position, live) if table.shape == "samples" else None

    @property
    def overdue(self) -> bool:
        """Rows are held, and nothing has come for long that could decide about them."""
        return bool(self._trials) and time.monotonic_ns() - self._came_ns > _GIVE_UP_AFTER_NS

    def complete(self, position: int) -> int:
        """Given the source's position, that before which no row is held."""
        self._position = position
        return min((trial.position for trial in self._trials.values()), default=position)

    def mark(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows to use now. They have an `AHEAD` column only if a clock among them is, or lately was, wrong."""
        if rows.is_empty():
            return rows
        self._came_ns, times = time.monotonic_ns(), rows.get_column("ts_ns").to_numpy()
        if self._front_ns == BEFORE_ALL:
            self._begin(rows)
        if not self._trials and not self.offsets.devices:
            stop, front_ns = _follow(times, self._marks[:0], self._marks[:0], 0, self._front_ns, LEAST_LEAD_NS)
            if stop == len(times):
                self._front_ns = front_ns
                self._heard.add(rows.get_column(self._device), times)
                return rows
        return self._examine(rows)

    def give_up(self) -> pl.DataFrame:
        """The rows that are held, with their clocks believed."""
        self._marks = np.full(self._held.height, _UNMARKED)
        for name in list(self._trials):
            self._close(name)
        return self._part(self._held)

    def _begin(self, rows: pl.DataFrame) -> None:
        firsts = rows[self._device, "ts_ns"].unique(self._device, keep="first")
        times = [at_ns - (self.offsets.of(name) or 0) for name, at_ns in firsts.iter_rows()]
        self._front_ns, self._heard = median_low(times), LastHeard(len(times))
        if len(times) < 3 and self._wall.is_future(self._front_ns):
            self._front_ns = time.time_ns()
        self._began_ns = self._front_ns

    def _examine(self, new: pl.DataFrame) -> pl.DataFrame:
        rows, at = pl.concat([self._held, new], rechunk=True), self._held.height
        names, times = rows[self._device], rows["ts_ns"].to_numpy()
        ids, noted = key_hashes(names.to_frame()), at
        self._marks = np.full(rows.height, _UNMARKED)
        while at < rows.height:
            watched = np.sort(np.array([self._id(name) for name in (*self._trials, *self.offsets.devices)], np.int64))
            stop, front_ns = _follow(times, ids, watched, at, self._front_ns, LEAST_LEAD_NS)
            if self._trials and stop > at:
                self._witness(np.unique(ids[at:stop][times[at:stop] >= self._front_ns - LEAST_LEAD_NS]).tolist())
            self._advance(front_ns)
            if stop == rows.height:
                break
            at, name = _end_of_run(times, ids, stop), names[stop]
            if name not in self._trials and name not in self._last_ns:
                self._heard.add(names[noted:stop], times[noted:stop])
                noted = stop
            self._ids[name] = int(ids[stop])
            self._judge(name, int(times[stop]), (stop, at))
        self._heard.add(names[noted:], times[noted:])
        self._forget_the_gone()
        return self._part(rows)

    def _forget_the_gone(self) -> None:
        for name in self.offsets.devices.keys() - self._trials.keys():
            if self._front_ns - self._last_ns.get(name, self._began_ns) > HOUR:
                self.offsets.put(name, None)
                self._last_ns.pop(name, None)

    def _judge(self, name: str, raw_ns: int, run: tuple[int, int]) -> None:
        last_ns, self._last_ns[name] = self._last_ns.get(name), raw_ns
        trial, went_back = self._trials.get(name), last_ns is not None and raw_ns < last_ns - LEAST_LEAD_NS
        if trial and went_back:
            # Rows that are out of order look the same as a leap that is taken back, except to the wall clock.
            self._close(name, ahead=trial.future and trial.is_outvoted(self._alike(trial)))
            self._last_ns[name], trial = raw_ns, None
        if trial is None:
            base_ns = self._offset(name, raw_ns, last_ns is None, went_back)
            at_ns = raw_ns - (base_ns or 0)
            if at_ns <= self._front_ns + LEAST_LEAD_NS or self._wall.is_present(at_ns) or not self._can_judge(raw_ns):
                self._marks[slice(*run)] = _UNMARKED if base_ns is None else base_ns
                if base_ns is None:
                    del self._last_ns[name]
                if at_ns >= self._front_ns - LEAST_LEAD_NS:
                    self._witness([self._id(name)])
                self._advance(at_ns)
                return
            previous_ns = self._heard.of(name) if last_ns is None else last_ns - (base_ns or 0)
            previous_ns = previous_ns if previous_ns is not None and previous_ns <= self._front_ns else None
            future = self._wall.is_future(at_ns)
            trial = self._trials[name] = Trial(base_ns, at_ns, self._front_ns, previous_ns, self._position, future)
        trial.rows.append(run)
        at_ns = raw_ns - (trial.base_ns or 0)
        if verdict := trial.hear(at_ns, self._front_ns, self._alike(trial)):
            self._close(name, ahead=verdict == "ahead")
            self._advance(at_ns - (trial.lead_ns if verdict == "ahead" else 0))
        elif len(self._trials) > min(_MOST_SUSPECTS, max(1, self._heard.count(self._front_ns) // 3)):
            self._advance(median_low(one.first_ns for one in self._trials.values()))

    def _offset(self, name: str, raw_ns: int, first: bool, went_back: bool) -> int | None:
        """That of a device which has had one: as before, or 0 if that fits the others better."""
        if (known := self.offsets.devices.get(name)) is None:
            return None
        fits = 2 * (raw_ns - self._front_ns) > known.ahead_ns and not went_back
        if fits and (
            known.until_ns is None or (first and raw_ns < known.until_ns and not self._wall.is_present(raw_ns))
        ):
            self.offsets.put(name, Offset(ahead_ns=known.ahead_ns))
            return known.ahead_ns
        if known.until_ns is None:
            self.offsets.put(name, Offset(ahead_ns=known.ahead_ns, until_ns=raw_ns + known.ahead_ns + _SETTLING_NS))
        elif self._front_ns > known.until_ns:
            self.offsets.put(name, None)
            return None
        return 0

    def _close(self, name: str, ahead: bool = False) -> None:
        trial = self._trials.pop(name)
        mark = _UNMARKED if trial.base_ns is None else trial.base_ns
        if ahead:
            mark, known = (trial.base_ns or 0) + trial.lead_ns, self.offsets.devices.get(name)
            # Rows that are read again must be given the same times.
            mark = known.ahead_ns if known and abs(known.ahead_ns - mark) <= LEAST_LEAD_NS else mark
            self.offsets.put(name, Offset(ahead_ns=mark))
        elif trial.base_ns is None:
            del self._last_ns[name]
        for run in trial.rows:
            self._marks[slice(*run)] = mark

    def _advance(self, at_ns: int) -> None:
        """A device that the others have caught up with was only early."""
        self._front_ns = max(self._front_ns, at_ns)
        for name in [name for name, one in self._trials.items() if one.first_ns <= self._front_ns + LEAST_LEAD_NS]:
            self._close(name)
            self._witness([self._id(name)])

    def _can_judge(self, raw_ns: int) -> bool:
        return self._heard.count(self._front_ns) >= 3 or self._wall.is_future(raw_ns)

    def _alike(self, trial: Trial) -> int:
        """The devices on trial that are nearer to its time than to the others', itself among them."""
        return sum(2 * one.lead_ns >= trial.lead_ns for one in self._trials.values())

    def _witness(self, ids: list[int]) -> None:
        for trial in self._trials.values():
            if len(trial.witnesses) < 2 * _MOST_SUSPECTS:
                trial.witnesses.update(ids)

    def _id(self, name: str) -> int:
        if name not in self._ids:
            self._ids[name] = int(key_hashes(pl.DataFrame({self._device: [name]}))[0])
        return self._ids[name]

    def _part(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Holds the rows of the devices on trial, and gives the others."""
        held, marks = np.zeros(rows.height, np.bool_), self._marks
        for start, stop in (run for trial in self._trials.values() for run in trial.rows):
            held[start:stop] = True
        self._held = rows.filter(held) if self._trials else rows.clear()
        if self._trials:
            before = np.concatenate([[0], np.cumsum(held)])
            for trial in self._trials.values():
                trial.rows = [(int(before[start]), int(before[stop])) for start, stop in trial.rows]
            rows, marks = rows.filter(~held), marks[~held]
        if (marks == _UNMARKED).all():
            return rows
        return rows.hstack([pl.Series(AHEAD, marks).set(pl.Series(marks == _UNMARKED), None)])


@compiled
def _follow(times: Ints, ids: Ints, watched: Ints, start: int, front_ns: int, least_ns: int) -> tuple[int, int]:
    """The first row that leaps or is of a watched device, and the front before it."""
    for row in range(start, len(times)):
        if times[row] > front_ns + least_ns:
            return row, front_ns
        if len(watched) and (row == start or ids[row] != ids[row - 1]):
            at = np.searchsorted(watched, ids[row])
            if at < len(watched) and watched[at] == ids[row]:
                return row, front_ns
        front_ns = max(front_ns, times[row])
    return len(times), front_ns


@compiled
def _end_of_run(times: Ints, ids: Ints, start: int) -> int:
    stop = start + 1
    while stop < len(times) and ids[stop] == ids[start] and times[stop] == times[start]:
        stop += 1
    return stop
