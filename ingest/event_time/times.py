"""Event time: when a row happened, how long it is held for others to catch up, and which timestamps to distrust."""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from fabricscope.ingest.counters.series import filled
from fabricscope.ingest.validation.rows import rejects_frame
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import REJECTS
from fabricscope.model.topology import Ints
from fabricscope.model.units import HOUR

BEFORE_ALL = -1
AFTER_ALL = 2**63 - 1
AHEAD = "clock_ahead_ns"
"""A column that rows have on their way to diagnosis, if a clock among them is wrong: by how much, or empty."""

# A leap in time is suspect beyond both of these, and believed once this many timestamps in a row lie past it.
_LEAP_NS = HOUR
_LEAP_INTERVALS = 100
_CONFIRMING_TIMES = 3


def event_time(table: Table) -> pl.Expr:
    """A collective is known when it ends. Empty for a row that has no time."""
    if table.shape == "intervals":
        return (pl.col("start_ns") + pl.col("duration_ns").fill_null(0)).alias("event_ns")
    return pl.col("ts_ns").alias("event_ns")


def event_times(table: Table, rows: pl.DataFrame) -> Ints:
    """The same as an array. A row without a time waits for nothing, so it has `BEFORE_ALL`."""
    if table.shape == "events":
        # A log's local time may pass for UTC, and must not take the clock into the future.
        return np.minimum(filled(rows["ts_ns"], BEFORE_ALL), time.time_ns())
    if table.shape == "samples":
        times, ahead = filled(rows["ts_ns"], BEFORE_ALL), rows.get_column(AHEAD, default=None)
        return times if ahead is None else times - filled(ahead, 0)
    starts = filled(rows["start_ns"], BEFORE_ALL)
    return np.where(starts == BEFORE_ALL, BEFORE_ALL, starts + filled(rows["duration_ns"], 0))


class Held:
    """Rows that wait for their time. There is at least one."""

    def __init__(self, rows: pl.DataFrame, times: Ints) -> None:
        self.rows, self._times = rows, times
        self.earliest_ns, self.latest_ns = int(times.min()), int(times.max())

    def split(self, through_ns: int) -> tuple[pl.DataFrame | None, "Held | None"]:
        """The rows up to that time, and the others. Rows that are in order are not copied."""
        if self.latest_ns <= through_ns:
            return self.rows, None
        if self.earliest_ns > through_ns:
            return None, self
        due = self._times <= through_ns
        if due[: (count := int(np.count_nonzero(due)))].all():
            return self.rows[:count], Held(self.rows[count:], self._times[count:])
        return self.rows.filter(due), Held(self.rows.filter(~due), self._times[~due])


class StrayFilter:
    """Keeps an absurd timestamp from moving the clock of one source.

    Rows far ahead of the rest are set aside. If the source follows them, it had an outage and they are let through;
    if it carries on at the old time, they are strays.
    """

    def __init__(self, table: Table) -> None:
        self._table, self._time = table, event_time(table)
        self._recent = np.empty(0, np.int64)
        self._series = 0
        self.aside = table.empty()

    def split(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The rows to use now, and the strays."""
        if self._table.shape == "events":  # which have no pace, so no gap is suspect
            return frame, self.aside
        waiting, before = self.aside, self._recent[-1] if len(self._recent) else BEFORE_ALL
        if not waiting.is_empty():
            frame = pl.concat([waiting, frame], how="diagonal")
        times = event_times(self._table, frame)
        # A device's rows share a time, and skipping repeats is far cheaper than sorting them.
        times = np.sort(np.concatenate([self._recent, _without_repeats(times)]))
        times = _without_repeats(times[times.searchsorted(BEFORE_ALL, "right") :])
        limit = self._last_believable(times, before, frame)
        self._recent = times[times <= limit][-64:]
        if limit == AFTER_ALL:
            self.aside = self._table.empty()
            self._series = max(self._series, frame.height // max(1, len(times)))
            return frame, self.aside
        ahead = (self._time > limit).fill_null(False)
        strays = waiting.filter(ahead) if limit > before else waiting.clear()
        self.aside = frame.filter(ahead).slice(strays.height)
        # Nothing can confirm a leap into the future, and what is set aside holds its offsets back.
        future = (self._time > max(limit, time.time_ns()) + _LEAP_NS).fill_null(False)
        strays, self.aside = pl.concat([strays, self.aside.filter(future)], how="diagonal"), self.aside.filter(~future)
        return frame.filter(~ahead), strays

    def give_up(self) -> pl.DataFrame:
        """The rows set aside, for when nothing more will come to confirm them."""
        strays, self.aside = self.aside, self._table.empty()
        return strays

    def _last_believable(self, times: np.ndarray, before: int, frame: pl.DataFrame) -> int:
        gaps = np.diff(times)
        for at in np.flatnonzero((gaps > _LEAP_NS) & (times[1:] > before)):
            ahead = frame.select((self._time > times[at]).drop_nulls()).to_series()
            if times[at + 1] - _LEAP_NS > time.time_ns() >= times[at]:
                return int(times[at])
            followed = len(gaps) - at >= _CONFIRMING_TIMES and ahead.is_sorted()
            if followed or at < 1 or gaps[at] < _LEAP_INTERVALS * np.median(gaps[:at]):
                continue
            series = max(self._series, frame.n_unique(self._table.series_keys))
            if frame.filter(self._time > times[at]).n_unique(self._table.series_keys) < max(2, series / 2 + 0.5):
                return int(times[at])
        return AFTER_ALL


def _without_repeats(values: Ints) -> Ints:
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def stray_rejects(strays: pl.DataFrame, source: str) -> Batch:
    if strays.is_empty():
        return {}
    rows = strays.select(pl.struct(pl.all()).struct.json_encode()).to_series()
    reason = "its time is over an hour ahead of the rows around it, and no others followed it there"
    return {REJECTS.name: rejects_frame(source, "after the others", reason, rows)}


@dataclass
class Watermark:
    """The event time before which no more rows are expected from any source.

    A source vouches for its newest event time, less the lateness bound. One that has been read to its end also vouches
    for all that any source had delivered a lateness bound earlier by the wall clock, so silence holds nothing back.
    """

    lateness_ns: int
    value: int = BEFORE_ALL
    _newest: deque[tuple[int, int]] = field(default_factory=deque)
    _vouched: dict[Any, int] = field(default_factory=dict)

    def advance(
        self, latest: Mapping[Any, int], at_end: Mapping[Any, int], wall_ns: int, fed_ns: int = AFTER_ALL
    ) -> int:
        """`latest` has every source's newest event time; `at_end`, when sources were just seen to have no more.

        Beyond `fed_ns` silence proves nothing, since whatever feeds the sources is known to be behind.
        """
        newest = min(max(latest.values(), default=BEFORE_ALL), fed_ns)
        if not self._newest or newest > self._newest[-1][1]:
            self._newest.append((wall_ns, newest))
        for source, seen_ns in at_end.items():
            # When all are silent at once, a sender may only have stalled between two partitions.
            until_ns = seen_ns - self.lateness_ns * (1 if self._newest[-1][0] > seen_ns - self.lateness_ns else 2)
            while len(self._newest) > 1 and self._newest[1][0] <= until_ns:
                self._newest.popleft()
            if self._newest[0][0] <= until_ns:
                self._vouched[source] = self._newest[0][1]
        # The row at exactly a source's newest time may be only the first of several, hence the 1.
        through = (max(t - self.lateness_ns - 1, self._vouched.get(source, BEFORE_ALL)) for source, t in latest.items())
        self.value = max(self.value, min(through, default=BEFORE_ALL))
        return self.value
