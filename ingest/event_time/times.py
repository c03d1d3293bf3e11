"""When a row happened."""

import time

import numpy as np
import polars as pl

from fabricscope.ingest.counters.series import filled
from fabricscope.model.schema import Table
from fabricscope.model.topology import Ints

BEFORE_ALL = -1
AFTER_ALL = 2**63 - 1
AHEAD = "clock_ahead_ns"
"""A column that rows have on their way to diagnosis, if a clock among them is wrong: by how much, or empty.
It is negative for a clock that is behind."""
WRITTEN = "written_ns"
"""A column that rows have on their way out of a log: the timestamp of their record, or 0."""


def event_time(table: Table) -> pl.Expr:
    """A collective is known when it ends. Empty for a row that has no time."""
    if table.shape == "intervals":
        return (pl.col("start_ns") + pl.col("duration_ns").fill_null(0)).alias("event_ns")
    return pl.col("ts_ns").alias("event_ns")


def clock_names(table: Table, rows: pl.DataFrame) -> pl.Series:
    """What stamped each row."""
    names = rows["host" if table.shape == "intervals" else str(table.partition_key)]
    if table.shape == "intervals" and names.has_nulls():
        names = rows.select(pl.coalesce("host", pl.format("rank {} of {}", "rank", "job"))).to_series()
    return names.cast(pl.String)


def event_times(table: Table, rows: pl.DataFrame) -> Ints:
    """`event_time` as an array, with wrong clocks corrected. A row without a time has `BEFORE_ALL`."""
    if table.shape == "events":
        # A log's local time may pass for UTC, and must not take the clock into the future.
        return np.minimum(filled(rows["ts_ns"], BEFORE_ALL), time.time_ns())
    rows = at_true_times(table, rows)
    if table.shape == "samples":
        return filled(rows["ts_ns"], BEFORE_ALL)
    starts = filled(rows["start_ns"], BEFORE_ALL)
    return np.where(starts == BEFORE_ALL, BEFORE_ALL, starts + filled(rows["duration_ns"], 0))


def at_true_times(table: Table, rows: pl.DataFrame) -> pl.DataFrame:
    """`AHEAD` stays, for `as_stamped`."""
    return rows.with_columns(pl.col(str(table.time)) - pl.col(AHEAD).fill_null(0)) if AHEAD in rows.columns else rows


def as_stamped(table: Table, rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(pl.col(str(table.time)) + pl.col(AHEAD).fill_null(0)) if AHEAD in rows.columns else rows


def sort_times(table: Table, rows: pl.DataFrame) -> pl.Series:
    """To put rows in order by: wrong clocks are corrected, and rows without a time come last."""
    times = rows.select(event_time(table)).to_series().fill_null(AFTER_ALL)
    return times - rows[AHEAD].fill_null(0) if AHEAD in rows.columns else times


def moved_by(rows: pl.DataFrame, ahead_ns: pl.Expr) -> pl.DataFrame:
    """Adds to `AHEAD`, which stays empty where there was and is no offset."""
    given = pl.col(AHEAD) if AHEAD in rows.columns else pl.lit(None, pl.Int64)
    return rows.with_columns(pl.coalesce(ahead_ns + given, ahead_ns, given).alias(AHEAD))
