"""Which replaceable part each incident is laid to."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import polars as pl

from fabricscope.analytics.detectors.registry import kind_of
from fabricscope.model.incident import Incident
from fabricscope.model.topology import Topology

PartType = Literal["link", "nic", "gpu", "host", "switch"]
End = tuple[str, str]

OF_A_RECEIVER = ("pause_storm", "slow_receiver")
_OF_A_HOST = ("gpu_fault", "straggler", "hang")


class Place(NamedTuple):
    type: PartType
    device: str
    port: str | None = None
    gpu: int | None = None
    peer_device: str | None = None
    peer_port: str | None = None

    @property
    def ends(self) -> list[End]:
        pairs = ((self.device, self.port), (self.peer_device, self.peer_port))
        return [(device, port) for device, port in pairs if device and port]

    def __str__(self) -> str:
        gpu = "" if self.gpu is None else f" GPU {self.gpu}"
        return " to ".join(map(":".join, self.ends)) or self.device + gpu


def by_place(incidents: Sequence[Incident], links: pl.DataFrame, devices: pl.DataFrame) -> dict[Place, list[Incident]]:
    """Each one's incidents, oldest first. Congestion, settings and faults of a program are nobody's to repair."""
    cabling, groups = _Cabling(links, devices, incidents), defaultdict[object, list[tuple[Place, Incident]]](list)
    for incident in sorted(incidents, key=lambda one: one.start_ns):
        if place := cabling.place_of(incident):
            groups[frozenset(place.ends) or place.device].append((place, incident))
    # One hang says little of the host of the rank that was late.
    kept = (group for group in groups.values() if len(group) > 1 or group[0][1].kind != "hang")
    return {_common([place for place, _ in group]): [incident for _, incident in group] for group in kept}


def _common(places: list[Place]) -> Place:
    """A NIC whose cable fails too is that link, and a server with faults in several parts is that server."""
    latest = places[-1]
    if latest.ends:
        return latest if all(one.type == latest.type for one in places) else latest._replace(type="link")
    return latest if len(set(places)) == 1 else Place("host", latest.device)


class _Cabling:
    def __init__(self, links: pl.DataFrame, devices: pl.DataFrame, incidents: Sequence[Incident]) -> None:
        roots = list({one.root.device for one in incidents if one.root.device})
        known = Topology.build(links, devices).devices.filter(pl.col("device").is_in(roots))
        self._hosts = set(known.filter(role="host")["device"])
        self._servers = dict(known.drop_nulls("node").select("device", "node").iter_rows())
        self._links = defaultdict[End, list[tuple[End, int | None, int | None]]](list)
        near = links.filter(pl.any_horizontal(pl.col("a_device", "b_device").is_in(roots)))
        for row in near.sort("valid_from_ns").iter_rows(named=True):
            a, b = (row["a_device"], row["a_port"]), (row["b_device"], row["b_port"])
            for own, far in ((a, b), (b, a)):
                self._links[own].append((far, row["valid_from_ns"], row["valid_to_ns"]))

    def place_of(self, incident: Incident) -> Place | None:
        root, kind = incident.root, incident.kind
        if not root.device or incident.layer == "application":
            return None
        server = self._servers.get(root.device, root.device)
        if kind in _OF_A_HOST:
            return Place("host" if root.gpu is None else "gpu", server, gpu=root.gpu)
        if kind == "switch_down":
            return Place("host", server) if root.device in self._hosts else Place("switch", root.device)
        if kind not in OF_A_RECEIVER and "cable" not in kind_of(kind).families:
            return None
        if not root.port:
            return Place("host" if root.job else "nic", server)
        is_nic = kind in OF_A_RECEIVER and incident.layer == "host"
        return Place(
            "nic" if is_nic else "link",
            root.device,
            root.port,
            None,
            *self._peer((root.device, root.port), incident.start_ns),
        )

    def _peer(self, end: End, at_ns: int) -> tuple[str | None, str | None]:
        """As it was cabled then."""
        then = (far for far, since, until in reversed(self._links[end]) if (since or 0) <= at_ns < (until or at_ns + 1))
        return next(then, (None, None))
