"""Whether a link or a switch can be taken out now, from the counters of its neighbours alone.

This runs for incidents, in the path of an alert, so it routes nothing: the traffic of each drained link moves in equal
parts to the other links of the device below it. `whatif --fail` gives the whole picture.
"""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.workload.placed import Placed, running_at
from fabricscope.model.errors import InputError
from fabricscope.model.islands import islands
from fabricscope.model.keys import distinct
from fabricscope.model.text import listed, plural
from fabricscope.model.topology import Floats, Ints, Mask, Topology, members_of

_DETOURS_TRIED = 4
# A port below this share of its line rate is in no job.
_IDLE = 1e-3


class DrainVerdict(NamedTuple):
    safe: bool | None
    """False if a running job would lose a rank or a link would be overloaded. None if that is not known."""
    sentence: str


class Drains:
    """Verdicts on one topology. It walks the whole fabric only when other links between switches are down."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._broken: Ints | None = None

    def verdict(
        self,
        gbps: Callable[[Ints], Floats],
        down: Mask,
        device: str,
        port: str | None = None,
        averaged: bool = False,
        placement: pl.DataFrame | None = None,
        now_ns: int = 0,
    ) -> DrainVerdict:
        """`gbps` gives what ports send, NaN where that is unknown.

        If `gbps` is `averaged` over whole steps, the load while jobs communicate can only be bounded, and a
        host's link that is in use may hold a rank unless `placement` has its host's ranks.
        """
        topology, subject = self.topology, f"{device}:{port}" if port else device
        try:
            owner = topology.device_id(device)
            drained = np.array([topology.port_id(device, port)]) if port else topology.ports_of(owner)
        except InputError:
            return _unknown(subject, "it is not in the topology, so the effect is unknown.")
        drain = _Drain(topology, gbps, down, drained)
        at_hosts = drain.ports[topology.is_host[topology.port_device[drain.ports]]]
        ranks = self._placed_on(at_hosts, placement, now_ns) if len(at_hosts) and placement is not None else None
        if ranks and (lost := ranks.ranks_lost(at_hosts, down)):
            jobs, (job, rank) = listed(dict.fromkeys(job for job, _ in lost), 3), lost[0]
            return _unsafe(subject, f"it stops {jobs}, as rank {rank} of {job} has no other link.")
        if topology.is_host[owner] and not port:
            return DrainVerdict(None, f"Draining {subject} stops the ranks on that host, and adds no load elsewhere.")
        if not len(drain.ports):
            return DrainVerdict(True, f"Draining {subject} changes no load, as it is already down.")
        takers = {lower: drain.remaining(lower) for lower in drain.devices_below(owner if port is None else None)}
        if stranded := [lower for lower, left in takers.items() if not len(left)]:
            return _cut_off(topology, subject, stranded, single_link=port is not None)
        if port and topology.is_host[host := next(iter(takers))]:
            if parted := drain.out_of_reach(host, takers[host], self.islands(down)):
                others = plural(parted, "other host")
                return _unsafe(subject, f"it is the only way from {topology.names[host]} to {others}.")
        elif parted := drain.hosts_parted(self.islands):
            hosts = plural(parted, "host")
            return _unsafe(subject, f"it would split the fabric, parting {hosts} from the others.")
        for lower, left in takers.items():
            drain.move(drain.ports[topology.port_device[drain.ports] == lower], left)
        if port is None:
            drain.follow_hosts(owner, list(takers))
        if not averaged:
            return drain.verdict(subject, None)
        unplaced = at_hosts[~ranks.hosts[topology.port_device[at_hosts]]] if ranks else at_hosts
        idle = np.maximum(gbps(unplaced), gbps(unplaced ^ 1)) <= _IDLE * topology.speed_gbps[unplaced]
        return drain.verdict(subject, max(map(drain.most_burst, takers), default=1.0), unplaced[~idle])

    def _placed_on(self, ports: Ints, placement: pl.DataFrame, now_ns: int) -> Placed:
        """Only the ranks of these ports' hosts, as those of a large fabric would hold up an alert for a second."""
        hosts = self.topology.devices[np.unique(self.topology.port_device[ports])]
        here = pl.col("host").is_in(pl.concat([hosts["device"], hosts["node"]]).implode())
        jobs = placement.filter(pl.col("job").is_in(pl.col("job").filter(here).implode()))
        return Placed.of(self.topology, running_at(jobs, now_ns).filter(here))

    def islands(self, down: Mask) -> Ints:
        topology, ports = self.topology, np.flatnonzero(down)
        broken = ports[~(topology.is_host[topology.port_device[ports]] | topology.is_host[topology.peer_device[ports]])]
        if self._broken is None or not np.array_equal(broken, self._broken):
            self._broken, self._islands = broken, islands(topology.port_device, topology.is_host, down)
        return self._islands


