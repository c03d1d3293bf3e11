"""The correlator's side of the `digests` topic: lets rows through up to the lowest watermark of a shard."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL, event_times
from fabricscope.ingest.event_time.watermark import Source, Waiting, Watermark, batch_of, time_of_rows
from fabricscope.ingest.kafka.base import Message, Partition, Transport
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire.digest import Digest, DigestFormat, Loss, Progress, Rows, unpack_rows
from fabricscope.ingest.wire.topics import Layout
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.schema import Table
from fabricscope.model.status import PartitionStatus
from fabricscope.model.tables import COLLECTIVES, EVENTS, TABLES
from fabricscope.model.units import MINUTE, SECOND

log = logging.getLogger(__name__)

# A successor replays this much of the jobs' and logs' past, and of other tables as much as `checkpoints` was told.
_JOBS_REPLAYED_NS = 5 * MINUTE
_REACH = "replayed_ns"
# A shard with more rows than this waiting for the others is not read for now.
_MOST_WAITING_ROWS = 2_000_000
_ROWS_AT_ONCE = 250_000


@dataclass(eq=False, kw_only=True)
class _Source(Source):
    partition: Partition
    resume_at: int
    """How far the previous correlator had read."""
    milestones: deque[tuple[int, int]]
    """An offset, and an event time that no row before it exceeds."""
    progress: Progress = field(default_factory=lambda: Progress(assignment="", through_ns=BEFORE_ALL, sent_ns=0))
    inherited_ns: int | None = None
    """`caught_up_ns` as the previous correlator left it."""
    first_assignment: str = ""
    resuming: set[int] = field(default_factory=set)
    """The offsets of waiting rows that an earlier worker of this shard may have sent too."""


class DigestIntake:
    def __init__(
        self, transport: Transport, layout: Layout, tables: Mapping[str, Table], store: Store, diagnosed_ns: int
    ) -> None:
        stored = store.tables[INCIDENT_LOG.name]
        # After an orderly stop only reports of idleness are left, and it is no loss if they expire.
        ends = (store.time_range(name) or (0, 0) for name, table in TABLES.items() if table.time)
        self._undiagnosed = any(last_ns > diagnosed_ns for _, last_ns in ends)
        self._layout, self._tables, self._format = layout, tables, DigestFormat(stored.identity())
        self._sources: dict[Partition, _Source] = {}
        for partition in (Partition(layout.topics.digests, shard) for shard in range(layout.shards)):
            start, read = (stored.committed(layout.key(partition, what)) or 0 for what in ("replay", "offset"))
            self._sources[partition] = _Source(
                partition=partition, position=start, resume_at=read, milestones=deque([(start, BEFORE_ALL)])
            )
        self._replayed_from_ns = diagnosed_ns - (stored.committed(_REACH) or 0)
        self._reader = transport.reader()
        self._unsought = list(self._sources.values())
        self._watermark = Watermark()
        self._signals: set[str] = set()
        self._unreadable = 0
        self.through_ns = BEFORE_ALL
        self.backlogged = False
        """The last release left rows that were due."""
        self.losses: list[Loss] = []
        self.heard_ns: int | None = None
        """When rows last came, by the wall clock."""

    @property
    def replaying(self) -> bool:
        return bool(self._unsought) or any(source.position < source.resume_at for source in self._sources.values())

    @property
    def current_ns(self) -> int | None:
        """All telemetry that Kafka had at this time, by the workers' wall clocks, has been received."""
        return _earliest([source.caught_up_ns for source in self._sources.values()])

    @property
    def inherited_ns(self) -> int | None:
        """`current_ns` as the previous correlator left it."""
        return _earliest([source.inherited_ns for source in self._sources.values()])

    @property
    def idle(self) -> bool:
        """Every shard had nothing more at `current_ns`, and no row is waiting."""
        return all(source.progress.idle and not source.waiting for source in self._sources.values())

    @property
    def described(self) -> tuple[str, int]:
        """Changes when the stored topology may have."""
        progress = next(iter(self._sources.values())).progress
        return progress.assignment, progress.described

    def poll(self, timeout_s: float) -> None:
        try:
            while self._unsought:
                self._seek(self._unsought[-1])
                self._unsought.pop()
        except UnavailableError as error:
            log.warning("%s; trying again", error)
            time.sleep(1)
        for partition, messages in self._reader.poll(0 if self.backlogged else timeout_s).items():
            for message in messages:
                self._receive(self._sources[partition], message)
        for partition, position in self._reader.positions().items():
            if position > max((source := self._sources[partition]).position, source.resume_at):
                self._lose(source, source.position, position)
            source.position = position
        self.through_ns = self._watermark.advance(self._sources.values())

    def release(self, limit_ns: int, only_replayed: bool = False) -> tuple[Digest, int]:
        """The next rows up to that time, and the time that they reach. A backlog comes a piece at a time."""
        sources, released, resuming = self._sources.values(), [], False
        ends = {source: source.resume_at if only_replayed else AFTER_ALL for source in sources}
        wanted = [one for source in sources for one in source.waiting if one.offset < ends[source]]
        through_ns = min(limit_ns, time_of_rows(wanted, _ROWS_AT_ONCE))
        for source in sources:
            released += (due := source.release(through_ns, ends[source]))
            resuming |= any(one.offset in source.resuming for one in due)
            source.resuming &= {one.offset for one in source.waiting}
        self.backlogged = through_ns < limit_ns
        reached_ns = through_ns if self.backlogged else self.through_ns
        self._reader.hold(
            frozenset(one.partition for one in sources if one.should_pause(reached_ns, _MOST_WAITING_ROWS))
        )
        signals, self._signals = (self._signals, set[str]()) if released else (set(), self._signals)
        return Digest(batch_of(released), frozenset(signals), resuming), through_ns

    def checkpoints(self, diagnosed_ns: int, reach_ns: int) -> dict[str, int]:
        """The checkpoints from which a successor replays at least `reach_ns` before that time, and all after it."""
        checkpoints, since_ns = {_REACH: reach_ns}, diagnosed_ns - max(reach_ns, _JOBS_REPLAYED_NS)
        for partition, source in self._sources.items():
            while len(source.milestones) > 1 and source.milestones[1][1] < since_ns:
                source.milestones.popleft()
            checkpoints[self._layout.key(partition, "replay")] = source.milestones[0][0]
            checkpoints[self._layout.key(partition)] = max(source.position, source.resume_at)
        return checkpoints

    def partitions(self) -> list[PartitionStatus]:
        try:
            ends = self._reader.end_offsets(self._sources)
        except UnavailableError:
            ends = {}
        return [
            PartitionStatus(topic=each.topic, partition=each.number, position=source.position, end=ends.get(each))
            for each, source in self._sources.items()
        ]

    def close(self) -> None:
        self._reader.close()

    def _seek(self, source: _Source) -> None:
        source.position = self._reader.seek(source.partition, source.position)
        if source.position > source.resume_at > 0 and self._undiagnosed:
            self._lose(source, source.resume_at, source.position)
        source.resume_at = min(source.resume_at, self._reader.end_offsets([source.partition])[source.partition])

    def _lose(self, source: _Source, first: int, found: int) -> None:
        log.warning("%s: offsets %d to %d expired before they were read", source.partition, first, found - 1)
        self.losses.append(Loss(partition=str(source.partition), first_offset=first, next_offset=found, stored=True))

    def _receive(self, source: _Source, message: Message) -> None:
        if message.offset > max(source.position, source.resume_at):
            self._lose(source, source.position, message.offset)
        source.position = message.offset + 1
        try:
            if (decoded := self._format.decode(message.value)) is None:
                return
            header, payload = decoded
            source.first_assignment = source.first_assignment or header.assignment
            if isinstance(header, Progress):
                self._note(source, header, message.offset + 1)
            else:
                self._hold(source, header, payload, message.offset)
        except InputError as error:
            self._unreadable += 1
            if self._unreadable.bit_count() == 1:
                log.warning("%s, offset %d is passed over: %s", source.partition, message.offset, error)

    def _note(self, source: _Source, progress: Progress, next_offset: int) -> None:
        source.progress, source.caught_up_ns = progress, progress.current_ns or source.caught_up_ns
        source.inherited_ns = source.caught_up_ns if next_offset <= source.resume_at else source.inherited_ns
        self.losses += progress.losses
        # A predecessor may have stored rows and died before it reported their time. Nobody reads those again.
        through_ns = max([progress.through_ns, *(one.latest_ns for one in source.waiting if progress.idle)])
        if through_ns > source.watermark_ns:
            source.watermark_ns = through_ns
            self._watermark.note(progress.sent_ns, through_ns)
            if through_ns >= source.milestones[-1][1] + SECOND:
                source.milestones.append((next_offset, through_ns))

    def _hold(self, source: _Source, header: Rows, payload: bytes, offset: int) -> None:
        self._signals.update(header.signals)
        old = offset < source.resume_at and header.latest_ns < self._replayed_from_ns
        if (old and header.table not in (COLLECTIVES.name, EVENTS.name)) or (
            table := self._tables.get(header.table)
        ) is None:
            return
        rows = unpack_rows(table, payload)
        source.waiting.append(Waiting(table.name, rows, event_times(table, rows), offset))
        if header.resuming and header.assignment != source.first_assignment:
            source.resuming.add(offset)
        source.progress = source.progress.model_copy(update={"idle": False})
        self.heard_ns = self.heard_ns if offset < source.resume_at else time.time_ns()


def _earliest(times: list[int | None]) -> int | None:
    return None if None in times else min(at for at in times if at is not None)
