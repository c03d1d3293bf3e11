"""Reads shards of the telemetry topics and lets rows through in event time, knowing which offsets that completes."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from fabricscope.ingest.event_time.clock_offsets import Offsets
from fabricscope.ingest.event_time.clocks import Clocks
from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL, event_times
from fabricscope.ingest.event_time.watermark import Source, Waiting, Watermark, batch_of, time_of_rows
from fabricscope.ingest.kafka.base import Message, Partition, Transport
from fabricscope.ingest.store import Store
from fabricscope.ingest.validation.rows import rejects_frame
from fabricscope.ingest.wire import decode
from fabricscope.ingest.wire.digest import Loss
from fabricscope.ingest.wire.topics import Layout
from fabricscope.model.errors import UnavailableError
from fabricscope.model.schema import Batch, Table, concat
from fabricscope.model.status import PartitionStatus
from fabricscope.model.tables import DEVICES, LINKS, REJECTS
from fabricscope.model.units import MS

log = logging.getLogger(__name__)

# Rates need the speeds of links, so every worker reads these.
TOPOLOGY = (LINKS.name, DEVICES.name)

# Only its end shows that a partition is silent, so ends are asked for more often while rows wait.
_ASK_FOR_ENDS_NS, _ASK_URGENTLY_NS = 150 * MS, 40 * MS
# A batch has a fixed cost from here to the correlator, which evaluates on a grid of event time. So are these steps.
_STEP_NS = 500 * MS
# So many rows go on sooner, which leaves less to do between the end of a step and its alerts.
_STEP_ROWS = 120_000
# A partition with more than its part of these rows waiting for the others is not read for now.
_MOST_WAITING_ROWS = 2_000_000
_POLL_BYTES = 2**21


@dataclass(eq=False, kw_only=True)
class _Source(Source):
    partition: Partition
    table: Table
    shard: int | None
    """None if it is only followed, and another worker stores it."""
    clocks: Clocks
    latest_ns: int = BEFORE_ALL
    loss: Loss | None = None
    """Until the rows after it show how long the gap was."""

    @property
    def checkpoint(self) -> int:
        return min(super().checkpoint, self.clocks.held_from)

    @property
    def drained(self) -> bool:
        return self.end is not None and self.position >= self.end and not self.waiting


class Intake:
    def __init__(
        self, transport: Transport, layout: Layout, shards: frozenset[int], store: Store, lateness_ns: int
    ) -> None:
        self._layout, self._lateness_ns = layout, lateness_ns
        self._sources: dict[Partition, _Source] = {}
        for partition, table, shard in layout.partitions():
            if shard in shards or table.name in TOPOLOGY:
                offset = store.tables[table.name].committed(layout.key(partition)) or 0
                clocks = Clocks(table, str(partition), Offsets.kept_in(store, str(partition)))
                own = shard if shard in shards else None
                self._sources[partition] = _Source(
                    partition=partition, table=table, shard=own, position=offset, clocks=clocks
                )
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
        return self.reachable and all(source.drained for source in self._sources.values())

    @property
    def clock_offsets(self) -> dict[str, int]:
        return {name: ns for source in self._owned for name, ns in source.clocks.offsets.current.items()}

    def poll(self, timeout_s: float, fed_ns: int = AFTER_ALL) -> Batch:
        """The rows that may go on: all of the tables without a time, and of the others those up to the watermark.

        Beyond `fed_ns` a partition's silence proves nothing, since the relay that feeds it is known to be behind.
        """
        try:
            if self._unsought:
                # The client then looks up all topics together, and not each after a pause of its own.
                self._reader.end_offsets(self._sources)
            while self._unsought:
                self._seek(self._unsought[-1])
                self._unsought.pop()
            polled = self._reader.poll(timeout_s)
            for topic in dict.fromkeys(partition.topic for partition in polled):
                own = {partition: messages for partition, messages in polled.items() if partition.topic == topic}
                table = self._sources[next(iter(own))].table
                for partition, batch in decode(table, own, with_times=bool(table.time)).items():
                    self._receive(self._sources[partition], own[partition], batch)
            self._ask_for_ends()
            for source in self._owned:
                if source.clocks.overdue:
                    self._give_up(source)
        except UnavailableError as error:
            if self.reachable:
                log.warning("%s; trying again", error)
            self.reachable = False
            time.sleep(timeout_s)
        sources = self._sources.values()
        newest_ns = max(source.latest_ns for source in sources)
        self._watermark.note(time.monotonic_ns(), min(newest_ns, fed_ns))
        self._step(watermark_ns := self._watermark.advance(sources), newest_ns)
        released, most = self._release(self.through_ns), _MOST_WAITING_ROWS // len(sources)
        self._reader.hold(frozenset(one.partition for one in sources if one.should_pause(watermark_ns, most)))
        self._follow_backlog()
        return released

    def finish(self) -> Batch:
        """For when no more will come: whatever still waits goes on."""
        for source in self._owned:
            self._give_up(source)
        return self._release(AFTER_ALL)

    def checkpoints(self) -> dict[str, dict[str, int]]:
        """By table, the offsets that are complete once all rows let through so far are written."""
        checkpoints: dict[str, dict[str, int]] = {}
        for source in self._owned:
            checkpoints.setdefault(source.table.name, {})[self._layout.key(source.partition)] = source.checkpoint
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

    def _receive(self, source: _Source, messages: Sequence[Message], batch: Batch) -> None:
        if not messages:
            return
        if messages[0].offset < source.position:
            self._report_loss(source, source.position, messages[0].offset)
        self._check_skip(source, messages[0].offset)
        offset = min(messages[0].offset, source.clocks.held_from)
        self.heard_ns, source.position = time.time_ns(), messages[-1].offset + 1
        if source.table.time:
            self._add(source, source.clocks.correct(batch.pop(source.table.name), messages[0].offset), offset)
        self._untimed.append(batch)

    def _give_up(self, source: _Source) -> None:
        offset = source.clocks.held_from
        self._add(source, source.clocks.give_up(), offset)

    def _add(self, source: _Source, batch: Batch, offset: int) -> None:
        if (rows := batch.pop(source.table.name)).height:
            new = Waiting(source.table.name, rows, event_times(source.table, rows), offset)
            source.waiting.append(new)
            self._close_loss(source, new.earliest_ns if new.earliest_ns > BEFORE_ALL else None)
            source.latest_ns = max(source.latest_ns, new.latest_ns)
            # The row at exactly the newest time may be only the first of several, hence the 1.
            source.watermark_ns = source.latest_ns - self._lateness_ns - 1
        self._untimed.append(batch)

    def _ask_for_ends(self) -> None:
        asked_ns = time.monotonic_ns()
        urgent = any(source.waiting for source in self._sources.values())
        if asked_ns - self._asked_ns < (_ASK_URGENTLY_NS if urgent else _ASK_FOR_ENDS_NS):
            return
        self._asked_ns, wall_ns = asked_ns, time.time_ns()
        ends, positions = self._reader.end_offsets(self._sources), self._reader.positions()
        for partition, source in self._sources.items():
            self._check_skip(source, positions[partition])
            source.position = max(source.position, positions[partition])
            source.see_end(ends[partition], asked_ns)
            if source.position >= ends[partition]:
                self._close_loss(source, None)
        self.reachable = True
        if self._goal is None or self.drained:
            self._goal = wall_ns, ends

    def _step(self, watermark_ns: int, newest_ns: int) -> None:
        now_ns, crossed = time.monotonic_ns(), watermark_ns // _STEP_NS > self.through_ns // _STEP_NS
        waiting = [one for source in self._sources.values() for one in source.waiting]
        if (
            crossed
            or watermark_ns >= min(newest_ns, time_of_rows(waiting, _STEP_ROWS))
            or now_ns - self._stepped_ns > 3 * _STEP_NS // 2
        ):
            self.through_ns, self._stepped_ns = watermark_ns, now_ns

    def _follow_backlog(self) -> None:
        """Under a steady flow the end always moves on, so the goal is where it was a moment ago."""
        if self._goal:
            wall_ns, ends = self._goal
            if all(one.checkpoint >= ends[one.partition] or one.drained for one in self._sources.values()):
                self.current_ns, self._goal = wall_ns, None

    def _release(self, through_ns: int) -> Batch:
        untimed, self._untimed = self._untimed, []
        timed = batch_of(due for source in self._sources.values() for due in source.release(through_ns))
        return {name: rows for name, rows in concat([*untimed, timed]).items() if rows.height}
