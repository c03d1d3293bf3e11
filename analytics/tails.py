"""Latency tails of collectives: the one definition behind the report, the `tails` table and the pages."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import polars as pl
import pyarrow as pa

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import Change, Reader, field
from fabricscope.ingest.store.maintenance.table_files import EXPIRED
from fabricscope.model.derived_tables import TAILS
from fabricscope.model.tables import ALL_TO_ALL, COLLECTIVES, NO_TRANSFERS, SYNCHRONISING_OPS
from fabricscope.model.text import sql_literal

if TYPE_CHECKING:
    import pyarrow.dataset as ds

HEALTHY_BELOW = 2.0
WARNING_ABOVE = 5.0
# With fewer durations than this, P99 is little more than the maximum.
MIN_DURATIONS = 20
QUANTILES = [0.5, 0.99]
_READ = ("job", "attempt", "communicator", "op", "bytes", "seq", "start_ns", "duration_ns", "n_ranks")


def status_of(ratio: float | None, n: int = MIN_DURATIONS) -> str:
    """The band of a P99/P50 ratio."""
    if ratio is None or n < MIN_DURATIONS:
        return "unknown"
    return "healthy" if ratio < HEALTHY_BELOW else "warning" if ratio > WARNING_ABOVE else "degraded"


def instances_sql(where: str, durations: str) -> str:
    """One row an instance, with an aggregate of its durations.

    It has a transfer time only when every rank known to take part has left. An all-to-all whose ranks send different
    amounts, as for a mixture of experts, is one instance and has no size.
    """
    return f"""
        SELECT job, communicator, op, CASE WHEN min(bytes) = max(bytes) THEN min(bytes) END AS bytes,
               min(start_ns) AS first_ns, max(start_ns + duration_ns) AS last_ns,
               {durations} AS durations,
               CASE WHEN op IN {SYNCHRONISING_OPS} AND count(duration_ns) >= coalesce(max(n_ranks), count(*))
                    THEN min(duration_ns) END AS transfer_ns
        FROM collectives WHERE op NOT IN {NO_TRANSFERS} AND ({where})
        GROUP BY job, attempt, communicator, op, seq, CASE WHEN op <> '{ALL_TO_ALL}' THEN collectives.bytes END
        HAVING count(duration_ns) > 0"""


JUDGED_SQL = f"""
    SELECT start_ns, end_ns, job, communicator, op, bytes, n, q[1] AS p50_ns, q[2] AS p99_ns,
           max_ns, p99_ns / nullif(p50_ns, 0) AS ratio,
           CASE WHEN ratio IS NULL OR n < {MIN_DURATIONS} THEN 'unknown' WHEN ratio < {HEALTHY_BELOW} THEN 'healthy'
                WHEN ratio > {WARNING_ABOVE} THEN 'warning' ELSE 'degraded' END AS status,
           transfer[1] AS transfer_p50_ns, transfer[2] AS transfer_p99_ns
    FROM measured ORDER BY job, communicator, op, bytes, start_ns"""


def tails_sql(where: str = "true", window_ns: int | None = None) -> str:
    """A query over `collectives` with the columns of `tails`. Without a window, a row covers all that `where` keeps.

    Quantiles always come from the durations themselves, since percentiles cannot be averaged. An instance belongs to
    the window in which its first rank entered.
    """
    window = f"first_ns // {int(window_ns)} * {int(window_ns)}" if window_ns else "NULL::BIGINT"
    start = "window_ns" if window_ns else "min(first_ns)"
    end = f"window_ns + {int(window_ns)}" if window_ns else "max(last_ns)"
    return f"""
        WITH instances AS ({instances_sql(where, "list(duration_ns) FILTER (duration_ns IS NOT NULL)")}
        ), pooled AS (
            SELECT {start} AS start_ns, {end} AS end_ns, job, communicator, op, bytes,
                   flatten(list(durations)) AS durations, quantile_cont(transfer_ns, {QUANTILES}) AS transfer
            FROM (SELECT *, {window} AS window_ns FROM instances)
            GROUP BY window_ns, job, communicator, op, bytes
        ), measured AS (
            SELECT *, len(durations) AS n, list_max(durations) AS max_ns,
                   list_aggregate(durations, 'quantile_cont', {QUANTILES}) AS q
            FROM pooled
        ) {JUDGED_SQL}"""


class _FileByFile:
    """An Arrow stream that is decoded by the thread that reads it, at its priority. A scan would use Arrow's pool."""

    def __init__(self, dataset: ds.Dataset) -> None:
        self._dataset = dataset

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        schema = pa.schema(self._dataset.schema.field(name) for name in _READ)
        files = (file.to_table(schema, use_threads=False) for file in self._dataset.get_fragments())
        batches = (batch for rows in files for batch in rows.to_batches())
        return pa.RecordBatchReader.from_batches(schema, batches).__arrow_c_stream__(requested_schema)


def tails_of(
    collectives: ds.Dataset | pl.DataFrame | _FileByFile,
    where: str = "true",
    window_ns: int | None = None,
    threads: int | None = None,
) -> pl.DataFrame:
    import duckdb  # only now, so that a fabric without job timings starts sooner

    with duckdb.connect(config={"threads": threads} if threads else {}) as connection:
        connection.register(COLLECTIVES.name, collectives)
        return TAILS.complete(connection.sql(tails_sql(where, window_ns)).pl())


def refresh_tails(
    store: Store, first_ns: int | None, last_ns: int | None, window_ns: int, jobs: Collection[str] | None = None
) -> pl.DataFrame:
    """Works out anew the stored windows that rows with these start times touch; without times, the untimed rows.

    Workers that each name their own `jobs` do not repeat each other's work.
    """
    collectives, tails = store.tables[COLLECTIVES.name], TAILS.empty()
    ours = "true" if jobs is None else f"job IN ({', '.join(map(sql_literal, sorted(jobs))) or 'NULL'})"
    if first_ns is None or last_ns is None:
        start = low = high = None
        where = "start_ns IS NULL"
        kept, windows = pl.lit(True), field("start_ns").is_null()
    else:
        # An instance can begin in the window before a row's own, and those at both edges must be read whole.
        start, end = (first_ns // window_ns - 1) * window_ns, (last_ns // window_ns + 1) * window_ns
        low, high = start - window_ns, end + window_ns
        where = f"start_ns >= {low} AND start_ns < {high}"
        kept = pl.col("start_ns").is_between(start, end, closed="left")
        windows = (field("start_ns") >= start) & (field("start_ns") < end)
    replaced: pl.DataFrame | None = None

    def plan(read: Reader) -> Change | None:
        nonlocal tails, replaced
        stored = read(windows).filter(jobs is None or pl.col("job").is_in(list(jobs))).sort(TAILS.keys)
        # After a lost race the durations are read again only if the winner wrote these rows, perhaps from newer ones.
        if replaced is None or not replaced.equals(stored):
            replaced = stored
            # On one thread, as this runs beside the alerts' path.
            durations = _FileByFile(collectives.dataset(low, high))
            tails = tails_of(durations, f"{where} AND {ours}", window_ns, threads=1).filter(kept)
            if start is not None and start < (expired_ns := collectives.committed(EXPIRED) or start):
                # Most of those durations are gone, so a few late ones must not replace what all of them gave.
                both = pl.concat([stored.filter(pl.col("start_ns") < expired_ns), tails])
                tails = both.sort("n").unique(TAILS.keys, keep="last").sort("start_ns")
        return None if tails.is_empty() else Change(tails, supersedes=stored.select(TAILS.keys))

    store.tables[TAILS.name].commit(plan)
    return tails
