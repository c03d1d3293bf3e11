"""From the messages of one poll to validated rows."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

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

# A live poll's partitions share the fixed cost of validating. Rows that are validated together are freed together.
_ROWS_TOGETHER = 32_768


class _Unpacked(NamedTuple):
    partition: Partition
    message: Message
    rows: pa.Table


_Decoded = Iterator[tuple[Partition, Batch]]


def decode(
    table: Table, polled: Mapping[Partition, Sequence[Message]], with_times: bool = False
) -> dict[Partition, Batch]:
    """Of each partition: the rows in the order sent, and `rejects` if there are any. No bytes make it raise.

    `with_times` adds the columns `WRITTEN` and, where a sender gave it, `AHEAD`.
    """
    batches: dict[Partition, list[Batch]] = {partition: [] for partition in polled}
    for partition, batch in _decoded(table, polled):
        batches[partition].append(batch)
    found = {partition: {table.name: table.empty()} | concat(own) for partition, own in batches.items()}
    for batch in () if with_times else found.values():
        batch[table.name] = batch[table.name][table.schema.names()]
    return found


def _decoded(table: Table, polled: Mapping[Partition, Sequence[Message]]) -> _Decoded:
    unpacked: list[_Unpacked] = []
    for number, (partition, messages) in enumerate(polled.items(), 1):
        for message in messages:
            try:
                unpacked.append(_Unpacked(partition, message, unpack(table, message.value)))
            except InputError as error:
                yield _reject(partition, message, str(error))
        if number == len(polled) or sum(one.rows.num_rows for one in unpacked) >= _ROWS_TOGETHER:
            for _, alike in groupby(unpacked, key=lambda one: one.rows.schema):
                yield from _validate(table, list(alike))
            unpacked = []


def _validate(table: Table, alike: list[_Unpacked]) -> _Decoded:
    source = str(alike[0].partition)
    try:
        sent = pa.concat_tables(one.rows for one in alike).combine_chunks()
        # A whole table would be handed to Polars' threads, and on busy cores each poll would wait for those.
        frame = pl.DataFrame([pl.Series(name, sent[name]) for name in sent.column_names])
        batch = conform(table, frame, source, 0)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, InputError) as error:
        yield from _one_by_one(table, alike, f"unusable message: {str(error)[:200]}")
        return
    rows, rejects = batch.pop(table.name), batch.get(REJECTS.name)
    if table is REJECTS and rows.filter(source=source).height:
        yield from _one_by_one(table, alike, "a row lacks its source, position or reason")
        return
    kept = np.ones(frame.height, np.bool_)
    if rejects is not None:
        kept[rejects["position"].cast(pl.Int64).to_numpy()] = False
    if table.time and frame.height:
        rows = rows.hstack(
            [column if rejects is None else column.filter(kept) for column in _times(table, frame, alike)]
        )
    first = done = 0
    for partition, group in groupby(alike, key=lambda one: one.partition):
        own = list(group)
        size = sum(one.rows.num_rows for one in own)
        count = int(np.count_nonzero(kept[first : first + size]))
        yield partition, {table.name: rows.slice(done, count)}
        if rejects is not None and count < size:
            yield partition, {REJECTS.name: _locate(rejects.slice(first - done, size - count), own, first)}
        first, done = first + size, done + count


def _times(table: Table, frame: pl.DataFrame, alike: list[_Unpacked]) -> list[pl.Series]:
    stamps = np.repeat([one.message.written_ns for one in alike], [one.rows.num_rows for one in alike])
    columns, ahead = [pl.Series(WRITTEN, stamps)], frame.get_column(AHEAD, default=None)
    if ahead is not None and table.shape != "events" and ahead.dtype == frame.schema.get(str(table.time)) == pl.Int64:
        sound = (pl.col(str(table.time)) - pl.col(AHEAD)).is_between(0, time.time_ns() + HOUR)
        columns += frame.select(pl.when(sound).then(AHEAD)).get_columns()
    return columns


def _one_by_one(table: Table, alike: list[_Unpacked], reason: str) -> _Decoded:
    if len(alike) == 1:
        yield _reject(alike[0].partition, alike[0].message, reason)
    else:
        for one in alike:
            yield from _validate(table, [one])


def _locate(rejects: pl.DataFrame, own: list[_Unpacked], first_row: int) -> pl.DataFrame:
    """Row numbers within the poll become offsets and rows, which are the same however the polls fall."""
    starts = np.cumsum([first_row, *(one.rows.num_rows for one in own)])
    row = rejects["position"].cast(pl.Int64).to_numpy()
    which = np.searchsorted(starts, row, side="right") - 1
    offsets = pl.Series([one.message.offset for one in own]).gather(which)
    position = pl.format("offset {} row {}", pl.lit(offsets), pl.lit(pl.Series(row - starts[which] + 1)))
    return rejects.with_columns(source=pl.lit(str(own[0].partition)), position=position)


def _reject(partition: Partition, message: Message, reason: str) -> tuple[Partition, Batch]:
    payload = message.value[:_SHOWN_BYTES]
    return partition, {REJECTS.name: rejects_frame(str(partition), f"offset {message.offset}", reason, payload)}
