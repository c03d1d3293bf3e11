"""Between columns of names and Arrow's dictionaries."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa

from fabricscope.ingest.counters.series import filled
from fabricscope.model.keys import NAME


def dictionaries_of(names: pl.Series, bounds: Sequence[int], index: type[np.integer]) -> list[pa.DictionaryArray]:
    """Of a `NAME` or other text: one from each bound to the next, with only the values that occur there.

    Polars' own has every name that the process has met. `index` must be able to number the rows of a part.
    """
    # Other text, such as a job's name, must not be remembered for as long as the devices.
    coded = names if names.dtype == NAME else names.cast(pl.Categorical)
    codes, unknown = coded.to_physical(), names.is_null().to_numpy() if names.has_nulls() else None
    # A gap counts as one more code, which stays out of the dictionaries.
    gap = int(codes.max() or 0) + 1  # type: ignore[arg-type]
    every, places = filled(codes, gap).astype(np.intp), np.empty(gap + 1, np.int32)
    standing, indices = [], np.empty(len(names), index)
    for start, stop in pairwise(bounds):
        own, rows = every[start:stop], np.arange(stop - start, dtype=np.int32)
        places[own], places[gap] = rows, -1
        # One row of each name is left standing, and its place among those is the name's index.
        standing.append(start + (left := np.flatnonzero(places.take(own) == rows)))
        places[own.take(left)], places[gap] = rows[: len(left)], 0
        indices[start:stop] = places.take(own)
    texts = names[pl.Series(np.concatenate(standing).astype(np.uint32))].cast(pl.String).to_arrow()
    whole, firsts = pa.array(indices, mask=unknown), np.cumsum([0, *map(len, standing)])
    return [
        pa.DictionaryArray.from_arrays(whole[start:stop], texts[first:end], safe=False)
        for (start, stop), (first, end) in zip(pairwise(bounds), pairwise(firsts), strict=True)
    ]


def names_of(dictionary: pa.DictionaryArray) -> pl.Series:
    """As a `NAME`. Polars' own conversion takes five times as long."""
    return pl.Series(dictionary.dictionary).cast(NAME)[pl.Series(dictionary.indices).cast(pl.UInt32)]
