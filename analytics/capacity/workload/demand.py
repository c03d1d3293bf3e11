"""Offered traffic, kept as a matrix between clusters of hosts that behave alike."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from fabricscope.analytics.capacity.fabric import FabricState
from fabricscope.analytics.capacity.routing.trunks import mix, numbered, sum_by
from fabricscope.model.errors import InputError
from fabricscope.model.islands import components
from fabricscope.model.topology import Floats, Ints, Topology

MOST_LOAD = 10.0
MOST_CLUSTERS = 4_608
_BALANCING_ROUNDS = 5_000


@dataclass(frozen=True)
class Job:
    name: str
    communication_share: float | None = None
    """The part of a step that the job spends in transfers."""


@dataclass(frozen=True, eq=False)
class Demand:
    cluster: Ints
    """Of each device; -1 if it neither sends nor receives."""
    rates: sparse.csr_array
    """Gb/s from each host of the row's cluster to each other host of the column's."""
    spread: bool = True
    """False if every rate is a connection of its own, and not a host's traffic averaged over many receivers."""
    jobs: tuple[Job, ...] = ()
    job: Ints | None = None
    """Of each cluster: its index in `jobs`, or -1."""
    kind: Ints | None = None
    """Of each cluster. Swapping two clusters of one kind leaves `rates` as it is."""

    @property
    def sent_gbps(self) -> Floats:
        """By one host of each cluster."""
        size = np.bincount(self.cluster[self.cluster >= 0], minlength=self.rates.shape[0])
        return self.rates @ size - self.rates.diagonal()


def from_table(topology: Topology, table: pl.DataFrame, source: str = "demand") -> Demand:
    """Rows of `src`, `dst` and `gbps`. Traffic from a host to itself never enters the fabric."""
    if table.is_empty():
        raise InputError(f"{source}: no demand in it: expected rows of src, dst and gbps")
    bad = table.filter(~(pl.col("gbps").is_finite() & (pl.col("gbps") >= 0)).fill_null(False))
    if bad.height:
        src, dst, gbps = bad.select("src", "dst", "gbps").row(0)
        raise InputError(f"{source}: {src} to {dst}: gbps must be a number of 0 or more, found {gbps}")
    hosts = topology.devices.with_row_index("id").filter(pl.Series(topology.is_host))
    names = pl.concat([table["src"], table["dst"]])
    ids = names.replace_strict(hosts["device"], hosts["id"], default=None, return_dtype=pl.Int64)
    if ids.null_count():
        name = names.filter(ids.is_null())[0]
        if name in topology.device_ids:
            raise InputError(f"{source}: {name} is a switch, and demand runs between hosts; set its role in devices")
        raise InputError(f"{source}: the topology has no host {name!r}")
    clusters, first = numbered(ids.to_numpy())
    cluster = np.full(topology.n_devices, -1)
    cluster[ids.to_numpy()[first]] = np.arange(len(first))
    src, dst = clusters.reshape(2, -1)
    gbps = np.where(src == dst, 0.0, table["gbps"].to_numpy())
    return Demand(cluster, sparse.csr_array((gbps, (src, dst)), shape=(len(first), len(first))), spread=False)


def uniform(fabric: FabricState, load: float) -> Demand:
    """Every host sends and receives `load` of its line rate, evenly to and from the hosts of other leaves.

    Links that are down count towards the line rate: a failure does not lower what the jobs want.
    """
    if not 0 < load <= MOST_LOAD:
        raise InputError(f"--load is a share of line rate, above 0 and at most {MOST_LOAD:g}: write 70% as 0.7")
    topology, n = fabric.topology, fabric.topology.n_devices
    nominal = np.where(topology.speed_gbps[::2] > 0, topology.speed_gbps[::2], fabric.gbps)
    trunks = FabricState(topology, nominal, nominal > 0).trunks
    host, leaf = trunks.a[trunks.to_host], trunks.b[trunks.to_host]
    hosts = np.unique(host)
    if len(hosts) < 2:
        raise InputError("--load needs two or more hosts on switches; if there are, give their roles in devices")
    line_rate = np.bincount(host, trunks.gbps[trunks.to_host], n)[hosts]
    leaves = sum_by(host, mix(leaf), n)[hosts]
    cluster = np.full(n, -1)
    cluster[hosts], first = numbered(mix(leaves, line_rate))
    if len(first) > MOST_CLUSTERS:
        raise InputError(
            f"--load handles up to {MOST_CLUSTERS:,} sets of hosts on the same leaves, and this fabric has "
            f"{len(first):,}: give the traffic with --demand"
        )
    size, offered = np.bincount(cluster[hosts]), load * line_rate[first]
    rack, racks = numbered(leaves[first])
    # Rails that no switch joins are separate fabrics, and each is loaded on its own.
    island = components(n, trunks.a, trunks.b)[hosts[first[racks]]]
    rates = across_racks(size, offered.astype(np.float64), rack, island)
    shared_rack = np.where(np.bincount(rack)[rack] > 1, np.arange(len(rack)), -1)
    kind, _ = numbered(mix(island[rack], size, offered, shared_rack))
    return Demand(cluster, sparse.csr_array(rates), kind=kind)


def across_racks(size: Ints, offered: Floats, rack: Ints, island: Ints | None = None) -> Floats:
    """`Demand.rates` for clusters whose hosts send and receive that much, as far as can be to and from other racks.

    `island` is by rack, and no traffic leaves one.
    """
    rack_total = np.bincount(rack, size * offered).astype(np.float64)
    island = np.zeros(len(rack_total), np.int64) if island is None else island
    between = np.zeros((len(island), len(island)))
    for number in np.unique(island):
        members = np.flatnonzero(island == number)
        between[np.ix_(members, members)] = _balanced(rack_total[members])
    part = offered / rack_total[rack]
    rates: Floats = between[np.ix_(rack, rack)] * np.outer(part, part)
    # No host sends to itself, so what stays in a rack is shared among fewer pairs.
    others = 1 - np.bincount(rack, size * part**2)[rack]
    rates /= np.where((rack[:, None] == rack) & (others > 1e-12), others, 1.0)
    return rates


def _balanced(totals: Floats) -> Floats:
    """A symmetric matrix with these row sums, with as little as possible on its diagonal."""
    largest = int(np.argmax(totals))
    excess = 2 * totals[largest] - totals.sum()
    if excess >= -1e-9 * totals.sum():
        matrix = np.zeros((len(totals), len(totals)))
        matrix[largest] = matrix[:, largest] = totals
        matrix[largest, largest] = max(excess, 0.0)
        return matrix
    weight = totals / np.sqrt(totals.sum())
    for _ in range(_BALANCING_ROUNDS):
        before, weight = weight, np.sqrt(weight * totals / (weight.sum() - weight))
        if np.allclose(weight, before, rtol=1e-13, atol=0):
            break
    return np.outer(weight, weight) * (1 - np.eye(len(totals)))
