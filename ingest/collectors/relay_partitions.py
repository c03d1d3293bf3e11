"""Each foreign partition's way through the relay, and how relays that share a topic keep in step.

In a backlog one partition can be hours ahead of another, and each holds part of every device. So rows wait for the
partitions that are behind, whoever reads those: a relay learns of the others' from the cursors in the store.

Having read rows is not having published them. So a source lets the others go only a step or two beyond what it has
published, and no relay raises its horizon while another still holds rows from before it. That cannot deadlock: a relay
holds only rows beyond its own horizon, so nobody blocks the one whose horizon is lowest.
"""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl
from pydantic import BaseModel

from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL, event_time
from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.store import Store
from fabricscope.model.schema import Batch
from fabricscope.model.tables import TABLES

SAVE_EVERY_S = 1.0
_MOST_WAITING = 8
# With one, each relay would stand still while the other publishes.
_POLLS_AHEAD = 2
_SILENT_AFTER_S = 3 * SAVE_EVERY_S


class Cursor(BaseModel):
    topic_id: str
    offset: int
    time_ns: int = BEFORE_ALL
    """How far the others may go, while this partition is behind or its relay is silent."""
    behind: bool = False
    held_ns: int = AFTER_ALL
    """Of the rows that are read and not yet published, none is earlier."""
    saved_ns: int = 0
    """Only ever compared with its own last value, so that clocks need not agree."""


def cursor_name(partition: Partition) -> str:
    return f"relay-{partition.topic}-{partition.number}"


@dataclass
class _Poll:
    rows: Batch
    next_offset: int
    time_ns: int
    """What most of its rows had reached, so that one absurd timestamp counts for nothing."""
    first_ns: int
    """No row that is left of it is earlier."""
    of_backlog: bool


@dataclass
class Source:
    reading: InputReading
    topic_id: str
    saved: int
    published: int
    next_offset: int
    time_ns: int = BEFORE_ALL
    behind: bool = True
    waiting: deque[_Poll] = field(default_factory=deque)
    said: tuple[int, int] | None = None
    """Its `word` when the cursor was last saved."""
    _goal: int | None = None
    """Where the partition ended when the source last caught up. Under steady traffic it never is at the very end."""

    def add(self, rows: Batch, next_offset: int) -> None:
        timed = [frame.select(event_time(TABLES[name])) for name, frame in rows.items() if _is_timed(name)]
        usual = pl.concat(timed).to_series().sort().drop_nulls() if timed else pl.Series()
        self.time_ns = usual[(len(usual) - 1) * 9 // 10] if len(usual) else self.time_ns
        self.next_offset = next_offset
        self.waiting.append(_Poll(rows, next_offset, self.time_ns, usual[0] if len(usual) else AFTER_ALL, self.behind))

    def limit_ns(self, shared: bool) -> int:
        """How far other sources may go. Those of one relay are published together, and need no small steps."""
        polls = list(self.waiting)
        if shared and any(poll.of_backlog for poll in polls[_POLLS_AHEAD:]):
            return min(self.time_ns, max(poll.time_ns for poll in polls[:_POLLS_AHEAD]))
        return self.time_ns if self.behind else AFTER_ALL

    @property
    def word(self) -> tuple[int, int]:
        """What other relays wait for: its limit, and the earliest time that it holds. In a live feed neither moves."""
        return self.limit_ns(shared=True), min((poll.first_ns for poll in self.waiting), default=AFTER_ALL)

    @property
    def full(self) -> bool:
        """Not at the first poll that waits, as Kafka's client drops what it has fetched of a held partition."""
        return len(self.waiting) >= _MOST_WAITING

    def compare(self, position: int, end: int) -> None:
        self._goal = end if self._goal is None else self._goal
        self.behind = position < min(self._goal, end)
        self._goal = self._goal if self.behind else end

    def release(self, horizon_ns: int) -> list[Batch]:
        """The rows that no partition is still behind. Of a poll that straddles the horizon, only its earlier rows."""
        ready = []
        while self.waiting and min(self.waiting[0].time_ns, self.time_ns) <= horizon_ns:
            poll = self.waiting.popleft()
            ready.append(poll.rows)
            self.published = poll.next_offset
        for poll in (poll for poll in self.waiting if poll.first_ns <= horizon_ns):
            poll.first_ns = horizon_ns + 1
            for name in filter(_is_timed, list(poll.rows)):
                early = (event_time(TABLES[name]) <= horizon_ns).fill_null(False)
                ready.append({name: poll.rows[name].filter(early)})
                poll.rows[name] = poll.rows[name].filter(~early)
        return ready

    def cursor(self) -> Cursor:
        limit_ns, held_ns = self.word
        return Cursor(
            topic_id=self.topic_id,
            offset=self.published,
            time_ns=min(limit_ns, self.time_ns),
            behind=limit_ns < AFTER_ALL,
            held_ns=held_ns,
            saved_ns=time.time_ns(),
        )


class Peers:
    """The partitions that other relays read. One whose relay has died counts as behind until it is taken over."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[Partition, tuple[Cursor | None, float]] = {}
        self._looked_at = 0.0
        self._horizon_ns = BEFORE_ALL

    @property
    def through_ns(self) -> int:
        """The time up to which every relay has published."""
        return min(self._horizon_ns, self._held_ns() - 1) if self._held_ns() < AFTER_ALL else self._horizon_ns

    def horizon_ns(self, partitions: Iterable[Partition], own_ns: int, urgent: bool) -> int:
        """The time up to which this relay may publish, given the limit of its own sources."""
        now, wanted = time.monotonic(), set(partitions)
        if urgent or wanted != self._seen.keys() or now - self._looked_at > SAVE_EVERY_S / 2:
            self._seen, self._looked_at = {each: self._look(each, now) for each in wanted}, now
        behind = [
            cursor.time_ns if cursor else BEFORE_ALL
            for cursor, renewed_at in self._seen.values()
            if cursor is None or cursor.behind or now - renewed_at > _SILENT_AFTER_S
        ]
        self._horizon_ns = min(
            [own_ns, *behind, self._horizon_ns if self._held_ns() <= self._horizon_ns else AFTER_ALL]
        )
        return self._horizon_ns

    def _held_ns(self) -> int:
        return min((cursor.held_ns for cursor, _ in self._seen.values() if cursor), default=AFTER_ALL)

    def _look(self, partition: Partition, now: float) -> tuple[Cursor | None, float]:
        cursor = self._store.load(cursor_name(partition), Cursor)
        # At first sight it may be left from long ago.
        before, renewed_at = self._seen.get(partition, (cursor, float("-inf")))
        return cursor, renewed_at if cursor == before else now


def _is_timed(name: str) -> bool:
    return name in TABLES and TABLES[name].time is not None
