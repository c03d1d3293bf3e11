"""What some telemetry covers: each device's signals and their cadence, and where it and the topology disagree."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import LINKS, TABLES
from fabricscope.model.topology import natural_key

_BY_SIGNAL = ["device", "signal"]
# Enough for a median that an old first timestamp or a missed poll does not move.
_TIMES_KEPT = 8


@dataclass(frozen=True)
class Survey:
    signals: set[str]
    """Every `table.column` that has a value."""
    devices: pl.DataFrame
    """device, signal, series, and interval_ns: the usual time between samples, empty if each has only one."""
    unknown_ports: list[tuple[str, str]]
    """In the telemetry, and not in the topology."""
    silent_devices: list[str]
    """In the topology, and not in the telemetry."""


def survey(static: Batch, batches: Iterable[Batch]) -> Survey:
    signals, seen = _signals(static), dict[str, pl.DataFrame]()
    for batch in batches:
        signals |= _signals(batch)
        for name, frame in batch.items():
            if name in TABLES and TABLES[name].shape == "samples" and TABLES[name].partition_key == "device":
                seen[name] = _spans(TABLES[name], frame, seen.get(name))
    series = [part for name, spans in seen.items() for part in _by_signal(TABLES[name], spans)]
    schema = {"device": pl.String, "port": pl.String, "signal": pl.String, "interval_ns": pl.Int64}
    every = pl.concat([pl.DataFrame(schema=schema), *series])
    devices = every.group_by(_BY_SIGNAL, maintain_order=True).agg(
        pl.len().alias("series"), pl.median("interval_ns").cast(pl.Int64)
    )
    links = static.get(LINKS.name, LINKS.empty())
    cabled = {end for side in "ab" for end in links.select(f"{side}_device", f"{side}_port").iter_rows()}
    heard = set(every.select("device", "port").unique().iter_rows())
    unknown = sorted(
        {end for end in heard if end[1] is not None} - cabled, key=lambda end: [natural_key(name) for name in end]
    )
    silent = {device for device, _ in cabled} - {device for device, _ in heard}
    return Survey(signals, devices, unknown, sorted(silent, key=natural_key))


def _signals(batch: Batch) -> set[str]:
    return {
        f"{name}.{column.name}" for name, frame in batch.items() if name in TABLES for column in frame if column.count()
    }


def _spans(table: Table, frame: pl.DataFrame, before: pl.DataFrame | None) -> pl.DataFrame:
    """For each series and column, the first few times at which it has a value."""
    columns, times = table.names("counter", "value"), pl.col("ts_ns")
    spans = frame.group_by(table.series_keys).agg(
        times.filter(pl.col(name).is_not_null()).unique().sort().head(_TIMES_KEPT).alias(name) for name in columns
    )
    if before is None:
        return spans
    together = pl.concat([before, spans]).group_by(table.series_keys)
    return together.agg(pl.col(name).explode().drop_nulls().sort().head(_TIMES_KEPT) for name in columns)


def _by_signal(table: Table, spans: pl.DataFrame) -> Iterable[pl.DataFrame]:
    for name in table.names("counter", "value"):
        interval = pl.col(name).list.diff().list.median().cast(pl.Int64)
        sampled = spans.filter(pl.col(name).list.len() > 0)
        port = pl.col("port") if "port" in table.schema else pl.lit(None, pl.String).alias("port")
        yield sampled.select("device", port, signal=pl.lit(f"{table.name}.{name}"), interval_ns=interval)
