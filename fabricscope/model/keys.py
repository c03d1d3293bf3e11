"""From names to dense integer ids, so that everything after one look-up works on arrays."""

import math
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Scalar = TypeVar("Scalar", bound=np.generic)

ABSENT = -1
NAME = pl.Categorical(pl.Categories("devices and ports"))
"""Text as four-byte codes, which cost a fraction of it to copy, hash and write."""
# Polars starts its codes afresh once no column has them, so this one stays.
_CODES = pl.Series(dtype=NAME)
_SLOTS_A_KEY = 2.5
# So large an array gets pages of its own, and those of its spare room take no memory.
_OWN_PAGES_FROM_BYTES = 2**24
_ODD = np.uint64(0x9E3779B97F4A7C15)


class KeyIndex:
    """Numbers the distinct rows of some columns of text or integers, in order of appearance.

    It is a hash table on arrays, in which a key is known only by its 64-bit hash. Of 4 million, any two share one by a
    chance of 1 in 2 million. A `NAME` and its text are different keys, so keep to one type for each column.
    """

    def __init__(self) -> None:
        self._hashes: Ints = np.empty(0, np.int64)
        self._slots = np.full(1, ABSENT, np.int32)

    @classmethod
    def of(cls, keys: pl.DataFrame) -> "KeyIndex":
        (index := cls()).admit(keys)
        return index

    def __len__(self) -> int:
        return len(self._hashes)

    def find(self, keys: pl.DataFrame) -> Ints:
        """The id of each row, or ABSENT."""
        return self._find(_hashes(keys))

    def find_names(self, names: pl.Series) -> Ints:
        """In an index of one column of text. Each name of a `NAME` is looked up only once."""
        if names.dtype != NAME or names.is_empty():
            return self.find(names.cast(pl.String).to_frame())
        codes = names.to_physical().to_numpy().astype(np.int64)
        example = place_of(codes, codes.max() + 1).take(codes)
        ids, rows = np.empty_like(codes), np.flatnonzero(example == np.arange(len(codes)))
        ids[rows] = self.find(names[rows].cast(pl.String).to_frame())
        return ids.take(example)

    def admit(self, keys: pl.DataFrame) -> tuple[Ints, Ints]:
        """The id of each row, and the first row of each key that is new."""
        hashes = _hashes(keys)
        ids = self._find(hashes)
        if len(unknown := np.flatnonzero(ids == ABSENT)):
            first = _is_first(hashes[unknown])
            firsts, others = unknown[first], unknown[~first]
            ids[firsts] = len(self) + np.arange(len(firsts))
            self._add(hashes[firsts])
            ids[others] = self._find(hashes[others])
            return ids, firsts
        return ids, unknown

    def keep(self, kept: NDArray[np.bool_]) -> None:
        """Forgets the others. Those that are kept get new ids, in the same order."""
        hashes, self._hashes, self._slots = self._hashes[kept], self._hashes[:0].copy(), np.full(1, ABSENT, np.int32)
        self._add(hashes)

    def _find(self, hashes: Ints) -> Ints:
        if not len(self):
            return np.full(len(hashes), ABSENT)
        last = len(self._slots) - 1
        ids = self._slots.take(hashes & last).astype(np.int64)
        rows, step = np.flatnonzero((self._hashes.take(ids) != hashes) & (ids != ABSENT)), 1
        while len(rows):
            wanted = hashes[rows]
            ids[rows] = found = self._slots.take((wanted + step) & last)
            rows, step = rows[(self._hashes.take(found) != wanted) & (found != ABSENT)], step + 1
        return ids

    def _add(self, hashes: Ints) -> None:
        first = len(self)
        self._hashes = extended(self._hashes, first + len(hashes), hashes)
        if _SLOTS_A_KEY * len(self) > len(self._slots):
            first, self._slots = 0, np.full(1 << int(_SLOTS_A_KEY * len(self)).bit_length(), ABSENT, np.int32)
        places, ids = by_group(self._hashes[first:] & (len(self._slots) - 1))  # so that memory is walked in order
        ids += first
        while len(ids):
            places = places & (len(self._slots) - 1)
            free = self._slots[places] == ABSENT
            self._slots[places[free]] = ids[free]
            displaced = self._slots[places] != ids
            ids, places = ids[displaced], places[displaced] + 1


def _is_first(hashes: Ints) -> NDArray[np.bool_]:
    """Sorting shows that they all differ in a fifth of the time that it takes to find out which do."""
    if np.diff(np.sort(hashes)).all():
        return np.ones(len(hashes), np.bool_)
    return pl.Series(hashes).is_first_distinct().to_numpy()


def _hashes(keys: pl.DataFrame) -> Ints:
    mixed = np.zeros(keys.height, np.uint64)
    for column in keys:
        # A name's code is as good as its text, and costs nothing to hash.
        plain = column.hash() if column.dtype == pl.String else column.to_physical() if column.dtype == NAME else column
        values = (plain.cast(pl.Int64).fill_null(-(2**63)) if plain.has_nulls() else plain).to_numpy()
        np.bitwise_xor(mixed, values, out=mixed, dtype=np.uint64, casting="unsafe")
        mixed *= _ODD
        mixed ^= mixed >> np.uint64(29)
    return mixed.view(np.int64)


def extended(array: NDArray[Scalar], size: int, fill: Any) -> NDArray[Scalar]:
    """`array` with `size` entries along its last axis. It keeps room for more."""
    used, room = array.shape[-1], array.base
    if used >= size:
        return array
    if not isinstance(room, np.ndarray) or room.dtype != array.dtype or room.shape[-1] < size:
        large = size * array.itemsize * math.prod(array.shape[:-1]) >= _OWN_PAGES_FROM_BYTES
        room = np.empty((*array.shape[:-1], size + (size if large else size // 4)), array.dtype)
        room[..., :used] = array
    room[..., used:size] = fill
    return room[..., :size]


def by_group(group: Ints) -> tuple[Ints, Ints]:
    """The groups in rising order, and the position of each. Within a group, positions keep their order."""
    # Sorting plain integers is several times as quick as a stable argsort.
    packed = np.sort(group.astype(np.int64, copy=False) << 32 | np.arange(len(group)))
    return packed >> 32, packed & 0xFFFFFFFF


def place_of(ids: Ints, size: int) -> NDArray[np.int32]:
    """By id, its place among these. That of any other id is whatever the memory held."""
    places = np.empty(size, np.int32)
    places[ids] = np.arange(len(ids), dtype=np.int32)
    return places


def distinct(ids: Ints) -> Ints:
    """In rising order. It is several times as quick as `np.unique`."""
    ids = np.sort(ids)
    return ids[np.diff(ids, prepend=ABSENT) != 0]


def repeats(group: Ints) -> tuple[Ints, Ints]:
    """The positions whose group has come before, and for each the latest position at which it did."""
    # Most groups come once, and only the others need sorting.
    lasts = place_of(group, group.max(initial=0) + 1).take(group)
    shared = lasts != np.arange(len(group), dtype=np.int32)
    shared[lasts[shared]] = True
    rows = np.flatnonzero(shared)
    groups, order = by_group(group[rows])
    again = np.flatnonzero(groups[1:] == groups[:-1])
    return rows[order[again + 1]], rows[order[again]]
