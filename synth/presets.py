"""The nine fabric designs, each with a small size for demos and its full size."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch
from fabricscope.model.tables import DEVICES, LINKS
from fabricscope.model.topology import Ints

FIBRE_M_PER_NS = 0.198
HOST_CABLE_M, FABRIC_CABLE_M = 5.0, 100.0
MOST_LINKS = 2**23


class Wiring:
    """Collects devices and cables. Ports are numbered in the order that they are cabled."""

    def __init__(self) -> None:
        self._devices: list[pl.DataFrame] = []
        self._links: list[pl.DataFrame] = []

    def add(self, role: str, count: int, **labels: Any) -> Ints:
        first = sum(frame.height for frame in self._devices)
        number = sum(frame.height for frame in self._devices if frame["role"][0] == role)
        names = pl.select(device=pl.lit(role) + pl.int_range(number, number + count).cast(pl.String))
        given = {name: pl.lit(value) for name, value in labels.items() if value is not None}
        self._devices.append(DEVICES.complete(names.with_columns(role=pl.lit(role), **given)))
        return np.arange(first, first + count)

    def cable(self, a: Ints, b: Ints, gbps: float, length_m: float = FABRIC_CABLE_M) -> None:
        links = pl.DataFrame({"a": a, "b": b})
        self._links.append(links.with_columns(speed_gbps=float(gbps), length_m=float(length_m)))

    def fan(self, lower: Ints, upper: Ints, uplinks: int, gbps: float) -> None:
        """Deals each lower switch's uplinks round the upper ones."""
        if len(lower) * uplinks > MOST_LINKS:
            raise InputError(f"topology: these parameters need more than {MOST_LINKS:,} links; use fewer uplinks")
        self.cable(np.repeat(lower, uplinks), np.tile(upper[np.arange(uplinks) % len(upper)], len(lower)), gbps)

    def tables(self) -> Batch:
        devices, links = pl.concat(self._devices), pl.concat(self._links)
        ends = pl.DataFrame({"id": np.column_stack([links["a"], links["b"]]).ravel()})
        ports = ends.select(pl.lit("p") + pl.col("id").cum_count().over("id").cast(pl.String)).to_series()
        named = links.with_columns(
            a_device=devices["device"].gather(links["a"]),
            b_device=devices["device"].gather(links["b"]),
            a_port=ports.gather_every(2),
            b_port=ports.gather_every(2, offset=1),
            delay_ns=(pl.col("length_m") / FIBRE_M_PER_NS).round(),
        )
        return {LINKS.name: LINKS.complete(named), DEVICES.name: devices}


def _divide(whole: int, part: int, what: str) -> int:
    if whole % part:
        raise InputError(f"topology: {what}, but {whole} is not a multiple of {part}")
    return whole // part


