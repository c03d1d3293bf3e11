"""Devices and ports as four-byte codes, which cost a fraction of their text to copy, hash and write."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from fabricscope.model.jit import compiled
from fabricscope.model.topology import Ints

NAME = pl.Categorical(pl.Categories("devices and ports"))
"""A code holds within one process, and only while some column has this type."""

_Codes = NDArray[np.uint32]


def dictionaries_of(names: pl.Series, bounds: Sequence[int], index: type[np.integer]) -> list[pa.DictionaryArray]:
    """Of a `NAME` or other text: one from each bound to the next, with only the values that occur there.

    Polars' own has every name that the process has met. `index` must be able to number the rows of a part.
    """
    # Other text, such as a job's name, must not be remembered for as long as the devices.
    codes = (names if names.dtype == NAME else names.cast(pl.Categorical)).to_physical()
    unknown = names.is_null().to_numpy() if names.has_nulls() else None
    indices = np.empty(len(names), index)
    # In one chunk the array is always read-only. Numba would compile again for one that is not.
    codes = (codes if unknown is None else (codes + 1).fill_null(0)).rechunk()
    firsts, ends = _renumber(codes.to_numpy(), np.array(bounds), indices)
    distinct = names[pl.Series(firsts)].cast(pl.String)
    numbers, texts = (
        pa.array(indices, mask=unknown),
        (distinct if unknown is None else distinct.fill_null("")).to_arrow(),
    )
    return [
        pa.DictionaryArray.from_arrays(numbers[slice(*rows)], texts[slice(*own)], safe=False)
        for rows, own in zip(pairwise(bounds), pairwise(ends.tolist()), strict=True)
    ]


def names_of(dictionary: pa.DictionaryArray) -> pl.Series:
    """As a `NAME`. Polars' own conversion takes five times as long."""
    return pl.Series(dictionary.dictionary).cast(NAME)[pl.Series(dictionary.indices).cast(pl.UInt32)]


@compiled
def _renumber(codes: _Codes, bounds: Ints, indices: NDArray[np.integer]) -> tuple[_Codes, Ints]:
    """Each part from 0, in order of appearance. Returns the first row of each value, and where each part's begin."""
    places = np.full(codes.max() + 1 if len(codes) else 0, -1, np.int32)
    firsts, ends, size = np.empty(len(codes), np.uint32), np.zeros(len(bounds), np.int64), 0
    for part in range(len(bounds) - 1):
        begin = size
        for row in range(bounds[part], bounds[part + 1]):
            if places[codes[row]] < begin:
                places[codes[row]], firsts[size], size = size, row, size + 1
            indices[row] = places[codes[row]] - begin
        ends[part + 1] = size
    return firsts[:size], ends
