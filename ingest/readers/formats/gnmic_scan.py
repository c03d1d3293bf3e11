"""Finds the times and values in gnmic's compact event JSON, and hashes all that lies between them.

It checks only what it does not hash. A hash stands for text that was once parsed properly, or for nothing.
"""

import numpy as np
from numpy.typing import NDArray

from fabricscope.model.jit import compiled
from fabricscope.model.topology import Ints

Bytes = NDArray[np.uint8]

NO_NUMBER = -1
LEAST_LEAF_BYTES = len('"":0,')
"""No more values than one in this many bytes can be found."""

_NAME, _TIMESTAMP, _TAGS, _VALUES = (
    np.frombuffer(text, np.uint8) for text in (b'{"name":', b',"timestamp":', b',"tags":{', b'},"values":{')
)
_QUOTE, _COMMA, _COLON, _ZERO, _OPEN_LIST, _CLOSE_LIST, _CLOSE = b'",:0[]}'
_PRIME = np.uint64(0x9E3779B97F4A7C15)
_LOW_BITS, _HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_FAILED = 2**62  # a position past any end, so that every later step fails too
_TIME_DIGITS, _MOST_DIGITS = 19, 18


@compiled
def scan(
    data: Bytes, starts: Ints, ends: Ints, seed: np.uint64, times_ns: tuple[int, int], samples: Ints, leaves: Ints
) -> Ints:
    """Fills `samples` with shape, time and first leaf, and `leaves` with number, start and stop.

    Returns each message's first sample, and one more for the end. A message of any other form gets no samples.
    """
    first_sample, n_leaves = np.zeros(len(ends) + 1, np.int64), 0
    for message in range(len(ends)):
        at, end = starts[message], ends[message]
        n_samples, first_leaf = first_sample[message], n_leaves
        listed = end - at > 2 and data[at] == _OPEN_LIST and data[end - 1] == _CLOSE_LIST
        at, end = at + listed, end - listed
        last_ns, last_tags, shape = -1, seed, seed
        while at < end:
            at, name = _hash_until(data, _after(data, at, end, _NAME), end, _COMMA, seed)
            at = _after(data, at, end, _TIMESTAMP)
            ts_ns = _number(data, at, at + _TIME_DIGITS) if at + _TIME_DIGITS < end else NO_NUMBER
            at, tags = _hash_until(data, _after(data, at + _TIME_DIGITS, end, _TAGS), end, _CLOSE, seed)
            at = _after(data, at, end, _VALUES)
            if at >= end or not times_ns[0] <= ts_ns <= times_ns[1]:
                at = _FAILED
                break
            if ts_ns != last_ns or tags != last_tags:
                samples[n_samples, 1], samples[n_samples, 2] = ts_ns, n_leaves
                n_samples, last_ns, last_tags, shape = n_samples + 1, ts_ns, tags, tags
            at, shape, n_leaves = _leaves(data, at, end, (shape ^ name) * _PRIME, leaves, n_leaves)
            samples[n_samples - 1, 0] = np.int64(shape)
            if at < end:
                at = at + 1 if listed and data[at] == _COMMA and at + 1 < end else _FAILED
        regular = at == end
        first_sample[message + 1] = n_samples if regular else first_sample[message]
        n_leaves = n_leaves if regular else first_leaf
    samples[first_sample[-1], 2] = n_leaves
    return first_sample


@compiled
def hash_values(data: Bytes, leaves: Ints, kinds: Ints, seed: np.uint64) -> NDArray[np.uint64]:
    """Of each leaf's text together with its kind."""
    hashes = np.empty(len(leaves), np.uint64)
    for leaf in range(len(leaves)):
        state = (seed ^ np.uint64(kinds[leaf])) * _PRIME
        hashes[leaf] = _hash_until(data, leaves[leaf, 1], leaves[leaf, 2], _COMMA, state)[1]
    return hashes


@compiled
def _leaves(data: Bytes, at: int, end: int, shape: np.uint64, leaves: Ints, count: int) -> tuple[int, np.uint64, int]:
    """From an event's first path to just after the event."""
    while at < end and data[at] == _QUOTE:
        at, shape = _hash_until(data, at + 1, end, _QUOTE, shape)
        start = stop = at + 2
        while stop < end and data[stop] != _COMMA and data[stop] != _CLOSE:
            stop += 1
        if stop == start or stop + 1 >= end or data[at + 1] != _COLON:
            break
        quoted = data[start] == _QUOTE and data[stop - 1] == _QUOTE
        short = stop - start - 2 * quoted <= _MOST_DIGITS
        leaves[count, 0] = _number(data, start + quoted, stop - quoted) if short else NO_NUMBER
        leaves[count, 1], leaves[count, 2] = start, stop
        at, count = stop + 1, count + 1
        if data[stop] == _CLOSE:
            return at + 1 if data[at] == _CLOSE else _FAILED, shape, count
    return _FAILED, shape, count


@compiled
def _after(data: Bytes, at: int, end: int, literal: Bytes) -> int:
    if at + len(literal) > end:
        return _FAILED
    for index in range(len(literal)):
        if data[at + index] != literal[index]:
            return _FAILED
    return at + len(literal)


@compiled
def _hash_until(data: Bytes, at: int, end: int, stop: int, state: np.uint64) -> tuple[int, np.uint64]:
    # Eight bytes at a time, while none of them is the stop.
    while at + 8 <= end:
        word = np.uint64(0)
        for byte in range(8):
            word |= np.uint64(data[np.uint64(at + byte)]) << np.uint64(8 * byte)
        unlike = word ^ (np.uint64(stop) * _LOW_BITS)
        if (unlike - _LOW_BITS) & ~unlike & _HIGH_BITS:
            break
        state = (state ^ word) * _PRIME
        state, at = (state ^ (state >> np.uint64(29))) * _PRIME, at + 8
        state ^= state >> np.uint64(32)
    while at < end and data[at] != stop:
        state = (state ^ data[at]) * _PRIME
        at += 1
    return at if at < end else _FAILED, (state ^ (state >> np.uint64(29))) * _PRIME


@compiled
def _number(data: Bytes, start: int, stop: int) -> int:
    """Of plain digits, without a leading zero. Beyond 2^63 it comes out negative."""
    if stop <= start or (data[start] == _ZERO and stop - start > 1):
        return NO_NUMBER
    number = 0
    for at in range(start, stop):
        if not _ZERO <= data[at] <= _ZERO + 9:
            return NO_NUMBER
        number = 10 * number + data[at] - _ZERO
    return number
