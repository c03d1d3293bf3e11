"""Exact tails of more collectives than fit in memory."""

from __future__ import annotations

import tempfile
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import polars as pl

from fabricscope.analytics.tails import JUDGED_SQL, QUANTILES, instances_sql, tails_of
from fabricscope.model.derived_tables import TAILS
from fabricscope.model.errors import UnavailableError
from fabricscope.model.tables import ALL_TO_ALL, COLLECTIVES, NO_TRANSFERS

if TYPE_CHECKING:
    import duckdb

_VALUES = ("start_ns", "duration_ns", "bytes", "n_ranks")
_GROUP = "job, communicator, op, bytes"
_MEMORY_LIMIT = "400MB"


class TailSpool:
    """Gives what `tails_of` gives for all the rows added, with repeated keys merged column by column.

    Beyond `rows_in_memory` they go to a temporary folder, which closing removes.
    """

    def __init__(self, rows_in_memory: int = 1_000_000) -> None:
        self._rows_in_memory = rows_in_memory
        self._held = [COLLECTIVES.empty().select(*COLLECTIVES.keys, *_VALUES)]
        self._held_rows = self._spilled_rows = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def add(self, collectives: pl.DataFrame) -> None:
        self._held.append(collectives.select(self._held[0].columns).filter(~pl.col("op").is_in(NO_TRANSFERS)))
        self._held_rows += self._held[-1].height
        if self._held_rows > self._rows_in_memory:
            self._spill()

    def result(self) -> pl.DataFrame:
        if self._folder is None:
            rows = pl.concat(self._held)
            return tails_of(COLLECTIVES.merge_duplicates(rows)) if rows.height else TAILS.empty()
        import duckdb

        folder = self._spill()
        settings = {"memory_limit": _MEMORY_LIMIT, "threads": "2", "enable_external_file_cache": "false"}
        try:
            with (
                tempfile.TemporaryDirectory(dir=folder) as work,
                duckdb.connect(f"{work}/db", config={**settings}) as db,
            ):
                db.execute("SET enable_progress_bar = false; SET preserve_insertion_order = false")
                db.read_parquet([str(file) for file in folder.glob("*.parquet")]).create_view("spilled")
                return _out_of_core(db)
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise _no_room(folder, error) from error

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spill(self) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="fabricscope-tails-")
        folder = Path(self._folder.name)
        rows = pl.concat(self._held).with_columns(arrival=pl.int_range(pl.len(), dtype=pl.Int64) + self._spilled_rows)
        try:
            rows.write_parquet(folder / f"{self._spilled_rows}.parquet", compression="lz4")
        except (OSError, pl.exceptions.ComputeError) as error:
            raise _no_room(folder, error) from error
        self._spilled_rows += rows.height
        self._held, self._held_rows = self._held[:1], 0
        return folder


def _no_room(folder: Path, error: Exception) -> UnavailableError:
    cause = str(error).splitlines()[0]
    return UnavailableError(f"{folder}: cannot sort the collectives here; set TMPDIR to a larger disk. {cause}")


def _out_of_core(db: duckdb.DuckDBPyConnection) -> pl.DataFrame:
    """DuckDB spills sorts and plain aggregates, but not quantiles, so those are picked from a sorted stream."""
    keys, last_known = ", ".join(COLLECTIVES.keys), ", ".join(f"arg_max({v}, arrival) AS {v}" for v in _VALUES)
    db.execute(f"CREATE TABLE collectives AS SELECT {keys}, {last_known} FROM spilled GROUP BY {keys}")
    instance = "job, attempt, communicator, op, seq"
    db.execute(
        f"""UPDATE collectives SET bytes = uneven.bytes
            FROM (SELECT ({instance}) AS instance, CASE WHEN min(bytes) = max(bytes) THEN min(bytes) END AS bytes
                  FROM collectives WHERE op = '{ALL_TO_ALL}' GROUP BY {instance}) uneven
            WHERE ({instance}) IS NOT DISTINCT FROM uneven.instance"""
    )
    db.execute(f"CREATE TABLE instances AS {instances_sql('true', 'count(duration_ns)')}")
    db.execute(
        f"""CREATE TABLE pooled AS
            SELECT {_GROUP}, row_number() OVER () AS pool, min(first_ns) AS start_ns, max(last_ns) AS end_ns,
                   sum(durations)::BIGINT AS n, count(transfer_ns) AS transfers
            FROM instances GROUP BY {_GROUP}"""
    )
    pooled = db.sql("FROM pooled ORDER BY pool").pl()
    durations = _quantiles(db, "collectives", "duration_ns", pooled["n"], [*QUANTILES, 1.0])
    transfers = _quantiles(db, "instances", "transfer_ns", pooled["transfers"], QUANTILES)
    measured = pooled.with_columns(
        q=pl.concat_list(durations[:-1]), max_ns=durations[-1], transfer=pl.concat_list(transfers)
    )
    db.register("measured", measured)
    return TAILS.complete(db.sql(JUDGED_SQL).pl())


def _quantiles(
    db: duckdb.DuckDBPyConnection, table: str, column: str, counts: pl.Series, shares: list[float]
) -> list[pl.Series]:
    """For each share, its linear quantile in every pool. `counts` are the pools' sizes."""
    sizes = counts.to_numpy()
    within = np.outer(shares, np.maximum(sizes - 1, 0))
    wanted = np.cumsum(sizes) - sizes + np.stack([np.floor(within), np.ceil(within)]).astype(np.int64)
    found, passed = np.zeros_like(wanted), 0
    same_pool = " AND ".join(f"one.{key} IS NOT DISTINCT FROM pooled.{key}" for key in _GROUP.split(", "))
    db.execute("SET preserve_insertion_order = true")
    ordered = db.sql(
        f"SELECT {column} FROM {table} one JOIN pooled ON {same_pool} WHERE {column} IS NOT NULL ORDER BY pool, 1"
    )
    for batch in ordered.to_arrow_reader(1_000_000):
        here = (wanted >= passed) & (wanted < passed + batch.num_rows)
        found[here] = batch[0].to_numpy()[wanted[here] - passed]
        passed += batch.num_rows
    values = np.vectorize(_between, otypes=[float])(found[0], found[1], within - np.floor(within))
    return [pl.Series(np.where(sizes > 0, one, np.nan), nan_to_null=True) for one in values]


def _between(below: int, above: int, part: float) -> float:
    """With the fused multiply-add of DuckDB's `quantile_cont`, so that even the last bit agrees."""
    return float(Fraction(float(below)) * Fraction(1 - part) + Fraction(above * part))
