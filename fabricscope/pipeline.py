"""Validated rows in, stored rows and incidents out. Files and streams both go through it."""

from collections import Counter
from collections.abc import Mapping

import polars as pl
import pyarrow.dataset as ds

from analytics.diagnosis.correlator import Correlator
from analytics.tails import refresh_tails
from fabricmodel.derived_tables import RATES_OF, TAILS
from fabricmodel.incident import Incident
from fabricmodel.schema import Batch
from fabricmodel.tables import COLLECTIVES, DEVICES, LINKS, REJECTS, TABLES
from fabricmodel.topology import Topology
from fabricmodel.units import MINUTE
from fabricscope.config import Config
from ingest.event_time import event_time
from ingest.store import Store
from ingest.store.delta import Marks
from ingest.store.late_rows import add_rejects
from ingest.stream import TableStream

# How much a restart reads back to rebuild what the detectors knew.
_LOOK_BACK_SAMPLES = 20
_LOOK_BACK_NS = 5 * MINUTE


class Pipeline:
    def __init__(self, config: Config, store: Store | None) -> None:
        self._config, self._store = config, store
        self.correlator = Correlator(config.diagnosis)
        self.rows: Counter[str] = Counter()
        self.recent_tails = TAILS.empty()
        self.static = {name: store.read(name) if store else t.empty() for name, t in TABLES.items() if not t.time}
        self.topology = Topology.build(self.static[LINKS.name], self.static[DEVICES.name])
        self.streams = {name: TableStream(table, self.topology, store) for name, table in TABLES.items() if table.time}
        self.correlator.describe(self.static)
        self._arrived: dict[str, list[pl.DataFrame]] = {}
        """Rows of the tables without a time, until telemetry needs them."""
        self._unwritten: dict[str, list[pl.DataFrame]] = {}
        self._job_times: list[pl.Series] = []

    @property
    def unwritten_rows(self) -> int:
        rejects = sum(map(len, self._unwritten.get(REJECTS.name, [])))
        return rejects + sum(stream.unwritten_rows for stream in self.streams.values())

    @property
    def late_rows(self) -> int:
        return sum(stream.late_rows for stream in self.streams.values())

    def push(self, batch: Batch, through_ns: int) -> list[Incident]:
        """Takes rows, none more being expected up to `through_ns`. Returns the incidents that changed."""
        self.rows.update({name: rows.height for name, rows in batch.items()})
        for name in batch.keys() - self.streams.keys():
            if self._store:
                self._unwritten.setdefault(name, []).append(batch[name])
            if name in self.static:
                self._arrived.setdefault(name, []).append(batch[name])
        timed = {name: rows for name, rows in batch.items() if name in self.streams and rows.height}
        if timed:
            self.describe()
        if self._store and COLLECTIVES.name in timed:
            self._job_times.append(timed[COLLECTIVES.name]["start_ns"])
        taken = {name: self.streams[name].take(rows) for name, rows in timed.items()}
        # The store merges a rank's entering and leaving a collective, but to a detector they are two events.
        return self._diagnose(taken | {name: timed[name] for name in timed.keys() & {COLLECTIVES.name}}, through_ns)

    def describe(self) -> None:
        """Puts newly arrived topology and placement to use."""
        arrived, self._arrived = self._arrived, {}
        for name, frames in arrived.items():
            self.static[name] = TABLES[name].merge_duplicates(pl.concat([self.static[name], *frames]))
        if arrived.keys() & {LINKS.name, DEVICES.name}:
            self.topology = Topology.build(self.static[LINKS.name], self.static[DEVICES.name])
            for stream in self.streams.values():
                stream.use(self.topology)
        if arrived:
            self.correlator.describe(self.static)

    def write(self, marks: Mapping[str, Marks] | None = None) -> None:
        """Rejects go first: once a table's offsets are committed, its messages are not read again."""
        if self._store is None:
            return
        marks = marks or {}
        for name in (REJECTS.name, *self.static):
            frames, mark = self._unwritten.get(name), marks.get(name)
            if frames and name == REJECTS.name:
                add_rejects(self._store.tables[name], pl.concat(frames), mark)
            elif frames:
                self._store.upsert(name, pl.concat(frames), mark)
            elif mark and mark.progress:
                self._store.tables[name].commit(lambda _: None, mark)
            self._unwritten.pop(name, None)
        for name, stream in self.streams.items():
            stream.write(marks.get(name))
        self._refresh_tails(self._store)

    def resume(self, diagnosed_ns: int, still_open: list[Incident]) -> list[Incident]:
        """Rebuilds state from the store. Returns the changes in rows that were stored but not yet diagnosed."""
        assert self._store is not None
        stored = {name: _look_back(self._store, name, diagnosed_ns) for name in self.streams}
        self._job_times.append(stored[COLLECTIVES.name]["start_ns"])

        def replay(diagnosed: bool) -> list[Incident]:
            parts = {
                name: rows.filter((event_time(TABLES[name]) <= diagnosed_ns) == diagnosed)
                for name, rows in stored.items()
            }
            rows = {name: self.streams[name].recall(part) for name, part in parts.items() if part.height}
            return self._diagnose(rows, diagnosed_ns)

        replay(diagnosed=True)
        self.correlator.settle()
        self.correlator.tracker.resume(still_open, self.correlator.ports.interval_ns)
        return replay(diagnosed=False)

    def _diagnose(self, rows: Batch, through_ns: int) -> list[Incident]:
        return self.correlator.feed(
            rows, {name: stream.index.keys for name, stream in self.streams.items()}, through_ns
        )

    def _refresh_tails(self, store: Store) -> None:
        if not self._job_times:
            return
        times, window_ns = pl.concat(self._job_times), self._config.pipeline.tail_window
        if times.has_nulls():
            self.recent_tails = refresh_tails(store, None, None, window_ns)
        if times.null_count() < len(times):
            first_ns, last_ns = times.to_frame().select(first=pl.min("start_ns"), last=pl.max("start_ns")).row(0)
            self.recent_tails = refresh_tails(store, first_ns, last_ns, window_ns)
        self._job_times = []


def _look_back(store: Store, name: str, diagnosed_ns: int) -> pl.DataFrame:
    table, span = TABLES[name], store.time_range(name)
    if span is None:
        return table.empty()
    time, reach_ns = ds.field(table.time), _LOOK_BACK_NS
    if name in RATES_OF:
        # The slowest signal sets how far back every counter's previous value lies.
        intervals = store.read(name, time >= span[1] - MINUTE, ["interval_ns"])["interval_ns"]
        usual, slow = (int(intervals.quantile(share) or MINUTE) for share in (0.5, 0.99))
        reach_ns = max(_LOOK_BACK_SAMPLES * usual, 2 * slow)
    return store.read(name, time >= min(diagnosed_ns, span[1]) - reach_ns, table.schema.names())
