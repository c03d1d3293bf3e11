"""Between columns of names and Arrow's dictionaries."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa

from fabricscope.model.keys import NAME


def dictionaries_of(names: pl.Series, bounds: Sequence[int], index: type[np.integer]) -> list[pa.DictionaryArray]:
    """Of a `NAME` or other text: one from each bound to the next, with only the values that occur there.

    Polars' own has every name that the process has met. `index` must be able to number the rows of a part.
    """
    # Other text, such as a job's name, must not be remembered for as long as the devices.
    coded = names if names.dtype == NAME else names.cast(pl.Categorical)
    codes, parts = coded.to_physical().to_arrow(), []
    for start, stop in pairwise(bounds):
        part = codes[start:stop].dictionary_encode()
        texts = pl.Series(part.dictionary).cat.to(coded.dtype).cast(pl.String).to_arrow()
        parts.append(pa.DictionaryArray.from_arrays(part.indices.cast(pa.from_numpy_dtype(index)), texts, safe=False))
    return parts


def names_of(dictionary: pa.DictionaryArray) -> pl.Series:
    """As a `NAME`. Polars' own conversion takes five times as long."""
    return pl.Series(dictionary.dictionary).cast(NAME)[pl.Series(dictionary.indices).cast(pl.UInt32)]
