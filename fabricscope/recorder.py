"""A worker's half of the pipeline: validated rows in, stored rows and digests out. Files and streams both use it."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import polars as pl

from fabricscope.analytics.state.worker.digester import Digester
from fabricscope.background import Stage
from fabricscope.config import Config
from fabricscope.ingest.counters.stream import TableStream, Tally, Unwritten
from fabricscope.ingest.event_time.clock_offsets import Retimer
from fabricscope.ingest.event_time.times import at_true_times
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import WriterState
from fabricscope.ingest.store.late_rows import add_rejects
from fabricscope.ingest.wire.digest import Digest
from fabricscope.ingest.wire.digest_tables import PORT_TABLES
from fabricscope.model.schema import Batch
from fabricscope.model.tables import COLLECTIVES, DEVICES, LINKS, REJECTS, TABLES
from fabricscope.model.topology import Topology
from fabricscope.tail_keeper import TailKeeper

ROWS_A_COMMIT = 400_000
_WRITER_NICENESS = 7
STATIC = tuple(name for name, table in TABLES.items() if not table.time)


class Recorder:
    """Writes go on in the background, one at a time, while the next rows are taken."""

    def __init__(
        self, config: Config, store: Store | None, tally: Tally | None = None, followed: Collection[str] = ()
    ) -> None:
        """The `followed` tables are used, but another recorder stores and counts them."""
        self._store, self._followed = store, followed
        self.tally, self.tails = tally or Tally(), TailKeeper(store, config.pipeline.tail_window) if store else None
        self.static = {name: store.read(name) if store else TABLES[name].empty() for name in STATIC}
        """It is replaced when rows have come, and so are those of its tables that they are for."""
        self.topology = Topology.build(self.static[LINKS.name], self.static[DEVICES.name])
        self.streams = {
            name: TableStream(table, self.topology, store, self.tally) for name, table in TABLES.items() if table.time
        }
        self._retimers = {name: Retimer(stream) for name, stream in self.streams.items()}
        self._handed_on: Batch | None = None
        self.digester = Digester(config.diagnosis.rules, self.topology)
        self._arrived: dict[str, list[pl.DataFrame]] = {}
        """Rows of the tables without a time, until telemetry needs them."""
        self._unwritten: dict[str, list[pl.DataFrame]] = {}
        self._overwritten = 0
        self.writer = Stage("writer", _WRITER_NICENESS)

    @property
    def commits_owed(self) -> int:
        """How many times `ROWS_A_COMMIT` are unwritten."""
        rejects = sum(map(len, self._unwritten.get(REJECTS.name, [])))
        return (rejects + sum(stream.unwritten_rows for stream in self.streams.values())) // ROWS_A_COMMIT

    @property
    def overwritten(self) -> int:
        """Samples that came again with another value of a counter."""
        return self._overwritten + sum(stream.overwritten for stream in self.streams.values())

    @property
    def static_unwritten(self) -> bool:
        return any(name in self._unwritten for name in STATIC)

    def recall(self, name: str, from_ns: int, own: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        """After a restart, so that the first new sample of each series has a rate."""
        for frame in self.streams[name].recall(from_ns, own):
            if name in PORT_TABLES:  # later rows come again
                self.digester.digest({name: frame.filter(pl.col("ts_ns") <= from_ns)}, self.topology)
            elif name == COLLECTIVES.name and self.tails:  # the last may not have been worked out before a crash
                self.tails.owe(frame)

    def take(self, batch: Batch) -> Digest:
        return self.keep(batch)()

    def keep(self, batch: Batch) -> Callable[[], Digest]:
        """Keeps the rows for the next write. What it returns makes their digest, and must be called in turn."""
        self.tally.rows.update({name: rows.height for name, rows in batch.items() if name not in self._followed})
        for name in batch.keys() - self.streams.keys():
            if self._store and name not in self._followed:
                self._unwritten.setdefault(name, []).append(batch[name])
            if name in self.static:
                self._arrived.setdefault(name, []).append(batch[name])
        taken = {}
        for name, rows in batch.items():
            if name in self.streams and rows.height:
                self.describe()
                taken[name] = self._retimers[name].take(rows, self.topology)
        if COLLECTIVES.name in taken:
            if self.tails:
                self.tails.owe(batch[COLLECTIVES.name])
            # The store merges a rank's entering and leaving a collective, but to a detector they are two events.
            taken[COLLECTIVES.name] = at_true_times(COLLECTIVES, batch[COLLECTIVES.name])
        return partial(self.digester.digest, taken, self.topology)

    def describe(self) -> None:
        """Puts newly arrived topology and placement to use."""
        arrived, self._arrived = self._arrived, {}
        for name, frames in arrived.items():
            self.static = self.static | {name: TABLES[name].merge_duplicates(pl.concat([self.static[name], *frames]))}
        if arrived.keys() & {LINKS.name, DEVICES.name}:
            self.topology = Topology.build(self.static[LINKS.name], self.static[DEVICES.name])
            for stream in self.streams.values():
                stream.use(self.topology)

    def changed_static(self) -> Batch | None:
        """The tables without a time, whole, the first time and whenever rows have come for them since."""
        self.describe()
        before, self._handed_on = self._handed_on, self.static
        return None if before is self.static else self.static

    def detach(self, state: Mapping[str, WriterState] | None = None, last: bool = False) -> Callable[[], None]:
        """All that has been taken, as work for `writer`."""
        if self._store is None or self.tails is None:
            return lambda: None
        untimed, self._unwritten = self._unwritten, {}
        timed = [stream.detach() for stream in self.streams.values()]
        return partial(self._write, self._store, untimed, timed, state or {}, self.tails.detach(last))

    def write(self, last: bool = False) -> None:
        self.writer.start(self.detach(last=last))

    def write_static(self, state: Mapping[str, WriterState]) -> None:
        """Stores the tables without a time now, beside any write under way. Their offsets follow with the next."""
        for name in [name for name in STATIC if name in self._unwritten]:
            assert self._store is not None
            self._store.upsert(name, pl.concat(self._unwritten[name]), state.get(name))
            del self._unwritten[name]

    def sum_up(self) -> None:
        """Completes the tally of an input that has ended."""
        for stream in self.streams.values():
            stream.sum_up()

    def close(self) -> None:
        self.writer.close()
        if self.tails:
            self.tails.close()

    def _write(
        self,
        store: Store,
        untimed: dict[str, list[pl.DataFrame]],
        timed: list[Unwritten],
        state: Mapping[str, WriterState],
        then: Callable[[], None],
    ) -> None:
        """Rejects go first: once a table's offsets are committed, its messages are not read again."""
        for name in (REJECTS.name, *STATIC):
            frames, own = untimed.get(name), state.get(name)
            if frames and name == REJECTS.name:
                add_rejects(store.tables[name], pl.concat(frames), own)
            elif frames:
                store.upsert(name, pl.concat(frames), own)
            elif own and own.progress:
                store.tables[name].commit(lambda _: None, own)
        for unwritten in timed:
            unwritten.write(state.get(unwritten.table.name))
            self._overwritten += unwritten.overwritten
        then()
