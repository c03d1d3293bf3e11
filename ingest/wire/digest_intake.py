"""The correlator's side of the `digests` topic: lets rows through in event time, once every share has promised it."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL
from fabricscope.ingest.kafka.base import Message, Partition, Transport
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire.digest import Digest, DigestFormat, Loss, Promise, Rows
from fabricscope.ingest.wire.digest_backlog import Parcel, reach_of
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
# A share with more rows than this waiting for the others is not read for now.
_MOST_WAITING_ROWS = 2_000_000
_ROWS_AT_ONCE = 250_000


@dataclass
class _Lane:
    partition: Partition
    position: int
    resume_at: int
    """How far the previous correlator had read."""
    promise: Promise = field(default_factory=lambda: Promise(shift="", through_ns=BEFORE_ALL, sent_ns=0))
    through_ns: int = BEFORE_ALL
    current_ns: int | None = None
    """The last that any worker of this share gave."""
    inherited_ns: int | None = None
    """The same, of those that the previous correlator had received."""
    shift: str = ""
    succeeded: bool = False
    """Another worker had this share before."""
    waiting: list[Parcel] = field(default_factory=list)
    milestones: deque[tuple[int, int]] = field(default_factory=deque)
    """An offset, and an event time that no row before it exceeds."""


class DigestIntake:
    def __init__(
        self, transport: Transport, layout: Layout, tables: Mapping[str, Table], store: Store, diagnosed_ns: int
    ) -> None:
        marks = store.tables[INCIDENT_LOG.name]
        # After an orderly stop only idle promises are left, and it is no loss if they expire.
        self._undiagnosed = any((store.time_range(name) or (0, 0))[1] > diagnosed_ns for name in tables)
        self._layout, self._tables, self._format = layout, tables, DigestFormat(marks.identity())
        self._lanes: dict[Partition, _Lane] = {}
        for partition in (Partition(layout.topics.digests, share) for share in range(layout.shares)):
            start, read = (marks.mark(layout.mark(partition, what)) or 0 for what in ("replay", "offset"))
            self._lanes[partition] = _Lane(partition, start, read, milestones=deque([(start, BEFORE_ALL)]))
        self._replayed_from_ns = diagnosed_ns - (marks.mark(_REACH) or 0)
        self._reader = transport.reader()
        self._unsought = list(self._lanes.values())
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
        return bool(self._unsought) or any(lane.position < lane.resume_at for lane in self._lanes.values())

    @property
    def current_ns(self) -> int | None:
        """All telemetry that Kafka had at this time, by the workers' wall clocks, has been received."""
        return _earliest([lane.current_ns for lane in self._lanes.values()])

    @property
    def inherited_ns(self) -> int | None:
        """`current_ns` as the previous correlator left it."""
        return _earliest([lane.inherited_ns for lane in self._lanes.values()])

    @property
    def idle(self) -> bool:
        """Every share had nothing more at `current_ns`, and no row is waiting."""
        return all(lane.promise.idle and not lane.waiting for lane in self._lanes.values())

    @property
    def described(self) -> tuple[str, int]:
        """Changes when the stored topology may have."""
        promise = next(iter(self._lanes.values())).promise
        return promise.shift, promise.described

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
                self._receive(self._lanes[partition], message)
        for partition, position in self._reader.positions().items():
            if position > max((lane := self._lanes[partition]).position, lane.resume_at):
                self._lose(lane, lane.position, position)
            lane.position = position
        self._advance()

    def release(self, limit_ns: int, only_replayed: bool = False) -> tuple[Digest, int]:
        """The next rows up to that time, and the time that they reach. A backlog comes a piece at a time."""
        lanes, released, resuming = self._lanes.values(), [], False
        wanted = [parcel for lane in lanes for parcel in lane.waiting if parcel.replayed or not only_replayed]
        through_ns = reach_of(wanted, limit_ns, _ROWS_AT_ONCE)
        for lane in lanes:
            waiting, lane.waiting = lane.waiting, []
            for parcel in waiting:
                due = parcel.earliest_ns <= through_ns and (parcel.replayed or not only_replayed)
                rows, rest = parcel.split(through_ns) if due else (None, parcel)
                released += [{parcel.table.name: rows}] if rows is not None and rows.height else []
                lane.waiting += [rest] if rest else []
                resuming |= due and parcel.resuming
        self.backlogged = through_ns < limit_ns
        full = (lane for lane in lanes if sum(parcel.count for parcel in lane.waiting) > _MOST_WAITING_ROWS)
        ahead = (lane for lane in full if lane.through_ns > (through_ns if self.backlogged else self.through_ns))
        self._reader.hold(frozenset(lane.partition for lane in ahead))
        signals, self._signals = (self._signals, set[str]()) if released else (set(), self._signals)
        return Digest(concat(released), frozenset(signals), resuming), through_ns

    def progress(self, diagnosed_ns: int, reach_ns: int) -> dict[str, int]:
        """The marks from which a successor replays at least `reach_ns` before that time, and all after it."""
        marks, since_ns = {_REACH: reach_ns}, diagnosed_ns - max(reach_ns, _JOBS_REPLAYED_NS)
        for partition, lane in self._lanes.items():
            while len(lane.milestones) > 1 and lane.milestones[1][1] < since_ns:
                lane.milestones.popleft()
            marks[self._layout.mark(partition, "replay")] = lane.milestones[0][0]
            marks[self._layout.mark(partition)] = max(lane.position, lane.resume_at)
        return marks

    def partitions(self) -> list[PartitionStatus]:
        try:
            ends = self._reader.end_offsets(self._lanes)
        except UnavailableError:
            ends = {}
        return [
            PartitionStatus(topic=each.topic, partition=each.number, position=lane.position, end=ends.get(each))
            for each, lane in self._lanes.items()
        ]

    def close(self) -> None:
        self._reader.close()

    def _seek(self, lane: _Lane) -> None:
        lane.position = self._reader.seek(lane.partition, lane.position)
        if lane.position > lane.resume_at > 0 and self._undiagnosed:
            self._lose(lane, lane.resume_at, lane.position)
        lane.resume_at = min(lane.resume_at, self._reader.end_offsets([lane.partition])[lane.partition])

    def _lose(self, lane: _Lane, first: int, found: int) -> None:
        log.warning("%s: offsets %d to %d expired before they were read", lane.partition, first, found - 1)
        self.losses.append(Loss(partition=str(lane.partition), first_offset=first, next_offset=found, stored=True))

    def _receive(self, lane: _Lane, message: Message) -> None:
        if message.offset > max(lane.position, lane.resume_at):
            self._lose(lane, lane.position, message.offset)
        lane.position = message.offset + 1
        try:
            if (decoded := self._format.decode(message.value)) is None:
                return
            header, payload = decoded
            if header.shift != lane.shift:
                lane.shift, lane.succeeded = header.shift, bool(lane.shift)
            if isinstance(header, Promise):
                self._note(lane, header, message.offset + 1)
            else:
                self._hold(lane, header, payload, message.offset)
        except InputError as error:
            self._unreadable += 1
            if self._unreadable.bit_count() == 1:
                log.warning("%s, offset %d is passed over: %s", lane.partition, message.offset, error)

    def _note(self, lane: _Lane, promise: Promise, next_offset: int) -> None:
        lane.promise = promise
        lane.current_ns = promise.current_ns or lane.current_ns
        lane.inherited_ns = lane.current_ns if next_offset <= lane.resume_at else lane.inherited_ns
        self.losses += promise.losses
        # A predecessor may have stored rows and died before their promise. Nobody reads those again.
        through_ns = max([promise.through_ns, *(parcel.latest_ns for parcel in lane.waiting if promise.idle)])
        if through_ns > lane.through_ns:
            lane.through_ns = through_ns
            self._promised.append((promise.sent_ns, through_ns))
            if through_ns >= lane.milestones[-1][1] + SECOND:
                lane.milestones.append((next_offset, through_ns))

    def _hold(self, lane: _Lane, header: Rows, payload: bytes, offset: int) -> None:
        self._signals.update(header.signals)
        old = offset < lane.resume_at and header.latest_ns < self._replayed_from_ns
        if (old and header.table != COLLECTIVES.name) or header.table not in self._tables:
            return
        lane.waiting.append(
            Parcel(
                source=f"{lane.partition}, offset {offset}",
                table=self._tables[header.table],
                content=payload,
                count=header.count,
                earliest_ns=header.earliest_ns,
                latest_ns=header.latest_ns,
                resuming=header.resuming and lane.succeeded,
                replayed=offset < lane.resume_at,
            )
        )
        lane.promise = lane.promise.model_copy(update={"idle": False})
        self.heard_ns = self.heard_ns if offset < lane.resume_at else time.time_ns()

    def _advance(self) -> None:
        """A share also vouches for what the others had promised when it was last up to date. A dead one holds up."""
        through_ns = AFTER_ALL
        for lane in self._lanes.values():
            vouched = (promised for sent_ns, promised in self._promised if sent_ns <= (lane.current_ns or 0))
            through_ns = min(through_ns, max(lane.through_ns, max(vouched, default=BEFORE_ALL)))
        self.through_ns = max(self.through_ns, through_ns)
        self._promised = [one for one in self._promised if one[1] > self.through_ns]


def _earliest(times: list[int | None]) -> int | None:
    return None if None in times else min(at for at in times if at is not None)
