"""Values a second from a filled topic of gnmic events, through `fabricscope run` into the store.

    python -m benchmarks.gnmic [--ports N] [--polls N] [--workers N]

The messages are those of deploy/gnmic.yaml: a keyed JSON array for each notification, with an event for each leaf. A
notification covers one port or queue, which is the least that a switch sends and the most work for each value.
"""

from collections import Counter
from contextlib import closing

import polars as pl
from kafka import KafkaProducer

from benchmarks.notifications import encode_notifications
from benchmarks.processes import run
from benchmarks.rig import Ledger, Rig, against, arguments, commits, conclude, rig, store_problems
from benchmarks.tiles import FAULTS, LABEL, Tiles
from fabricscope.ingest.collectors.gnmic_events import SUBSCRIPTIONS
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire.publisher import partition_of
from fabricscope.model.tables import PLACEMENT, TABLES
from fabricscope.model.units import US

TOPIC, PARTITIONS, TARGET = "telemetry", 4, 100_000


def by_device(notifications: pl.DataFrame) -> pl.DataFrame:
    events = pl.col("message").cast(pl.String).str.strip_chars("[]").str.join(",")
    joined = notifications.group_by("key", "ts_ns", maintain_order=True).agg(events)
    return joined.with_columns(message=pl.format("[{}]", "message").cast(pl.Binary))


def fill(bench: Rig, tiles: Tiles, apart_ns: int, whole: bool) -> tuple[Ledger, Counter[tuple[str, str]], int]:
    """The rows to expect, how many values each table's columns have, and the number of messages."""
    sent = bench.fill([{name: rows for name, rows in tiles.static.items() if name != PLACEMENT.name}])
    values, count = Counter[tuple[str, str]](), 0
    bench.transport.ensure_topics({TOPIC: PARTITIONS})
    # The transport's producer is made for large messages, and would take minutes over these.
    batching = {"batch_size": 2**18, "linger_ms": 1000, "metrics_enabled": False}
    with closing(KafkaProducer(bootstrap_servers=bench.broker.address, **batching)) as producer:
        for batch in tiles:
            parts = []
            for number, subscription in enumerate(SUBSCRIPTIONS):
                # A switch stamps each subscription by itself, so a queue's two parts are two rows.
                rows = batch[subscription.table].with_columns(pl.col("ts_ns") + number * apart_ns)
                if apart_ns or subscription.name != "pfc":
                    sent.add({subscription.table: rows})
                values.update({(subscription.table, column): rows[column].count() for column in subscription.paths})
                notifications = encode_notifications(subscription, rows)
                parts.append(by_device(notifications) if whole else notifications)
            for key, _, message in pl.concat(parts).sort("ts_ns", maintain_order=True).iter_rows():
                producer.send(TOPIC, message, key.encode(), partition=partition_of(key, PARTITIONS))
                count += 1
            producer.flush()
    return sent, values, count


def main() -> None:
    parser = arguments(__doc__, ports=16_384, polls=14)
    parser.add_argument("--apart-us", type=int, default=100, help="between the timestamps of a device's subscriptions")
    parser.add_argument("--whole-devices", action="store_true", help="a notification has all of a device's ports")
    options = parser.parse_args()
    tiles = Tiles(options.ports, options.polls, [kind for kind in FAULTS if kind != "straggler"])
    with rig(options.keep) as bench:
        (sent, values, messages), store = (
            fill(bench, tiles, options.apart_us * US, options.whole_devices),
            bench.folder / "store",
        )
        total, size = values.total(), bench.topic_bytes(TOPIC)
        print(f"{tiles}\n{total:,} values in {messages:,} messages, {size / total:.0f} bytes a value", flush=True)
        commands = bench.service(store, options.workers, {"readers": {"topics": [TOPIC]}})
        usage = run("service", commands, bench.folder, options.limit).usage
        progress = [commit for name in sent.rows if TABLES[name].time for commit in commits(store, name)]
        values_a_row = total / sum(rows for _, rows in progress)
        whole, steady = (rate and rate * values_a_row for rate in usage.rates(progress))
        problems = store_problems(store, sent, tiles) + [
            f"{table}.{column}: {count:,} values were sent and {stored:,} stored"
            for (table, column), count in values.items()
            if (stored := Store.open(store).read(table, columns=[column])[column].count()) != count
        ]
    print(f"{usage.ended - usage.started:.1f} s, {usage.cpu_s:.1f} CPU-seconds, {usage.peak_bytes / 1e9:.2f} GB")
    print(f"On {LABEL}, {total / usage.cpu_s:,.0f} values a CPU-second")
    for when, rate in (("with start-up", whole), ("in steady state", steady)):
        if rate:
            print(f"  {against(f'values/s {when}', rate, TARGET, ',.0f')}")
    conclude(problems, f"every value is stored once, and the incidents are the {len(tiles.truth)} faults")


if __name__ == "__main__":
    main()
