"""Predicted against simulated load after a failure, on presets that spray.

The prediction sees only the telemetry from before the failure. It is compared with the rate that each port then
reaches in the simulator while the job communicates.

    python -m benchmarks.prediction
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.settings import Routing
from fabricscope.analytics.capacity.study import Study
from fabricscope.ingest.counters.stream import TableStream
from fabricscope.ingest.store import Store
from fabricscope.model.schema import Batch
from fabricscope.model.tables import TABLES
from fabricscope.model.topology import Topology
from fabricscope.model.units import SECOND
from fabricscope.synth.scenario import build_scenario
from fabricscope.synth.simulation import Simulation

FAILS_AT_S, ENDS_AT_S = 3, 5


class Case(NamedTuple):
    preset: str
    fault: dict[str, str]
    failover: str = "host"
    op: str = "all_reduce"
    placement: str = "scattered"


CASES = [
    Case("leaf-spine", {"kind": "switch_down", "device": "spine1"}),
    Case("leaf-spine", {"kind": "link_down", "device": "leaf0", "port": "p9"}, op="all_to_all"),
    Case("three-tier", {"kind": "switch_down", "device": "core0"}, placement="striped"),
    Case("three-tier", {"kind": "switch_down", "device": "spine2"}),
    Case("flat-planar", {"kind": "plane_down", "plane": "3"}),
    Case("multi-plane", {"kind": "switch_down", "device": "leaf1"}, op="all_to_all"),
    Case("dual-plane", {"kind": "link_down", "device": "host3", "port": "p1"}, "fabric"),
    Case("dual-plane", {"kind": "switch_down", "device": "leaf0"}, "fabric"),
]


def store_of(path: Path, static: Batch, telemetry: Batch) -> Store:
    store = Store.create(path)
    for name, rows in static.items():
        store.upsert(name, rows)
    for name, rows in telemetry.items():
        stream = TableStream(TABLES[name], store.topology(), store)
        stream.take(rows)
        stream.detach().write()
    return store


def busiest_samples(topology: Topology, ports: pl.DataFrame) -> np.ndarray:
    """Each port's utilisation in the samples that lie wholly within a communication phase."""
    gbps = 8 * pl.col("tx_bytes").diff() / pl.col("ts_ns").diff()
    rates = ports.sort("ts_ns").group_by("device", "port").agg(gbps=gbps.quantile(0.9))
    found = topology.ports.join(rates, on=["device", "port"], how="left", maintain_order="left")
    return found["gbps"].fill_null(0).to_numpy() / topology.speed_gbps


def compare(case: Case, folder: Path, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Utilisation by port: before the failure, predicted, and simulated."""
    # The simulator reports what links carry, which is the offered load only while none is full.
    job = {
        "name": "job",
        "compute": "150ms",
        "efficiency": 0.4,
        "collectives": [{"op": case.op, "at_line_rate": "50ms"}],
    }
    scenario = {
        "topology": case.preset,
        "duration": f"{ENDS_AT_S}s",
        "sample_interval": "50ms",
        "routing": {"balance": "spray", "bond": "spray", "failover": case.failover},
        "placement": case.placement,
        "jobs": [job],
        "faults": [{**case.fault, "start": f"{FAILS_AT_S}s"}],
    }
    simulation = Simulation(build_scenario(scenario), seed)
    store = store_of(folder, simulation.static, simulation.advance((FAILS_AT_S * 10 - 1) * SECOND // 10))
    study = Study.from_store(store, routing=Routing.model_validate({"failover": case.failover}))
    if "plane" in case.fault:
        predicted = study.after(planes=[case.fault["plane"]])
    else:
        predicted = study.after([":".join(case.fault[key] for key in ("device", "port") if key in case.fault)])
    simulation.advance(SECOND // 2)
    simulated = busiest_samples(study.topology, simulation.advance(ENDS_AT_S * SECOND)["ports"])
    return study.now.port_utilization, np.nan_to_num(predicted.port_utilization), simulated


def main() -> None:
    print("preset       failure       collective   busiest: before predicted simulated  error   worst link's error")
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            before, predicted, simulated = compare(case, Path(folder))
        failure = " ".join(value for key, value in case.fault.items() if key != "kind")
        failure = f"plane {failure}" if "plane" in case.fault else failure
        print(
            f"{case.preset:12} {failure:13} {case.op:20} {before.max():7.1%} {predicted.max():9.1%} "
            f"{simulated.max():9.1%} {predicted.max() / simulated.max() - 1:+6.1%}   "
            f"{np.abs(predicted - simulated).max() / simulated.max():.1%} of the busiest"
        )


if __name__ == "__main__":
    main()
