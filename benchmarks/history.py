"""SQL over the last five minutes as history grows, and what maintenance costs. In CPU time, on generated rows.

    python -m benchmarks.history files [--files 40000] [--ports 1024]
    python -m benchmarks.history settled [--ports 8192]
    python -m benchmarks.history maintenance [--ports 1048576] [--polls 12]

`files` compares 400 live files with many, and exits with 1 if a cost that should be flat is not.
`settled` compares three hours as they were written, after a service's maintenance, and after `tidy`.
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from deltalake import DeltaTable

import fabricscope
from fabricscope.analytics.sql.window import choose, extent
from fabricscope.analytics.views.freshness import freshness
from fabricscope.analytics.views.period import Period, forget_answers
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import WriterState
from fabricscope.ingest.store.maintenance.compaction import FILE_ROWS
from fabricscope.ingest.store.maintenance.schedule import MERGED_ROWS_A_ROUND, MaintenanceSettings, StoreMaintenance
from fabricscope.model.units import DAY, HOUR, SECOND

EPOCH, INTERVAL_NS = 1_767_225_600 * SECOND, 10 * SECOND
FULL_RATE, SETTLED_PORTS = 420_000, 32_768
FEW_FILES, COMMITS, FLAT = 400, 320, 1.2
BUSIEST = (
    "SELECT device, port, count(*) AS n, avg(gbps) FROM queue_rates WHERE {} GROUP BY ALL ORDER BY 4 DESC LIMIT 10"
)
RECENT = BUSIEST.format("ts_ns > ago_ns('5m')")


def polls(ports: int, numbers: range) -> pl.DataFrame:
    """One queue a port, 64 ports a device, with every column filled and one sample in a hundred paused."""
    random = np.random.default_rng(numbers.start)
    poll, port = np.repeat(np.array(numbers), ports), np.tile(np.arange(ports), len(numbers))
    load, depth = random.uniform(0.4, 0.6, len(port)), random.integers(0, 20_000, len(port))
    paused = load * (random.random(len(port)) < 0.01)
    sent = ((poll + load) * 250e9).astype(np.int64)
    rows = pl.DataFrame({"ts_ns": EPOCH + poll * INTERVAL_NS, "device": port // 64, "port": port % 64})
    return rows.with_columns(
        device=pl.format("leaf{}", "device"),
        port=pl.format("Ethernet{}", "port"),
        queue=3,
        tx_bytes=sent,
        tx_packets=sent // 4096,
        depth_bytes=depth,
        peak_bytes=2 * depth,
        **dict.fromkeys(("ecn_marked_packets", "dropped_packets", "pfc_rx_frames", "pfc_tx_frames"), 0),
        **dict.fromkeys(("pfc_rx_pause_ns", "pfc_tx_pause_ns", "drops"), 0),
        interval_ns=INTERVAL_NS,
        gbps=400 * load,
        utilization=load,
        reset=False,
        **dict.fromkeys(("paused_fraction", "pausing_fraction", "ecn_fraction"), paused),
        **dict.fromkeys(("pfc_rx_per_s", "pfc_tx_per_s", "ecn_marked_per_s"), 1e4 * paused),
    )


def cpu_seconds(action: Callable[[], object]) -> float:
    def used() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    before = used()
    action()
    return used() - before


def compare(
    name: str, actions: list[Callable[[], object]], repeats: int, between: Callable[[], object] = list
) -> float:
    """The stores take turns, so that a busy moment falls on all of them. They must give the same answer."""
    answers = [action() for action in actions]
    assert answers[0], name
    assert all(answer == answers[0] for answer in answers), name
    times = []
    for _ in range(repeats):
        between()
        times.append([cpu_seconds(action) for action in actions])
    return report(name, [statistics.median(one) for one in zip(*times, strict=True)])


def report(name: str, seconds: list[float]) -> float:
    ratio = seconds[-1] / seconds[0]
    print(f"| {name} | {' | '.join(f'{1e3 * one:,.1f} ms' for one in seconds)} | {ratio:.2f} |", flush=True)
    return ratio


def ask(db: fabricscope.Connection, query: str) -> list[tuple[object, ...]]:
    return [row[:3] for row in db.sql(query).fetchall()]


def connect_and_ask(store: Store, query: str) -> list[tuple[object, ...]]:
    with fabricscope.connect(store.location) as db:
        return ask(db, query)


def command(store: Store, *words: str) -> list[list[bytes]]:
    line = [sys.executable, "-m", "fabricscope", "sql", *words, "--store", store.location, "--format", "csv"]
    return [row.split(b",")[:3] for row in subprocess.run(line, check=True, capture_output=True).stdout.split()]


def settled(folder: Path, ports: int) -> None:
    written, hour = Store.create(folder / "written"), HOUR // INTERVAL_NS
    for first in range(0, 3 * hour, step := max(1, FILE_ROWS // ports)):
        written.tables["queues"].append(polls(ports, range(first, min(first + step, 3 * hour))))
    stores = [written]
    for thorough in (False, True):
        stores.append(Store.open(shutil.copytree(written.path, folder / str(thorough), copy_function=os.link)))
        StoreMaintenance(stores[-1], MaintenanceSettings(), thorough, lambda: time.time_ns() + HOUR // 4).round()
    print("| | As written | A service's | Tidied | Tidied over written |\n|---|---|---|---|---|")
    one_port = "device = 'leaf3' AND port = 'Ethernet5'"
    conditions = {
        **{f"All ports, the last {span}": f"ts_ns > ago_ns('{span}')" for span in ("5m", "15m", "20m", "1h")},
        "One port, the last 5m": f"{one_port} AND ts_ns > ago_ns('5m')",
        "One port, the last 15m": f"{one_port} AND ts_ns > ago_ns('15m')",
        "One port, all three hours": one_port,
        "All ports, all three hours": "true",
        "All ports, 5m of the first hour": "ts_ns BETWEEN ago_ns('150m') AND ago_ns('145m')",
    }
    for name, condition in conditions.items():
        compare(name, [partial(ask, fabricscope.connect(s.location), BUSIEST.format(condition)) for s in stores], 5)


def with_listed_history(path: Path, count: int) -> Store:
    """Files of 2 s each, which the log lists but which do not exist, so a query that opened one would fail."""
    store = Store.create(path)
    table = store.tables["queues"]
    table.identity()
    model = table.write_file(polls(64, range(1)))
    known, listed = json.loads(model.stats), []
    for age in range(1, count + 1):
        known["minValues"]["ts_ns"], known["maxValues"]["ts_ns"] = (EPOCH - (2 * age + n) * SECOND for n in (2, 0))
        listed.append(replace(model, path=f"part-{uuid.uuid4().hex}.parquet", stats=json.dumps(known)))
    DeltaTable(table.uri).create_write_transaction(listed, "append", DeltaTable(table.uri).schema())
    DeltaTable(table.uri).create_checkpoint()
    return store


def files(folder: Path, ports: int, many: int) -> list[str]:
    """Returns the costs that should be flat, and are not."""
    stores = [with_listed_history(folder / str(n), count - COMMITS) for n, count in enumerate((FEW_FILES, many))]
    tables = [store.tables["queues"] for store in stores]
    claims = [table.claim(f"claim-{n}" for n in range(16)) for table in tables]
    poll, ratios = 0, {}

    def commit() -> list[float]:
        nonlocal poll
        rows, poll = polls(ports, range(poll, poll + 1)), poll + 1
        marks = (WriterState(mine, {f"offset-{n}": poll for n in range(16)}) for mine in claims)
        return [cpu_seconds(partial(table.append, rows, one)) for table, one in zip(tables, marks, strict=True)]

    def page(store: Store) -> list[tuple[object, ...]]:
        forget_answers()
        period = Period(store, choose(extent(store), last="5m"))
        assert freshness(store, EPOCH).mode == "recording"
        return period.query(BUSIEST.format("true").replace("queue_rates", "queues")).drop(pl.last()).rows()

    def flat(name: str, actions: list[Callable[[], object]], repeats: int, between: Callable[[], object]) -> None:
        ratios[name] = compare(name, actions, repeats, between)

    costs = list(zip(*(commit() for _ in range(COMMITS)), strict=True))
    print("| Live files |", *(f"{table.files().height:,} |" for table in tables), "Ratio |\n|---|---|---|---|")
    ratios["Commit"] = report("Commit, median", [statistics.median(one) for one in costs])
    report("Commit, mean with checkpoints", [statistics.mean(one) for one in costs])
    report("Commit, longest", [max(one) for one in costs])
    asks: list[Callable[[], object]] = [partial(ask, fabricscope.connect(s.location), RECENT) for s in stores]
    flat("Open connection, after each commit, `ago_ns('5m')`", asks, 31, commit)
    flat("A dashboard's query, after each commit", [partial(page, Store.open(s.location)) for s in stores], 21, commit)
    # By now the larger table is half way between two checkpoints, as it is on average.
    compare("New connection, `ago_ns('5m')`", [partial(connect_and_ask, s, RECENT) for s in stores], 15, commit)
    flat("`fabricscope sql`, `ago_ns('5m')`", [partial(command, store, RECENT) for store in stores], 7, commit)
    return [name for name, ratio in ratios.items() if ratio > FLAT]


def one_round(path: Path, settings: MaintenanceSettings, thorough: bool) -> tuple[float, float]:
    """CPU seconds, and this process's peak memory in GB. A small store goes first, to load the libraries."""
    with tempfile.TemporaryDirectory() as folder:
        small = Store.create(folder)
        small.tables["queues"].append(polls(64, range(1)))
        StoreMaintenance(small, settings, thorough=True).round()
    seconds = cpu_seconds(StoreMaintenance(Store.open(path), settings, thorough, lambda: time.time_ns() + DAY).round)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, int(status["VmHWM"].split()[0]) / 1e6


