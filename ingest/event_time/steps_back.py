"""Sorting mixes the rows from before and after a clock steps back. Counters only rise, and so tell them apart."""

from typing import NamedTuple

import polars as pl

from fabricscope.ingest.event_time.times import moved_by
from fabricscope.model.schema import Table

COUNTER = "tx_bytes"


class StepBack(NamedTuple):
    """One that a device may have made, going by where its rows begin and end."""

    table: str
    device: str
    before_ns: int
    after_ns: int
    """How far its clock was ahead, on either side."""


def untangled(table: Table, rows: pl.DataFrame, step: StepBack) -> pl.DataFrame | None:
    """All of the device's rows with their offsets. None unless its counters zigzag for as long as the step."""
    count, at, series = pl.col(COUNTER), pl.col("ts_ns"), table.series_keys
    rows = rows.sort("ts_ns", COUNTER, maintain_order=True)
    old, new = count < count.cum_max().over(series), count > count.cum_min(reverse=True).over(series)
    olds, news = (rows.filter(one)["ts_ns"].to_numpy() for one in (old, new))
    if not len(olds) or 2 * (min(olds[-1], news[-1]) - max(olds[0], news[0])) < step.before_ns - step.after_ns:
        return None
    # The rows of an idle port go with the others of their poll.
    is_twin = pl.len().over(table.keys) > 1
    with_poll = pl.when(is_twin).then(pl.struct(table.keys).is_last_distinct()).otherwise(at.is_in(news.tolist()))
    after = (at > olds[-1]) | (new | (~old & with_poll & (at >= news[0]))).fill_null(with_poll)
    return moved_by(rows, pl.when(after).then(pl.lit(step.after_ns, pl.Int64)).otherwise(step.before_ns))
