"""Wrong clocks in telemetry that has an end.

`Clocks` finds them among rows that are in their order of arrival, and `Timelines` once all rows are sorted.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from fabricscope.ingest.event_time.clock_log import ClockLog, with_offsets
from fabricscope.ingest.event_time.clock_offsets import clock_notices
from fabricscope.ingest.event_time.clocks import Clocks
from fabricscope.ingest.event_time.steps import Suspect, with_steps
from fabricscope.ingest.event_time.timelines import Timelines, clock_keys
from fabricscope.ingest.event_time.times import at_true_times
from fabricscope.ingest.readers.merge import TimeMerge
from fabricscope.ingest.store.analyses import WrongClock
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import REJECTS, TABLES

_ROWS_HELD = 1_000_000


class RecordedClocks:
    def __init__(self) -> None:
        self._clocks: dict[str, Clocks] = {}
        self._timelines, self._wrong = Timelines(), list[WrongClock]()
        self._found: dict[str, int] = {}

    @property
    def notes(self) -> list[str]:
        return clock_notices(self._found)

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
        if not self._wrong:
            self._timelines = Timelines()
            yield from map(self.survey, batches)
            return
        merge = TimeMerge()
        for batch in batches:
            if REJECTS.name in batch:
                yield batch
            else:
                merge.add({name: self._with_offsets(name, rows) for name, rows in batch.items()})
        yield from merge.batches()

    def conclude(self, read: Callable[[], Iterable[Batch]]) -> bool:
        """Whether the last reading showed that a clock is wrong. It may `read` once more, to find steps."""
        steady, suspects = self._timelines.wrong_clocks()
        log, stepped = ClockLog(), set[tuple[str, str]]()
        for suspect, rows in _rows_of(suspects, read()) if suspects else ():
            if (found := with_steps(TABLES[suspect.table], rows, suspect)) is not None:
                log.note(TABLES[suspect.table], found)
                stepped.add((suspect.table, suspect.device))
        self._wrong = [one for one in steady if (one.table, one.device) not in stepped] + log.clocks
        offsets = [(one.device, ns) for one in self._wrong for ns in {one.ahead_ns, *one.repeated.values()}]
        self._found |= dict(sorted(offsets, key=lambda one: abs(one[1])))
        return bool(self._wrong)

    def add(self, other: "RecordedClocks") -> None:
        """What another found among other devices."""
        self._found |= other._found
        self._timelines.add(other._timelines)

    def survey(self, batch: Batch) -> Batch:
        self._timelines.extend(batch)
        return batch

    def _with_offsets(self, name: str, rows: pl.DataFrame) -> pl.DataFrame:
        return with_offsets(TABLES[name], rows, [one for one in self._wrong if one.table == name])


def _rows_of(suspects: list[Suspect], batches: Iterable[Batch]) -> Iterator[tuple[Suspect, pl.DataFrame]]:
    """They wait on disk, in lots that fit in memory."""
    listed = pl.DataFrame(suspects).with_row_index("suspect").sort("table")
    listed = listed.with_columns(lot=pl.struct("table", pl.col("rows").cum_sum() // _ROWS_HELD).rle_id())
    of_table = listed.partition_by("table", as_dict=True)
    with TemporaryDirectory(prefix="fabricscope-") as folder:
        for number, batch in enumerate(batches):
            for name in (name for name in batch if (name,) in of_table):
                table, own = TABLES[name], of_table[name,]
                whose = clock_keys(table, batch[name]).join(
                    own, on=["group", "device"], how="left", maintain_order="left"
                )
                rows = at_true_times(table, batch[name]).select(*table.schema, whose["suspect"], whose["lot"])
                for (lot,), part in rows.drop_nulls("lot").partition_by("lot", as_dict=True).items():
                    part.write_ipc(Path(folder, f"{lot}-{number}"), compression="lz4")
        for lot in listed["lot"].unique():
            rows = pl.concat(map(pl.read_ipc, sorted(Path(folder).glob(f"{lot}-*"))))
            yield from ((suspects[one["suspect"][0]], one) for one in rows.partition_by("suspect"))
