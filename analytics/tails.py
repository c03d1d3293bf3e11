"""Latency tails of collectives: the one definition behind the report, the `tails` table and the pages."""

import duckdb
import polars as pl
import pyarrow.dataset as ds

from fabricmodel.derived_tables import TAILS
from fabricmodel.tables import COLLECTIVES, COMPUTE, SYNCHRONISING_OPS
from ingest.store import Store
from ingest.store.delta import Change

HEALTHY_BELOW = 2.0
WARNING_ABOVE = 5.0
# With fewer durations than this, P99 is little more than the maximum.
MIN_DURATIONS = 20


def status_of(ratio: float | None, n: int = MIN_DURATIONS) -> str:
    """The band of a P99/P50 ratio."""
    if ratio is None or n < MIN_DURATIONS:
        return "unknown"
    return "healthy" if ratio < HEALTHY_BELOW else "warning" if ratio > WARNING_ABOVE else "degraded"


def tails_sql(where: str = "true", window_ns: int | None = None) -> str:
    """A query over `collectives` with the columns of `tails`. Without a window, a row covers all that `where` keeps.

    Quantiles always come from the durations themselves, since percentiles cannot be averaged. An instance belongs to
    the window in which its first rank entered. It has a transfer time only when every rank known to take part has left.
    """
    window = f"first_ns // {int(window_ns)} * {int(window_ns)}" if window_ns else "NULL::BIGINT"
    start = "window_ns" if window_ns else "min(first_ns)"
    end = f"window_ns + {int(window_ns)}" if window_ns else "max(last_ns)"
    return f"""
        WITH instances AS (
            SELECT job, communicator, op, bytes, min(start_ns) AS first_ns, max(start_ns + duration_ns) AS last_ns,
                   list(duration_ns) FILTER (duration_ns IS NOT NULL) AS durations,
                   CASE WHEN op IN {SYNCHRONISING_OPS} AND count(duration_ns) >= coalesce(max(n_ranks), count(*))
                        THEN min(duration_ns) END AS transfer_ns
            FROM collectives WHERE op <> '{COMPUTE}' AND ({where})
            GROUP BY job, attempt, communicator, op, bytes, seq
            HAVING count(duration_ns) > 0
        ), pooled AS (
            SELECT {start} AS start_ns, {end} AS end_ns, job, communicator, op, bytes,
                   flatten(list(durations)) AS durations, quantile_cont(transfer_ns, [0.5, 0.99]) AS transfer
            FROM (SELECT *, {window} AS window_ns FROM instances)
            GROUP BY window_ns, job, communicator, op, bytes
        ), measured AS (
            SELECT *, len(durations) AS n, list_aggregate(durations, 'quantile_cont', [0.5, 0.99]) AS q FROM pooled
        )
        SELECT start_ns, end_ns, job, communicator, op, bytes, n, q[1] AS p50_ns, q[2] AS p99_ns,
               list_max(durations) AS max_ns, p99_ns / nullif(p50_ns, 0) AS ratio,
               CASE WHEN ratio IS NULL OR n < {MIN_DURATIONS} THEN 'unknown' WHEN ratio < {HEALTHY_BELOW} THEN 'healthy'
                    WHEN ratio > {WARNING_ABOVE} THEN 'warning' ELSE 'degraded' END AS status,
               transfer[1] AS transfer_p50_ns, transfer[2] AS transfer_p99_ns
        FROM measured ORDER BY job, communicator, op, bytes, start_ns"""


def tails_of(collectives: ds.Dataset, where: str = "true", window_ns: int | None = None) -> pl.DataFrame:
    with duckdb.connect() as connection:
        connection.register(COLLECTIVES.name, collectives)
        return TAILS.complete(connection.sql(tails_sql(where, window_ns)).pl())


def refresh_tails(store: Store, first_ns: int | None, last_ns: int | None, window_ns: int) -> pl.DataFrame:
    """Works out anew the stored windows that rows with these start times touch; without times, the untimed rows."""
    if first_ns is None or last_ns is None:
        where = replaces = "start_ns IS NULL"
        kept = pl.lit(True)
    else:
        # An instance can begin in the window before a row's own, and those at both edges must be read whole.
        start, end = (first_ns // window_ns - 1) * window_ns, (last_ns // window_ns + 1) * window_ns
        where = f"start_ns >= {start - window_ns} AND start_ns < {end + window_ns}"
        replaces = f"start_ns >= {start} AND start_ns < {end}"
        kept = pl.col("start_ns").is_between(start, end, closed="left")
    tails = tails_of(store.dataset(COLLECTIVES.name), where, window_ns).filter(kept)
    if not tails.is_empty():
        store.tables[TAILS.name].commit(lambda _: Change(tails, replaces))
    return tails
