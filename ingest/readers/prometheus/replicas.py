"""Counts a counter once when several series carry it.

Both servers of an HA pair scrape it, a moment apart, and a label that changes starts a new series. No label is taken to
mark a replica: series that fill the same cell are told apart by their times alone. The choice depends only on the last
few samples, so a reader that starts again chooses as it did before.
"""

import numpy as np
import polars as pl

from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import MINUTE

# A sample this soon after one of another series, as a share of the scrape interval, is of the same scrape round.
_SAME_ROUND = 0.9
_LOOK_BACK = 4


class Replicas:
    def __init__(self) -> None:
        self._recent = pl.DataFrame(schema=dict.fromkeys(("feed", "series", "ts_ns"), pl.Int64))

    def chosen(self, feed: Ints, series: Ints, ts_ns: Ints, preference: Ints) -> Mask:
        """Which samples to use. Within a feed, the series whose `preference` is lowest is used while it has samples."""
        new = pl.DataFrame({"feed": feed, "series": series, "ts_ns": ts_ns}).with_row_index("at")
        rows = pl.concat([self._recent, new], how="diagonal")
        rows = rows.with_columns(rank=preference[rows["series"].to_numpy()])
        rows = rows.sort("feed", "ts_ns", "rank", maintain_order=True)
        rows = rows.filter(pl.struct("feed", "ts_ns", "series").rle_id().is_first_distinct())
        self._recent = rows.filter(pl.col("feed").ne_missing(pl.col("feed").shift(-2 * _LOOK_BACK))).drop("at", "rank")
        intervals = rows.with_columns(gap=pl.col("ts_ns").diff().over("series"))
        rows = intervals.with_columns(near=_SAME_ROUND * pl.median("gap").over("feed").fill_null(MINUTE))
        outranked = [_follows(back) & (pl.col("rank").shift(back) < pl.col("rank")) for back in range(1, _LOOK_BACK)]
        # The second step covers the moment at which the preferred series comes back.
        rows = rows.remove(pl.any_horizontal(outranked)).remove(_follows(1) & (pl.col("rank").diff() != 0))
        kept = np.zeros(len(feed), np.bool_)
        kept[rows["at"].drop_nulls().to_numpy()] = True
        return kept


def _follows(back: int) -> pl.Expr:
    return (pl.col("feed").diff(back) == 0) & (pl.col("ts_ns").diff(back) < pl.col("near"))