def _hosts(wiring: Wiring, count: int, rails: int = 1, site: int | None = None) -> Ints:
    if rails == 1:
        return wiring.add("host", count, site=site)
    number = pl.Series(np.arange(count))
    return wiring.add("host", count, node="node" + (number // rails).cast(pl.String), rail=number % rails)


def _leaves(wiring: Wiring, hosts: Ints, per_leaf: int, gbps: float, rails: int = 1, **labels: Any) -> Ints:
    count = rails * _divide(len(hosts), per_leaf * rails, "hosts must fill whole leaves of hosts_per_leaf on each rail")
    leaves = wiring.add("leaf", count, rail=pl.Series(np.arange(count) % rails) if rails > 1 else None, **labels)
    node, rail = np.divmod(np.arange(len(hosts)), rails)
    wiring.cable(hosts, leaves[node // per_leaf * rails + rail], gbps, HOST_CABLE_M)
    return leaves


def _spines(wiring: Wiring, leaves: Ints, most: int, uplinks: float, gbps: float, **labels: Any) -> Ints:
    count = max(1, round(uplinks))
    spines = wiring.add("spine", min(most, count), **labels)
    wiring.fan(leaves, spines, count, gbps)
    return spines


def _leaf_spine(
    wiring: Wiring,
    *,
    hosts: int,
    host_gbps: float,
    hosts_per_leaf: int,
    spines: int,
    oversubscription: float,
    rails: int = 1,
    planes: int = 1,
    cross_links: int = 0,
) -> None:
    ends, gbps, tops = _hosts(wiring, hosts, rails), host_gbps / planes, []
    # The dual-plane design splits only its NICs; between switches it runs whole ports.
    uplink_gbps = host_gbps if cross_links else gbps
    uplinks = hosts_per_leaf * gbps / uplink_gbps / oversubscription
    for plane in range(planes):
        label = plane if planes > 1 else None
        leaves = _leaves(wiring, ends, hosts_per_leaf, gbps, rails, plane=label)
        tops.append(_spines(wiring, leaves, spines, uplinks, uplink_gbps, plane=label))
    if cross_links:
        wiring.cable(np.repeat(tops[0], cross_links), np.repeat(tops[1], cross_links), uplink_gbps)


def _three_tier(
    wiring: Wiring,
    *,
    hosts: int,
    host_gbps: float,
    hosts_per_leaf: int,
    leaves_per_pod: int,
    spines: int,
    cores: int,
    oversubscription: float,
) -> None:
    leaves = _leaves(wiring, _hosts(wiring, hosts), hosts_per_leaf, host_gbps)
    pods = np.split(leaves, _divide(len(leaves), leaves_per_pod, "leaves must fill whole pods of leaves_per_pod"))
    uplinks = max(1, round(hosts_per_leaf / oversubscription))
    rows = np.array([_spines(wiring, pod, spines, uplinks, host_gbps) for pod in pods])
    upward = max(1, leaves_per_pod * uplinks // rows.shape[1])
    for column in rows.T:
        wiring.fan(column, wiring.add("core", min(cores, upward)), upward, host_gbps)


def _fractal(
    wiring: Wiring,
    *,
    hosts: int,
    host_gbps: float,
    hosts_per_leaf: int,
    leaves_per_pod: int,
    spines: int,
    oversubscription: float,
) -> None:
    """Each level joins `leaves_per_pod` domains of the level below, through fewer uplinks than they have downlinks."""
    domains = list(_leaves(wiring, _hosts(wiring, hosts), hosts_per_leaf, host_gbps).reshape(-1, 1))
    downlinks, role = hosts_per_leaf, "spine"
    while len(domains) > 1:
        uplinks = max(1, round(downlinks / oversubscription))
        groups = [np.concatenate(domains[at : at + leaves_per_pod]) for at in range(0, len(domains), leaves_per_pod)]
        domains = [wiring.add(role, min(spines, uplinks)) for _ in groups]
        for lower, upper in zip(groups, domains, strict=True):
            wiring.fan(lower, upper, uplinks, host_gbps)
        downlinks, role = len(groups[0]) * uplinks // len(domains[0]), "core"


def _butterfly(wiring: Wiring, *, hosts: int, host_gbps: float, hosts_per_leaf: int, dimensions: int) -> None:
    leaves = _leaves(wiring, _hosts(wiring, hosts), hosts_per_leaf, host_gbps)
    side = round(len(leaves) ** (1 / dimensions))
    if side**dimensions != len(leaves):
        raise InputError(
            f"topology: hosts / hosts_per_leaf is {len(leaves)}, which fills no grid of {dimensions} dimensions"
        )
    grid, (near, far) = leaves.reshape([side] * dimensions), np.triu_indices(side, 1)
    for axis in range(dimensions):
        wiring.cable(grid.take(near, axis).ravel(), grid.take(far, axis).ravel(), host_gbps)


def _super_spine(
    wiring: Wiring,
    *,
    hosts: int,
    host_gbps: float,
    hosts_per_leaf: int,
    spines: int,
    cores: int,
    sites: int,
    distance_km: float,
    oversubscription: float,
) -> None:
    """Non-blocking within a site; `oversubscription` is between sites."""
    per_site, tops = _divide(hosts, sites, "hosts must divide evenly among sites"), []
    outward = max(1, round(per_site / oversubscription))
    for site in range(sites):
        leaves = _leaves(wiring, _hosts(wiring, per_site, site=site), hosts_per_leaf, host_gbps, site=site)
        middle = _spines(wiring, leaves, spines, hosts_per_leaf, host_gbps, site=site)
        tops.append(wiring.add("core", cores, site=site))
        wiring.fan(middle, tops[-1], max(cores, outward // len(middle)), host_gbps)
    parallel = max(1, outward // (cores * (sites - 1)))
    for here, there in itertools.combinations(tops, 2):
        wiring.cable(np.repeat(here, parallel), np.repeat(there, parallel), host_gbps, 1000 * distance_km)


def _scale_up(wiring: Wiring, *, hosts: int, host_gbps: float, planes: int) -> None:
    ends, lanes = _hosts(wiring, hosts), max(1, round(host_gbps / planes / 800))
    for plane in range(planes):
        switch = wiring.add("leaf", 1, plane=plane)
        wiring.cable(np.repeat(ends, lanes), np.repeat(switch, hosts * lanes), host_gbps / planes / lanes, 2)


@dataclass(frozen=True)
class Preset:
    wire: Callable[..., None]
    small: Mapping[str, float]
    """Every parameter that the design takes."""
    full: Mapping[str, float]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Scenario keys that belong to the design."""


_CLOS = {"hosts": 32, "host_gbps": 400, "hosts_per_leaf": 8, "spines": 4, "oversubscription": 1}
_SPRAY = {"routing": {"balance": "spray"}}

PRESETS = {
    "leaf-spine": Preset(_leaf_spine, _CLOS | {"rails": 1}, {"hosts": 8192, "hosts_per_leaf": 64, "spines": 64}),
    "three-tier": Preset(
        _three_tier,
        _CLOS | {"hosts_per_leaf": 4, "leaves_per_pod": 2, "spines": 2, "cores": 2},
        {"hosts": 16384, "hosts_per_leaf": 32, "leaves_per_pod": 32, "spines": 32, "cores": 8},
    ),
    "fractal": Preset(
        _fractal,
        _CLOS | {"leaves_per_pod": 2, "spines": 2, "oversubscription": 2},
        {"hosts": 16384, "hosts_per_leaf": 32, "leaves_per_pod": 8, "spines": 4},
        _SPRAY,
    ),
    "multi-plane": Preset(
        _leaf_spine,
        _CLOS | {"host_gbps": 800, "planes": 4},
        {"hosts": 32768, "hosts_per_leaf": 128, "spines": 128},
        {"routing": {"balance": "spray", "bond": "adaptive"}},
    ),
    "flat-planar": Preset(
        _leaf_spine,
        _CLOS | {"host_gbps": 800, "planes": 8, "hosts_per_leaf": 4, "hosts": 16},
        {"hosts": 131072, "hosts_per_leaf": 256, "spines": 256},
        _SPRAY,
    ),
    "dual-plane": Preset(
        partial(_leaf_spine, planes=2),
        _CLOS | {"spines": 2, "rails": 1, "cross_links": 2},
        {"hosts": 15360, "hosts_per_leaf": 128, "spines": 64, "rails": 8, "cross_links": 8},
        {"routing": {"balance": "spray", "failover": "fabric"}},
    ),
    "flattened-butterfly": Preset(
        _butterfly,
        {"hosts": 36, "host_gbps": 400, "hosts_per_leaf": 4, "dimensions": 2},
        {"hosts": 131072, "hosts_per_leaf": 32, "dimensions": 3},
        {"routing": {"balance": "adaptive"}, "transport": {"congestion_control": "queue_depth"}},
    ),
    "super-spine": Preset(
        _super_spine,
        _CLOS | {"cores": 2, "sites": 2, "distance_km": 10, "oversubscription": 2},
        {"hosts": 16384, "hosts_per_leaf": 64, "spines": 64, "cores": 32, "distance_km": 40, "oversubscription": 4},
        _SPRAY,
    ),
    "scale-up": Preset(_scale_up, {"hosts": 16, "host_gbps": 6400, "planes": 4}, {"hosts": 72, "planes": 8}, _SPRAY),
}


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"topology.preset: there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def wire_preset(name: str, size: str = "small", **parameters: float) -> Batch:
    """The `links` and `devices` of a design."""
    preset = preset_named(name)
    if unknown := sorted(parameters.keys() - preset.small.keys()):
        raise InputError(f"topology.{unknown[0]}: {name} has no such parameter; it takes {', '.join(preset.small)}")
    wiring = Wiring()
    preset.wire(wiring, **{**preset.small, **(preset.full if size == "full" else {}), **parameters})
    return wiring.tables()
