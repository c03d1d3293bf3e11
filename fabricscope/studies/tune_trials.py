"""One run of the simulator with one set of ECN thresholds, on a scenario or on a replica of a store's bursts."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Protocol

import numpy as np
import polars as pl

from fabricscope.analytics.audit import Subject
from fabricscope.analytics.audit.rules.thresholds import pause_bytes
from fabricscope.analytics.capacity.workload.burstiness import Burstiness
from fabricscope.model.errors import InputError
from fabricscope.model.tables import COLLECTIVES, COMPUTE, SWITCH_SETTINGS
from fabricscope.model.units import MS, US
from fabricscope.synth.outcome import outcome_of
from fabricscope.synth.scenario import Scenario, build_scenario
from fabricscope.synth.simulation import Simulation


@dataclass(frozen=True)
class Thresholds:
    kmin_bytes: int
    kmax_bytes: int
    pmax: float


@dataclass(frozen=True)
class Result:
    tail_ns: float
    """P99 of the time that transfers took."""
    paused_ns: float
    """Summed over all queues."""
    throughput_gbps: float
    peak_bytes: float
    dropped_packets: float

    @classmethod
    def mean(cls, results: Sequence["Result"]) -> "Result":
        return cls(*np.mean([astuple(result) for result in results], axis=0).tolist())


class Workload(Protocol):
    @property
    def duration_ns(self) -> int: ...

    def run(self, thresholds: Thresholds, seed: int) -> Result: ...


def _simulate(scenario: Scenario, thresholds: Thresholds | None, seed: int) -> tuple[Simulation, list[float]]:
    """The finished simulation, and the transfer time of each of its collectives, which leaves out waiting."""
    if thresholds:
        switch = scenario.spec.switch.model_copy(update=vars(thresholds))
        scenario = replace(scenario, spec=scenario.spec.model_copy(update={"switch": switch}))
    simulation, timings = Simulation(scenario, seed), [COLLECTIVES.empty()]
    while not simulation.done:
        timings.append(simulation.advance(10 * simulation.comfortable_step_ns).get(COLLECTIVES.name, timings[0]))
    ended = pl.concat(timings).filter(pl.col("op") != COMPUTE).drop_nulls("duration_ns")
    return simulation, ended.group_by(COLLECTIVES.keys[:-1]).agg(pl.col("duration_ns").min())["duration_ns"].to_list()


def _completion_ns(simulation: Simulation) -> np.ndarray:
    """Of each replayed flow. One that has not ended counts for as long as it has run."""
    flows = simulation.flows
    if flows is None:
        return np.zeros(0)
    return flows.select(pl.coalesce("fct_ns", simulation.now_ns - pl.col("start_ns")))["fct_ns"].to_numpy()


class ScenarioWorkload:
    """The scenario itself. Its own thresholds may differ by port speed, so they run untouched."""

    def __init__(self, scenario: Scenario) -> None:
        spec = scenario.spec
        if (
            spec.transport.congestion_control != "dcqcn"
            or spec.transport.flow_control == "credits"
            or not spec.switch.ecn
        ):
            raise InputError(f"{scenario.name}: it does not run DCQCN on ECN marks, so it has no thresholds to tune")
        if not spec.jobs and scenario.flows is None:
            raise InputError(f"{scenario.name}: it has neither jobs nor flows, so it has no tail to improve")
        self._scenario, self.duration_ns = scenario, spec.duration
        self.queue = next(iter(spec.classes.values())).queue
        settings = Simulation(scenario).static[SWITCH_SETTINGS.name]
        queues = Subject(scenario.topology, settings).queues.filter(queue=self.queue)
        commonest = queues.group_by("kmin_bytes", "kmax_bytes", "pmax").len().sort("len", "kmax_bytes").drop("len")
        self.current = Thresholds(*commonest.row(-1))
        self.ceiling_bytes = pause_ceiling(queues)
        self.several_speeds = queues["gbps"].n_unique() > 1

    def run(self, thresholds: Thresholds, seed: int) -> Result:
        simulation, transfers = _simulate(self._scenario, None if thresholds == self.current else thresholds, seed)
        times = [*transfers, *_completion_ns(simulation)] or [self.duration_ns]
        outcome = outcome_of(simulation)
        tail = float(np.quantile(times, 0.99))
        return Result(tail, outcome.paused_ns, outcome.delivered_gbps, outcome.peak_bytes, outcome.dropped_packets)


def pause_ceiling(queues: pl.DataFrame) -> float | None:
    """The least depth at which any of these lossless queues pauses when its whole switch is congested."""
    ports = pl.col("port").n_unique().over("device", "pool")
    return queues.filter(pfc=True).select(pause_bytes(pl.col("alpha"), pl.col("buffer_bytes"), ports).min()).item()


@dataclass(frozen=True)
class Replica:
    """One switch port that takes a bulk transfer and bursts from several senders, who also feed a bystander each.

    Marking too early slows the bulk transfer and the bursts. Marking too late pauses the senders, and so the
    bystanders, as it would the rest of a fabric.
    """

    seen: Burstiness
    switch: dict[str, float]
    """Scenario keys for the buffer, where the store knows them."""
    senders: int
    """Each burst has between half of this many and all."""
    burst_ns: int
    """How long each sender's part typically takes at line rate."""

    _BURSTS = 24

    @property
    def _period_ns(self) -> int:
        return max(2 * MS, 6 * self.senders * self.burst_ns)

    @property
    def duration_ns(self) -> int:
        return (self._BURSTS + 2) * self._period_ns

    def run(self, thresholds: Thresholds, seed: int) -> Result:
        hosts = 2 * self.senders + 2
        shape = {"hosts": hosts, "hosts_per_leaf": hosts, "host_gbps": self.seen.speed_gbps, "spines": 1}
        timing = {"epoch_ns": 0, "duration": f"{self.duration_ns}ns", "sample_interval": f"{self.duration_ns}ns"}
        scenario = build_scenario({"topology": {"preset": "leaf-spine", **shape}, "switch": self.switch, **timing})
        flows = self._flows(np.random.default_rng(seed))
        simulation, _ = _simulate(replace(scenario, flows=flows), thresholds, seed)
        took, burst = _completion_ns(simulation), (flows["kind"] == "burst").to_numpy()
        throughput = 8 * flows["bytes"].to_numpy()[~burst].sum() / took[~burst].sum()
        outcome = outcome_of(simulation)
        tail = float(np.quantile(took[burst], 0.99))
        return Result(tail, outcome.paused_ns, float(throughput), outcome.peak_bytes, outcome.dropped_packets)

    def _flows(self, rng: np.random.Generator) -> pl.DataFrame:
        rate, period = self.seen.speed_gbps / 8, self._period_ns
        rows: list[tuple[str, int, int, float, float]] = []
        # The port is as busy as the measured ones, but always has some bulk traffic and some rest.
        bulk_ns = min(max(self.seen.utilization, 0.1), 0.5) * period
        for number in range(self._BURSTS):
            begin = number * period
            rows.append(("bulk", 1, 0, rate * bulk_ns, begin))
            start = begin + rng.uniform(0, 0.5) * period
            senders = rng.permutation(self.senders)[: rng.integers(math.ceil(self.senders / 2), self.senders + 1)]
            size = rate * self.burst_ns * rng.uniform(0.5, 1.5)
            rows += [("burst", 2 + sender, 0, size, start + rng.uniform(0, 2 * US)) for sender in senders]
            rows.append(("bystander", 2 + senders[0], 2 + self.senders + senders[0], 2 * size, start))
        named = [
            (str(number), kind, f"host{src}", f"host{dst}", max(1, int(size)), int(start))
            for number, (kind, src, dst, size, start) in enumerate(rows)
        ]
        table = pl.DataFrame(named, ["flow", "kind", "src", "dst", "bytes", "start_ns"], orient="row")
        return table.with_columns(path=pl.lit(None, pl.String))


# From mild to fierce: first longer bursts, and once DCQCN has time to end them, more senders.
_LADDER = (
    *((2, round(US * 2 ** (step / 2))) for step in range(-2, 8)),
    *((senders, 12 * US) for senders in (3, 4, 5)),
    *((6, round(12 * US * 2 ** (step / 2))) for step in range(8)),
    *((senders, 150 * US) for senders in (8, 12, 16, 24, 32)),
)


def replica_of(seen: Burstiness, switch: dict[str, float], current: Thresholds, seed: int) -> tuple[Replica, float]:
    """The replica whose queue builds most nearly as deep as the measured one today, and that depth."""
    peaks: dict[int, float] = {}
    low, high = 0, len(_LADDER) - 1
    while low <= high:
        middle = (low + high) // 2
        peaks[middle] = Replica(seen, switch, *_LADDER[middle]).run(current, seed).peak_bytes
        low, high = (middle + 1, high) if peaks[middle] < seen.peak_bytes else (low, middle - 1)
    best = min(peaks, key=lambda rung: abs(math.log((peaks[rung] + 1) / (seen.peak_bytes + 1))))
    return Replica(seen, switch, *_LADDER[best]), peaks[best]