def maintenance(folder: Path, ports: int, count: int) -> None:
    def measure(path: Path, settings: MaintenanceSettings, thorough: bool = False) -> tuple[float, float]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(one_round, path, settings, thorough).result()

    store, costs = Store.create(folder / "large"), []
    for numbers in (range(count // 3), range(count // 3, count)):
        for poll in numbers:
            for part in polls(ports, range(poll, poll + 1)).iter_slices(2**20):
                store.tables["queues"].append(part)
        seconds, peak = measure(folder / "large", MaintenanceSettings())
        costs.append(seconds)
        print(f"Rolling up {numbers.stop} polls of {ports:,} ports: {seconds:.1f} s, {peak:.2f} GB")
    assert store.read("queue_rollups", columns=["samples"])["samples"].sum() == ports * count
    rate = ports * (count - count // 3) / (costs[1] - costs[0])
    print(f"  {rate:,.0f} further rows a second: {FULL_RATE / rate:.0%} of a core at {FULL_RATE:,} rows a second")

    store = Store.create(folder / "hour")
    for first in range(0, HOUR // INTERVAL_NS, 30):
        store.tables["queues"].append(polls(SETTLED_PORTS, range(first, first + 30)))
    seconds, peak = measure(folder / "hour", MaintenanceSettings(rollup_period=None), thorough=True)
    rate = store.tables["queues"].files()["num_records"].sum() / seconds
    print(f"Settling an hour of {SETTLED_PORTS:,} ports: {seconds:.1f} s, {peak:.2f} GB")
    print(f"  {rate:,.0f} rows a second: {FULL_RATE / rate:.0%} of a core at {FULL_RATE:,} rows a second")

    store = Store.create(folder / "small")
    for poll in range(20):
        store.tables["queues"].append(polls(MERGED_ROWS_A_ROUND // 20, range(poll, poll + 1)))
    seconds, peak = measure(folder / "small", MaintenanceSettings(rollup_period=None))
    print(f"Merging a round's {MERGED_ROWS_A_ROUND:,} rows from 20 files into {store.tables['queues'].files().height}:")
    print(f"  {seconds:.1f} s, {peak:.2f} GB: {seconds / 60:.0%} of a core at a round a minute")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["files", "settled", "maintenance"])
    parser.add_argument("--files", type=int, default=40_000)
    parser.add_argument("--ports", type=int)
    parser.add_argument("--polls", type=int, default=12)
    given = parser.parse_args()
    if given.files < FEW_FILES:
        parser.error(f"--files must be at least {FEW_FILES}")
    with tempfile.TemporaryDirectory() as folder:
        if given.part == "files":
            if growing := files(Path(folder), given.ports or 1024, given.files):
                sys.exit(f"More than {FLAT} times the cost: {'; '.join(growing)}")
        elif given.part == "settled":
            settled(Path(folder), given.ports or 8192)
        else:
            maintenance(Path(folder), given.ports or 2**20, given.polls)


if __name__ == "__main__":
    main()
