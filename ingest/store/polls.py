"""How often a table's series are sampled."""

import polars as pl

from fabricscope.ingest.counters.rates import slow_interval
from fabricscope.ingest.store.delta.table import DeltaFolder
from fabricscope.model.schema import INTEGER

_INTERVAL = "interval_ns"


def usual_poll_ns(folder: DeltaFolder, start_ns: int, end_ns: int) -> int:
    """That of the slower series, going by the file with the most rows in about that time; 0 if it is not known."""
    if _INTERVAL not in folder.table.schema:
        return 0
    timed = pl.col("num_records") - pl.col(f"null_count.{_INTERVAL}")
    paths = folder.listing().between(start_ns, end_ns).filter(timed > 0).top_k(1, by=timed)["path"]
    with folder.explained():
        for rows in folder.row_groups(paths, pl.Schema({_INTERVAL: INTEGER})):
            if poll_ns := slow_interval(rows, 0.9):
                return poll_ns
    return 0
