"""The last round trips of every probed pair, against what each pair normally takes."""

import numpy as np
import polars as pl

from fabricscope.analytics.state.arrays import middle_of
from fabricscope.ingest.counters.series import SERIES
from fabricscope.model.keys import by_group, extended
from fabricscope.model.topology import Floats, Ints

KEPT = 32
LOST = np.inf
_NORMAL_FROM = 5


class Probes:
    def __init__(self) -> None:
        self.pairs = pl.DataFrame()
        """`src` and `dst`; a pair's row number is its id."""
        self._rings: Floats = np.empty((KEPT, 0))
        self.count: Ints = np.empty(0, np.int64)
        self.normal_ns: Floats = np.empty(0)
        self.worst_new_ns: Floats = np.empty(0)
        """Of each pair since the previous snapshot; NaN if it was not probed."""
        self.interval_ns = 0
        self._last_ns: Ints = np.empty(0, np.int64)

    @property
    def rtt_ns(self) -> Floats:
        """A ring for each pair, with NaN where nothing has been written yet and infinity for a lost probe."""
        return self._rings.T

    def add(self, rows: pl.DataFrame, pairs: pl.DataFrame) -> None:
        self.pairs, size = pairs, pairs.height
        if len(self.count) < size:
            self._rings = extended(self._rings, size, np.nan)
            self.count, self._last_ns = extended(self.count, size, 0), extended(self._last_ns, size, 0)
            self.normal_ns, self.worst_new_ns = (
                extended(one, size, np.nan) for one in (self.normal_ns, self.worst_new_ns)
            )
        pair, order = by_group(rows[SERIES].to_numpy())
        rtt, times = rows["rtt_ns"].cast(pl.Float64).to_numpy()[order], rows["ts_ns"].to_numpy()[order]
        rtt[np.isnan(rtt)] = LOST
        nth = np.arange(len(pair)) - pair.searchsorted(pair)
        gaps = (times - self._last_ns[pair])[(nth == 0) & (self.count[pair] > 0)]
        self.interval_ns = int(middle_of(gaps)) if len(gaps) else self.interval_ns
        self.rtt_ns[pair, (self.count[pair] + nth) % KEPT], self._last_ns[pair] = rtt, times
        np.fmax.at(self.worst_new_ns, pair, rtt)
        np.add.at(self.count, pair, 1)

    def learn(self) -> None:
        """After detection. The normal follows the median while that stays close, and holds through a fault."""
        probed = np.flatnonzero(~np.isnan(self.worst_new_ns) & (self.count >= _NORMAL_FROM))
        self.worst_new_ns[:] = np.nan
        if len(probed):
            ordered = np.sort(self.rtt_ns[probed], axis=1)
            middle = ordered[np.arange(len(probed)), np.minimum(self.count[probed], KEPT) // 2]
            follows = np.isfinite(middle) & ~(middle > 1.2 * self.normal_ns[probed])
            normal = np.where(np.isnan(self.normal_ns[probed]), middle, self.normal_ns[probed])
            self.normal_ns[probed[follows]] = 0.9 * normal[follows] + 0.1 * middle[follows]
