"""Reads shares of the telemetry topics and lets rows through in event time, knowing which offsets that completes."""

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
from fabricscope.ingest.wire.digest import SHARE, Loss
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
class _Lane:
    partition: Partition
    table: Table
    share: int | None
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
        self, transport: Transport, layout: Layout, shares: frozenset[int], store: Store, lateness_ns: int
    ) -> None:
        self._layout = layout
        self._lanes: dict[Partition, _Lane] = {}
        for partition, table, share in layout.partitions():
            if share in shares or table.name in TOPOLOGY:
                offset = store.tables[table.name].mark(layout.mark(partition)) or 0
                strays, own = StrayFilter(table) if table.time else None, share if share in shares else None
                clocks = Clocks.of(table, Offsets.kept_in(store, str(partition)), offset)
                self._lanes[partition] = _Lane(partition, table, own, offset, strays, clocks, done=offset)
        self._owned = [lane for lane in self._lanes.values() if lane.share is not None]
        self._reader, self._unsought = transport.reader(_POLL_BYTES), list(self._lanes.values())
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
        return self.reachable and all(lane.at_end and not lane.waiting for lane in self._lanes.values())

    @property
    def clocks_ahead(self) -> dict[str, int]:
        return {name: ns for lane in self._owned if lane.clocks for name, ns in lane.clocks.offsets.current.items()}

    def poll(self, timeout_s: float, fed_ns: int = AFTER_ALL) -> Batch:
        """The rows that may go on: all of the tables without a time, and of the others those up to the watermark."""
        at_end: dict[Partition, int] = {}
        try:
            if self._unsought:
                # The client then looks up all topics together, and not each after a pause of its own.
                self._reader.end_offsets(self._lanes)
            while self._unsought:
                self._seek(self._unsought[-1])
                self._unsought.pop()
            for partition, messages in self._reader.poll(timeout_s).items():
                self._receive(self._lanes[partition], messages)
            at_end = self._ask_for_ends()
            for lane in self._owned:
                if lane.clocks and lane.clocks.overdue:
                    self._hold(lane, lane.clocks.give_up())
        except UnavailableError as error:
            if self.reachable:
                log.warning("%s; trying again", error)
            self.reachable = False
            time.sleep(timeout_s)
        latest = {partition: lane.latest_ns for partition, lane in self._lanes.items()}
        self._step(self._watermark.advance(latest, at_end, time.monotonic_ns(), fed_ns), max(latest.values()))
        released = self._release(self.through_ns)
        self._hold_leaders(fed_ns)
        self._follow_backlog()
        return released

    def finish(self) -> Batch:
        """For when no more will come: what still waits goes on, and what was set aside is rejected."""
        for lane in self._lanes.values():
            if lane.strays:
                self._untimed.append(stray_rejects(lane.strays.give_up(), str(lane.partition)))
            if lane.clocks:
                self._hold(lane, lane.clocks.give_up())
        return self._release(AFTER_ALL)

    def progress(self) -> dict[str, dict[str, int]]:
        """By table, the offsets that are complete once all rows let through so far are written."""
        marks: dict[str, dict[str, int]] = {}
        for lane in self._owned:
            marks.setdefault(lane.table.name, {})[self._layout.mark(lane.partition)] = lane.done
        return marks

    def partitions(self) -> list[PartitionStatus]:
        return [
            PartitionStatus(
                topic=lane.partition.topic, partition=lane.partition.number, position=lane.position, end=lane.end
            )
            for lane in self._owned
        ]

    def close(self) -> None:
        self._reader.close()

    def _seek(self, lane: _Lane) -> None:
        wanted, lane.position = lane.position, self._reader.seek(lane.partition, lane.position)
        if lane.position != wanted and wanted:
            self._report_loss(lane, wanted, lane.position)
        lane.done = lane.position

    def _report_loss(self, lane: _Lane, wanted: int, found: int) -> None:
        if lane.share is None:
            return
        reason = f"offset {wanted} is no longer in the log, so reading goes on from {found}"
        log.warning("%s: %s", lane.partition, reason)
        self._untimed.append({REJECTS.name: rejects_frame(str(lane.partition), f"offset {wanted}", reason)})
        if found > wanted:
            first = lane.loss.first_offset if lane.loss else wanted
            after_ns = lane.latest_ns if lane.latest_ns > BEFORE_ALL else None
            lane.loss = Loss(partition=str(lane.partition), first_offset=first, next_offset=found, after_ns=after_ns)

    def _check_skip(self, lane: _Lane, found: int) -> None:
        """A transaction's marker takes one offset, and an aborted one any number. Only what has expired is lost."""
        if found <= lane.position + 1:
            return
        # In doubt it counts as lost. An error would take the messages that have been polled with it.
        oldest = found
        with suppress(UnavailableError):
            oldest = self._reader.oldest_offset(lane.partition)
        if oldest > lane.position:
            self._report_loss(lane, lane.position, min(oldest, found))

    def _close_loss(self, lane: _Lane, before_ns: int | None) -> None:
        if lane.loss:
            self.losses.append(lane.loss.model_copy(update={"before_ns": before_ns}))
            lane.loss = None

    def _receive(self, lane: _Lane, messages: Sequence[Message]) -> None:
        if not messages:
            return
        if messages[0].offset < lane.position:
            self._report_loss(lane, lane.position, messages[0].offset)
        self._check_skip(lane, messages[0].offset)
        self.heard_ns, lane.position = time.time_ns(), messages[-1].offset + 1
        batch = decode(lane.table, lane.partition, messages)
        rows = lane.table.empty()
        if lane.strays:
            rows, strays = lane.strays.split(batch.pop(lane.table.name))
            self._untimed.append(stray_rejects(strays, str(lane.partition)))
        self._untimed.append(batch)
        self._hold(lane, lane.clocks.mark(rows) if lane.clocks else rows)

    def _hold(self, lane: _Lane, rows: pl.DataFrame) -> None:
        if rows.height:
            share = pl.Series(SHARE, np.full(rows.height, lane.share, np.uint16))
            lane.waiting.append(held := Held(rows.hstack([share]), event_times(lane.table, rows)))
            self._close_loss(lane, held.earliest_ns if held.earliest_ns > BEFORE_ALL else None)
            lane.latest_ns = max(lane.latest_ns, held.latest_ns)
        if not lane.strays or lane.strays.aside.is_empty():
            lane.polls.append((lane.clocks.complete(lane.position) if lane.clocks else lane.position, lane.latest_ns))

    def _ask_for_ends(self) -> dict[Partition, int]:
        asked_ns = time.monotonic_ns()
        urgent = any(lane.waiting for lane in self._lanes.values())
        if asked_ns - self._asked_ns < (_ASK_URGENTLY_NS if urgent else _ASK_FOR_ENDS_NS):
            return {}
        self._asked_ns, wall_ns = asked_ns, time.time_ns()
        ends, positions = self._reader.end_offsets(self._lanes), self._reader.positions()
        for partition, lane in self._lanes.items():
            self._check_skip(lane, positions[partition])
            lane.end, lane.position = ends[partition], max(lane.position, positions[partition])
            if lane.at_end:
                self._close_loss(lane, None)
        self.reachable = True
        if self._goal is None or self.drained:
            self._goal = wall_ns, ends
        return {partition: asked_ns for partition, lane in self._lanes.items() if lane.at_end}

    def _step(self, watermark_ns: int, newest_ns: int) -> None:
        now_ns, crossed = time.monotonic_ns(), watermark_ns // _STEP_NS > self.through_ns // _STEP_NS
        if crossed or watermark_ns >= newest_ns or now_ns - self._stepped_ns > 3 * _STEP_NS // 2:
            self.through_ns, self._stepped_ns = watermark_ns, now_ns

    def _follow_backlog(self) -> None:
        """Under a steady flow the end always moves on, so the goal is where it was a moment ago."""
        if self._goal:
            wall_ns, ends = self._goal
            if all(lane.done >= ends[each] or (lane.at_end and not lane.waiting) for each, lane in self._lanes.items()):
                self.current_ns, self._goal = wall_ns, None

    def _release(self, through_ns: int) -> Batch:
        released, self._untimed = self._untimed, []
        for lane in self._lanes.values():
            parts = [held.split(through_ns) for held in lane.waiting]
            released += [{lane.table.name: rows} for rows, _ in parts if rows is not None]
            lane.waiting = [later for _, later in parts if later]
            while lane.polls and (lane.polls[0][1] <= through_ns or not lane.waiting):
                lane.done = lane.polls.popleft()[0]
        return {name: rows for name, rows in concat(released).items() if rows.height}

    def _hold_leaders(self, fed_ns: int) -> None:
        """The partition furthest behind is always read, since only it can move the watermark."""
        behind = min((lane.latest_ns for lane in self._lanes.values() if not lane.at_end), default=AFTER_ALL)
        most = _MOST_WAITING_ROWS // len(self._lanes)
        full = (lane for lane in self._lanes.values() if sum(held.rows.height for held in lane.waiting) > most)
        self._reader.hold(frozenset(lane.partition for lane in full if lane.latest_ns > min(behind, fed_ns)))
