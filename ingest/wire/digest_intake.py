"""The correlator's side of the `digests` topic: lets rows through in event time, once every shard has promised it."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL
from fabricscope.ingest.kafka.base import Message, Partition, Transport
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire.digest import Digest, DigestFormat, Loss, Progress, Rows
from fabricscope.ingest.wire.digest_backlog import Pending, reach_of
from fabricscope.ingest.wire.topics import Layout
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.schema import Table, concat
from fabricscope.model.status import PartitionStatus
from fabricscope.model.tables import COLLECTIVES
from fabricscope.model.units import MINUTE, SECOND

log = logging.getLogger(__name__)

# A successor replays this much of the jobs' past, and of other tables as much as `progress` was told.
_JOBS_REPLAYED_NS = 5 * MINUTE
_REACH = "replayed_ns"
# A shard with more rows than this waiting for the others is not read for now.
_MOST_WAITING_ROWS = 2_000_000
_ROWS_AT_ONCE = 250_000


@dataclass
class _Source:
    partition: Partition
    position: int
    resume_at: int
    """How far the previous correlator had read."""
    progress: Progress = field(default_factory=lambda: Progress(assignment="", through_ns=BEFORE_ALL, sent_ns=0))
    through_ns: int = BEFORE_ALL
    current_ns: int | None = None
    """The last that any worker of this shard gave."""
    inherited_ns: int | None = None
    """The same, of those that the previous correlator had received."""
    assignment: str = ""
    succeeded: bool = False
    """Another worker had this shard before."""
    waiting: list[Pending] = field(default_factory=list)
    milestones: deque[tuple[int, int]] = field(default_factory=deque)
    """An offset, and an event time that no row before it exceeds."""


class DigestIntake:
    def __init__(
        self, transport: Transport, layout: Layout, tables: Mapping[str, Table], store: Store, diagnosed_ns: int
    ) -> None:
        checkpoints = store.tables[INCIDENT_LOG.name]
        # After an orderly stop only idle promises are left, and it is no loss if they expire.
        self._undiagnosed = any((store.time_range(name) or (0, 0))[1] > diagnosed_ns for name in tables)
        self._layout, self._tables, self._format = layout, tables, DigestFormat(checkpoints.identity())
        self._sources: dict[Partition, _Source] = {}
        for partition in (Partition(layout.topics.digests, shard) for shard in range(layout.shards)):
            start, read = (checkpoints.mark(layout.key(partition, what)) or 0 for what in ("replay", "offset"))
            self._sources[partition] = _Source(partition, start, read, milestones=deque([(start, BEFORE_ALL)]))
        self._replayed_from_ns = diagnosed_ns - (checkpoints.mark(_REACH) or 0)
        self._reader = transport.reader()
        self._unsought = list(self._sources.values())
        self._promised: list[tuple[int, int]] = []
        """Promises beyond the watermark: when each was made, and its event time."""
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
        return _earliest([source.current_ns for source in self._sources.values()])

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
        promise = next(iter(self._sources.values())).progress
        return promise.assignment, promise.described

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
        self._advance()

    def release(self, limit_ns: int, only_replayed: bool = False) -> tuple[Digest, int]:
        """The next rows up to that time, and the time that they reach. A backlog comes a piece at a time."""
        sources, released, resuming = self._sources.values(), [], False
        wanted = [pending for source in sources for pending in source.waiting if pending.replayed or not only_replayed]
        through_ns = reach_of(wanted, limit_ns, _ROWS_AT_ONCE)
        for source in sources:
            waiting, source.waiting = source.waiting, []
            for pending in waiting:
                due = pending.earliest_ns <= through_ns and (pending.replayed or not only_replayed)
                rows, rest = pending.split(through_ns) if due else (None, pending)
                released += [{pending.table.name: rows}] if rows is not None and rows.height else []
                source.waiting += [rest] if rest else []
                resuming |= due and pending.resuming
        self.backlogged = through_ns < limit_ns
        full = (source for source in sources if sum(pending.count for pending in source.waiting) > _MOST_WAITING_ROWS)
        ahead = (source for source in full if source.through_ns > (through_ns if self.backlogged else self.through_ns))
        self._reader.hold(frozenset(source.partition for source in ahead))
        signals, self._signals = (self._signals, set[str]()) if released else (set(), self._signals)
        return Digest(concat(released), frozenset(signals), resuming), through_ns

    def progress(self, diagnosed_ns: int, reach_ns: int) -> dict[str, int]:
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
            if header.assignment != source.assignment:
                source.assignment, source.succeeded = header.assignment, bool(source.assignment)
            if isinstance(header, Progress):
                self._note(source, header, message.offset + 1)
            else:
                self._hold(source, header, payload, message.offset)
        except InputError as error:
            self._unreadable += 1
            if self._unreadable.bit_count() == 1:
                log.warning("%s, offset %d is passed over: %s", source.partition, message.offset, error)

    def _note(self, source: _Source, promise: Progress, next_offset: int) -> None:
        source.progress = promise
        source.current_ns = promise.current_ns or source.current_ns
        source.inherited_ns = source.current_ns if next_offset <= source.resume_at else source.inherited_ns
        self.losses += promise.losses
        # A predecessor may have stored rows and died before their promise. Nobody reads those again.
        through_ns = max([promise.through_ns, *(pending.latest_ns for pending in source.waiting if promise.idle)])
        if through_ns > source.through_ns:
            source.through_ns = through_ns
            self._promised.append((promise.sent_ns, through_ns))
            if through_ns >= source.milestones[-1][1] + SECOND:
                source.milestones.append((next_offset, through_ns))

    def _hold(self, source: _Source, header: Rows, payload: bytes, offset: int) -> None:
        self._signals.update(header.signals)
        old = offset < source.resume_at and header.latest_ns < self._replayed_from_ns
        if (old and header.table != COLLECTIVES.name) or header.table not in self._tables:
            return
        source.waiting.append(
            Pending(
                source=f"{source.partition}, offset {offset}",
                table=self._tables[header.table],
                content=payload,
                count=header.count,
                earliest_ns=header.earliest_ns,
                latest_ns=header.latest_ns,
                resuming=header.resuming and source.succeeded,
                replayed=offset < source.resume_at,
            )
        )
        source.progress = source.progress.model_copy(update={"idle": False})
        self.heard_ns = self.heard_ns if offset < source.resume_at else time.time_ns()

    def _advance(self) -> None:
        """A shard also vouches for what the others had promised when it was last up to date. A dead one holds up."""
        through_ns = AFTER_ALL
        for source in self._sources.values():
            vouched = (promised for sent_ns, promised in self._promised if sent_ns <= (source.current_ns or 0))
            through_ns = min(through_ns, max(source.through_ns, max(vouched, default=BEFORE_ALL)))
        self.through_ns = max(self.through_ns, through_ns)
        self._promised = [one for one in self._promised if one[1] > self.through_ns]


def _earliest(times: list[int | None]) -> int | None:
    return None if None in times else min(at for at in times if at is not None)
