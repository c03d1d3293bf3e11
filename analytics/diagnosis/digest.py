"""Cuts telemetry down to what the correlator needs: abnormal ports exactly, and the others in a few bytes each.

A calm port cannot be left out. Its load tells a hash collision from an overload, and its silence is a finding.
"""

from dataclasses import replace

import polars as pl

from analytics.diagnosis.fabric import SIGNALS
from analytics.diagnosis.rules import Rule
from fabricmodel.derived_tables import RATES_OF, STORED
from fabricmodel.schema import FLOAT, Batch, Table
from fabricmodel.tables import COLLECTIVES, PROBES, TABLES
from ingest.wire.digest import SHARE, Digest

# The significant bits that a calm port keeps: loads to 0.4%, and queues to 3%.
_BITS = {"gbps": 8, "rx_gbps": 8, "tx_gbps": 8, "depth_bytes": 5, "peak_bytes": 5}
# A port is calm while every signal is at most this, which for any not listed is 0.
_CALM_UP_TO = {"depth_bytes": 100_000, "peak_bytes": 100_000}
_SAY_NOTHING = ("gbps", "rx_gbps", "tx_gbps", "up", "speed_gbps")


class Digester:
    """Every way of running uses it, so that the detectors see the same values in each."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self._whole = {name for name, table in TABLES.items() if table.time and any(r.reads(name) for r in rules)}
        self.tables: dict[str, Table] = {name: _signals_of(name) for name in SIGNALS}
        """The columns of each table in a digest. A table that a user's rule reads goes whole."""
        self.tables |= {name: STORED[name] for name in (COLLECTIVES.name, PROBES.name, *self._whole)}

    def digest(self, batch: Batch) -> Digest:
        """`batch` has rows with their rates."""
        rows = {}
        for name in batch.keys() & self.tables.keys():
            frame, schema = batch[name], self.tables[name].schema
            frame = frame.select(*(pl.col(column).cast(schema[column]) for column in schema), pl.col(f"^{SHARE}$"))
            rows[name] = _rounded(frame, name) if name in SIGNALS and name not in self._whole else frame
        return Digest(rows, frozenset(signal for name, frame in batch.items() for signal in signals_in(name, frame)))


def signals_in(table: str, frame: pl.DataFrame) -> set[str]:
    """A counter is no signal until it has been sampled twice."""
    once = table in RATES_OF and frame["interval_ns"].null_count() == frame.height
    unusable = [*TABLES[table].names("counter"), "ts_ns"] if once else []
    return {f"{table}.{one.name}" for one in frame if one.null_count() < frame.height and one.name not in unusable}


def _signals_of(name: str) -> Table:
    stored = STORED[name]
    kept = (column for column in stored.columns if column.name in (*stored.keys, "interval_ns"))
    signals = (replace(column, dtype=FLOAT) for column in stored.columns if column.name in SIGNALS[name])
    return replace(stored, columns=(*kept, *signals))


def _rounded(frame: pl.DataFrame, table: str) -> pl.DataFrame:
    limits = {name: _CALM_UP_TO.get(name, 0) for name in SIGNALS[table] if name not in _SAY_NOTHING}
    highest = frame.select(pl.col(limits).max()).row(0, named=True)
    beyond = [pl.col(name) > limit for name, limit in limits.items() if (highest[name] or 0) > limit]

    def rounded(name: str) -> pl.Expr:
        # Veltkamp's splitting: it leaves zeros in the low bits, and zeros compress to nothing.
        scaled = pl.col(name) * (2.0 ** (53 - _BITS[name]) + 1)
        short = scaled - (scaled - pl.col(name))
        return pl.when(pl.any_horizontal(beyond)).then(name).otherwise(short) if beyond else short

    return frame.with_columns(rounded(name).alias(name) for name in _BITS.keys() & SIGNALS[table])
