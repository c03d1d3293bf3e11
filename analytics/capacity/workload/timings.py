"""When each job was in transfers, from its collectives."""

from tempfile import TemporaryDirectory

import duckdb
import polars as pl
import pyarrow.dataset as ds

from fabricscope.ingest.store import Store
from fabricscope.model.tables import COLLECTIVES, NO_TRANSFERS, SYNCHRONISING_OPS
from fabricscope.model.topology import Ints

_FEWEST_INSTANCES = 3

# A rank transfers during the last stretch of an instance, as long as the instance's shortest duration: before that it
# waits. An instance that a fault stalled counts for little more than a usual one, or the fault would pass for lower
# demand. Collectives that overlap on one rank count once. The rank with the median share stands for its job.
_TRANSFERS_SQL = f"""
    WITH instances AS (
        SELECT job, communicator, op, bytes, rank, start_ns + duration_ns AS stop,
               CASE WHEN op IN {SYNCHRONISING_OPS}
                    THEN min(duration_ns) OVER (PARTITION BY job, attempt, communicator, op, seq)
                    ELSE duration_ns END AS took
        FROM samples WHERE op NOT IN {NO_TRANSFERS} AND duration_ns > 0),
    transfers AS (
        SELECT job, rank, op, stop,
               stop - least(took, 1.5 * median(took) OVER (PARTITION BY job, communicator, op, bytes))::BIGINT AS start
        FROM instances),
    stretches AS MATERIALIZED (
        SELECT job, rank, op, stop, greatest(start, max(stop) OVER earlier) AS start,
               min(stop) OVER (PARTITION BY job, rank) AS first_stop
        FROM transfers WINDOW earlier AS (PARTITION BY job, rank ORDER BY start, stop
                                          ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)),
    ranks AS (
        SELECT job, rank, sum(greatest(stop - greatest(start, first_stop), 0))
                          / nullif(max(stop) - min(stop), 0) AS share, bool_or(op = 'all_to_all') AS exchanging
        FROM stretches GROUP BY job, rank HAVING count(*) >= {_FEWEST_INSTANCES}),
    jobs AS (
        SELECT job, list(rank ORDER BY share, rank)[count(*) // 2 + 1] AS rank,
               least(median(share), 1) AS share, bool_or(exchanging) AS exchanging
        FROM ranks WHERE share > 0 GROUP BY job)
    SELECT job, share, exchanging, start, stop FROM jobs JOIN stretches USING (job, rank)
    WHERE stop > start ORDER BY job, start"""


class Timings:
    def __init__(self, store: Store, start_ns: int, end_ns: int) -> None:
        found = query_window(store, COLLECTIVES.name, "start_ns", start_ns, end_ns, _TRANSFERS_SQL)
        self.shares: dict[str, float] = dict(found.select("job", "share").unique().iter_rows())
        """The part of the time from its first transfer to its last that each job spends in them."""
        self.exchanging = set(found.filter("exchanging")["job"].unique())
        """The jobs that run all-to-all."""
        self.start_ns = start_ns
        self._transfers = found.select("job", "start", "stop").partition_by("job", as_dict=True)

    def transfers(self, job: str) -> Ints:
        """A row for each, with its start and its end, in order. None overlaps another."""
        return self._transfers[job,]["start", "stop"].to_numpy()


def query_window(
    store: Store, table: str, time: str, start_ns: int, end_ns: int, query: str, **frames: pl.DataFrame
) -> pl.DataFrame:
    """The result of `query` over `samples`, the rows of a table in that time, and over the `frames`."""
    folder = store.tables[table]
    window = folder.dataset(start_ns, end_ns).filter((ds.field(time) >= start_ns) & (ds.field(time) <= end_ns))
    with (
        folder.explained(),
        TemporaryDirectory() as spill,
        duckdb.connect(config={"threads": 1, "memory_limit": "1GB", "temp_directory": spill}) as connection,
    ):
        for name, rows in {"samples": window, **frames}.items():
            connection.register(name, rows)
        return connection.sql(query).pl()
