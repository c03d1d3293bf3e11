"""Reads shards of the telemetry topics and lets rows through in event time, knowing which offsets that completes."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.clock_offsets import Offsets
from fabricscope.ingest.event_time.clocks import Clocks
from fabricscope.ingest.event_time.times import (
    AFTER_ALL,
    BEFORE_ALL,
    Held,
    StrayFilter,
    Watermark,
    event_times,
    stray_rejects,
)
from fabricscope.ingest.kafka.base import Message, Partition, Transport
from fabricscope.ingest.store import Store
from fabricscope.ingest.validation.rows import rejects_frame
from fabricscope.ingest.wire import decode
from fabricscope.ingest.wire.digest import SHARD, Loss
from fabricscope.ingest.wire.topics import Layout
from fabricscope.model.errors import UnavailableError
from fabricscope.model.schema import Batch, Table, concat
from fabricscope.model.status import PartitionStatus
from fabricscope.model.tables import DEVICES, LINKS, REJECTS
from fabricscope.model.units import MS

log = logging.getLogger(__name__)

# Rates need the speeds of links, so every worker reads these.
TOPOLOGY = (LINKS.name, DEVICES.name)

# Silent partitions vouch for time only when their ends are asked for, so rows that wait make that urgent.
_ASK_FOR_ENDS_NS, _ASK_URGENTLY_NS = 150 * MS, 40 * MS
# A batch has a fixed cost from here to the correlator, whose looks are on a grid of event time. So are these steps.
_STEP_NS = 500 * MS
# A partition with more than its part of these rows waiting for the others is not read for now.
_MOST_WAITING_ROWS = 2_000_000
_POLL_BYTES = 2**21


@dataclass
class _Source:
    partition: Partition
    table: Table
    shard: int | None
    """None if it is only followed, and another worker stores it."""
    position: int
    strays: StrayFilter | None
    clocks: Clocks | None
    done: int = 0
    """Every row before this offset has been let through or rejected."""
    end: int | None = None
    latest_ns: int = BEFORE_ALL
    waiting: list[Held] = field(default_factory=list)
    loss: Loss | None = None
    """Until the rows after it show how long the gap was."""
    polls: deque[tuple[int, int]] = field(default_factory=deque)
    """The offset after each poll that still has rows waiting, and its latest event time."""

    @property
    def at_end(self) -> bool:
        return self.end is not None and self.position >= self.end


class Intake:
    def __init__(
        self, transport: Transport, layout: Layout, shards: frozenset[int], store: Store, lateness_ns: int
    ) -> None:
        self._layout = layout
        self._sources: dict[Partition, _Source] = {}
        for partition, table, shard in layout.partitions():
            if shard in shards or table.name in TOPOLOGY:
                offset = store.tables[table.name].mark(layout.key(partition)) or 0
                strays, own = StrayFilter(table) if table.time else None, shard if shard in shards else None
                clocks = Clocks.of(table, Offsets.kept_in(store, str(partition)), offset)
                self._sources[partition] = _Source(partition, table, own, offset, strays, clocks, done=offset)
        self._owned = [source for source in self._sources.values() if source.shard is not None]
        self._reader, self._unsought = transport.reader(_POLL_BYTES), list(self._sources.values())
        self._watermark = Watermark(lateness_ns)
        self._asked_ns = self._stepped_ns = 0
        self._untimed: list[Batch] = []
        self._goal: tuple[int, dict[Partition, int]] | None = None
        self.through_ns = BEFORE_ALL
        """Rows up to this event time have been let through."""
        self.reachable = True
        self.losses: list[Loss] = []
        self.heard_ns: int | None = None
        """When a message last came, by the wall clock."""
        self.current_ns: int | None = None
        """All that the partitions held at this time, by the wall clock, has been let through."""

    @property
    def drained(self) -> bool:
        """Every partition has been read to its end, and no row is waiting."""
        return self.reachable and all(source.at_end and not source.waiting for source in self._sources.values())

    @property
    def clocks_ahead(self) -> dict[str, int]:
        return {
            name: ns for source in self._owned if source.clocks for name, ns in source.clocks.offsets.current.items()
        }

    def poll(self, timeout_s: float, fed_ns: int = AFTER_ALL) -> Batch:
        """The rows that may go on: all of the tables without a time, and of the others those up to the watermark."""
        at_end: dict[Partition, int] = {}
        try:
            if self._unsought:
                # The client then looks up all topics together, and not each after a pause of its own.
                self._reader.end_offsets(self._sources)
            while self._unsought:
                self._seek(self._unsought[-1])
                self._unsought.pop()
            for partition, messages in self._reader.poll(timeout_s).items():
                self._receive(self._sources[partition], messages)
            at_end = self._ask_for_ends()
            for source in self._owned:
                if source.clocks and source.clocks.overdue:
                    self._hold(source, source.clocks.give_up())
        except UnavailableError as error:
            if self.reachable:
                log.warning("%s; trying again", error)
            self.reachable = False
            time.sleep(timeout_s)
        latest = {partition: source.latest_ns for partition, source in self._sources.items()}
        self._step(self._watermark.advance(latest, at_end, time.monotonic_ns(), fed_ns), max(latest.values()))
        released = self._release(self.through_ns)
        self._hold_leaders(fed_ns)
        self._follow_backlog()
        return released

    def finish(self) -> Batch:
        """For when no more will come: what still waits goes on, and what was set aside is rejected."""
        for source in self._sources.values():
            if source.strays:
                self._untimed.append(stray_rejects(source.strays.give_up(), str(source.partition)))
            if source.clocks:
                self._hold(source, source.clocks.give_up())
        return self._release(AFTER_ALL)

    def progress(self) -> dict[str, dict[str, int]]:
        """By table, the offsets that are complete once all rows let through so far are written."""
        checkpoints: dict[str, dict[str, int]] = {}
        for source in self._owned:
            checkpoints.setdefault(source.table.name, {})[self._layout.key(source.partition)] = source.done
        return checkpoints

    def partitions(self) -> list[PartitionStatus]:
        return [
            PartitionStatus(
                topic=source.partition.topic,
                partition=source.partition.number,
                position=source.position,
                end=source.end,
            )
            for source in self._owned
        ]

    def close(self) -> None:
        self._reader.close()

    def _seek(self, source: _Source) -> None:
        wanted, source.position = source.position, self._reader.seek(source.partition, source.position)
        if source.position != wanted and wanted:
            self._report_loss(source, wanted, source.position)
        source.done = source.position

    def _report_loss(self, source: _Source, wanted: int, found: int) -> None:
        if source.shard is None:
            return
        reason = f"offset {wanted} is no longer in the log, so reading goes on from {found}"
        log.warning("%s: %s", source.partition, reason)
        self._untimed.append({REJECTS.name: rejects_frame(str(source.partition), f"offset {wanted}", reason)})
        if found > wanted:
            first = source.loss.first_offset if source.loss else wanted
            after_ns = source.latest_ns if source.latest_ns > BEFORE_ALL else None
            source.loss = Loss(
                partition=str(source.partition), first_offset=first, next_offset=found, after_ns=after_ns
            )

    def _check_skip(self, source: _Source, found: int) -> None:
        """A transaction's marker takes one offset, and an aborted one any number. Only what has expired is lost."""
        if found <= source.position + 1:
            return
        # In doubt it counts as lost. An error would take the messages that have been polled with it.
        oldest = found
        with suppress(UnavailableError):
            oldest = self._reader.oldest_offset(source.partition)
        if oldest > source.position:
            self._report_loss(source, source.position, min(oldest, found))

    def _close_loss(self, source: _Source, before_ns: int | None) -> None:
        if source.loss:
            self.losses.append(source.loss.model_copy(update={"before_ns": before_ns}))
            source.loss = None

    def _receive(self, source: _Source, messages: Sequence[Message]) -> None:
        if not messages:
            return
        if messages[0].offset < source.position:
            self._report_loss(source, source.position, messages[0].offset)
        self._check_skip(source, messages[0].offset)
        self.heard_ns, source.position = time.time_ns(), messages[-1].offset + 1
        batch = decode(source.table, source.partition, messages)
        rows = source.table.empty()
        if source.strays:
            rows, strays = source.strays.split(batch.pop(source.table.name))
            self._untimed.append(stray_rejects(strays, str(source.partition)))
        self._untimed.append(batch)
        self._hold(source, source.clocks.mark(rows) if source.clocks else rows)

    def _hold(self, source: _Source, rows: pl.DataFrame) -> None:
        if rows.height:
            shard = pl.Series(SHARD, np.full(rows.height, source.shard, np.uint16))
            source.waiting.append(held := Held(rows.hstack([shard]), event_times(source.table, rows)))
            self._close_loss(source, held.earliest_ns if held.earliest_ns > BEFORE_ALL else None)
            source.latest_ns = max(source.latest_ns, held.latest_ns)
        if not source.strays or source.strays.aside.is_empty():
            source.polls.append(
                (source.clocks.complete(source.position) if source.clocks else source.position, source.latest_ns)
            )

    def _ask_for_ends(self) -> dict[Partition, int]:
        asked_ns = time.monotonic_ns()
        urgent = any(source.waiting for source in self._sources.values())
        if asked_ns - self._asked_ns < (_ASK_URGENTLY_NS if urgent else _ASK_FOR_ENDS_NS):
            return {}
        self._asked_ns, wall_ns = asked_ns, time.time_ns()
        ends, positions = self._reader.end_offsets(self._sources), self._reader.positions()
        for partition, source in self._sources.items():
            self._check_skip(source, positions[partition])
            source.end, source.position = ends[partition], max(source.position, positions[partition])
            if source.at_end:
                self._close_loss(source, None)
        self.reachable = True
        if self._goal is None or self.drained:
            self._goal = wall_ns, ends
        return {partition: asked_ns for partition, source in self._sources.items() if source.at_end}

    def _step(self, watermark_ns: int, newest_ns: int) -> None:
        now_ns, crossed = time.monotonic_ns(), watermark_ns // _STEP_NS > self.through_ns // _STEP_NS
        if crossed or watermark_ns >= newest_ns or now_ns - self._stepped_ns > 3 * _STEP_NS // 2:
            self.through_ns, self._stepped_ns = watermark_ns, now_ns

    def _follow_backlog(self) -> None:
        """Under a steady flow the end always moves on, so the goal is where it was a moment ago."""
        if self._goal:
            wall_ns, ends = self._goal
            if all(
                source.done >= ends[each] or (source.at_end and not source.waiting)
                for each, source in self._sources.items()
            ):
                self.current_ns, self._goal = wall_ns, None

    def _release(self, through_ns: int) -> Batch:
        released, self._untimed = self._untimed, []
        for source in self._sources.values():
            parts = [held.split(through_ns) for held in source.waiting]
            released += [{source.table.name: rows} for rows, _ in parts if rows is not None]
            source.waiting = [later for _, later in parts if later]
            while source.polls and (source.polls[0][1] <= through_ns or not source.waiting):
                source.done = source.polls.popleft()[0]
        return {name: rows for name, rows in concat(released).items() if rows.height}

    def _hold_leaders(self, fed_ns: int) -> None:
        """The partition furthest behind is always read, since only it can move the watermark."""
        behind = min((source.latest_ns for source in self._sources.values() if not source.at_end), default=AFTER_ALL)
        most = _MOST_WAITING_ROWS // len(self._sources)
        full = (source for source in self._sources.values() if sum(held.rows.height for held in source.waiting) > most)
        self._reader.hold(frozenset(source.partition for source in full if source.latest_ns > min(behind, fed_ns)))
