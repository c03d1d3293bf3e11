"""One tile of the load generator: a small fabric, simulated once, that can be read at any time before or after."""

from functools import cache

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.times import event_time
from fabricscope.model.schema import Table
from fabricscope.model.tables import COLLECTIVES, PORTS, PROBES, QUEUES
from fabricscope.model.topology import Floats, Ints
from fabricscope.synth.scenario import build_scenario
from fabricscope.synth.simulation import Simulation

TILE_PORTS, TILE_RANKS = 512, 12
TICKS_A_POLL = 10
"""The simulation is sampled this much more often than it is polled, so that each device can be read at its own time."""
TICKS = 7 * TICKS_A_POLL
FAULT_TICKS = range(5, 55)
_FIRST_STEP = 100_000


class Recording:
    """Time 0 is the simulation's start. Outside the simulated time, the healthy recording plays in a loop."""

    def __init__(self, fault: str | None, tick_ns: int) -> None:
        self._healthy, self._tick_ns = record(None, tick_ns) if fault else self, tick_ns
        simulation = Simulation(build_scenario(_scenario(fault, tick_ns)), seed=1, epoch_ns=0)
        rows = simulation.advance(simulation.duration_ns)
        self.static, self.topology = simulation.static, simulation.scenario.topology
        self.fault = simulation.truth[0] if fault else None
        self._samples = {table.name: _by_tick(table, rows[table.name]) for table in (QUEUES, PORTS)}
        steps = _whole_steps(rows[COLLECTIVES.name])
        self._events = {
            COLLECTIVES.name: steps.with_columns(event_time(COLLECTIVES)),
            PROBES.name: rows[PROBES.name].filter(pl.col("ts_ns") < TICKS * tick_ns).with_columns(event_time(PROBES)),
        }
        self._steps = steps["step"].n_unique()
        self._length_ns = {
            COLLECTIVES.name: self._events[COLLECTIVES.name]["event_ns"].max(),
            PROBES.name: TICKS * tick_ns,
        }

    def values(self, table: Table, ticks: Ints) -> Floats:
        """A row for each port, read at that port's tick; a column for each of the table's after its keys."""
        names, ports = table.names("counter", "value"), np.arange(TILE_PORTS)
        own, loop = self._samples[table.name], self._healthy._samples[table.name]
        inside = np.clip(ticks, 0, TICKS)
        laps, rest = np.divmod(ticks - inside, TICKS)
        counted = own[inside, ports] + laps[:, None] * loop[TICKS] + loop[rest, ports]
        gauges = np.where((ticks == inside)[:, None], own[inside, ports], loop[rest, ports])
        return np.where(np.isin(names, table.names("counter")), counted, gauges)

    def lap(self, table: Table) -> Floats:
        """What each port's counters gain in one healthy loop."""
        counters = np.isin(table.names("counter", "value"), table.names("counter"))
        return np.nan_to_num(self._healthy._samples[table.name][TICKS]) * counters

    def events(self, table: Table, start_ns: int, end_ns: int) -> pl.DataFrame:
        """The collectives or probes of that time. The loop joins whole steps, so a job never misses a beat."""
        loop, name = self._healthy, table.name
        own_ns, lap_ns = self._length_ns[name], loop._length_ns[name]
        before = range(start_ns // lap_ns - 1, min(0, end_ns // lap_ns + 1))
        after = range(max(0, (start_ns - own_ns) // lap_ns - 1), (end_ns - own_ns) // lap_ns + 1)
        plays = [
            *((loop, lap * lap_ns, lap * loop._steps) for lap in before),
            (self, 0, 0),
            *((loop, own_ns + lap * lap_ns, self._steps + lap * loop._steps) for lap in after),
        ]
        return pl.concat(
            source._events[name]
            .filter(pl.col("event_ns").is_between(start_ns - at_ns, end_ns - at_ns, "left"))
            .with_columns(pl.col(table.time) + at_ns, pl.col("^(seq|step)$") + _FIRST_STEP + steps)
            for source, at_ns, steps in plays
        ).drop("event_ns")


@cache
def record(fault: str | None, tick_ns: int) -> Recording:
    return Recording(fault, tick_ns)


def _scenario(fault: str | None, tick_ns: int) -> dict[str, object]:
    """16 GPUs on eight planes have 32 ports a GPU, as the largest fabric has. Brief incasts are the noise."""

    def ticks(count: float) -> str:
        return f"{round(count * tick_ns)}ns"

    lasting = {"start": ticks(FAULT_TICKS.start), "end": ticks(FAULT_TICKS.stop), "strength": 0.7}
    all_reduce = {"op": "all_reduce", "at_line_rate": ticks(0.8)}
    return {
        "topology": {"preset": "multi-plane", "planes": 8, "hosts": 16, "hosts_per_leaf": 8, "spines": 2},
        "duration": ticks(TICKS),
        "sample_interval": ticks(1),
        "placement": "striped",
        "engine": {"tick": "2us"},
        "probes": {"pairs": 2, "interval": ticks(1)},
        "jobs": [{"name": "train", "ranks": TILE_RANKS, "compute": ticks(2.5), "collectives": [all_reduce]}],
        "traffic": [{"kind": "incast", "every": ticks(20), "senders": 3}],
        "faults": [{"kind": fault, **lasting}] if fault else [],
    }


def _by_tick(table: Table, rows: pl.DataFrame) -> Floats:
    """Indexed by tick, port and column; NaN where nothing is reported. A watermark covers a whole poll."""
    names = table.names("counter", "value")
    if table is QUEUES:
        rows = rows.with_columns(pl.col("peak_bytes").rolling_max(TICKS_A_POLL, min_samples=1).over("device", "port"))
    return rows.select(pl.col(names).cast(pl.Float64)).to_numpy(order="c").reshape(TICKS + 1, TILE_PORTS, len(names))


def _whole_steps(collectives: pl.DataFrame) -> pl.DataFrame:
    ended = collectives.drop_nulls("duration_ns")
    return ended.filter(pl.len().over("step") == 2 * TILE_RANKS)
