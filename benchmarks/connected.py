"""The whole service on one connected fabric, through real Kafka: a storm, the N+1 check, and each process's CPU.

    python -m benchmarks.connected [--gpus N] [--polls N] [--workers N] [--backlog N...]

First the feed runs in real time, to workers and a correlator with default settings. A leaf fails, and the clock runs
until the service's status has the N+1 load that follows from it. Then a NIC storms. After that, each number of workers
in `--backlog` reads the same topics into a store of its own.
"""

import argparse
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.connected_load import LABEL, N1_AFTER_FAILURE, ConnectedLoad
from benchmarks.latency import Feed, has_stored
from benchmarks.processes import Running, launched, run
from benchmarks.rig import Ledger, Rig, against, conclude, rig, store_problems
from benchmarks.tiles import names_fault
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire.publisher import partition_of
from fabricscope.model.tables import QUEUES
from fabricscope.model.units import SECOND

TARGET_N1_S, TARGET_CORRELATOR_CORES = 60, 0.1
_SETTLE_S, _N1_TOLERANCE, _WARM_POLLS = 5, 0.01, 2


@contextmanager
def outlooks(path: Path) -> Iterator[list[tuple[float, float | None]]]:
    """Each change in the N+1 load that the correlator reports, with its time by the monotonic clock."""
    seen, done, store = [(0.0, None)], threading.Event(), Store.open(path)

    def follow() -> None:
        while not done.wait(0.5):
            for status in store.statuses():
                if status.correlator and status.n1_utilization != seen[-1][1]:
                    seen.append((time.monotonic(), status.n1_utilization))

    (thread := threading.Thread(target=follow)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def live(bench: Rig, load: ConnectedLoad, workers: int, limit_s: float) -> tuple[Ledger, list[str]]:
    def answers() -> list[float]:
        return [at for at, figure in seen if figure and abs(figure - N1_AFTER_FAILURE) < _N1_TOLERANCE]

    sent, store = bench.fill([load.static]), bench.folder / "live"
    static, feed = dict(sent.rows), Feed(bench, load, sent)
    print(f"{load}\n{sent}", flush=True)
    with launched("live", bench.service(store, workers, None, None, apart=True), bench.folder) as running:
        running.wait(limit_s, until=lambda: has_stored(store, static))
        time.sleep(_SETTLE_S)
        with outlooks(store) as seen:
            wall_s, (began, sent_at) = time.time(), feed.play(running)
            running.wait(limit_s, until=lambda: has_stored(store, sent.rows))
            drained_s = time.monotonic() - sent_at[-1]
            running.wait(limit_s, until=lambda: bool(answers()) or time.monotonic() > sent_at[-1] + 2 * TARGET_N1_S)
        time.sleep(_SETTLE_S)
    print(f"\nLive, with {workers} workers. The last row was stored {drained_s:.0f} s after it was sent.")
    print("N+1 load: " + "; ".join(f"{figure or 0:.1%} at {at - began:.0f} s" for at, figure in seen[1:]))
    problems = problems_of(store, sent, load)
    if answers():
        took_s = answers()[0] - began - load.failure_ns / SECOND
        print(against("Seconds from the failure to its N+1 load", took_s, TARGET_N1_S, ".0f", most=True))
    else:
        problems.append(f"the N+1 load never became {N1_AFTER_FAILURE:.1%}")
    warm_s, failure_s = _WARM_POLLS * load.interval_ns / SECOND, load.failure_ns / SECOND
    calm = running.cpu_between(wall_s + warm_s, wall_s + failure_s) / (failure_s - warm_s)
    length_s = sent_at[-1] - began
    faulty = running.cpu_between(wall_s + failure_s, wall_s + length_s + drained_s) / (length_s - failure_s)
    for when, cores in (("before the failure", calm), ("from then on", faulty)):
        print(f"Cores {when}, of each worker: {', '.join(f'{one:.2f}' for one in cores[:-1])}; ", end="")
        print(against("of the correlator", cores[-1], TARGET_CORRELATOR_CORES, ".3f", most=True))
    peaks = ", ".join(f"{peak / 1e9:.2f}" for peak in running.peaks[:-1])
    print(f"Peak GB of each worker: {peaks}; the correlator: {running.peaks[-1] / 1e9:.2f}; ", end="")
    print(f"a check: {running.offspring_peak / 1e9:.2f}. In all, {running.usage.memory()}", flush=True)
    return sent, problems


def backlog(bench: Rig, store: Path, workers: int, limit_s: float) -> Running:
    commands = bench.service(store, workers, {"capacity": {"enabled": False}}, apart=True)
    return run(store.name, commands, bench.folder, limit_s)


def problems_of(path: Path, sent: Ledger, load: ConnectedLoad) -> list[str]:
    """As for any load. And the storm must have its whole tree, which must lie in every shard."""
    problems, shards = store_problems(path, sent, load), KafkaSettings().partitions
    held = set(map(load.topology.port_name, load.held))
    if len({partition_of(device, shards) for device, _ in held}) < shards:
        problems.append("the storm's tree misses a shard")
    for storm in (one for one in Store.open(path).incidents() if names_fault(one, load.truth[0])):
        if (named := {(victim.device, victim.port) for victim in storm.victims}) != held:
            problems.append(f"the storm holds {len(held)} ports, and {len(named & held)} of the {len(named)} named are")
    return [f"{path.name}: {problem}" for problem in problems]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=131_072, help="default: %(default)s")
    parser.add_argument("--polls", type=int, default=12, help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=2, help="of the live feed, or 0 for none; default: %(default)s")
    parser.add_argument("--backlog", type=int, nargs="*", default=[1, 2, 4], help="default: 1 2 4")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which a process is given up")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the topics, stores and logs")
    options = parser.parse_args()
    load = ConnectedLoad(options.gpus, options.polls, epoch_ns=time.time_ns())
    with rig(options.keep) as bench:
        if options.workers:
            sent, problems = live(bench, load, options.workers, options.limit)
        else:
            sent, problems = bench.fill(chain([load.static], load)), []
        print(f"\nCPU-seconds for the backlog of {sent.rows[QUEUES.name]:,} queue rows, with start-up")
        for workers in options.backlog:
            store = bench.folder / f"backlog{workers}"
            *of_workers, of_correlator = backlog(bench, store, workers, options.limit).cpu_between(0, np.inf)
            each = ", ".join(f"{seconds:.0f}" for seconds in of_workers)
            print(f"  workers: {each} ({sum(of_workers):.0f} in all); the correlator: {of_correlator:.0f}", flush=True)
            problems += problems_of(store, sent, load)
    conclude(
        problems,
        f"on {LABEL}, every row is stored once, and each fault is one incident: the storm with the "
        f"{len(load.held)} ports of its tree, the failed leaf and the {len(load.truth) - 2} worn links",
    )


if __name__ == "__main__":
    main()
