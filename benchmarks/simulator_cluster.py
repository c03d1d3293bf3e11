"""The production cluster: its speed at 16,384 GPUs, what its rows cost at 1,024, and coasting against ticks.

Run: python -m benchmarks.simulator_cluster [large] [settled] [ticks]
"""

import resource
import sys
import time

import numpy as np

from fabricscope.model.units import HOUR, MINUTE, MS, SECOND
from fabricscope.synth.engine import state
from fabricscope.synth.scenario import load_scenario
from fabricscope.synth.simulation import Simulation

LARGE = {
    "topology": {"size": "full", "hosts": 16384, "hosts_per_leaf": 64, "spines": 64},
    "faults": [
        {"kind": "pause_storm", "start": "2m", "end": "4m"},
        {"kind": "slow_link", "start": "5m", "end": "8m"},
        {"kind": "link_down", "start": "9m"},
    ],
}
SMALL = {"topology.hosts": 64, "cluster.step": "50ms", "sample_interval": "100ms", "probes.pairs": 0}
FAULTS = ("slow_link", "slow_receiver", "link_down", "pause_storm", "straggler")
TOLERANCE = 0.05


def run(simulation: Simulation) -> int:
    rows = 0
    while not simulation.done:
        rows += sum(map(len, simulation.advance(simulation.comfortable_step_ns).values()))
    return rows


def large() -> bool:
    began = time.process_time()
    simulation = Simulation(load_scenario("production", overrides=LARGE), duration_ns=10 * MINUTE)
    ready, rows = time.process_time(), run(simulation)
    seconds, gigabytes = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"16,384 GPUs, {len(simulation.jobs)} jobs, 3 faults: 10 min and {rows:,} rows in {seconds:.0f} CPU-s, "
        f"{ready - began:.0f} of them to set up; {600 / seconds:.1f}x real time (target 1), {gigabytes:.1f} GB"
    )
    return seconds <= 600


def settled() -> bool:
    """An idle cluster has the same rows of counters, and nothing to simulate."""
    for name, cluster in (("busy", {}), ("idle", {"end": "1s"})):
        changes = {"sample_interval": "60s", "cluster": {"step": "60s", **cluster}}
        simulation = Simulation(load_scenario("production", overrides=changes), duration_ns=6 * HOUR)
        began, rows = time.process_time(), run(simulation)
        seconds = time.process_time() - began
        print(
            f"1,024 GPUs, {name}, at 60 s polls: 6 h and {rows:,} rows in {seconds:.1f} CPU-s, "
            f"{1e6 * seconds / rows:.2f} us a row; a week in {28 * seconds / 60:.1f} CPU-min"
        )
    return True


def ticks() -> bool:
    """Each fault lasts from 200 to 600 ms of a second."""
    print(f"{'case':15}{'step time':>11}{'bytes':>8}{'speed-up':>10}")
    worst = 0.0
    for kind in (None, *FAULTS):
        faults = [{"kind": kind, "start": f"{200 * MS}ns", "end": f"{600 * MS}ns"}] if kind else []
        results = []
        for fast in (False, True):
            changes = SMALL | {"faults": faults, "engine.fast_forward": fast}
            simulation = Simulation(load_scenario("demo_cluster", overrides=changes), 1, duration_ns=SECOND)
            began = time.process_time()
            run(simulation)
            steps = np.array([np.mean(job.step_times) for job in simulation.jobs])
            results.append((steps, simulation.world.counters()[:, state.SENT], time.process_time() - began))
        (exact, sent, slow), (steps, coasted, quick) = results
        error = max(steps / exact - 1, key=abs)
        worst = max(worst, abs(error))
        astray = np.abs(coasted - sent).sum() / sent.sum()
        print(f"{kind or 'healthy':15}{error:+11.1%}{astray:8.1%}{slow / quick:9.0f}x", flush=True)
    print(f"Largest difference in a job's mean step time: {worst:.1%} (target: at most {TOLERANCE:.0%})")
    return worst <= TOLERANCE


def main() -> int:
    Simulation(load_scenario("healthy")).advance(SECOND)  # loads the compiled kernel
    parts = {part.__name__: part for part in (large, settled, ticks)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"{unknown.pop()}: no such part; choose from {', '.join(parts)}")
    return sum(not parts[name]() for name in sys.argv[1:] or parts) > 0


if __name__ == "__main__":
    sys.exit(main())
