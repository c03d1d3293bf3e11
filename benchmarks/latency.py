"""From the sample that confirms a fault to its alert, under a live feed.

    python -m benchmarks.latency [--ports N] [--polls N] [--faults N] [--workers N]

The feed runs in real time, and hands Kafka the samples of each 100 ms as that time ends. An alert says at what event
time its incident was confirmed. The confirming sample is the newest one up to then from the fault's own place: either
end of its link, or its job. The clock starts just before that sample goes to the Kafka client, and stops when the
webhook has the first alert of the incident that names the fault.
"""

import json
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from benchmarks.processes import Running, launched
from benchmarks.rig import Ledger, Rig, against, arguments, conclude, rig, store_problems
from benchmarks.tiles import FAULTS, LABEL, Tiles, names_fault
from fabricscope.ingest.event_time.times import event_time
from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher
from fabricscope.model.incident import Incident
from fabricscope.model.tables import COLLECTIVES, QUEUES, TABLES
from fabricscope.model.units import MS, SECOND

STEP_NS, TARGET_P99_S = 100 * MS, 2
_SETTLE_S = 5
# Measuring the processes at every step would take several percent of a core from them.
_STEPS_A_SAMPLE = 5

Messages = list[tuple[Partition, bytes]]


class Feed:
    """The messages of each step, packed beforehand so that the feed takes little of the service's CPU.

    It stands in for the transport and producer of a `Publisher`.
    """

    def __init__(self, bench: Rig, tiles: Tiles, sent: Ledger) -> None:
        self._transport, self._tiles, self.steps = bench.transport, tiles, list[Messages]()
        publisher, steps_a_poll, watched = Publisher(self), tiles.interval_ns // STEP_NS, []  # type: ignore[arg-type]
        places = [name for fault in tiles.truth for name in (fault.device, fault.peer_device, fault.job) if name]
        for number, batch in enumerate(map(sent.add, tiles)):
            ends_ns = tiles.epoch_ns + number * tiles.interval_ns + np.arange(1, steps_a_poll) * STEP_NS
            times = {name: rows.select(event_time(TABLES[name])).to_series() for name, rows in batch.items()}
            cuts = {name: [0, *np.searchsorted(ns.to_numpy(), ends_ns), len(ns)] for name, ns in times.items()}
            for step in range(steps_a_poll):
                self.steps.append([])
                publisher.publish({name: rows[cuts[name][step] : cuts[name][step + 1]] for name, rows in batch.items()})
            for name, place in ((QUEUES.name, "device"), (COLLECTIVES.name, "job")):
                step_of = number * steps_a_poll + np.repeat(np.arange(steps_a_poll), np.diff(cuts[name]))
                samples = pl.DataFrame({"place": batch[name][place], "event_ns": times[name], "step": step_of})
                watched.append(samples.filter(pl.col("place").is_in(places)).unique())
        self.samples = pl.concat(watched).sort("event_ns")

    def ensure_topics(self, partitions: Mapping[str, int], permanent: Collection[str] = ()) -> dict[str, int]:
        return self._transport.ensure_topics(partitions, permanent)

    def producer(self) -> Self:
        return self

    def send(self, partition: Partition, value: bytes) -> None:
        self.steps[-1].append((partition, value))

    def play(self, running: Running) -> tuple[float, list[float]]:
        """When event time began, and when each step was sent, by the monotonic clock."""
        with closing(self._transport.producer()) as producer:
            began, sent_at = time.monotonic(), []
            for step, messages in enumerate(self.steps, 1):
                time.sleep(max(0, began + step * STEP_NS / SECOND - time.monotonic()))
                sent_at.append(time.monotonic())
                for partition, value in messages:
                    producer.send(partition, value)
                if step % _STEPS_A_SAMPLE == 0:
                    running.sample()
            producer.flush()
        return began, sent_at


@contextmanager
def webhook(received: list[tuple[float, bytes]]) -> Iterator[str]:
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((time.monotonic(), body))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def has_stored(path: Path, rows: Mapping[str, int]) -> bool:
    time.sleep(0.5)
    if not (path / "store.json").exists():
        return False
    store = Store.open(path)
    return all(store.tables[name].dataset().count_rows() >= count for name, count in rows.items())


