"""A minute of training with two faults at 256 and 8,192 GPUs, and the time to build each preset at full size.

Run: python -m benchmarks.simulator_scale
"""

import resource
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from fabricscope.model.units import MINUTE, SECOND
from fabricscope.synth.capture import CaptureWriter
from fabricscope.synth.presets import PRESETS
from fabricscope.synth.scenario import load_scenario, preset_tables
from fabricscope.synth.simulation import Simulation

# GPUs: the shape of the fabric, and the most seconds that a minute may take.
SIZES = {
    256: ({"hosts": 256, "hosts_per_leaf": 16, "spines": 16}, 6),
    8192: ({"size": "full"}, 120),
}
MOST_GB = 4


def minute_of_training(topology: dict[str, object]) -> float:
    """CPU-seconds from loading the scenario to a closed capture. The slow link keeps DCQCN at work throughout."""
    began = time.process_time()
    changes = {
        "topology": topology,
        "routing.balance": "spray",
        "jobs.0.share": 0.5,
        "jobs.1.share": 0.5,
        "stripe": 8,
        "engine.tick": "1us",
        "faults": [
            {"kind": "pause_storm", "start": "10s", "end": "20s"},
            {"kind": "slow_link", "start": "30s", "end": "50s"},
        ],
    }
    simulation = Simulation(load_scenario("healthy", overrides=changes), duration_ns=MINUTE)
    with tempfile.TemporaryDirectory() as folder, closing(CaptureWriter(Path(folder), simulation)) as capture:
        capture.publish(simulation.static)
        while not simulation.done:
            capture.publish(simulation.advance(simulation.comfortable_step_ns))
    return time.process_time() - began


def main() -> int:
    Simulation(load_scenario("healthy")).advance(SECOND)  # loads the compiled kernel
    met = True
    for gpus, (topology, allowed) in SIZES.items():
        seconds = minute_of_training(topology)
        gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        met &= seconds <= allowed and gigabytes <= MOST_GB
        print(
            f"{gpus:,} GPUs: a minute in {seconds:.1f} CPU-s (target {allowed}), {60 / seconds:.1f}x real time, "
            f"{gigabytes:.2f} GB (target {MOST_GB})",
            flush=True,
        )
    for name in PRESETS:
        began = time.process_time()
        tables = preset_tables(name, "full")
        hosts = (tables["devices"]["role"] == "host").sum()
        print(f"{name:20}{hosts:8,} GPUs{tables['links'].height:11,} links{time.process_time() - began:6.1f} CPU-s")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
