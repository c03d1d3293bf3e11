"""Streams a simulated week of the production cluster through Kafka, as fast as the service takes it.

The service is killed three times and the broker restarted once, all early, so that one process runs the last four days.
Every row must be stored once. It prints memory, files and commit time by day, and the scorecard.

Run: python -m benchmarks.week
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl

from benchmarks.processes import Running, launched, run
from benchmarks.rig import Rig, against, conclude, rig
from fabricscope.ingest.event_time.times import event_times
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import WriterState
from fabricscope.ingest.store.incident_log import diagnosed_through, entries_of
from fabricscope.ingest.wire import Publisher
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import QUEUES, REJECTS, TABLES
from fabricscope.model.units import DAY, HOUR, format_duration, parse_duration
from fabricscope.studies.evaluation.runs import truth_of
from fabricscope.studies.evaluation.scoring import alerts_of, score
from fabricscope.synth.scenario import load_scenario
from fabricscope.synth.simulation import Simulation

# Shares of the run.
MISHAPS = {0.08: "kill", 0.19: "kill", 0.3: "broker", 0.41: "kill"}
POLLS_A_BATCH, HELD_POLLS, LEAD_POLLS = 20, 3, 120
# A block of rows is checked this long after its end: later than any replay, and before it expires.
BLOCK_NS, CHECKED_AFTER_NS = 3 * HOUR, 9 * HOUR
# Whatever is kept for longer than a day would still be growing on the second.
RETENTION = {"retention": "18h", "rollup_retention": "1d"}
PROBES_A_BLOCK = 5
STALLED_S = 600


class Blocks:
    """Hashes of the keys that were sent, by table and block of time. Rows without a time go by when they were sent."""

    def __init__(self) -> None:
        self._sent: dict[tuple[str, int], list[np.ndarray]] = defaultdict(list)
        self._described: dict[str, set[int]] = defaultdict(set)
        self.rows: Counter[str] = Counter()
        self.problems: list[str] = []

    def add(self, batch: Batch, now_ns: int) -> Batch:
        for name, rows in batch.items():
            hashes, column = _hashes(name, rows), TABLES[name].time
            if column is None:
                new = set(hashes.tolist()) - self._described[name]
                self._sent[name, now_ns // BLOCK_NS].append(np.array(list(new), np.uint64))
                self._described[name] |= new
                continue
            blocks = rows[column].to_numpy() // BLOCK_NS
            for block in pl.Series(blocks).unique():
                self._sent[name, block].append(hashes[blocks == block])
        return batch

    def check(self, store: Store, before_ns: int | None = None) -> None:
        """A rank that was reported inside a collective is reported again as it leaves, and the two are one row."""
        for name, block in list(self._sent):
            if before_ns is None or (block + 1) * BLOCK_NS <= before_ns:
                sent = (
                    pl.Series(np.concatenate(self._sent.pop((name, block))))
                    .sort()
                    .unique(maintain_order=True)
                    .to_numpy()
                )
                stored = np.sort(np.concatenate([sent[:0], *self._stored(store, name, block, sent)]))
                self.rows[name] += len(stored)
                if not np.array_equal(sent, stored):
                    self.problems.append(f"{name}, block {block}: {len(sent):,} rows sent, {len(stored):,} stored")

    def _stored(self, store: Store, name: str, block: int, sent: np.ndarray) -> Iterator[np.ndarray]:
        table = TABLES[name]
        if not table.time:
            # Rows of other blocks are left out, but not rows that were never sent.
            every = _hashes(name, store.read(name))
            yield every[np.isin(every, sent) | ~np.isin(every, np.array(list(self._described[name]), np.uint64))]
            return
        low, high, columns = block * BLOCK_NS, (block + 1) * BLOCK_NS, list({*table.keys, str(table.time)})
        for rows in store.tables[name].dataset(low, high).to_batches(columns=columns, fragment_readahead=1):
            yield _hashes(name, pl.DataFrame(rows).filter(pl.col(str(table.time)).is_between(low, high, "left")))


def _hashes(name: str, rows: pl.DataFrame) -> np.ndarray:
    return rows.select(TABLES[name].keys).hash_rows().to_numpy()


@dataclass
class Day:
    began: float = field(default_factory=time.monotonic)
    resident: list[int] = field(default_factory=list)
    files: list[int] = field(default_factory=list)
    commit_s: list[float] = field(default_factory=list)
    mishaps: list[str] = field(default_factory=list)

    def probe(self, store: Store) -> None:
        """A commit of our own to the busiest table, without rows: the part of a commit that can grow with its log."""
        self.files.append(sum(table.listing().count for table in store.tables.values()))
        for _ in range(PROBES_A_BLOCK):
            began = time.thread_time()
            store.tables[QUEUES.name].commit(lambda _: None, WriterState(progress={"week": time.time_ns()}))
            self.commit_s.append(time.thread_time() - began)

    def __str__(self) -> str:
        memory = f"{median(self.resident) / 1e9:9.2f} GB{max(self.resident) / 1e9:7.2f} GB"
        files = f"{median(self.files):8.0f}{max(self.files):6}{1000 * median(self.commit_s):9.1f} ms"
        return f"{time.monotonic() - self.began:7.0f} s{memory}{files}  {', '.join(self.mishaps)}"


def in_event_order(simulation: Simulation) -> Iterator[Batch]:
    """Late time stamps and reports of waiting ranks reach over a batch's edge, so its last polls go with the next."""
    held, poll_ns = simulation.static, simulation.scenario.spec.sample_interval
    while not simulation.done:
        batch, held = concat([held, simulation.advance(POLLS_A_BATCH * poll_ns)]), {}
        for name in [name for name in batch if TABLES[name].time and not simulation.done]:
            later = event_times(TABLES[name], batch[name]) > simulation.now_ns - HELD_POLLS * poll_ns
            held[name], batch[name] = batch[name].filter(later), batch[name].filter(~later)
        yield batch


