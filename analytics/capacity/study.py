"""A fabric, its demand and its routing: what `whatif`, the dashboard and the service ask their questions of."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fabricscope.analytics.capacity.fabric import FabricState, planes_of, some_ports
from fabricscope.analytics.capacity.load import Load
from fabricscope.analytics.capacity.outlook import LinkNews
from fabricscope.analytics.capacity.ranking import Ranking, n1_utilization
from fabricscope.analytics.capacity.settings import DEFAULT_WINDOW_NS, Routing
from fabricscope.analytics.capacity.workload.bounds import Bounds, Doubt
from fabricscope.analytics.capacity.workload.counters import Window, sent_and_paused
from fabricscope.analytics.capacity.workload.demand import Demand
from fabricscope.analytics.capacity.workload.estimate import estimate
from fabricscope.analytics.capacity.workload.host_rates import IDLE
from fabricscope.analytics.capacity.workload.link_states import link_states
from fabricscope.analytics.capacity.workload.placed import running_at
from fabricscope.analytics.capacity.workload.running import newest_job, running_in
from fabricscope.analytics.capacity.workload.steadiness import steady_stretch
from fabricscope.analytics.capacity.workload.telemetry import Measured, measure, time_window
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.tables import PLACEMENT, PORTS, QUEUES
from fabricscope.model.text import listed
from fabricscope.model.topology import Topology
from fabricscope.model.units import format_time

_DEFAULT_ROUTING = Routing()


@dataclass(frozen=True, eq=False)
class Study:
    fabric: FabricState
    demand: Demand
    routing: Routing = _DEFAULT_ROUTING
    fabric_only: bool = False
    """Judge by the links between switches. Measured demand needs this: a training NIC runs at line rate by design."""
    demand_notes: tuple[str, ...] = ()
    doubt: Doubt | None = None
    """What else the demand may be."""
    measured_in: Window | None = None

    @classmethod
    def from_store(
        cls,
        store: Store,
        start_ns: int | None = None,
        end_ns: int | None = None,
        routing: Routing = _DEFAULT_ROUTING,
        topology: Topology | None = None,
    ) -> "Study":
        """The fabric as it stood at the end of that time, by default the last five minutes, with the demand then."""
        window = start, end = time_window(store, start_ns, end_ns, DEFAULT_WINDOW_NS)
        study, measured = cls.estimated(store, topology or store.topology(end_ns), window, end - start, routing)
        return replace(
            study, fabric=_in_use(store, study.fabric, window, measured if study.measured_in == window else None)
        )

    @classmethod
    def estimated(
        cls,
        store: Store,
        topology: Topology,
        window: Window,
        length_ns: int,
        routing: Routing,
        news: Sequence[LinkNews] = (),
    ) -> tuple["Study", Measured]:
        """With the demand of a steady stretch of at most that length, and with no ranks on the fabric."""
        _require_links(store, topology)
        began_ns, newest = newest_job(store, window) or (0, None)
        stretch = steady_stretch(store, topology, window, length_ns, began_ns)
        gbps, down, was_down = link_states(store, topology, stretch, news, window[1])
        fabric, measured = FabricState.of(topology, gbps, down), measure(store, topology, stretch)
        demand, doubt, notes = estimate(fabric, was_down, measured, routing)
        if stretch != window:
            since, until = map(format_time, stretch)
            notes.insert(0, f"Ports changed state in that time, so demand is from {since} to {until}.")
        if stretch[1] < began_ns:
            reason = f"{newest} began after the last time in which the links were steady"
            doubt = Doubt(reason, doubt.least if doubt else demand, None, "Ask again in a few polls")
        return cls(fabric, demand, routing, True, tuple(notes), doubt, stretch), measured

    @property
    def topology(self) -> Topology:
        return self.fabric.topology

    @property
    def planes(self) -> list[str]:
        return planes_of(self.topology)[0]

    @property
    def notes(self) -> list[str]:
        """What was assumed, and what is already wrong."""
        fabric, topology = self.fabric, self.topology
        live = np.bincount(topology.port_device, np.repeat(fabric.up, 2), topology.n_devices)
        dead = (live == 0) & (np.bincount(topology.port_device, minlength=topology.n_devices) > 1) & ~topology.is_host
        odd = {
            "Already down": ~fabric.up & ~dead[topology.port_device].reshape(-1, 2).any(axis=1),
            "Running below nominal speed": fabric.up & (fabric.gbps < topology.speed_gbps[::2]),
            "Left out, as they join two hosts or a device to itself": fabric.up & ~fabric.routable,
        }
        links = [
            f"{what}: {some_ports(topology, 2 * np.flatnonzero(mask))}." for what, mask in odd.items() if mask.any()
        ]
        if switches := topology.devices["device"].filter(dead).to_list():
            links.insert(0, f"Already down, with all their links: {listed(switches, 4)}.")
        if fabric.placed and (unmatched := fabric.placed.unmatched):
            links.append(
                f"Ranks are placed on ports that the topology lacks ({len(unmatched):,}), such as {unmatched[0]}, "
                "so losing any link of such a host is taken to stop its job."
            )
        return [*topology.notes, *links, *self.demand_notes]

    @cached_property
    def now(self) -> Load:
        return Load.of(self.fabric, self.demand, self.routing, self.fabric_only)

    @property
    def host_load(self) -> float:
        """The most that any host offers, as a share of the nominal rate of all its links."""
        topology, cluster = self.topology, self.demand.cluster
        speeds = np.nan_to_num(np.fmax(topology.speed_gbps, np.repeat(self.fabric.gbps, 2)))
        line_rate = np.bincount(topology.port_device, speeds, topology.n_devices)
        hosts = np.flatnonzero((cluster >= 0) & (line_rate > 0))
        return float((self.demand.sent_gbps[cluster[hosts]] / line_rate[hosts]).max(initial=0.0))

    def after(self, fail: Iterable[str] = (), planes: Iterable[str] = ()) -> Load:
        """The load once these devices, `device:port` links and planes have failed too."""
        broken = self.fabric.without(fail, planes)
        if (broken.up == self.fabric.up).all():
            return self.now
        return Load.of(broken, self.demand, self.routing, self.fabric_only, self.now)

    def bounds_after(self, load: Load) -> Bounds:
        """Of the utilisation of a load that `after` gave."""
        return self._bounds(
            load.utilization,
            lambda one: Load.of(load.fabric, one.demand, one.routing, one.fabric_only, self.now).utilization,
        )

    def rank(self, limit: float = math.inf) -> Ranking:
        """If even the least that the demand may be takes a link over `limit`, the most is not worked out."""
        ranking = Ranking.of(self.now)
        doubted = self._bounds(ranking.n1_utilization, lambda one: n1_utilization(one.now), limit)
        return replace(ranking, doubted=doubted)

    def _bounds(self, estimated: float, figure: Callable[["Study"], float], limit: float = math.inf) -> Bounds:
        def under(demand: Demand) -> float:
            return estimated if demand is self.demand else figure(replace(self, demand=demand))

        if (doubt := self.doubt) is None:
            return Bounds(estimated, estimated)
        least = under(doubt.least)
        most = math.inf if doubt.most is None or round(least, 2) > limit else under(doubt.most)
        return Bounds(least, max(least, most), doubt.reason, doubt.remedy)


def current_fabric(
    store: Store, start_ns: int | None = None, end_ns: int | None = None, topology: Topology | None = None
) -> FabricState:
    """The fabric with the speeds and states that its ports last reported, or as cabled if none reports."""
    topology = topology or store.topology(end_ns)
    if any(store.time_range(table.name) for table in (PORTS, QUEUES)):
        _require_links(store, topology)
        gbps, down, _ = link_states(store, topology, window := time_window(store, start_ns, end_ns, DEFAULT_WINDOW_NS))
        return _in_use(store, FabricState.of(topology, gbps, down), window)
    ranks = running_at(store.read(PLACEMENT.name), time.time_ns() if end_ns is None else end_ns)
    return FabricState.of(topology).running(ranks)


def _require_links(store: Store, topology: Topology) -> None:
    if not topology.n_ports:
        raise InputError(f"{store.location}: the store has no links; load them with --topology")


def _in_use(store: Store, fabric: FabricState, window: Window, measured: Measured | None = None) -> FabricState:
    """With its ranks, and the busy ports that no placement accounts for. `measured` saves reading that window again."""
    topology = fabric.topology
    sent = measured.sent if measured else sent_and_paused(store, topology, window)[0]
    running = measured.running if measured else running_in(store, topology, window)
    idle = np.repeat(sent.mean.reshape(-1, 2).max(axis=1) <= IDLE * fabric.gbps, 2)
    unplaced = (topology.is_host & ~running.in_placement)[topology.port_device] & ~idle
    return replace(fabric.running(running.ranks), unplaced=unplaced)
