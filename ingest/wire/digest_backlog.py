"""Digested rows while they wait for their time. They stay packed until then."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from fabricscope.ingest.event_time.times import Held, event_times
from fabricscope.ingest.wire.digest import unpack_rows
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Table

log = logging.getLogger(__name__)


@dataclass
class Pending:
    source: str
    table: Table
    content: bytes | Held
    count: int
    earliest_ns: int
    latest_ns: int
    resuming: bool
    replayed: bool
    """The previous correlator had received it."""

    def split(self, through_ns: int) -> tuple[pl.DataFrame | None, "Pending | None"]:
        """The rows up to that time, and a pending of the others."""
        try:
            held = self.content if isinstance(self.content, Held) else self._unpack(self.content)
        except InputError as error:
            log.warning("%s is passed over: %s", self.source, error)
            return None, None
        due, later = held.split(through_ns)
        if later is None:
            return due, None
        return due, replace(self, content=later, count=later.rows.height, earliest_ns=later.earliest_ns)

    def _unpack(self, payload: bytes) -> Held:
        rows = unpack_rows(self.table, payload)
        return Held(rows, event_times(self.table, rows))


def reach_of(messages: Sequence[Pending], through_ns: int, rows: int) -> int:
    """The earliest time that completes messages of so many rows, but no later than `through_ns`."""
    for pending in sorted(messages, key=lambda pending: pending.latest_ns):
        if (rows := rows - pending.count) <= 0:
            return min(through_ns, pending.latest_ns)
    return through_ns
