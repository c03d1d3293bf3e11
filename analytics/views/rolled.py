"""Which roll-ups stand in for a table's samples in a window, and how their rows are made to read as samples."""

import polars as pl

from fabricscope.analytics.sql.catalog import type_name
from fabricscope.analytics.sql.window import Window
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.table_files import EXPIRED
from fabricscope.model.derived_tables import ROLLUPS, STORED

# A window of this many periods is long.
_FEWEST_PERIODS = 48
_START, _END = pl.col("min.start_ns"), pl.col("min.end_ns")
_WORKED_OUT = {
    "ts_ns": ("last_ns", "last_ns"),
    "interval_ns": ("covered_ns", "nullif(covered_ns, 0)"),
    "reset": ("resets", "resets > 0"),
    "up": ("down_samples", "down_samples = 0"),
}


class Rolled:
    """A period's roll-up is used if its samples have expired, or if the window is long and the roll-up is current."""

    def __init__(self, store: Store, table: str, window: Window, samples: pl.DataFrame) -> None:
        """`samples` are the table's files in the window."""
        self.rollup, self._table = ROLLUPS[table], STORED[table]
        self.files = store.tables[self.rollup.name].listing().between(None, window.end_ns)
        self.samples, self.period_ns, self._covered = samples, 0, list[tuple[int, int]]()
        """The files that are still needed beside it, and the length of its longest period."""
        if self.files.is_empty():
            return
        files = self.files.filter(window.start_ns < _END)
        inside = (window.start_ns <= _START) & (window.end_ns >= _END - 1)
        is_long = window.length_ns >= _FEWEST_PERIODS * (_END - _START)
        is_current = ~_START.is_in(_stale(files, samples).implode())
        expired = (store.tables[table].committed(EXPIRED) or 0) >= _END
        self.files = files.filter(expired | (inside & is_long & is_current))
        for start_ns, end_ns in self.files.select(_START, _END).unique().sort(_START).iter_rows():
            self.period_ns = max(self.period_ns, end_ns - start_ns)
            joins = self._covered and self._covered[-1][1] == start_ns
            self._covered.append((self._covered.pop()[0] if joins else start_ns, end_ns))
        if self._covered and samples.height:
            within = ((pl.col("min.ts_ns") >= start) & (pl.col("max.ts_ns") < end) for start, end in self._covered)
            self.samples = samples.filter(~pl.any_horizontal(within).fill_null(False))

    def source_of(self, column: str) -> tuple[str, str] | None:
        """The roll-up's column behind one of a sample, and the SQL for it: the highest where that is kept."""
        kept = next((name for name in (f"max_{column}", column) if name in self.rollup.table.schema), None)
        found = (kept, f'"{kept}"') if kept else _WORKED_OUT.get(column)
        return found if found and found[0] in self.rollup.table.schema else None

    def beside(self, samples: str, rolled_up: str, window: Window) -> str:
        """One query of the samples that are still needed and the roll-ups, from a query of each."""
        sources = ((self.source_of(one.name), one) for one in self._table.columns)
        columns = ", ".join(f"({found[1] if found else 'NULL'})::{type_name(one)}" for found, one in sources)
        covered = " OR ".join(f"ts_ns BETWEEN {start} AND {end - 1}" for start, end in self._covered)
        return (
            f"FROM ({samples}) WHERE NOT ({covered}) "
            f"UNION ALL SELECT {columns} FROM ({rolled_up}) WHERE {window.on('last_ns')}"
        )


def _stale(rolled: pl.DataFrame, samples: pl.DataFrame) -> pl.Series:
    """The starts of the periods that have had samples written since they were rolled up."""
    periods = rolled.group_by(start=_START, end=_END).agg(rolled=pl.min("modification_time"))
    if samples.is_empty():
        return periods["start"].clear()
    later = (pl.col("modification_time") > pl.col("rolled"), pl.col("max.ts_ns") >= pl.col("start"))
    written = samples.select("modification_time", "min.ts_ns", "max.ts_ns")
    return periods.join_where(written, *later, pl.col("min.ts_ns") < pl.col("end"))["start"].unique()
