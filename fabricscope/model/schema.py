"""How a table is declared. Storage, SQL views, validation and the reference page all derive from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import polars as pl

# Rows on their way somewhere, by table name. Each frame has exactly its table's schema; absent tables have no rows.
Batch = dict[str, pl.DataFrame]

# A `key` is never empty. An `optional_key` may be, and empty keys compare equal. A `counter` grows until it resets.
Role = Literal["key", "optional_key", "counter", "value"]

# How a table's rows lie in time, which decides how they are ordered, merged and kept:
# - samples: readings of series at `ts_ns`. Rows with one key are merged column by column. They expire by that time.
# - events: things that happened at `ts_ns`, at no set pace. Only rows that agree in every column are one. They expire.
# - intervals: things that last from `start_ns`, and may come again once they have ended. They expire by their start.
# - static: a description. It is loaded before the others, merged by key, and never expires.
Shape = Literal["samples", "events", "intervals", "static"]
_TIME_COLUMNS = {"samples": "ts_ns", "events": "ts_ns", "intervals": "start_ns"}

TEXT, INTEGER, FLOAT, BOOLEAN = pl.String(), pl.Int64(), pl.Float64(), pl.Boolean()


@dataclass(frozen=True)
class Column:
    name: str
    dtype: pl.DataType
    description: str
    role: Role = "value"
    unit: str = ""

    def unknown(self, rows: int) -> pl.Series:
        return self._null.new_from_index(0, rows)

    @cached_property
    def _null(self) -> pl.Series:
        return pl.Series(self.name, [None], self.dtype)


@dataclass(frozen=True)
class Table:
    name: str
    description: str
    columns: tuple[Column, ...]
    shape: Shape = "static"
    partition_key: str | None = None
    """The column whose hash picks a Kafka partition."""

    @cached_property
    def schema(self) -> pl.Schema:
        return pl.Schema({column.name: column.dtype for column in self.columns})

    @property
    def time(self) -> str | None:
        """The column that holds a row's event time."""
        return _TIME_COLUMNS.get(self.shape)

    @property
    def order(self) -> str | None:
        """The key that grows along one series; the other keys name the series. Intervals may be numbered by `seq`."""
        if self.shape == "intervals":
            return "seq" if "seq" in self.schema else None
        return self.time

    @property
    def keys(self) -> list[str]:
        """The columns that tell one row from another."""
        return self.schema.names() if self.shape == "events" else self.names("key", "optional_key")

    @property
    def series_keys(self) -> list[str]:
        return [key for key in self.keys if key != self.order]

    def names(self, *roles: Role) -> list[str]:
        """The columns with one of these roles."""
        return [column.name for column in self.columns if column.role in roles]

    def empty(self) -> pl.DataFrame:
        return self._empty.clone()

    @cached_property
    def _empty(self) -> pl.DataFrame:
        """Building one takes most of a millisecond, and every poll of every partition asks for it."""
        return pl.DataFrame(schema=self.schema)

    def complete(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Trusted rows in this table's schema, with absent columns unknown. Outside input needs validation instead."""
        if frame.is_empty():
            return self.empty()
        # Column by column: an expression has a fixed cost that outweighs a live poll's rows.
        given = {column.name: column for column in frame.get_columns()}
        return pl.DataFrame(
            [
                given[one.name].cast(one.dtype) if one.name in given else one.unknown(frame.height)
                for one in self.columns
            ]
        )

    def merge_duplicates(self, frame: pl.DataFrame) -> pl.DataFrame:
        """One row a key. Each column takes the last value known for it."""
        merged = frame.group_by(self.keys, maintain_order=True).agg(pl.exclude(self.keys).last(ignore_nulls=True))
        return merged.select(frame.columns)


def concat(batches: list[Batch]) -> Batch:
    """Several batches as one, in order."""
    frames: dict[str, list[pl.DataFrame]] = {}
    for batch in batches:
        for name, frame in batch.items():
            frames.setdefault(name, []).append(frame)
    return {name: _stacked(parts) if parts[1:] else parts[0] for name, parts in frames.items()}


def _stacked(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """A column that only some have, such as the mark of a wrong clock, is empty for the others."""
    return pl.concat(parts, how="vertical" if all(part.width == parts[0].width for part in parts) else "diagonal")
