"""Which jobs ran in a stretch of time, and on which hosts: from `placement`, or else from their timings."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.workload.counters import Window
from fabricscope.analytics.capacity.workload.hung import inside_collectives
from fabricscope.analytics.capacity.workload.placed import running_at
from fabricscope.analytics.capacity.workload.timings import query_window
from fabricscope.ingest.store import Store
from fabricscope.model.tables import COLLECTIVES, PLACEMENT
from fabricscope.model.topology import Ints, Mask, Topology
from fabricscope.model.units import MINUTE

# Timings do not say that a job has ended. One that is in no collective is taken to have, after this long a silence.
_ENDED_AFTER_NS = 30 * MINUTE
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

    def among(self, job: Ints, names: Container[str]) -> Mask:
        """Whether each of these, an index in `jobs` or -1, is one of the named jobs."""
        return np.array([*(name in names for name in self.jobs), False])[job]


def running_in(store: Store, topology: Topology, window: Window) -> Running:
    """A host that served several jobs counts for the last. Ranks may name a server, which stands for all its NICs."""
    start_ns, end_ns = window
    during = (pl.col("start_ns") <= end_ns).fill_null(True) & (pl.col("end_ns") > start_ns).fill_null(True)
    placement = store.read(PLACEMENT.name).drop_nulls("host")
    listed = placement.filter(during).sort("start_ns", "job", "rank")
    frames = {"placed": listed["job",].unique(), "inside": inside_collectives(store, window, placement)}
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
    timed, recent = timed.filter(pl.col("start_ns") > start_ns), pl.col("last_ns") > end_ns - _ENDED_AFTER_NS
    if timed.filter(~recent).height:
        hung = inside_collectives(store, (end_ns, end_ns), placement)["job"].implode()
        timed = timed.filter(recent | pl.col("job").is_in(hung))
    begun = pl.concat(one["start_ns", "job"] for one in (placed.filter(pl.col("hosts") > 1), timed))
    return max(begun.filter(pl.col("start_ns") > start_ns).rows(), default=None)
