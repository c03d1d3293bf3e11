"""Rows a second through the service from a filled topic on real Kafka, beside the floor: decode and write Parquet.

    python benchmarks/service.py [--leaves 128] [--samples 120]

The telemetry is generated: 256 ports a leaf at about half load, sampled every second, and one NIC that storms.
"""

import argparse
import resource
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl

from fabricmodel.tables import LINKS, QUEUES
from fabricmodel.topology import Topology
from fabricmodel.units import SECOND
from fabricscope.config import Config
from fabricscope.service import Service
from ingest.broker import LocalBroker
from ingest.store import Store
from ingest.transport.base import Transport
from ingest.transport.connect import connect
from ingest.wire import Publisher, Topics, decode

EPOCH = 1_767_225_600 * SECOND
PER_LEAF = 64
STORM = range(20, 40)


def fill(transport: Transport, config: Config, leaves: int, samples: int) -> int:
    down = [(f"host{n}", "p1", f"leaf{n // PER_LEAF}", f"p{n % PER_LEAF}") for n in range(leaves * PER_LEAF)]
    up = [(f"leaf{a}", f"u{b}", f"spine{b}", f"p{a}") for a in range(leaves) for b in range(PER_LEAF)]
    links = LINKS.complete(pl.DataFrame(down + up, schema=LINKS.keys[:4], orient="row").with_columns(speed_gbps=400))
    ports, rng = Topology.build(links).ports, np.random.default_rng(0)
    sent, pausing, paused = (np.zeros(ports.height, np.int64) for _ in range(3))
    with closing(Publisher(transport, config.kafka)) as publisher:
        publisher.publish({LINKS.name: links})
        for sample in range(samples):
            added, depth = rng.integers(20e9, 30e9, ports.height), rng.integers(0, 20_000, ports.height)
            if sample in STORM:
                added[1], depth[1] = 0, 8_000_000
                pausing[0] = paused[1] = paused[1] + SECOND
            sent += added
            counters = {"tx_bytes": sent, "tx_packets": sent // 4096, "depth_bytes": depth, "peak_bytes": 2 * depth}
            counters |= {"pfc_rx_pause_ns": paused, "pfc_tx_pause_ns": pausing}
            counters |= {"pfc_rx_frames": paused // 80_000, "pfc_tx_frames": pausing // 80_000}
            fixed = {"ts_ns": EPOCH + sample * SECOND, "queue": 3, "ecn_marked_packets": 0, "dropped_packets": 0}
            publisher.publish({QUEUES.name: QUEUES.complete(ports.with_columns(**counters, **fixed))})
        publisher.flush()
    return ports.height * samples


def floor(transport: Transport, config: Config, rows: int, folder: Path) -> None:
    with closing(transport.consumer([Topics(config.kafka).of(QUEUES.name)], "floor", "floor")) as consumer:
        while not consumer.assignment()[1]:
            consumer.poll(0.05)
        for partition in consumer.assignment()[1]:
            consumer.seek(partition, 0)
        while rows:
            for partition, messages in consumer.poll(0.1).items():
                frame = decode(QUEUES, partition, messages)[QUEUES.name]
                frame.write_parquet(folder / f"{rows}.parquet", compression_level=1)
                rows -= frame.height


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=128)
    parser.add_argument("--samples", type=int, default=120)
    options, config = parser.parse_args(), Config()
    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalBroker(0, Path(scratch) / "kafka") as broker,
        closing(connect(broker.address, config.kafka)) as transport,
    ):
        rows, store = fill(transport, config, options.leaves, options.samples), Store.create(Path(scratch) / "store")
        start = time.perf_counter()
        floor(transport, config, rows, Path(scratch))
        middle = time.perf_counter()
        Service(config, store, transport).run(threading.Event(), lambda: 0)
        plain, whole = middle - start, time.perf_counter() - middle
        found = [f"{one.kind} at {one.root}" for one in store.incidents()]
        print(f"{rows:,} generated rows; {store.dataset(QUEUES.name).count_rows():,} stored; incidents: {found}")
        print(f"floor    {rows / plain:>12,.0f} rows/s")
        print(f"service  {rows / whole:>12,.0f} rows/s, {plain / whole:.2f} of the floor, start and stop included")
        print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    main()
