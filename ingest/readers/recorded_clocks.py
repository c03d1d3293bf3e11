"""Wrong clocks in telemetry that has an end.

`Clocks` finds them among rows that are in their order of arrival, and `Timelines` once all rows are sorted.
"""

from collections.abc import Iterable, Iterator

import polars as pl

from fabricscope.ingest.event_time.clock_offsets import clock_notices
from fabricscope.ingest.event_time.clocks import Clocks
from fabricscope.ingest.event_time.steps_back import StepBack, untangled
from fabricscope.ingest.event_time.timelines import Timelines, with_offsets
from fabricscope.ingest.readers.merge import TimeMerge
from fabricscope.ingest.store.analyses import WrongClock
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import REJECTS, TABLES


class RecordedClocks:
    def __init__(self) -> None:
        self._clocks: dict[str, Clocks] = {}
        self._timelines, self._wrong = Timelines(), list[WrongClock]()
        self._steps: list[StepBack] = []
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
        if not (self._wrong or self._steps):
            self._timelines = Timelines()
            yield from map(self.survey, batches)
            return
        merge, held = TimeMerge(), {step: list[pl.DataFrame]() for step in self._steps}
        for batch in batches:
            if REJECTS.name in batch:
                yield batch
                continue
            rest = dict(batch)
            for step in (step for step in held if step.table in rest):
                held[step].append(rest[step.table].filter(device=step.device))
                rest[step.table] = rest[step.table].remove(device=step.device)
            merge.add({name: self._with_offsets(name, rows) for name, rows in rest.items()})
        for step, parts in held.items():
            rows = concat([{"": part} for part in parts])[""]
            if (found := untangled(TABLES[step.table], rows, step)) is not None:
                rows, self._found[step.device] = found, max(step.before_ns, step.after_ns, key=abs)
            merge.add({step.table: rows})
        yield from merge.batches()

    def conclude(self) -> bool:
        """Whether the last reading showed that a clock is or may be wrong, which the next will then allow for."""
        self._wrong, self._steps = self._timelines.wrong_clocks()
        self._found |= {one.device: one.ahead_ns for one in sorted(self._wrong, key=lambda one: abs(one.ahead_ns))}
        return bool(self._wrong or self._steps)

    def add(self, other: "RecordedClocks") -> None:
        """What another found among other devices."""
        self._found |= other._found
        self._timelines.add(other._timelines)

    def survey(self, batch: Batch) -> Batch:
        self._timelines.extend(batch)
        return batch

    def _with_offsets(self, name: str, rows: pl.DataFrame) -> pl.DataFrame:
        return with_offsets(TABLES[name], rows, [one for one in self._wrong if one.table == name])
