"""Time and memory to rank every single failure of the two largest designs.

Each line runs in a process of its own and includes building the topology. Compiling, which happens once for each
installation, is left out.

    python -m benchmarks.ranking [dual-plane] [flat-planar]
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.fabric import FabricState
from fabricscope.analytics.capacity.study import Study
from fabricscope.analytics.capacity.workload.demand import from_table, uniform
from fabricscope.cli.designs import load_design, topology_of

PRESETS = ("dual-plane", "flat-planar")
WORKLOADS = ("uniform", "uniform, 8 links down", "scattered ring")


def study_of(design: str, workload: str) -> Study:
    fabric, rng = FabricState.of(topology_of(load_design(design))), np.random.default_rng(0)
    if workload == "scattered ring":
        # No two hosts are alike, so symmetry of demand is no help.
        hosts = fabric.topology.devices.filter(role="host")["device"].shuffle(0)
        ring = pl.DataFrame({"src": hosts, "dst": hosts.shift(1, fill_value=hosts[-1])})
        return Study(fabric, from_table(fabric.topology, ring.with_columns(gbps=rng.uniform(100, 200, len(hosts)))))
    demand = uniform(fabric, 0.7)
    if "down" in workload:
        fabric = fabric.without_ports(rng.choice(fabric.topology.n_ports, 8))
    return Study(fabric, demand)


def measure(preset: str, workload: str) -> str:
    study_of(preset, workload).rank()
    wall, cpu = time.perf_counter(), time.process_time()
    study = study_of(f"{preset}:full", workload)
    ranking = study.rank()
    worst = f"{ranking.n1_utilization:.1%} ({ranking.worst_failure})"
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    memory_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1e-9 if sys.platform == "darwin" else 1024e-9)
    return (
        f"{preset:12} {study.topology.is_host.sum():8,} {workload:22} {ranking.n_failures:10,} "
        f"{ranking.outcomes.height:10,} {wall:7.1f} {cpu:7.1f} {memory_gb:6.2f}  {worst}"
    )


def main() -> None:
    print(f"{'preset':12} {'GPUs':>8} {'demand':22} {'failures':>10} {'cases':>10} wall, s  CPU, s     GB  worst")
    for preset in sys.argv[1:] or PRESETS:
        for workload in WORKLOADS:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                print(pool.submit(measure, preset, workload).result(), flush=True)


if __name__ == "__main__":
    main()
