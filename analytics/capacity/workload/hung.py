"""Jobs that no placement lists and that report nothing, but are known by the collectives that they are stuck in."""

import numpy as np
import polars as pl
import pyarrow.dataset as ds

from fabricscope.analytics.capacity.workload.counters import Window
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.reading import among
from fabricscope.model.derived_tables import INCIDENT_LOG, TAILS
from fabricscope.model.tables import COLLECTIVES, DUMP, WAITING
from fabricscope.model.units import HOUR

_COLUMNS = ["job", "attempt", "communicator", "op", "rank", "host", "start_ns", "duration_ns"]
_LONGEST_STEP_NS = HOUR


def inside_collectives(store: Store, window: Window, placement: pl.DataFrame) -> pl.DataFrame:
    """The `job`, `rank`, `host` and `start_ns` of ranks that entered one before the window, and may be in it still.

    Nothing but a later row tells a rank that was killed from one that hangs, however long ago it entered.
    """
    (start_ns, end_ns), folder = window, store.tables[COLLECTIVES.name]
    placement = placement.filter((pl.col("start_ns") <= end_ns).fill_null(True))
    unplaced, entered, took = ~among(placement["job"]), ds.field("start_ns"), ds.field("duration_ns")
    wanted = unplaced & (entered < start_ns) & (took.is_null() | (took > ds.scalar(end_ns) - entered))
    with folder.explained():
        files = _files(store, window, placement["job"])
        inside = pl.DataFrame(folder.dataset_of(files).to_table(_COLUMNS, wanted))
    inside = _unless_replaced(inside.drop_nulls("host"), placement)
    if inside.height:
        since = (entered >= inside["start_ns"].min()) & (entered <= end_ns)
        for later in folder.scan(since & (among(inside["job"]) | among(inside["host"])), _COLUMNS):
            if (inside := _unless_left(_unless_replaced(inside, later), later, end_ns)).is_empty():
                break
    return inside["job", "rank", "host", "start_ns"]


def _files(store: Store, window: Window, placed: pl.Series) -> pl.DataFrame:
    """Many files have rows without a duration, so only those near where an unplaced job stopped are searched."""
    files = store.tables[COLLECTIVES.name].listing().between(None, window[0])
    first, last = pl.col("min.start_ns"), pl.col("max.start_ns")
    unfinished = pl.col("null_count.duration_ns") > 0
    if files.height and (judged := store.time_range(TAILS.name)):
        stops = pl.lit(np.sort([*_stops(store, window, placed)]))
        near = stops.search_sorted(last + _LONGEST_STEP_NS) > stops.search_sorted(first - _LONGEST_STEP_NS)
        unfinished &= near | (last > min(judged[1], window[0]) - _LONGEST_STEP_NS)
    return files.filter((unfinished | (last + pl.col("max.duration_ns") > window[1])).fill_null(unfinished))


def _stops(store: Store, window: Window, placed: pl.Series) -> pl.Series:
    """When each unplaced job last finished a collective, or was found to hang: it may never have finished one."""
    first_ns, _ = store.time_range(COLLECTIVES.name) or window
    kept = (ds.field("start_ns") > first_ns - _LONGEST_STEP_NS) & (ds.field("start_ns") <= window[1])
    tails = store.read(TAILS.name, kept & ~among(placed), ["job", "start_ns"])
    hangs = store.read(INCIDENT_LOG.name, kept & (ds.field("kind") == "hang"), ["document", "start_ns"])
    hangs = hangs.filter(~pl.col("document").str.json_path_match("$.root.job").is_in(placed.implode()))
    return pl.concat([tails.group_by("job").max()["start_ns"], hangs["start_ns"]])


def _unless_replaced(inside: pl.DataFrame, later: pl.DataFrame) -> pl.DataFrame:
    """Without the ranks whose host has since run another job."""
    since = later.group_by("host", "job").agg(pl.max("start_ns"))
    replaced = (pl.col("job_right") != pl.col("job")) & (pl.col("start_ns_right") > pl.col("start_ns"))
    return _without(inside, since, ["host"], replaced)


def _unless_left(inside: pl.DataFrame, later: pl.DataFrame, end_ns: int) -> pl.DataFrame:
    """A rank that once said that it waits goes on saying so, and is among the window's rows, until it is killed."""
    ended = later.filter(pl.col("start_ns") + pl.col("duration_ns") <= end_ns, pl.col("op") != DUMP)
    since = ended.group_by("job", "rank", "attempt", "communicator", waits=pl.col("op") == WAITING).agg(
        pl.max("start_ns")
    )
    restarted = pl.col("attempt_right").ne_missing(pl.col("attempt"))
    moved_on = pl.col("communicator_right").eq_missing(pl.col("communicator"))
    left = (pl.col("start_ns_right") >= pl.col("start_ns")) & (restarted | moved_on | pl.col("waits"))
    return _without(inside, since, ["job", "rank"], left)


def _without(inside: pl.DataFrame, since: pl.DataFrame, on: list[str], gone: pl.Expr) -> pl.DataFrame:
    numbered = inside.with_row_index()
    return numbered.join(numbered.join(since, on).filter(gone), "index", "anti").drop("index")
