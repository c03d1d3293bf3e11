"""Running jobs that send nothing. One that hangs or pauses wants no less for that, and only its line rate bounds it."""

from dataclasses import replace

import numpy as np
import polars as pl
from scipy import sparse

from fabricscope.analytics.capacity.routing.folded import Folded
from fabricscope.analytics.capacity.routing.trunks import mix, numbered
from fabricscope.analytics.capacity.workload.demand import MOST_CLUSTERS, Demand, across_racks
from fabricscope.analytics.capacity.workload.host_rates import HostRates
from fabricscope.analytics.capacity.workload.telemetry import Measured
from fabricscope.model.errors import InputError
from fabricscope.model.text import listed
from fabricscope.model.topology import Mask, Topology


class SilentJobs:
    def __init__(self, folded: Folded, measured: Measured, hosts: HostRates) -> None:
        self._hosts = hosts = hosts.only(_silent(folded.fabric.topology, measured, hosts))
        self.names = listed(measured.running.jobs[at] for at in np.unique(hosts.job))
        """Empty if there are none."""
        rack = folded.place[hosts.device]
        cluster, first = numbered(mix(hosts.team, rack, hosts.line_rate))
        by_team = np.argsort(hosts.team[first], kind="stable")
        self._cluster, self._first = np.argsort(by_team)[cluster], first[by_team]
        size, clusters_of_team = np.bincount(self._cluster), np.bincount(hosts.team[first])
        if clusters_of_team.max(initial=0) > MOST_CLUSTERS:
            raise InputError(f"a running job on over {MOST_CLUSTERS:,} racks sends nothing: give --demand")
        columns = (size, hosts.line_rate[self._first], rack[self._first])
        teams = zip(*(np.split(one, np.cumsum(clusters_of_team))[:-1] for one in columns), strict=True)
        self._rates = [sparse.csr_array(across_racks(sizes, gbps, numbered(racks)[0])) for sizes, gbps, racks in teams]

    @property
    def doubts(self) -> list[str]:
        return [f"the hosts of {self.names} are running and sent nothing"] * bool(self.names)

    @property
    def notes(self) -> list[str]:
        note = (
            f"The hosts of {self.names} are running and sent nothing, as in a hang. So they are taken to send at line "
            "rate, and the figures are an upper bound."
        )
        return [note] * bool(self.names)

    def beside(self, busy: Demand, sending: bool) -> Demand:
        """Each of their hosts sends its line rate to its job's other racks, or else nothing."""
        if not self._rates:
            return busy
        cluster = busy.cluster.copy()
        cluster[self._hosts.device] = busy.rates.shape[0] + self._cluster
        own = self._rates if sending else [sparse.csr_array((len(self._first), len(self._first)))]
        job = np.r_[busy.job, self._hosts.job[self._first]]
        return replace(busy, cluster=cluster, rates=sparse.block_diag([busy.rates, *own], "csr"), job=job)


def _silent(topology: Topology, measured: Measured, hosts: HostRates) -> Mask:
    """A server may have NICs that its job does not use, and a job on one server needs no fabric."""
    running = set(measured.running.ranks["job"].unique())
    unheard = measured.running.among(hosts.job, running) & ~hosts.busy & ~hosts.timed
    if not unheard.any():
        return unheard
    servers = topology.devices[hosts.device].select(server=pl.coalesce("node", "device"), team=hosts.team, idle=unheard)
    servers = servers.with_columns(pl.col("idle").all().over("server", "team"))
    several = pl.col("server").filter("idle").n_unique().over("team") > 1
    return servers.select(pl.col("idle") & several).to_series().to_numpy()
