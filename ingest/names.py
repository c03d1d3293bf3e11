"""Devices and ports as four-byte codes, which cost a fraction of their text to copy, hash and write."""

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from fabricmodel.jit import compiled

NAME = pl.Categorical(pl.Categories("devices and ports"))
"""A code holds within one process, and only while some column has this type."""

_Codes = NDArray[np.uint32]


def dictionary_of(names: pl.Series) -> pa.DictionaryArray:
    """Of a `NAME` or other text, with only the values that occur. Polars' own has all that the process has met."""
    # Other text, such as a job's name, must not be remembered for as long as the devices.
    coded = names if names.dtype == NAME else names.cast(pl.Categorical)
    unknown = names.is_null().to_numpy() if names.has_nulls() else None
    codes = coded.to_physical() if unknown is None else (coded.to_physical() + 1).fill_null(0)
    indices, firsts = _renumber(codes.to_numpy())
    distinct = names[pl.Series(firsts)].cast(pl.String)
    distinct = distinct if unknown is None else distinct.fill_null("")
    return pa.DictionaryArray.from_arrays(pa.array(indices, mask=unknown), distinct.to_arrow(), safe=False)


def names_of(dictionary: pa.DictionaryArray) -> pl.Series:
    """As a `NAME`. Polars' own conversion takes five times as long."""
    return pl.Series(dictionary.dictionary).cast(NAME)[pl.Series(dictionary.indices).cast(pl.UInt32)]


@compiled
def _renumber(codes: _Codes) -> tuple[NDArray[np.int32], _Codes]:
    """From 0 in order of appearance, and the first row of each."""
    places = np.full(codes.max() + 1 if len(codes) else 0, -1, np.int32)
    indices, firsts, size = np.empty(len(codes), np.int32), np.empty(len(codes), np.uint32), 0
    for row, code in enumerate(codes):
        if places[code] < 0:
            places[code], firsts[size], size = size, row, size + 1
        indices[row] = places[code]
    return indices, firsts[:size]
