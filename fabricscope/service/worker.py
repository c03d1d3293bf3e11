"""Stores some shards of the telemetry, and sends their digests to the correlator."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import polars as pl

from fabricscope.analytics.state.worker.sick_ports import SickPorts, restore, sick_ports
from fabricscope.background import Stage
from fabricscope.config import Config
from fabricscope.ingest.counters.stream import Tally
from fabricscope.ingest.event_time.times import BEFORE_ALL
from fabricscope.ingest.kafka.base import Transport
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import WriterState
from fabricscope.ingest.wire.digest_publisher import DigestPublisher
from fabricscope.ingest.wire.digest_tables import DIGEST_TABLES
from fabricscope.ingest.wire.intake import TOPOLOGY, Intake
from fabricscope.ingest.wire.publisher import partition_numbers, partition_of
from fabricscope.ingest.wire.topics import Layout
from fabricscope.model.derived_tables import TAILS
from fabricscope.model.errors import UnavailableError
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import PORTS, REJECTS, TABLES
from fabricscope.model.text import plural
from fabricscope.model.units import SECOND
from fabricscope.recorder import Recorder
from fabricscope.service.assignment import POLL_S, Assignment, InterruptedAssignmentError, is_behind

log = logging.getLogger(__name__)

_SICK, _SICK_EVERY_NS = "sick-ports-", 30 * SECOND
_CHECKPOINT_EVERY_NS = 60 * SECOND
_MOST_COMMITS_OWED = 3


class Worker(Assignment):
    def __init__(
        self,
        config: Config,
        store: Store,
        transport: Transport,
        layout: Layout,
        shards: frozenset[int],
        tally: Tally,
        store_id: str,
        relayed_ns: Callable[[], int],
    ) -> None:
        super().__init__("worker")
        self._config, self._store, self._transport, self._tally = config, store, transport, tally
        self.layout, self.shards, self._store_id, self._relayed_ns = layout, shards, store_id, relayed_ns
        self.recent_tails = TAILS.empty()
        self.heard_ns: int | None = None
        self.current_ns: int | None = None
        self.drained = False
        self.clock_offsets: dict[str, int] = {}
        self._described, self._reported_ns, self._told_overwritten = 0, BEFORE_ALL, 0
        self._written_ns = time.monotonic_ns()

    def begin(self, stack: ExitStack) -> None:
        held: dict[str, set[int]] = {REJECTS.name: set(self.shards)}
        for _, table, shard in self.layout.partitions():
            if shard in self.shards:
                held.setdefault(table.name, set()).add(shard)
        tables = self._store.tables
        self._claims = {name: tables[name].claim([f"share/{shard}" for shard in held[name]]) for name in held}
        self._held, digested = held, DIGEST_TABLES
        with self._kafka():
            self._publisher = stack.enter_context(
                closing(DigestPublisher(self._transport, self.layout, self.shards, self._store_id, digested))
            )
        # Offsets are read before the topology that they stand for, which another worker may be adding to.
        intake = Intake(self._transport, self.layout, self.shards, self._store, self._config.pipeline.lateness)
        self._intake, self._committed = stack.enter_context(closing(intake)), intake.checkpoints()
        recorder = Recorder(self._config, self._store, self._tally, () if 0 in self.shards else TOPOLOGY)
        self._recorder = stack.enter_context(closing(recorder))
        # Judging ports takes as long as reading them, so it has a thread of its own.
        self._sender = stack.enter_context(closing(Stage("digests")))
        self._through = {name: self._stored_through(name) for name in recorder.streams.keys() & held.keys()}
        for name, through_ns in self._through.items():
            recorder.recall(name, through_ns, partial(self._own_rows, TABLES[name]))
        self._sick = {shard: self._store.load(f"{_SICK}{shard}", SickPorts) or SickPorts() for shard in self.shards}
        restore(recorder.digester.watcher, [port for one in self._sick.values() for port in one.ports])
        self._sick_ns = time.monotonic_ns()

    def turn(self) -> None:
        intake, recorder = self._intake, self._recorder
        self._pass_on(partial(intake.poll, POLL_S, self._relayed_ns()))
        if intake.drained:  # so that the next rows do not wait for a large topology to be built
            recorder.describe()
        recorder.writer.wait(only_if_done=True)
        self._tell_overwritten()
        self.partitions = intake.partitions()
        self.recent_tails = recorder.tails.recent if recorder.tails else self.recent_tails
        self.heard_ns, self.current_ns, self.drained = intake.heard_ns, intake.current_ns, intake.drained
        self.reachable, self.clock_offsets = intake.reachable, intake.clock_offsets
        self.ready |= intake.drained or intake.through_ns > BEFORE_ALL

    def end(self, input_ended: bool) -> None:
        self._pass_on(self._intake.finish if input_ended else dict, last=True)
        self._sender.wait()
        self._recorder.writer.wait()
        self._tell_overwritten()

    def _tell_overwritten(self) -> None:
        """At the first, and at each tenfold."""
        if (count := self._recorder.overwritten) > 10 * self._told_overwritten:
            self._told_overwritten = count
            log.warning(
                "%s came again with other values of their counters, and the later ones stand. "
                "Two collectors, or two captures, use the same device names",
                plural(count, "sample"),
            )

    def _pass_on(self, read: Callable[[], Batch], last: bool = False) -> None:
        intake, recorder = self._intake, self._recorder
        resuming, batch = intake.current_ns is None, read()
        if self._sender.busy and not (batch or last):
            return
        digest = recorder.keep(batch)
        self._sender.wait()
        due = time.monotonic_ns() - self._written_ns >= self._config.pipeline.commit_every
        # Waiting for a slow write holds up digests, and so alerts. In a backlog memory matters more.
        owed, most = recorder.commits_owed, 1 if is_behind(intake.current_ns) else _MOST_COMMITS_OWED
        commits = last or owed >= most or ((due or owed) and not recorder.writer.busy)
        # The correlator takes the topology from the store, so it must be there before time moves on.
        if commits or intake.drained or intake.through_ns > self._reported_ns:
            self._describe()
        self._reported_ns, report = intake.through_ns, None
        if intake.reachable:
            losses, intake.losses = intake.losses, []
            report = intake.through_ns, intake.current_ns, intake.drained, self._described, losses
        write = recorder.detach(self._checkpoints(), last) if commits else None

        def send() -> None:
            with self._kafka():
                self._publisher.send(digest(), resuming)
                if report:
                    self._publisher.report(*report)
                if write:  # digests before rows: once their offsets are stored, nobody reads those rows again
                    self._publisher.flush()
            if write:
                recorder.writer.start(write)
            if last or time.monotonic_ns() - self._sick_ns >= _SICK_EVERY_NS:
                self._save_sick_ports()

        self._sender.start(send)

    def _save_sick_ports(self) -> None:
        before, self._sick = self._sick, {shard: SickPorts() for shard in self.shards}
        count = self.layout.counts[self.layout.topics.of(PORTS)]
        for port in sick_ports(self._recorder.digester.watcher):
            own = self._sick.get(partition_of(port.device, count) % self.layout.shards, self._sick[min(self.shards)])
            own.ports.append(port)
        for shard in (shard for shard in self.shards if self._sick[shard] != before[shard]):
            self._store.save(f"{_SICK}{shard}", self._sick[shard])
        self._sick_ns = time.monotonic_ns()

    def _describe(self) -> None:
        if self._recorder.static_unwritten:
            self._recorder.write_static({name: WriterState(claims) for name, claims in self._claims.items()})
            self._described += 1

    def _checkpoints(self) -> dict[str, WriterState]:
        progress, through_ns, checkpoints = self._intake.checkpoints(), self._intake.through_ns, {}
        for name, claims in self._claims.items():
            moved = dict(progress[name]) if progress.get(name) != self._committed.get(name) else {}
            # It moves on without rows too, or a successor would read back all that other shards have added since.
            if name in self._through and (moved or through_ns - self._through[name] > _CHECKPOINT_EVERY_NS):
                self._through[name] = max(through_ns, self._through[name])
                moved |= {f"through/{shard}": self._through[name] for shard in self._held[name]}
            checkpoints[name] = WriterState(claims, moved)
        self._committed, self._written_ns = progress, time.monotonic_ns()
        return checkpoints

    def _stored_through(self, name: str) -> int:
        """The event time from which this table's rows may come again. Other workers may be far ahead of it."""
        folder = self._store.tables[name]
        checkpoints = {shard: folder.committed(f"through/{shard}") for shard in range(self.layout.shards)}
        if not (known := [one for one in checkpoints.values() if one is not None]):
            known = [(self._store.time_range(name) or (0, 0))[1]]
            folder.commit(lambda _: None, WriterState(progress={f"through/{shard}": known[0] for shard in checkpoints}))
        return min(min(known) if (one := checkpoints[shard]) is None else one for shard in self._held[name])

    def _own_rows(self, table: Table, rows: pl.DataFrame) -> pl.DataFrame:
        numbers = partition_numbers(table, rows, self.layout.counts[self.layout.topics.of(table)])
        return rows.filter((numbers % self.layout.shards).is_in(self.shards))

    @contextmanager
    def _kafka(self) -> Iterator[None]:
        """It is then unknown which digests arrived, so the rows are read again."""
        try:
            yield
        except UnavailableError as error:
            raise InterruptedAssignmentError(str(error)) from error
