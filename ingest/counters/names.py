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
    codes, parts = filled(coded.to_physical(), 0), []
    unknown = names.is_null().to_numpy() if names.has_nulls() else np.zeros(len(names), np.bool_)
    rows = np.empty(int(codes.max(initial=0)) + 1, np.int64)
    for start, stop in pairwise(bounds):
        known = start + np.flatnonzero(~unknown[start:stop])
        rows[own := codes.take(known)] = known
        # One row of each name is left standing, and its place among those is the name's index.
        standing = known[rows.take(own) == known]
        rows[codes.take(standing)] = np.arange(len(standing))
        indices = pa.array(
            rows.take(codes[start:stop]).astype(index), mask=unknown[start:stop] if names.has_nulls() else None
        )
        parts.append(
            pa.DictionaryArray.from_arrays(indices, names.gather(standing).cast(pl.String).to_arrow(), safe=False)
        )
    return parts


def names_of(dictionary: pa.DictionaryArray) -> pl.Series:
    """As a `NAME`. Polars' own conversion takes five times as long."""
    return pl.Series(dictionary.dictionary).cast(NAME)[pl.Series(dictionary.indices).cast(pl.UInt32)]
