"""From the messages of one poll to validated rows."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa

from fabricscope.ingest.kafka.base import Message, Partition
from fabricscope.ingest.validation.rows import conform, rejects_frame
from fabricscope.ingest.wire.message import unpack
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch, Table, concat
from fabricscope.model.tables import REJECTS

_SHOWN_BYTES = 200

_Unpacked = tuple[Message, pa.Table]


def decode(table: Table, partition: Partition, messages: Sequence[Message]) -> Batch:
    """The rows in the order sent, and `rejects` if there are any. No bytes make it raise."""
    batches: list[Batch] = []
    unpacked: list[_Unpacked] = []
    for message in messages:
        try:
            unpacked.append((message, unpack(table, message.value)))
        except InputError as error:
            batches.append(_reject(partition, message, str(error)))
    for _, alike in groupby(unpacked, key=lambda one: one[1].schema):
        batches.append(_validate(table, partition, list(alike)))
    return {table.name: table.empty()} | concat(batches)


def _validate(table: Table, partition: Partition, alike: list[_Unpacked]) -> Batch:
    try:
        frame = pl.DataFrame(pa.concat_tables(rows for _, rows in alike).combine_chunks())
        batch = conform(table, frame, str(partition), 0)
        if table is REJECTS and batch[table.name].filter(source=str(partition)).height:
            return _one_by_one(table, partition, alike, "a row lacks its source, position or reason")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, InputError) as error:
        return _one_by_one(table, partition, alike, f"unusable message: {str(error)[:200]}")
    if table is not REJECTS and REJECTS.name in batch:
        batch[REJECTS.name] = _locate(batch[REJECTS.name], alike)
    return batch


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
