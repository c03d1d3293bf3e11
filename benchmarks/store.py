"""CPU time of appending `queues` rows, beside Delta Lake's own writer.

    python -m benchmarks.store [--ports 32768] [--polls 32]

The rows are generated: every port at about half load, with random byte counts and depths, and no pause or drops.
"""

import argparse
import tempfile
import time
from collections.abc import Callable

import numpy as np
import polars as pl
from deltalake import write_deltalake

from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import STORED
from fabricscope.model.keys import NAME
from fabricscope.model.units import SECOND

QUEUES = STORED["queues"]


def generate(ports: int, polls: int) -> pl.DataFrame:
    rng, row = np.random.default_rng(0), pl.int_range(ports * polls)
    sent = rng.integers(20e9, 30e9, (polls, ports))
    total, depth, gbps = sent.cumsum(axis=0).ravel(), rng.integers(0, 20_000, sent.size), sent.ravel() * 8 / SECOND
    rows = pl.select(
        ts_ns=(1_767_225_600 + row // ports) * SECOND,
        device=pl.format("leaf{}", row % ports // 64),
        port=pl.format("p{}", row % 64),
    ).with_columns(queue=3, interval_ns=SECOND, gbps=gbps, utilization=gbps / 400)
    rows = rows.with_columns(tx_bytes=total, tx_packets=total // 4096, depth_bytes=depth, peak_bytes=2 * depth)
    return QUEUES.complete(rows.with_columns(pl.lit(0).alias(name) for name in QUEUES.schema if name not in rows))


def cpu_seconds(work: Callable[[], object]) -> float:
    """The least of five runs."""
    times = []
    for _ in range(5):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def appends(rows: pl.DataFrame, scratch: str) -> None:
    folder = Store.create(scratch).tables[QUEUES.name]
    coded = rows.cast({pl.String: NAME})

    def by_delta() -> None:
        table = rows.to_arrow(compat_level=pl.CompatLevel.oldest()).cast(folder.schema)
        write_deltalake(folder.uri, table, mode="append", writer_properties=folder.writer_properties())

    ways = {
        "append": lambda: folder.append(rows),
        "names as codes": lambda: folder.append(coded),
        "deltalake": by_delta,
    }
    for name, work in ways.items():
        seconds, newest = cpu_seconds(work), folder.files().sort("modification_time").row(-1, named=True)
        size = newest["size_bytes"] / newest["num_records"]
        print(f"{name:<16}{seconds / rows.height * SECOND:6.0f} ns a row {size:6.1f} bytes a row")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ports", type=int, default=32_768)
    parser.add_argument("--polls", type=int, default=32)
    options = parser.parse_args()
    rows = generate(options.ports, options.polls)
    with tempfile.TemporaryDirectory() as scratch:
        appends(rows, scratch)


if __name__ == "__main__":
    main()
