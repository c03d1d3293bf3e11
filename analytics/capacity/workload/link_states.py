"""Whether each link is up, and its speed, from a store."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.outlook import LinkNews
from fabricscope.analytics.capacity.settings import DEFAULT_WINDOW_NS
from fabricscope.analytics.capacity.workload.counters import Window, cabled, samples
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.port_states import said_before
from fabricscope.model.keys import ABSENT, NAME, distinct
from fabricscope.model.signals import LINK_STATE
from fabricscope.model.tables import PORTS
from fabricscope.model.topology import Floats, Ints, Mask, Topology
from fabricscope.model.units import MINUTE

_COLUMNS = ["ts_ns", *LINK_STATE]
# What one end said stands against what the other says for this long, as they are polled at different moments.
_OUTDATED_NS = 3 * MINUTE


class LinkStates(NamedTuple):
    """By link."""

    gbps: Floats
    """The slower of what its ends last reported, else nominal."""
    down: Mask
    """At the end."""
    was_down: Mask
    """At any time in the window. Of a link that said nothing in it, whether it may have been."""


class _Latest:
    """The newest value that each port gave."""

    def __init__(self, n_ports: int) -> None:
        self.values, self._at_ns = np.full(n_ports, np.nan), np.zeros(n_ports, np.int64)

    def add(self, ports: Ints, values: Floats, at_ns: Ints) -> None:
        known = ~np.isnan(values)
        np.maximum.at(self._at_ns, ports[known], at_ns[known])
        newest = known & (at_ns == self._at_ns[ports])
        self.values[ports[newest]] = values[newest]

    @property
    def by_link(self) -> Floats:
        """The lower of its ends', unless that is outdated; NaN if neither gave one."""
        lead_ns = self._at_ns[::2] - self._at_ns[1::2]
        ends = zip((self.values[::2], self.values[1::2]), (-lead_ns, lead_ns), strict=True)
        return np.fmin(*(np.where(behind_ns > _OUTDATED_NS, np.nan, values) for values, behind_ns in ends))


class _Said:
    def __init__(self, n_ports: int) -> None:
        self.up, self.gbps, self.was_down = _Latest(n_ports), _Latest(n_ports), np.zeros(n_ports // 2, np.bool_)

    def add(self, batches: Iterable[tuple[Ints, pl.DataFrame]]) -> None:
        for ports, rows in batches:
            at_ns, (up, gbps) = rows["ts_ns"].to_numpy(), (rows[one].cast(pl.Float64).to_numpy() for one in LINK_STATE)
            self.up.add(ports, up, at_ns)
            self.gbps.add(ports, np.where(gbps > 0, gbps, np.nan), at_ns)
            self.was_down[ports[up == 0] >> 1] = True


def link_states(
    store: Store, topology: Topology, window: Window, news: Sequence[LinkNews] = (), later_ns: int | None = None
) -> LinkStates:
    """Some sources send a state only when it changes, so one from before the window holds until another is sent.

    With `later_ns` the speeds and states are those of that time. `news` is later still, and stands over them.
    """
    said = _Said(topology.n_ports)
    said.add(samples(store, PORTS.name, topology, window, _COLUMNS))
    untold = np.isnan(said.up.by_link)
    was_down, unknown = said.was_down.copy(), {"up": untold, "speed_gbps": np.isnan(said.gbps.by_link)}
    said.add(_earlier(store, topology, window[0], unknown))
    was_down |= said.up.by_link == 0
    if later_ns is not None and later_ns > window[1]:
        said.add(samples(store, PORTS.name, topology, (window[1] + 1, later_ns), _COLUMNS))
    states = LinkStates(np.fmin(said.gbps.by_link, topology.speed_gbps[::2]), said.up.by_link == 0, was_down)
    _tell(states, untold, topology, news)
    return states


def latest_link_states(store: Store, topology: Topology) -> LinkStates:
    _, last_ns = store.time_range(PORTS.name) or (0, AFTER_ALL)
    return link_states(store, topology, (last_ns - DEFAULT_WINDOW_NS, last_ns))


def _earlier(
    store: Store, topology: Topology, before_ns: int, unknown: dict[str, Mask]
) -> Iterator[tuple[Ints, pl.DataFrame]]:
    """What was said before, on the devices of links whose state or speed is `unknown`."""
    if states := [name for name, links in unknown.items() if links.any()]:
        lacking = distinct(topology.port_device[np.repeat(np.logical_or(*unknown.values()), 2)])
        wanted = pl.col("device").is_in(topology.devices["device"].gather(lacking).cast(NAME).implode())
        for rows in said_before(store, before_ns, states):
            yield cabled(topology, rows.filter(wanted), _COLUMNS)


def _tell(states: LinkStates, untold: Mask, topology: Topology, news: Sequence[LinkNews]) -> None:
    told = pl.DataFrame(news, {"device": pl.String, "port": pl.String, "gbps": pl.Float64}, orient="row")
    ports = topology.port_ids(told)
    links, runs_at = ports[ports != ABSENT] >> 1, told["gbps"].to_numpy()[ports != ABSENT]
    states.down[links] = False
    states.down[links[runs_at == 0]] = True
    states.was_down[links[~(runs_at > 0) & untold[links]]] = True
    np.fmin.at(states.gbps, links[runs_at > 0], runs_at[runs_at > 0])
