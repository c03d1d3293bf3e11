"""What shares the fabric with training: storage, inference, heartbeats, and flows replayed from a file."""

from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import polars as pl

from fabricscope.model.errors import InputError
from fabricscope.model.topology import Ints
from fabricscope.model.units import MS, SECOND
from fabricscope.synth import spec
from fabricscope.synth.routes import Flow
from fabricscope.synth.world import ENDLESS, World

STREAM_WINDOW_BYTES = 64 * 2**20


class Habit(NamedTuple):
    pattern: Literal["ring", "fan_in", "save", "feed"]
    """Spare hosts in a ring; spare hosts all to one; job hosts each to a spare one; or the reverse."""
    traffic_class: str
    """Used if the scenario has a class of this name."""
    senders: int
    load: float
    burst: int | None = None
    every: int | None = None


HABITS = {
    "heartbeat": Habit("ring", "control", 8, 1e-5),
    "replication": Habit("ring", "storage", 4, 0.15),
    "inference": Habit("ring", "inference", 4, 0.3, 20 * MS, 400 * MS),
    "rebuild": Habit("fan_in", "storage", 4, 1.0, 500 * MS, 10 * SECOND),
    "checkpoint": Habit("save", "storage", 16, 1.0, 300 * MS, 20 * SECOND),
    "data_loading": Habit("feed", "storage", 16, 0.005),
    "incast": Habit("fan_in", "", 6, 1.0, 2 * MS, 5 * SECOND),
}


def class_index(world: World, name: str) -> int:
    return list(world.spec.classes).index(name) if name in world.spec.classes else 0


class Stream:
    """One entry of `traffic`: endless, or in bursts that come a little irregularly."""

    def __init__(self, world: World, index: int, settings: spec.Traffic, busy: Ints, spare: Ints) -> None:
        self._world, self._rng, self._end = world, world.rng(f"traffic {index}"), settings.end
        habit = HABITS[settings.kind]
        burst, load = settings.burst or habit.burst, settings.load or habit.load
        self._every = settings.every or habit.every or 10 * (burst or 0)
        kind = class_index(world, settings.traffic_class or habit.traffic_class)
        pairs = self._pairs(habit, settings.senders or habit.senders, busy, spare)
        rate = world.hardware.host_rate
        flows = [Flow(a, b, load * rate[a] * burst if burst else ENDLESS, load * rate[a], kind) for a, b in pairs]
        self.transfer = world.add_transfer(flows, STREAM_WINDOW_BYTES)
        world.at(settings.start + self._rng.uniform(0, 0.2) * self._every, self._burst)
        if settings.end is not None and not burst:
            world.at(settings.end, partial(world.wind_down, self.transfer))

    def _pairs(self, habit: Habit, senders: int, busy: Ints, spare: Ints) -> list[tuple[int, int]]:
        hosts = self._rng.permutation(spare if len(spare) >= 2 else self._world.hardware.hosts).tolist()
        if habit.pattern == "fan_in":
            others = [host for host in self._rng.permutation(busy).tolist() if host not in hosts]
            return [(host, hosts[0]) for host in (hosts[1:] + others)[:senders]]
        if habit.pattern != "ring" and len(busy) and len(spare) >= 2:
            pairs = [(host, hosts[rank % len(hosts)]) for rank, host in enumerate(busy[:senders].tolist())]
            return pairs if habit.pattern == "save" else [(b, a) for a, b in pairs]
        ring = hosts[: max(2, senders)]
        return list(zip(ring, ring[1:] + ring[:1], strict=True))

    def _burst(self) -> None:
        world = self._world
        if self._end is None or world.now_ns < self._end:
            again = world.now_ns + self._every * self._rng.uniform(0.8, 1.2)
            world.start(self.transfer, partial(world.at, again, self._burst))


class Replay:
    """Flows that are given one by one, each at its own time."""

    def __init__(self, world: World, table: pl.DataFrame, epoch_ns: int) -> None:
        self._world, self._table = world, table
        self._fct_ns: list[int | None] = [None] * table.height
        for row, given in enumerate(table.iter_rows(named=True)):
            try:
                flow = self._flow(given["src"], given["dst"], given["bytes"], given["path"])
                if given["start_ns"] < epoch_ns:
                    raise InputError(f"it starts before epoch_ns, which is {epoch_ns}; set epoch_ns to match the flows")
            except InputError as error:
                raise InputError(f"flows: flow {given['flow']}: {error}") from None
            start = given["start_ns"] - epoch_ns
            transfer = world.add_transfer([flow])
            world.at(start, partial(world.start, transfer, partial(self._finish, row, transfer, start), repeats=False))

    def _flow(self, src: str, dst: str, size: int, path: str | None) -> Flow:
        topology = self._world.topology
        a, b = topology.device_id(src), topology.device_id(dst)
        if a == b or not (topology.is_host[a] and topology.is_host[b]):
            raise InputError(f"src and dst must be two hosts, not {src} and {dst}")
        hops = tuple(topology.device_id(name.strip()) for name in path.split(">")) if path else ()
        if hops and (
            hops[0] != a or hops[-1] != b or len(set(hops)) < len(hops) or topology.is_host[list(hops[1:-1])].any()
        ):
            raise InputError(f"its path must lead from {src} to {dst} through switches, each once")
        for here, there in pairwise(hops):
            if there not in topology.peer_device[topology.ports_of(here)]:
                raise InputError(f"its path needs a link from {topology.names[here]} to {topology.names[there]}")
        return Flow(a, b, size, self._world.hardware.host_rate[a], path=hops)

    def _finish(self, row: int, transfer: int, start_ns: int) -> None:
        world = self._world
        delay = world.mean_delay_ns(transfer)
        hops = world.routes[world.flows_of(transfer)[0]].hops
        # Each hop out has already cost a tick, and the last acknowledgement has yet to come back.
        self._fct_ns[row] = round(world.now_ns - start_ns + max(0.0, delay - hops * world.network.tick_ns) + delay)

    def table(self) -> pl.DataFrame:
        """The flows, with `fct_ns` for those that have ended."""
        return self._table.with_columns(fct_ns=pl.Series(self._fct_ns, dtype=pl.Int64))
