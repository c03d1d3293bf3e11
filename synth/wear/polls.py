"""Flaws of polling: a second collector, late time stamps, cached readings and missed polls."""

from typing import NamedTuple

import numpy as np

from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.synth.wear.part import WornPart
from fabricscope.synth.world import World

SECOND_COLLECTOR_BEHIND = (0.05, 0.5)  # like the next, in intervals
LATEST_STAMP = 0.5


class Flaws(NamedTuple):
    """Of each device, in one poll."""

    missed: Mask
    cached: Mask
    stamped_late_ns: Ints


class Polls:
    def __init__(self, world: World, n_devices: int, interval_ns: int) -> None:
        self._wear, self._rng, self._interval_ns = world.spec.wear, world.rng("worn polls"), interval_ns
        topology = world.topology
        reporting = np.flatnonzero(~topology.is_host | world.spec.telemetry.hosts)
        doubled = self._rng.permutation(reporting)[: int(np.ceil(self._wear.doubled_polls * len(reporting)))]
        self.collectors: dict[int, Mask] = {0: np.ones(n_devices, np.bool_)}
        """The devices of each collector, by how far it is behind the first."""
        if len(doubled):
            behind_ns = int(np.ceil(self._rng.uniform(*SECOND_COLLECTOR_BEHIND) * interval_ns))
            self.collectors[behind_ns] = np.isin(np.arange(n_devices), doubled)
        self.parts = [WornPart("doubled_polls", topology.names[device]) for device in sorted(doubled)]
        self._previous: dict[str, Floats] = {}

    def draw(self) -> Flaws:
        wear = self._wear
        missed, cached, late, by = self._rng.random((4, len(self.collectors[0])))
        late_ns = (late < wear.late_polls) * by * LATEST_STAMP * self._interval_ns
        return Flaws(missed < wear.missed_polls, cached < wear.cached_polls, late_ns.astype(np.int64))

    def answer(self, table: str, values: Floats, polled: Mask, cached: Mask) -> Floats:
        """`values`, but for the `cached` series, which repeat what they last said. NaN is what was not asked for."""
        if not self._wear.cached_polls:
            return values
        previous, asked = self._previous.get(table, values), ~np.isnan(values)
        values = np.where(cached & asked & ~np.isnan(previous), previous, values)
        self._previous[table] = np.where(polled & asked, values, previous)
        return values