def _safe(subject: str, reason: str) -> DrainVerdict:
    return DrainVerdict(True, f"Draining {subject} is safe: {reason}")


def _unsafe(subject: str, reason: str) -> DrainVerdict:
    return DrainVerdict(False, f"Draining {subject} is not safe: {reason}")


def _unknown(subject: str, reason: str) -> DrainVerdict:
    return DrainVerdict(None, f"Draining {subject} may not be safe: {reason}")


def _cut_off(topology: Topology, subject: str, stranded: list[int], single_link: bool) -> DrainVerdict:
    first = topology.names[stranded[0]]
    if single_link and topology.is_host[stranded[0]]:
        effect = f"takes the only live link of {first}, so the ranks there stop, if it has any"
        return DrainVerdict(None, f"Draining {subject} {effect}.")
    others = f" and {len(stranded) - 1} more" if len(stranded) > 1 else ""
    return _unsafe(subject, f"{first}{others} would be left with no way into the fabric.")


class _Drain:
    def __init__(self, topology: Topology, gbps: Callable[[Ints], Floats], down: Mask, drained: Ints) -> None:
        self._topology, self._gbps, self._down = topology, gbps, down
        live = self._live(drained)
        self._links = set((live >> 1).tolist())
        self.ports = np.array([2 * link + end for link in sorted(self._links) for end in (0, 1)], np.int64)
        self._added: dict[int, float] = {}

    def devices_below(self, drained_device: int | None) -> list[int]:
        """The lower ends of the drained links. Between equals, both ends are."""
        topology = self._topology
        lower = topology.port_device[self.ports[self._rise(self.ports) >= 0]]
        return sorted(set(lower.tolist()) - {drained_device})

    def out_of_reach(self, host: int, remaining: Ints, island: Ints) -> int:
        """How many hosts this one reaches over its drained link, and over none that remains."""
        topology, kept = self._topology, np.zeros(len(island), np.bool_)
        kept[island[topology.peer_device[remaining]]] = True
        lost = island[topology.peer_device[self.ports[topology.port_device[self.ports] == host][0]]]
        if kept[lost]:
            return 0
        hosts = self._hosts_on(island == lost)
        return int(np.count_nonzero(~np.isin(hosts, self._hosts_on(kept[island]))))

    def _hosts_on(self, switches: Mask) -> Ints:
        topology = self._topology
        beyond = topology.peer_device[self._live(members_of(topology.adjacency, np.flatnonzero(switches)))]
        return distinct(beyond[topology.is_host[beyond]])

    def hosts_parted(self, islands_now: Callable[[Mask], Ints]) -> int:
        """How many fewer hosts the largest island of switches joins afterwards."""
        if len(self.ports) == 2 and self._has_detour(int(self.ports[0])):
            return 0
        topology, after = self._topology, self._down.copy()
        after[self.ports] = True
        joined = self._most_joined(islands_now(self._down), self._down)
        return joined - self._most_joined(islands(topology.port_device, topology.is_host, after), after)

    def _most_joined(self, island: Ints, down: Mask) -> int:
        topology = self._topology
        ports = np.flatnonzero(topology.is_host[topology.port_device] & ~down)
        ports = ports[~down[ports ^ 1]]
        pairs = distinct(topology.port_device[ports] * len(island) + island[topology.peer_device[ports]])
        return int(np.bincount(pairs % len(island)).max(initial=0))

    def _has_detour(self, port: int) -> bool:
        """Whether a link between switches has a short way round. Nearly all do, and that saves walking the fabric."""
        ends = self._topology.port_device[[port, port ^ 1]]
        near, far = (self._next_switches(end) for end in ends)
        return ends[1] in near or any(far & {one, *self._next_switches(one)} for one in islice(near, _DETOURS_TRIED))

    def _next_switches(self, device: int) -> set[int]:
        ports = self._live(self._topology.ports_of(device))
        beyond = self._topology.peer_device[ports[ports >> 1 != self.ports[0] >> 1]]
        return set(beyond[~self._topology.is_host[beyond]].tolist())

    def remaining(self, device: int) -> Ints:
        """The links that can take over: those that lead up, else those that lead sideways or, for a spine, down."""
        topology = self._topology
        own = topology.ports_of(device)
        drained = np.array([link in self._links for link in (own >> 1).tolist()], np.bool_)
        lost_uplink, left = (self._rise(own[drained]) > 0).any(), self._live(own[~drained])
        left = left[~topology.is_host[topology.peer_device[left]]]
        rise = self._rise(left)
        for choice in (rise > 0, rise == 0) if lost_uplink else (rise == 0, rise != 0):
            if choice.any():
                return left[choice]
        return left[:0]

    def move(self, lost: Ints, takers: Ints) -> None:
        """The far end still gets its share of the traffic towards here while it has a parallel link to send it on."""
        peer = self._topology.peer_device
        rises = self._rise(lost) > 0
        parallel = (peer[lost][:, None] == peer[takers]).any(axis=1)
        self._spread(lost[rises | ~parallel], takers)
        self._spread(lost[rises & ~parallel] ^ 1, takers ^ 1)
        for port, rising in zip(lost[parallel], rises[parallel], strict=True):
            # Between equals, each end moves its own direction.
            self._spread(np.array([port ^ rising]), takers[peer[takers] == peer[port]] ^ rising)

    def _spread(self, lost: Ints, takers: Ints) -> None:
        if not len(lost):
            return
        gbps = float(self._gbps(lost).sum())
        for taker in takers.tolist():
            self._added[taker] = self._added.get(taker, 0.0) + gbps / len(takers)

    def follow_hosts(self, leaf: int, below: list[int]) -> None:
        """A drained leaf's traffic to and from the spines goes with its hosts to their other leaves."""
        topology = self._topology
        hosts = [device for device in below if topology.is_host[device]]
        if not hosts:
            return
        partners = np.unique(topology.peer_device[np.concatenate([self.remaining(host) for host in hosts])])
        own = self.ports[topology.port_device[self.ports] == leaf]
        uplinks = np.setdiff1d(self._live(np.concatenate([topology.ports_of(one) for one in partners])), self.ports)
        for flip in (0, 1):
            self._spread(own[self._rise(own) > 0] ^ flip, uplinks[self._rise(uplinks) > 0] ^ flip)

    def most_burst(self, device: int) -> float:
        """The most by which the traffic on a device's links upwards can exceed its average.

        That traffic crosses the links below it, or a host's own, and none of those can exceed its line rate.
        """
        topology = self._topology
        own = self._live(topology.ports_of(device))
        rise, bursts = self._rise(own), [1.0]
        up, below = own[rise >= 0], own if topology.is_host[device] else own[rise < 0]
        for flip in (0, 1):
            carried = float(np.nansum(self._gbps(up ^ flip)))
            mean, line = self._gbps(below ^ flip ^ (not topology.is_host[device])), topology.speed_gbps[below]
            from_elsewhere = carried > 2 * mean.sum() + _IDLE * line.sum()
            if from_elsewhere or np.isnan(line).any():
                return np.inf
            # At worst it comes from those that are idle for most of the time, and from all that do not report.
            mean, line = np.nan_to_num(mean), np.where(mean < _IDLE * line, mean, line)
            order = np.argsort(mean / np.maximum(line, 1e-30))
            peak = np.interp(carried, np.cumsum([0, *mean[order]]), np.cumsum([0, *line[order]]))
            bursts += [float(peak) / carried] if carried else []
        return max(bursts)

    def verdict(self, subject: str, burst: float | None, unplaced: Ints | None = None) -> DrainVerdict:
        """`burst` is the most by which the peak exceeds the rates; None if they are the peak.

        A rank may depend on any of the `unplaced` ports.
        """
        topology = self._topology
        ports = np.array(list(self._added), np.int64)
        if not len(ports):
            return _safe(subject, "no other device depends on it.")
        before = self._gbps(ports) / topology.speed_gbps[ports]
        after = before + np.array(list(self._added.values())) / topology.speed_gbps[ports]
        worst = int(np.argmax(np.fmax(after, -1)))
        if np.isnan(after).any() and not after[worst] > 1:
            return _unknown(subject, "other links remain, but the load of some is unknown.")
        when = "while jobs communicate" if burst is None else "on average"
        change = f"from {before[worst]:.0%} to {after[worst]:.0%} of line rate {when}"
        where = ":".join(topology.port_name(ports[worst]))
        if round(after[worst], 6) > 1:
            overload = f"{where} would go {change}, so transfers would slow"
            return DrainVerdict(False, f"Draining {subject} is not safe at this load: {overload}.")
        if unplaced is not None and len(unplaced):
            doubt = f"no placement says whether a rank depends on {':'.join(topology.port_name(unplaced[0]))}"
            return _unknown(subject, f"{doubt}. If none does, {where} goes {change}.")
        peak = after[worst] and after[worst] * (burst or 1)
        if round(peak, 6) <= 1:
            bound = "" if burst is None else f", and to at most {peak:.0%} while jobs communicate"
            return _safe(subject, f"the busiest link that takes over, {where}, goes {change}{bound}.")
        return _unknown(
            subject,
            f"{where} would go {change}, and its peak is unknown"
            f"{f', but could be {peak:.0%}' if np.isfinite(peak) else ''}. `fabricscope whatif --fail` works that out "
            "from job timings, or from --demand or --load.",
        )

    def _live(self, ports: Ints) -> Ints:
        return ports[~(self._down[ports] | self._down[ports ^ 1])]

    def _rise(self, ports: Ints) -> Ints:
        topology = self._topology
        return topology.tier[topology.peer_device[ports]] - topology.tier[topology.port_device[ports]]
