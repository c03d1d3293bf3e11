"""One message: `FSCP`, a version byte, the unpacked size in four bytes, then an Arrow IPC stream under zstd."""

import struct
from collections.abc import Collection
from functools import lru_cache

import numpy as np
import polars as pl
import pyarrow as pa

from fabricscope.ingest.event_time.times import AHEAD
from fabricscope.ingest.validation.cells import text_sizes
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Table

VERSION = 1
MAX_MESSAGE_BYTES = 900_000  # Kafka's default limit is about 1 MB, record headers included.
MAX_UNPACKED_BYTES = 16 * 2**20
# A poll is bounded in bytes as sent. This makes it bounded in memory too, however many messages it holds.
MAX_EXPANSION = 100

_MOST_BATCHES = 256
_MAGIC = b"FSCP"
_HEADER = struct.Struct("<4sBI")
_SKIPPABLE_FRAME = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A50
_ZSTD = pa.Codec("zstd", compression_level=1)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_VIEWS = pl.CompatLevel.newest()
_OTHER = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_timestamp, pa.types.is_null)


def pack(rows: pa.Table) -> bytes | None:
    """The message for these rows, or None if they are too much for one."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    stream = sink.getvalue()
    if stream.size > MAX_UNPACKED_BYTES:
        return None
    message = _HEADER.pack(_MAGIC, VERSION, stream.size) + _ZSTD.compress(stream, asbytes=True)
    if (short := stream.size // MAX_EXPANSION + 1 - len(message)) > 0:
        message += _SKIPPABLE_FRAME.pack(_SKIPPABLE_MAGIC, short) + bytes(short)
    return message if len(message) <= MAX_MESSAGE_BYTES else None


def unpack(table: Table, message: bytes, coded: Collection[str] = ()) -> pa.Table:
    """The columns of `table` that the message has, as sound Arrow data. Raises `InputError` with the reason.

    Dictionaries are expanded, but for the columns in `coded`.
    """
    if len(message) < _HEADER.size or not message.startswith(_MAGIC):
        raise InputError("not a fabricscope message: it does not start with FSCP, a version and a size")
    _, version, size = _HEADER.unpack_from(message)
    if version != VERSION:
        raise InputError(f"wire format version {version} is unknown; this fabricscope reads version {VERSION}")
    limit = min(MAX_UNPACKED_BYTES, MAX_EXPANSION * len(message))
    if size > limit:
        raise _too_large(limit)
    try:
        stream = _ZSTD.decompress(memoryview(message)[_HEADER.size :], decompressed_size=size)
        described = _check_parts(stream)
        rows = pa.ipc.open_stream(stream).read_all()
        known, shared = _columns_of(table.name, frozenset(table.schema), described)
        rows = rows.select(known) if len(known) < rows.num_columns else rows
        if rows.num_rows * 8 > limit:
            raise _too_large(limit)
        rows.validate(full=True)
        for index in (index for index in shared if known[index] not in coded):
            rows = rows.set_column(index, known[index], _plain_text(rows.column(index), limit))
        return rows
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise InputError(f"damaged message: {str(error)[:200]}") from None


def _too_large(limit: int) -> InputError:
    return InputError(f"the message would unpack to more than the {limit} bytes allowed for one of its size")


@lru_cache(maxsize=16)
def _columns_of(table: str, wanted: frozenset[str], described: bytes) -> tuple[list[str], list[int]]:
    """The wanted columns that a schema has, and which of those share their text. A sender keeps to one schema."""
    known = [field for field in pa.ipc.read_schema(pa.py_buffer(described)) if field.name in wanted | {AHEAD}]
    if not known or len({field.name for field in known}) < len(known):
        raise InputError(f"the message has {'a column twice' if known else 'no column'} of the table {table}")
    for name, kind in ((field.name, field.type) for field in known):
        text = (kind.value_type if pa.types.is_dictionary(kind) else kind) in _TEXT
        if not text and not any(test(kind) for test in _OTHER):
            raise InputError(f"{name} has the Arrow type {str(kind)[:80]}, which the wire format does not allow")
    shared = [pa.types.is_dictionary(field.type) or pa.types.is_string_view(field.type) for field in known]
    return [field.name for field in known], np.flatnonzero(shared).tolist()


def _plain_text(column: pa.ChunkedArray, limit: int) -> pa.ChunkedArray:
    """Dictionaries and views can repeat one long string for every row, so they are measured before being expanded."""
    texts = [_shared_text(chunk) for chunk in column.chunks]
    if sum(size for _, size in texts) > limit:
        raise _too_large(limit)
    return pa.chunked_array([text for text, _ in texts], pa.string_view())


def _shared_text(chunk: pa.Array) -> tuple[pa.Array, int]:
    """As views, with the bytes that they stand for."""
    if not len(chunk):
        return pa.array([], pa.string_view()), 0
    if pa.types.is_dictionary(chunk.type):
        chunk = pl.Series(chunk.dictionary)[pl.Series(chunk.indices).cast(pl.UInt32)].to_arrow(compat_level=_VIEWS)
    return chunk, int(text_sizes(chunk).sum(dtype=np.int64))


def _check_parts(stream: pa.Buffer) -> bytes:
    """Returns the schema. Arrow allocates whatever size a compressed buffer claims, and cannot be told not to."""
    described = b""
    for count, part in enumerate(pa.ipc.MessageReader.open_stream(stream)):
        if count > _MOST_BATCHES:
            raise InputError(f"the Arrow stream has more than {_MOST_BATCHES} batches")
        if part.metadata_version != pa.ipc.MetadataVersion.V5:
            raise InputError("the Arrow stream must have metadata version 5")
        if not count:
            described = part.serialize().to_pybytes()
        if (kind := part.type) in ("record batch", "dictionary"):
            # Field numbers are those of Arrow's Message.fbs: Message.header, DictionaryBatch.data and .compression.
            metadata = part.metadata.to_pybytes()
            batch = _subtable(metadata, struct.unpack_from("<I", metadata)[0], 2)
            if batch and kind == "dictionary":
                batch = _subtable(metadata, batch, 1)
            if batch and _subtable(metadata, batch, 3):
                raise InputError("the Arrow stream must not compress its buffers: the message as a whole is compressed")
    return described


def _subtable(flatbuffer: bytes, table: int, field: int) -> int:
    """Where a field of a FlatBuffers table points, or 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", flatbuffer, table)[0]
    if (slot := 4 + 2 * field) >= struct.unpack_from("<H", flatbuffer, vtable)[0]:
        return 0
    offset = struct.unpack_from("<H", flatbuffer, vtable + slot)[0]
    return offset and table + offset + struct.unpack_from("<I", flatbuffer, table + offset)[0]
