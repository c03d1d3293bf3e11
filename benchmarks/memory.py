"""Memory follows the number of series, and not the length of the input.

    python -m benchmarks.memory [series] [length] [analyze] [--ports N] ...

series   the service's peak at a million series
length   its peak over a run, and over one ten times as long
analyze  the peak of `analyze` on one capture in Parquet, in CSV, and in Parquet that is not in time order
"""

import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from benchmarks.processes import FABRICSCOPE, Usage, run
from benchmarks.rig import Ledger, Rig, against, arguments, conclude, rig, scratch, store_problems
from benchmarks.tiles import Tiles, misdiagnoses
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.model.incident import Incident
from fabricscope.model.tables import QUEUES

PARTS = ("series", "length", "analyze")
TARGET_GB, FLAT_BELOW = 1.5, 1.25
_ROWS_A_GROUP = 500_000


def serve(bench: Rig, name: str, tiles: Tiles, workers: int, limit_s: float, problems: list[str]) -> Usage:
    sent, store = bench.fill(chain([tiles.static], tiles), KafkaSettings(topic_prefix=name)), bench.folder / name
    usage = run(name, bench.service(store, workers, {"kafka": {"topic_prefix": name}}), bench.folder, limit_s).usage
    problems += store_problems(store, sent, tiles)
    print(f"\n{tiles}\n{sent}\n  {usage.ended - usage.started:.0f} s; {usage.memory()}", flush=True)
    return usage


def write_capture(tiles: Tiles, folder: Path) -> tuple[Ledger, int]:
    """In Parquet, in time order. Also returns what the rows would take in memory."""
    sent, size, writers = Ledger(), 0, {}
    folder.mkdir()
    with ExitStack() as stack:
        for batch in chain([tiles.static], tiles):
            for name, rows in batch.items():
                table = rows.to_arrow(compat_level=pl.CompatLevel.oldest())
                if name not in writers:
                    writer = pq.ParquetWriter(folder / f"{name}.parquet", table.schema, use_dictionary=False)
                    writers[name] = stack.enter_context(writer)
                writers[name].write_table(table)
                sent.rows[name] += rows.height
                size += table.nbytes
    return sent, size


def as_csv(source: Path, folder: Path) -> None:
    folder.mkdir()
    for file in source.iterdir():
        pl.scan_parquet(file).sink_csv(folder / f"{file.stem}.csv")


def by_device(source: Path, folder: Path) -> None:
    """Each row group of `queues` holds a few devices from the first poll to the last, so statistics are of no help."""
    file = f"{QUEUES.name}.parquet"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(file))
    rows = pl.read_parquet(source / file)
    rows.sort("device").write_parquet(folder / file, row_group_size=_ROWS_A_GROUP, compression="lz4")


def analyze(tiles: Tiles, folder: Path, limit_s: float, problems: list[str]) -> None:
    sent, size = write_capture(tiles, folder / "parquet")
    print(f"\n{tiles}\n{sent}\n{size / 1e9:.2f} GB as Arrow columns")
    print(f"{'analyze':<26}{'GB on disk':>11}{'seconds':>9}{'CPU s':>7}{'peak GB':>9}{'Arrow size over peak':>22}")
    forms: list[tuple[str, str, Callable[[Path, Path], None]]] = [
        ("Parquet", "parquet", lambda source, copy: None),
        ("CSV", "csv", as_csv),
        ("Parquet in device order", "unsorted", by_device),
    ]
    for title, name, convert in forms:
        convert(folder / "parquet", capture := folder / name)
        done = run(name, [[*FABRICSCOPE, "analyze", capture, "--format", "json"]], folder, limit_s)
        usage, text = done.usage, done.logs[0].read_text()
        result, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        problems += misdiagnoses([Incident.model_validate(one) for one in result["incidents"]], tiles.truth)
        if result["rows"] != sent.rows:
            problems.append(f"{title}: the rows read were {result['rows']}")
        print(
            f"{title:<26}{sum(file.stat().st_size for file in capture.iterdir()) / 1e9:>11.2f}"
            f"{usage.ended - usage.started:>9.0f}{usage.cpu_s:>7.0f}{usage.peak_bytes / 1e9:>9.2f}"
            f"{size / usage.peak_bytes:>22.1f}",
            flush=True,
        )


def main() -> None:
    parser = arguments(__doc__, ports=1_048_576, polls=9)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--length-ports", type=int, default=65_536, help="default: %(default)s")
    parser.add_argument("--length-polls", type=int, default=100, help="of the shorter run; default: %(default)s")
    parser.add_argument("--capture-ports", type=int, default=131_072, help="default: %(default)s")
    parser.add_argument("--capture-polls", type=int, default=180, help="default: %(default)s")
    options, problems = parser.parse_args(), list[str]()
    if not (parts := set(options.parts or PARTS)) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if parts & {"series", "length"}:
        with rig(options.keep and options.keep / "service") as bench:

            def peak(name: str, ports: int, polls: int) -> int:
                return serve(bench, name, Tiles(ports, polls), options.workers, options.limit, problems).peak_bytes

            if "series" in parts:
                print(against("  Peak GB", peak("series", options.ports, options.polls) / 1e9, TARGET_GB, ".2f", True))
            if "length" in parts:
                short, long = (peak(f"x{n}", options.length_ports, n * options.length_polls) for n in (1, 10))
                print(against("  The long run's peak over the short one's", long / short, FLAT_BELOW, ".2f", True))
    if "analyze" in parts:
        with scratch(options.keep and options.keep / "analyze") as folder:
            analyze(Tiles(options.capture_ports, options.capture_polls), folder, options.limit, problems)
    conclude(problems, "every row is stored or read once, and the incidents are the injected faults")


if __name__ == "__main__":
    main()
