"""A review of 30 days of 1,024 GPUs, as a command of its own. The store is generated.

    python -m benchmarks.review [--days 30] [--gpus 1024]

It exits with 1 if the command takes 5 CPU-seconds or more, or misses the part that was made to fail most.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.history import EPOCH, cpu_seconds
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_log import record_incidents
from fabricscope.ingest.store.maintenance.table_files import EXPIRED
from fabricscope.model.incident import Evidence, Incident, JobImpact, Root, Victim
from fabricscope.model.units import DAY, HOUR, MINUTE, SECOND

TARGET_S, POLL_NS, SAMPLED_HOURS, INCIDENTS_A_DAY = 5, 15 * SECOND, 2, 20


def cabling(gpus: int) -> pl.DataFrame:
    """A NIC for each GPU, and as many links again between leaves and spines."""
    down = [(f"gpu{n // 8}", f"rdma{n % 8}", f"leaf{n // 32}", f"Ethernet{n % 32}") for n in range(gpus)]
    up = [(f"leaf{n // 32}", f"Ethernet{32 + n % 32}", f"spine{n % 32}", f"Ethernet{n // 32}") for n in range(gpus)]
    return pl.DataFrame(down + up, ["a_device", "a_port", "b_device", "b_port"], orient="row")


def fill_ports(store: Store, links: pl.DataFrame, hours: int) -> None:
    """A roll-up for each hour whose samples have expired, and samples of the last hours."""
    ports = pl.concat(links.select(device=f"{end}_device", port=f"{end}_port") for end in "ab")
    random, rollups, files = np.random.default_rng(0), store.tables["port_rollups"], []

    def measured(rows: pl.DataFrame) -> pl.DataFrame:
        load, corrected = random.uniform(0, 400, rows.height), random.poisson(1000, rows.height)
        zeros = dict.fromkeys(("errors", "uncorrected", "transitions", "discards"), 0)
        return rows.with_columns(rx_gbps=load, tx_gbps=load, corrected=corrected, retransmits_per_s=0.0, **zeros)

    rollups.identity()
    expired_ns = EPOCH + (hours - SAMPLED_HOURS) * HOUR
    for start_ns in range(EPOCH, expired_ns, HOUR):
        times = {"start_ns": start_ns, "end_ns": start_ns + HOUR, "last_ns": start_ns + HOUR - POLL_NS}
        rows = measured(ports).with_columns(source=0, samples=HOUR // POLL_NS, covered_ns=HOUR, **times)
        files.append(rollups.write_file(rollups.table.complete(rows)))
    rollups.swap([], files, {}, lambda _: False)
    samples = store.tables["ports"]
    for start_ns in range(expired_ns, EPOCH + hours * HOUR, 30 * MINUTE):
        polls = pl.DataFrame({"ts_ns": range(start_ns, start_ns + 30 * MINUTE, POLL_NS)})
        rows = measured(polls.join(ports, how="cross")).with_columns(interval_ns=POLL_NS)
        samples.append(samples.table.complete(rows))
    samples.swap([], [], {EXPIRED: expired_ns}, lambda _: False)


def fault(name: str, link: tuple[str, ...], start_ns: int, end_ns: int) -> Incident:
    return Incident(
        id=name,
        kind="corruption",
        severity="warn",
        layer="fabric",
        state="resolved",
        root=Root(device=link[0], port=link[1]),
        start_ns=start_ns,
        end_ns=end_ns,
        detected_ns=start_ns,
        last_seen_ns=end_ns,
        summary=f"{link[0]}:{link[1]} receives damaged frames from {link[2]}:{link[3]}.",
        action="Drain the link, then clean or replace its optics and cable.",
        victims=tuple(Victim(device=link[2], port=f"Ethernet{n}") for n in range(4)),
        evidence=(Evidence(what="frames with errors in one sample", value=40, unit="count", normal=0),) * 4,
        jobs=(JobImpact(job=str(start_ns // DAY), gpus=256, slowdown=1.2, gpu_hours_lost=7),),
    )


def fill_incidents(store: Store, links: pl.DataFrame, days: int) -> None:
    """Ten minutes each, a tenth of them on the first link. One more stays open throughout. Each poll revises them."""
    random, log = np.random.default_rng(0), store.tables["incident_log"]
    starts = range(EPOCH, EPOCH + days * DAY, DAY // INCIDENTS_A_DAY)
    places = (links.row(int(random.integers(links.height)) * (n % 10 > 0)) for n in range(len(starts)))
    brief = [fault(str(ns), link, ns, ns + 10 * MINUTE) for ns, link in zip(starts, places, strict=True)]
    record_incidents(store, [*brief, fault("standing", links.row(1), EPOCH, EPOCH + days * DAY)], 0)
    polls = pl.int_ranges("start_ns", "end_ns", POLL_NS)
    revisions = log.read().with_columns(recorded_ns=polls).explode("recorded_ns").sort("recorded_ns")
    revisions = revisions.with_columns(
        pl.col("document").str.replace('"updated_ns":0', pl.format('"updated_ns":{}', "recorded_ns"), literal=True),
        revision=pl.int_range(pl.len()) + len(starts) + 2,
    )
    for rows in revisions.iter_slices(50_000):
        log.append(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--gpus", type=int, default=1024)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store, links = Store.create(Path(folder) / "store"), cabling(given.gpus)
        store.upsert("links", links)
        fill_ports(store, links, 24 * given.days)
        fill_incidents(store, links, given.days)
        for name in ("port_rollups", "ports", "incident_log"):
            print(f"{name}: {store.tables[name].files()['num_records'].sum():,} rows")
        line = [sys.executable, "-m", "fabricscope", "review", "--store", store.location, "--last", f"{given.days}d"]
        line += ["--format", "json", "--out", f"{folder}/review.html"]
        printed: list[bytes] = []
        seconds = min(cpu_seconds(lambda: printed.append(subprocess.check_output(line))) for _ in range(2))
    parts = json.loads(printed[0])["parts"]
    print(f"{len(parts):,} parts reviewed in {seconds:.2f} CPU-seconds, start-up included")
    sys.exit(
        seconds >= TARGET_S or parts[0]["port"] != links["a_port"][0] or parts[0]["device"] != links["a_device"][0]
    )


if __name__ == "__main__":
    main()
