"""From batches to messages, in an order that lets a consumer follow event time."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import polars as pl
import pyarrow as pa
from confluent_kafka import murmur2

from fabricscope.ingest.event_time.times import sort_times
from fabricscope.ingest.kafka.base import Partition, Transport
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.ingest.validation.rows import rejects_frame
from fabricscope.ingest.wire.message import pack
from fabricscope.ingest.wire.topics import Topics
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import REJECTS, TABLES
from fabricscope.model.topology import Ints

MESSAGE_ROWS = 8192


@lru_cache(maxsize=2**20)
def partition_of(key: str, count: int) -> int:
    """Kafka's own default, so that any producer which keys a message by its device agrees. It can never change."""
    return murmur2(key.encode(), count)


def partition_numbers(table: Table, frame: pl.DataFrame, count: int) -> pl.Series:
    assert table.partition_key
    keys = frame[table.partition_key].fill_null("")
    names = keys.unique()
    return keys.replace_strict(names, [partition_of(name, count) for name in names], return_dtype=pl.Int32)


class Publisher:
    """Creates the topics. For use by one thread; `close` drops what `flush` has not confirmed."""

    def __init__(self, transport: Transport, settings: KafkaSettings | None = None) -> None:
        self._topics = Topics(settings)
        self._partitions = self._topics.ensure(transport)
        self._producer = transport.producer()
        self._slice_rows = MESSAGE_ROWS * max(self._partitions.values()) * 3 // 4
        self.rows: dict[str, int] = {}
        """Sent so far, by table."""

    def publish(self, batch: Batch) -> None:
        """Successive batches should rise in event time; within one, any order will do."""
        filled = [(table, batch[name]) for name, table in TABLES.items() if name in batch and batch[name].height]
        if static := [(table, frame) for table, frame in filled if table.time is None]:
            for table, frame in static:
                self._send(table, 0, frame.to_arrow())
            self.flush()
        if timed := [(table, frame) for table, frame in filled if table.time]:
            self._send_interleaved(timed)
        if REJECTS.name in batch:
            self._send(REJECTS, 0, batch[REJECTS.name].to_arrow())

    def flush(self) -> None:
        self._producer.flush()

    def close(self) -> None:
        self._producer.close()

    def _send_interleaved(self, timed: list[tuple[Table, pl.DataFrame]]) -> None:
        """Time is cut into slices, and every partition gets its part of one before any gets the next."""
        parts = [part for table, frame in timed for part in self._parts(table, frame)]
        every_time = np.sort(np.concatenate([times for *_, times in parts]))
        cuts = np.unique(every_time[self._slice_rows :: self._slice_rows])
        bounds = [[0, *np.searchsorted(times, cuts).tolist(), len(times)] for *_, times in parts]
        for index in range(len(cuts) + 1):
            for (table, number, rows, _), bound in zip(parts, bounds, strict=True):
                self._send(table, number, rows[bound[index] : bound[index + 1]])

    def _parts(self, table: Table, frame: pl.DataFrame) -> Iterator[tuple[Table, int, pa.Table, Ints]]:
        """Each partition's rows in time order, with their times. Rows without one come last."""
        numbers = partition_numbers(table, frame, self._partitions[self._topics.of(table)])
        times = sort_times(table, frame)
        placed = frame.with_columns(_number=numbers, _time=times)
        if not times.is_sorted():
            placed = placed.sort("_time", maintain_order=True)
        for (number,), part in placed.partition_by("_number", as_dict=True, include_key=False).items():
            yield table, number, part.drop("_time").rechunk().to_arrow(), part["_time"].to_numpy()

    def _send(self, table: Table, number: int, rows: pa.Table) -> None:
        if not (count := rows.num_rows):
            return
        partition = Partition(self._topics.of(table), number)
        if count <= MESSAGE_ROWS and (message := pack(rows)):
            self._producer.send(partition, message)
            self.rows[table.name] = self.rows.get(table.name, 0) + count
        elif count > 1:
            size = -(-count // max(2, -(-count // MESSAGE_ROWS)))
            for start in range(0, count, size):
                self._send(table, number, rows[start : start + size])
        else:
            row = {name: str(value)[:100] for name, value in rows.to_pylist()[0].items() if value is not None}
            reject = rejects_frame(str(partition), "not sent", "the row is too large for a message", str(row))
            self._send(REJECTS, 0, reject.to_arrow())
