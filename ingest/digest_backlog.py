"""Digested rows while they wait for their time. They stay packed until then."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from fabricmodel.errors import InputError
from fabricmodel.schema import Table
from fabricmodel.tables import TABLES
from ingest.event_time import split_at
from ingest.wire.digest import unpack_rows

log = logging.getLogger(__name__)


@dataclass
class Parcel:
    source: str
    table: Table
    content: bytes | pl.DataFrame
    count: int
    earliest_ns: int
    latest_ns: int
    resuming: bool
    replayed: bool
    """The previous correlator had received it."""

    def split(self, through_ns: int) -> tuple[pl.DataFrame, "Parcel | None"]:
        """The rows up to that time, and a parcel of the others."""
        rows = self._rows()
        if self.latest_ns <= through_ns:
            return rows, None
        due, later = split_at(TABLES[self.table.name], rows, through_ns)
        rest = replace(self, content=later, count=later.height, earliest_ns=through_ns + 1)
        return due, rest if rest.count else None

    def _rows(self) -> pl.DataFrame:
        if isinstance(self.content, pl.DataFrame):
            return self.content
        try:
            return unpack_rows(self.table, self.content)
        except InputError as error:
            log.warning("%s is passed over: %s", self.source, error)
            return self.table.empty()


def reach_of(parcels: Sequence[Parcel], through_ns: int, rows: int) -> int:
    """The earliest time that completes parcels of so many rows, but no later than `through_ns`."""
    for parcel in sorted(parcels, key=lambda parcel: parcel.latest_ns):
        if (rows := rows - parcel.count) <= 0:
            return min(through_ns, parcel.latest_ns)
    return through_ns
