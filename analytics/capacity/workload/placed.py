"""Which links the ranks of running jobs cannot do without."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from fabricscope.model.islands import islands
from fabricscope.model.topology import Ints, Mask, Topology


@dataclass(frozen=True, eq=False)
class Placed:
    """A need is the links of which a rank must keep one: the port that it is placed on, or else all of its host's."""

    topology: Topology
    jobs: list[str]
    job: Ints
    rank: Ints
    """Of each need: its index in `jobs`, and the lowest rank that has it."""
    pinned: Mask
    """Of each need: whether it is one port."""
    need: Ints
    port: Ints
    """Pairs of a need and one of its ports, at the host's end, in order of need."""
    unmatched: tuple[str, ...]
    """Ports that ranks are placed on and the topology lacks. Any link of such a host may be the one."""

    @classmethod
    def of(cls, topology: Topology, ranks: pl.DataFrame) -> "Placed":
        """From rows of `job`, `rank`, `host` and `port`. A host may be a server, which stands for all its NICs."""
        ranks = ranks.drop_nulls(["job", "host"]).group_by("job", "host", "port").agg(pl.min("rank"))
        used = pl.any_horizontal(pl.col("device", "node").is_in(ranks["host"].implode()))
        devices = topology.devices["device", "node"].with_row_index("id").filter(used & pl.Series(topology.is_host))
        servers = devices.filter(pl.col("node") != pl.col("device")).select("id", host="node")
        hosts = pl.concat([devices.select("id", host="device"), servers]).cast({"id": pl.Int64})
        ranks, (starts, ports) = ranks.join(hosts, on="host"), topology.adjacency
        first, end = starts[ranks["id"].to_numpy()], starts[ranks["id"].to_numpy() + 1]
        pairs = ranks.with_columns(at=pl.int_ranges(pl.Series(first), pl.Series(end))).explode("at").drop_nulls("at")
        ids = ports[pairs["at"].to_numpy()]
        pairs = pairs.with_columns(port_id=ids, name=topology.port_names.gather(topology.port_code[ids]))
        named, own = pl.col("port").is_not_null(), pl.col("port").eq_missing(pl.col("name"))
        pairs = pairs.with_columns(unmatched=named & ~own.any().over("job", "host", "port"))
        pairs = pairs.filter(own | ~named | pl.col("unmatched")).with_columns(pin=pl.when(named).then("port_id"))
        pairs = pairs.sort("job", "id", "pin", "rank", "port_id")
        pairs = pairs.with_columns(need=pl.struct("job", "id", "pin").rle_id().cast(pl.Int64))
        needs = pairs.unique("need", keep="first", maintain_order=True)
        unmatched = pairs.filter("unmatched").select(pl.format("{}:{}", "host", "port").unique().sort()).to_series()
        return cls(
            topology,
            needs["job"].unique(maintain_order=True).to_list(),
            needs["job"].rle_id().cast(pl.Int64).to_numpy(),
            needs["rank"].to_numpy(),
            needs["pin"].is_not_null().to_numpy(),
            pairs["need"].to_numpy(),
            pairs["port_id"].to_numpy(),
            tuple(unmatched),
        )

    def stopped(self, up_before: Mask, up_after: Mask) -> list[str]:
        """The jobs that lose a rank when the live links go from the one to the other."""
        before, after = (np.bincount(self.need, up[self.port >> 1], len(self.job)) > 0 for up in (up_before, up_after))
        stopped = set(self.job[before & ~after].tolist())
        # A rank that is pinned to a port cannot go round a break in its rail by another of its host's ports.
        if len(pins := np.flatnonzero((self.pinned & after)[self.need])):
            topology, job = self.topology, self.job[self.need[pins]]
            was, now = (
                islands(topology.port_device, topology.is_host, np.repeat(~up, 2))[
                    topology.peer_device[self.port[pins]]
                ]
                for up in (up_before, up_after)
            )
            parts = pl.DataFrame({"job": job, "was": was, "now": now}).group_by("job", "was").agg(pl.n_unique("now"))
            stopped.update(parts.filter(pl.col("now") > 1)["job"])
        return [self.jobs[job] for job in sorted(stopped)]

    def stopped_by_each(self, up: Mask, part_of: Ints, n_parts: int) -> Ints:
        """How many jobs lose a rank with each part, given the part that each port depends on, or -1."""
        live = up[self.port >> 1]
        pairs = pl.DataFrame({"need": self.need[live], "part": part_of[self.port[live]]})
        sole = pairs.group_by("need").agg(pl.min("part"), last=pl.max("part"))
        sole = sole.filter(pl.col("part") == pl.col("last"), pl.col("part") >= 0)
        hit = np.unique(sole["part"].to_numpy() * len(self.jobs) + self.job[sole["need"].to_numpy()])
        return np.bincount(hit // max(1, len(self.jobs)), minlength=n_parts)

    def ranks_lost(self, drained: Ints, down: Mask) -> list[tuple[str, int]]:
        """Each job and rank whose last live port is among those drained."""
        taken, live = np.isin(self.port, drained), ~(down[self.port] | down[self.port ^ 1])
        lost = np.setdiff1d(self.need[taken], self.need[live & ~taken])
        return sorted({(self.jobs[self.job[need]], int(self.rank[need])) for need in lost})

    @cached_property
    def hosts(self) -> Mask:
        """By device: whether a rank is placed on it."""
        return np.bincount(self.topology.port_device[self.port], minlength=self.topology.n_devices) > 0


def running_at(placement: pl.DataFrame, time_ns: int) -> pl.DataFrame:
    """The latest row of each rank that has been placed by then, unless it has left."""
    begun = placement.filter(pl.col("start_ns").fill_null(0) <= time_ns).sort("start_ns", maintain_order=True)
    return begun.unique(["job", "rank"], keep="last").filter((pl.col("end_ns") > time_ns).fill_null(True))
