"""The topology folded to a size that can be drawn, and heat folded by plane, tier or device."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from fabricscope.analytics.views.signals import Signal
from fabricscope.model.topology import Topology, natural_key

NODES_A_TIER = 32
HEAT_ROWS, _FEWEST_ROWS = 32, 16


@dataclass(frozen=True)
class FabricMap:
    nodes: pl.DataFrame
    """node, tier, role, x (0 to 1), members (device names), and value (the worst of theirs; empty if unknown)."""
    edges: pl.DataFrame
    """a and b: two nodes with a link between their members."""
    node_of: dict[str, int]


def ordered_devices(topology: Topology) -> pl.DataFrame:
    """device, role, plane and tier, with each host beside the others of its switch."""
    rank = np.empty(topology.n_devices, np.int64)
    rank[sorted(range(topology.n_devices), key=lambda one: natural_key(topology.names[one]))] = np.arange(len(rank))
    switch = np.full(len(rank), len(rank))
    np.minimum.at(switch, topology.port_device, rank[topology.peer_device])
    devices = topology.devices.select("device", "role", "plane").with_columns(
        tier=topology.tier, switch=np.where(topology.is_host, switch, 0), rank=rank
    )
    by_plane = (pl.col("plane").str.len_chars(), "plane")
    return devices.sort("tier", *by_plane, "switch", "rank").drop("switch", "rank")


def fold_map(topology: Topology, devices: pl.DataFrame, values: pl.DataFrame, apart: Collection[str] = ()) -> FabricMap:
    """Neighbours in `devices` share a node when their tier is crowded, except those kept `apart`."""
    row, crowd = pl.int_range(pl.len()).over("tier", "plane"), pl.len().over("tier")
    group = row // (crowd / NODES_A_TIER).ceil().cast(pl.Int64)
    alone = pl.when(pl.col("device").is_in(list(apart))).then("device")
    nodes = (
        devices.join(values.select("device", "value"), on="device", how="left", maintain_order="left")
        .with_columns(group=group, alone=alone)
        .group_by("tier", "role", "plane", "group", "alone", maintain_order=True)
        .agg(members="device", value=pl.max("value"))
        .with_row_index("node")
        .with_columns(x=(pl.int_range(pl.len()).over("tier") + 0.5) / pl.len().over("tier"))
    )
    node_of = dict(nodes.select("members", "node").explode("members").iter_rows())
    numbers = np.array([node_of.get(name, -1) for name in topology.names], np.int64)
    ends = np.sort(numbers[topology.port_device].reshape(-1, 2), axis=1)
    edges = pl.DataFrame({"a": ends[:, 0], "b": ends[:, 1]}).filter(pl.col("a") >= 0, pl.col("a") != pl.col("b"))
    return FabricMap(nodes, edges.unique(maintain_order=True), node_of)


def worst_of(cells: pl.DataFrame, signal: Signal) -> pl.DataFrame:
    """Each name's value over the whole range, worst first."""
    worst = cells.group_by("name").agg(_fold(signal), mean=pl.mean("value"))
    by_name = (pl.col("name").str.len_chars(), "name")
    return worst.sort("value", "mean", *by_name, descending=[True, True, False, False], nulls_last=True)


def regroup(cells: pl.DataFrame, signal: Signal, devices: pl.DataFrame, by: str) -> pl.DataFrame:
    """The heat of these devices, named by their `plane`, `role` or `device`."""
    names = devices.select(name="device", group=pl.col(by).fill_null(f"no {by}"))
    return cells.join(names, on="name").group_by("group", "ts_ns").agg(_fold(signal)).rename({"group": "name"})


def hottest(cells: pl.DataFrame, signal: Signal) -> tuple[list[str], int]:
    """The rows worth drawing, and how many there are in all."""
    worst = worst_of(cells, signal)
    shown = min(HEAT_ROWS, max(_FEWEST_ROWS, int((worst["value"] > 0).sum())))
    return worst["name"].head(shown).to_list(), worst.height


def link_ends(topology: Topology) -> pl.DataFrame:
    """device, port, peer_device and peer_port: each link from both of its ends."""
    peers = topology.ports[np.arange(topology.n_ports) ^ 1].rename({"device": "peer_device", "port": "peer_port"})
    return topology.ports.hstack(peers)


def _fold(signal: Signal) -> pl.Expr:
    value = pl.col("value")
    return value.max() if signal.fold == "max" else pl.when(value.count() > 0).then(value.sum()).alias("value")


def peers_of(topology: Topology, device: str) -> dict[str, tuple[str, str]]:
    """The device and port at the far end of each of its ports."""
    if device not in topology.device_ids:
        return {}
    ports = topology.ports_of(topology.device_id(device))
    return dict(zip(topology.ports["port"].gather(ports), topology.ports[ports ^ 1].rows(), strict=True))


def with_reporting(devices: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    """Adds the devices that report without being in the topology."""
    others = names.unique().sort().to_frame("device").join(devices, on="device", how="anti", maintain_order="left")
    return pl.concat([devices, others], how="diagonal")
