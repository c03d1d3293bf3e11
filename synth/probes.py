"""Latency probes, which wait in the same queues as the jobs' traffic."""

import numpy as np
import polars as pl

from fabricscope.model.tables import PROBES
from fabricscope.model.topology import Floats
from fabricscope.synth.engine import state
from fabricscope.synth.routes import Flow
from fabricscope.synth.world import World

HOST_STACK_NS = 4000


class Prober:
    def __init__(self, world: World) -> None:
        self._world, self._settings, self._rng = world, world.spec.probes, world.rng("probes")
        hosts = world.hardware.hosts
        # Each sender has its own distance, so that near and far pairs, and pairs of sites, are all covered.
        count = min(self._settings.pairs, len(hosts))
        first = self._rng.permutation(len(hosts))[:count]
        self._src, self._dst = (
            hosts[first],
            hosts[(first + np.linspace(1, len(hosts) // 2, count).astype(int)) % len(hosts)],
        )
        self._routed = -1
        self._held, self._probed_ns = np.zeros(len(world.network.queues)), 0
        self._samples: list[tuple[int, Floats]] = []
        if count:
            world.after(self._settings.interval, self._probe)

    def _route(self) -> None:
        world, owners, queues = self._world, [], []
        self._base = np.full(len(self._src), float(HOST_STACK_NS))
        for pair, ends in enumerate(zip(self._src.tolist(), self._dst.tolist(), strict=True)):
            for a, b in (ends, ends[::-1]):
                route = world.router.route(2**40 + pair, Flow(a, b, 0, 0), single=True)
                self._base[pair] += route.delay_ns if route.cells and route.cells[-1][2] == state.DELIVERED else np.inf
                queues += [queue for _, queue, _, _ in route.cells]
                owners += [pair] * len(route.cells)
        self._owners, self._queues = np.array(owners, np.int64), np.array(queues, np.int64)
        self._routed = world.routing_version

    def _probe(self) -> None:
        world, network = self._world, self._world.network
        if self._routed != world.routing_version:
            self._route()
        queues, ports = self._queues, self._queues // network.classes
        held = network.counters[:, state.HELD_NS].copy()
        open_share = 1 - (held - self._held)[queues] / (world.now_ns - self._probed_ns)
        self._held, self._probed_ns = held, world.now_ns
        ahead = world.clock.depth[queues] * ~network.queues["at_host"][queues] + world.hardware.packet
        lost = (open_share < 1e-6) | ~world.up[ports] | world.tripped[queues]
        lost |= self._rng.random(len(ports)) < network.ports["corruption"][ports]
        wait = np.where(lost, np.inf, ahead / (world.true_rate[ports] * open_share.clip(1e-6)))
        rtt = self._base + np.bincount(self._owners, wait, len(self._src)) + self._rng.exponential(300, len(self._src))
        self._samples.append((world.now_ns, np.where(rtt > self._settings.timeout, np.nan, rtt)))
        world.after(self._settings.interval, self._probe)

    def take_rows(self, epoch_ns: int) -> pl.DataFrame:
        samples, self._samples = self._samples, []
        if not samples:
            return PROBES.empty()
        times, rtts = zip(*samples, strict=True)
        names = self._world.topology.devices["device"]
        rows = {
            "ts_ns": np.repeat(times, len(self._src)) + epoch_ns,
            "src": names.gather(np.tile(self._src, len(times))),
            "dst": names.gather(np.tile(self._dst, len(times))),
            "rtt_ns": pl.Series(np.concatenate(rtts).round(), nan_to_null=True),
        }
        return PROBES.complete(pl.DataFrame(rows))
