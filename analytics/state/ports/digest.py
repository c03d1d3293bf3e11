"""Cuts telemetry down to what the correlator needs: abnormal ports in full, and the others in a few bytes each.

A calm port cannot be left out. Its load tells a hash collision from an overload, and its silence is a finding.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from fabricscope.analytics.detectors.rules import Rule
from fabricscope.analytics.state.arrays import Reals
from fabricscope.analytics.state.ports.fabric import SIGNALS
from fabricscope.ingest.wire.digest import SHARD, Digest
from fabricscope.model.derived_tables import RATES_OF, STORED
from fabricscope.model.keys import NAME
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import TABLES

# The significant bits that a calm port keeps: loads to 0.4%, and queues to 3%.
_BITS = {"gbps": 8, "rx_gbps": 8, "tx_gbps": 8, "depth_bytes": 5, "peak_bytes": 5}
_SINGLE_BITS = 24
# A port is calm while every signal is at most this, which for any not listed is 0.
_CALM_UP_TO = {"depth_bytes": 100_000, "peak_bytes": 100_000}
_SAY_NOTHING = ("gbps", "rx_gbps", "tx_gbps", "up", "speed_gbps")
_PASSED_ON = [name for name, table in TABLES.items() if table.time and "port" not in table.names("key")]


class Digester:
    """Every way of running uses it, so that the detectors see the same values in each."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self._whole = {name for name, table in TABLES.items() if table.time and any(r.reads(name) for r in rules)}
        self.tables: dict[str, Table] = {name: _signals_of(name) for name in SIGNALS}
        """The columns of each table in a digest. A table that a user's rule reads goes whole."""
        self.tables |= {name: STORED[name] for name in (*_PASSED_ON, *self._whole)}

    def digest(self, batch: Batch) -> Digest:
        """`batch` has rows with their rates."""
        rows = {}
        for name in batch.keys() & self.tables.keys():
            frame = batch[name]
            cut = _signals(frame, name) if name in SIGNALS and name not in self._whole else {}
            kept = [
                (cut[one] if one in cut else frame[one]).cast(dtype) for one, dtype in self.tables[name].schema.items()
            ]
            rows[name] = pl.DataFrame([*kept, frame[SHARD]] if SHARD in frame.columns else kept)
        return Digest(rows, frozenset(signal for name, frame in batch.items() for signal in signals_in(name, frame)))


def signals_in(table: str, frame: pl.DataFrame) -> set[str]:
    """A counter is no signal until it has been sampled twice."""
    once = table in RATES_OF and frame["interval_ns"].null_count() == frame.height
    unusable = [*TABLES[table].names("counter"), "ts_ns"] if once else []
    return {f"{table}.{one.name}" for one in frame if one.null_count() < frame.height and one.name not in unusable}


def _signals_of(name: str) -> Table:
    stored = STORED[name]
    kept = (column for column in stored.columns if column.name in (*stored.keys, "interval_ns"))
    kept = (replace(column, dtype=NAME) if column.dtype == pl.String else column for column in kept)
    signals = (replace(column, dtype=pl.Float32()) for column in stored.columns if column.name in SIGNALS[name])
    return replace(stored, columns=(*kept, *signals))


def _signals(frame: pl.DataFrame, table: str) -> dict[str, pl.Series]:
    """In single precision, as the correlator keeps them. Unknown is NaN, or null in a column that has no value."""
    known = [name for name in SIGNALS[table] if frame[name].null_count() < frame.height]
    values = {name: _singles(frame[name]) for name in known}
    abnormal = np.zeros(frame.height, np.bool_)
    for name in values.keys() - _SAY_NOTHING:
        abnormal |= values[name] > _CALM_UP_TO.get(name, 0)
    exact = np.flatnonzero(abnormal)
    for name in values.keys() & _BITS.keys():
        # Zeros in the low bits compress to nothing.
        step = np.uint32(1 << (_SINGLE_BITS - _BITS[name]))
        short = ((values[name].view(np.uint32) + step // 2) & ~(step - 1)).view(np.float32)
        short[exact] = values[name][exact]
        values[name] = short
    unknown = {name: frame[name].cast(pl.Float32) for name in SIGNALS[table] if name not in values}
    return unknown | {name: pl.Series(name, one) for name, one in values.items()}


def _singles(column: pl.Series) -> Reals:
    return (column.cast(pl.Float32) if column.has_nulls() else column).to_numpy().astype(np.float32, copy=False)
