"""The floor of `benchmarks.service`: reads the topics, decodes them and writes Parquet, and nothing else.

python -m benchmarks.floor ADDRESS FOLDER
"""

# ruff: noqa: E402
from fabricscope.cli.allocators import keep_freed_memory

keep_freed_memory()  # as the service does, and before Polars is imported

import sys
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path

import polars as pl
import pyarrow as pa

from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.ingest.wire import Topics
from fabricscope.ingest.wire.message import unpack
from fabricscope.model.tables import QUEUES

ROWS_A_FILE = 500_000


def write(tables: dict[str, list[pa.Table]], stem: Path) -> None:
    for name, parts in tables.items():
        pl.DataFrame(pa.concat_tables(parts)).write_parquet(f"{stem}-{name}.parquet", compression_level=1)
    print("progress", time.time(), sum(part.num_rows for part in tables.get(QUEUES.name, [])), flush=True)


def main(address: str, folder: Path) -> None:
    topics, numbers = Topics(), count()
    folder.mkdir()
    with (
        closing(connect(address, KafkaSettings())) as transport,
        closing(transport.consumer(topics.telemetry, "floor", "floor")) as consumer,
        ThreadPoolExecutor(1) as writer,
    ):
        while not consumer.assignment()[1]:
            consumer.poll(0.02)
        ends = consumer.end_offsets()
        for partition in ends:
            consumer.seek(partition, 0)
        writing: Future[None] = writer.submit(lambda: None)
        while ends:
            tables, rows = defaultdict(list), 0
            while ends and rows < ROWS_A_FILE:
                for partition, messages in consumer.poll(0.1).items():
                    table = topics.table_of(partition.topic)
                    parts = [unpack(table, message.value) for message in messages]
                    tables[table.name] += parts
                    rows += sum(part.num_rows for part in parts)
                ends = {partition: end for partition, end in ends.items() if consumer.position(partition) < end}
            writing.result()
            writing = writer.submit(write, tables, folder / str(next(numbers)))
        writing.result()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
