"""One workload on several fabric designs: how fast, how calm, how much hardware, and what one failure does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fabricscope.ingest.readers import read_table
from fabricscope.model.errors import InputError
from fabricscope.model.settings import Settings
from fabricscope.model.topology import Topology
from fabricscope.synth.outcome import outcome_of
from fabricscope.synth.presets import PRESETS, preset_named
from fabricscope.synth.scenario import Scenario, build_scenario, load_scenario, parse_overrides
from fabricscope.synth.simulation import Simulation
from fabricscope.synth.spec import Fault, Routing, Shape, Transport

COPPER_REACH_M = 3
MODULE_GBPS = 800

INFINIBAND = "infiniband"
_INFINIBAND = {
    "transport": {"flow_control": "credits", "congestion_control": "none"},
    "routing.balance": "adaptive",
    "topology.oversubscription": 1,
}
DEFAULT_DESIGNS = [*(name for name in PRESETS if name != "scale-up"), INFINIBAND]
DEFAULT_WORKLOAD = {
    "topology": {"preset": "leaf-spine", "hosts": 64, "host_gbps": 400},
    "duration": "4s",
    "engine": {"tick": "2us"},
    "jobs": [{"name": "training", "compute": "100ms", "collectives": [{"op": "all_reduce", "bytes": 2 * 10**9}]}],
}
_SECTIONS: dict[str, type[Settings]] = {"topology": Shape, "routing": Routing, "transport": Transport}


@dataclass(frozen=True)
class Result:
    design: str
    gpus: int
    host_gbps: float
    switches: int
    switch_tbps: float
    """Of all switch ports. Small fabrics use small switches, so this compares better than their number."""
    optics: int
    """Transceivers of 800 Gb/s that would carry both ends of every link too long for copper."""
    hops: float | None
    step_p50_ns: float | None
    step_p99_ns: float | None
    paused_fraction: float
    """Of the time of all queues; under credits, the time spent waiting for them."""
    dropped_packets: float
    failure: str | None = None
    failed_step_p50_ns: float | None = None
    """Once routing has converged; empty if a job stopped."""
    failure_slowdown: float | None = None


def load_design(workload: str | None, design: str, common: Mapping[str, Any]) -> Scenario:
    """A design is a preset and its keys, as in `leaf-spine:oversubscription=2,balance=spray`."""
    name, _, assignments = design.partition(":")
    preset = "leaf-spine" if name == INFINIBAND else name
    takes = preset_named(preset).small
    # A size given for all designs applies to those that have such a parameter.
    overrides = {key: value for key, value in common.items() if _applies(key, takes)}
    overrides |= _INFINIBAND if name == INFINIBAND else {}
    for key, value in parse_overrides(assignments.split(",") if assignments else []).items():
        section = next((section for section, model in _SECTIONS.items() if key in model.model_fields), None)
        overrides[f"{section}.{key}" if section else key] = value
    if workload is None:
        return build_scenario(DEFAULT_WORKLOAD, design, overrides={"topology.preset": preset, **overrides})
    scenario = load_scenario(workload, read_table, preset=preset, overrides=overrides)
    if not scenario.spec.jobs:
        raise InputError(f"{workload}: jobs: there are none, and designs are compared by their jobs' step times")
    return scenario


def _applies(key: str, takes: Mapping[str, float]) -> bool:
    section, _, parameter = key.partition(".")
    return section != "topology" or parameter in takes or parameter not in Shape.model_fields or parameter == "size"


def evaluate(design: str, scenario: Scenario, seeds: range, failure: str | None) -> Result:
    """Step times are pooled over the seeds, which vary hashes, scattered placement, jitter and what fails."""
    runs = [_run(scenario, seed) for seed in seeds]
    outcomes = [outcome_of(run) for run in runs]
    steps = [time for run in runs for job in run.jobs for time in job.step_times]
    if not steps:
        raise InputError(f"{design}: no step ended; give the workload jobs, and a longer duration")
    p50, p99 = np.quantile(steps, [0.5, 0.99]).tolist()
    queue_ns = sum(len(run.world.network.queues) * run.world.now_ns for run in runs)
    result = Result(
        design,
        **_hardware(scenario.topology),
        hops=float(np.mean([outcome.hops or 0 for outcome in outcomes])),
        step_p50_ns=p50,
        step_p99_ns=p99,
        paused_fraction=sum(outcome.paused_ns for outcome in outcomes) / queue_ns,
        dropped_packets=sum(outcome.dropped_packets for outcome in outcomes),
    )
    return result if failure is None else _with_failure(result, scenario, seeds, failure, p50)


def _with_failure(result: Result, scenario: Scenario, seeds: range, kind: str, healthy_ns: float) -> Result:
    if kind == "plane_down" and scenario.topology.devices["plane"].drop_nulls().n_unique() < 2:
        return replace(result, failure="no planes")
    spec = scenario.spec
    fault = Fault.model_validate({"kind": kind, "start": f"{max(job.start for job in spec.jobs)}ns"})
    # What is compared is the state after the failure, so routing converges at once.
    changes = {"faults": [*spec.faults, fault], "routing": spec.routing.model_copy(update={"convergence": 0})}
    jobs = [job for seed in seeds for job in _run(replace(scenario, spec=spec.model_copy(update=changes)), seed).jobs]
    if any(not job.step_times for job in jobs):
        return replace(result, failure=f"{kind}: a job stops")
    p50 = float(np.median([time for job in jobs for time in job.step_times]))
    return replace(result, failure=kind, failed_step_p50_ns=p50, failure_slowdown=p50 / healthy_ns)


def _run(scenario: Scenario, seed: int) -> Simulation:
    simulation = Simulation(scenario, seed)
    simulation.world.run(simulation.duration_ns)
    return simulation


def _hardware(topology: Topology) -> dict[str, Any]:
    at_host, gbps = topology.is_host[topology.port_device], topology.speed_gbps
    optical = np.repeat(topology.links["length_m"].to_numpy() > COPPER_REACH_M, 2)
    gpus = int(topology.is_host.sum())
    return {
        "gpus": gpus,
        "host_gbps": float(gbps[at_host].sum() / gpus),
        "switches": topology.n_devices - gpus,
        "switch_tbps": float(gbps[~at_host].sum() / 1000),
        "optics": int(np.ceil(gbps[optical].sum() / MODULE_GBPS)),
    }
