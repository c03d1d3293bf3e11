"""What is audited: the fabric as observed, how it was meant to be, and its switches' settings."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.fabric import planes_of
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.model.tables import SWITCH_SETTINGS
from fabricscope.model.topology import CORE, HOST, Floats, Ints, Mask, Topology

NO_LINKS = "there is no links table"
NO_SETTINGS = "there is no switch_settings table"


def usual(column: str, *peers: str) -> pl.Expr:
    """The commonest known value among peers; of several as common, the largest."""
    return pl.col(column).drop_nulls().mode().max().over(*peers)


@dataclass(frozen=True, eq=False)
class Subject:
    topology: Topology
    settings: pl.DataFrame = field(default_factory=SWITCH_SETTINGS.empty)
    intended: Topology | None = None
    reported_gbps: Floats | None = None
    """By link, where ports report a speed."""
    down: Mask | None = None
    """By link."""
    oversubscription: float = 1.0
    """What the design allows."""
    routing: Routing = field(default_factory=Routing)

    @cached_property
    def up(self) -> Mask:
        return np.ones(self.topology.n_ports // 2, np.bool_) if self.down is None else ~self.down

    @cached_property
    def planes(self) -> tuple[list[str], Ints]:
        return planes_of(self.topology)

    @cached_property
    def height(self) -> Ints:
        """Of each device: its tier, but with cores above cores counted higher."""
        topology = self.topology
        height, reached = topology.tier.copy(), topology.tier < CORE
        for level in range(CORE, CORE + topology.n_devices):
            above = topology.peer_device[reached[topology.port_device] & ~reached[topology.peer_device]]
            if not len(above):
                break
            height[above], reached[above] = level, True
        return height

    @cached_property
    def ports(self) -> pl.DataFrame:
        """Every port with its link and both devices. `uplink` marks the links by which a switch reaches the rest."""
        topology, (labels, plane_of) = self.topology, self.planes
        devices = topology.devices.with_columns(
            height=self.height, plane=pl.Series([*labels, None], dtype=pl.String).gather(plane_of % (len(labels) + 1))
        )
        far = devices[topology.peer_device].select(pl.col("device", "height", "plane", "rail").name.prefix("peer_"))
        speed = topology.speed_gbps if self.reported_gbps is None else np.repeat(self.reported_gbps, 2)
        ports = devices[topology.port_device].with_columns(
            *far,
            port=topology.ports["port"],
            peer_port=topology.ports["port"].gather(np.arange(topology.n_ports) ^ 1),
            up=np.repeat(self.up, 2),
            gbps=pl.Series(speed, nan_to_null=True),
            nominal_gbps=pl.Series(topology.speed_gbps, nan_to_null=True),
            **{
                name: topology.links[name].gather(np.arange(topology.n_ports) // 2) for name in ("length_m", "delay_ns")
            },
        )
        rises = pl.col("peer_height") > pl.col("height")
        # Where a tier has nothing above it, as in a mesh, its links to its own kind do the work of uplinks.
        meshed = (pl.col("peer_height") == pl.col("height")) & pl.col("plane").eq_missing(pl.col("peer_plane"))
        top = ~rises.any().over("height", "plane")
        # Without plane names, the cross-links of a dual-plane design would pass for a mesh.
        sole_way = (pl.col("role") == "leaf") | (pl.col("site").n_unique().over("height") > 1)
        return ports.with_columns(uplink=(pl.col("height") > HOST) & (rises | (meshed & top & sole_way)))

    @cached_property
    def host_ports(self) -> pl.DataFrame:
        return self.ports.filter((pl.col("height") == HOST) & (pl.col("peer_height") > HOST))

    @cached_property
    def queues(self) -> pl.DataFrame:
        """The settings in force for each queue of each switch port, beside what `ports` knows of that port."""
        given = SWITCH_SETTINGS.merge_duplicates(self.settings)
        hosts = self.topology.devices.filter(role="host").select("device")
        given = given.join(hosts, on="device", how="anti", maintain_order="left")
        by_port, by_queue = pl.col("port").is_not_null(), pl.col("queue").is_not_null()
        known = pl.concat([self.topology.ports, given.filter(by_port).select("device", "port")])
        rows = given.select("device").unique(maintain_order=True)
        rows = rows.join(known.unique(maintain_order=True), on="device", how="left", maintain_order="left_right")
        common = given.filter(~by_port & by_queue).select("device", "queue")
        named = [rows.join(common, on="device", maintain_order="left_right"), given.filter(by_port & by_queue)]
        queues = pl.concat(frame.select(SWITCH_SETTINGS.keys) for frame in named).unique(maintain_order=True)
        rows = rows.join(queues, on=["device", "port"], how="left", nulls_equal=True, maintain_order="left_right")

        values = SWITCH_SETTINGS.names("value")
        rows = SWITCH_SETTINGS.complete(rows)
        for keys in (["port", "queue"], ["port"], ["queue"], []):
            level = given.filter(by_port == ("port" in keys), by_queue == ("queue" in keys))
            if level.height:
                level = level.select("device", *keys, pl.col(values).name.suffix("_given"))
                rows = rows.join(level, on=["device", *keys], how="left", maintain_order="left")
                rows = rows.select(*SWITCH_SETTINGS.keys, *(pl.coalesce(name, f"{name}_given") for name in values))
        return rows.join(self.ports, on=["device", "port"], how="left", maintain_order="left")

    @cached_property
    def unconfigured(self) -> list[str]:
        """Switches of which no setting is known."""
        switches = self.topology.devices.filter(pl.col("role") != "host")
        return switches.join(self.settings, on="device", how="anti", maintain_order="left")["device"].to_list()
