"""CPU time and memory of the correlator alone, by the size of the fabric and of its jobs.

    python -m benchmarks.correlator [--gpus 1024 32768 131072] [--poll 10] [--seconds 80] [--jobs 1x4096 512x64]
        [--tiles 1048576x5 2100224x100]

It prints the rows that the correlator is sent and its CPU time, for each second of telemetry, and the memory that it
has added to its process by the end. `--tiles` takes the load of the service's benchmarks, as ports x faults. Otherwise
the rows are generated, not simulated.

That fabric has eight planes and 32 ports a GPU, and each device is polled in its own second of the interval. Unless it
is calm, 1% of switch ports always mark, 0.01% mark by chance, 0.1% of links pause a little, eight links are down, four
corrupt frames, and a NIC storms through the last quarter of the run. Each job takes a step a second (compute, a
collective within each server and one across servers), and one rank slows halfway.
"""

import argparse
import gc
import pickle
import resource
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.tiles import FAULTS, Tiles
from fabricscope.analytics.correlator import Correlator
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.worker.digester import Digester
from fabricscope.config import Config
from fabricscope.ingest.event_time.times import event_times
from fabricscope.ingest.wire.digest import Digest
from fabricscope.ingest.wire.digest_tables import DIGEST_TABLES
from fabricscope.model.derived_tables import STORED
from fabricscope.model.keys import NAME
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import COLLECTIVES, LINKS, PORTS, QUEUES, SIGNALS
from fabricscope.model.topology import Topology
from fabricscope.model.units import MS, SECOND
from fabricscope.recorder import Recorder

EPOCH = 1_767_225_600 * SECOND
PLANES, RADIX = 8, 256


