"""Kafka's record batches (message format 2) as one column of values.

Only sound batches are read here. Anything else is left to kafka-python, which alone decides what is an error.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from crc32c import crc32c
from kafka import codec
from numpy.typing import NDArray

from fabricscope.ingest.kafka.messages import Messages
from fabricscope.model.jit import compiled

# Base offset, length, leader epoch, format, checksum, attributes, last offset delta; and, at its end, record count.
_HEADER = struct.Struct(">qiibIhi30xi")
_LENGTH = struct.Struct(">8xi")
_CHECKED_FROM = 21
_FORMAT, _CODEC_BITS, _CONTROL_BIT = 2, 0x07, 0x20
_DECODERS: dict[int, Callable[[bytes], bytes]] = {
    1: codec.gzip_decode,
    2: codec.snappy_decode,
    3: codec.lz4_decode,
    4: codec.zstd_decode,
}
_LEAST_RECORD_BYTES = 7
_FAILED = 2**62  # a position past any end, so that every later step fails too
# Collectors' JSON packs thirtyfold. What lies beyond this is fetched again.
MOST_UNPACKED_BYTES = 2**24


class Fetched(NamedTuple):
    messages: Messages
    next_offset: int
    """Past transaction markers too, and past records that compaction took from the end of a batch."""
    leader_epoch: int


def split(fetched: bytes, from_offset: int) -> Fetched | None:
    """None if a batch is damaged or of an older format. A last batch that is cut short is normal, and left out."""
    view, at, size = memoryview(fetched), 0, 0
    bodies: list[bytes | memoryview] = []
    batches: list[tuple[int, int, int]] = []
    next_offset, epoch = from_offset, -1
    while at + _LENGTH.size <= len(view) and size < MOST_UNPACKED_BYTES:
        if (end := at + _LENGTH.size + _LENGTH.unpack_from(view, at)[0]) > len(view):
            break
        if end < at + _HEADER.size:
            return None
        base, _, epoch, form, checksum, attributes, last_delta, count = _HEADER.unpack_from(view, at)
        if form != _FORMAT or checksum != crc32c(view[at + _CHECKED_FROM : end]):
            return None
        if not attributes & _CONTROL_BIT:
            body = _unpacked(view[at + _HEADER.size : end], attributes & _CODEC_BITS)
            if body is None or not 0 <= count <= len(body) // _LEAST_RECORD_BYTES:
                return None
            bodies.append(body)
            batches.append((base, count, size := size + len(body)))
        at, next_offset = end, base + last_delta + 1
    data, table = b"".join(bodies), np.array(batches, np.int64).reshape(-1, 3)
    columns = np.empty((3, table[:, 1].sum()), np.int64)
    if batches and not _find_values(np.frombuffer(data, np.uint8), table, columns):
        return None
    # A fetch starts with the whole batch that holds the offset.
    return Fetched(Messages(data, *columns)[int(np.searchsorted(columns[0], from_offset)) :], next_offset, epoch)


def _unpacked(body: memoryview, codec_number: int) -> bytes | memoryview | None:
    try:
        return _DECODERS[codec_number](bytes(body)) if codec_number else body
    except Exception:  # noqa: BLE001  each codec has errors of its own, which kafka-python will meet again
        return None


@compiled
def _find_values(data: NDArray[np.uint8], batches: NDArray[np.int64], columns: NDArray[np.int64]) -> bool:
    """From each batch's base offset, count and end, each record's offset, start and stop. A null value is empty."""
    at = record = 0
    for batch in range(len(batches)):
        batch_end = batches[batch, 2]
        for _ in range(batches[batch, 1]):
            length, at = _varint(data, at, batch_end)
            if not 0 < length <= batch_end - at:
                return False
            end = at + length
            _, at = _varint(data, at + 1, end)  # the timestamp, after a byte of attributes
            delta, at = _varint(data, at, end)
            _, at = _field(data, at, end)  # the key
            start, stop = _field(data, at, end)
            # Headers follow, which nothing reads.
            if stop >= end:
                return False
            columns[0, record], columns[1, record], columns[2, record] = batches[batch, 0] + delta, start, stop
            at, record = end, record + 1
        if at != batch_end:
            return False
    return True


@compiled
def _field(data: NDArray[np.uint8], at: int, end: int) -> tuple[int, int]:
    length, at = _varint(data, at, end)
    return at, at + max(length, 0) if length <= end - at else _FAILED


@compiled
def _varint(data: NDArray[np.uint8], at: int, end: int) -> tuple[int, int]:
    """A zigzag number, and the position after it."""
    number = shift = 0
    while at < end and shift < 64:
        byte = np.int64(data[at])
        number, shift, at = number | (int(byte) & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return (number >> 1) ^ -(number & 1), at
    return 0, _FAILED
