"""How fast each kind of input is read, in CPU time: python -m benchmarks.readers"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.notifications import encode_notifications
from fabricscope.ingest.collectors.gnmic_events import SUBSCRIPTIONS, encode_events
from fabricscope.ingest.readers import ReaderSettings, open_inputs, registry
from fabricscope.ingest.readers.reading import InputReading, Session
from fabricscope.model.tables import QUEUES

SERIES = 8192


def samples(seconds: int) -> pl.DataFrame:
    """Made-up rows with every column filled, in time order."""
    n = pl.int_range(SERIES * seconds)
    return pl.select(
        *((n * 7919 + 10**12).alias(name) for name in QUEUES.names("counter", "value")),
        ts_ns=1_767_225_600 * 10**9 + n // SERIES * 10**9,
        device=pl.format("leaf{}", n % SERIES // 64),
        port=pl.format("Ethernet{}", n % 64),
        queue=3,
    ).pipe(QUEUES.complete)


def read_file(path: Path) -> None:
    for _ in open_inputs([path]).batches():
        pass


def read_messages(messages: list[bytes]) -> None:
    """As the relay does, in polls of 2 MB."""
    reading = InputReading(Session(ReaderSettings(), lambda batch: None, streaming=True), "benchmark")
    step = 2**21 // len(messages[0])
    for start in range(0, len(messages), step):
        for reading.position, value in enumerate(messages[start : start + step], start):
            registry.read_message(value, reading)
        reading.flush()
    assert not reading.report.rejected
    assert not reading.report.unmapped


def report(name: str, count: int, unit: str, work: Callable[[], None]) -> None:
    start = time.process_time()
    work()
    print(f"{name:44}{count / (time.process_time() - start):>12,.0f} {unit} a CPU-second")


def main() -> None:
    large, small = samples(360), samples(12)
    with tempfile.TemporaryDirectory() as folder:
        for name, file, rows, write in (
            ("Parquet in time order", "queues.parquet", large, pl.DataFrame.write_parquet),
            ("Parquet in device order", "queues.parquet", large.sort("device"), pl.DataFrame.write_parquet),
            ("CSV", "queues.csv", large.head(500_000), pl.DataFrame.write_csv),
            ("JSON lines", "queues.jsonl", large.head(200_000), pl.DataFrame.write_ndjson),
        ):
            write(rows, Path(folder, file))
            report(name, rows.height, "rows", partial(read_file, Path(folder, file)))
    notifications = pl.concat(encode_notifications(each, small) for each in SUBSCRIPTIONS if each.table == QUEUES.name)
    for name, messages in (
        (
            "gnmic, a message a switch, an event a queue",
            [message for _, message in encode_events({QUEUES.name: small})[0]],
        ),
        ("gnmic, a message a queue, an event a leaf", notifications.sort("ts_ns")["message"].to_list()),
    ):
        report(name, small.height * len(QUEUES.names("counter", "value")), "values", partial(read_messages, messages))


if __name__ == "__main__":
    main()