def links_of(gpus: int) -> pl.DataFrame:
    """In each plane, a link from every host to its leaf, and as many from the leaves to the spines."""
    plane, at = pl.int_range(PLANES * gpus) // gpus, pl.int_range(PLANES * gpus) % gpus
    leaf, slot = pl.format("leaf{}-{}", plane, at // RADIX), at % RADIX
    down = pl.format("host{}", at), pl.format("p{}", plane), leaf, pl.format("d{}", slot)
    up = leaf, pl.format("u{}", slot), pl.format("spine{}-{}", plane, slot), pl.format("d{}", at // RADIX)
    tiers = (pl.select(**dict(zip(LINKS.keys, ends, strict=False)), speed_gbps=100.0) for ends in (down, up))
    return LINKS.complete(pl.concat(tiers))


def polls(links: pl.DataFrame, poll: int, seconds: int, calm: bool = False) -> Iterator[Batch]:
    """A second of rows at a time, with their rates. Link `i` has the ports `2i` and `2i + 1`."""
    rng, n = np.random.default_rng(0), 2 * links.height
    ends = pl.concat(links.select(device=f"{e}_device", port=f"{e}_port", id=2 * pl.int_range(pl.len()) + i)
                     for i, e in enumerate("ab"))  # fmt: skip
    ends = ends.with_columns(phase=pl.col("device").hash(0) % poll).sort("phase", pl.col("device").hash(1), "id")
    port, starts = ends["id"].to_numpy(), np.searchsorted(ends["phase"].to_numpy(), np.arange(poll + 1))
    keys = ends.select(pl.col("device", "port").cast(NAME), queue=pl.lit(3, pl.Int64))
    marks, blips = rng.random(n) < 0.01 * (not calm), np.repeat(rng.random(n // 2) < 0.001 * (not calm), 2)
    faulty = np.flatnonzero(np.isin(port // 2, broken := rng.choice(n // 4, 12, replace=False) + n // 4))
    down, corrupt = np.isin(port[faulty] // 2, broken[:8]), np.isin(port[faulty], 2 * broken[8:])
    # The port toward the first host, and the spines' ports toward its leaf.
    stopped = np.isin(np.arange(n), [1, *range(n // 2 + 1, n // 2 + 2 * RADIX, 2)])
    del ends
    for second in range(seconds):
        series = np.arange(starts[second % poll], starts[second % poll + 1])
        own, storm = port[series], second >= 0.75 * seconds and not calm
        held, holding, on_host = stopped[own] & storm, stopped[own ^ 1] & storm, (own < n // 2) & (own % 2 == 0)
        marked = (marks[own] | (rng.random(len(own)) < 1e-4 * (not calm))) & ~on_host
        paused, pausing = np.maximum(held, 0.004 * blips[own]), np.maximum(holding, 0.004 * blips[own])
        depth = np.where(on_host, np.nan, np.where(held, 8e6, rng.integers(0, 20_000, len(own))))
        rates = {"gbps": rng.uniform(45, 50, len(own)) * ~held, "drops": 0 * paused}
        rates |= {"paused_fraction": paused, "pausing_fraction": pausing}
        rates |= {"pfc_rx_per_s": 3000 * paused, "pfc_tx_per_s": 3000 * pausing}
        rates |= {"ecn_fraction": 0.001 * marked, "ecn_marked_per_s": 1500.0 * marked}
        queues = {"depth_bytes": depth, "peak_bytes": depth + 30_000}
        ports = {"up": ~down, "errors": 40 * corrupt}
        batch = {
            QUEUES.name: _rows(QUEUES.name, keys[series], queues | (rates if second >= poll else {}), second, poll)
        }
        if second % poll == 0 and not calm:
            batch[PORTS.name] = _rows(PORTS.name, keys[faulty].drop("queue"), ports, second, poll)
        yield batch


def _rows(table: str, keys: pl.DataFrame, columns: dict[str, np.ndarray], second: int, poll: int) -> pl.DataFrame:
    rates = pl.DataFrame(columns, nan_to_null=True).cast(pl.Float64)
    given = {one.column.name: pl.lit(0) for one in SIGNALS[table] if one.column and one.rate and one.name in columns}
    times = {"ts_ns": pl.lit(EPOCH + second * SECOND), "interval_ns": pl.lit(poll * SECOND if second >= poll else None)}
    rows = keys.hstack(rates).with_columns(**given, **times)
    return keys.hstack(STORED[table].complete(rows.drop(keys.columns)).drop(keys.columns))


def digested(links: pl.DataFrame, batches: Iterable[Batch]) -> Iterator[Digest]:
    """What one worker makes of them."""
    return map(Digester((), Topology.build(links)).digest, batches)


def steps(jobs: int, ranks: int, seconds: int) -> Iterator[Digest]:
    rng, every = np.random.default_rng(0), pl.int_range(jobs * ranks)
    members = pl.select(job=pl.format("job{}", every // ranks), rank=every % ranks, host=pl.format("n{}", every // 8))
    rank, left = pl.col("rank"), pl.col("took").max().over("job")
    for step in range(seconds):
        took = rng.normal(400 * MS, 4 * MS, members.height).astype(np.int64)
        took[3] *= 1 + (step >= seconds // 2)
        rows, start = members.with_columns(took=took, seq=step, step=step), pl.lit(EPOCH + step * SECOND)
        parts = [rows.with_columns(op=pl.lit("compute"), start_ns=start, duration_ns="took")]
        for op, communicator, size, entered, ended in (
            (
                "all_gather",
                pl.format("tp{}", rank // 8),
                8,
                pl.col("took"),
                pl.col("took").max().over("host") + 20 * MS,
            ),
            ("all_reduce", pl.format("dp{}", rank % 8), ranks // 8, left + 20 * MS, left + 100 * MS),
        ):
            times = {"start_ns": start + entered, "duration_ns": ended - entered}
            parts.append(
                rows.with_columns(op=pl.lit(op), communicator=communicator, n_ranks=size, bytes=2**30, **times)
            )
        signals = frozenset(f"{COLLECTIVES.name}.{name}" for name in COLLECTIVES.schema)
        yield Digest({COLLECTIVES.name: pl.concat(map(COLLECTIVES.complete, parts))}, signals)


def digests(tiles: Tiles, recorder: Recorder) -> Iterator[Digest]:
    """A second of rows at a time."""
    left: Batch = {}
    for number, batch in enumerate(tiles):
        digest = recorder.take(batch)
        left = concat([left, digest.rows])
        for second in range(1, tiles.interval_ns // SECOND + 1):
            end_ns = EPOCH + number * tiles.interval_ns + second * SECOND
            due = {name: event_times(DIGEST_TABLES[name], rows) <= end_ns for name, rows in left.items()}
            yield Digest({name: rows.filter(due[name]) for name, rows in left.items()}, digest.signals)
            left = {name: rows.filter(~due[name]) for name, rows in left.items()}


def feed(static: Batch, source: Iterator[Digest], warm: int) -> str:
    """The first `warm` seconds are the start-up, which the other times leave out."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_correlate, pickle.dumps(static), list(map(pickle.dumps, source)), warm).result()


def _correlate(static: bytes, digests: list[bytes], warm: int) -> str:
    gc.set_threshold(50_000, 20, 20)  # as `fabricscope run` does
    correlator, cpu, rows, found, before = Correlator(DiagnosisSettings()), [], [], {}, _resident_gb()
    correlator.describe(pickle.loads(static))
    for second, digest in enumerate(map(pickle.loads, digests)):
        start = time.process_time()
        found |= {one.id: one.kind for one in correlator.feed(digest, EPOCH + (second + 1) * SECOND)}
        cpu.append(time.process_time() - start)
        rows.append(sum(map(len, digest.rows.values())))
    assert "error" not in correlator.summary.values()
    return (
        f"{np.mean(rows[warm:]):9,.0f} {1e3 * np.mean(cpu[warm:]):8.1f} {1e3 * max(cpu[warm:]):8.0f}"
        f" {1e3 * sum(cpu[:warm]):8.0f} {_resident_gb() - before:6.2f}  {dict(sorted(Counter(found.values()).items()))}"
    )


def _resident_gb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e9


def fabric_line(gpus: int, poll: int, calm: bool, seconds: int) -> str:
    links = links_of(gpus)
    fed = feed({LINKS.name: links}, digested(links, polls(links, poll, seconds, calm)), 2 * poll)
    return f"{2 * links.height:>10,} {'calm ' if calm else 'worn '} {fed}"


def tiles_line(shape: str, seconds: int) -> str:
    ports, faults = map(int, shape.split("x"))
    tiles = Tiles(ports, max(11, seconds // 10), list(islice(cycle(FAULTS), faults)))
    (recorder := Recorder(Config(), None)).take(tiles.static)
    return f"{ports:>10,} tiled {feed(recorder.changed_static() or {}, digests(tiles, recorder), 20)}"


def jobs_line(shape: str, seconds: int) -> str:
    jobs, ranks = map(int, shape.split("x"))
    return f"{shape:>10} ranks {feed({}, steps(jobs, ranks, seconds), 3 * seconds // 4)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, nargs="*", default=[1024, 32768], help="multiples of 256, from 512")
    parser.add_argument("--poll", type=int, default=10, help="seconds between a device's polls")
    parser.add_argument("--seconds", type=int, default=80)
    parser.add_argument("--jobs", nargs="*", default=["1x32768", "512x64"], help="jobs x ranks of each")
    parser.add_argument("--tiles", nargs="*", default=[], help="ports x faults")
    options = parser.parse_args()
    print(f"{'':16}    rows/s     ms/s    worst start-up     GB  incidents")
    lines = [(fabric_line, gpus, options.poll, calm) for gpus in options.gpus for calm in (True, False)]
    lines += [(jobs_line, one) for one in options.jobs] + [(tiles_line, one) for one in options.tiles]
    for line, *given in lines:
        print(line(*given, options.seconds), flush=True)


if __name__ == "__main__":
    main()