def stream(site: Rig, simulation: Simulation, store: Store, commands: list[list[object]], limit_s: float) -> Blocks:
    sent, day, mishaps, starts = Blocks(), Day(), dict(MISHAPS), 0
    deadline, poll_ns = time.monotonic() + limit_s, simulation.scenario.spec.sample_interval

    def wait_for(service: Running, at_ns: int) -> None:
        service.wait(STALLED_S, lambda: (diagnosed_through(store) or simulation.epoch_ns) >= at_ns)
        day.resident += [resident for _, resident in service.usage.resident if resident]
        service.usage.resident.clear()

    print(f"{'Day':5}{'Took':>9}{'Memory':>12}{'Most':>10}{'Files':>8}{'Most':>6}{'Commit':>12}")
    with closing(Publisher(site.transport)) as publisher, ExitStack() as running:
        service = running.enter_context(launched("service", commands, site.folder))
        for batch in in_event_order(simulation):
            publisher.publish(sent.add(batch, simulation.now_ns))
            publisher.flush()
            wait_for(service, simulation.now_ns - LEAD_POLLS * poll_ns)
            for share in [share for share in mishaps if simulation.elapsed_ns >= share * simulation.duration_ns]:
                day.mishaps.append(mishaps.pop(share))
                if day.mishaps[-1] == "broker":
                    site.broker.stop()
                    site.broker.start()
                else:
                    service.kill()
                    running.close()
                    service = running.enter_context(launched(f"service{(starts := starts + 1)}", commands, site.folder))
            if simulation.elapsed_ns % BLOCK_NS < POLLS_A_BATCH * poll_ns or simulation.done:
                sent.check(store, simulation.now_ns - CHECKED_AFTER_NS)
                day.probe(store)
            if simulation.elapsed_ns % DAY < POLLS_A_BATCH * poll_ns or simulation.done:
                print(f"{simulation.elapsed_ns / DAY:<5.3g}{day}", flush=True)
                day = Day()
            if time.monotonic() > deadline and not simulation.done:
                simulation.duration_ns = min(simulation.duration_ns, simulation.elapsed_ns + poll_ns)
                mishaps.clear()
        wait_for(service, simulation.now_ns - HELD_POLLS * poll_ns)
    return sent


def report(simulation: Simulation, store: Store) -> None:
    changes = [entry.incident for entry in entries_of(store.read(INCIDENT_LOG.name))]
    result = score("week", truth_of(simulation), alerts_of(changes))
    kinds = Counter(fault.kind for fault in simulation.truth)
    print(f"Faults: {', '.join(f'{count} {kind}' for kind, count in kinds.most_common()) or 'none'}")
    figures = result.figures()
    for name in ("faults", "alerts", "worn_alerts", "precision", "recall", "kind_and_root_right", "false_pages"):
        print(f"  {name:22}{'unknown' if figures[name] is None else format(figures[name], '.3g')}")
    for name in ("delay_p50_ns", "delay_p90_ns"):
        print(f"  {name[:-3]:22}{'unknown' if (ns := figures[name]) is None else format_duration(ns)}")
    print(*result.mistakes, sep="\n")
    what = f"False pages for each 1,000 of {figures['gpu_days']:,.0f} GPU-days"
    print(against(what, figures["false_pages_per_1000_gpu_days"] or 0, 1, ".2f", most=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--days", type=float, default=7, help="of fabric time")
    parser.add_argument("--gpus", type=int, default=1024, help="a multiple of 256")
    parser.add_argument("--poll", default="2m", help="of every counter")
    parser.add_argument("--step", default="2m", help="of the typical job")
    parser.add_argument("--evaluate-every", default="20s", help="the service's diagnosis.evaluate_every")
    parser.add_argument("--fault-rate", type=float, default=10, help="times that of a real cluster")
    parser.add_argument("--seed", type=int, default=0, help="chooses jobs and faults")
    parser.add_argument("--limit", type=float, default=7200, help="seconds after which the feed ends early")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the topics, store and logs")
    options = parser.parse_args()
    cluster = {"step": options.step, "fault_rate": options.fault_rate}
    changes = {"topology.hosts": options.gpus, "sample_interval": options.poll, "cluster": cluster}
    poll_ns = parse_duration(options.poll)
    duration_ns = round(options.days * DAY / poll_ns) * poll_ns
    simulation = Simulation(load_scenario("production", overrides=changes), options.seed, duration_ns=duration_ns)
    config = {"pipeline": RETENTION, "diagnosis": {"evaluate_every": options.evaluate_every}}
    with rig(options.keep) as site:
        store, began = Store.create(site.folder / "store"), time.monotonic()
        sent = stream(site, simulation, store, site.service(store.path, 1, config, None), options.limit)
        run("last", site.service(store.path, 1, config, "1s"), site.folder, STALLED_S)
        print(f"{simulation.elapsed_ns / DAY:.3g} days in {time.monotonic() - began:,.0f} s")
        sent.check(store)
        print("Stored: " + ", ".join(f"{rows:,} {name}" for name, rows in sent.rows.most_common()))
        report(simulation, store)
        rejected = [f"rejected: {reason}" for reason in store.read(REJECTS.name)["reason"].unique()]
        conclude(sent.problems + rejected, f"each of {sent.rows.total():,} rows is stored once")


if __name__ == "__main__":
    main()
