"""The fabric as integer arrays: devices, ports, and which port faces which."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fabricscope.model.errors import InputError
from fabricscope.model.keys import ABSENT, KeyIndex, by_group
from fabricscope.model.tables import DEVICES, LINKS, ROLES
from fabricscope.model.text import listed, plural

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

HOST, LEAF, SPINE, CORE = range(4)
UNKNOWN = -1

# A word of a name, so that `storage1` is no top-of-rack switch. Earlier patterns win: `gpu-sw1` is no host.
_ROLE_WORDS = {
    CORE: "core|super-?spine|ssw",
    SPINE: "spine|agg|fsw",
    LEAF: "leaf|tor|rsw",
    UNKNOWN: "sw|switch|router",
    HOST: "host|server|srv|node|gpu|nic|dgx|hgx|hca|worker|client",
}
# A NIC that is a device of its own, after its server's name: `gpu01 mlx5_0`, `gpu01 HCA-1`, `gpu01-nic3`.
NIC_NAME = (
    r"(?i)^(\S+?)[ ./:_-]"
    r"(?:(?:nic|hca|ib|rail|rdma|roce|efa)[-_]?[1-9]?\d|mlx\d_\w+|bnxt_re\d+|(?:en|ib|roce|rdma)[ps]\d\w*)$"
)


@dataclass(frozen=True, eq=False)
class Topology:
    """Link `i` has the ports `2i` and `2i + 1`, so the far end of port `p` is `p ^ 1`."""

    links: pl.DataFrame
    devices: pl.DataFrame
    """A device's row number is its id. Every device has a role."""
    port_device: Ints
    port_names: pl.Series
    """Each name that some port has, once."""
    port_code: NDArray[np.int32]
    """Of each port, the place of its name in `port_names`."""
    tier: Ints
    """Of each device: HOST, LEAF, SPINE or CORE."""
    notes: tuple[str, ...] = ()
    """What had to be assumed, for the output to say."""

    @classmethod
    def build(cls, links: pl.DataFrame, devices: pl.DataFrame | None = None, at_ns: int | None = None) -> "Topology":
        """The links in place at `at_ns`, or by default those that have not been removed."""
        links, notes = links_in_place(LINKS.complete(links), at_ns), list[str]()
        (names, port_device), (port_names, port_code) = _ends(links, "device"), _ends(links, "port")
        claimed = np.sort(port_device * len(port_names) + port_code)
        if (claimed[1:] == claimed[:-1]).any():
            links, notes = _one_link_a_port(links)
            (names, port_device), (port_names, port_code) = _ends(links, "device"), _ends(links, "port")
        given = DEVICES.empty() if devices is None else DEVICES.complete(devices)
        given = given if given["device"].n_unique() == given.height else DEVICES.merge_duplicates(given)
        if links.height:
            # A scheduler's switches may be only logical, and must not stand beside real ones.
            given = given.filter(pl.col("parent").is_null() | pl.col("device").is_in(names.implode()))
        every = pl.concat([names, given["device"]]).unique(maintain_order=True).to_frame("device")
        known = every.join(given, on="device", how="left", maintain_order="left")
        tier, assumed = _tiers(known, port_device)
        roles = pl.Series("role", ROLES).gather(tier)
        ports = port_device, port_names, port_code.astype(np.int32)
        return cls(links, known.with_columns(roles).with_columns(_node()), *ports, tier, (*notes, *assumed))

    @cached_property
    def ports(self) -> pl.DataFrame:
        """`device` and `port`; a port's row number is its id."""
        return self.named_ports()

    @property
    def n_ports(self) -> int:
        return len(self.port_device)

    @property
    def n_devices(self) -> int:
        return len(self.tier)

    @cached_property
    def names(self) -> list[str]:
        """Of each device."""
        return self.devices["device"].to_list()

    @cached_property
    def _port_names(self) -> list[str]:
        return self.port_names.to_list()

    @cached_property
    def device_ids(self) -> dict[str, int]:
        return dict(zip(self.names, range(self.n_devices), strict=True))

    @cached_property
    def is_host(self) -> Mask:
        return np.asarray(self.tier == HOST)

    @cached_property
    def peer_device(self) -> Ints:
        """The device at the far end of each port."""
        return self.port_device.reshape(-1, 2)[:, ::-1].flatten()

    @cached_property
    def speed_gbps(self) -> Floats:
        """Of each port; NaN where unknown."""
        return np.repeat(self.links["speed_gbps"].to_numpy(), 2)

    @cached_property
    def adjacency(self) -> tuple[Ints, Ints]:
        """`starts, ports`: device `d` has `ports[starts[d] : starts[d + 1]]`."""
        return group_members(self.port_device, self.n_devices)

    @cached_property
    def _numbers(self) -> tuple[KeyIndex, KeyIndex]:
        """Of the devices, and of the names of ports."""
        return KeyIndex.of(self.devices["device",]), KeyIndex.of(self.port_names.to_frame())

    @cached_property
    def _by_name(self) -> tuple[Ints, NDArray[np.int32]]:
        """Both numbers of each port as one, in rising order, and the ports in that order."""
        keys = self.port_device * len(self.port_names) + self.port_code
        order = np.argsort(keys)
        return keys[order], order.astype(np.int32)

    @cached_property
    def _port_codes(self) -> dict[str, int]:
        return dict(zip(self._port_names, range(len(self.port_names)), strict=True))

    def named_ports(self) -> pl.DataFrame:
        """`ports`, which is not kept."""
        device, port = self.devices["device"].gather(self.port_device), self.port_names.gather(self.port_code)
        return pl.DataFrame({"device": device, "port": port})

    def port_ids(self, names: pl.DataFrame) -> Ints:
        """Of each `device` and `port`; ABSENT for one that is in no link."""
        if not self.n_ports:
            return np.full(names.height, ABSENT)
        (keys, ports), (devices, codes) = self._by_name, self._numbers
        device, code = devices.find_names(names["device"]), codes.find_names(names["port"])
        at = keys.searchsorted(wanted := device * len(self.port_names) + code).clip(max=len(keys) - 1)
        return np.where((keys[at] == wanted) & (code != ABSENT), ports[at], np.int64(ABSENT))

    def find_port(self, device: str | None, port: str | None) -> int | None:
        """As `port_ids`, without the cost of a frame."""
        owner, code = self.device_ids.get(device or ""), self._port_codes.get(port or "")
        if owner is None or code is None:
            return None
        keys, ports = self._by_name
        at = keys.searchsorted(wanted := owner * len(self.port_names) + code)
        return int(ports[at]) if at < len(keys) and keys[at] == wanted else None

    def speeds_of(self, ports: Ints) -> Floats:
        speeds, cabled = np.full(len(ports), np.nan), ports != ABSENT
        speeds[cabled] = self.speed_gbps[ports[cabled]]
        return speeds

    def ports_of(self, device: int) -> Ints:
        starts, ports = self.adjacency
        return ports[starts[device] : starts[device + 1]]

    def port_name(self, port: int) -> tuple[str, str]:
        return self.names[self.port_device[port]], self._port_names[self.port_code[port]]

    def device_id(self, device: str) -> int:
        if device not in self.device_ids:
            raise InputError(f"the topology has no device {device!r}; it has {listed(self.names, 6) or 'none'}")
        return self.device_ids[device]

    def port_id(self, device: str, port: str) -> int:
        if (found := self.find_port(device, port)) is None:
            names = [self.port_name(one)[1] for one in self.ports_of(self.device_id(device))]
            raise InputError(f"{device} has no port {port!r} in the topology; it has {listed(names, 6) or 'none'}")
        return found


