"""Which jobs ran in a stretch of time, and on which hosts: from `placement`, or else from their timings."""

from typing import NamedTuple

import polars as pl
import pyarrow.dataset as ds

from fabricscope.analytics.capacity.workload.counters import Window
from fabricscope.analytics.capacity.workload.placed import running_at
from fabricscope.analytics.capacity.workload.timings import query_window
from fabricscope.ingest.store import Store
from fabricscope.model.tables import COLLECTIVES, PLACEMENT
from fabricscope.model.topology import Ints, Mask, Topology
from fabricscope.model.units import MINUTE

# A rank that entered a collective and has not left it is hung or was killed. By this time a watchdog has killed it.
_HUNG_FOR_NS = 30 * MINUTE
_RANKS_SQL = """SELECT job, rank, arg_max(host, start_ns) AS host, NULL::VARCHAR AS port
                FROM (SELECT job, rank, host, start_ns FROM samples UNION ALL FROM inside) ANTI JOIN placed USING (job)
                WHERE host IS NOT NULL GROUP BY job, rank ORDER BY max(start_ns), job, rank"""
_SPANS_SQL = """SELECT job, min(start_ns) AS start_ns, max(start_ns) AS last_ns
                FROM samples ANTI JOIN placed USING (job) GROUP BY job"""


class Running(NamedTuple):
    jobs: list[str]
    host_job: Ints
    """By device: its index in `jobs`, or -1."""
    host_rank: Ints
    ranks: pl.DataFrame
    """The `job`, `rank`, `host` and `port` of each rank that runs at the end."""
    in_placement: Mask
    """By device: whether `placement` says which of its ports its ranks use. Timings name only the host."""


def running_in(store: Store, topology: Topology, window: Window) -> Running:
    """A host that served several jobs counts for the last. Ranks may name a server, which stands for all its NICs."""
    start_ns, end_ns = window
    during = (pl.col("start_ns") <= end_ns).fill_null(True) & (pl.col("end_ns") > start_ns).fill_null(True)
    placement = store.read(PLACEMENT.name).drop_nulls("host")
    listed = placement.filter(during).sort("start_ns", "job", "rank")
    known_jobs = placement.filter((pl.col("start_ns") <= end_ns).fill_null(True))["job",].unique()
    inside = _inside_collectives(store, window).join(known_jobs, "job", "anti")
    frames = {"placed": listed["job",].unique(), "inside": inside}
    timed = query_window(store, COLLECTIVES.name, "start_ns", start_ns, end_ns, _RANKS_SQL, **frames)
    running = running_at(placement, end_ns).select(timed.columns)
    placed = pl.concat([timed, listed.select(timed.columns)]).unique("host", keep="last")
    named = pl.when(pl.col("device").is_in(placed["host"].implode())).then("device").otherwise("node")
    hosts = topology.devices.select(host=pl.when(pl.col("role") == "host").then(named))
    hosts = hosts.join(placed, on="host", how="left", maintain_order="left")
    known = running.join(timed, on="host", how="anti")["host"].implode()
    in_placement = topology.devices.select(pl.any_horizontal(pl.col("device", "node").is_in(known)).fill_null(False))
    return Running(
        hosts["job"].drop_nulls().unique().sort().to_list(),
        (hosts["job"].rank("dense").cast(pl.Int64) - 1).fill_null(-1).to_numpy(),
        hosts["rank"].fill_null(-1).to_numpy(),
        pl.concat([timed, running]),
        in_placement.to_series().to_numpy(),
    )


def newest_job(store: Store, window: Window) -> tuple[int, str] | None:
    """When the newest began, and its name, of the jobs that began in that time and may still use the fabric."""
    (start_ns, end_ns), placement = window, store.read(PLACEMENT.name).drop_nulls("host")
    placed = running_at(placement, end_ns).group_by("job").agg(pl.min("start_ns"), hosts=pl.n_unique("host"))
    timed = query_window(store, COLLECTIVES.name, "start_ns", *window, _SPANS_SQL, placed=placement["job",].unique())
    # Timings do not say that a job has ended.
    timed = timed.filter(pl.col("last_ns") > end_ns - _HUNG_FOR_NS)
    begun = pl.concat(one["start_ns", "job"] for one in (placed.filter(pl.col("hosts") > 1), timed))
    return max(begun.filter(pl.col("start_ns") > start_ns).rows(), default=None)


def _inside_collectives(store: Store, window: Window) -> pl.DataFrame:
    """The ranks that entered one before the window, and had not left it by its end."""
    (start_ns, end_ns), folder = window, store.tables[COLLECTIVES.name]
    may_last = (pl.col("null_count.duration_ns") > 0) | (pl.col("max.start_ns") + pl.col("max.duration_ns") > end_ns)
    files = folder.listing().between(end_ns - _HUNG_FOR_NS, start_ns).filter(may_last)
    entered, took = ds.field("start_ns"), ds.field("duration_ns")
    wanted = (
        (entered > end_ns - _HUNG_FOR_NS)
        & (entered < start_ns)
        & (took.is_null() | (took > ds.scalar(end_ns) - entered))
    )
    with folder.explained():
        return pl.DataFrame(folder.dataset_of(files).to_table(["job", "rank", "host", "start_ns"], wanted))
