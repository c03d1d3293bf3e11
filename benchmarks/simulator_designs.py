"""The experiments behind docs/designs.md.

Run: python -m benchmarks.simulator_designs
"""

from typing import Any

import numpy as np

from fabricscope.model.units import MS, SECOND
from fabricscope.studies.compare import evaluate, load_design
from fabricscope.synth.engine import state
from fabricscope.synth.outcome import outcome_of
from fabricscope.synth.scenario import build_scenario, load_scenario
from fabricscope.synth.simulation import Simulation

SEEDS = range(2)
SCATTERED = {"placement": "scattered"}
STAGED = {"jobs.0.collectives.0.algorithm": "hierarchical"}
EXCHANGE = {"jobs.0.collectives.0.op": "all_to_all", "topology.hosts": 32}
TENANT = {"share": 0.25, "compute": "100ms", "collectives": [{"algorithm": "hierarchical", "bytes": 2 * 10**9}]}
TENANTS = {"jobs": [{"name": f"tenant{number}", **TENANT} for number in range(4)]}
SPRAYED = "leaf-spine:balance=spray"
TWO_TO_ONE = "flattened-butterfly:hosts_per_leaf=8"
INCAST = {"traffic": [{"kind": "incast", "senders": 16, "burst": "1ms", "every": "50ms"}], **SCATTERED}

# A title, keys for every design, what fails, and the designs.
COMPARISONS: list[tuple[str, dict[str, Any], str | None, list[str]]] = [
    ("Packed ring", {}, "link_down", ["leaf-spine", "leaf-spine:oversubscription=4", "three-tier", "fractal"]),
    (
        "Scattered ring",
        SCATTERED,
        None,
        ["leaf-spine", SPRAYED, f"{SPRAYED},oversubscription=2", "three-tier", "three-tier:balance=spray", "fractal"],
    ),
    ("Staged, packed", STAGED, None, [SPRAYED, "fractal"]),
    ("Staged, scattered", STAGED | SCATTERED, None, [SPRAYED, "fractal"]),
    ("Four tenants, packed", TENANTS, None, [SPRAYED, "fractal"]),
    ("Four tenants, scattered", TENANTS | SCATTERED, None, [SPRAYED, "fractal"]),
    ("All-to-all, 32 GPUs", EXCHANGE, None, [SPRAYED, "fractal"]),
    (
        "A plane fails",
        {},
        "plane_down",
        ["flat-planar", "multi-plane", "dual-plane", "scale-up:hosts=16,host_gbps=6400"],
    ),
    ("Bonds", {}, None, ["dual-plane", "dual-plane:bond=hash", "dual-plane:bond=hash,queue_pairs=8"]),
    (
        "Butterfly, scattered, 128 GPUs",
        SCATTERED | {"topology.hosts": 128},
        None,
        [
            SPRAYED,
            "three-tier:balance=spray",
            TWO_TO_ONE,
            f"{TWO_TO_ONE},balance=spray",
            f"{TWO_TO_ONE},balance=valiant",
        ],
    ),
    ("Butterfly, packed, 128 GPUs", {"topology.hosts": 128}, None, [SPRAYED, TWO_TO_ONE]),
    (
        "Scattered ring with incast bursts",
        INCAST,
        None,
        [
            "leaf-spine:balance=adaptive",
            "leaf-spine:balance=adaptive,congestion_control=none",
            "infiniband",
            "infiniband:balance=hash",
        ],
    ),
]


def comparisons() -> None:
    for title, common, failure, designs in COMPARISONS:
        print(f"\n{title}")
        for design in designs:
            result = evaluate(design, load_design(None, design, {"duration": "2s", **common}), SEEDS, failure)
            after = f", {result.failure} {result.failure_slowdown or np.inf:.2f}x" if failure else ""
            print(
                f"  {design}: P50 {(result.step_p50_ns or 0) / MS:.0f} ms, "
                f"P99 {(result.step_p99_ns or 0) / MS:.0f} ms, "
                f"paused {result.paused_fraction:.2%}, {result.hops:.2f} hops, {result.switches} switches, "
                f"{result.switch_tbps:.0f} Tb/s, {result.optics} optics{after}",
                flush=True,
            )


def finished(scenario: Any, until_ns: int) -> Simulation:
    simulation = Simulation(scenario)
    simulation.world.run(until_ns)
    return simulation


def plane_buffers() -> None:
    print("\nBytes that the switches hold when an incast has paused its senders")
    for planes in (1, 4):
        document = {
            "topology": {"preset": "multi-plane", "planes": planes},
            "transport": {"congestion_control": "none"},
            "traffic": [{"kind": "incast", "senders": 16, "burst": "10ms", "every": "1us"}],
        }
        network = finished(build_scenario(document), 10 * MS).world.network
        print(f"  {planes} planes: {network.queues['depth'][~network.queues['at_host']].sum() / 1e6:.0f} MB")


def plane_coupling() -> None:
    print("\nA fault at one port of a four-plane fabric")
    for name in ("pause_storm", "slow_receiver"):
        simulation = finished(load_scenario(name, preset="multi-plane"), 40 * SECOND)
        topology, counters = simulation.world.topology, simulation.world.network.counters
        plane = topology.devices["plane"].cast(int).fill_null(-1).to_numpy()
        of_port = np.maximum(plane[topology.port_device], plane[topology.peer_device])
        troubled = np.bincount(of_port, counters[:, [state.HELD_NS, state.MARKED]].sum(axis=1) > 0).astype(int)
        slowest = max(max(job.step_times) / np.median(job.step_times[:10]) for job in simulation.jobs)
        print(f"  {name}: queues paused or marked, by plane {troubled.tolist()}; longest step {slowest:.1f}x")


def cross_links() -> None:
    print("\nDual-plane failures")
    for name in ("dual_plane_link_down", "dual_plane_leaf_down"):
        for failover in ("fabric", "host"):
            simulation = finished(load_scenario(name, overrides={"routing.failover": failover}), 29 * SECOND)
            world = simulation.world
            crossing = (world.topology.tier[[world.topology.port_device, world.topology.peer_device]] == 2).all(axis=0)
            load = world.load([transfer for job in simulation.jobs for transfer in job.transfers]) / world.hardware.rate
            slowest = max(np.median(job.step_times[-8:]) / np.median(job.step_times[:10]) for job in simulation.jobs)
            print(f"  {name}, {failover}: busiest cross-link offered {load[crossing].max():.0%}; step {slowest:.2f}x")


def long_haul() -> None:
    print("\nAn incast between sites, with PFC alone")
    for km in (1, 10, 40):
        for sized_for in (None, 300):
            document = {
                "topology": {"preset": "super-spine", "distance_km": km},
                "transport": {"congestion_control": "none"},
                "switch": {"cable_m": sized_for},
                "traffic": [{"kind": "incast", "senders": 24, "burst": "1ms", "every": "1us"}],
            }
            simulation = finished(build_scenario(document), 20 * MS)
            print(
                f"  {km} km, headroom {simulation.world.hardware.headroom.max() / 1e6:.2f} MB: "
                f"{outcome_of(simulation).dropped_packets:,.0f} packets dropped"
            )


if __name__ == "__main__":
    for experiment in (plane_buffers, plane_coupling, cross_links, long_haul, comparisons):
        experiment()
