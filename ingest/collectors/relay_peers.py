"""The relay's sources, and how relays that share a topic keep in step.

In a backlog one partition can be hours ahead of another, and each holds part of every device. So a relay's watermark
covers all partitions, whoever reads them. It learns of the others' from their cursors in the store.

Having read rows is not having published them. So relays go a bounded step at a time, and none takes the next step
while another still holds rows of the last. The relay that is furthest back is never kept waiting by that.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL, event_times
from fabricscope.ingest.event_time.watermark import Source, Waiting, Watermark, time_of_rows
from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.store import Store
from fabricscope.model.schema import Batch
from fabricscope.model.tables import TABLES

SAVE_EVERY_S = 1.0
# About two polls. With one, each relay would stand still while the other publishes.
_STEP_ROWS = 10_000
_SILENT_AFTER_S = 3 * SAVE_EVERY_S


class Cursor(BaseModel):
    topic_id: str
    offset: int
    time_ns: int = BEFORE_ALL
    """The partition's watermark, or the end of its step if that is earlier."""
    behind: bool = False
    held_ns: int = AFTER_ALL
    """Of the rows that are read and not yet published, none is earlier."""
    saved_ns: int = 0
    """Only ever compared with its own last value, so that clocks need not agree."""


def cursor_name(partition: Partition) -> str:
    return f"relay-{partition.topic}-{partition.number}"


@dataclass(eq=False, kw_only=True)
class Foreign(Source):
    """A partition of another tool's topic."""

    reading: InputReading
    saved: Cursor
    behind: bool = True

    def add(self, batch: Batch, next_offset: int) -> None:
        """The watermark is what most of the rows have reached, so that a wrong clock counts for nothing."""
        filled = {name: rows for name, rows in batch.items() if rows.height}
        timed = {name: event_times(TABLES[name], filled[name]) for name in filled.keys() & TABLES if TABLES[name].time}
        if timed:
            most_ns = int(np.quantile(np.concatenate(list(timed.values())), 0.9, method="lower"))
            self.watermark_ns = max(self.watermark_ns, min(most_ns, time.time_ns()))
        for name, rows in filled.items():
            times = timed.get(name, np.full(rows.height, BEFORE_ALL))
            self.waiting.append(Waiting(name, rows, np.minimum(times, self.watermark_ns), self.position))
        self.position = next_offset

    def follow(self, position: int, end: int) -> None:
        """Transactions' markers move the position without giving a message."""
        self.position = max(self.position, position)
        self.behind = not self.see_end(end, time.monotonic_ns())

    @property
    def step_ns(self) -> int:
        return time_of_rows(self.waiting, _STEP_ROWS)

    @property
    def has_news(self) -> bool:
        """Other relays may be waiting for it. In a live feed there is none."""
        now, was = self.cursor(), self.saved
        return (now.behind, now.held_ns) != (was.behind, was.held_ns) or (now.behind and now.time_ns != was.time_ns)

    def cursor(self) -> Cursor:
        return Cursor(
            topic_id=self.saved.topic_id,
            offset=self.checkpoint,
            time_ns=min(self.watermark_ns, self.step_ns),
            behind=self.behind or self.step_ns < AFTER_ALL,
            held_ns=min((one.earliest_ns for one in self.waiting), default=AFTER_ALL),
            saved_ns=time.time_ns(),
        )


class Peers:
    """The partitions that other relays read. One whose relay has died counts as behind until it is taken over."""

    def __init__(self, store: Store) -> None:
        self._store, self._watermark = store, Watermark()
        self._seen: dict[Partition, tuple[Cursor | None, float]] = {}
        self._loaded_at, self._through_ns = 0.0, BEFORE_ALL
        self.published_ns = BEFORE_ALL
        """While some relay is behind, the event time up to which all have published."""

    def advance(self, own: Collection[Foreign], others: set[Partition], urgent: bool) -> int:
        """The event time up to which this relay may publish."""
        now = time.monotonic()
        if urgent or others != self._seen.keys() or now - self._loaded_at > SAVE_EVERY_S / 2:
            self._seen, self._loaded_at = {each: self._load_cursor(each, now) for each in others}, now
        steps = [(one, one.step_ns if others else AFTER_ALL) for one in own]
        states = [(min(one.watermark_ns, step_ns), one.behind or step_ns < AFTER_ALL) for one, step_ns in steps]
        states += [
            (cursor.time_ns, cursor.behind or now - renewed_at > _SILENT_AFTER_S) if cursor else (BEFORE_ALL, True)
            for cursor, renewed_at in self._seen.values()
        ]
        self._watermark.note(now_ns := time.monotonic_ns(), max((at_ns for at_ns, _ in states), default=BEFORE_ALL))
        through_ns = self._watermark.advance(
            Source(position=0, watermark_ns=at_ns, caught_up_ns=None if behind else now_ns) for at_ns, behind in states
        )
        held_ns = min((cursor.held_ns for cursor, _ in self._seen.values() if cursor), default=AFTER_ALL)
        if held_ns > self._through_ns:
            self._through_ns = through_ns
        live = held_ns == AFTER_ALL and not any(behind for _, behind in states)
        self.published_ns = AFTER_ALL if live else min(self._through_ns, held_ns - 1)
        return self._through_ns

    def _load_cursor(self, partition: Partition, now: float) -> tuple[Cursor | None, float]:
        cursor = self._store.load(cursor_name(partition), Cursor)
        # At first sight it may be left from long ago.
        before, renewed_at = self._seen.get(partition, (cursor, float("-inf")))
        return cursor, renewed_at if cursor == before else now
