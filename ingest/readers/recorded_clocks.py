"""Wrong clocks in telemetry that has an end. Where rows are in their order of arrival, `Clocks` finds them.

In any order, a device whose first and last times are both off the majority's by the same amount has one.
"""

from collections.abc import Iterable, Iterator

import polars as pl

from fabricscope.ingest.event_time.clock_offsets import clock_notice
from fabricscope.ingest.event_time.clocks import Clocks
from fabricscope.ingest.event_time.majority import TOLERANCE_NS
from fabricscope.ingest.event_time.times import event_times, moved_by
from fabricscope.ingest.readers.merge import TimeMerge
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import REJECTS, TABLES
from fabricscope.model.units import HOUR, SECOND

# Polls are counted by the periods of this length in which a device has rows, as its ports' times may differ.
_PERIOD_NS = 3 * SECOND


class RecordedClocks:
    def __init__(self) -> None:
        self._clocks: dict[str, Clocks] = {}
        self._spans: dict[str, pl.DataFrame] = {}
        self._offsets: dict[str, dict[str, int]] = {}
        self._found: dict[str, int] = {}

    @property
    def notes(self) -> list[str]:
        return [clock_notice(name, ahead_ns) for name, ahead_ns in sorted(self._found.items())]

    def correct(self, batch: Batch, correct: bool = True, reject: bool = True) -> Batch:
        """For rows in their order of arrival, which also shows a clock that steps. Call `end` after the last."""
        timed = {name for name in batch.keys() & TABLES if TABLES[name].time}
        for name in timed - self._clocks.keys():
            self._clocks[name] = Clocks(TABLES[name], name, None, correct, reject)
        return concat(
            [self._clocks[name].correct(rows) if name in timed else {name: rows} for name, rows in batch.items()]
        )

    def end(self) -> Batch:
        """The rows that were still held."""
        ended, self._clocks = self._clocks.values(), {}
        held = concat([one.give_up() for one in ended])
        for one in ended:
            self._found |= one.offsets.greatest
        return {name: rows for name, rows in held.items() if rows.height}

    def through(self, batches: Iterable[Batch], correct: bool) -> Iterator[Batch]:
        """Without rows of absurd times."""
        yield from (self.correct(batch, correct) for batch in batches)
        yield self.end()

    def in_true_order(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Of batches that are sorted by time. The first reading is only surveyed; see `conclude`."""
        if not self._offsets:
            self._spans = {}
            yield from map(self.survey, batches)
            return
        merge = TimeMerge()
        for batch in batches:
            if REJECTS.name in batch:
                yield batch
            else:
                merge.add({name: self._with_offsets(name, rows) for name, rows in batch.items()})
        yield from merge.batches()

    def conclude(self) -> bool:
        """Whether the last reading showed a wrong clock, which the next will then allow for."""
        self._offsets = {name: found for name, spans in self._spans.items() if (found := _offsets(spans))}
        for found in self._offsets.values():
            self._found |= found
        return bool(self._offsets)

    def add(self, other: "RecordedClocks") -> None:
        """What another found among other devices."""
        self._found |= other._found
        for name, spans in other._spans.items():
            self._widen(name, spans)

    def survey(self, batch: Batch) -> Batch:
        for name in [name for name in batch.keys() & TABLES if TABLES[name].shape == "samples"]:
            rows, at = batch[name], pl.col("at")
            seen = pl.DataFrame(
                {"device": rows[str(TABLES[name].partition_key)], "at": event_times(TABLES[name], rows)}
            )
            spans = seen.group_by("device").agg(first=at.min(), last=at.max(), polls=(at // _PERIOD_NS).n_unique())
            self._widen(name, spans)
        return batch

    def _widen(self, table: str, spans: pl.DataFrame) -> None:
        spans = pl.concat([self._spans.get(table, spans.clear()), spans])
        self._spans[table] = spans.group_by("device").agg(pl.min("first"), pl.max("last"), pl.sum("polls"))

    def _with_offsets(self, table: str, rows: pl.DataFrame) -> pl.DataFrame:
        if table not in self._offsets:
            return rows
        return moved_by(
            rows, pl.col(str(TABLES[table].partition_key)).replace_strict(self._offsets[table], default=None)
        )


def _offsets(spans: pl.DataFrame) -> dict[str, int]:
    """A device that starts late or stops early is off at one end only. Two thirds must agree about both ends."""
    start, end = (pl.col(name) - pl.col(name).sort().get(pl.len() // 2) for name in ("first", "last"))
    poll = (pl.col("last") - pl.col("first")) // (pl.col("polls").cast(pl.Int64) - 1)
    poll = pl.max_horizontal(poll, poll.median().cast(pl.Int64))
    least = pl.max_horizontal(3 * poll, TOLERANCE_NS)
    agrees = (start.abs() <= least) & (end.abs() <= least)
    off = (start.abs() > least) & (2 * (end - start).abs() <= 3 * poll) & (pl.col("polls") >= 3)
    # Several devices that are hours away are another recording. One or two have the wrong time zone, or no NTP.
    wrong = off & (3 * agrees.sum() >= 2 * pl.len()) & ((start.abs() <= HOUR) | (off.sum() <= 2))
    return dict(spans.select("device", start, wrong=wrong).filter("wrong").drop("wrong").iter_rows())
