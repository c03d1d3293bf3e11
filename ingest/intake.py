"""Reads the telemetry topics and lets rows through in event time, knowing which offsets that completes."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field

import polars as pl

from fabricmodel.errors import InputError, UnavailableError
from fabricmodel.schema import Batch, Table, concat
from fabricmodel.status import PartitionStatus
from fabricmodel.tables import REJECTS
from fabricmodel.units import MS
from ingest.event_time import AFTER_ALL, BEFORE_ALL, StrayFilter, Watermark, event_time, latest_time, stray_rejects
from ingest.store import Store
from ingest.transport.base import Message, Partition, ReplacedError, Transport
from ingest.transport.connect import KafkaSettings
from ingest.validate import rejects_frame
from ingest.wire import Topics, decode

log = logging.getLogger(__name__)

_ASK_FOR_ENDS_NS = 200 * MS
# A partition with more rows than this waiting for the others is not read for now.
_MOST_WAITING_ROWS = 500_000


@dataclass
class _Lane:
    partition: Partition
    table: Table
    mark: str
    """The name of its offset in the store."""
    position: int
    strays: StrayFilter | None
    done: int = 0
    """Every row before this offset has been let through or rejected."""
    end: int | None = None
    latest_ns: int = BEFORE_ALL
    waiting: list[pl.DataFrame] = field(default_factory=list)
    polls: deque[tuple[int, int]] = field(default_factory=deque)
    """The offset after each poll that still has rows waiting, and its latest event time."""

    @property
    def at_end(self) -> bool:
        return self.end is not None and self.position >= self.end


class Intake:
    def __init__(self, transport: Transport, kafka: KafkaSettings, store: Store, member: str, lateness_ns: int) -> None:
        topics = Topics(kafka)
        self._lanes: dict[Partition, _Lane] = {}
        for topic, count in topics.ensure(transport).items():
            table, topic_id = topics.table_of(topic), transport.topic_id(topic)
            for partition in (Partition(topic, number) for number in range(count)):
                mark = f"offset/{topic}/{topic_id}/{partition.number}"
                offset = store.tables[table.name].mark(mark) or 0
                strays = StrayFilter(table) if table.time else None
                self._lanes[partition] = _Lane(partition, table, mark, offset, strays, done=offset)
        # A group of its own: a diagnosis needs every partition, and the store's claims keep writers apart.
        self._consumer = transport.consumer(topics.telemetry, f"{kafka.consumer_group}.{member}", member)
        self._watermark = Watermark(lateness_ns)
        self._generation = self._asked_ns = 0
        self._untimed: list[Batch] = []
        self._reachable = True
        self.heard_ns: int | None = None
        """When a message last came, by the wall clock."""

    @property
    def through_ns(self) -> int:
        return self._watermark.value

    @property
    def drained(self) -> bool:
        """Every partition has been read to its end, and no row is waiting."""
        return self._reachable and all(lane.at_end and not lane.waiting for lane in self._lanes.values())

    def poll(self, timeout_s: float) -> Batch:
        """The rows that may go on: all of the tables without a time, and of the others those up to the watermark."""
        at_end: dict[Partition, int] = {}
        try:
            self._follow_assignment()
            for partition, messages in self._consumer.poll(timeout_s).items():
                self._receive(self._lanes[partition], messages)
            at_end = self._ask_for_ends()
        except ReplacedError:
            raise
        except UnavailableError as error:
            if self._reachable:
                log.warning("%s; trying again", error)
            self._reachable = False
        latest = {partition: lane.latest_ns for partition, lane in self._lanes.items()}
        released = self._release(self._watermark.advance(latest, at_end, time.monotonic_ns()))
        self._hold_leaders()
        return released

    def finish(self) -> Batch:
        """For when no more will come: what still waits goes on, and what was set aside is rejected."""
        for lane in self._lanes.values():
            if lane.strays:
                self._untimed.append(stray_rejects(lane.strays.give_up(), str(lane.partition)))
        return self._release(AFTER_ALL)

    def progress(self) -> dict[str, dict[str, int]]:
        """By table, the offsets that are complete once all rows let through so far are written."""
        marks: dict[str, dict[str, int]] = {}
        for lane in self._lanes.values():
            marks.setdefault(lane.table.name, {})[lane.mark] = lane.done
        return marks

    def partitions(self) -> list[PartitionStatus]:
        return [
            PartitionStatus(topic=topic, partition=number, position=lane.position, end=lane.end)
            for (topic, number), lane in self._lanes.items()
        ]

    def has_passed(self, ends: list[PartitionStatus]) -> bool:
        """Whether all that the partitions held at that earlier time has been let through."""
        lanes = ((self._lanes[Partition(then.topic, then.partition)], then.end) for then in ends)
        return all(end is not None and (lane.done >= end or (lane.at_end and not lane.waiting)) for lane, end in lanes)

    def close(self) -> None:
        self._consumer.close()

    def _follow_assignment(self) -> None:
        generation, assigned = self._consumer.assignment()
        if generation == self._generation:
            return
        if grown := assigned - self._lanes.keys():
            raise InputError(f"{min(grown).topic} has gained partitions; start the service again to read them")
        for lane in (self._lanes[partition] for partition in assigned):
            wanted, lane.position = lane.position, self._consumer.seek(lane.partition, lane.position)
            if lane.position != wanted and wanted:
                self._report_loss(lane, wanted, lane.position)
            lane.done = lane.done if lane.polls else lane.position
        self._generation = generation

    def _report_loss(self, lane: _Lane, wanted: int, found: int) -> None:
        reason = f"offset {wanted} is no longer in the log, so reading goes on from {found}"
        log.warning("%s: %s", lane.partition, reason)
        self._untimed.append({REJECTS.name: rejects_frame(str(lane.partition), f"offset {wanted}", reason)})

    def _receive(self, lane: _Lane, messages: list[Message]) -> None:
        if not messages:
            return
        # A transactional producer leaves gaps of one offset, for its markers.
        if not lane.position <= messages[0].offset <= lane.position + 1:
            self._report_loss(lane, lane.position, messages[0].offset)
        self.heard_ns, lane.position = time.time_ns(), messages[-1].offset + 1
        batch = decode(lane.table, lane.partition, messages)
        if lane.strays:
            rows, strays = lane.strays.split(batch.pop(lane.table.name))
            self._untimed.append(stray_rejects(strays, str(lane.partition)))
            if rows.height:
                lane.waiting.append(rows)
                lane.latest_ns = max(lane.latest_ns, latest_time(lane.table, rows))
        self._untimed.append(batch)
        if not lane.strays or lane.strays.aside.is_empty():
            lane.polls.append((lane.position, lane.latest_ns))

    def _ask_for_ends(self) -> dict[Partition, int]:
        asked_ns = time.monotonic_ns()
        if not self._generation or asked_ns - self._asked_ns < _ASK_FOR_ENDS_NS:
            return {}
        self._asked_ns = asked_ns
        for partition, end in self._consumer.end_offsets().items():
            lane = self._lanes[partition]
            lane.end, position = end, self._consumer.position(partition)
            if position > lane.position + 1:
                self._report_loss(lane, lane.position, position)
            lane.position = max(lane.position, position)
        self._reachable = True
        return {partition: asked_ns for partition, lane in self._lanes.items() if lane.at_end}

    def _release(self, through_ns: int) -> Batch:
        released, self._untimed = self._untimed, []
        for lane in self._lanes.values():
            if lane.waiting and lane.latest_ns <= through_ns:
                released.append({lane.table.name: pl.concat(lane.waiting)})
                lane.waiting = []
            elif lane.waiting:
                rows, due = pl.concat(lane.waiting), (event_time(lane.table) <= through_ns).fill_null(True)
                released.append({lane.table.name: rows.filter(due)})
                lane.waiting = [later] if (later := rows.filter(~due)).height else []
            while lane.polls and (lane.polls[0][1] <= through_ns or not lane.waiting):
                lane.done = lane.polls.popleft()[0]
        return {name: rows for name, rows in concat(released).items() if rows.height}

    def _hold_leaders(self) -> None:
        """The partition furthest behind is always read, since only it can move the watermark."""
        behind = min((lane.latest_ns for lane in self._lanes.values() if not lane.at_end), default=AFTER_ALL)
        full = (lane for lane in self._lanes.values() if sum(map(len, lane.waiting)) > _MOST_WAITING_ROWS)
        if self._generation:
            self._consumer.hold(frozenset(lane.partition for lane in full if lane.latest_ns > behind))
