"""Rows a CPU-second through the wire format and a local Kafka, without the store or detectors. The rows are made up.

python -m benchmarks.wire
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import polars as pl

from fabricscope.ingest.kafka.broker import LocalBroker
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.wire import Publisher, Topics, decode
from fabricscope.model.tables import QUEUES
from fabricscope.model.units import SECOND

SWITCHES, PORTS, SAMPLES = 4096, 64, 12
ROWS = SWITCHES * PORTS * SAMPLES


def samples() -> Iterator[pl.DataFrame]:
    """Busy ports: every column is filled, and bytes, packets and depths are noise."""
    rng, (switch, port) = np.random.default_rng(0), np.indices((SWITCHES, PORTS)).reshape(2, -1)
    keys = pl.select(device="leaf" + pl.Series(switch).cast(str), port="Ethernet" + pl.Series(port).cast(str), queue=3)
    for sample in range(SAMPLES):
        sent = rng.integers(10**13, 10**14, len(port))
        rare = {name: rng.integers(0, 10**6, len(port)) * (port % 8 == 0) for name in QUEUES.names("counter")}
        busy = {"tx_bytes": sent, "tx_packets": sent // 4096, "depth_bytes": sent % 10**5, "peak_bytes": sent % 10**6}
        yield QUEUES.complete(keys.with_columns(ts_ns=(1_767_225_600 + 10 * sample) * SECOND, **{**rare, **busy}))


@contextmanager
def measured(step: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{step:17}{ROWS / cpu:12,.0f} rows a CPU-second {ROWS / wall:12,.0f} rows/s")


def main() -> None:
    frames, topic = list(samples()), Topics().of(QUEUES)
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalBroker(0, folder) as broker,
        closing(connect(broker.address)) as transport,
        closing(Publisher(transport)) as publisher,
        closing(transport.consumer([topic], "benchmark", "benchmark")) as consumer,
    ):
        with measured("encode and send"):
            for frame in frames:
                publisher.publish({QUEUES.name: frame})
            publisher.flush()
        while not (partitions := consumer.assignment()[1]):
            time.sleep(0.05)
        rows = size = 0
        with measured("fetch and decode"):
            for partition in partitions:
                consumer.seek(partition, 0)
            while rows < ROWS:
                for partition, messages in consumer.poll(0.1).items():
                    rows += decode(QUEUES, {partition: messages})[partition][QUEUES.name].height
                    size += sum(len(message.value) for message in messages)
    print(f"{size / ROWS:.1f} bytes a row; the broker's own CPU time is not counted")


if __name__ == "__main__":
    main()
