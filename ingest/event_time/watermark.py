"""Puts the rows of several partitions in event time. Workers, the correlator and the relay all do it this way.

Each partition is a `Source`, with a watermark: the event time up to which it has delivered its rows. Rows wait until
the lowest watermark has passed them. A source that has been read to its end holds nobody back.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL
from fabricscope.model.schema import Batch, concat
from fabricscope.model.topology import Ints


class Waiting:
    """At least one row of a table, with their event times. Reading from `offset` would give them again."""

    def __init__(self, table: str, rows: pl.DataFrame, times: Ints, offset: int) -> None:
        self.table, self.rows, self._times, self.offset = table, rows, times, offset
        self.earliest_ns, self.latest_ns = int(times.min()), int(times.max())

    def split(self, through_ns: int) -> "tuple[Waiting | None, Waiting | None]":
        """The rows up to that time, and the others. Rows that are in order are not copied."""
        if self.latest_ns <= through_ns:
            return self, None
        if self.earliest_ns > through_ns:
            return None, self
        rows, times, due = self.rows, self._times, self._times <= through_ns
        if not due[: (count := int(np.count_nonzero(due)))].all():
            order = np.argsort(~due, kind="stable")
            rows, times = rows[order], times[order]
        early, late = (Waiting(self.table, rows[at], times[at], self.offset) for at in (np.s_[:count], np.s_[count:]))
        return early, late


@dataclass(eq=False, kw_only=True)
class Source:
    position: int
    """The next offset to read."""
    watermark_ns: int = BEFORE_ALL
    caught_up_ns: int | None = None
    """All that the source had at this moment, by the wall clock, has been read."""
    end: int | None = None
    waiting: list[Waiting] = field(default_factory=list)
    _goal: tuple[int, int] | None = None

    @property
    def checkpoint(self) -> int:
        """The offset to resume from, once the rows that were released are safe."""
        return min((one.offset for one in self.waiting), default=self.position)

    def see_end(self, end: int, at_ns: int) -> bool:
        """Whether it has caught up. A steady flow is never at its very end, so an end that was seen earlier counts."""
        self.end = end
        if self.position >= end:
            self.caught_up_ns, self._goal = at_ns, None
        elif self._goal and self.position >= self._goal[0]:
            self.caught_up_ns, self._goal = self._goal[1], (end, at_ns)
        else:
            self._goal = self._goal or (end, at_ns)
            return False
        return True

    def release(self, through_ns: int, before_offset: int = AFTER_ALL) -> list[Waiting]:
        parts = [one.split(through_ns) if one.offset < before_offset else (None, one) for one in self.waiting]
        self.waiting = [later for _, later in parts if later]
        return [due for due, _ in parts if due]

    def should_pause(self, through_ns: int, most_rows: int) -> bool:
        """Bounds memory. The source that the others wait for is never paused."""
        return self.watermark_ns > through_ns and sum(one.rows.height for one in self.waiting) > most_rows


class Watermark:
    """The event time up to which all sources have delivered. It never goes back.

    A silent source would stop it. So a source that was caught up at some moment counts as having reached the newest
    event time that any had reached `grace_ns` before that moment: if it had older rows, they would have come by then.
    """

    def __init__(self, grace_ns: int = 0) -> None:
        self.through_ns, self._grace_ns = BEFORE_ALL, grace_ns
        self._reached: list[tuple[int, int]] = []
        self._moved_ns = 0

    def note(self, at_ns: int, reached_ns: int) -> None:
        """At that moment by the wall clock, some source had reached that event time."""
        known = (one for then_ns, one in reversed(self._reached) if then_ns <= at_ns)
        if reached_ns > max(self.through_ns, next(known, BEFORE_ALL)):
            self._reached.append((at_ns, reached_ns))
            self._moved_ns = max(self._moved_ns, at_ns)

    def advance(self, sources: Iterable[Source]) -> int:
        self.through_ns = max(self.through_ns, min(map(self._of, sources), default=BEFORE_ALL))
        self._reached = [one for one in self._reached if one[1] > self.through_ns]
        return self.through_ns

    def _of(self, source: Source) -> int:
        if source.caught_up_ns is None:
            return source.watermark_ns
        until_ns = source.caught_up_ns - self._grace_ns
        if self._moved_ns <= until_ns:
            until_ns -= self._grace_ns  # all are silent, so a sender may only have stalled between two partitions
        return max([source.watermark_ns, *(one for at_ns, one in self._reached if at_ns <= until_ns)])


def time_of_rows(waiting: Collection[Waiting], rows: int) -> int:
    """The event time by which about so many of these rows are due, or `AFTER_ALL` if there are no more than that."""
    for one in sorted(waiting, key=lambda one: one.latest_ns)[:-1]:
        if (rows := rows - one.rows.height) <= 0:
            return one.latest_ns
    return AFTER_ALL


def batch_of(released: Iterable[Waiting]) -> Batch:
    return concat([{one.table: one.rows} for one in released])
