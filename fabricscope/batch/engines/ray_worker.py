"""One Ray actor. It reads its turn of the input for all shards, and then orders, stores and judges its own shard."""

import io
import os
import pickle
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.batch.extent import Coverage
from fabricscope.config import Config
from fabricscope.ingest.counters.stream import Tally
from fabricscope.ingest.event_time.times import sort_times
from fabricscope.ingest.readers.merge import Load, TimeMerge
from fabricscope.ingest.readers.names import Names
from fabricscope.ingest.readers.pieces import Sifter
from fabricscope.ingest.readers.recorded_clocks import RecordedClocks
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.analyses import Analysed
from fabricscope.ingest.store.delta.table import DeltaFolder
from fabricscope.ingest.wire.digest import Digest
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.errors import FabricscopeError, InputError
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import REJECTS, TABLES
from fabricscope.model.topology import Ints
from fabricscope.recorder import STATIC, Recorder

ROWS_A_MARK = 4096


class Contents(NamedTuple):
    """What the driver learns of a piece, without its rows."""

    rows: Counter[str]
    rejects: Batch
    marks: Ints
    """The times of one row in every `ROWS_A_MARK`."""


class Findings(NamedTuple):
    """Of one shard, for the driver to add up."""

    tally: Tally
    sifter: Sifter
    clocks: RecordedClocks
    own: Analysed
    rejects: pl.DataFrame
    tails: pl.DataFrame


class RayWorker:
    def start(
        self, config: Config, sifter: Sifter, location: str | None, identity: str | None, environment: dict[str, str]
    ) -> None:
        os.environ.update(environment)
        try:
            store = Store.open(location) if location else None
        except InputError:
            store = None
        if location and not (store and store.tables[INCIDENT_LOG.name].identity() == identity):
            raise InputError(
                f"{location}: a Ray worker cannot see this store. Use S3, or a folder that all nodes share"
            )
        self._recorder, self._sifter = Recorder(config, store, followed=STATIC), sifter
        self._merge, self._clocks, self._coverage = TimeMerge(), RecordedClocks(), Coverage(Analysed())

    def describe(self, topology: Batch) -> None:
        self._recorder.take(topology)

    def read(self, piece: bytes | Batch, shards: int) -> tuple[Contents | Batch | None, ...]:
        """Its contents, and each shard's part. The contents are None if it cannot be read from here."""
        try:
            batch: Batch = pickle.loads(piece)() if isinstance(piece, bytes) else dict(piece)
        except (FabricscopeError, OSError):
            return (None,) * (1 + shards)
        rejects = {REJECTS.name: batch.pop(REJECTS.name)} if REJECTS.name in batch else {}
        times = (np.sort(sort_times(TABLES[name], rows).to_numpy())[::ROWS_A_MARK] for name, rows in batch.items())
        marks, counts = np.concatenate([np.zeros(0, np.int64), *times]), {name: len(batch[name]) for name in batch}
        return Contents(Counter(counts), rejects, marks), *_sharded(batch, self._sifter.names, shards)

    def hold(self, *parts: Batch) -> None:
        for part in parts:
            self._merge.add(part)

    def advance(self, until_ns: int | None) -> list[Digest]:
        """Through the rows before that time or, with None, through all that are left."""
        batches = self._merge.batches() if until_ns is None else self._merge.take_before(until_ns)
        digests = [self._take(self._clocks.correct(self._sifter(self._clocks.survey(one)), False)) for one in batches]
        return [*digests, self._take(self._clocks.end())] if until_ns is None else digests

    def finish(self) -> Findings:
        recorder = self._recorder
        recorder.write(last=True)
        recorder.sum_up()
        with self._coverage as seen:
            tails = seen.tails()
        recorder.writer.wait()
        return Findings(recorder.tally, self._sifter, self._clocks, seen.own, seen.rejects, tails)

    def _take(self, batch: Batch) -> Digest:
        self._coverage.note(batch)
        digest = self._recorder.take(batch)
        if self._recorder.commits_owed:
            self._recorder.write()
        return digest


def packed(load: Load) -> bytes:
    """For a worker, which opens a store by itself, with its own credentials."""
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.dispatch_table = {
        Table: lambda table: (_table, (table.name,)),
        DeltaFolder: lambda folder: (_folder, (folder.location.uri, folder.table.name)),
    }
    pickler.dump(load)
    return buffer.getvalue()


def _table(name: str) -> Table:
    return TABLES[name]


@cache
def _folder(location: str, name: str) -> DeltaFolder:
    return Store.open(location).tables[name]


def _sharded(batch: Batch, names: Names, shards: int) -> list[Batch]:
    """By the names that the rows will be given, so that all spellings of a device meet."""
    parts: list[Batch] = [{} for _ in range(shards)]
    for name, renamed in names.apply(batch).items():
        rows = batch[name].with_columns((renamed[str(TABLES[name].partition_key)].hash() % shards).alias("shard"))
        for (shard,), part in rows.partition_by("shard", as_dict=True, include_key=False).items():
            parts[shard][name] = part
    return parts