def group_members(group: Ints, n_groups: int) -> tuple[Ints, Ints]:
    """`starts, members`: the positions whose group is `g` are `members[starts[g] : starts[g + 1]]`."""
    starts = np.concatenate([[0], np.cumsum(np.bincount(group, minlength=n_groups))]).astype(np.int64)
    return starts, by_group(group)[1]


def members_of(grouped: tuple[Ints, Ints], groups: Ints) -> Ints:
    """Group by group, from what `group_members` gave."""
    starts, members = grouped
    counts = starts[groups + 1] - starts[groups]
    return members[np.arange(counts.sum()) + np.repeat(starts[groups] - np.cumsum(counts) + counts, counts)]


def numbered_names(*columns: pl.Series) -> tuple[pl.Series, Ints]:
    """The distinct names in order of appearance, and the place of each among them. Columns are read row by row."""
    names = pl.concat(columns).gather(np.arange(sum(map(len, columns))).reshape(len(columns), -1).T.ravel())
    places, firsts = KeyIndex().admit(names.to_frame())
    return names.gather(firsts), places


def natural_key(name: str) -> list[str | int]:
    """Sorts `leaf2` before `leaf10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def without_domain(name: str) -> str:
    match = "." in name and re.fullmatch(r"([^.]+)(\.[\w-]+)*\.[A-Za-z]{2,}", name)
    return match[1] if match else name


def tier_by_name() -> pl.Expr:
    """The tier that the `device` column's names suggest."""
    named = (
        pl.when(pl.col("device").str.contains(f"(?i)(^|[^a-z])({words})([^a-z]|$)")).then(tier)
        for tier, words in _ROLE_WORDS.items()
    )
    return pl.coalesce(*named, UNKNOWN)