def spread(name: str, seconds: list[float]) -> str:
    p50, p99 = np.quantile(seconds, [0.5, 0.99], method="higher")
    return f"{name:<34}{len(seconds):>6}{p50:>8.2f}{p99:>8.2f}{max(seconds):>8.2f}"


def main() -> None:
    parser = arguments(__doc__, ports=2_100_224, polls=11, roles=True)
    parser.add_argument("--faults", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--lateness", help="pipeline.lateness; by default the service's own")
    options, received = parser.parse_args(), list[tuple[float, bytes]]()
    tiles = Tiles(options.ports, options.polls, list(islice(cycle(FAULTS), options.faults)), epoch_ns=time.time_ns())
    with rig(options.keep) as bench, webhook(received) as url:
        sent, store = bench.fill([tiles.static]), bench.folder / "store"
        static, feed = dict(sent.rows), Feed(bench, tiles, sent)
        print(f"{tiles}\n{sent}\n{tiles.ports * SECOND / tiles.interval_ns:,.0f} queue rows a second", flush=True)
        config: dict[str, object] = {"alerts": {"receivers": {"benchmark": {"type": "webhook", "url": url}}}}
        config |= {"pipeline": {"lateness": options.lateness}} if options.lateness else {}
        commands = bench.service(store, options.workers, config, None, options.correlator_apart)
        with launched("service", commands, bench.folder) as running:
            running.wait(options.limit, until=lambda: has_stored(store, static))
            time.sleep(_SETTLE_S)
            began, sent_at = feed.play(running)
            running.wait(options.limit, until=lambda: has_stored(store, sent.rows))
            time.sleep(_SETTLE_S)
        problems, incidents = store_problems(store, sent, tiles), Store.open(store).incidents()

    notices = [(at, json.loads(body)) for at, body in received]
    alerts = [(at, Incident.model_validate(notice["incident"])) for at, notice in notices if "incident" in notice]
    delays, from_onset = {kind: list[float]() for kind in FAULTS}, []
    by_time = [list[float]() for _ in range(5)]
    for fault in tiles.truth:
        ids = {one.id for one in incidents if names_fault(one, fault)}
        at, incident = next(((at, one) for at, one in alerts if one.id in ids), (0, None))
        if incident is None:
            problems.append(f"no alert came for {fault.kind} at {fault.device}")
            continue
        if not names_fault(incident, fault):
            print(f"{fault.kind} at {fault.device} was first alerted as {incident.kind} at {incident.root}")
        own = pl.col("place").is_in([fault.job] if fault.ranks else [fault.device, fault.peer_device])
        step = feed.samples.filter(own, pl.col("event_ns") <= incident.updated_ns)["step"][-1]
        delays[fault.kind].append(at - sent_at[step])
        by_time[step * len(by_time) // len(sent_at)].append(at - sent_at[step])
        from_onset.append(at - began - (fault.start_ns - tiles.epoch_ns) / SECOND)
    behind_s = max(at - began - step * STEP_NS / SECOND for step, at in enumerate(sent_at, 1))
    usage, every = running.usage, [delay for some in delays.values() for delay in some]
    print(f"The service took {usage.cpu_s:.0f} CPU-seconds; {usage.memory()}.")
    print(f"The feed was at most {behind_s:.2f} s behind its schedule.")
    if behind_s > 1:
        problems.append("the feed did not keep its pace, so the load was not the one stated")
    if every:
        print(f"\n{'Seconds to the alert':<34}{'count':>6}{'P50':>8}{'P99':>8}{'max':>8}")
        print(spread("from the confirming sample", every))
        print("\n".join(spread(f"  {kind}", some) for kind, some in delays.items() if some))
        print("\n".join(spread(f"  fifth {nth} of the feed", some) for nth, some in enumerate(by_time, 1) if some))
        print(spread("from the fault's onset", from_onset))
        print(against(f"\nP99 on {LABEL}", np.quantile(every, 0.99, method="higher"), TARGET_P99_S, ".2f", most=True))
    conclude(problems, f"every row is stored once, and the incidents are the {len(tiles.truth)} faults, each alerted")


if __name__ == "__main__":
    main()
