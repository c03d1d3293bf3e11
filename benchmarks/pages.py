"""How long each page of the dashboard takes on an hour of 1,024 GPUs at 1 Hz, and on the same hour of ten.

    python -m benchmarks.pages [--hours 10]

The telemetry is generated: 4,096 ports with one lossless queue each, and one step of every GPU a second. Each page is
run whole, without a browser and with its caches emptied, so the time covers its queries and building its figures.
"""

import argparse
import logging
import statistics
import tempfile
import time

import numpy as np
import polars as pl
from streamlit.testing.v1 import AppTest

from fabricscope.analytics.tails import refresh_tails
from fabricscope.analytics.views.period import forget_answers
from fabricscope.analytics.views.planning import forget_plans
from fabricscope.dashboards.visit import Site
from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.incident import Incident, JobImpact, Root, Victim
from fabricscope.model.units import HOUR, MS, SECOND

EPOCH = 1_767_225_600 * SECOND
GPUS, PER_LEAF = 1024, 32
SECONDS_A_FILE = 300
STORM = (3000, 3120)
SHOWN = {"from": str(EPOCH), "to": str(EPOCH + HOUR)}
VIEWS = {
    "Overview": ("overview", {}),
    "Incident, over the whole hour": ("incident", {}),
    "Fabric": ("fabric", {"signal": "load"}),
    "Fabric, one switch": ("fabric", {"device": "leaf2"}),
    "Fabric, one queue": ("fabric", {"device": "leaf2", "port": "p14"}),
    "Jobs": ("jobs", {}),
    "Jobs, ranks": ("jobs", {"view": "ranks"}),
    "Jobs, compared": ("jobs", {"view": "compare"}),
    "Capacity": ("capacity", {"fail": "spine0"}),
    "Capacity, audit": ("capacity", {"view": "audit"}),
    "Pipeline": ("pipeline", {}),
}
LINKS = pl.DataFrame(
    [(f"host{gpu}", "p1", f"leaf{gpu // PER_LEAF}", f"p{gpu % PER_LEAF + 1}") for gpu in range(GPUS)]
    + [
        (f"leaf{leaf}", f"p{PER_LEAF + spine + 1}", f"spine{spine}", f"p{leaf + 1}")
        for leaf in range(GPUS // PER_LEAF)
        for spine in range(PER_LEAF)
    ],
    schema=["a_device", "a_port", "b_device", "b_port"],
    orient="row",
).with_columns(speed_gbps=400.0)
ENDS = pl.concat(LINKS.select(device=f"{end}_device", port=f"{end}_port") for end in "ab").sort("device", "port")


def describe(store: Store) -> None:
    store.upsert("links", LINKS)
    ranks = pl.DataFrame({"rank": range(GPUS)})
    store.upsert("placement", ranks.with_columns(job=pl.lit("train"), host=pl.format("host{}", "rank")))
    storm = Incident(
        id="storm",
        kind="pause_storm",
        severity="page",
        layer="host",
        state="resolved",
        root=Root(device="host77", port="p1"),
        **dict.fromkeys(("start_ns", "detected_ns"), EPOCH + STORM[0] * SECOND),
        **dict.fromkeys(("end_ns", "last_seen_ns"), EPOCH + STORM[1] * SECOND),
        summary="host77:p1 sends pause and takes nothing.",
        action="Isolate host77.",
        victims=(Victim(device="leaf2", port="p14", paused_fraction=1, hops=1, paused_by="host77"),),
        jobs=(JobImpact(job="train", gpus=GPUS),),
    )
    row = {"revision": 1, "id": storm.id, "document": storm.model_dump_json()}
    store.upsert(INCIDENT_LOG.name, pl.DataFrame([row]))


def fill(store: Store, first: int, last: int) -> None:
    """Every port's lossless queue, every port, and one step of every GPU, each second."""
    for start in range(first, last, SECONDS_A_FILE):
        seconds = np.arange(start, start + SECONDS_A_FILE)
        rng = np.random.default_rng(abs(start))
        samples = pl.DataFrame({"ts_ns": EPOCH + seconds * SECOND}).join(ENDS, how="cross", maintain_order="left_right")
        load = pl.Series(rng.uniform(0.4, 0.6, samples.height))
        marks = pl.Series(rng.uniform(-0.2, 0.05, samples.height)).clip(0)
        sent = (pl.col("ts_ns") - EPOCH + 10**15) * 25 + (load * 1e9).cast(pl.Int64)
        samples = samples.with_columns(tx_bytes=sent, interval_ns=SECOND, reset=False)
        storm = (pl.col("ts_ns") - EPOCH).is_between(STORM[0] * SECOND, STORM[1] * SECOND)
        held = (storm & (pl.col("device") == "leaf2") & (pl.col("port") == "p14")).cast(pl.Float64)
        holding = (storm & (pl.col("device") == "host77")).cast(pl.Float64)
        queues = samples.with_columns(
            queue=3,
            peak_bytes=(load * 1e5 + held * 8e6).cast(pl.Int64),
            gbps=load * 400,
            utilization=load,
            paused_fraction=held,
            pausing_fraction=holding,
            ecn_fraction=marks,
            drops=0,
            pfc_rx_per_s=held * 12_000,
            pfc_tx_per_s=holding * 12_000,
        )
        store.tables["queues"].append(queues)
        store.tables["ports"].append(samples.with_columns(up=True, tx_gbps=load * 400, errors=0, discards=0))
        steps = pl.DataFrame({"step": seconds}).join(pl.DataFrame({"rank": range(GPUS)}), how="cross")
        steps = steps.with_columns(job=pl.lit("train"), seq="step", n_ranks=GPUS, host=pl.format("host{}", "rank"))
        began, compute = EPOCH + pl.col("step") * SECOND, pl.Series(rng.integers(600 * MS, 620 * MS, steps.height))
        exchange = steps.with_columns(
            op=pl.lit("all_reduce"),
            communicator=pl.lit("dp"),
            bytes=10**10,
            start_ns=began + compute,
            duration_ns=900 * MS - compute,
        )
        computing = steps.with_columns(op=pl.lit("compute"), start_ns=began, duration_ns=compute)
        store.tables["collectives"].append(pl.concat([computing, exchange], how="diagonal_relaxed"))
    refresh_tails(store, EPOCH + first * SECOND, EPOCH + last * SECOND, 10 * SECOND)


def script(site: object, page: str) -> None:
    from fabricscope.dashboards.app import show

    show(site, page)


def run_once(store: Store, page: str, selection: dict[str, str]) -> tuple[float, float]:
    forget_answers()
    forget_plans()
    app = AppTest.from_function(script, args=(Site(store), page), default_timeout=600)
    app.query_params.update(SHOWN | selection)
    began, used = time.perf_counter(), time.process_time()
    app.run()
    if app.exception or any("cannot be shown" in one.proto.body for one in app.get("html")):
        raise RuntimeError(f"{page} failed: {app.exception}")
    return time.perf_counter() - began, time.process_time() - used


def measure(store: Store) -> dict[str, list[float]]:
    """Median seconds and CPU-seconds of three runs. Only the first imports and compiles."""
    runs = {name: [run_once(store, *view) for _ in range(3)] for name, view in VIEWS.items()}
    return {name: [statistics.median(column) for column in zip(*times, strict=True)] for name, times in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hours", type=int, default=10, help="Length of the longer history; each hour takes 0.5 GB.")
    hours = parser.parse_args().hours
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        store = Store.create(folder)
        describe(store)
        fill(store, 0, 3600)
        short = measure(store)
        fill(store, -3600 * (hours - 1), 0)
        long = measure(store)
    print(f"{'Page':32}{'1 h, s':>8}{'CPU s':>8}{f'{hours} h, s':>9}{'CPU s':>8}{'ratio':>7}")
    for name in VIEWS:
        (wall, cpu), (long_wall, long_cpu) = short[name], long[name]
        print(f"{name:32}{wall:8.2f}{cpu:8.2f}{long_wall:9.2f}{long_cpu:8.2f}{long_wall / wall:7.2f}")


if __name__ == "__main__":
    main()
