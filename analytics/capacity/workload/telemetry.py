"""What a store says about a stretch of time: the rate of each port, and when each job was communicating."""

from collections.abc import Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import duckdb
import polars as pl
import pyarrow.dataset as ds

from fabricscope.analytics.capacity.outlook import LinkNews
from fabricscope.analytics.capacity.workload.counters import Window, of_ports, of_queues
from fabricscope.analytics.capacity.workload.link_states import LinkStates, link_states
from fabricscope.analytics.capacity.workload.placed import running_at
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.tables import COLLECTIVES, NO_TRANSFERS, PLACEMENT, PORTS, QUEUES, SYNCHRONISING_OPS
from fabricscope.model.topology import Floats, Ints, Mask, Topology
from fabricscope.model.units import format_time

_FEWEST_INSTANCES = 3

# A rank transfers during the last stretch of an instance, as long as the instance's shortest duration: before that it
# waits. An instance that a fault stalled counts for little more than a usual one, or the fault would pass for lower
# demand. Collectives that overlap on one rank count once. `pace` is the longest from one to the next.
_SHARE_SQL = f"""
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
    stretches AS (
        SELECT *, max(stop) OVER earlier AS covered, min(stop) OVER (PARTITION BY job, rank) AS first_stop
        FROM transfers WINDOW earlier AS (PARTITION BY job, rank ORDER BY start, stop
                                          ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)),
    ranks AS (
        SELECT job, sum(greatest(stop - greatest(start, covered, first_stop), 0))
                    / nullif(max(stop) - min(stop), 0) AS share, bool_or(op = 'all_to_all') AS exchanging,
               min(start) AS first, max(stop) AS last, max(stop - covered) AS pace
        FROM stretches GROUP BY job, rank HAVING count(*) >= {_FEWEST_INSTANCES})
    SELECT job, least(median(share), 1) AS share, bool_or(exchanging) AS exchanging,
           min(first) AS first, max(last) AS last, max(pace) AS pace
    FROM ranks WHERE share > 0 GROUP BY job"""


@dataclass(frozen=True, eq=False)
class Measured:
    """Arrays are by port, with NaN where nothing is known, unless they say otherwise."""

    mean_gbps: Floats
    """Sent, over the whole time."""
    busy_gbps: Floats
    """Sent, weighted by bytes. With samples shorter than a phase, this is the rate during it."""
    paused: Floats
    states: LinkStates
    always_down: Mask
    """By link: it was down, and carried nothing."""
    jobs: list[str]
    host_job: Ints
    """By device: its index in `jobs`, or -1."""
    host_rank: Ints
    ranks: pl.DataFrame
    """The `job`, `rank`, `host` and `port` of each rank that runs at the end."""
    in_placement: Mask
    """By device: whether `placement` says which of its ports its ranks use. Timings name only the host."""
    shares: dict[str, float]
    """The part of its time that each job spends in transfers."""
    spans: dict[str, float]
    """The part of the window between each job's first transfer and its last, if it began, ended or hung in it."""
    exchanging: set[str]
    """The jobs that run all-to-all."""


def time_window(store: Store, start_ns: int | None, end_ns: int | None, length_ns: int) -> tuple[int, int]:
    """The range asked for, by default the last `length_ns` of the counters."""
    ranges = [found for table in (PORTS, QUEUES) if (found := store.time_range(table.name))]
    if not ranges:
        raise InputError(f"{store.location}: no port or queue counters to take demand from; give --demand or --load")
    first, last = min(start for start, _ in ranges), max(end for _, end in ranges)
    end = last if end_ns is None else min(end_ns, last)
    start = max(first, end - length_ns if start_ns is None else start_ns)
    if start > end:
        raise InputError(
            f"{store.location}: no counters in that time; it has {format_time(first)} to {format_time(last)}"
        )
    return start, end


def measure(store: Store, topology: Topology, window: Window, news: Sequence[LinkNews] = ()) -> Measured:
    if not topology.n_ports:
        raise InputError(f"{store.location}: the store has no links; load them with --topology")
    states = link_states(store, topology, window, news)
    queued, paused = of_queues(store, topology, window)
    sent = of_ports(store, topology, window).otherwise(queued)
    carried = (sent.mean[::2] > 0) | (sent.mean[1::2] > 0)
    shares = query_window(store, COLLECTIVES.name, "start_ns", *window, _SHARE_SQL)
    return Measured(
        sent.mean,
        sent.busy,
        paused,
        states,
        states.was_down & ~carried,
        *_placement(store, topology, *window),
        dict(shares.select("job", "share").iter_rows()),
        dict(shares.select("job", _span(*window)).iter_rows()),
        set(shares.filter("exchanging")["job"]),
    )


def _span(start_ns: int, end_ns: int) -> pl.Expr:
    """A window seldom begins or ends on a transfer, so only a gap that is long for the job counts."""
    gaps = (
        pl.when(gap > 2 * pl.col("pace")).then(gap) for gap in (pl.col("first") - start_ns, end_ns - pl.col("last"))
    )
    return 1 - pl.sum_horizontal(gaps) / max(end_ns - start_ns, 1)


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


def _placement(
    store: Store, topology: Topology, start_ns: int, end_ns: int
) -> tuple[list[str], Ints, Ints, pl.DataFrame, Mask]:
    """A host that served several jobs counts for the last. Ranks may name a server, which stands for all its NICs."""
    during = (pl.col("start_ns") <= end_ns).fill_null(True) & (pl.col("end_ns") > start_ns).fill_null(True)
    placement = store.read(PLACEMENT.name).drop_nulls("host")
    listed = placement.filter(during).sort("start_ns", "job", "rank")
    # The timings place the jobs that `placement` leaves out.
    query = """SELECT job, rank, arg_max(host, start_ns) AS host, NULL::VARCHAR AS port
               FROM samples ANTI JOIN placed USING (job)
               WHERE host IS NOT NULL GROUP BY job, rank ORDER BY max(start_ns), job, rank"""
    timed = query_window(store, COLLECTIVES.name, "start_ns", start_ns, end_ns, query, placed=listed["job",].unique())
    running = running_at(placement, end_ns).select(timed.columns)
    ranks = pl.concat([timed, running])
    placed = pl.concat([timed, listed.select(timed.columns)]).unique("host", keep="last")
    named = pl.when(pl.col("device").is_in(placed["host"].implode())).then("device").otherwise("node")
    hosts = topology.devices.select(host=pl.when(pl.col("role") == "host").then(named))
    hosts = hosts.join(placed, on="host", how="left", maintain_order="left")
    index = (hosts["job"].rank("dense").cast(pl.Int64) - 1).fill_null(-1)
    jobs = hosts["job"].drop_nulls().unique().sort().to_list()
    known = running.join(timed, on="host", how="anti")["host"].implode()
    in_placement = topology.devices.select(pl.any_horizontal(pl.col("device", "node").is_in(known)).fill_null(False))
    return (
        jobs,
        index.to_numpy(),
        hosts["rank"].fill_null(-1).to_numpy(),
        ranks,
        in_placement.to_series().to_numpy(),
    )
