"""Fast-forwarding against tick-by-tick simulation: the difference in step time, and the speed-up.

Run: python -m benchmarks.simulator_fast_forward
"""

import sys
import time

import numpy as np

from fabricscope.model.units import MS, SECOND
from fabricscope.synth.scenario import load_scenario
from fabricscope.synth.simulation import Simulation

TOLERANCE = 0.05
DURATION_NS = 4 * SECOND
NO_CONTROL = {"transport.congestion_control": "none"}
HASHED = {"routing.balance": "hash", "placement": "scattered"}
LOSSY = {"transport": {"flow_control": "none", "congestion_control": "queue_depth"}, "routing.balance": "spray"}
CREDITS = {"transport": {"flow_control": "credits", "congestion_control": "none"}}
CASES = {
    "healthy": ("healthy", {}),
    "hash collisions": ("healthy", HASHED),
    "slow link": ("slow_link", {}),
    "slow receiver": ("slow_receiver", {}),
    "incast, DCQCN": ("incast", {}),
    "incast, PFC alone": ("incast", NO_CONTROL),
    "incast, lossy": ("incast", LOSSY),
    "incast, credits": ("incast", CREDITS),
    "overload": ("overload", {}),
    "class interference": ("class_interference", {}),
    "dual-plane link down": ("dual_plane_link_down", {}),
}


def run(name: str, overrides: dict[str, object], fast_forward: bool) -> tuple[np.ndarray, float]:
    """Each job's mean step time, and the CPU time taken."""
    # Steps are nearly all communication, so that compute hides no error. The fault lasts for all but the first step.
    changes = {"engine.fast_forward": fast_forward, "jobs.0.compute": "20ms", "jobs.1.compute": "20ms", **overrides}
    if name != "healthy":
        changes["faults.0"] = {"start": f"{100 * MS}ns", "end": None, "spread": "0"}
    simulation = Simulation(load_scenario(name, overrides=changes), seed=1, duration_ns=DURATION_NS)
    began = time.process_time()
    simulation.advance(DURATION_NS)
    return np.array([np.mean(job.step_times[1:]) for job in simulation.jobs]), time.process_time() - began


def main() -> int:
    Simulation(load_scenario("healthy")).advance(SECOND)  # loads the compiled kernel
    print(f"{'case':22}{'step, ticked':>14}{'difference':>12}{'CPU, ticked':>13}{'speed-up':>10}")
    worst = 0.0
    for case, (name, overrides) in CASES.items():
        (exact, slow), (fast, quick) = (run(name, overrides, fast_forward) for fast_forward in (False, True))
        job = int(np.abs(fast / exact - 1).argmax())
        error = fast[job] / exact[job] - 1
        worst = max(worst, abs(error))
        print(f"{case:22}{exact[job] / MS:11.1f} ms{error:+12.1%}{slow:11.1f} s{slow / quick:9.0f}x", flush=True)
    print(f"Largest difference in a job's mean step time: {worst:.1%} (target: at most {TOLERANCE:.0%})")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