def links_in_place(links: pl.DataFrame, at_ns: int | None) -> pl.DataFrame:
    start, end = pl.col("valid_from_ns"), pl.col("valid_to_ns")
    if at_ns is None:
        return links.filter(end.is_null())
    return links.filter((start <= at_ns).fill_null(True) & (end > at_ns).fill_null(True))


def link_ends() -> pl.Expr:
    """The same for a link whichever end it is listed from."""
    return pl.struct(low=pl.min_horizontal(_end("a"), _end("b")), high=pl.max_horizontal(_end("a"), _end("b")))


def _node() -> pl.Expr:
    named = pl.when(pl.col("role") == "host").then(pl.col("device").str.extract(NIC_NAME))
    return pl.coalesce("node", named)


def _ends(links: pl.DataFrame, column: str) -> tuple[pl.Series, Ints]:
    return numbered_names(links[f"a_{column}"], links[f"b_{column}"])


def _end(side: str) -> pl.Expr:
    return pl.concat_str(f"{side}_device", f"{side}_port", separator=":")


def _one_link_a_port(links: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """A link listed from both ends counts once. Where two links claim a port, the newer one stands."""
    named, pair = links.sort("valid_from_ns", maintain_order=True), link_ends()
    known = pl.col("speed_gbps", "delay_ns", "length_m").forward_fill().over(pair)
    named = named.with_columns(known).filter(pair.is_last_distinct()).with_row_index("row")
    claims = pl.concat(named.select("row", end=_end(side)) for side in "ab")
    losers = claims.filter(pl.col("row") < pl.col("row").max().over("end"))
    kept = named.join(losers, on="row", how="anti", maintain_order="left").select(links.columns)
    twice = losers["end"].unique(maintain_order=True).to_list()
    return kept, [f"More than one link claims {listed(twice, 6)}; the last one listed stands."] if twice else []


def _tiers(devices: pl.DataFrame, port_device: Ints) -> tuple[Ints, list[str]]:
    given = pl.col("role").replace_strict(ROLES, list(range(len(ROLES))), default=None, return_dtype=pl.Int64)
    found = devices.select("device", given=given, tier=given)
    found = found.with_columns(pl.coalesce("tier", tier_by_name())) if found["given"].has_nulls() else found
    tier = found["tier"].to_numpy().astype(np.int64)
    from_graph = int((tier < 0).sum())
    from_names = found["given"].null_count() - from_graph
    notes = [
        f"No role was given for {plural(count, 'device')}, so it was taken from {source}."
        for count, source in ((from_names, "their names"), (from_graph, "their place in the graph"))
        if count
    ]
    return (_tiers_from_graph(tier, port_device) if from_graph else tier), notes


def _tiers_from_graph(tier: Ints, port_device: Ints) -> Ints:
    """Devices with the fewest neighbours are hosts; each step away from a host is one tier up."""
    tier, peer = tier.copy(), port_device[np.arange(len(port_device)) ^ 1]
    pairs = np.unique(port_device * len(tier) + peer)
    neighbours = np.bincount(pairs // len(tier), minlength=len(tier))
    if (tier == HOST).any():
        most = int(neighbours[tier == HOST].max())
        beside_leaf = np.isin(np.arange(len(tier)), peer[tier[port_device] == LEAF])
        tier[(tier < 0) & beside_leaf & (neighbours <= most)] = HOST
    elif neighbours.any():
        fewest = neighbours[neighbours > 0].min()
        tier[(tier < 0) & (neighbours <= fewest)] = HOST
    for below in (HOST, LEAF):
        above = peer[tier[port_device] == below]
        tier[above[tier[above] < 0]] = below + 1
    tier[tier < 0] = np.where(neighbours[tier < 0] > 0, CORE, HOST)
    return tier
