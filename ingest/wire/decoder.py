"""From the messages of one poll to validated rows."""

import time
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa

from fabricscope.ingest.event_time.times import AHEAD, WRITTEN
from fabricscope.ingest.kafka.base import Message, Partition
from fabricscope.ingest.validation.rows import conform, rejects_frame
from fabricscope.ingest.wire.message import unpack
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch, Table, concat
from fabricscope.model.tables import REJECTS
from fabricscope.model.units import HOUR

_SHOWN_BYTES = 200

_Unpacked = tuple[Message, pa.Table]


def decode(table: Table, partition: Partition, messages: Sequence[Message], with_times: bool = False) -> Batch:
    """The rows in the order sent, and `rejects` if there are any. No bytes make it raise.

    `with_times` adds the columns `WRITTEN` and, where a sender gave it, `AHEAD`.
    """
    batches: list[Batch] = []
    unpacked: list[_Unpacked] = []
    for message in messages:
        try:
            unpacked.append((message, unpack(table, message.value)))
        except InputError as error:
            batches.append(_reject(partition, message, str(error)))
    for _, alike in groupby(unpacked, key=lambda one: one[1].schema):
        batches.append(_validate(table, partition, list(alike)))
    batch = {table.name: table.empty()} | concat(batches)
    return batch if with_times else batch | {table.name: batch[table.name][table.schema.names()]}


def _validate(table: Table, partition: Partition, alike: list[_Unpacked]) -> Batch:
    try:
        sent = pa.concat_tables(rows for _, rows in alike).combine_chunks()
        # A whole table would be handed to Polars' threads, and on busy cores each poll would wait for those.
        frame = pl.DataFrame([pl.Series(name, sent[name]) for name in sent.column_names])
        batch = conform(table, frame, str(partition), 0)
        if table is REJECTS and batch[table.name].filter(source=str(partition)).height:
            return _one_by_one(table, partition, alike, "a row lacks its source, position or reason")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, InputError) as error:
        return _one_by_one(table, partition, alike, f"unusable message: {str(error)[:200]}")
    if table.time and frame.height:
        batch[table.name] = batch[table.name].hstack(_times(table, frame, alike, batch.get(REJECTS.name)))
    if table is not REJECTS and REJECTS.name in batch:
        batch[REJECTS.name] = _locate(batch[REJECTS.name], alike)
    return batch


def _times(table: Table, frame: pl.DataFrame, alike: list[_Unpacked], rejects: pl.DataFrame | None) -> list[pl.Series]:
    stamps = np.repeat([message.written_ns for message, _ in alike], [rows.num_rows for _, rows in alike])
    columns = [pl.Series(WRITTEN, stamps)]
    if table.shape != "events" and frame.schema.get(AHEAD) == frame.schema.get(str(table.time)) == pl.Int64:
        sound = (pl.col(str(table.time)) - pl.col(AHEAD)).is_between(0, time.time_ns() + HOUR)
        columns += frame.select(pl.when(sound).then(AHEAD)).get_columns()
    if rejects is None:
        return columns
    kept = np.delete(np.arange(frame.height), rejects["position"].cast(pl.Int64).to_numpy())
    return [column.gather(kept) for column in columns]


def _one_by_one(table: Table, partition: Partition, alike: list[_Unpacked], reason: str) -> Batch:
    if len(alike) == 1:
        return _reject(partition, alike[0][0], reason)
    return concat([_validate(table, partition, [one]) for one in alike])


def _locate(rejects: pl.DataFrame, alike: list[_Unpacked]) -> pl.DataFrame:
    """Row numbers within the poll become offsets and rows, which are the same however the polls fall."""
    starts = np.cumsum([0, *(rows.num_rows for _, rows in alike)])
    row = rejects["position"].cast(pl.Int64).to_numpy()
    which = np.searchsorted(starts, row, side="right") - 1
    offsets = pl.Series([message.offset for message, _ in alike]).gather(which)
    position = pl.format("offset {} row {}", pl.lit(offsets), pl.lit(pl.Series(row - starts[which] + 1)))
    return rejects.with_columns(position=position)


def _reject(partition: Partition, message: Message, reason: str) -> Batch:
    payload = message.value[:_SHOWN_BYTES]
    return {REJECTS.name: rejects_frame(str(partition), f"offset {message.offset}", reason, payload)}
