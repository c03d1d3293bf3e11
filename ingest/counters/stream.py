"""One timed table on its way from validated rows to the store: order, rates, then a commit."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from fabricscope.ingest.counters.job_floors import JobFloors
from fabricscope.ingest.counters.rates import Rates, slow_interval
from fabricscope.ingest.counters.series import SERIES, SeriesIndex
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta import table as delta
from fabricscope.ingest.store.delta.table import DeltaFolder, WriterState
from fabricscope.ingest.store.late_rows import merge_late_rows, merge_rated_rows
from fabricscope.ingest.validation.conflicts import contradicted
from fabricscope.model.derived_tables import RATES_OF, STORED
from fabricscope.model.schema import Table
from fabricscope.model.topology import Mask, Topology
from fabricscope.model.units import MINUTE

# How many of its own intervals away a late sample's neighbours are looked for.
_REACH_INTERVALS = 5
_RECALLED_NS = 5 * MINUTE


@dataclass
class Tally:
    rows: Counter[str] = field(default_factory=Counter)
    """Received, by table."""
    late_rows: int = 0
    resets: int = 0
    devices: set[str] = field(default_factory=set)
    """Those that reported counters. Like the interval between their samples, it is known once the input has ended."""
    interval_ns: int = 0

    def add(self, other: "Tally") -> None:
        self.rows.update(other.rows)
        self.late_rows += other.late_rows
        self.resets += other.resets
        self.devices |= other.devices
        self.interval_ns = max(self.interval_ns, other.interval_ns)


@dataclass
class Unwritten:
    """What one write holds. Once detached from its stream, another thread may write it."""

    table: Table
    folder: DeltaFolder | None
    topology: Topology
    appended: list[pl.DataFrame] = field(default_factory=list)
    merged: list[pl.DataFrame] = field(default_factory=list)
    rated: list[pl.DataFrame] = field(default_factory=list)
    """Late too, but with rates that their neighbours in the table cannot give."""
    reach_ns: int = 0
    overwritten: int = 0
    """Once written: stored samples that were given another value of a counter."""

    def write(self, state: WriterState | None = None) -> None:
        """Progress is committed with the last of the rows, so it never claims more than the table has."""
        if self.folder is None:
            return
        last = state or WriterState()
        first = last.without_progress()
        late = self.merged or self.rated
        if self.appended:
            self.folder.append(pl.concat(self.appended), first if late else last)
        if self.rated:
            merge_rated_rows(self.folder, pl.concat(self.rated), first)
        if self.merged:
            self.overwritten = merge_late_rows(
                self.folder, self.table, pl.concat(self.merged), self.topology, self.reach_ns, first
            )
        if last.progress and (late or not self.appended):
            self.folder.commit(lambda _: None, last)


class TableStream:
    """Rows that extend their series are appended. Any other is merged into what is stored, which is slower."""

    def __init__(self, table: Table, topology: Topology, store: Store | None, tally: Tally | None = None) -> None:
        self.table, self._tally = table, tally or Tally()
        self.index = SeriesIndex(table, coded=table.name in RATES_OF)
        self._folder = store.tables[table.name] if store else None
        self._rates = Rates(self.index, topology) if table.name in RATES_OF else None
        self._jobs = JobFloors(self.index, self._folder) if table.shape == "intervals" else None
        self._unwritten = Unwritten(table, self._folder, topology)
        self._interval_ns = 0
        self.overwritten = 0
        """Samples that came twice in one batch, with two values of a counter."""
        # The index knows nothing of rows from before this start, so anything among them may be a repeat.
        self._stored = store.time_range(table.name) if store else None
        self._unknown_through = self._stored[1] if self._stored else None

    @property
    def unwritten_rows(self) -> int:
        return sum(map(len, (*self._unwritten.appended, *self._unwritten.merged, *self._unwritten.rated)))

    def use(self, topology: Topology) -> None:
        self._unwritten.topology = topology
        if self._rates:
            self._rates.use(topology)

    def recall(self, from_ns: int, own: Callable[[pl.DataFrame], pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Reads back where the `own` series stood at that time and since. It works as it is iterated."""
        if self._folder is None or self._stored is None or self.table.shape == "events":
            return
        time, from_ns = delta.field(str(self.table.time)), min(max(from_ns, self._stored[0]), self._stored[1])
        reach_ns = _RECALLED_NS
        if self._rates:
            # The slowest signal sets how far back every counter's previous value lies.
            recent = self._folder.scan((time >= from_ns - MINUTE) & (time <= from_ns), ["interval_ns"])
            reach_ns = 2 * max((slow_interval(frame, 0.99) for frame in recent), default=0) or reach_ns
        for stored in self._folder.scan(time >= from_ns - reach_ns, self.table.schema.names()):
            yield self._with_rates(self.index.admit(own(stored))[0])
        self._unknown_through = from_ns - reach_ns - 1
        if self._jobs:
            self._jobs.trust_index()

    def take(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows one a key, with their series ids and rates. They are kept for the next write.

        In a table with rates, devices and ports come back as a `NAME`.
        """
        if self.table.shape == "events":  # which have no series, so only the store can tell which are new
            self._unwritten.merged += [rows.select(self.table.schema.names())] if self._folder else []
            return self.table.merge_duplicates(rows)
        if self._jobs:
            self._jobs.forget_ended()
        frame, newer = self.index.admit(rows)
        self.overwritten += contradicted(self.table, rows) if frame.height < rows.height else 0
        frame = self._with_rates(frame)
        # A collective comes twice by design, as it begins and as it ends, and both are diagnosed.
        self._tally.late_rows += 0 if self._jobs else int(len(newer) - np.count_nonzero(newer))
        self._tally.resets += int(frame["reset"].sum()) if self._rates else 0
        if self._jobs:
            newer &= self._jobs.beyond(frame)
        elif self._unknown_through is not None:
            newer &= frame["ts_ns"].to_numpy() > self._unknown_through
        if self._folder:
            self._keep(frame, newer, self._unwritten.merged)
        return frame

    def keep_with_rates(self, rows: pl.DataFrame) -> None:
        """For rows that another stream has taken, by other times."""
        frame, newer = self.index.admit(rows.drop(SERIES))
        self._with_rates(frame[[*self.table.schema.names(), SERIES]])  # for the rows that `take` is given later
        if self._folder:
            self._keep(frame, newer & (frame["ts_ns"].to_numpy() > (self._unknown_through or 0)), self._unwritten.rated)

    def sum_up(self) -> None:
        if "device" in self.index.keys.columns:
            self._tally.devices.update(self.index.keys["device"].unique())
            self._tally.interval_ns = max(self._tally.interval_ns, self._interval_ns)

    def detach(self) -> Unwritten:
        taken, self._unwritten = self._unwritten, replace(self._unwritten, appended=[], merged=[], rated=[])
        return replace(taken, reach_ns=_REACH_INTERVALS * (self._interval_ns or MINUTE))

    def _with_rates(self, frame: pl.DataFrame) -> pl.DataFrame:
        if self._rates is None:
            return frame
        frame = self._rates.add_to(frame)
        self._interval_ns = max(self._interval_ns, slow_interval(frame, 0.95))
        return frame

    def _keep(self, frame: pl.DataFrame, append: Mask, late: list[pl.DataFrame]) -> None:
        stored = STORED[self.table.name]
        frame = frame[stored.schema.names()] if self._rates else stored.complete(frame)
        if append.all():
            self._unwritten.appended.append(frame)
            return
        if append.any():
            self._unwritten.appended.append(frame.filter(append))
        late.append(stored.complete(frame.filter(~append)))
