"""CPU to store, diagnose and tidy a capture, beside ClickHouse that only stores it and applies one pause threshold.

    python -m benchmarks.clickhouse --chdb PYTHON [--ports N] [--polls N] [--captures FOLDER...]

Both read the same Parquet files, each in processes of its own. Of `--captures`, only the bytes of `ports` are compared.
"""

import argparse
import json
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow.parquet as pq

import fabricscope
from benchmarks.processes import FABRICSCOPE, Usage, run
from benchmarks.rig import Ledger, against, conclude, scratch, store_problems
from benchmarks.tiles import TIMED, Tiles
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.ingest.store.maintenance.settling import LAST_NS
from fabricscope.model.schema import concat
from fabricscope.model.tables import PORTS, QUEUES
from fabricscope.model.units import format_duration

TARGET_OF_CPU, TARGET_BYTES, LIMIT_S = 1, 6, 3600
FOR_COUNTERS, PLAIN = "Delta, ZSTD(1)", "ZSTD(1)"
_ROWS_A_GROUP = 262_144


def write_capture(tiles: Tiles, folder: Path) -> Ledger:
    folder.mkdir()
    sent, polls, writers = Ledger(), iter(tiles), dict[str, pq.ParquetWriter]()
    for name, rows in sent.add(tiles.static).items():
        rows.write_parquet(folder / f"{name}.parquet")
    with ExitStack() as stack:
        while some := list(islice(polls, max(1, _ROWS_A_GROUP // tiles.ports))):
            for name, rows in sent.add(concat(some)).items():
                arrow = rows.to_arrow(compat_level=pl.CompatLevel.oldest())
                if name not in writers:
                    texts, file = [one.name for one in rows if one.dtype == pl.String], folder / f"{name}.parquet"
                    writers[name] = stack.enter_context(pq.ParquetWriter(file, arrow.schema, use_dictionary=texts))
                writers[name].write_table(arrow)
    return sent


def clickhouse(python: Path, capture: Path, folder: Path, *codecs: str) -> tuple[Usage, list[dict[str, Any]]]:
    # With -P, as this folder has modules whose names are those of libraries.
    command = [python, "-P", Path(__file__).with_name("clickhouse_job.py"), capture, folder / "clickhouse", *codecs]
    job = run("clickhouse", [command], folder, LIMIT_S)
    return job.usage, [json.loads(line) for line in job.logs[0].read_text().splitlines() if line.startswith("{")]


def bytes_a_row(store: Store, name: str, but_last_ns: int = 0) -> float:
    files = store.tables[name].files()
    files = files.filter(pl.col("max.ts_ns") <= pl.max("max.ts_ns") - but_last_ns) if but_last_ns else files
    return float(files["size_bytes"].sum() / files["num_records"].sum())


def on_tiles(python: Path, tiles: Tiles, folder: Path) -> list[str]:
    sent, store = write_capture(tiles, capture := folder / "capture"), folder / "store"
    print(f"{tiles}\n{sent}\n", flush=True)
    ours = {"analyze": run("analyze", [[*FABRICSCOPE, "analyze", capture, "--store", store]], folder, LIMIT_S).usage}
    new = {table.name: bytes_a_row(Store.open(store), table.name) for table in TIMED}
    ours["tidy"] = run("tidy", [[*FABRICSCOPE, "tidy", "--store", store]], folder, LIMIT_S).usage
    theirs, (*stored, alarms) = clickhouse(python, capture, folder, FOR_COUNTERS)
    print("| | CPU seconds | Peak GB |\n|---|---|---|")
    for name, usage in (*ours.items(), ("ClickHouse", theirs)):
        print(f"| {name} | {usage.cpu_s:.1f} | {usage.peak_bytes / 1e9:.2f} |")
    print("\n| Bytes a row | New | Tidied | ClickHouse |\n|---|---|---|---|")
    tidied = {name: bytes_a_row(Store.open(store), name) for name in new}
    for one in (one for one in stored if one["table"] in new):
        print(f"| {(name := one['table'])} | {new[name]:.1f} | {tidied[name]:.1f} | {one['bytes'] / one['rows']:.1f} |")
    ratio = sum(usage.cpu_s for usage in ours.values()) / theirs.cpu_s
    print(f"\n{against('CPU over that of ClickHouse', ratio, TARGET_OF_CPU, '.2f', most=True)}")
    print(against("Bytes a row of queues", tidied[QUEUES.name], TARGET_BYTES, ".2f", most=True), flush=True)
    if tiles.polls * tiles.interval_ns > 2 * LAST_NS:
        print(
            f"  Before the last {format_duration(LAST_NS)}: {bytes_a_row(Store.open(store), QUEUES.name, LAST_NS):.2f}"
        )
    problems = [f"ClickHouse lost rows of {one['table']}" for one in stored if one["rows"] != sent.rows[one["table"]]]
    held = {f"{one.peer_device}:{one.peer_port}" for one in tiles.truth if one.kind == "pause_storm"}
    problems += [f"ClickHouse raised no alarm for {port}" for port in held - set(alarms["paused"])]
    return problems + store_problems(store, sent, tiles)


def on_captures(python: Path, captures: Sequence[Path], folder: Path) -> None:
    """ClickHouse gets the counters alone, and then the rows as we store them, with their rates."""
    print(
        f"\n| Bytes a row | Rows | Ours | Counters: {FOR_COUNTERS} | {PLAIN} | With rates: {FOR_COUNTERS} | {PLAIN} |"
    )
    print("|---" * 7 + "|")
    for number, capture in enumerate(captures):
        (own := folder / f"capture-{number}").mkdir()
        fabricscope.analyze(capture, store=own / "store")
        StoreMaintenance(store := Store.open(own / "store"), MaintenanceSettings(), thorough=True).round()
        rows, sizes = store.read(PORTS.name), [bytes_a_row(store, PORTS.name)]
        for columns in (PORTS.schema.names(), rows.columns):
            rows[columns].write_parquet(own / f"{PORTS.name}.parquet")
            sizes += [one["bytes"] / one["rows"] for one in clickhouse(python, own, own, FOR_COUNTERS, PLAIN)[1]]
        print(f"| {capture} | {rows.height:,} |", *(f"{size:.1f} |" for size in sizes), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chdb", type=Path, required=True, help="a Python with clickhouse-requirements.txt")
    parser.add_argument("--ports", type=int, default=32_768, help="default: %(default)s; 0 leaves the tiles out")
    parser.add_argument("--polls", type=int, default=360, help="default: %(default)s")
    parser.add_argument("--captures", type=Path, nargs="+", default=[], help="folders that `analyze` can read")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the capture, stores and logs")
    options = parser.parse_args()
    with scratch(options.keep) as folder:
        problems = on_tiles(options.chdb, Tiles(options.ports, options.polls), folder) if options.ports else None
        if options.captures:
            on_captures(options.chdb, options.captures, folder)
    if problems is not None:
        conclude(problems, "both stored every row once, and found the storm; our incidents are the injected faults")


if __name__ == "__main__":
    main()
