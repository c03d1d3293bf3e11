"""What workers tell the correlator: rows cut down to what diagnosis needs, and reports of how far they have come.

A message is `FSCD`, a version byte, 8 bytes that name the store, the size of a JSON header in four bytes, the header,
and after a `Rows` header a message of the native format.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fabricscope.ingest.counters.names import dictionaries_of, names_of
from fabricscope.ingest.wire.message import pack, unpack
from fabricscope.model.errors import InputError
from fabricscope.model.keys import NAME
from fabricscope.model.schema import Batch, Table

_START, _SIZE = b"FSCD\x01", struct.Struct("<I")
_MESSAGE_ROWS = 32_768


@dataclass(frozen=True)
class Digest:
    rows: Batch = field(default_factory=dict)
    """Of timed tables, with the stored columns that diagnosis needs."""
    signals: frozenset[str] = frozenset()
    """The `table.column` names that the telemetry had values for."""
    resuming: bool = False
    """Some of the rows may have been sent before."""


class Loss(BaseModel):
    """Messages that Kafka dropped before they were read."""

    partition: str
    first_offset: int
    next_offset: int
    after_ns: int | None = None
    before_ns: int | None = None
    """The event times on either side, where known."""
    stored: bool = False
    """They were digests, so their rows are in the store."""


class _Header(BaseModel, validate_by_name=True, serialize_by_alias=True):
    assignment: str = Field(validation_alias="shift", serialization_alias="shift")
    """Changes whenever a shard is taken up anew."""


class Rows(_Header):
    kind: Literal["rows"] = "rows"
    table: str
    count: int
    earliest_ns: int
    latest_ns: int
    signals: list[str]
    resuming: bool
    """The worker is still reading what it found when it began, some of which its predecessor may have sent."""


class Progress(_Header):
    kind: Literal["promise"] = "promise"
    through_ns: int
    """Rows up to this event time have been sent, but for late ones."""
    sent_ns: int
    current_ns: int | None = None
    """Everything that was in Kafka at this time has been sent. Both go by the worker's wall clock."""
    idle: bool = False
    """There was nothing more at `current_ns`."""
    described: int = 0
    """Changes when the worker has stored new topology."""
    losses: list[Loss] = []


_HEADER: TypeAdapter[Rows | Progress] = TypeAdapter(Annotated[Rows | Progress, Field(discriminator="kind")])


class DigestFormat:
    """Stores that read the same topics share `digests`, so each message names its own."""

    def __init__(self, store_id: str) -> None:
        self._store = hashlib.sha256(store_id.encode()).digest()[:8]

    def encode(self, header: Rows | Progress, payload: bytes = b"") -> bytes:
        text = header.model_dump_json().encode()
        return b"".join((_START, self._store, _SIZE.pack(len(text)), text, payload))

    def decode(self, message: bytes) -> tuple[Rows | Progress, bytes] | None:
        """The header and payload, or None for another store's. Raises `InputError` with the reason."""
        at = len(_START) + len(self._store)
        if not message.startswith(_START) or len(message) < at + _SIZE.size:
            raise InputError("not a digest that this release can read")
        if message[len(_START) : at] != self._store:
            return None
        start = at + _SIZE.size
        end = start + _SIZE.unpack_from(message, at)[0]
        try:
            header = _HEADER.validate_json(message[start:end])
        except ValidationError:
            raise InputError("the digest's header is damaged") from None
        return header, message[end:]


def pack_rows(rows: pl.DataFrame, most_rows: int = _MESSAGE_ROWS) -> Iterator[tuple[slice, bytes]]:
    """The rows of each message, and its payload.

    The columns are converted for all messages at once, as each call to Polars costs as much as thousands of rows.
    """
    bounds = np.linspace(0, rows.height, 1 - (-rows.height // most_rows), dtype=int).tolist()
    columns = {column.name: _compact(column, bounds) for column in rows if column.null_count() < rows.height}
    for number, (start, stop) in enumerate(pairwise(bounds)):
        if payload := pack(pa.table({name: parts[number] for name, parts in columns.items()})):
            yield slice(start, stop), payload
        elif stop - start > 1:  # one row always fits: it came in a message of the same format
            for part, payload in pack_rows(rows[start:stop], (stop - start + 1) // 2):
                yield slice(start + part.start, start + part.stop), payload


def unpack_rows(table: Table, payload: bytes) -> pl.DataFrame:
    coded = [name for name, dtype in table.schema.items() if dtype == NAME]
    sent = unpack(table, payload, coded)
    names = [_names(name, sent[name]) for name in coded if name in sent.column_names]
    rows = pl.DataFrame(sent.drop_columns([one.name for one in names])).hstack(names)
    if rows.is_empty() or any(key not in rows.columns or rows[key].has_nulls() for key in table.names("key")):
        raise InputError("the digest's rows lack their keys")
    try:
        return table.complete(rows)
    except pl.exceptions.PolarsError:
        raise InputError("the digest's columns are of the wrong types") from None


def _names(name: str, column: pa.ChunkedArray) -> pl.Series:
    if not pa.types.is_dictionary(column.type) or column.num_chunks != 1:
        raise InputError(f"the digest's {name} is not one dictionary")
    return names_of(column.chunk(0)).alias(name)


def _compact(column: pl.Series, bounds: Sequence[int]) -> list[pa.Array]:
    """Names repeat, and the offsets of plain strings would be most of a message. Wide integers slow zstd down."""
    if column.dtype in (pl.String, NAME):
        return dictionaries_of(column, bounds, np.uint16)
    whole = (column.shrink_dtype() if column.dtype == pl.Int64 else column).to_arrow()
    return [whole[start:stop] for start, stop in pairwise(bounds)]
