"""The timed rows of an input on either side of their merge, in forms that other processes can work on too."""

from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from fabricscope.ingest.readers.merge import Load
from fabricscope.ingest.readers.names import Names
from fabricscope.ingest.readers.report import Report
from fabricscope.ingest.readers.time_range import within
from fabricscope.ingest.validation.conflicts import COUNTED, SOURCE, CounterCheck
from fabricscope.model.schema import Batch
from fabricscope.model.tables import REJECTS, TABLES

APART = "Analyse or send each capture by itself"


class Piece(NamedTuple):
    first_ns: int
    """No row of it is earlier."""
    load: Load
    unread: bool
    """It is still in its file or store, where another process can read it."""
    report: Report | None
    """Where its rows are yet to be counted."""


@dataclass(frozen=True)
class Counted:
    """A load whose rows go into a report."""

    load: Load
    report: Report

    def __call__(self) -> Batch:
        self.report.count(batch := self.load())
        return batch


@dataclass
class Sifter:
    """Takes rows in time order: keeps those of the period, names them as the topology does, and compares sources."""

    period: tuple[int | None, int | None]
    names: Names
    sources: list[str] | None
    """None if they are not to be compared."""
    counters: CounterCheck = field(default_factory=lambda: CounterCheck(APART))
    kept_any: bool = False

    def __call__(self, batch: Batch) -> Batch:
        batch = self.names.apply(within(batch, *self.period))
        self.kept_any |= bool(batch.keys() - {REJECTS.name})
        for name in sorted(batch.keys() & COUNTED):
            if self.sources is not None:
                self.counters.among(TABLES[name], batch[name], self.sources)
        return {name: rows.drop(SOURCE, strict=False) for name, rows in batch.items()}

    def add(self, other: "Sifter") -> None:
        """What a copy found among other devices."""
        self.kept_any |= other.kept_any
        self.names.matched |= other.names.matched
        self.counters.differing += other.counters.differing
        self.counters.example = self.counters.example or other.counters.example


def with_source(source: int, rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(pl.lit(source, pl.UInt32).alias(SOURCE))


def numbered(source: int, batch: Batch) -> Batch:
    return {name: with_source(source, rows) if name in COUNTED else rows for name, rows in batch.items()}


def load_numbered(source: int, load: Load) -> Batch:
    return numbered(source, load())
