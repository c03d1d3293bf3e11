"""The load on every link of one state of the fabric."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.fabric import FabricState, some_ports
from fabricscope.analytics.capacity.routing.balancing import adapt, expected_worst
from fabricscope.analytics.capacity.routing.folded import Folded
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.analytics.capacity.workload.demand import Demand
from fabricscope.analytics.capacity.workload.traffic import Traffic
from fabricscope.model.topology import Floats, Mask

# Sums of floats differ in their last digits, which must not decide a gate or an order.
DIGITS = 9
TRACE_GBPS = 1e-6
# Less than this does not show in a percentage with one decimal.
RISE = 0.0005

JOB_SCHEMA = pl.Schema(
    {"job": pl.String, "max_utilization": pl.Float64, "unreachable_gbps": pl.Float64, "slowdown": pl.Float64}
)


def slowdown_of(after: Floats, before: Floats | float, communication_share: Floats | float) -> Floats:
    """Step time over what it was, if transfers stretch by as much as their busiest link is overloaded."""
    stretch = np.maximum(after, 1.0) / np.maximum(before, 1.0)
    return np.round(1 + communication_share * np.maximum(stretch - 1, 0.0), DIGITS)


def communication_share(demand: Demand) -> float:
    """Of the job that depends most on the network. Without timings, a step is taken to be all communication."""
    return max((job.communication_share or 1.0 for job in demand.jobs), default=1.0)


@dataclass(frozen=True, eq=False)
class Load:
    """Utilisation is offered load over capacity, for each direction of a link, so it can exceed 1."""

    traffic: Traffic
    slot_gbps: Floats
    lost_pairs: Mask
    max_utilization: float
    """Of the busiest link; under hashing, its expected value."""
    fabric_utilization: float | None
    """The same among links between switches; None if there is none."""
    fabric_only: bool
    earlier: "Load | None"
    """The load before the failures; None if this is it."""

    @classmethod
    def of(
        cls,
        fabric: FabricState,
        demand: Demand,
        routing: Routing,
        fabric_only: bool = False,
        earlier: "Load | None" = None,
    ) -> "Load":
        traffic = Traffic(Folded.of(fabric), demand, routing)
        gbps, lost = adapt(traffic) if routing.split == "adaptive" else traffic.carry()
        if routing.split == "hashed":
            worst, inner = expected_worst(traffic, gbps)
        else:
            utilization = gbps / traffic.usable_gbps
            worst, inner = utilization.max(initial=0.0), utilization[: traffic.folded.n_inner_arcs].max(initial=0.0)
        between = round(float(inner), DIGITS) if (earlier.traffic if earlier else traffic).folded.n_inner_arcs else None
        return cls(traffic, gbps, lost, round(float(worst), DIGITS), between, fabric_only, earlier)

    @property
    def fabric(self) -> FabricState:
        return self.traffic.folded.fabric

    @property
    def utilization(self) -> float:
        """The figure to judge by: between switches if only they count, else over all links."""
        if self.fabric_only and self.fabric_utilization is not None:
            return self.fabric_utilization
        return self.max_utilization

    @property
    def unreachable_gbps(self) -> float:
        return round(float(self.traffic.pair_gbps[self.lost_pairs].sum()), 6)

    @property
    def severed_gbps(self) -> float:
        """The unreachable traffic between hosts that both still have a live link."""
        traffic = self.traffic
        attached = np.diff(traffic.folded.graph.gate_starts) > 0
        severed = self.lost_pairs & attached[traffic.pair_src] & attached[traffic.pair_dst]
        return round(float(traffic.pair_gbps[severed].sum()), 6)

    @property
    def newly_unreachable_gbps(self) -> float:
        lost = self.unreachable_gbps - (self.earlier or self).unreachable_gbps
        return lost if lost > 10 * TRACE_GBPS else 0.0

    @cached_property
    def stopped_jobs(self) -> list[str]:
        """Those that the failures cost a rank or a path."""
        if self.earlier is None:
            return []
        placed, jobs = self.fabric.placed, self.traffic.demand.jobs
        stopped = set(placed.stopped(self.earlier.fabric.up, self.fabric.up) if placed else ())
        if self.newly_unreachable_gbps:
            cut = self._by_job[1] > self.earlier._by_job[1] + 10 * TRACE_GBPS
            stopped.update(jobs[at].name for at in np.flatnonzero(cut))
        return sorted(stopped)

    @property
    def may_stop(self) -> str | None:
        """Why it is unknown whether the failures stop a job, if it is."""
        unplaced = self.fabric.unplaced
        if self.earlier is None or unplaced is None or self.slowdown is None:
            return None
        lost = np.flatnonzero(unplaced & np.repeat(self.earlier.fabric.up & ~self.fabric.up, 2))
        if not len(lost):
            return None
        return f"no placement says whether a rank depends on {some_ports(self.fabric.topology, lost)}"

    @property
    def slowdown(self) -> float | None:
        """Step time over what it was, by the fabric's busiest link; None if a job stops."""
        if self.newly_unreachable_gbps or self.stopped_jobs:
            return None
        before, share = (self.earlier or self).max_utilization, communication_share(self.traffic.demand)
        return float(slowdown_of(np.array(self.max_utilization), before, share))

    @cached_property
    def port_gbps(self) -> Floats:
        """What each port of the topology sends; NaN where it is down."""
        traffic, folded = self.traffic, self.traffic.folded
        bundle = traffic.slot_arc // 2
        if traffic.routing.by_capacity:
            filled = traffic.by_port(self.slot_gbps / folded.graph.gbps[bundle], np.nan)
            return filled * np.repeat(folded.fabric.gbps, 2)
        return traffic.by_port(self.slot_gbps / folded.graph.links[bundle], np.nan)

    @cached_property
    def port_utilization(self) -> Floats:
        return np.round(self.port_gbps / np.repeat(self.traffic.folded.fabric.gbps, 2), DIGITS)

    @cached_property
    def links(self) -> pl.DataFrame:
        """Each direction of each live link: those that are judged first, and the busiest of them first."""
        fabric, topology = self.fabric, self.fabric.topology
        live = np.flatnonzero(~np.isnan(self.port_gbps))
        at_host = topology.is_host[topology.port_device[live]] | topology.is_host[topology.peer_device[live]]
        ports = live[np.lexsort((-self.port_utilization[live], at_host & self.fabric_only))]
        far = fabric.topology.ports[ports ^ 1]
        return fabric.topology.ports[ports].with_columns(
            peer_device=far["device"],
            peer_port=far["port"],
            speed_gbps=fabric.gbps[ports // 2],
            gbps=np.round(self.port_gbps[ports], 6),
            utilization=self.port_utilization[ports],
            before=(self.earlier or self).port_utilization[ports],
        )

    @cached_property
    def links_by_harm(self) -> pl.DataFrame:
        """The same, but led by those that the failures add load to, the busiest first."""
        risen = pl.col("utilization") > pl.col("before") + RISE
        ordered = self.links.filter(risen).sort("utilization", descending=True, maintain_order=True)
        return pl.concat([ordered, self.links.filter(~risen)])

    @cached_property
    def jobs(self) -> pl.DataFrame:
        """For each job of the placement: its busiest link, its lost traffic and its slowdown (empty if it stops)."""
        jobs = self.traffic.demand.jobs
        (worst, lost), (worst_before, _) = self._by_job, (self.earlier or self)._by_job
        slowdown = slowdown_of(worst, worst_before, np.array([job.communication_share or 1.0 for job in jobs]))
        columns = [[job.name for job in jobs], np.round(worst, DIGITS), np.round(lost, 6), slowdown]
        frame = pl.DataFrame(dict(zip(JOB_SCHEMA, columns, strict=True)), JOB_SCHEMA)
        stopped = pl.DataFrame({"job": self.stopped_jobs}, {"job": pl.String})
        frame = pl.concat([frame, stopped.join(frame, on="job", how="anti")], how="diagonal")
        frame = frame.with_columns(slowdown=pl.when(~pl.col("job").is_in(stopped["job"].implode())).then("slowdown"))
        keys = pl.col("slowdown").fill_null(np.inf), "unreachable_gbps", "max_utilization"
        return frame.sort(keys, descending=True, nulls_last=True, maintain_order=True)

    @cached_property
    def _by_job(self) -> tuple[Floats, Floats]:
        traffic, demand, flows = self.traffic, self.traffic.demand, self.traffic.flows
        worst, lost = np.zeros(len(demand.jobs) + 1), np.zeros(len(demand.jobs) + 1)
        if demand.job is not None:
            utilization = self.slot_gbps / traffic.usable_gbps
            inner = traffic.by_arc(np.where(traffic.slot_cell < 0, utilization, 0.0))
            on_path = np.zeros(len(traffic.pair_src))
            for pairs, rows in traffic.routes():
                np.maximum.at(on_path, np.repeat(pairs, np.diff(rows.starts)), inner[rows.arcs])
            cell_job, at_host = np.append(demand.job, -1)[traffic.cell_cluster], traffic.slot_cell >= 0
            np.maximum.at(worst, cell_job[flows.src], on_path[traffic.flow_pair])
            np.maximum.at(worst, cell_job[traffic.slot_cell[at_host]], utilization[at_host])
            np.add.at(lost, cell_job[flows.src], flows.gbps * self.lost_pairs[traffic.flow_pair])
        return worst[:-1], lost[:-1]
