"""Devices' clocks in recorded telemetry, where the wall clock says nothing."""

from fabricscope.ingest.event_time.clock_offsets import clock_notice
from fabricscope.ingest.event_time.clocks import Clocks
from fabricscope.model.schema import Batch
from fabricscope.model.tables import TABLES


class RecordedClocks:
    """For one recording after another, each in the order in which its rows arrived and each judged by itself."""

    def __init__(self) -> None:
        self._clocks: dict[str, Clocks | None] = {}
        self._found: dict[str, int] = {}

    @property
    def notes(self) -> list[str]:
        return [clock_notice(name, ahead_ns) for name, ahead_ns in sorted(self._found.items())]

    def mark(self, batch: Batch) -> Batch:
        for name in (batch.keys() & TABLES.keys()) - self._clocks.keys():
            self._clocks[name] = Clocks.of(TABLES[name], live=False)
        return {name: one.mark(rows) if (one := self._clocks.get(name)) else rows for name, rows in batch.items()}

    def end(self) -> Batch:
        """The rows that were still held at the end of a recording."""
        ended, self._clocks = {name: one for name, one in self._clocks.items() if one}, {}
        for one in ended.values():
            self._found |= one.offsets.greatest
        return {name: rows for name, one in ended.items() if (rows := one.give_up()).height}
