"""CPU time of appending `queues` rows, beside Delta Lake's own writer, and of a commit, beside its own.

    python -m benchmarks.store [--ports 32768] [--polls 32]

The rows are generated: every port at about half load, with random byte counts and depths, and no pause or drops.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np
import polars as pl
import pyarrow as pa
from deltalake import ColumnProperties, CommitProperties, DeltaTable, Transaction, WriterProperties, write_deltalake
from deltalake.transaction import AddAction

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.commits import WriterState
from fabricscope.ingest.store.delta.properties import initial_properties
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

    packed = ColumnProperties(False, "CHUNK", encoding="DELTA_BINARY_PACKED")
    columns = {
        name: packed if dtype == pl.Int64 else ColumnProperties(dtype == pl.String, "CHUNK")
        for name, dtype in QUEUES.schema.items()
    }
    properties = WriterProperties(compression="ZSTD", compression_level=1, column_properties=columns)

    def by_delta() -> None:
        table = rows.to_arrow(compat_level=pl.CompatLevel.oldest()).cast(folder.schema)
        write_deltalake(folder.uri, table, mode="append", writer_properties=properties)

    ways = {
        "append": lambda: folder.append(rows),
        "names as codes": lambda: folder.append(coded),
        "deltalake": by_delta,
    }
    for name, work in ways.items():
        seconds, newest = cpu_seconds(work), folder.files().sort("modification_time").row(-1, named=True)
        size = newest["size_bytes"] / newest["num_records"]
        print(f"{name:<16}{seconds / rows.height * SECOND:6.0f} ns a row {size:6.1f} bytes a row")


def commits(files: int, scratch: str) -> None:
    """A small file, with four claims and four offsets. The older files are listed in the log, but do not exist."""
    ours, rows, numbers = Store.create(scratch).tables[QUEUES.name], generate(64, 1), count()
    claims = ours.claim(f"claim-{n}" for n in range(4))
    model = ours.write_file(rows)

    def listed(number: int, by_hour: bool) -> AddAction:
        known, hour = json.loads(model.stats), {"hour": str(number // 1800)} if by_hour else {}
        known["minValues"]["ts_ns"] = known["maxValues"]["ts_ns"] = 2 * number * SECOND
        return replace(model, path=f"{number}.parquet", partition_values=hour, stats=json.dumps(known))

    def fill(delta: DeltaTable, by_hour: bool) -> None:
        older = [listed(next(numbers), by_hour) for _ in range(files)]
        delta.create_write_transaction(older, "append", delta.schema(), ["hour"] if by_hour else None)
        delta.update_incremental()
        delta.create_checkpoint()

    def offsets() -> dict[str, int]:
        return {f"offset-{n}": next(numbers) for n in range(4)}

    def by_delta() -> None:
        theirs.update_incremental()
        theirs.transaction_version("claim-0")  # each claim would have to be checked; one is a lower bound
        ours.write_file(rows)
        marks = CommitProperties(app_transactions=[Transaction(*mark) for mark in (claims | offsets()).items()])
        added = [listed(next(numbers), True)]
        theirs.create_write_transaction(added, "append", theirs.schema(), ["hour"], commit_properties=marks)

    fill(DeltaTable(ours.uri), False)
    schema, properties = ours.schema.append(pa.field("hour", pa.int64())), initial_properties(QUEUES)
    fill(DeltaTable.create(f"{scratch}/hours", schema, partition_by="hour", configuration=properties), True)
    theirs = DeltaTable(f"{scratch}/hours")
    seconds = cpu_seconds(lambda: ours.append(rows, WriterState(claims, offsets()))), cpu_seconds(by_delta)
    print(f"A commit among {files:>6,} files: {seconds[0] * 1e3:.0f} ms; deltalake, by hour: {seconds[1] * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ports", type=int, default=32_768)
    parser.add_argument("--polls", type=int, default=32)
    options = parser.parse_args()
    rows = generate(options.ports, options.polls)
    with tempfile.TemporaryDirectory() as scratch:
        appends(rows, scratch)
        for files in (400, 4_000, 40_000):
            commits(files, f"{scratch}/{files}")


if __name__ == "__main__":
    main()
